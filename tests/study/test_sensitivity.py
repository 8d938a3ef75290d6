import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from SALib.analyze import sobol as analyze
from SALib.sample import sobol as sample
from scipy import stats
from sklearn.linear_model import LinearRegression

from surrogates import GP, IDW, RBFN, Curves, design, sensitivity
from surrogates.models.baselines import Constant, Linear
from surrogates.simulators.functions import ISHIGAMI_FIRST_ORDER, ISHIGAMI_TOTAL, borehole, ishigami

SQUARE = {"a": (0, 1), "b": (0, 1)}
X = design(SQUARE, 64)


def assert_indices(table, first_order, total, tolerance):
    assert list(table["first_order"]) == pytest.approx(list(first_order), abs=tolerance)
    assert list(table["total"]) == pytest.approx(list(total), abs=tolerance)


@pytest.mark.filterwarnings("error::UserWarning")
def test_ishigami_from_a_surrogate_of_512_runs():
    runs = design(ishigami.bounds, 512).to_numpy()
    result = sensitivity(GP().fit(runs, ishigami(runs)), ishigami.bounds)
    assert list(result.table.index) == ["x1", "x2", "x3"]
    assert_indices(result.table, ISHIGAMI_FIRST_ORDER, ISHIGAMI_TOTAL, 0.02)
    assert (result.table["total_high"] - result.table["total_low"]).max() < 0.1
    effect = result.effects["x2"]["y"]
    assert list(effect) == pytest.approx(list(7 * np.sin(effect.index) ** 2), abs=0.2)


def test_intervals_include_the_surrogate_error():
    runs = design(ishigami.bounds, 256)
    table = sensitivity(IDW().fit(runs, ishigami(runs)), n=2048).table
    assert np.abs(table["total"] - ISHIGAMI_TOTAL).max() > 0.05
    assert ((table["total_low"] <= ISHIGAMI_TOTAL) & (table["total_high"] >= ISHIGAMI_TOTAL)).all()


def test_sampling_intervals_have_about_95_percent_coverage():
    tables = pd.concat([sensitivity(ishigami, ishigami.bounds, 512, seed).table for seed in range(40)])
    exact = np.tile(ISHIGAMI_TOTAL, 40)
    assert 0.89 <= ((tables["total_low"] <= exact) & (exact <= tables["total_high"])).mean() < 1


def test_agrees_with_salib():
    problem = {"num_vars": 8, "names": list(borehole.bounds), "bounds": list(borehole.bounds.values())}
    y = borehole(sample.sample(problem, 4096, calc_second_order=False, seed=0))
    expected = analyze.analyze(problem, y, calc_second_order=False, seed=0)
    assert_indices(sensitivity(borehole, borehole.bounds).table, expected["S1"], expected["ST"], 0.01)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=4), st.floats(-1e6, 1e6))
def test_linear_function_has_indices_proportional_to_squared_slopes(slopes, offset):
    bounds = {f"x{j}": (0, 1) for j in range(len(slopes))}
    exact = np.square(slopes) / np.square(slopes).sum()
    assert_indices(sensitivity(lambda x: x @ slopes + offset, bounds, 2048).table, exact, exact, 0.02)


def test_a_noisy_simulator_with_declared_inputs():
    def run_simulator(rate, kind, seed):  # variances: 1/3 from rate, 1/4 from kind, 1/4 from noise
        return {"y": np.random.default_rng(seed).normal(np.log10(rate) + (kind == "b"), 0.5), "same": 0.1}

    result = sensitivity(run_simulator, {"rate": (1, 100, "log"), "kind": ["a", "b"]}, 4096)
    assert list(result.table["output"]) == ["y", "y", "same", "same"]
    assert_indices(result.table, [4 / 7, 3 / 7, 0, 0], [4 / 7, 3 / 7, 0, 0], 0.06)
    assert list(result.noise_share) == pytest.approx([0.3, 0], abs=0.03)


@pytest.mark.parametrize("model", [GP(), Linear(), Linear(output_transform="log")], ids=repr)
def test_noise_share_from_replicates(model):
    runs = design(SQUARE, 64, replicates=8)
    y = np.random.default_rng(0).normal(20 + 12**0.5 * runs["a"], 1)
    assert sensitivity(model.fit(runs, y), n=1024).noise_share["y"] == pytest.approx(0.5, abs=0.07)


