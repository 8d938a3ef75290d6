import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from scipy.spatial.distance import pdist

from surrogates import GP, IDW, calibrate, design, simulate, suggest
from surrogates.models.baselines import Linear
from surrogates.simulators.functions import branin, gramacy_lee
from surrogates.study.penalties import find_penalties
from surrogates.study.suggest import compute_log_expected_improvement, compute_log_interval_probability

SQUARE = {"a": (0, 1), "b": (0, 1)}
X = design(SQUARE, 32)
IDENTITY_MODEL = Linear().fit(X, X.add_prefix("y"))


def extend_design(f, runs, batch_count, batch_size, sign=1, **options):
    for _ in range(batch_count):
        runs = pd.concat([runs, suggest(GP().fit(runs, sign * f(runs)), f.bounds, batch_size, **options)])
    return runs


def test_a_local_feature_needs_two_thirds_of_the_runs_of_sobol():
    f = gramacy_lee
    X_test = design(f.bounds, 2048, "random")

    def compute_error(runs):
        return np.std(GP().fit(runs, f(runs)).predict(X_test) - f(X_test))

    errors = [compute_error(extend_design(f, design(f.bounds, 16, seed=seed), 6, 8)) for seed in range(5)]
    # Measured medians: 0.0018 for these 64 runs; 0.0029 for 96 Sobol runs, but 0.0013 for 128.
    sobol_errors = [compute_error(design(f.bounds, 96, seed=seed)) for seed in range(5)]
    assert np.median(errors) < np.median(sobol_errors)


@pytest.mark.parametrize(("goal", "sign"), [("minimize", 1), ("maximize", -1)])
def test_expected_improvement_finds_branins_minimum(goal, sign):
    runs = extend_design(branin, design(branin.bounds, 16), 6, 4, sign, goal=goal)
    assert branin(runs).min() == pytest.approx(0.397887, abs=0.02)


def test_a_smooth_minimum_is_refined_in_few_runs():
    assert (
        branin(extend_design(branin, design(branin.bounds, 16), 12, 1, goal="minimize")).min()
        < 0.397887 + 2e-3
    )


@pytest.mark.parametrize("gain", [3, 0, -2, -20, -61, -500])
def test_expected_improvement_agrees_with_its_integral(gain):
    scale = stats.norm.logpdf(0, gain, 2)
    area = integrate.quad(lambda x: x * np.exp(stats.norm.logpdf(x, gain, 2) - scale), 0, 20, points=[0.1])[0]
    assert compute_log_expected_improvement(np.array(gain), np.array(2.0)) == pytest.approx(
        np.log(area) + scale, 1e-5
    )


@pytest.mark.parametrize("goal", ["explore", "minimize"])
def test_batch_is_separated_and_reproducible(goal):
    model = GP().fit(X, (X["a"] - 0.4) ** 2 + (X["b"] - 0.6) ** 2)
    batch = suggest(model, SQUARE, 8, goal=goal)
    assert pdist(batch).min() > 0.03
    assert batch.equals(suggest(model, SQUARE, 8, goal=goal))


@pytest.mark.parametrize("goal", ["explore", "maximize"])
def test_runs_stay_in_a_tiny_region_and_in_the_bounds(goal):
    region = calibrate(IDENTITY_MODEL, [0.3, 0.7], 1e-4)
    batch = suggest(IDENTITY_MODEL, {"a": (0.3, 1), "b": (0, 1)}, 20, region, goal, output="ya")
    assert len(batch.drop_duplicates()) == 20
    assert batch["a"].between(0.3, 0.30031).all()
    assert batch["b"].between(0.69969, 0.70031).all()


@pytest.mark.parametrize("goal", ["explore", "minimize"])
def test_exhausted_discrete_space_warns_then_raises(goal):
    bounds = {"k": (1, 6, "integer")}
    runs = pd.DataFrame({"k": [1, 3, 4, 6]})
    model = Linear().fit(runs, runs["k"])
    with pytest.warns(UserWarning, match="only 2 of the 6 points"):
        assert set(suggest(model, bounds, 3, goal=goal)["k"]) == {2, 5}
    with pytest.raises(ValueError, match="All 6 points .* have already been run"):
        suggest(model, bounds, 3, goal=goal, tried=pd.DataFrame({"k": [2, 5]}))


def test_noisy_runs_are_replicated_when_new_points_are_exhausted():
    runs = pd.DataFrame({"k": [1, 2, 3, 4, 5] * 4})
    model = Linear().fit(runs, np.random.default_rng(0).normal(runs["k"], 1))
    with pytest.warns(UserWarning, match="replicates"):
        assert list(suggest(model, {"k": (1, 6, "integer")}, 2, goal="minimize")["k"]) == [6, 1]


