import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsRegressor

from surrogates import compare, design
from surrogates.study.compare import folds
from surrogates.study.compare.dataset import Dataset

RNG = np.random.default_rng(0)
RUNS = pd.DataFrame({"a": 100 * RNG.random(30), "b": 100 * RNG.random(30), "offset": RNG.normal(size=30)})


def compute_nearest_neighbor_rmse(table):
    """Near 0 if a test row has a related training row, and near 1.4 if not."""
    result = compare(table.drop(columns="offset"), table.offset, {"nearest": KNeighborsRegressor(1)})
    return result.table.set_index("model").loc["nearest", "rmse"]


@pytest.mark.parametrize(("run_id", "step"), [("RunId", "Step"), ("run", "age"), (None, "tick")])
def test_the_steps_of_a_run_stay_in_one_fold(run_id, step):
    runs = RUNS.reset_index(names=run_id) if run_id else RUNS
    assert compute_nearest_neighbor_rmse(runs.merge(pd.DataFrame({step: range(6)}), how="cross")) > 0.8


def test_near_copies_stay_in_one_fold():
    assert compute_nearest_neighbor_rmse(pd.concat([RUNS, RUNS.round(4)], ignore_index=True)) > 0.8


LONG = RUNS.loc[RUNS.index.repeat(5), ["a", "b"]].reset_index(names="run")
LONG = LONG.assign(time=RNG.random(150), age=RNG.random(150), y=RNG.normal(size=150))


@pytest.mark.parametrize(
    "columns",
    [["a", "b", "time"], ["run", "a", "age"], ["run", "a", "b", "age", "time"], ["run", "age"]],
    ids=" ".join,
)
@settings(max_examples=4)
@given(st.data())
def test_labels_are_the_runs_in_any_column_order(columns, data):
    dataset = Dataset(LONG[data.draw(st.permutations(columns))], LONG.y, None, (), None, None)
    assert dataset.labels.tolist() == pd.factorize(LONG.run[dataset.X.index])[0].tolist()


def test_labels_carry_the_given_groups():
    dataset = Dataset(LONG[["age"]], LONG.y, None, (), LONG.run.map("town {}".format), None)
    assert dataset.labels.tolist() == pd.factorize(LONG.run[dataset.X.index])[0].tolist()


@pytest.mark.parametrize("name", ["run", "replicate"])
def test_an_index_of_replicates_is_not_a_group(name):
    table = RUNS[["a", "b"]].merge(pd.DataFrame({name: range(4)}), how="cross")
    assert folds.find_run_labels(table, ["a", "b"]) is None


