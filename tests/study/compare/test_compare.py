from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import ExtraTreesRegressor, VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import BayesianRidge, LinearRegression
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from surrogates import GP, IDW, Calibrated, compare, design, load, load_fertility, save, sensitivity, simulate
from surrogates.models.baselines import Linear
from surrogates.study.compare.cautions import check_intervals
from surrogates.study.compare.scores import LEVELS, compute_regional_coverage
from surrogates.study.predictions import build_prediction_table


def draw_runs(n=60, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"a": rng.random(n), "b": rng.random(n)})
    return table.assign(
        line=3 * table.a - table.b + rng.normal(0, 0.1, n), wave=np.sin(9 * table.a), noise=rng.normal(size=n)
    )


RUNS = draw_runs()
X = RUNS[["a", "b"]]


def get_column(result, name):
    return result.table.set_index("model")[name]


def test_each_output_gets_its_own_verdict_and_best_predicts_them_all(tmp_path):
    result, new = compare(RUNS, ["line", "wave", "noise"]), draw_runs(seed=1)
    assert set(result.table["model"]) == {"Constant", "Linear", "IDW", "RBFN", "SGRBF", "GP"}
    assert len(result.table) == 18
    assert (result.table["error"] == "").all()
    assert result.verdicts["line"].startswith("Use Linear")
    assert result.verdicts["noise"].startswith("Nothing beats the constant")
    save(result.best, tmp_path / "m.npz")
    mean, sd = load(tmp_path / "m.npz").predict(new, return_std=True)
    np.testing.assert_allclose(mean[:, 0], LinearRegression().fit(X, RUNS.line).predict(new[["a", "b"]]))
    assert np.median(np.abs(mean[:, 1] - new.wave)) < 0.01
    np.testing.assert_allclose(mean[:, 2], RUNS.noise.mean())
    assert sd.shape == (60, 3)


def test_a_mixed_best_serves_the_rest_of_the_study():
    best = compare(RUNS, ["line", "wave"], [IDW()], ignore="noise").best
    assert sensitivity(best, None).table["first_order"].tolist() == pytest.approx([0.9, 0.1, 1, 0], abs=0.05)


def test_groups_give_scikit_learns_errors():
    groups = np.arange(60) // 15
    predicted = cross_val_predict(LinearRegression(), X, RUNS.wave, groups=groups, cv=LeaveOneGroupOut())
    for result in (
        compare(X, RUNS.wave, [], groups=groups),
        compare(X.assign(g=groups), RUNS.wave, [], groups="g"),
    ):
        assert get_column(result, "rmse")["Linear"] == pytest.approx(
            np.sqrt(np.mean((predicted - RUNS.wave) ** 2))
        )


def test_a_test_set_gives_scikit_learns_errors():
    test = draw_runs(30, seed=1)
    errors = LinearRegression().fit(X, RUNS.line).predict(test[["a", "b"]]) - test.line
    for given in (test, (test[["b", "a"]], test.line.to_numpy())):
        result = compare(X, RUNS.line, [], test=given)
        assert get_column(result, "rmse")["Linear"] == pytest.approx(np.sqrt(np.mean(errors**2)))
        assert get_column(result, "coverage")["Linear"] > 0.8


def test_replicates_cannot_leak_and_give_the_noise_floor():
    table = pd.concat([RUNS] * 4, ignore_index=True).assign(seed=range(240))
    y = table.noise + np.random.default_rng(5).normal(0, 0.1, 240)
    result = compare(table[["a", "b", "seed"]], y, [KNeighborsRegressor(1)])
    assert (
        get_column(result, "rmse")["KNeighborsRegressor"] > 1
    )  # 0.14 if a replicate were in the training rows
    assert result.table["noise_floor"].tolist() == pytest.approx([0.1] * 3, rel=0.15)
    assert result.left_out == {"seed": "a seed"}


def test_folds_are_shuffled_whatever_the_order_units_or_workers():
    ordered, models = RUNS.sort_values("a"), [KNeighborsRegressor(1)]
    first = get_column(compare(ordered[["a"]], ordered.wave, models), "rmse")
    assert first["KNeighborsRegressor"] < 0.25  # unshuffled folds would each be an extrapolation
    assert get_column(
        compare(1000 * X[["a"]], RUNS.wave, models, n_jobs=2), "rmse"
    ).tolist() == pytest.approx(first.tolist())
    assert get_column(compare(X[["a"]], RUNS.wave, models, seed=1), "rmse").tolist() != pytest.approx(
        first.tolist()
    )