def test_a_log_model_is_minimized_as_its_logarithm_would_be():
    log_y = 12 * np.sin(4 * X["a"]) * np.cos(5 * X["b"])
    expected = suggest(IDW().fit(X, log_y), SQUARE, 4, goal="minimize")
    batch = suggest(IDW(output_transform="log").fit(X, np.exp(log_y)), SQUARE, 4, goal="minimize")
    assert batch.to_numpy() == pytest.approx(expected.to_numpy(), abs=0.01)


@pytest.mark.parametrize("transform", [None, "log"])
def test_constraints_on_another_output_are_satisfied(transform):
    outputs = X[[]].assign(y=3 - X["a"] - X["b"], cost=1 + X["a"] ** 2 + X["b"] ** 2)
    model = GP(output_transform=transform).fit(X, outputs)
    limits = {"cost": (None, 1.5)}
    best = suggest(model, SQUARE, 6, goal="minimize", constraints=limits)
    assert list(best.iloc[0]) == pytest.approx([0.5, 0.5], abs=0.03)
    assert (best**2).sum(axis=1).max() < 0.505
    exploration_batch = suggest(model, SQUARE, 12, constraints={"cost": (1.5, 2)})
    assert (exploration_batch**2).sum(axis=1).between(0.495, 1.005).all()
    with pytest.warns(UserWarning, match="No run is likely to meet"):
        assert suggest(model, SQUARE, 1, constraints={"cost": (None, 0.5)}).iloc[0].max() < 0.3


@pytest.mark.parametrize(
    ("low", "high"), [(-0.015, 0.015), (-1, 2), (-np.inf, 1), (1, np.inf), (30, 31), (-200, -199.99)]
)
def test_interval_probability_agrees_with_the_truncated_normals_constant(low, high):
    point = np.clip(0, low, high)
    expected = stats.norm.logpdf(point) - stats.truncnorm.logpdf(point, low, high)
    assert compute_log_interval_probability(np.array(low), np.array(high)) == pytest.approx(expected)


NOISY_MODEL = GP().fit(X, X[[]].assign(y=X["a"], cost=np.random.default_rng(0).normal(X["a"], 0.1)))


def compute_cost_probability(batch, low, high):
    (forecast,) = NOISY_MODEL.forecast(batch, ["cost"])
    error = stats.norm(forecast.mean, forecast.sd(include_noise=False))
    return error.cdf(high) - error.cdf(low)


@pytest.mark.parametrize("n", [1, 5])
@pytest.mark.parametrize("feasibility", [0.6, 0.99])
def test_feasibility_binds_every_run_and_the_optimum_is_at_that_limit(feasibility, n):
    limits = {"cost": (0.2, 0.6)}
    batch = suggest(NOISY_MODEL, SQUARE, n, goal="maximize", constraints=limits, feasibility=feasibility)
    probabilities = compute_cost_probability(batch, 0.2, 0.6)
    assert probabilities.min() >= feasibility
    assert probabilities[0] == pytest.approx(feasibility, abs=0.02)


def test_limits_narrower_than_the_models_error_are_unlikely_to_be_met():
    with pytest.warns(UserWarning, match="No run is likely .* feasibility=0.2"):
        batch = suggest(NOISY_MODEL, SQUARE, 3, constraints={"cost": (0.5, 0.501)}, feasibility=0.2)
    assert compute_cost_probability(batch, 0.5, 0.501).max() < 0.05


def test_a_batch_that_is_only_partly_feasible_gives_a_warning():
    runs = pd.DataFrame({"k": [1, 2, 7, 8]})
    with pytest.warns(UserWarning, match="Only 1 of the 2 runs"):
        batch = suggest(
            Linear().fit(runs, runs["k"].rename("y")),
            {"k": (1, 8, "integer")},
            2,
            constraints={"y": (None, 3.5)},
        )
    assert 3 in set(batch["k"])


def test_constraints_on_a_log_model_limit_the_mean_and_not_the_median():
    runs = design(SQUARE, 256)
    y = np.exp(np.random.default_rng(0).normal(3 * runs["a"], 1))  # its mean is exp(3 a + 1 / 2)
    batch = suggest(
        Linear(output_transform="log").fit(runs, y), SQUARE, 30, constraints={"y": (None, np.e**2)}
    )
    assert batch["a"].max() == pytest.approx(0.5, abs=0.07)


def compute_bowl(runs):
    return (runs["a"] - 0.3) ** 2 + (runs["b"] - 0.4) ** 2


