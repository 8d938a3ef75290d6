import csv
import errno
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import joblib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surrogates import design, read_runs, simulate
from surrogates.io import run_file

BOUNDS = {"x": (0, 1), "net type": ["ring", '=é, "b"'], "on": [True, False], "k": (1, 9, "integer")}
DESIGN = design(BOUNDS, 3, replicates=2)
FINAL_FILES = {"runs.csv", ".runs.csv.simulator"}


def list_files(path):
    return {file.name for file in path.parent.iterdir()}


def make_recording_simulator():
    """A simulator that pickles by value, as one in a notebook does, and the list of its calls."""
    calls = []

    def fn(seed, **inputs):
        calls.append(seed)
        return {"y": inputs["x"] + np.random.default_rng(seed).normal(), "count": seed % 1000}

    return fn, calls


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.csv"


def test_table_and_file_contain_each_result(path):
    runs = simulate(make_recording_simulator()[0], DESIGN, path)
    assert list(runs) == [*BOUNDS, "seed", "y", "count"]
    assert list(runs["y"]) == [r.x + np.random.default_rng(r.seed).normal() for r in runs.itertuples()]
    stored = pd.read_csv(path, converters={"x": float, "y": float})
    assert stored.drop(columns="net type").equals(runs.drop(columns="net type"))
    assert set(stored["net type"]) == {"ring", '\'=é, "b"'}
    assert list_files(path) == FINAL_FILES


def test_seeds_depend_on_neither_workers_nor_order(path):
    fn = make_recording_simulator()[0]
    runs = simulate(fn, DESIGN)
    assert simulate(fn, DESIGN, path, n_jobs=2).equals(runs)
    reversed_runs = simulate(fn, DESIGN.iloc[::-1, ::-1])
    assert set(zip(reversed_runs.x, reversed_runs.y, strict=True)) == set(zip(runs.x, runs.y, strict=True))
    assert not set(simulate(fn, DESIGN, seed=1)["seed"]) & set(runs["seed"])


def test_seeds_stay_distinct_where_31_bits_collide():
    seeds = simulate(lambda x: {"y": x}, pd.DataFrame({"x": np.zeros(150_000)}))["seed"]
    assert seeds.is_unique
    assert 0 <= seeds.min() < 2**30 < seeds.max() < 2**31


def test_a_seed_column_is_used_even_if_rows_share_it(path):
    points = pd.DataFrame({"seed": 2**60 + 1, "x": 1e9 + np.arange(4) / 100})
    fn, calls = make_recording_simulator()
    runs = simulate(fn, points, path)
    assert simulate(fn, points[::-1], path).equals(runs[::-1])
    assert calls == [2**60 + 1] * 4


def test_file_truncated_at_any_byte_is_resumed(path):
    runs = simulate(make_recording_simulator()[0], DESIGN[:3], path)
    content = path.read_bytes()
    for size in range(len(content) + 1):
        path.write_bytes(content[:size])
        fn, calls = make_recording_simulator()
        assert simulate(fn, DESIGN[:3], path).equals(runs)
        assert path.read_bytes() == content
        assert len(calls) == 3 - max(content[:size].count(b"\n") - 1, 0)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.floats(allow_nan=False), st.text(max_size=5)), min_size=2, max_size=5))
def test_stored_runs_match_any_design_values(tmp_path_factory, rows):
    points = pd.DataFrame(rows, columns=["x", "-t"])
    path = tmp_path_factory.mktemp("any") / "runs.csv"
    fn, calls = make_recording_simulator()
    simulate(fn, points[:1], path)
    runs = simulate(fn, points, path)
    assert simulate(fn, points, path).equals(runs)
    assert calls == list(runs["seed"])


def test_more_points_and_replicates_extend_the_file(path):
    fn, calls = make_recording_simulator()
    simulate(fn, DESIGN, path)
    larger = design(BOUNDS, 5, replicates=3)
    runs = simulate(fn, larger, path)
    assert len(calls) == len(pd.read_csv(path)) == 15
    assert runs.equals(simulate(fn, larger))


