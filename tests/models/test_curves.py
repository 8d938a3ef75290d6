import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.neighbors import KNeighborsRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

from surrogates import GP, Curves, design, load, plots, save
from surrogates.cli import main
from surrogates.metrics import coverage, rmse
from surrogates.models.baselines import Linear
from surrogates.simulators import epidemic

TIMES = np.linspace(0, 1, 40)


def simulate_two_components(X, rng):
    """The mean curves, which have two components, and runs that add a random walk to them."""
    mean = X[:, :1] * np.sin(6 * TIMES) + X[:, 1:] * TIMES**2
    return mean, mean + 0.01 * rng.normal(size=mean.shape).cumsum(1)


def simulate_weekly_cases(X, first_seed=0):
    rows = enumerate(X.to_dict("records"), first_seed)
    curves = [epidemic(**row, seed=seed, weeks=20)["weekly_cases"] for seed, row in rows]
    return pd.DataFrame(curves, columns=[f"cases[{week + 1}]" for week in range(20)])


@pytest.fixture(scope="module")
def epidemic_model():
    X = design({"r0": (1.5, 3.5)}, 200)
    return Curves(GP("matern52")).fit(X, simulate_weekly_cases(X))


@parametrize_with_checks([Curves(Linear())])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_predictable_components_are_kept_and_the_rest_count_as_noise(rng):
    X = rng.random((200, 2))
    queries = rng.random((300, 2))
    model = Curves(Linear()).fit(X, simulate_two_components(X, rng)[1])
    mean, runs = simulate_two_components(queries, rng)
    assert 2 <= len(model.components_) <= 3  # noise tilts the first two a little out of the signal's plane
    assert rmse(mean, model.predict(queries)) < rmse(mean, runs) / 4
    assert coverage(runs, *model.predict_interval(queries, 0.9)) == pytest.approx(0.9, abs=0.035)
    assert model.predict(queries, return_std=True)[1].mean(0) == pytest.approx(
        0.01 * np.arange(1, 41) ** 0.5, rel=0.2
    )
    # A random walk's steps 20 and 40 have a correlation of √½.
    draws = model.forecast(queries)[0].sample(10) - mean
    assert np.corrcoef(draws[..., 19].ravel(), draws[..., 39].ravel())[0, 1] == pytest.approx(0.707, abs=0.1)


def test_a_scikit_learn_regressor_can_model_the_scores(rng):
    X = rng.random((200, 2))
    model = Curves(KNeighborsRegressor()).fit(X, list(simulate_two_components(X, rng)[1]))
    assert model.predict([[0.5, 0.5]]) == pytest.approx(
        simulate_two_components(np.full((1, 2), 0.5), rng)[0], abs=0.1
    )


def test_samples_of_counts_are_nonnegative_integers_and_include_extinctions(epidemic_model):
    X = pd.DataFrame({"r0": np.full(300, 2.5)})
    (forecast,) = epidemic_model.forecast(X[:1])
    runs = simulate_weekly_cases(X, 1000).to_numpy()
    draws = forecast.sample(500)[:, 0]
    assert draws.min() == epidemic_model.predict_interval(X)[0].min() == 0 and (draws % 1 == 0).all()
    assert (draws.sum(1) < 100).mean() == pytest.approx((runs.sum(1) < 100).mean(), abs=0.1)
    assert forecast.probability(above=500)[0] == pytest.approx((runs > 500).mean(0), abs=0.2)
    assert (epidemic_model.name_, epidemic_model.steps_[0], epidemic_model.output_names_[-1]) == (
        "cases",
        1,
        "cases[20]",
    )


def test_noisy_epidemics_get_a_transition_model_with_the_right_peaks_and_totals(epidemic_model):
    X = pd.DataFrame({"r0": np.full(300, 2.5)})
    runs = simulate_weekly_cases(X, 1000).to_numpy()
    draws = epidemic_model.forecast(X[:1])[0].sample(2000)[:, 0]
    assert epidemic_model.method_ == "transitions"
    for summarize, tolerance in (np.max, 0.07), (np.sum, 0.04):
        actual, drawn = (summarize(curves[curves.sum(1) > 100], axis=1) for curves in (runs, draws))
        assert np.quantile(drawn, [0.1, 0.9]) == pytest.approx(np.quantile(actual, [0.1, 0.9]), rel=tolerance)
    assert (draws.sum(1) > 5000).mean() < 0.01


@pytest.mark.parametrize("method", ["components", "transitions"])
def test_the_mean_the_intervals_and_the_draws_agree(method, rng):
    X = rng.random((100, 2))
    model = Curves(Linear(), method=method).fit(X, simulate_two_components(X, rng)[1] - 5)
    (forecast,) = model.forecast(X[:3])
    draws = forecast.sample(4000)
    assert model.method_ == method
    assert model.components_.shape[1] == len(model.residual_variance_) == 40
    assert model.predict(X[:3]) == pytest.approx(forecast.mean)
    assert model.predict(X[2:3]) == pytest.approx(forecast.mean[2:], abs=1e-4)
    assert np.abs((draws.mean(0) - forecast.mean) / forecast.sd()).max() < 0.2
    assert draws.std(0) == pytest.approx(forecast.sd(), rel=0.2)
    low, high = forecast.interval(0.8)
    assert np.mean((low <= draws) & (draws <= high)) == pytest.approx(0.8, abs=0.03)