def test_with_one_setting_each_run_is_a_group():
    table = pd.DataFrame({"run": np.arange(24) // 6, "step": np.arange(24) % 6})
    dataset = Dataset(table, LONG.y[:24], None, (), None, None)
    assert dataset.groups.tolist() == pd.factorize(table.run[dataset.X.index])[0].tolist()


@settings(max_examples=15)
@given(st.integers(2, 12), st.integers(1, 6), st.integers(2, 7), st.integers(0, 99))
def test_no_test_run_shares_a_group_or_a_seed_with_a_training_run(seed_count, replicates, fold_count, seed):
    rows = np.arange(30 * replicates)
    groups = rows // replicates
    seeds = rows % seed_count
    splits = folds.split_folds(pd.DataFrame({"x": groups}), rows, groups, seeds, fold_count, seed)[0]
    for train, test in splits:
        assert len(train)
        assert not set(groups[train]) & set(groups[test])
        assert not set(seeds[train]) & set(seeds[test])
    assert sorted(group for _, test in splits for group in set(groups[test])) == list(range(30))


@pytest.mark.parametrize(("count", "expected"), [(1, "share one seed"), (3, "only 3 seeds"), (15, None)])
def test_few_shared_seeds_get_a_caution(count, expected):
    table = RUNS.assign(seed=np.arange(30) % count)
    result = compare(table[["seed", "a", "b"]], table.a + table.offset, [])
    cautions = [caution for caution in result.cautions if "seed" in caution]
    assert expected in cautions[0] if expected else not cautions


BOUNDS = dict.fromkeys("abc", (0, 1))
DESIGNS = {
    "scattered": design(BOUNDS, 30, "random"),
    "uneven grid": design(BOUNDS, 27, "grid") ** 2,
    "sweep": pd.DataFrame(0.5 + np.kron(np.eye(3), np.linspace(-0.5, 0.5, 10)).T, columns=list(BOUNDS)),
    "replicates": design(BOUNDS, 12, replicates=3),
    "shared seeds": design(BOUNDS, 12, replicates=3).assign(seed=[5, 6, 7] * 12),
    "categories": design(BOUNDS | {"policy": ["tax", "grant"]}, 32),
    "steps": design({"a": (0, 1), "b": (0, 1)}, 10)
    .reset_index(names="run")
    .merge(pd.DataFrame({"c": [0, 0.3, 1]}), how="cross"),
}


def rename_inputs(X, y, rng):
    return X.rename(columns={"a": "z", "b": "m", "c": "d"}), y


def shuffle_rows(X, y, rng):
    order = rng.permutation(len(X))
    return X.iloc[order], y.iloc[order]


def shuffle_columns(X, y, rng):
    return X[rng.permutation(X.columns)], y


def change_units(X, y, rng):
    return X.assign(a=1000 * X.a, b=273 + X.b), 64 * y


def negate_output(X, y, rng):
    return X, -y


def repeat_rows(X, y, rng):
    rows = np.tile(np.arange(len(X)), rng.integers(2, 5))
    return X.iloc[rows], y.iloc[rows]


TRANSFORMS = [rename_inputs, shuffle_rows, shuffle_columns, change_units, negate_output, repeat_rows]


def draw_output(X, rng, is_count):
    mean = 2 + np.sin(3 * X.a) + X.b * X.c
    return pd.Series(rng.poisson(mean) if is_count else rng.normal(mean, 0.2), name="y")


def get_fold_contents(X, y):
    """For each fold, the outputs of its training rows and of its test rows, without unit or sign."""
    dataset = Dataset(X, y, None, (), None, None)
    dataset.split(5, max_rows=1000, seed=0)
    values = np.abs(dataset.Y["y"].to_numpy() / dataset.Y["y"].abs().max())
    return [np.sort(values[rows]).round(9).tolist() for split in dataset.splits for rows in split]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("X", DESIGNS.values(), ids=DESIGNS)
@settings(max_examples=4)
@given(st.integers(0, 2**16), st.booleans())
def test_the_folds_are_equivariant(transform, X, seed, is_count):
    rng = np.random.default_rng(seed)
    y = draw_output(X, rng, is_count)
    assert get_fold_contents(*transform(X, y, rng)) == get_fold_contents(X, y)


@pytest.mark.parametrize("X", DESIGNS.values(), ids=DESIGNS)
@settings(max_examples=3)
@given(st.integers(0, 2**16), st.booleans())
def test_the_table_and_the_choice_are_equivariant(X, seed, is_count):
    rng = np.random.default_rng(seed)
    y = draw_output(X, rng, is_count)
    expected = compare(X, y, {}, folds=3).table
    for transform in reversed(TRANSFORMS):
        X, y = transform(X, y, rng)
    actual = compare(X, y, {}, folds=3).table
    in_output_units = ["rmse", "rmse_se", "difference", "difference_low", "difference_high", "noise_floor"]
    pd.testing.assert_frame_equal(actual[in_output_units] / 64, expected[in_output_units], rtol=1e-6)
    pd.testing.assert_frame_equal(
        actual[["model", "r2", "best"]], expected[["model", "r2", "best"]], rtol=1e-6
    )
    np.testing.assert_allclose(actual["crps"] / 64, expected["crps"], rtol=0.05)
    if not is_count:  # intervals end at whole numbers, which 64 times a count fills differently
        np.testing.assert_allclose(actual["coverage"], expected["coverage"], atol=0.05)


@pytest.mark.parametrize("seeds", [np.arange(90), np.arange(90) % 3, np.arange(90) // 3])
def test_exact_copies_give_no_noise_floor_and_no_evidence(seeds):
    copies = RUNS.loc[RUNS.index.repeat(3)].assign(seed=seeds)
    result = compare(copies[["a", "b", "seed"]], copies.offset, {})
    expected = compare(RUNS[["a", "b"]], RUNS.offset, {})
    pd.testing.assert_frame_equal(
        result.table.drop(columns="seconds"), expected.table.drop(columns="seconds")
    )
    assert result.table["noise_floor"].isna().all()
    assert result.notes == ["Left out 60 rows that are exact copies of others."]


def test_tied_replicates_count_where_any_replicates_differ():
    X = pd.DataFrame({"a": np.repeat([1.0, 2, 3, 4], 20)})
    result = compare(X, np.tile([0] * 19 + [1], 4), {})
    assert result.best.predict(X[:1]) == pytest.approx(0.05, rel=0.01)


def test_an_exact_output_has_no_noise_floor_beside_a_noisy_one():
    X = RUNS.loc[RUNS.index.repeat(3), ["a", "b"]].reset_index(drop=True)
    Y = pd.DataFrame({"exact": X.a / 3, "noisy": LONG.y[:90]})
    noise_floors = compare(X, Y, {}).table.groupby("output")["noise_floor"].first()
    assert noise_floors.isna().to_dict() == {"exact": True, "noisy": False}