class RowLimitedRegressor(RegressorMixin, BaseEstimator):
    """Knows the answer, unless it is given `limit` rows."""

    def __init__(self, limit=0):
        self.limit = limit

    def fit(self, X, y):
        if len(X) >= self.limit:
            raise MemoryError("too many rows")
        return self

    def predict(self, X):
        return np.sin(9 * X["a"])


@pytest.mark.parametrize("limit", [0, 60], ids=["in the folds", "on all rows"])
def test_a_failing_model_stops_no_other(limit):
    result = compare(X, RUNS.wave, [IDW()], add={"mine": RowLimitedRegressor(limit)})
    assert get_column(result, "error")["mine"] == "MemoryError: too many rows"
    assert np.isnan(get_column(result, "rmse")["mine"])
    assert isinstance(result.best, IDW)
    assert "mine failed: MemoryError" in repr(result)


class EstimatorHolder:
    """A wrapper that scikit-learn's `get_params` cannot see into."""

    def __init__(self, estimator):
        self.parts = {"estimator": [estimator]}

    def fit(self, X, y):
        self.parts["estimator"][0].fit(X, y)

    def predict(self, X):
        return self.parts["estimator"][0].predict(X)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        make_pipeline,
        Calibrated,
        TransformedTargetRegressor,
        EstimatorHolder,
        lambda model: VotingRegressor([("a", LinearRegression()), ("b", make_pipeline(model))]),
        lambda model: GridSearchCV(TransformedTargetRegressor(), {"regressor": [model]}),
    ],
)
def test_a_frozen_estimator_is_refused_inside_any_wrapper(wrap):
    fitted = KNeighborsRegressor(1).fit(X, RUNS.noise)
    with pytest.raises(ValueError, match="'mine' is or contains a FrozenEstimator"):
        compare(X, RUNS.noise, {}, add={"mine": wrap(FrozenEstimator(fitted))})
    # Unfrozen, it is refitted in each fold, and cannot predict noise.
    assert get_column(compare(X, RUNS.noise, {"mine": wrap(fitted)}, folds=2), "rmse")["mine"] > 0.8


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("method", ["crps", "probability"])
def test_a_non_finite_score_is_that_models_failure(monkeypatch, method, value):
    forecast = Linear.forecast

    def forecast_with_invalid_score(model, X):
        forecasts = forecast(model, X)
        invalid = np.full(len(X), value if method == "crps" else np.nan)
        if type(model) is Linear:
            setattr(forecasts[0], method, lambda *args, **kwargs: invalid)
        return forecasts

    monkeypatch.setattr(Linear, "forecast", forecast_with_invalid_score)
    result = compare(X, RUNS.line, {})
    assert "NaN or infinity" in get_column(result, "error")["Linear"]
    assert get_column(result, "best")["Constant"]


def test_a_failed_trial_of_the_logarithm_is_noted():
    class FailingIDW(IDW):
        def fit(self, X, y, groups=None):
            raise RuntimeError("no convergence")

    result = compare(X, np.exp(8 * RUNS.line), [FailingIDW()])
    assert result.notes == ["Could not try the logarithm of 'line': RuntimeError: no convergence"]


def test_categories_work_in_foreign_models_and_a_rare_one_is_counted():
    table = X.assign(policy=["rare"] + ["low", "high"] * 29 + ["low"], on=X.b > 0.5)
    y, models = RUNS.line + 5 * (table.policy == "low"), [BayesianRidge(), ExtraTreesRegressor(5)]
    result = compare(table, y, models)
    assert get_column(result, "rmse")["BayesianRidge"] < 0.15
    assert get_column(result, "coverage")["BayesianRidge"] > 0.85
    assert get_column(result, "coverage")["ExtraTreesRegressor"] > 0.85
    assert get_column(result, "rmse").equals(get_column(compare(table, y, models), "rmse"))
    assert "1 runs were not scored" in result.notes[0]
    with pytest.raises(ValueError, match="'medium'"):
        result.best.predict(table.assign(policy="medium"))


def test_a_failed_run_is_lost_only_to_its_own_output():
    table = RUNS.assign(wave=RUNS.wave.where(RUNS.index >= 7))
    result = compare(table, ["line", "wave"], [], ignore="noise")
    assert "7 of 60 runs as failed" in result.notes[0]
    np.testing.assert_allclose(result.best.predict(X)[:, 0], LinearRegression().fit(X, RUNS.line).predict(X))