@pytest.mark.parametrize(
    "change",
    [
        {"design": design(BOUNDS, 3, replicates=2, seed=1)},
        {"design": DESIGN[:5]},
        {"design": DESIGN.drop(columns="k")},
        {"design": DESIGN.assign(z=1)},
        {"design": DESIGN.assign(x=DESIGN["x"] + 1e-11)},
        {"design": DESIGN, "seed": 1},
    ],
)
def test_a_file_from_another_design_is_refused_and_kept(path, change):
    fn, calls = make_recording_simulator()
    simulate(fn, DESIGN, path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="different design"):
        simulate(fn, path=path, **change)
    assert (path.read_bytes(), len(calls)) == (before, 6)


@pytest.mark.parametrize("text", ["my notes", "x,seed\n0.5,1\n", "\n\n"])
def test_unrelated_file_is_not_overwritten(path, text):
    path.write_text(text)
    with pytest.raises(ValueError, match="left as it is"):
        simulate(make_recording_simulator()[0], DESIGN[["x"]], path)
    assert path.read_text() == text


def resave_as_spreadsheet(path, digits=15, encoding="utf-8-sig", decimal=".", **dialect):
    """As a spreadsheet saves it: sorted another way, TRUE, fewer digits, CRLF, an empty row and column."""
    header, *rows = csv.reader(path.read_text("utf-8").splitlines())
    for row in rows:
        row[0] = f"{float(row[0]):.{digits}g}"
        row[2] = row[2].upper()
        row[5] = row[5].replace(".", decimal)
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([*row, ""] for row in [header, *rows[::-1], [""] * len(header)])


@pytest.mark.parametrize("digits", [15, 10, 6])
@pytest.mark.parametrize("points", [DESIGN, DESIGN[::2].assign(seed=1)], ids=["own seeds", "one seed"])
def test_file_saved_by_a_spreadsheet_is_resumed(path, points, digits):
    fn, calls = make_recording_simulator()
    simulate(fn, points[:-1], path)
    resave_as_spreadsheet(path, digits)
    runs = simulate(fn, points, path)
    assert len(calls) == len(points)
    assert runs.equals(simulate(fn, points))


@pytest.mark.parametrize("note", ["ask Jo", "ask Jo,,,,\n", '"ask Jo, or\nSam"\n', "mean,,0.5,ask Jo\n"])
def test_user_columns_and_comments_are_preserved(path, note):
    points = pd.DataFrame({"x": range(4), "seed": 7})
    path.write_text("x,seed,y,error,half,remark\n0,7,4,,2,odd\n1,7,,Boom,0,look\n2,7,8,,4,\n" + note)
    for _ in range(2):
        runs = simulate(lambda x: {"y": [4, 1, 8, 3][x]}, points, path)
    assert list(runs) == ["x", "seed", "y", "half"]
    lines = ["x,seed,y,half,remark", "0,7,4,2,odd", "1,7,1,0,look", "2,7,8,4,", "3,7,3,nan,"]
    assert path.read_text().splitlines()[:5] == lines
    assert path.read_text().count("ask Jo") == 1
    assert read_runs(path)["y"].tolist() == [4, 1, 8, 3]


def test_seed_with_thousands_separators_is_not_parsed_as_a_comment(path):
    path.write_text('x,seed,y\n0,"1,234,567",5\n')
    with pytest.raises(ValueError, match="line 2 has '1,234,567' in column 'seed'"):
        simulate(lambda x: {"y": x}, pd.DataFrame({"x": [0], "seed": 1234567}), path)


def test_truncated_line_padded_by_a_spreadsheet_is_rerun(path):
    path.write_text("x,seed,y,z\n0,7,0,0\n1,7,0.,\n")
    runs = simulate(lambda x: {"y": x, "z": x}, pd.DataFrame({"x": [0, 1], "seed": 7}), path)
    assert runs[["y", "z"]].to_numpy().tolist() == [[0, 0], [1, 1]]


