import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surrogates import read_runs
from surrogates.study.compare.roles import select_inputs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PREAMBLE = """"BehaviorSpace results (NetLogo 6.4.0)","Table version 2.0"
"Wolves.nlogo"
"sweep; second try"
"03/04/2025 10:11:12:123 +0100"
"min-pxcor","max-pxcor","min-pycor","max-pycor"
"-16","16","-16","16"
"""
# Run 2 is interleaved with run 1, and ends a step early with no wolves left to take a mean of.
TABLE = '''"[run number]","rate","mode","grass?","[step]","count wolves","mean [energy] of wolves","rate"
"2","0.2","""wild""","false","0","5","1.5","0.2"
"1","0.1","""tame""","true","0","5","<RuntimePrimitiveException>","0.1"
"1","0.1","""tame""","true","1","6","2.5","0.1"
"2","0.2","""wild""","false","1","0","<RuntimePrimitiveException>","0.2"
"1","0.1","""tame""","true","2","7","3.5E-4","0.1"
'''


@pytest.fixture
def path(tmp_path):
    (tmp_path / "table.csv").write_text(PREAMBLE + TABLE)
    return tmp_path / "table.csv"


def test_default_selects_the_last_step_and_warns(path):
    with pytest.warns(UserWarning) as caught:
        runs = read_runs(path)
    assert runs.iloc[:, :6].to_numpy().tolist() == [
        [1, 0.1, "tame", True, 2, 7],
        [2, 0.2, "wild", False, 1, 0],
    ]
    np.testing.assert_array_equal(runs["mean [energy] of wolves"], [3.5e-4, np.nan])
    notes = " ".join(str(warning.message) for warning in caught)
    assert "last step of each of 2 runs" in notes
    assert "end at different steps, from 1 to 2" in notes
    assert "in 1 of the rows; those are missing" in notes  # not the error at a step that was left out


def test_steps_selects_rows(path):
    assert read_runs(path, steps=[0, 1])["count wolves"].tolist() == [5, 6, 5, 0]
    runs = read_runs(path, steps=2)
    assert runs["[run number]"].tolist() == [1]
    assert "1 of 2 runs stopped early" in runs.attrs["notes"][-1]
    with pytest.raises(ValueError, match="no run recorded step 9"):
        read_runs(path, steps=9)


def test_last_line_truncated_inside_quotes_is_skipped(path):
    for size in range(len(TABLE) - 40, len(TABLE) - 8):
        path.write_text(PREAMBLE + TABLE[:size])
        runs = read_runs(path)
        assert runs["count wolves"].tolist() == [6, 0]
        assert "Left out the last row" in runs.attrs["notes"][0]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.splitlines()[0], "needs column names with rows below"),
        ('"y","[step]","b","a","[run number]"\n' + '"1","2","3","4","5"\n' * 9, "columns were moved"),
        (TABLE.replace('"true","2"', '"true","end"'), "'end' is not a plain number"),
    ],
    ids=["no runs yet", "moved columns", "a word for a step"],
)
def test_malformed_table_raises_with_the_cause(path, table, message):
    path.write_text(PREAMBLE + table)
    with pytest.raises(ValueError, match=message):
        read_runs(path)


def test_list_reporter_may_exceed_the_csv_field_limit(path):
    ages = "[" + "12.5 " * 40_000 + "1]"
    path.write_text(PREAMBLE + f'"[run number]","rate","[step]","ages"\n"1","0.1","9","{ages}"\n')
    assert read_runs(path)["ages"].tolist() == [ages]
    assert csv.field_size_limit() == 128 * 1024  # Python's own, which the whole process shares


@pytest.mark.parametrize(("steps", "extra_inputs"), [(None, []), ([0, 1], ["[step]"])])
def test_no_reporter_is_an_input(path, steps, extra_inputs):
    table = read_runs([path, path], steps=steps).assign(y=1.0)
    for declared in (table.attrs["outputs"], []):
        excluded = select_inputs(table, ["y"], declared_outputs=declared)[0]
        assert list(table.columns.drop([*excluded, "y"])) == ["rate", "mode", "grass?", *extra_inputs]


def test_two_experiments_may_share_run_numbers(path):
    assert read_runs([path, path])["count wolves"].tolist() == [7, 0, 7, 0]