def test_arrays_keep_their_constant_column_and_exact_fits_go_to_the_simpler_model():
    x = np.c_[X, np.ones(60)]
    result = compare(x, 2 * x[:, 0] + 1e6, [LinearRegression()])
    assert result.left_out == {"x2": "constant"}
    assert result.verdicts["y"].startswith("Use Linear:")
    np.testing.assert_allclose(result.best.predict(x), 2 * x[:, 0] + 1e6, rtol=1e-12)
    for slope in (1, 3, 7):
        assert compare(x, slope * x[:, 0], [LinearRegression()]).verdicts["y"].startswith("Use Linear:")
    assert compare(x, np.zeros(60), [IDW()]).verdicts["y"].startswith("Nothing beats")


def test_a_large_table_is_sampled_but_best_sees_every_row():
    table = draw_runs(3000)
    result = compare(table[["a", "b"]], table.line, [], max_rows=500)
    assert "random 500 of 3,000" in result.notes[0]
    assert len(result.best.sites_) == 3000


Y_WITH_NAN = RUNS.line.where(RUNS.index != 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X.assign(b=X.b.where(X.index != 9)), "y": Y_WITH_NAN}, "row 9, column 'b'"),
        ({"y": Y_WITH_NAN.mask(RUNS.index == 9, np.inf)}, "row 9, column 'line'"),
        ({"y": pd.Series(["high"] * 60, name="level")}, "'high' at row 0, column 'level'"),
        ({"y": RUNS.line * np.nan}, "No run has a value of 'line'"),
        ({"y": RUNS.line[:10]}, "60 rows but y has 10"),
        ({"X": RUNS, "y": 2 * RUNS.line}, "both have a column 'line'"),
        ({"X": X[:2], "y": RUNS.line[:2]}, "at least 3"),
        ({"X": RUNS, "y": "lime"}, "Did you mean 'line'"),
        ({"groups": [1, 2]}, "one label for each"),
        ({"test": RUNS.drop(columns="b")}, "test set: There is no column 'b'"),
        ({"test": RUNS.assign(line=np.nan)}, "test set: No run has an output"),
        ({"X": X.to_numpy(), "test": (RUNS.to_numpy(), RUNS.line)}, "test set: X has 5 columns"),
        ({"folds": 1}, "folds must"),
        ({"log": True}, "positive output, but 'line' goes down to -"),
        ({"log": "yes"}, "log must be"),
    ],
)
def test_invalid_arguments_raise_with_their_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        compare(**{"X": X, "y": RUNS.line} | arguments)


@pytest.mark.parametrize("cell", [[1, 2], np.ones(2), {"u": 1}])
def test_a_column_of_lists_is_named_wherever_it_is_used(cell):
    table = RUNS[["a", "b", "line"]].assign(ages=["young"] * 59 + [cell])
    for call in (
        lambda: compare(table, "line"),
        lambda: compare(table, "line", inputs=["a", "ages"]),
        lambda: compare(table, "ages"),
        lambda: compare(table.assign(ages=["young", "old"] * 30), "line", inputs=["a", "ages"], test=table),
        lambda: IDW().fit(table, RUNS.line),
    ):
        with pytest.raises(ValueError, match="Column 'ages' has a cell with several values"):
            call()
    assert compare(table, "line", [], ignore="ages").inputs == ["a", "b"]


@pytest.mark.parametrize("name", ["run", "seed", "[run number]", "[step]"])
@pytest.mark.parametrize("how", ["ignore", "inputs"])
def test_a_column_of_lists_that_is_left_out_is_not_read_for_its_name(name, how):
    table = pd.concat([X, pd.Series([[k, 1] for k in range(60)], name=name), RUNS.line], axis=1)
    result = compare(table, "line", [], **{how: {"ignore": name, "inputs": ["a", "b"]}[how]})
    assert result.inputs == ["a", "b"]
    assert get_column(result, "rmse").equals(get_column(compare(X, RUNS.line, []), "rmse"))


@pytest.mark.parametrize("values", [0, 0.1, [0, 0], [0.1, 0.7]])
def test_a_constant_output_or_curve_is_predicted_without_error(values):
    y = pd.DataFrame([values] * 60).add_prefix("c[").add_suffix("]")
    result = compare(X, y)
    assert result.table[["model", "rmse", "crps"]].to_numpy().tolist() == [["Constant", 0, 0]]
    assert "in every run" in next(iter(result.verdicts.values()))
    assert "e-" not in repr(result)


def test_a_simulators_other_outputs_are_not_inputs():
    runs = simulate(lambda a, seed: {"y": a**2, "z": a**2 + 1}, design({"a": (0, 1)}, 16))
    assert compare(runs, "y", []).inputs == ["a"]
    assert compare(runs, "y", [], inputs=["a", "z"]).inputs == ["a", "z"]
    train = load_fertility()[0][::50]
    assert compare(train, "cohort_fertility", []).inputs == list(train.columns[:5])


