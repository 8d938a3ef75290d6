"""Calibration to a curve, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from surrogates import Curves, calibrate, design, load, save
from surrogates.models.baselines import Linear
from surrogates.simulators import epidemic
from surrogates.study.observations import CountNoise

# An autoregression that is linear in its inputs, so that the posterior is normal.
STEP_COUNT = 12
POLICY_STEP = 8
BOUNDS = {"drift": (-2, 2), "policy": (0, 2)}
LAGS = np.subtract.outer(np.arange(STEP_COUNT), np.arange(STEP_COUNT))
RESPONSE = np.tril(0.7 ** np.abs(LAGS))  # of each step, to a shock at each step
DRIFT_EFFECT = RESPONSE.sum(1)
POLICY_EFFECT = RESPONSE[:, POLICY_STEP:].sum(1)
OBSERVED = np.r_[0.9, np.nan, 0.2, 1.5, np.nan, 2.4, [np.nan] * 6]
QUANTILES = [0.05, 0.5, 0.95]


@pytest.fixture(scope="module", params=["components", "transitions"])
def autoregression(request):
    X = design(BOUNDS, 512)
    curves = np.outer(X["drift"], DRIFT_EFFECT) + np.outer(X["policy"], POLICY_EFFECT)
    curves += np.random.default_rng(0).normal(size=curves.shape) @ RESPONSE.T
    return Curves(Linear(), method=request.param).fit(X, curves)


@pytest.fixture(scope="module")
def calibration(autoregression):
    return calibrate(autoregression, OBSERVED, observation_error=0.5, bounds=BOUNDS)


def condition_exactly(error):
    """The means and sds of the drift and of each step without the policy, under a flat prior."""
    effects = np.r_[1, DRIFT_EFFECT]
    covariance = 1e4 * np.outer(effects, effects) + np.pad(RESPONSE @ RESPONSE.T, (1, 0))
    seen = 1 + np.flatnonzero(np.isfinite(OBSERVED))
    gain = covariance[:, seen] @ np.linalg.inv(covariance[seen][:, seen] + error**2 * np.eye(len(seen)))
    return gain @ OBSERVED[seen - 1], np.sqrt(np.diag(covariance - gain @ covariance[seen]).clip(min=0))


@pytest.mark.parametrize("error", [0, 0.5])
def test_the_posterior_and_the_trajectories_are_those_of_the_normal_model(autoregression, error):
    result = calibrate(autoregression, OBSERVED, observation_error=error, bounds=BOUNDS)
    draws = np.c_[result.posterior["drift"], result.sample_curves(4000, {"policy": 0})]
    means, sds = condition_exactly(error)
    assert (np.abs(draws.mean(0) - means) <= 0.3 * sds + 1e-4).all()
    assert draws.std(0) == pytest.approx(sds, rel=0.2, abs=1e-3)
    assert result.posterior["policy"].std() == pytest.approx(2 / 12**0.5, rel=0.1)
    assert list(result.table.index) == ["y[0]", "y[2]", "y[3]", "y[5]"]
    assert result.cautions == []


def test_a_huge_error_and_an_absent_key_are_gaps_too(autoregression, calibration):
    errors = np.where(np.isnan(OBSERVED), 1e4, 0.5)
    by_name = {
        name: value for name, value in zip(autoregression.output_names_, OBSERVED, strict=True) if value > 0
    }
    for observed, error in (np.nan_to_num(OBSERVED), errors), (by_name, 0.5):
        result = calibrate(autoregression, observed, observation_error=error, bounds=BOUNDS)
        assert result.intervals().to_numpy() == pytest.approx(calibration.intervals().to_numpy(), abs=0.12)


def test_scenarios_are_paired_and_share_their_past(calibration):
    without, with_policy = (calibration.sample_curves(501, {"policy": value}, seed=3) for value in (0, 2))
    effects = with_policy - without
    assert effects.shape == (501, STEP_COUNT) and not effects[:, :6].any()
    assert effects.sum(1).mean() == pytest.approx(2 * POLICY_EFFECT.sum(), rel=0.15)
    assert effects[:, -1].std() < without[:, -1].std() / 2
    assert np.array_equal(without, calibration.sample_curves(501, {"policy": 0}, seed=3))


def test_an_input_that_moves_the_observed_steps_is_no_scenario(autoregression, calibration):
    with pytest.raises(ValueError, match=r"'drift' already affects y\[0\]"):
        calibration.sample_curves(1, {"drift": 0})
    later = calibrate(autoregression, {"y[0]": 0, "y[8]": 1}, observation_error=1)
    with pytest.raises(ValueError, match=r"'policy' already affects y\[8\]"):
        later.sample_curves(1, {"policy": 0})
    with pytest.raises(ValueError, match="within its training range"):
        calibration.sample_curves(1, {"policy": 3})
    with pytest.raises(ValueError, match="no input 'speed'"):
        calibration.sample_curves(1, {"speed": 1})


def test_scenarios_are_checked_by_setting_for_interactions_and_for_noise():
    def calibrate_first_step(X, first_step):
        curves = np.c_[first_step, first_step + X["policy"]]
        return calibrate(Curves(Linear()).fit(X, curves), [0, np.nan], observation_error=1)

    rng = np.random.default_rng(0)
    X = design({"a": (-1, 1), "b": (-1, 1), "sd": (0.05, 1), "policy": (0, 1)}, 400)
    result = calibrate_first_step(X, rng.normal(X["a"] * X["b"], X["sd"]))
    for name in "a", "sd":
        with pytest.raises(ValueError, match="already affects"):
            result.sample_curves(1, {name: 0.5})
    X = design({"a": (-1, 1), "policy": (0, 1)}, 20, "random", replicates=20)
    result = calibrate_first_step(X, rng.normal(3 * X["a"] + np.sin(8 * X["a"]), 0.05))
    assert result.sample_curves(1, {"policy": 0.5}).shape == (1, 2)


def test_an_input_that_acts_later_keeps_its_prior_on_an_exact_curve():
    steps = np.arange(12)
    bounds = {"rate": (0.3, 0.9), "policy": (0, 0.3)}

    def simulate(rate, policy):
        return np.exp(-policy * (steps - 5).clip(min=0)) / (1 + 20 * np.exp(-rate * steps))

    X = design(bounds, 40)
    model = Curves().fit(X, [simulate(*row) for row in X.to_numpy()])
    intervals = calibrate(model, np.where(steps < 6, simulate(0.8, 0.08), np.nan), bounds=bounds).intervals()
    assert intervals.loc["rate", "low"] < 0.8 < intervals.loc["rate", "high"] < 0.82
    assert intervals.loc["policy", "low"] < 0.06 and intervals.loc["policy", "high"] > 0.24


def test_labeled_observations_are_matched_by_label(autoregression, calibration):
    for observed in (
        pd.Series(OBSERVED)[::-1],
        pd.DataFrame([OBSERVED[::-1]], columns=autoregression.output_names_[::-1]),
    ):
        assert calibrate(autoregression, observed).table["observed"].equals(calibration.table["observed"])


def test_a_later_wave_stays_within_the_earlier_one(autoregression):
    first = calibrate(autoregression, OBSERVED, observation_error=0.5, bounds=BOUNDS | {"drift": (0.5, 2)})
    second = calibrate(autoregression, OBSERVED, observation_error=0.5, bounds=BOUNDS, within=first)
    assert first.contains(second.posterior).all()
    assert second.intervals().to_numpy() == pytest.approx(first.intervals().to_numpy(), abs=0.12)


def test_the_report_has_a_fan_and_no_components(calibration, tmp_path):
    calibration.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert 'alt="y against step"' in page and "total from y[6] on" in page and "component 1" not in page


@pytest.mark.parametrize(
    ("observed", "options", "message"),
    [
        ([np.nan] * 12, {}, "at least one step"),
        ([1, 2], {}, "each of the 12 steps of the curve, not 2. Pass NaN"),
        ([np.inf] * 12, {}, "observed must be finite"),
        ([1] * 12, {"observation_error": [np.nan] * 12}, "observation_error must be finite"),
        ([-1] * 12, {"likelihood": "poisson"}, r"y\[0\] is observed as -1. Pass raw counts"),
        (OBSERVED, {"likelihood": "negative_binomial"}, "observed as 0.9"),
        ([1] * 12, {"likelihood": "binomial"}, "likelihood must be one of"),
        ([1] * 12, {"likelihood": "poisson", "dispersion": 2}, "dispersion needs likelihood="),
        ([1] * 12, {"likelihood": "negative_binomial", "dispersion": 0}, "dispersion must be a positive"),
    ],
)
def test_bad_observations_raise_a_specific_error(autoregression, observed, options, message):
    with pytest.raises(ValueError, match=message):
        calibrate(autoregression, observed, **options)


def test_deviance_residuals_give_the_count_distributions():
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 40, 50).astype(float)
    means = rng.uniform(0.1, 40, (20, 1))
    noise = CountNoise(1, is_estimated=True).from_unit(rng.random((20, 1)))
    normal = stats.norm.logpdf(
        noise.compute_residuals(counts, means), 0, noise.compute_variance(counts) ** 0.5
    )
    expected = stats.nbinom.logpmf(counts, noise.dispersion, noise.dispersion / (noise.dispersion + means))
    assert np.ptp(normal + noise.compute_log_correction(counts) - expected, axis=0).max() < 1e-6


RATE_BOUNDS = {"rate": (0.1, 30)}
EXPOSURE = np.linspace(0.5, 2, 80)


@pytest.fixture(scope="module")
def exact_rates():
    X = design(RATE_BOUNDS, 32)
    return Curves(Linear()).fit(X, np.outer(X["rate"], EXPOSURE))


def test_poisson_counts_of_an_exact_curve_give_a_gamma_posterior(exact_rates):
    observed = np.r_[0, 3, np.nan, 1, [np.nan] * 76]
    expected = stats.gamma(5, scale=1 / EXPOSURE[[0, 1, 3]].sum()).ppf(QUANTILES)
    result = calibrate(exact_rates, observed, bounds=RATE_BOUNDS, likelihood="poisson")
    assert result.intervals().loc["rate"].tolist() == pytest.approx(expected, rel=0.06)
    assert np.quantile(result.sample_curves(4000)[:, -1], QUANTILES) == pytest.approx(2 * expected, rel=0.06)


def test_the_dispersion_is_estimated_as_on_a_grid(exact_rates):
    observed = np.random.default_rng(0).negative_binomial(4, 4 / (4 + 10 * EXPOSURE))
    rates = np.linspace(5, 15, 201)
    sizes = stats.halfnorm.isf((np.arange(400) + 0.5) / 400)[:, None, None] ** -2
    log_likelihoods = stats.nbinom.logpmf(observed, sizes, sizes / (sizes + rates[:, None] * EXPOSURE)).sum(
        -1
    )
    weights = special.softmax(log_likelihoods)
    result = calibrate(exact_rates, observed, bounds=RATE_BOUNDS, likelihood="negative_binomial")
    expected = np.quantile(rates, QUANTILES, weights=weights.sum(0), method="inverted_cdf")
    assert result.intervals().loc["rate"].tolist() == pytest.approx(expected, abs=0.15)
    assert result.dispersion == pytest.approx(np.average(sizes.ravel(), weights=weights.sum(1)), rel=0.1)


def test_an_exact_curve_without_error_gives_its_input(exact_rates):
    assert calibrate(exact_rates, 7 * EXPOSURE).intervals().to_numpy() == pytest.approx(7, rel=1e-5)


def test_an_epidemics_forecast_continues_the_observed_weeks(tmp_path):
    X = design({"r0": (1.2, 3.5)}, 200)
    curves = [epidemic(r0, seed=seed, weeks=20)["weekly_cases"] for seed, r0 in enumerate(X["r0"])]
    save(Curves(Linear()).fit(X, curves), tmp_path / "model.npz")
    truth = epidemic(2, seed=3, weeks=20)["weekly_cases"]
    observed = np.r_[np.random.default_rng(1).poisson(truth[:10]), [np.nan] * 10]
    result = calibrate(load(tmp_path / "model.npz"), observed, likelihood="poisson")
    totals = result.sample_curves(2000).sum(1)
    assert np.nansum(observed) < totals.min() and totals.max() < 5000
    assert np.quantile(totals, 0.01) < truth.sum() < np.quantile(totals, 0.99)
    assert result.intervals(0.99).loc["r0", "low"] < 2 < result.intervals(0.99).loc["r0", "high"] < 2.5


def sample_sine_curves(a, rng):
    """Curves of 50 steps, whose noise is a shift of `a` by 0.05."""
    a = rng.normal(a, 0.05)[:, None]
    return pd.DataFrame(a * np.sin(np.arange(50) / 8), columns=[f"sick[{t}]" for t in range(50)])


def test_correlated_curve_steps_are_not_double_counted():
    runs = design({"a": (0, 1)}, 300)
    rng = np.random.default_rng(0)
    model = Curves(Linear()).fit(runs, sample_sine_curves(runs["a"], rng))
    observed = 0.4 * np.sin(np.arange(50) / 8)
    for observation in (
        observed,
        pd.Series(observed),
        {"sick": observed},
        pd.Series(observed, model.output_names_),
    ):
        result = calibrate(model, observation)
        assert result.posterior["a"].mean() == pytest.approx(0.4, abs=0.01)
        assert result.posterior["a"].std() == pytest.approx(0.05, rel=0.15)
        assert result.cautions == []
    noisy = calibrate(model, observed, observation_error=0.5).posterior["a"].std()
    assert noisy == pytest.approx(np.hypot(0.05, 0.5 * 0.4 / np.linalg.norm(observed)), rel=0.15)
    with pytest.warns(UserWarning, match="Everything is ruled out"):
        mismatch = calibrate(model, observed + (-1) ** np.arange(50))
    assert "shape that the runs do not show" in mismatch.cautions[0]


def sample_pulse_curves(size, rng, jitter):
    """Curves of 40 steps whose total is `size`, with a peak at a random time."""
    shapes = stats.norm.pdf(np.arange(40), rng.normal(20, jitter, (len(size), 1)), 2)
    return np.asarray(size)[:, None] * shapes / shapes.sum(axis=1, keepdims=True)


def test_a_curve_is_about_as_informative_as_its_total():
    runs = design({"a": (1, 2)}, 300)
    rng = np.random.default_rng(0)
    model = Curves(Linear()).fit(runs, sample_pulse_curves(rng.normal(runs["a"], 0.01), rng, jitter=4))
    result = calibrate(model, sample_pulse_curves([1.4], rng, jitter=4)[0])
    posterior = result.posterior["a"]
    assert result.table["rules_out"].idxmax() == "total" and result.share < 0.5
    assert posterior.mean() == pytest.approx(1.4, abs=0.01)
    assert 0.008 < posterior.std() < 0.015


def test_a_curves_total_and_scores_share_their_observation_error():
    runs = design({"a": (1, 2)}, 64)
    shape = 1 + np.arange(20) / 20
    model = Curves(Linear()).fit(runs, np.outer(runs["a"], shape))
    posterior = calibrate(model, 1.5 * shape, observation_error=0.3).posterior["a"]
    assert posterior.std() == pytest.approx(0.3 / np.linalg.norm(shape), rel=0.1)


def test_rounded_shares_are_not_ruled_out_by_their_total():
    runs = design({"a": (0, 1)}, 64)
    first = np.random.default_rng(0).normal(runs["a"], 0.02)
    model = Curves(Linear()).fit(runs, np.c_[first, first, 1 - 2 * first])
    assert calibrate(model, [0.33, 0.33, 0.33]).best["a"] == pytest.approx(1 / 3, abs=0.02)