def test_new_inputs_may_have_a_step_column(path):
    path.write_text("rate,[step]\n0.1,5\n")
    assert read_runs(path).to_dict("list") == {"rate": [0.1], "[step]": [5]}


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        ("spreadsheet", '"[run number]"' + ',"1"' * 5000 + '\n"rate","0.1"\n"[total steps]","2"\n'),
        ("statistics", '"rate","[step]","(mean) count wolves","(std) count wolves"\n"0.1","0","5","0"\n'),
        ("lists", '"[reporter]","[run number]","rate","[step]","[0]"\n"ages","1","0.1","0","3"\n'),
    ],
    ids=["spreadsheet", "statistics", "lists"],
)
def test_other_layouts_are_refused_by_name(path, name, rest):
    path.write_text(PREAMBLE + rest)
    with pytest.raises(ValueError, match=f"{name} layout"):
        read_runs(path)


def test_row_of_units_raises(path):
    path.write_text(PREAMBLE + TABLE.replace("\n", "\n,per year,,,,head,J,per year\n", 1))
    with pytest.raises(ValueError, match="line 8 has no run number"):
        read_runs(path)


def test_list_reporter_does_not_make_space_the_separator(path):
    rows = "".join(f'"{run}","0.1","9","[1 2 3 4 5 6 7]"\n' for run in (1, 2))
    path.write_text(PREAMBLE + '"[run number]","rate","[step]","sort [ age ] of wolves"\n' + rows)
    assert read_runs(path).iloc[1].tolist() == [2, 0.1, 9, "[1 2 3 4 5 6 7]"]


def test_a_parameter_that_changes_is_a_reporter_too(path):
    path.write_text(PREAMBLE + TABLE.replace('"3.5E-4","0.1"', '"3.5E-4","0.7"'))
    runs = read_runs(path)
    assert runs[["rate", "rate (reported)"]].to_numpy().tolist() == [[0.1, 0.7], [0.2, 0.2]]
    assert "rate (reported)" in runs.attrs["outputs"]
    assert "rate" not in runs.attrs["outputs"]


def test_text_in_a_numeric_parameter_warns(path):
    path.write_text('"[run number]","rate","[step]","y"\n1,0.1,9,1\n2,O.2,9,2\n3,0.3,9,3\n')
    with pytest.warns(UserWarning, match="'rate' as categories, since 'O.2'"):
        read_runs(path)


def write_repeated_runs(path, runs, is_nlrx):
    """`runs` has each run's steps. Run i reports 100 * i + step, and shares its number with every second."""
    lines = ["[run number],rate,[step],y" + ",siminputrow" * is_nlrx]
    for index, steps in enumerate(runs):
        prefix = f"{1 if is_nlrx else index % 2 + 1},0.{index % 2}"
        lines += [f"{prefix},{step},{100 * index + step}" + f",{index + 1}" * is_nlrx for step in steps]
    path.write_text("\n".join(lines))


@pytest.mark.parametrize("is_nlrx", [False, True])
@given(st.lists(st.integers(1, 6), min_size=3, max_size=7), st.booleans())
def test_runs_that_share_number_and_parameters_stay_separate(tmp_path_factory, is_nlrx, ends, repeats_last):
    path = tmp_path_factory.mktemp("repeated") / "table.csv"
    write_repeated_runs(path, [[*range(end + 1), *[end] * repeats_last] for end in ends], is_nlrx)
    assert sorted(read_runs(path)["y"]) == [100 * index + end for index, end in enumerate(ends)]
    assert sorted(read_runs(path, steps=1)["y"]) == [100 * index + 1 for index in range(len(ends))]
    curves = read_runs(path, steps="all")
    expected = [
        [100 * index + step if step <= end else np.nan for step in range(max(ends) + 1)]
        for index, end in enumerate(ends)
    ]
    np.testing.assert_array_equal(curves[curves.attrs["outputs"][1:]], expected)


@pytest.mark.parametrize("is_nlrx", [False, True])
@pytest.mark.parametrize("ends", [[50] * 4, [10, 15, 12, 20], [50, 50, 31, 50, 50, 7], [9, 9, 9, 25]])
def test_rows_that_each_end_a_run_are_all_kept(path, ends, is_nlrx):
    write_repeated_runs(path, [[end] for end in ends], is_nlrx)
    assert sorted(read_runs(path)["y"]) == [100 * index + end for index, end in enumerate(ends)]


def test_runs_recorded_from_different_steps_on_are_time_series(path):
    write_repeated_runs(path, [[3, 4, 5], [7, 8, 9, 10]], is_nlrx=False)
    assert read_runs(path)["y"].tolist() == [5, 110]


@pytest.mark.parametrize("steps", [[0, 0, 1, 1], [2, 1, 0, 2, 1, 0]])
def test_repeated_runs_in_another_order_raise(path, steps):
    write_repeated_runs(path, [steps], is_nlrx=False)
    with pytest.raises(ValueError, match="line [23] is out of order"):
        read_runs(path)