def test_exact_curves_keep_their_components(rng):
    X = rng.random((100, 2))
    assert Curves(Linear()).fit(X, simulate_two_components(X, rng)[0]).method_ == "components"


def test_a_transition_model_is_equivariant_to_units(rng):
    X = rng.random((100, 2))
    curves = simulate_two_components(X, rng)[1][:, ::4]
    mean, sd = Curves(Linear(), method="transitions").fit(X, curves).predict(X[:5], return_std=True)
    rescaled = Curves(Linear(), method="transitions").fit(1e3 * X[::-1], 273 + 1e-3 * curves[::-1])
    assert np.sqrt(np.mean((((rescaled.predict(1e3 * X[:5]) - 273) * 1e3 - mean) / sd) ** 2)) < 0.3


def test_growth_over_decades_gets_its_small_values_right(rng):
    rates = rng.uniform(1.1, 1.8, 200)
    sizes = [np.full(200, 20)]
    for _ in range(15):
        sizes.append(rng.poisson(rates * sizes[-1]))
    model = Curves(GP("matern52")).fit(rates[:, None], np.transpose(sizes))
    assert model.predict([[1.3]])[0, [0, 5, 10]] == pytest.approx(20 * 1.3 ** np.array([0, 5, 10]), rel=0.25)


def test_cumulative_curves_never_fall_and_keep_their_start(rng):
    X = rng.random((50, 1))
    curves = rng.poisson(3 * X * np.arange(8)).cumsum(1)
    draws = Curves(Linear(), method="transitions").fit(X, curves).forecast(X)[0].sample(50)
    assert not draws[..., 0].any() and np.diff(draws).min() == 0


def test_near_a_bound_the_components_predict_the_mean_of_their_draws(rng):
    X = rng.random((60, 1))
    model = Curves(method="components").fit(X, rng.poisson(5 * X**4 * np.arange(1, 6)))
    mean, sd = model.predict([[0.1], [0.5]], return_std=True)
    draws = model.forecast([[0.1], [0.5]])[0].sample(40_000)
    assert draws.mean(0) == pytest.approx(mean, abs=0.03)
    assert draws.std(0) == pytest.approx(sd, rel=0.15)


def test_identical_curves_are_predicted(rng):
    X = rng.random((40, 2))
    assert Curves().fit(X, np.tile([3.0, 1, 4, 1, 5], (40, 1))).predict(X[:1])[0] == pytest.approx(
        [3, 1, 4, 1, 5]
    )


def test_a_saved_model_gives_the_same_results_in_python_and_in_the_cli(epidemic_model, tmp_path):
    X = pd.DataFrame({"r0": [2.0, 3.0]})
    path = tmp_path / "model.npz"
    save(epidemic_model, path)
    assert np.array_equal(load(path).forecast(X)[0].sample(5), epidemic_model.forecast(X)[0].sample(5))
    X.to_csv(tmp_path / "new.csv", index=False)
    main(["predict", str(path), str(tmp_path / "new.csv"), "--output", str(tmp_path / "out.csv")])
    table = pd.read_csv(tmp_path / "out.csv")
    assert table["cases_high[7]"].tolist() == epidemic_model.predict_interval(X)[1][:, 6].tolist()


def test_the_plot_has_the_mean_and_the_draws(epidemic_model):
    X = pd.DataFrame({"r0": [2.0]})
    ax = plots.plot_curves(epidemic_model, X, draws=3, ax=Figure().subplots())
    assert ax.lines[3].get_ydata() == pytest.approx(epidemic_model.predict(X)[0])


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (Curves(), [[1, 2, 3], [1, 2], [1, 2, 3]], "NaN at row 1, column '2'.*ffill"),
        (Curves(), pd.DataFrame(np.eye(3), columns=["a[0]", "a[1]", "b[0]"]), "steps of one curve"),
        (Curves(GP(output_transform="log")), np.eye(3) + 1, "takes no output_transform"),
        (Curves(method="analogs"), np.eye(3), "method must be"),
        (Curves(Linear(), method="transitions"), np.eye(3), "at least 8 settings"),
        (Curves(output_range=(0, 0.5)), np.eye(3), "output_range is"),
    ],
)
def test_invalid_curves_raise_a_specific_error(model, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit([[0], [1], [2]], y)


def test_without_a_model_of_the_total_the_curves_are_the_same():
    rng = np.random.default_rng(0)
    X = rng.random((40, 2))
    curves = X @ rng.random((2, 6)) + rng.normal(0, 0.05, (40, 6))
    with_total, without_total = (Curves(Linear()).fit(X, curves, total=total) for total in (True, False))
    assert with_total.model_.output_names_ == [*without_total.model_.output_names_, "total"]
    np.testing.assert_array_equal(without_total.predict_interval(X), with_total.predict_interval(X))
