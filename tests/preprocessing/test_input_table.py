import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from surrogates.preprocessing.input_table import InputTable
from surrogates.preprocessing.training_data import Runs


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.integers(1, 4), st.sampled_from([1, 2, 5, 1000]), st.integers(0, 99))
def test_settings_are_the_sorted_distinct_rows(input_count, level_count, seed):
    X = np.random.default_rng(seed).integers(level_count, size=(60, input_count))
    table = InputTable.from_rows(X)
    _, first_row, setting_index = np.unique(X, axis=0, return_index=True, return_inverse=True)
    assume(not table.is_rounded.any())
    assert_array_equal(table.first_row, first_row)
    assert_array_equal(table.setting_index, setting_index)


def test_spacing_is_the_gap_of_a_grid_and_is_continuous_in_the_levels():
    levels = np.linspace(0, 1, 5).repeat(20)
    jittered = levels + np.random.default_rng(0).uniform(0, 1e-5, 100)
    table = InputTable.from_rows(
        pd.DataFrame({"a": levels, "b": jittered, "c": range(100), "on": levels > 0.5})
    )
    assert table.spacing == pytest.approx([0.25, 0.25, 1 / 99, 1 / 99], rel=0.01)


@pytest.mark.parametrize(
    "y, expected",
    [
        ([1, 1, 1, 2, 2, 2], [1, 2]),  # an exact simulator
        ([0, 0, 1, 2, 2, 2], [0, 0, 1, 2, 2, 2]),  # replicates differ, so equal ones are separate runs
    ],
)
@pytest.mark.parametrize("copy_count", [1, 3])
def test_copies_of_runs_count_once(y, expected, copy_count):
    table = InputTable.from_rows(np.tile([0, 0, 0, 1, 1, 1], copy_count)[:, None])
    assert Runs.from_column(table, np.tile(y, copy_count).astype(float)).y.tolist() == expected


@pytest.mark.parametrize("kind", ["scattered", "grid", "replicated", "exported", "steps"])
def test_a_large_table_is_copied_twice_at_most_and_kept_once(kind):
    rng = np.random.default_rng(0)
    X = rng.random((20_000, 50))
    X = {
        "scattered": X,
        "grid": X.round(1),
        "replicated": X[:10_000].repeat(2, 0),
        "exported": np.r_[X[:10_000], X[:10_000].round(6)],
        "steps": np.c_[X[:4000, 1:].repeat(5, 0), np.arange(20_000) % 5],
    }[kind]
    tracemalloc.start()  # it sees NumPy's arrays
    table = InputTable.from_rows(X)
    assert len(table.settings) == (10_000 if kind in ("replicated", "exported") else 20_000)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 1.2 * X.nbytes and peak < 2.5 * X.nbytes
