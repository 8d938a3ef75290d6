"""Outputs that are not one symmetric mode, against the laws that they were drawn from."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.neighbors import KNeighborsRegressor

from surrogates import GP, IDW, RBFN, Calibrated, ClusteredGP, design, load, save
from surrogates.metrics import coverage
from surrogates.models.baselines import Linear
from surrogates.uncertainty.families import StudentT

RNG = np.random.default_rng(0)
X, NEW = RNG.random((400, 2)), RNG.random((50, 2))
A = X[:, 0]
NOISE, COIN = RNG.normal(size=400), RNG.random(400)
BIMODAL = np.where(COIN < 0.2 + 0.6 * A, 10 + 5 * X[:, 1], 0) + 0.2 * NOISE
BOUNDED = {
    "counts": (RNG.poisson(np.exp(3 * A - 2)), 0, np.inf),
    "shares": (RNG.beta(0.3 + 4 * A, 4.3 - 4 * A), 0, np.inf),  # no run ties at 1, and 1 is not special
    "yes/no": (expit(10 * A - 5) > COIN, 0, 1),
    "censored": ((3 + 8 * A + NOISE).clip(5, 9), 5, 9),
    "amounts": (RNG.gamma(1, np.exp(3 * A)), 0, np.inf),
}


@pytest.fixture(scope="module")
def bimodal_model():
    return GP("matern52").fit(X, BIMODAL)


def test_two_modes_have_their_weights_and_widths(bimodal_model):
    (forecast,) = bimodal_model.forecast(NEW)
    weight, top = 0.2 + 0.6 * NEW[:, 0], 10 + 5 * NEW[:, 1]
    assert forecast.probability(above=5) == pytest.approx(weight, abs=0.12)
    assert forecast.probability(above=2, below=8).max() < 1e-3
    inside = forecast.probability(top - 0.2, top + 0.2) / forecast.probability(above=5)
    assert inside.mean() == pytest.approx(0.683, abs=0.06)


def test_every_answer_is_of_the_same_distribution(bimodal_model):
    (forecast,) = bimodal_model.forecast(NEW[:5])
    draws, (mean, sd) = forecast.sample(40_000), bimodal_model.predict(NEW[:5], return_std=True)
    assert bimodal_model.predict(NEW[:5]) == pytest.approx(mean)
    assert (draws.mean(0), draws.std(0)) == (pytest.approx(mean, abs=0.1), pytest.approx(sd, rel=0.02))
    for p in (1e-4, 0.1, 0.95):
        assert forecast.probability(below=forecast.quantile(p)) == pytest.approx(p)
    assert bimodal_model.predict_interval(NEW[:5], 0.9)[1] == pytest.approx(
        np.quantile(draws, 0.95, axis=0), abs=0.03
    )


def test_a_skewed_mode_has_its_tails():
    (forecast,) = Linear().fit(X, A - 1 + RNG.exponential(size=400)).forecast(NEW)
    for p in (0.5, 0.05, 0.01):
        assert 1 / 1.5 < forecast.probability(above=NEW[:, 0] - 1 + stats.expon.isf(p)).mean() / p < 1.5
    assert forecast.probability(below=NEW[:, 0] - 1.5).mean() < 0.005  # a symmetric one gives 0.07
    assert (forecast.probability(above=12) > 0).all()  # past every run


@pytest.mark.parametrize(
    "model", [Linear(), IDW(), Calibrated(KNeighborsRegressor(20)), GP("matern52")], ids=repr
)
@pytest.mark.parametrize("kind", BOUNDED)
def test_nothing_crosses_a_bound_that_the_runs_show(model, kind):
    y, low, high = BOUNDED[kind]
    (forecast,) = model.fit(X, y).forecast(wide := 2 * NEW - 0.5)
    draws = forecast.sample(300)
    for values in (forecast.mean, draws, np.array(model.predict_interval(wide, 0.9999))):
        assert low <= values.min() and values.max() <= high
    assert not forecast.probability(below=low).any() and not forecast.probability(above=high).any()
    assert (draws % 1 == 0).all() == (kind in ("counts", "yes/no"))


def test_a_yes_no_output_gives_a_probability():
    model = GP("matern52").fit(X, BOUNDED["yes/no"][0])
    assert model.predict(NEW) == pytest.approx(expit(10 * NEW[:, 0] - 5), abs=0.15)
    assert model.forecast(NEW)[0].probability(above=0) == pytest.approx(model.predict(NEW), abs=1e-6)


def test_a_point_mass_has_its_probability():
    (forecast,) = GP("matern52").fit(X, BOUNDED["censored"][0]).forecast(NEW)
    error = 1 - forecast.probability(above=5) - stats.norm.cdf(2 - 8 * NEW[:, 0])
    assert np.abs(error).mean() < 0.04


@pytest.mark.parametrize("log", [None, "log"])
@pytest.mark.parametrize("y", [BIMODAL + 1, BOUNDED["censored"][0], 1 + BOUNDED["counts"][0]])
@pytest.mark.parametrize("model_class", [Linear, partial(GP, "matern52")], ids=["Linear", "GP"])
def test_the_gradient_and_the_file_agree_with_the_prediction(model_class, y, log, tmp_path):
    model = model_class(output_transform=log, output_range=(y.min(), None)).fit(X, y)
    rises = [model.predict(NEW + step) - model.predict(NEW - step) for step in 1e-6 * np.eye(2)]
    agrees = np.isclose(model.predict_gradient(NEW), np.transpose(rises) / 2e-6, rtol=0.01, atol=1e-4)
    assert agrees.mean() > 0.95 if log else agrees.all()  # the median of a mixture jumps between its modes
    save(model, tmp_path / "model.npz")
    again = load(tmp_path / "model.npz")
    assert np.array_equal(again.forecast(NEW)[0].sample(9), model.forecast(NEW)[0].sample(9))


def test_far_from_the_runs_either_mode_may_occur():
    model = GP("matern52").fit(X, A > 0.5)
    assert 0.3 < model.forecast([[6.0, 6.0]])[0].probability(above=0)[0] < 0.7


def test_normal_noise_stays_a_student_t_and_symmetric_keeps_any_noise_so():
    assert type(GP().fit(X, A + NOISE).forecast(NEW)[0]) is StudentT
    assert type(GP("matern52", distribution="symmetric").fit(X, BIMODAL).forecast(NEW)[0]) is StudentT


def test_parameters_that_a_component_cannot_meet_leave_one_mode():
    (forecast,) = ClusteredGP("matern52", n_clusters=300).fit(X, BIMODAL).forecast(NEW)
    assert len(forecast.get_modes()) == 1


@pytest.mark.parametrize("decimals", [0, 2])
def test_a_profit_that_was_always_positive_can_be_a_loss(decimals):
    rng = np.random.default_rng(2)
    inputs = rng.uniform(0.2, 1, (40, 3))
    profit = -2500 + inputs @ [9000, 6000, 4000] + rng.normal(0, 300, 40)
    (forecast,) = GP().fit(inputs, profit.round(decimals)).forecast([[0.05, 0.05, 0.05]])
    assert profit.min() > 0
    assert forecast.mean == pytest.approx(-1550, abs=500)
    assert forecast.probability(below=0) > 0.8


def test_one_is_no_special_value():
    y = (0.03 + 0.15 * A) * np.random.default_rng(1).exponential(size=400)
    small, large = (GP().fit(X, unit * y).forecast([[1, 0.5]])[0].probability(above=unit) for unit in (1, 60))
    assert y.max() < 1
    assert small == pytest.approx(large, rel=0.01)
    assert 1 / 5 < small[0] / np.exp(-1 / 0.18) < 5


def test_rare_counts_are_drawn_at_their_rate():
    (forecast,) = GP().fit(X, np.random.default_rng(0).poisson(0.05, 400)).forecast(NEW)
    assert forecast.probability(above=0).mean() == pytest.approx(1 - np.exp(-0.05), abs=0.025)
    assert forecast.sample(5000).mean() == pytest.approx(forecast.mean.mean(), rel=0.05)


def test_identical_replicates_make_no_bound():
    inputs = design({"a": (0, 1), "b": (0, 1)}, 20).to_numpy()
    y = np.sin(5 * inputs[:, 0]) + 4 * inputs[:, 1] ** 2
    assert GP().fit(inputs.repeat(3, 0), y.repeat(3)).predict([[0.3, 1.05]]) > y.max()


@pytest.mark.parametrize("model", [GP(), IDW(), RBFN()], ids=repr)
def test_replicates_give_their_setting_its_own_noise(model):
    rng = np.random.default_rng(0)
    settings = np.array([(a, b) for a in (0, 1) for b in range(5)])
    sd = np.array([0.1, 0.1, 1, 0.1, 0.1, 0.5, 2, 0.5, 0.1, 1])
    model.fit(settings.repeat(20, 0), rng.normal(settings.sum(1), sd, (20, 10)).T.ravel())
    new_runs = rng.normal(settings.sum(1), sd, (1000, 10))
    low, high = model.predict_interval(settings)
    assert ((low <= new_runs) & (new_runs <= high)).mean(0).min() > 0.85
    ratio = model.predict(settings, return_std=True)[1] / sd
    assert ratio[sd >= 1] == pytest.approx(1, abs=0.4)
    assert np.median(ratio[sd == 0.1]) < 2.5


def test_few_noisy_runs_seldom_give_far_too_narrow_intervals():
    def simulate(X, rng):
        signal = np.sin(3 * X[:, 0]) + 2 * X[:, 1] ** 2 + X[:, 0] * X[:, 2] + 1.5 * X[:, 2]
        return rng.normal(signal, 0.1)

    coverages = []
    for seed in range(100, 145):
        rng = np.random.default_rng(seed)
        inputs, queries = rng.random((10 + 5 * (seed % 3), 3)), rng.random((300, 3))
        model = GP().fit(inputs, simulate(inputs, rng))
        coverages.append(coverage(simulate(queries, rng), *model.predict_interval(queries)))
    assert np.mean(coverages) > 0.93
    assert np.sum(np.array(coverages) < 0.8) <= 3


@pytest.mark.parametrize("model", [GP(), IDW(), RBFN()], ids=repr)
@pytest.mark.parametrize("count", [3, 7])
def test_outliers_are_named(model, count, recwarn):
    clean = np.sin(3 * A[:100]) + X[:100, 1] ** 2 + 0.05 * NOISE[:100]
    model.fit(X[:100], clean)
    assert not recwarn.list
    rows = np.arange(count) * 13
    y = clean.copy()
    y[rows] += 4 * (-1) ** rows
    with pytest.warns(UserWarning, match=f"outliers.* rows {', '.join(map(str, rows))} "):
        model.fit(X[:100], y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model", [GP(), IDW(), RBFN(), Linear()], ids=repr)
def test_a_steep_edge_is_no_outlier(model):
    rates = np.linspace(1.1, 10, 20)
    assert model.fit(rates[:, None], 1 / (rates - 1)).fitted_.outputs[0].outlier_rows == []


def test_a_stated_range_holds_and_is_checked():
    model = GP("rbf", noise=0.01, output_range=(0, 1)).fit(X[:9], A[:9])
    assert np.array(model.predict_interval([[50, 0]], 0.9999)).ravel().tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"output_range is \(0, 0.5\), but y has 0.6\d+ at row 0"):
        Linear(output_range=(0, 0.5)).fit(X, A)
    with pytest.raises(ValueError, match=r"must be \(low, high\)"):
        Linear(output_range=1).fit(X, A)


@pytest.mark.parametrize("seed", range(4))
def test_one_replicate_does_not_widen_the_intervals(seed):
    rng = np.random.default_rng(seed)
    X = rng.random((190, 1))
    y = 3 * np.sin(4 * X[:, 0]) + rng.normal(0, 0.3, 190)
    replicate = y[0] + 0.6
    model = GP("matern52").fit(np.r_[X, X[:1]], np.r_[y, replicate])
    low, high = model.predict_interval(np.linspace(0.1, 0.9, 50)[:, None])
    assert np.mean(high - low) / 2 == pytest.approx(1.96 * 0.3, rel=0.25)


def test_the_highest_run_of_a_clean_table_is_no_outlier(recwarn):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"rate": rng.random(24), "policy": ["low", "high"] * 12})
    IDW().fit(X, np.sin(4 * X["rate"]) + (X["policy"] == "low") + rng.normal(0, 0.1, 24))
    assert not recwarn
