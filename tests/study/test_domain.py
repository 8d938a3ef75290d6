import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

from surrogates import GP, IDW, RBFN, SGRBF, Calibrated, ClusteredGP, calibrate, design, sensitivity, suggest
from surrogates.models.baselines import Linear
from surrogates.models.multi_output import MultiOutput
from surrogates.study.domain import Domain

BOUNDS = {"a": (0, 1), "net": ["ring", "star", "tree"], "side": ["l", "r"], "on": [False, True]}
X = design(BOUNDS, 48)
Y = X[[]].assign(y=3 * X["a"] + (X["net"] == "star"), z=X["a"] ** 2 + X["on"])


@pytest.mark.parametrize(
    "model", [IDW(), RBFN(), SGRBF(), GP(), ClusteredGP(), MultiOutput({"y": GP(), "z": IDW()})], ids=repr
)
def test_every_model_supports_sensitivity_calibrate_and_suggest(model):
    model.fit(X, Y)
    assert sensitivity(model, n=256).table.query("output == 'y'")["total"].idxmax() == "a"
    region = calibrate(model, Y.iloc[5], discrepancy=0.2)
    assert region.contains(X)[5]
    batch = suggest(model, n=3, within=region)
    assert region.contains(batch).all()
    assert batch["on"].dtype == bool


def test_training_rows_are_decoded():
    sites = Domain(Linear().fit(X, Y), BOUNDS).sites.sort_values("a")
    assert sites.iloc[:, 1:].to_numpy().tolist() == X.sort_values("a").iloc[:, 1:].to_numpy().tolist()
    assert list(sites["a"]) == pytest.approx(list(np.sort(X["a"])))


@pytest.mark.parametrize(
    "call", [sensitivity, suggest, lambda m, bounds: calibrate(m, [1, 1], bounds=bounds)]
)
@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        (BOUNDS | {"alpha": (0, 1)}, "no input 'alpha'"),
        ({"a": (0, 1)}, r"lacks the inputs \['net', 'side', 'on'\]"),
        (BOUNDS | {"net": ["ring", "mesh"]}, "'mesh'"),
        (BOUNDS | {"net": (0, 1)}, "'net' is a category"),
        (BOUNDS | {"a": (1, 0)}, "reversed"),
        ({}, "empty"),
    ],
)
def test_bounds_incompatible_with_the_model_are_rejected(call, bounds, message):
    with pytest.raises(ValueError, match=message):
        call(Linear().fit(X, Y), bounds)


def test_unfitted_and_third_party_models_are_rejected():
    with pytest.raises(NotFittedError):
        suggest(GP(), BOUNDS)
    with pytest.raises(TypeError, match="not Ridge"):
        suggest(Ridge(), BOUNDS)


@pytest.mark.parametrize("method", ["sobol", "lhs", "random"])
def test_default_bounds_are_those_of_the_design(method):
    bounds = {
        "a": (1, 100),
        "b": (0.01, 100, "log"),
        "c": (1, 5, "integer"),
        "d": (10, 5000, "log", "integer"),
    }
    runs = design(bounds, 128, method)
    model = Linear().fit(runs, runs["a"])
    inputs = Domain(model, None).space.inputs.values()
    assert [(x.log, x.integer) for x in inputs] == [
        (False, False),
        (True, False),
        (False, True),
        (True, True),
    ]
    assert suggest(model, n=4)["c"].dtype == "int64"
    assert "'b'" in sensitivity(model, n=64).notes[0]


def test_coarse_integer_grid_is_inferred_as_continuous():
    runs = design({"a": (1, 4), "b": (1, 1000, "log")}, 16, "grid")
    a, b = Domain(Linear().fit(runs, runs["a"]), None).space.inputs.values()
    assert (a.log, a.integer, b.log, b.integer) == (False, False, True, False)


@pytest.mark.parametrize("call", [sensitivity, suggest, lambda model: calibrate(model, 1)])
@pytest.mark.parametrize("digits", [2, 15])
def test_inputs_that_sum_to_one_are_rejected(call, digits):
    rng = np.random.default_rng(0)
    runs = pd.DataFrame(rng.dirichlet([1, 1, 1], 60).round(digits), columns=list("abc")).assign(
        d=rng.random(60)
    )
    with pytest.raises(ValueError, match=r"\['a', 'b', 'c'\] determine one another"):
        call(Linear().fit(runs, 3 * runs["a"] + runs["b"] ** 2))


CUBE = dict.fromkeys("abc", (0, 1))
ONE_AT_A_TIME = pd.concat(
    [pd.DataFrame(dict.fromkeys("abc", 0.5) | {x: np.linspace(0, 1, 11)}) for x in "abc"]
)
CLUSTERS = pd.concat([design(CUBE, 32) / 5, 1 - design(CUBE, 32, seed=1) / 5])


@pytest.mark.parametrize(
    "call", [lambda model: sensitivity(model, n=256), lambda model: calibrate(model, 1, 0.1)]
)
@pytest.mark.parametrize(
    ("runs", "cause"),
    [
        (ONE_AT_A_TIME, "one input at a time"),
        (design(CUBE, 27, "grid"), "few levels"),
        (CLUSTERS, "clustered"),
    ],
)
def test_bounds_outside_the_training_region_give_a_caution(call, runs, cause):
    result = call(Linear().fit(runs, 2 * runs["a"] + runs["b"]))
    assert cause in result.cautions[0] == str(result).splitlines()[0]


def test_bounds_on_the_grid_levels_give_no_caution():
    runs = design(CUBE, 27, "grid")
    levels = dict.fromkeys("abc", {"choices": [0, 0.5, 1]})
    assert sensitivity(Linear().fit(runs, 2 * runs["a"] + runs["b"]), levels, 256).cautions == []


def test_calibrated_third_party_regressor_supports_calibrate_and_suggest():
    runs = design(CUBE, 64)
    model = Calibrated(Ridge(1e-3)).fit(runs, np.random.default_rng(0).normal(runs["a"], 0.02))
    wave = calibrate(model, 0.5)
    assert wave.best["a"] == pytest.approx(0.5, abs=0.02)
    assert suggest(model, n=3, within=wave)["a"].between(0.4, 0.6).all()
