import re
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import special

from surrogates import compare, design, simulate
from surrogates.study.compare.dataset import Dataset

ROW_COUNT = 150
ABC = ["a", "b", "c"]
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.random((ROW_COUNT, 3)), columns=ABC)
MEAN = np.sin(3 * X.a) + 2 * X.b**2 + X.a * X.c
SICK = RNG.binomial(50, MEAN / 4)
UNIFORM_NOISE = RNG.random(ROW_COUNT)
NOISE = RNG.normal(size=ROW_COUNT)
Y = MEAN + RNG.normal(0, 0.1, ROW_COUNT)


def load_dataset(table, y="y", inputs=None, ignore=()):
    return Dataset(table, y, inputs, ignore, None, None)


def find_inputs(table, y="y", **options):
    return list(load_dataset(table, y, **options).X)


def add_outputs(inputs, seed=0):
    """The inputs, then an output that shares the target's noise, the target, and two further outputs."""
    rng = np.random.default_rng(seed)
    numeric = inputs.select_dtypes("number")
    signal = (numeric / numeric.std()).sum(axis=1)
    noise = rng.normal(0, 0.3, len(inputs))
    return inputs.assign(
        before=np.exp(signal + noise),
        y=signal + noise,
        after=signal + 1.1 * noise,
        wind=rng.normal(size=len(inputs)),
    )


NAMED = pd.DataFrame(
    {
        "Run ID": [4, 2, 3],
        "random-seed": [7, 8, 9],
        "rng": [3, 1, 2],
        "case": [1, 2, 3],
        "seed_rate": [1, 5, 2],
        "run": [0.5, 0.7, 0.9],
        "size": [5, 5, 5],
        "error": [None] * 3,
        "log": ["a.txt", "b.txt", "c.txt"],
        "policy": ["a", "b", "a"],
    }
)


def test_each_column_left_out_has_its_reason():
    assert load_dataset(NAMED, [3.0, 1.0, 7.0], ignore="policy").left_out == {
        "Run ID": "a run number",
        "random-seed": "a seed",
        "rng": "a seed",
        "case": "a run number",
        "size": "constant",
        "error": "empty",
        "log": "text that never repeats",
        "policy": "ignored on request",
    }


def test_named_inputs_overrule_a_name_but_must_vary():
    assert find_inputs(NAMED, [3.0, 1.0, 7.0], inputs=["random-seed", "size"]) == ["random-seed"]
    with pytest.raises(ValueError, match="'size' is constant"):
        find_inputs(NAMED, [3.0, 1.0, 7.0], inputs="size")


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (slice("a", "c"), ABC),
        (slice("A", "seed"), ["a", "seed"]),
        (slice(None, "b"), ["a", "b"]),
        (slice("c", None), ["c", "a:b"]),
        ("a:c", ABC),
        ("a:b", ["a:b"]),
        ("c:a:b", ["c", "a:b"]),
        (["a", slice("c", "c")], ["a", "c"]),
    ],
)
def test_a_range_includes_its_ends_and_skips_seeds_and_targets(inputs, expected):
    table = X.assign(y=Y, **{"a:b": NOISE})
    table.insert(1, "seed", range(ROW_COUNT))
    assert find_inputs(table, inputs=inputs) == expected


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (slice("c", "a"), "'c' comes after 'a'"),
        (slice("a", "c", 2), "no step"),
        (slice("a", "z"), "no column 'z'"),
    ],
)
def test_an_invalid_range_is_refused(inputs, message):
    with pytest.raises(ValueError, match=message):
        find_inputs(X.assign(y=Y), inputs=inputs)


CORRELATED = X.assign(d=special.ndtr(0.9 * special.ndtri(X.c) + 0.44 * NOISE))
DEPENDENT_INPUTS = {
    "sum": X.assign(d=UNIFORM_NOISE).query("c + d < 1"),
    "order": X.assign(d=UNIFORM_NOISE).query("c < d"),
    "bounded": X.assign(d=UNIFORM_NOISE * (1 - X.c)),
    "copula": CORRELATED,
    "additive": X.assign(d=X.c + NOISE / 5),
    "shares": X.join(pd.DataFrame(RNG.dirichlet([1, 1, 1], ROW_COUNT), columns=["s", "t", "u"])),
    "waves": pd.concat([X[:50], 0.3 + X[50:100] / 3, 0.4 + X[100:] / 10]),
    "chain": pd.DataFrame(RNG.normal(0, 0.05, (ROW_COUNT, 3)).cumsum(0), columns=ABC),
}