SPECIAL_STRINGS = [
    "+10%",
    "NA",
    "1.1",
    "1.10",
    "007",
    "true",
    "",
    " a",
    "#1",
    "1 # a",
    "'",
    "'1",
    "1,5",
    "-nan",
    "e\u0301",
]
TEXT = st.sampled_from(SPECIAL_STRINGS) | st.text("a1.,;|\t '\"#%=-é", max_size=6)
OUTPUT = st.none() | st.floats() | st.integers(-(2**53), 2**53) | st.lists(st.floats(), max_size=3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=100)
@given(
    names=st.lists(TEXT.filter(bool), min_size=4, max_size=4, unique=True),
    rows=st.lists(
        st.tuples(TEXT, st.floats(allow_nan=False), TEXT | st.lists(OUTPUT, min_size=1, max_size=2)),
        min_size=1,
        max_size=5,
    ),
)
def test_run_file_round_trips_through_read_runs(tmp_path_factory, names, rows):
    results = iter([row[2] for row in rows])
    path = tmp_path_factory.mktemp("any") / "runs.csv"

    def fn(**inputs):
        result = next(results)
        if isinstance(result, str):
            raise RuntimeError(result)
        return dict(zip(names[2:], result, strict=False))

    points = pd.DataFrame([row[:2] for row in rows], columns=names[:2])
    runs = simulate(fn, points, path)
    assert runs[names[:2]].equals(points)
    for table in (read_runs(path).fillna({"error": ""}), simulate(fn, points, path, retry=False)):
        pd.testing.assert_frame_equal(table.astype(object), runs.astype(object), check_exact=True)


def test_file_of_the_first_release_is_read_and_resumed(path):
    path.write_bytes(Path(__file__).with_name("runs-0.1.0.csv").read_bytes())
    points = pd.DataFrame({"policy": ["+10%", "NA", "1.1", "1.10"] * 2, "x": np.arange(8) / 7})
    before = read_runs(path)
    assert before[list(points)].to_dict("list") == points.to_dict("list")
    runs = simulate(lambda policy, x: {"y": 3 * x, "-n": 1 if x else None}, points, path)
    assert runs["y"].tolist() == [i / 7 * 3 for i in range(8)]
    assert runs["seed"].equals(before["seed"])
    assert list(read_runs(path)) == list(runs) == ["policy", "x", "seed", "y", "-n"]


def test_output_names_may_differ_between_runs(path):
    results = [{"y": np.ma.masked}, {"y": 1, "peak": pd.NA}, {"peak": 2}, {"y": 3, "peak": 3, "end": True}]
    points = pd.DataFrame({"x": range(4)})
    simulate(lambda x: results[x], points[:3], path)
    for runs in (simulate(lambda x: results[x], points, path), read_runs(path)):
        expected = [[np.nan] * 3, [1, np.nan, np.nan], [np.nan, 2, np.nan], [3, 3, 1]]
        np.testing.assert_array_equal(runs[["y", "peak", "end"]], expected)


def test_curves_of_any_length_and_kind_are_kept_as_columns(path):
    curves = [None, [1], (), np.ma.array([2.0, 9], mask=[0, 1]), pd.Series([3, 4, 5], index=[7, 8, 9])]
    points = pd.DataFrame({"x": range(5)})
    calls = []
    for size in (4, 5, 5):
        runs = simulate(lambda x: calls.append(x) or {"sick": curves[x], "peak": x}, points[:size], path)
    assert calls == [0, 1, 2, 3, 4]
    assert list(runs) == ["x", "seed", "sick[0]", "sick[1]", "sick[2]", "peak"]
    expected = [[0, 0, 0], [1, 0, 0], [0, 0, 0], [2, 0, 0], [3, 4, 5]]
    np.testing.assert_array_equal(runs.filter(like="sick"), np.where(expected, expected, np.nan))
    assert read_runs(path).equals(runs)


def test_a_worker_may_write_to_a_large_array():
    grid = np.zeros(200_000)

    def fn(x):
        grid[:] = x
        return {"y": grid.mean()}

    assert simulate(fn, pd.DataFrame({"x": range(4)}), n_jobs=2)["y"].tolist() == [0, 1, 2, 3]


def test_a_run_that_crashes_its_worker_is_one_failed_run(path):
    with pytest.warns(UserWarning, match="1 of 6 runs failed.*row 1: This run crashed Python"):
        simulate(lambda x: os._exit(1) if x == 1 else {"y": x}, pd.DataFrame({"x": range(6)}), path, 2)
    assert read_runs(path)["y"].fillna(-1).tolist() == [0, -1, 2, 3, 4, 5]


