import subprocess
import sys
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import qmc

from surrogates import design

TWELVE_INPUTS = {f"x{i}": (0, 1) for i in range(12)}
MIXED_INPUTS = {
    "rate": (1e-3, 1e3, "log"),
    "agents": (1, 4, "integer"),
    "net": ["ring", "star"],
    "on": [True, False],
    "size": {"choices": [10, 20, 50, 100]},
}


@pytest.mark.filterwarnings("error")
def test_default_for_few_inputs_matches_scipy_sobol_at_any_size():
    expected = qmc.scale(qmc.Sobol(2, rng=np.random.default_rng(0)).random(16), [0, -5], [1, 5])
    assert design({"a": (0, 1), "b": [-5, 5]}, 11).to_numpy() == pytest.approx(expected[:11])


def test_sobol_method_matches_scipy_for_many_inputs():
    expected = qmc.Sobol(12, rng=np.random.default_rng(3)).random(16)
    assert design(TWELVE_INPUTS, 16, "sobol", seed=3).to_numpy() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_default_fills_every_stratum_and_every_octant_of_any_three_inputs(seed):
    x = design(TWELVE_INPUTS, 200, seed=seed).to_numpy()
    for n in (2, 16, 128):
        assert (np.arange(n) == np.sort((x[:n] * n).astype(int), axis=0).T).all()
    octant_counts = [len(np.unique(x[:, columns] > 0.5, axis=0)) for columns in combinations(range(12), 3)]
    assert min(octant_counts) == 8


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 60), st.floats(-1e3, 1e3), st.floats(0.1, 1e3), st.integers(0, 99))
def test_latin_hypercube_has_one_point_in_each_stratum(n, low, width, seed):
    x = design({"x": (low, low + width), "z": (0, 1)}, n, "lhs", seed=seed)["x"]
    assert sorted(((x - low) / width * n).astype(int)) == list(range(n))


@pytest.mark.parametrize("method", ["auto", "sobol", "lhs", "random"])
def test_only_the_seed_changes_a_design(method):
    assert design(MIXED_INPUTS, 9, method).equals(design(MIXED_INPUTS, 9, method))
    assert not design(MIXED_INPUTS, 9, method).equals(design(MIXED_INPUTS, 9, method, seed=1))


@pytest.mark.parametrize("method", ["auto", "sobol", "random"])
def test_a_larger_design_starts_with_the_smaller(method):
    assert design(MIXED_INPUTS, 50, method, replicates=2)[:20].equals(
        design(MIXED_INPUTS, 10, method, replicates=2)
    )


def test_declared_inputs_are_balanced_and_typed():
    table = design(MIXED_INPUTS, 64)
    assert (table["rate"] < 1).sum() == 32
    assert table["agents"].value_counts().to_dict() == dict.fromkeys([1, 2, 3, 4], 16)
    assert table["size"].value_counts().to_dict() == dict.fromkeys([10, 20, 50, 100], 16)
    assert (table["net"] == "ring").sum() == table["on"].sum() == 32
    assert [table[name].dtype.kind for name in ("rate", "agents", "on", "size")] == list("fibi")


def test_grid_is_full_factorial_and_includes_the_bounds():
    table = design({"a": (1, 100, "log"), "k": (0, 1, "integer"), "c": ["z", "y"]}, 12, "grid", replicates=2)
    rows = [(a, k, c) for a in (1.0, 10.0, 100.0) for k in (0, 1) for c in "zy" for _ in range(2)]
    pd.testing.assert_frame_equal(table, pd.DataFrame(rows, columns=["a", "k", "c"]))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 50), st.integers(2, 40), st.integers(0, 500))
def test_integer_log_grid_has_no_duplicates(low, n, extra_width):
    high = low + n - 1 + extra_width
    x = design({"x": (low, high, "log", "integer")}, n, "grid")["x"]
    assert (x.nunique(), x.min(), x.max()) == (n, low, high)


@pytest.mark.parametrize(
    ("bounds", "options", "message"),
    [
        ({}, {}, "bounds is empty"),
        ([(0, 1)], {}, "must be a dict"),
        ({"a": (1, 0)}, {}, "'a'.*reversed"),
        ({"a": (1, 1)}, {}, "'a'.*empty"),
        ({"a": []}, {}, "'a'.*empty"),
        ({"a": (0, np.nan)}, {}, "finite"),
        ({"a": (0, 1, "log")}, {}, "positive on a log scale"),
        ({"a": (0.5, 3, "integer")}, {}, "whole"),
        ({"a": [1, 2, 5]}, {}, "choices"),
        ({"a": ["x", "x"]}, {}, "different"),
        ({"a": {"choices": ["x", 1]}}, {}, "all strings or all numbers"),
        ({"a": (0, 1)}, {"n": 0}, "n must be a whole number"),
        ({"a": (0, 1)}, {"n": 10**12}, "over the limit"),
        ({"a": (0, 1)}, {"method": "maximin"}, "no method 'maximin'"),
        ({"a": (0, 1), "b": (0, 1)}, {"n": 20, "method": "grid"}, "Try n=16 or 25"),
        ({"a": ["x", "y"]}, {"n": 20, "method": "grid"}, "Try n=2."),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(bounds, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        design(bounds, **{"n": 4} | options)


def test_design_and_simulate_do_not_load_torch():
    code = "import sys; from surrogates import design, simulate; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