def test_rows_follow_the_bounds_and_constant_inputs_may_be_omitted():
    table = sensitivity(Linear().fit(X.assign(c=5), 2 * X["a"] + X["b"]), {"b": (0, 1), "a": (0, 1)}).table
    assert list(table.index) == ["b", "a"]
    assert_indices(table, [0.2, 0.8], [0.2, 0.8], 0.01)


def test_bounds_outside_the_training_range_are_named():
    with pytest.warns(UserWarning, match="'b', 0 to 2, reach outside its training range") as caught:
        result = sensitivity(Linear().fit(X, X["a"]), {"a": (0, 1), "b": (0, 2)}, 64)
    assert result.notes == [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x[:3, 0], {}, "a row per row of X"),
        (lambda x: np.full(len(x), np.nan), {}, "finite numbers"),
        (lambda a, c: a, {}, "cannot be called with the inputs"),
        (lambda a, b: "high", {}, "one number"),
        (lambda a, b: 1 / 0, {}, "ZeroDivisionError"),
        (lambda x: x, {"n": 1000}, "power of two, such as 1024"),
        (lambda x: x, {"bounds": None}, "bounds must be a dict"),
        ("model.npz", {}, "must be a function"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*runs failed")
def test_invalid_function_raises_a_descriptive_error(function, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        sensitivity(function, **{"bounds": SQUARE} | options)


def test_plots_and_report_escape_input_names(tmp_path):
    name = r"<b>$\oops$"
    result = sensitivity(lambda x: x[:, 0] + 2 * x[:, 1], {name: (0, 1), "b": (0, 1)}, 256)
    assert [bar.get_width() for bar in result.plot().patches[2:]] == list(result.table["total"])
    assert result.plot_effects()[0].get_xlabel() == "b"
    plt.close("all")
    result.report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert ("&lt;b&gt;" in page, "<b>" in page, page.count("<img"), plt.get_fignums()) == (True, False, 3, [])


def test_model_error_is_not_estimated_at_the_training_points():
    def evaluate_g_function(x):
        return ((np.abs(4 * x - 2) + np.arange(5)) / (1 + np.arange(5))).prod(1)

    bounds = dict.fromkeys("abcde", (0, 1))
    runs = design(bounds, 256)
    model = GP("matern52", noise=0).fit(runs, evaluate_g_function(runs.to_numpy()))
    partial_variances = 1 / 3 / (1 + np.arange(5)) ** 2  # of Sobol's g function
    exact = partial_variances / ((1 + partial_variances).prod() - 1)
    table = sensitivity(model, bounds, n=2048).table
    assert ((table["first_order_low"] <= exact) & (exact <= table["first_order_high"])).all()


@pytest.mark.parametrize("offset", [0, 100])
def test_an_output_that_is_flat_almost_everywhere(offset):
    table = sensitivity(lambda x: offset + 1e3 * np.maximum(x[:, 0] - 0.9993, 0), SQUARE).table
    assert table.loc["b", "first_order"] == table.loc["b", "total"] == 0 < table.loc["a", "total"]


def test_a_product_of_inputs_with_distributions():
    distributions = {
        "a": stats.norm(2, 0.5),
        "b": stats.lognorm(0.4),
        "c": stats.triang(0.2, 1, 3),
        "k": stats.poisson(9),
    }
    squared_cvs = np.array(
        [distribution.var() / distribution.mean() ** 2 for distribution in distributions.values()]
    )
    variance = (1 + squared_cvs).prod() - 1
    table = sensitivity(lambda x: x.prod(axis=1), distributions).table
    assert_indices(
        table, squared_cvs / variance, squared_cvs / (1 + squared_cvs) * (1 + variance) / variance, 0.02
    )


def test_memory_is_linear_in_the_input_count():
    def measure_peak_memory(input_count):
        tracemalloc.start()
        sensitivity(lambda x: x[:, 0], {f"x{j}": (0, 1) for j in range(input_count)}, 1024)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(60) < 5 * measure_peak_memory(15)


class DataFrameRegressor:
    def predict(self, X):
        return 2 * X["a"] + X["b"].to_numpy()


class ArrayRegressor:
    def predict(self, X):
        return X[:, 0] + 2 * X[:, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "model",
    [
        LinearRegression().fit(X, 2 * X["a"] + X["b"]),
        LinearRegression().fit(X[["b", "a"]].to_numpy(), 2 * X["a"] + X["b"]),
        DataFrameRegressor(),
        ArrayRegressor(),
    ],
)
def test_any_fitted_regressor(model):
    result = sensitivity(model, {"b": (0, 1), "a": (0, 1)}, 1024)
    assert_indices(result.table, [0.2, 0.8], [0.2, 0.8], 0.01)
    assert "Calibrated" in result.notes[0]


def test_a_curve_by_step_and_overall():
    result = sensitivity(lambda x: {f"y[{t}]": x[:, 0] + t * x[:, 1] for t in (0, 1, 3)}, SQUARE, 2048)
    assert_indices(result.table, [3 / 13, 10 / 13], [3 / 13, 10 / 13], 0.01)
    steps = result.by_step.loc["a"]
    assert (list(steps["step"]), set(steps["output"])) == ([0, 1, 3], {"y"})
    assert_indices(steps, [1, 0.5, 0.1], [1, 0.5, 0.1], 0.01)


def test_a_model_of_curves():
    steps = np.array([0, 1, 3])
    model = Curves(Linear()).fit(X, X[["a"]].to_numpy() + X[["b"]].to_numpy() * steps)
    result = sensitivity(model, SQUARE, 1024)
    assert_indices(result.table, [3 / 13, 10 / 13], [3 / 13, 10 / 13], 0.01)
    assert_indices(result.by_step.loc["a"], [1, 0.5, 0.1], [1, 0.5, 0.1], 0.01)
    assert result.cautions == []


def test_accurate_model_has_no_cautions_and_bands_cover_the_true_effect():
    y = np.random.default_rng(0).normal(np.sin(3 * X["a"]) + 2 * X["b"] ** 2, 0.05)
    result = sensitivity(GP().fit(X, y), SQUARE, 1024)
    assert result.cautions == []
    assert str(result).startswith("y depends most on b.")
    effect = result.effects["b"]["y"]
    margin = result.effect_margins["b"]["y"]
    assert (np.abs(effect - 2 * effect.index**2 - (1 - np.cos(3)) / 3) < margin).all()
    assert margin.max() < 0.15


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        (lambda runs: 0 * runs["a"], "constant"),
        (lambda runs: runs.sum(axis=1), "a, b, c tie"),
        (lambda runs: np.random.default_rng(0).normal(runs["a"], 1), "too poor"),
    ],
)
def test_inconclusive_ranking_gives_a_caution_and_no_top_input(outputs, cause):
    runs = design(dict.fromkeys("abc", (0, 1)), 64)
    result = sensitivity(Linear().fit(runs, outputs(runs)), n=1024)
    assert cause in result.cautions[0] == str(result).splitlines()[0]
    assert "depends most" not in str(result)