@pytest.mark.parametrize("failing_x", [0, 2])
def test_hanging_run_does_not_block_the_others(path, failing_x):
    def fn(x):
        if x == failing_x:
            raise KeyboardInterrupt  # the user interrupts a hanging run
        return {"y": x}

    points = pd.DataFrame({"x": range(4)}, index=list("abcd"))
    others = [x for x in range(4) if x != failing_x]
    with pytest.raises(KeyboardInterrupt):
        simulate(fn, points, path)
    with (
        pytest.warns(UserWarning, match=f"during row {points.index[failing_x]}"),
        pytest.raises(KeyboardInterrupt),
    ):
        simulate(fn, points, path)
    assert read_runs(path)["y"].tolist() == others
    for _ in range(2):
        with pytest.warns(UserWarning):
            assert "stopped twice" in simulate(fn, points, path)["error"].iloc[failing_x]
    path.write_text("".join(line for line in path.read_text().splitlines(True) if "twice" not in line))
    assert simulate(lambda x: {"y": x}, points, path)["y"].tolist() == [0, 1, 2, 3]
    assert list_files(path) == FINAL_FILES


def test_one_log_file_reports_only_the_interrupted_run(path):
    files = set()

    def fn(x):
        files.update(path.parent.rglob("*"))
        if x == 29:
            raise KeyboardInterrupt
        return {"y": x}

    points = pd.DataFrame({"x": range(30)})
    with pytest.raises(KeyboardInterrupt):
        simulate(fn, points, path)
    assert len(files) == 4  # the runs, the simulator's record, the lock and the log
    path.unlink()
    with pytest.warns(UserWarning, match="stopped during row 29. The other"):
        simulate(lambda x: {"y": x}, points, path)


@pytest.mark.skipif(os.name == "nt", reason="mocks fcntl")
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_file_system_without_locks_warns(path, monkeypatch, code):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(code, os.strerror(code))))
    with pytest.warns(UserWarning, match=r"Cannot lock .*\.runs\.csv\.lock"):
        simulate(lambda x: {"y": x}, pd.DataFrame({"x": [1]}), path)
    assert list_files(path) == FINAL_FILES


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"digits": 3}, "line 2 .* spreadsheet rounded"),
        ({"delimiter": ";"}, "separator"),
        ({"encoding": "cp1252"}, "not UTF-8"),
        ({"decimal": ","}, "line 2 .* column 'y', which is not a plain number"),
    ],
)
def test_file_corrupted_by_a_spreadsheet_raises_with_the_cause(path, options, reason):
    simulate(make_recording_simulator()[0], DESIGN, path)
    resave_as_spreadsheet(path, **options)
    with pytest.raises(ValueError, match=reason):
        simulate(make_recording_simulator()[0], DESIGN, path)


@pytest.mark.parametrize("failing_x", [0, 2])
def test_failed_runs_are_recorded_and_retried(path, failing_x):
    points = pd.DataFrame({"x": range(4)})
    calls = []
    failing = {failing_x}

    def fn(x):
        calls.append(x)
        if x in failing:
            raise RuntimeError('invalid "x",\nretry')
        return {"y": 2 * x}

    for retry in (True, False):
        with pytest.warns(UserWarning, match=f"1 of 4 runs failed.*row {failing_x}"):
            runs = simulate(fn, points, path, retry=retry)
        assert runs["error"][failing_x].startswith('RuntimeError: invalid "x", retry')
        assert pd.read_csv(path)["error"][failing_x] == runs["error"][failing_x]
        assert list(runs.dropna()["y"]) == [2 * x for x in range(4) if x != failing_x]
    failing.clear()
    assert list(simulate(fn, points, path)["y"]) == [0, 2, 4, 6]
    assert list(pd.read_csv(path)) == ["x", "seed", "y"]
    assert calls == [0, 1, 2, 3, 3, int(failing_x == 0), failing_x]  # `failing` changed, so two are verified


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (1.5, "must return a dict"),
        ({}, "must return a dict"),
        ({"y": np.eye(2)}, "one number, not 'y'"),
        ({"y": "high"}, "one number, not 'y'"),
        ({"x": 1}, "Rename the output 'x'"),
        ({"error": 0.1}, "Rename the output 'error'"),
    ],
)
def test_invalid_first_result_raises(path, result, message):
    calls = []
    with pytest.raises((TypeError, ValueError), match=message):
        simulate(lambda x: calls.append(x) or result, DESIGN[["x"]], path)
    assert len(calls) == 1
    assert not path.exists()


def test_invalid_later_result_is_one_failed_run(path):
    for _ in range(2):
        with pytest.warns(UserWarning, match="1 of 3 runs failed.*must return a dict"):
            runs = simulate(lambda x: None if x == 1 else {"y": x}, pd.DataFrame({"x": range(3)}), path)
        assert list(runs["y"].isna()) == [False, True, False]