def test_a_pipeline_keeps_its_intervals_behind_our_encoder():
    runs = design({"a": (0, 1), "kind": ["u", "v"]}, 40)
    y = np.random.default_rng(0).normal(runs["a"], 0.1)
    with config_context(enable_metadata_routing=True):
        table = compare(runs, y, {"mine": make_pipeline(StandardScaler(), BayesianRidge())}).table
    assert table.set_index("model").loc["mine", "coverage"] > 0.8


class Nearest:
    """No `get_params`, no `return_std`, and no idea of categories."""

    def fit(self, X, y):
        self.x, self.y = np.asarray(X, dtype=float), np.asarray(y)

    def predict(self, X):
        return self.y[((np.asarray(X, dtype=float)[:, None] - self.x) ** 2).sum(2).argmin(1)]


@pytest.mark.parametrize("names", [["a"], ["a", "kind"]])
def test_a_bare_class_that_wins_is_a_full_surrogate(names):
    table = X.assign(kind=["u", "v"] * 30)[names]
    best = compare(table, RUNS.wave, [Nearest()]).best
    assert isinstance(best, Calibrated)
    np.testing.assert_allclose(best.predict(table[:1]), RUNS.wave[:1])
    assert sensitivity(best, None).table["total"].iloc[0] == pytest.approx(1, abs=0.1)
    assert 0.02 < best.predict(table.assign(a=0.5), return_std=True)[1][0] < 0.5


def test_an_output_over_decades_is_modelled_on_its_logarithm():
    y = np.exp(8 * RUNS.line)  # its logarithm is a plane, with noise of sd 0.8
    result = compare(X, y, [])
    assert result.verdicts["line"].startswith("Use Linear on the logarithm")
    assert get_column(result, "log_rmse")["Linear"] == pytest.approx(0.8, rel=0.25)
    np.testing.assert_allclose(
        np.log(result.best.predict(X)), LinearRegression().fit(X, np.log(y)).predict(X)
    )
    assert compare(X, y, [], log=False).best.output_transform is None
    assert compare(X, RUNS.line + 9, [], log=True).best.output_transform == "log"


def test_the_logarithm_is_not_taken_where_it_does_harm():
    assert compare(X, (X.a - X.a.min() + 1e-3).rename("y") ** 2, [GP()]).best.output_transform is None
    rng = np.random.default_rng(0)
    bimodal = np.where(rng.random(60) < 0.4, rng.integers(1, 9, 60), 3000 + 1000 * X.a)
    assert compare(X, bimodal, []).best.output_transform is None


def test_cautions_come_first_and_a_clean_table_has_none(tmp_path):
    assert compare(X, RUNS.line, []).cautions == []
    result = compare(X, RUNS.line + 3 * RUNS.noise, [])
    assert repr(result).startswith("Caution: No model predicts")
    constant = compare(X, np.zeros(60))
    assert constant.table["rmse"].tolist() == [0]
    assert "is 0 in every run" in constant.cautions[0]
    constant.report(tmp_path / "r.html")
    assert "is 0 in every run. Check" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_settings_that_differ_are_not_called_constant():
    table = pd.concat([RUNS[:18]] * 30, ignore_index=True)
    y = table.noise + np.random.default_rng(1).normal(0, 0.1, 540)
    result = compare(table[["a", "b"]], y, [GP()])
    assert "too few to test" in " ".join(result.cautions)
    np.testing.assert_allclose(result.best.predict(X[:18]), RUNS.noise[:18], atol=0.1)


def test_folds_stop_once_the_verdict_is_settled():
    table = draw_runs(6000)
    result = compare(table[["a", "b"]], table.line, [])
    assert len(result._validations["line"].actual) == 1200
    assert get_column(result, "rmse")["Linear"] == pytest.approx(0.1, rel=0.05)


def test_crps_is_that_of_the_noise_and_intervals_are_checked_region_by_region():
    table = draw_runs(900)
    even = compare(table[["a", "b"]], table.line, [])
    assert get_column(even, "crps")["Linear"] == pytest.approx(0.1 / np.sqrt(np.pi), rel=0.07)
    assert not even.cautions
    # Right overall, but too narrow in one half and too wide in the other.
    is_noisy = table.b > 0.5
    inside = np.column_stack([np.where(is_noisy, 2 * level - 1, 1) for level in LEVELS])
    regions = compute_regional_coverage(table[["a", "b"]], np.arange(900), inside)
    assert regions.loc[("b", "high"), 0.95] == pytest.approx(0.9)
    assert "the 50% interval of 'y' held" in check_intervals("y", regions)[0]