@pytest.mark.parametrize(
    "inputs", [*DEPENDENT_INPUTS.values(), X.assign(d=MEAN)], ids=[*DEPENDENT_INPUTS, "derived"]
)
def test_all_of_a_separate_x_is_used(inputs):
    table = inputs.assign(seed=7 * np.arange(len(inputs)))
    assert find_inputs(table, add_outputs(inputs).y) == list(inputs)


@pytest.mark.parametrize("inputs", DEPENDENT_INPUTS.values(), ids=DEPENDENT_INPUTS)
@pytest.mark.parametrize("outputs", [["y"], ["y", "after", "wind"], ["before", "y"]], ids=" ".join)
def test_dependent_inputs_are_kept_or_asked_about(inputs, outputs):
    try:
        outcome = find_inputs(add_outputs(inputs)[[*inputs, *outputs]])
    except ValueError as error:
        outcome = "asked" if "inputs=slice(" in str(error) else error
    assert outcome in (list(inputs), "asked")


def test_dependent_inputs_inside_the_block_need_no_question():
    inputs = CORRELATED[["c", "d", "a", "b"]]
    assert find_inputs(add_outputs(inputs)) == list(inputs)


BOUNDS = dict.fromkeys(ABC, (0, 1))
GRID = design(BOUNDS, 64, "grid")
SWEEP = pd.DataFrame(0.5 + np.kron(np.eye(3), np.linspace(-0.5, 0.5, 20)).T, columns=ABC)
DESIGNS = {
    "scattered": X,
    "latin hypercube": design(BOUNDS, 60, "lhs"),
    "sobol": design(dict.fromkeys("abcdefghijkl", (0, 1)), 400, "sobol"),
    "grid": GRID,
    "uneven grid": GRID**3,
    "replicated grid": design(BOUNDS, 27, "grid", replicates=3),
    "one at a time": SWEEP,
    "replicates": design(BOUNDS, 40, "lhs", replicates=3),
    "logarithmic": design(BOUNDS | {"c": (0.001, 1, "log")}, 128),
    "categories": design(BOUNDS | {"policy": ["tax", "grant"]}, 128),
    "steps first": pd.DataFrame({"k": range(20)}).merge(design(BOUNDS, 40), how="cross"),
    "steps last": design(BOUNDS, 32).merge(pd.DataFrame({"k": range(20)}), how="cross"),
}


@pytest.mark.parametrize("inputs", DESIGNS.values(), ids=DESIGNS)
def test_outputs_before_and_after_the_target_are_left_out(inputs):
    table = add_outputs(inputs)
    assert find_inputs(table) == list(inputs)
    assert find_inputs(table.drop(columns="before")) == list(inputs)
    assert find_inputs(table[["wind", "y", *inputs]]) == list(inputs)


def test_noise_between_a_seed_and_the_target_is_an_output():
    table = pd.DataFrame(product([0.1, 0.2, 0.4, 0.8], [0, 0.5, 1], range(12)), columns=["a", "b", "seed"])
    table["drift"] = NOISE[: len(table)]
    assert find_inputs(table.assign(y=table.a + table.b + table.drift.abs())) == ["a", "b"]


def test_noise_after_a_grid_is_an_output_if_the_target_does_not_depend_on_it():
    table = GRID.assign(drift=NOISE[:64], y=GRID.a + NOISE[64:128] / 10)
    assert find_inputs(table) == ABC


@pytest.mark.parametrize(
    "table",
    [
        X.assign(seed=range(ROW_COUNT), y=Y)[["seed", *ABC, "y"]],
        X.assign(y=Y, seed=range(ROW_COUNT)),
        X.assign(y=Y).reset_index(names="int(self)"),
        X.assign(y=Y).reset_index(names="record").sample(frac=0.9, random_state=0),
        X.assign(y=Y).set_axis([*range(75)] * 2).reset_index(names="n"),
        X.assign(seed=RNG.integers(2**31, size=ROW_COUNT), y=Y).reset_index(names="case"),
        X.assign(seed=RNG.integers(2**31, size=ROW_COUNT), y=Y)[["seed", *ABC, "y"]].reset_index(
            names="case"
        ),
    ],
)
def test_seeds_and_row_counters_are_not_inputs(table):
    assert find_inputs(table) == ABC