@pytest.mark.parametrize("invalid_result", [None, {}, "failed", {"y": "high"}, {"y": 10**400}, {"y": 1j}])
def test_invalid_first_result_after_resuming_is_one_failed_run(path, invalid_result):
    points = pd.DataFrame({"x": range(3)})
    simulate(lambda x: {"y": x}, points[:1], path)
    with pytest.warns(UserWarning, match="1 of 3 runs failed.*row 1"):
        runs = simulate(lambda x: invalid_result if x == 1 else {"y": x}, points, path)
    assert runs["y"].fillna(-1).tolist() == [0, -1, 2]


def test_none_is_a_failed_run_unless_every_result_is_none():
    points = pd.DataFrame({"x": range(100)})
    calls = []
    with pytest.warns(UserWarning, match="10 of 100 runs failed"):
        simulate(lambda x: None if x < 10 else {"y": x}, points)
    with pytest.raises(TypeError, match="Row 19: .* not None"):
        simulate(lambda x: calls.append(x), points)
    assert len(calls) == 20


def test_outputs_disjoint_from_the_stored_ones_raise(path):
    simulate(make_recording_simulator()[0], DESIGN[:2], path)
    with pytest.raises(ValueError, match=r"'y' is .* now has the outputs \['z'\]"):
        simulate(lambda **inputs: {"z": 1}, DESIGN, path)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (pd.DataFrame({"z": [1]}), r"cannot be called with the inputs \['z'\]"),
        (pd.DataFrame({"x": []}), "empty"),
        (pd.DataFrame({"x": [1, None]}), "no value for 'x' in row 1"),
        (pd.DataFrame({"x": [1, "a"]}), "only numbers or only text"),
        (pd.DataFrame({"x": [1], "seed": [0.5]}), "whole numbers"),
        (np.ones((2, 1)), "must be a DataFrame"),
    ],
)
def test_invalid_design_raises_with_the_cause(points, message):
    with pytest.raises((TypeError, ValueError), match=message):
        simulate(lambda x, seed: {"y": x}, points)


@pytest.mark.filterwarnings("ignore:An earlier call stopped")
def test_keyboard_interrupt_keeps_finished_runs_and_releases_the_lock(path):
    def interrupted(x):
        if x == 2:
            raise KeyboardInterrupt
        return {"y": x}

    points = pd.DataFrame({"x": range(4)})
    with pytest.raises(KeyboardInterrupt):
        simulate(interrupted, points, path)
    assert len(read_runs(path)) == 2
    assert list(simulate(lambda x: {"y": x}, points, path)["y"]) == [0, 1, 2, 3]


def test_write_is_retried_while_another_program_has_the_file_open(path, monkeypatch):
    """As Excel does on Windows, which refuses both appending and replacing."""
    patch = pytest.MonkeyPatch()
    monkeypatch.setattr(time, "sleep", lambda seconds: patch.undo())

    def fn(x):
        if x == 2:
            patch.setattr(Path, "open", Mock(side_effect=PermissionError(13, "Access is denied")))
        return {"y": x}

    with pytest.warns(UserWarning, match="Close it.*Waiting"):
        simulate(fn, pd.DataFrame({"x": range(4)}), path)
    assert list(pd.read_csv(path)["y"]) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:Cannot write")
def test_write_times_out_and_the_file_can_be_resumed(path, monkeypatch):
    points = pd.DataFrame({"x": range(3)})
    simulate(lambda x: {"y": x}, points[:2], path)
    sleep = Mock()
    clock = SimpleNamespace(sleep=sleep, monotonic=lambda: 600 * sleep.call_count)
    with monkeypatch.context() as patch:
        patch.setattr(run_file, "time", clock)
        patch.setattr(Path, "replace", Mock(side_effect=PermissionError(13, "Access is denied")))
        with pytest.raises(PermissionError, match="Close it"):
            simulate(lambda x: {"y": x}, points, path)
    assert clock.monotonic() == run_file.WRITE_TIMEOUT_SECONDS
    with pytest.warns(UserWarning, match="stopped during row 2"):
        assert simulate(lambda x: {"y": x}, points, path)["y"].tolist() == [0, 1, 2]