@pytest.mark.parametrize(("goal", "sign"), [("minimize", 1), ("maximize", -1)])
def test_a_penalty_value_does_not_stall_the_search(goal, sign):
    runs = X[:16]
    for _ in range(2):
        y = sign * compute_bowl(runs).where(runs.sum(axis=1) < 1.4, 1e6)
        with pytest.warns(UserWarning, match="taken as penalties"):
            runs = pd.concat([runs, suggest(GP().fit(runs, y), SQUARE, 2, goal=goal)])
    assert compute_bowl(runs).min() < compute_bowl(X[:16]).min() / 100
    assert runs[16:].sum(axis=1).max() < 1.4


def test_a_category_may_be_penalized_as_a_whole_and_in_every_output():
    bounds = SQUARE | {"kind": ["valid", "invalid"]}
    runs = design(bounds, 24)
    outputs = runs[[]].assign(y=runs["a"] + runs["b"], cost=runs["a"]).mask(runs["kind"] == "invalid", 1e6)
    with pytest.warns(UserWarning, match="12 of 24 settings"):
        batch = suggest(
            Linear().fit(runs, outputs), bounds, 3, goal="minimize", constraints={"cost": (0.5, None)}
        )
    assert set(batch["kind"]) == {"valid"}
    assert batch["a"][1:].min() > 0.5


@pytest.mark.parametrize(
    ("costs", "penalty_count"),
    [
        ([1, 2, 3, 4, 5, 6, 1e6, 1e6, 1.5e6], 3),
        ([1, 2, 3, 4, 5, 6, 1e3, 1e9], 2),
        ([1e-9, 2e-9, 3e-9, 4e-9, 5e-9, 6e-9, 0.1, 0.5, 2], 0),  # a converged search
        ([0, 0, 0, 0, 0, 1, 1], 0),
        ([1, 2, 4, 8, 16, 32, 64, 128], 0),
        ([], 0),
    ],
)
def test_penalties_are_told_from_ordinary_values(costs, penalty_count):
    assert (
        list(find_penalties(np.array(costs)))
        == [False] * (len(costs) - penalty_count) + [True] * penalty_count
    )


@pytest.mark.filterwarnings("ignore:.*runs failed")
@pytest.mark.parametrize("goal", ["explore", "minimize"])
def test_failure_region_is_avoided(goal):
    def run_simulator(a, b):
        if a > 2 / 3 and b > 1 / 2:
            raise RuntimeError("diverged")
        return {"y": np.sin(3 * b) / 4 - a - b}

    runs = simulate(run_simulator, X[:16])
    for _ in range(5):
        successful = runs.dropna(subset="y")
        batch = suggest(GP().fit(successful[["a", "b"]], successful["y"]), SQUARE, 4, goal=goal, tried=runs)
        runs = simulate(run_simulator, pd.concat([runs[["a", "b"]], batch], ignore_index=True))
    assert runs["y"][16:].isna().mean() < 0.2
    assert not runs.duplicated(["a", "b"]).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n must be a whole number"),
        ({"n": 10**6}, "from 1 to 2,000"),
        ({"goal": "best"}, "no goal 'best'"),
        ({"goal": "minimize"}, "Name the output"),
        ({"constraints": {"cost": (0, 1)}}, "no output 'cost'"),
        ({"constraints": {"ya": 3}}, r"must be \(low, high\)"),
        ({"constraints": {"ya": (2, 1)}}, "low end below"),
        ({"tried": X[["a"]]}, "tried must be a DataFrame with the columns"),
        ({"feasibility": 95}, "feasibility must be a probability"),
        ({"feasibility": "high"}, "feasibility must be a probability"),
        ({"output": "y"}, "no output 'y'"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(options, message):
    with pytest.raises(ValueError, match=message):
        suggest(IDENTITY_MODEL, SQUARE, **options)


def test_empty_region_is_rejected():
    with pytest.warns(UserWarning, match="Everything is ruled out"):
        region = calibrate(IDENTITY_MODEL, [5, 5], 0.1)
    with pytest.raises(ValueError, match="ruled everything out"):
        suggest(IDENTITY_MODEL, within=region)


def test_optimization_never_suggests_a_near_duplicate():
    X = design(branin.bounds, 8, seed=1)
    while len(X) < 30:
        model = GP("matern52", noise=0).fit(X, branin(X))
        assert len(model.sites_) == len(X)
        X = pd.concat([X, suggest(model, branin.bounds, n=1, goal="minimize")], ignore_index=True)
    assert branin(X).min() < 0.397887 + 0.01
