import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surrogates import read_runs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LAYOUTS = {
    "BehaviorSpace": {"run": "[run number]", "rate": "rate", "step": "[step]", "sick": "sick"},
    "Mesa": {"run": "RunId", "rep": "iteration", "step": "Step", "rate": "rate", "sick": "sick"},
    "no run number": {"rate": "rate", "rep": "rep", "step": "tick", "sick": "sick"},
    "step first": {"step": "time", "sick": "sick", "rate": "rate", "run": "run_id"},
}


@pytest.fixture
def read_contents(tmp_path):
    def read_contents(*contents, steps="all"):
        paths = [tmp_path / f"{i}.csv" for i in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_text(content)
        return read_runs(paths, steps=steps)

    return read_contents


@given(st.sampled_from(list(LAYOUTS)), st.lists(st.integers(2, 12), min_size=1, max_size=5))
def test_shuffled_runs_of_any_length_become_curves(tmp_path_factory, layout, lengths):
    rows = [
        {"run": run, "rep": run % 2, "rate": run // 2 / 4, "step": 5 * t, "sick": 100 * run + t}
        for run, length in enumerate(lengths)
        for t in range(length)
    ]
    names = LAYOUTS[layout]
    path = tmp_path_factory.mktemp("long") / "runs.csv"
    table = pd.DataFrame(rows).sample(frac=1, random_state=0)
    table[list(names)].rename(columns=names).to_csv(path, index=False)
    runs = read_runs(path, steps="all").sort_values("sick[0]")
    curve = [f"sick[{5 * t}]" for t in range(max(lengths))]
    assert list(runs)[-len(curve) - 1 :] == runs.attrs["outputs"] == [names["step"], *curve]
    assert runs["rate"].tolist() == [run // 2 / 4 for run in range(len(lengths))]
    assert runs[names["step"]].tolist() == [5 * (length - 1) for length in lengths]
    expected = [
        [100 * run + t if t < n else np.nan for t in range(len(curve))] for run, n in enumerate(lengths)
    ]
    np.testing.assert_array_equal(runs[curve], expected)
    assert any("lack some steps" in note for note in runs.attrs.get("notes", [])) == (len(set(lengths)) > 1)


def test_every_reporter_is_a_curve_unless_it_is_text(read_contents):
    runs = read_contents(
        '"[run number]","mode","[step]","ages","n","on"\n'
        '1,a,0,"[1 2]",5,true\n1,a,1,"[2]",5,<RuntimePrimitiveException>\n'
        '1,b,0,"[]",7,false\n1,b,1,"[]",7,true\n'
    )
    assert runs["mode"].tolist() == ["a", "b"]  # two experiments, which both count from 1
    np.testing.assert_array_equal(runs.iloc[:, 3:], [[5, 5, 1, np.nan], [7, 7, 0, 1]])
    assert "Left out 'ages'" in runs.attrs["notes"][-1]


def test_a_file_per_run_with_a_named_column_of_steps(read_contents):
    runs = read_contents("week,rate,y\n0.5,1,0\n1,1,0\n", "week,rate,y\n0.5,2,3\n1,2,4\n", steps="week")
    assert runs.to_dict("list") == {"rate": [1, 2], "week": [1, 1], "y[0.5]": [0, 3], "y[1]": [0, 4]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("run,week,y\n1,0,1\n1,1,2\n", "which column counts the steps"),
        ("RunId,Step,AgentID,y\n1,0,1,5\n1,0,2,6\n", "line 3 repeats a step"),
        ("run,step,y\n1,0,1\n1,,2\n", "needs a number in the column 'step'"),
        (
            "run,time,y\n" + "".join(f"{i // 2},{i},{i}\n" for i in range(300)),
            "few values of 'time' in common",
        ),
    ],
    ids=["no steps", "a row per agent", "a gap", "event times"],
)
def test_table_without_one_row_per_step_raises(read_contents, content, message):
    with pytest.raises(ValueError, match=message):
        read_contents(content)
