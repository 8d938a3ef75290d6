import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from surrogates import GP, calibrate, design, simulate
from surrogates.models.baselines import Linear
from surrogates.simulators import epidemic, mm1_queue

SQUARE = {"a": (0, 1), "b": (0, 1)}
X = design(SQUARE, 64)


def fit_identity_model(bounds=SQUARE):
    """A model whose outputs are its inputs, so that every region is a box."""
    runs = design(bounds, 64)
    return Linear().fit(runs, runs.add_prefix("y"))


def test_box_region_has_exact_volume_and_best_match():
    errors = {"discrepancy": {"ya": 0.03}, "observation_error": [0.04, 0.1]}
    result = calibrate(fit_identity_model(), {"ya": 0.3, "yb": 0.5}, bounds=SQUARE, **errors)
    assert list(result.samples.min()) == pytest.approx([0.15, 0.2], abs=0.005)
    assert list(result.samples.max()) == pytest.approx([0.45, 0.8], abs=0.005)
    assert result.share == pytest.approx(0.3 * 0.6, abs=0.005)
    assert result.best == pytest.approx({"a": 0.3, "b": 0.5}, abs=1e-3)
    assert list(result.table["rules_out"]) == pytest.approx([0.7, 0.4], abs=0.005)
    assert list(result.table["rules_out_alone"]) == pytest.approx([0.7 * 0.6, 0.4 * 0.3], abs=0.005)
    assert list(result.implausibility(pd.DataFrame({"b": [0.3], "a": [0.5]})).iloc[0]) == pytest.approx(
        [4, 2]
    )


def test_tiny_region_is_found_and_sampled_uniformly():
    bounds = dict.fromkeys("abcdef", (0, 1))
    result = calibrate(
        fit_identity_model(bounds), dict.fromkeys(["ya", "yb", "yc", "yd"], 0.6), 1e-3 / 6, bounds=bounds
    )
    assert 0.4e-12 < result.share < 2.5e-12
    assert stats.kstest(result.samples["a"], stats.uniform(0.5995, 1e-3).cdf).statistic < 0.06
    assert stats.kstest(result.samples["f"], "uniform").statistic < 0.06


def test_both_components_of_a_disconnected_region_are_sampled():
    model = GP().fit(X, pd.DataFrame({"y": (X["a"] - 0.5) ** 2, "z": X["b"]}))
    samples = calibrate(model, {"y": 0.09, "z": 0.5}, 1e-3).samples
    assert (np.abs(np.abs(samples["a"] - 0.5) - 0.3) < 0.01).all()
    assert (samples["a"] < 0.5).mean() == pytest.approx(0.5, abs=0.15)


def test_region_and_posterior_interval_cover_the_true_input():
    bounds = {"service_rate": (1.5, 4)}
    in_region = []
    in_interval = []
    shares = []
    for seed in range(4):
        runs = simulate(mm1_queue, design(bounds, 64, seed=seed), seed=seed)
        model = GP().fit(runs[list(bounds)], runs["sojourn_time"])
        true_runs = simulate(mm1_queue, design(bounds, 6, "random", seed=seed), seed=100 + seed)
        for i, observed in enumerate(np.random.default_rng(seed).normal(true_runs["sojourn_time"], 0.01)):
            result = calibrate(model, observed, observation_error=0.01, bounds=bounds)
            low, _, high = result.intervals().iloc[0]
            in_region.append(result.contains(true_runs)[i])
            in_interval.append(low <= true_runs["service_rate"][i] <= high)
            shares.append(result.share)
    assert np.mean(in_region) >= 0.95
    assert np.mean(in_interval) >= 0.75
    assert np.median(shares) < 0.35


@pytest.mark.parametrize("threshold", [None, 2])
def test_implausibility_matches_the_standard_formula(threshold):
    runs = design(SQUARE, 256, replicates=8)
    model = Linear().fit(runs, np.random.default_rng(0).normal(runs["a"], 0.04))
    result = calibrate(model, 0.5, 0.04, threshold=threshold)
    mean, sd = model.predict(X, return_std=True)
    assert list(result.implausibility(X)["y"]) == pytest.approx(list(np.abs(mean - 0.5) / np.hypot(sd, 0.04)))
    assert result.share == pytest.approx(2 * (threshold or 3) * np.hypot(0.04, 0.04), rel=0.08)