def test_a_log_model_gets_the_indices_and_effects_of_its_mean():
    def compute_mean(x):  # the median does not depend on b
        return np.exp(x[:, 0] + (0.2 + x[:, 1]) ** 2 / 2)

    runs = design(SQUARE, 256, replicates=4)
    y = np.exp(np.random.default_rng(0).normal(runs["a"], 0.2 + runs["b"]))
    result = sensitivity(Linear(output_transform="log").fit(runs, y), SQUARE, 256)
    expected = sensitivity(compute_mean, SQUARE, 256)
    assert_indices(result.table, expected.table["first_order"], expected.table["total"], 0.15)
    assert result.effects["a"]["y"].mean() == pytest.approx(expected.effects["a"]["y"].mean(), rel=0.1)


@pytest.mark.filterwarnings("ignore:The bounds")
def test_a_log_models_error_does_not_inflate_its_mean():
    y = np.exp(np.random.default_rng(0).normal(4 * X["a"], 0.1))
    result = sensitivity(Linear(output_transform="log").fit(X, y), SQUARE | {"a": (0, 2)}, 64)
    assert result.effects["a"].loc[2, "y"] == pytest.approx(np.exp(8), rel=0.2)


@pytest.mark.parametrize(("model", "remedy"), [(RBFN(), "refit with a GP"), (GP(), "Add runs")], ids=repr)
def test_the_remedy_for_wide_intervals_depends_on_the_model(model, remedy):
    y = np.random.default_rng(0).normal(X["a"], 1)
    assert remedy in sensitivity(model.fit(X, y), SQUARE, 256).cautions[0]


def test_a_flat_surrogate_of_varying_runs_does_not_show_a_constant_output():
    result = sensitivity(Constant().fit(X, X["a"].rename("y")), SQUARE, 64)
    assert "too poor" in result.cautions[0]
    assert result.summary[0].startswith("No input is shown to affect y")