def test_a_sole_column_that_counts_the_rows_is_a_sweep():
    assert find_inputs(pd.DataFrame({"agents": range(1, 21), "y": NOISE[:20]})) == ["agents"]


@pytest.mark.parametrize(
    ("table", "first", "last"),
    [
        (X.assign(drift=NOISE, y=Y), "a", "c"),
        (X.assign(sick=RNG.binomial(50, 0.3, ROW_COUNT)).eval("y = sick / 50"), "a", "c"),
        (GRID.assign(drift=NOISE[:64]).eval("y = a + drift"), "a", "c"),
        (X.assign(y=Y, late=UNIFORM_NOISE).eval("y = y + late"), "a", "c"),
        (X.assign(y=Y, seed=range(ROW_COUNT))[["a", "seed", "b", "c", "y"]], "a", "a"),
        (design({"n": (0, 63, "integer"), "b": (0, 1)}, 64).eval("y = n + b"), "b", "b"),
    ],
    ids=["noise", "count", "shared noise", "after the target", "split by a seed", "permutation"],
)
def test_a_doubtful_end_raises_with_a_range_to_paste(table, first, last):
    with pytest.raises(
        ValueError, match=re.escape(f'inputs=slice("{first}", "{last}") (--inputs {first}:{last})')
    ):
        compare(table, "y", {})


def test_measured_inputs_before_the_target_are_used_with_a_caution():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(300, 3)) + 0.7 * rng.normal(size=(300, 1)), columns=ABC)
    table["y"] = table.sum(axis=1) + rng.normal(size=300)
    result = compare(table, "y", {})
    assert result.inputs == ABC
    assert 'inputs=slice("a", "c")' in result.cautions[0]
    with pytest.raises(ValueError, match="inputs=slice"):
        compare(table.assign(z=table.y + table.a), "z", {})


def simulate_uniform_noise(a, b, seed):
    noise = np.random.default_rng(seed).random()  # as uniform as an input, and as independent
    return {"noise": noise, "y": a + b + noise}


def test_the_layout_of_simulate_is_taken_as_given(tmp_path):
    settings = X[["a", "b"]].query("a < b")
    runs = simulate(simulate_uniform_noise, settings, tmp_path / "runs.csv")
    table = pd.read_csv(tmp_path / "runs.csv")
    for variant in (runs, runs[["a", "b", "noise", "y"]], table):
        assert find_inputs(variant) == ["a", "b"]
    assert find_inputs(pd.concat([table.assign(town=1), table.assign(town=2)])) == ["a", "b", "town"]
    assert find_inputs(table.assign(high=table.y > 1.5).sort_values("y")) == ["a", "b"]


def test_a_simulators_output_in_a_separate_x_gets_a_caution():
    runs = simulate(simulate_uniform_noise, X[["a", "b"]][:20])
    data = load_dataset(runs.drop(columns="y"), runs.y)
    assert list(data.X) == ["a", "b", "noise"]
    assert "output 'noise'" in data.cautions[0]


def test_the_layout_of_behaviorspace_survives_stacking_and_merging():
    table = X.assign(**{"[step]": SICK, "noise": UNIFORM_NOISE, "y": 2 * UNIFORM_NOISE})
    table.insert(0, "[run number]", range(ROW_COUNT))
    assert find_inputs(pd.concat([table, table])) == ABC
    assert find_inputs(pd.concat([table, table.assign(**{"[step]": SICK[::-1]})])) == ABC
    merged = table.drop(columns="y").merge(table[["[run number]", "[step]", "y"]], on="[run number]")
    assert find_inputs(merged) == ABC
    steps = pd.concat([table.assign(**{"[step]": step}) for step in (10, 20)])
    assert find_inputs(steps) == [*ABC, "[step]"]
    assert find_inputs(steps.assign(a=1, b=1, c=1)) == ["[step]"]


def test_other_kinds_of_table_have_the_same_roles():
    pytest.importorskip("pyarrow")
    polars = pytest.importorskip("polars")
    table = add_outputs(X.assign(kind=["u", "v"] * 75)[["kind", *ABC]])
    table.insert(0, "run", range(ROW_COUNT))
    for other in (table.convert_dtypes(dtype_backend="pyarrow"), polars.from_pandas(table)):
        for y in ("y", other["y"]):
            assert compare(other, y, []).inputs == ["kind", *ABC]