def test_log_model_is_calibrated_on_the_log_scale():
    runs = design({"x": (0, 1)}, 400)
    model = Linear(output_transform="log").fit(runs, np.random.default_rng(0).lognormal(8 * runs["x"], 0.3))
    result = calibrate(model, 20)
    exact = stats.norm(np.log(20) / 8, 0.3 / 8)
    assert result.share == pytest.approx(6 * 0.3 / 8, rel=0.12)
    assert list(result.intervals().loc["x"]) == pytest.approx(list(exact.ppf([0.05, 0.5, 0.95])), abs=0.01)


@pytest.mark.filterwarnings("ignore:The bounds of")
@pytest.mark.parametrize("error", [0.1, 1e-4])
def test_a_normal_prior_gives_the_conjugate_posterior(error):
    bounds = {"a": stats.norm(0.4, 0.05), "b": stats.beta(2, 5)}
    result = calibrate(fit_identity_model(), {"ya": 0.6}, observation_error=error, bounds=bounds)
    variance = 1 / (0.05**-2 + error**-2)
    exact = stats.norm(variance * (0.4 / 0.05**2 + 0.6 / error**2), variance**0.5)
    assert stats.kstest(result.posterior["a"], exact.cdf).statistic < 0.06
    assert stats.kstest(result.posterior["b"], bounds["b"].cdf).statistic < 0.08
    assert result.best["a"] == pytest.approx(exact.mean(), abs=0.1 * exact.std())
    assert result.best["b"] == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(("slopes", "independent_sd"), [([1, 1, 1], 0), ([1, 1, 1], 0.02), ([1, 0, 0], 0.02)])
def test_correlated_noise_is_not_double_counted(slopes, independent_sd):
    runs = design(SQUARE, 1000)
    rng = np.random.default_rng(0)
    slopes = np.array(slopes)
    Y = (
        runs[["a"]].to_numpy() * slopes
        + rng.normal(0, 0.08, (1000, 1))
        + rng.normal(0, independent_sd, (1000, 3))
    )
    sd = (slopes @ np.linalg.pinv(0.08**2 + independent_sd**2 * np.eye(3), 1e-9) @ slopes) ** -0.5
    posterior = calibrate(Linear().fit(runs, Y), 0.5 * slopes).posterior["a"]
    assert posterior.std() == pytest.approx(sd, rel=0.15)
    assert posterior.mean() == pytest.approx(0.5, abs=sd / 2)


def test_bimodal_output_is_calibrated_within_the_observed_mode():
    runs = design({"r": (0, 1)}, 100, replicates=6)
    rng = np.random.default_rng(0)
    size = np.where(
        rng.random(600) < 0.4 + runs["r"] / 2, rng.normal(2 + 4 * runs["r"], 0.1), rng.random(600) / 10
    )
    model = GP("matern52").fit(runs, size)
    result = calibrate(model, 4.0)
    assert list(result.intervals().loc["r"]) == pytest.approx([0.459, 0.5, 0.541], abs=0.015)
    assert result.share == pytest.approx(6 * 0.1 / 4, rel=0.3)
    # An extinction is weakly informative: the posterior is proportional to 0.6 - r / 2.
    assert calibrate(model, 0.05).posterior["r"].mean() == pytest.approx(8 / 21, abs=0.06)


def test_mode_shared_by_two_outputs_is_not_double_counted():
    bounds = {"r0": (0.8, 4), "infectious_days": (2, 8)}
    runs = simulate(epidemic, design(bounds, 256))
    model = GP("matern52", output_range=(0, 5000)).fit(runs[list(bounds)], runs[["final_size", "peak"]])
    low, _, high = calibrate(model, {"final_size": 4, "peak": 2}, bounds=bounds).intervals().loc["r0"]
    # The exact matches among 30,000 runs give 0.85 to 2.98. Counting the extinction twice gives 2.0.
    assert (low, high) == pytest.approx((0.85, 2.98), rel=0.2)


def test_summary_starts_with_intervals_rounded_to_their_width():
    bounds = {"year": (2019, 2021), "net": ["ring", "star"]}
    runs = design(bounds, 64)
    result = calibrate(Linear().fit(runs, runs["year"] + 5 * (runs["net"] == "star")), 2020.3, 0.1)
    assert result.cautions == []
    assert re.match(r"90% posterior intervals: year 2020.1\d to 2020.4\d; net ring \(100%\)", str(result))
    assert "year = 2020.30," in result.summary


def test_threshold_controls_the_familywise_error_rate():
    result = calibrate(Linear().fit(X, np.tile(X[["a"]], 20)), [0.5] * 20, 0.1)
    assert (1 - 2 * stats.norm.sf(result.threshold)) ** 20 >= 0.99