def test_a_curve_gets_one_verdict_and_is_never_an_input():
    t = np.linspace(0, 1, 12)
    noise = np.random.default_rng(0).normal(0, 0.1, (60, 12))
    curves = (
        pd.DataFrame(np.outer(X.a, t) + np.outer(X.b, 3 * t**3) + noise).add_prefix("sick[").add_suffix("]")
    )
    table = pd.concat([X, curves, RUNS.line], axis=1)
    for result in (compare(table, "sick", [], ignore="line"), compare(X, curves, [])):
        assert list(result.verdicts) == ["sick"]
        assert get_column(result, "rmse")["Linear"] == pytest.approx(0.1, rel=0.15)
        assert get_column(result, "coverage")["Linear"] == pytest.approx(0.95, abs=0.04)
        assert result.best.predict(X).shape == (60, 12)
    assert compare(table, "line", []).inputs == ["a", "b"]
    assert list(compare(table, ["sick", "line"], []).best.models_) == ["sick", "line"]
    assert compare(X.set_axis(["x[0]", "x[1]"], axis=1), RUNS.line, []).inputs == ["x[0]", "x[1]"]
    table.loc[7, "sick[11]"] = np.nan
    with pytest.raises(ValueError, match="curve 'sick' at row 7"):
        compare(table, "sick", [], ignore="line")


def test_best_of_a_curve_and_a_number_predicts_both_and_is_saved(tmp_path):
    def outputs(table):
        return pd.DataFrame({"sick[0]": table.a, "sick[5]": 2 * table.a + table.b, "cost": 3 - table.b})

    best = compare(X, outputs(X) + RUNS[["noise"]].to_numpy() / 1000, []).best
    save(best, tmp_path / "m.npz")
    loaded, new = load(tmp_path / "m.npz"), pd.DataFrame({"a": [0.3, 2], "b": 0.5})
    np.testing.assert_array_equal(loaded.predict(new, return_std=True), best.predict(new, return_std=True))
    for model in (loaded, clone(best).fit(X, outputs(X))):
        assert model.output_names_ == ["sick[0]", "sick[5]", "cost"]
        np.testing.assert_allclose(model.predict(new), outputs(new), atol=0.01)
        np.testing.assert_allclose(model.predict(new, return_std=True)[0], model.predict(new))
        assert model.models_["sick"].inputs_ is model.models_["cost"].inputs_ or model is loaded
    low, high = loaded.predict_interval(new, [0.5, 0.95])
    assert low.shape == (2, 2, 3)
    assert ((low[1] < outputs(new)) & (outputs(new) < high[1])).all(axis=None)
    table = build_prediction_table(loaded, new, 0.95)
    np.testing.assert_allclose(table[["sick_low[0]", "sick_low[5]", "cost_low"]], low[1])
    assert table["outside_range"].tolist() == [False, True]
    with pytest.raises(TypeError, match=r"one at a time: model.models_\['sick'\]"):
        sensitivity(loaded, {"a": (0, 1), "b": (0, 1)})


def test_a_new_value_of_a_constant_is_noticed_though_it_is_no_input(tmp_path):
    save(compare(X.assign(size=50), RUNS.line, []).best, tmp_path / "m.npz")
    model, new = load(tmp_path / "m.npz"), pd.DataFrame({"a": 0.5, "b": 0.5, "size": [50, 80]})
    assert build_prediction_table(model, new, 0.95)["outside_range"].tolist() == [False, True]
    assert not build_prediction_table(model, new[["a", "b"]], 0.95)["outside_range"].any()


def test_a_coarse_grid_says_where_its_score_holds():
    grid = design({"a": (0, 1), "b": (0, 1), "c": (0, 1)}, 27, "grid")
    assert "at those levels only" in compare(grid, grid.a + grid.b, []).cautions[0]


def test_a_boolean_input_is_not_a_coarse_grid():
    table = pd.DataFrame(
        product(np.linspace(0, 1, 12), [False, True], [0.0, 0.5, 1.0]), columns=["a", "on", "c"]
    )
    (caution,) = compare(table, table["a"] + table["on"] + table["c"], models={}).cautions
    assert "few levels of c," in caution


def test_outliers_are_named_by_their_rows():
    rng = np.random.default_rng(0)
    X = rng.random((80, 2))
    y = X.sum(1) + rng.normal(0, 0.05, 80)
    y[[5, 31, 60]] += [4.1, 3.7, -4.4]
    assert any("rows 5, 31, 60 " in caution for caution in compare(X, y, models={}).cautions)