@pytest.mark.skipif(os.name == "nt", reason="POSIX modes")
@pytest.mark.parametrize("during_run", [False, True])
@pytest.mark.parametrize("kind", ["file", "directory"])
def test_read_only_path_raises_without_retrying(path, monkeypatch, kind, during_run):
    points = pd.DataFrame({"x": range(3)})
    simulate(lambda x: {"y": x}, points[:2], path)
    content = path.read_bytes()
    target = path if kind == "file" else path.parent
    if kind == "directory" and os.geteuid() == 0:  # root may write to any directory
        monkeypatch.setattr(os, "access", lambda name, mode: bool(Path(name).stat().st_mode & 0o200))
    monkeypatch.setattr(time, "sleep", Mock(side_effect=AssertionError("The write was retried.")))
    if not during_run:
        target.chmod(0o555)
    calls = []

    def fn(x):
        calls.append(x)
        if x == 2:
            target.chmod(0o555)
        return {"y": x}

    try:
        with pytest.raises(PermissionError, match=f"the {kind} .*is read-only"):
            simulate(fn, points, path)
    finally:
        target.chmod(0o755)
    assert calls == ([1, 0, 2] if during_run else [])
    assert path.read_bytes() == content


@pytest.mark.filterwarnings("ignore:An earlier call stopped")
def test_lock_rejects_a_second_call_and_kill_keeps_finished_runs(path):
    code = """if True:
        import sys, time, pandas
        from surrogates import simulate
        fn = lambda x: time.sleep(600 * (x == 3)) or {"y": x}
        simulate(fn, pandas.DataFrame({"x": range(5)}), sys.argv[1])
    """
    points = pd.DataFrame({"x": range(5)})
    environment = os.environ | {"TMPDIR": str(path.parent)}
    with subprocess.Popen([sys.executable, "-c", code, path], env=environment) as process:
        try:
            while process.poll() is None and not (path.exists() and path.read_text().count("\n") == 4):
                time.sleep(0.05)
            with pytest.raises(RuntimeError, match=r"Another call.*delete .*\.runs\.csv\.lock"):
                simulate(lambda x: {"y": -x}, points, path)
            assert path.with_name(".runs.csv.lock").exists()
        finally:
            process.kill()
    assert len(read_runs(path)) == 3
    assert list(simulate(lambda x: {"y": x}, points, path)["y"]) == [0, 1, 2, 3, 4]
    assert list_files(path) == FINAL_FILES


def test_dask_recovers_from_a_killed_worker(path, tmp_path):
    distributed = pytest.importorskip("distributed")
    marker = str(tmp_path / "killed")

    def fn(x, seed):
        if x == 10 and not Path(marker).exists():
            Path(marker).touch()
            os._exit(1)
        return {"y": np.random.default_rng(seed).normal(x), "pid": os.getpid()}

    points = pd.DataFrame({"x": range(30)})
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        runs = simulate(fn, points, path)
        assert "submit" not in vars(joblib.parallel.get_active_backend()[0])
    assert Path(marker).exists()
    assert os.getpid() not in set(runs["pid"])
    assert list(runs["y"]) == list(simulate(fn, points)["y"])
    assert list(pd.read_csv(path)["x"]) == list(range(30))


def test_timeout_applies_on_dask_workers():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, dashboard_address=None) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config(backend="dask"),
        pytest.warns(UserWarning, match="1 of 2 runs failed.*timed out"),
    ):
        runs = simulate(lambda x: time.sleep(600 * x) or {"y": 1}, pd.DataFrame({"x": [0, 1]}), timeout=2)
    assert runs["y"][0] == 1


def test_a_run_that_kills_every_dask_worker_is_one_failed_run(path):
    dask = pytest.importorskip("dask")
    distributed = pytest.importorskip("distributed")

    def fn(x):
        return os._exit(1) if x == 10 else {"y": x}

    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config(backend="dask"),
        pytest.warns(UserWarning, match="crashed Python"),
    ):
        simulate(fn, pd.DataFrame({"x": range(11)}), path)
    stored = pd.read_csv(path)
    assert list(stored["x"]) == list(range(11))
    assert "crashed" in stored["error"][10]


def test_simulator_defined_in_a_notebook_cell_runs_in_workers(path):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    cell = f"""
from surrogates import design, simulate
factor = 3
def fn(x, seed):
    return {{"y": factor * x}}
simulate(fn, design({{"x": (0, 1)}}, 4), {str(path)!r}, n_jobs=2)
"""
    nbclient.execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)]))
    runs = pd.read_csv(path)
    assert list(runs["y"]) == pytest.approx(list(3 * design({"x": (0, 1)}, 4)["x"]))