def test_empty_region_warns_and_reports_the_closest_point(tmp_path):
    with pytest.warns(UserWarning, match="Everything is ruled out.*yb is still 10 standard deviations off"):
        result = calibrate(fit_identity_model(), [0.5, 2], 0.1, bounds=SQUARE)
    assert (result.share, len(result.samples), len(result.posterior)) == (0, 0, 0)
    assert result.best == pytest.approx({"a": 0.5, "b": 1}, abs=0.02)
    result.report(tmp_path / "page.html")
    assert "Everything is ruled out" in (tmp_path / "page.html").read_text("utf-8")


def test_a_second_wave_keeps_the_first_ones_exclusions_after_a_refit():
    model = fit_identity_model()
    first = calibrate(model, {"ya": 0.5}, 0.05, bounds=SQUARE)
    second = calibrate(model.fit(X, X["b"].rename("z")), 0.5, 0.1, within=first)
    assert second.share == pytest.approx(0.3 * 0.6, abs=0.005)
    points = pd.DataFrame({"a": [0.5, 0.9, 0.5], "b": [0.5, 0.5, 0.9]})
    assert list(second.contains(points)) == [True, False, False]
    assert stats.kstest(second.posterior["a"], stats.uniform(0.35, 0.3).cdf).statistic < 0.05
    with pytest.warns(UserWarning, match="wave 1 excludes them"):
        assert calibrate(fit_identity_model(), {"ya": 0.9}, 0.01, within=second).excluded_by == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observed": {"y": 1}}, "no output 'y'"),
        ({"observed": 1}, "a value for each"),
        ({"observed": {}}, "a value for each"),
        ({"observed": [1, np.nan]}, "observed must be finite"),
        ({"observed": {"ya": [1, 2]}}, "one number for each"),
        ({"discrepancy": -1}, "not negative"),
        ({"discrepancy": {"typo": 1}}, "no observed output 'typo'"),
        ({"threshold": 0}, "threshold must be a positive"),
        ({"within": X}, "result of calibrate"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        calibrate(fit_identity_model(), **{"observed": [0.5, 0.5]} | options)


def test_plot_and_report_escape_input_names(tmp_path):
    bounds = {r"<b>$\oops$": (1, 5, "log"), "k": (1, 30, "integer"), "net": [r"$\a$", "b"]}
    runs = design(bounds, 64)
    result = calibrate(Linear().fit(runs, runs["k"]), 10, 1, bounds=bounds)
    panels = result.plot()
    assert (panels.shape, panels[1, 0].get_xscale()) == ((3, 3), "log")
    assert set(panels[1, 0].lines[0].get_ydata()) <= set(range(7, 14))
    plt.close("all")
    result.report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert ("&lt;b&gt;" in page, "<b>" in page, page.count("<img")) == (True, False, 3)


@pytest.mark.parametrize("seed", [0, 3])
def test_an_observation_beyond_every_run_is_ruled_out_and_the_closest_is_on_its_side(seed):
    runs = simulate(epidemic, design(epidemic.bounds, 300, seed=seed), seed=seed)
    model = GP().fit(runs[list(epidemic.bounds)], runs[["final_size"]])
    for observed, highest_r0 in (4700, 2), (5500, 4):
        with pytest.warns(UserWarning, match="Everything is ruled out"):
            result = calibrate(model, observed, bounds=epidemic.bounds | {"r0": (0.8, highest_r0)})
        assert result.best["r0"] > 0.9 * highest_r0
        row = result.table.iloc[0]
        assert row["best_implausibility"] == pytest.approx(
            (observed - row["best_prediction"]) / row["best_sd"]
        )


def test_a_count_of_a_scalar_output_has_the_poisson_posterior():
    runs = design({"rate": (0.01, 20)}, 64)
    model = Linear().fit(runs, runs["rate"])
    result = calibrate(model, 3, bounds={"rate": (0.01, 20)}, likelihood="poisson")
    assert result.intervals().loc["rate"].tolist() == pytest.approx(
        stats.gamma(4).ppf([0.05, 0.5, 0.95]), rel=0.05
    )
    with pytest.raises(ValueError, match="Pass dispersion"):
        calibrate(model, 3, likelihood="negative_binomial")


def test_two_posterior_modes_are_reported_and_one_is_not():
    runs = design({"a": (-1, 1)}, 64)
    model = GP("rbf").fit(runs, runs["a"] ** 2)
    assert re.search(r"a has 2 modes, near -0\.[45]\d* and 0\.[45]", calibrate(model, 0.25, 0.05).summary)
    assert "modes" not in calibrate(model, 0, 0.05).summary
