import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import surrogates
from surrogates import IDW, Curves, compare, save
from surrogates.cli import main
from surrogates.models.baselines import Linear
from surrogates.models.multi_output import MultiOutput

RNG = np.random.default_rng(0)
RUNS = pd.DataFrame({"run": range(30), "rate": RNG.random(30), "policy": ["=1+1", "low"] * 15})
RUNS["cost"] = 2 * RUNS["rate"] - 5 * (RUNS["policy"] == "low") + RNG.normal(0, 0.01, 30)


@pytest.fixture(scope="module")
def compare_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    RUNS.to_csv(directory / "runs.csv", sep=";", decimal=",")
    with contextlib.chdir(directory), contextlib.redirect_stdout(io.StringIO()) as stdout:
        status = main(["compare", "runs.csv", "--target", "cost", "--save", "m.npz", "--report", "r.html"])
    return directory, status, stdout.getvalue()


@pytest.fixture
def directory(compare_result, monkeypatch):
    monkeypatch.chdir(compare_result[0])
    return compare_result[0]


def test_compare_prints_the_inputs_and_the_verdict(compare_result):
    directory, status, stdout = compare_result
    assert status == 0
    assert "Inputs: rate, policy.\nLeft out (a run number): run." in stdout
    assert "cost: Use Linear" in stdout
    assert "Use Linear" in (directory / "r.html").read_text(encoding="utf-8")


def test_suggested_inputs_option_is_valid(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("surrogates.compare", partial(compare, models={}))
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((90, 3)), columns=["wave height", "b", "ratio 1:2"])
    table["drift"] = rng.normal(size=90)
    table["y"] = table["b"] + table["drift"]
    table.to_csv(tmp_path / "runs.csv", index=False)
    command = ["compare", str(tmp_path / "runs.csv"), "--target", "y"]
    assert main(command) == 1
    option = re.search(r"\((--inputs .*?)\)", capsys.readouterr().err)[1]
    assert main(command + shlex.split(option)) == 0
    assert "Inputs: wave height, b, ratio 1:2.\n" in capsys.readouterr().out


def test_predict_matches_names_flags_extrapolation_and_writes_no_formula(directory):
    (directory / "new.csv").write_text("Policy,@note,rate,cost\nlow,-x,0.5,7\n=1+1,,3,8\n")
    assert main(["predict", "m.npz", "new.csv", "--output", "out.csv"]) == 0
    out = pd.read_csv("out.csv")
    assert out.iloc[:, :4].fillna("").to_dict("list") == {
        "Policy": ["low", "'=1+1"],
        "'@note": ["'-x", ""],
        "rate": [0.5, 3],
        "cost_given": [7, 8],
    }
    assert out["cost"].tolist() == pytest.approx([-4, 6], abs=0.05)
    assert out["cost_sd"][0] == pytest.approx(0.01, rel=0.5)
    assert ((out["cost_low"] < out["cost"]) & (out["cost"] < out["cost_high"])).all()
    assert out["outside_range"].tolist() == [False, True]


def test_predict_marks_rows_inside_the_ranges_that_the_runs_do_not_cover(directory):
    line = np.linspace(0, 1, 11)
    middle = np.full(11, 0.5)
    X = pd.DataFrame({"a": [*line, *middle], "b": [*middle, *line], "fixed": 1.0})
    save(IDW().fit(X, X["a"] * X["b"]), "cross.npz")
    (directory / "new.csv").write_text("a,b,fixed\n0.3,0.5,1\n0.9,0.9,1\n0.3,0.5,2\n")
    assert main(["predict", "cross.npz", "new.csv", "--output", "out.csv"]) == 0
    assert pd.read_csv("out.csv")["outside_range"].tolist() == [False, True, True]


def test_predict_gives_a_curve_a_column_per_step(directory):
    curves = pd.DataFrame(np.outer(RUNS["rate"], [1, 2]) + 10, columns=["sick[0]", "sick[5]"])
    save(Curves(Linear()).fit(RUNS[["rate"]], curves), "curves.npz")
    (directory / "new.csv").write_text("rate\n0.5\n")
    assert main(["predict", "curves.npz", "new.csv", "--output", "out.csv"]) == 0
    out = pd.read_csv("out.csv").iloc[0]
    assert out[["sick[0]", "sick[5]", "sick_sd[5]"]].tolist() == pytest.approx([10.5, 11, 0], abs=1e-3)


def test_predict_passes_other_columns_through_as_written(directory):
    cells = ["007", "1.10", "NA", "3b", "-1.50", "TRUE", "1,200", "", " a\nb ", "#N/A", "1" * 30]
    table = pd.DataFrame({"rate": 0.5, "code": cells, "policy": "low", "id": "01", "sum": "-1+2"})
    table.to_csv("new.csv", index=False)
    assert main(["predict", "m.npz", "new.csv", "--output", "out.csv"]) == 0
    out = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert out[["code", "id", "sum"]].to_numpy().tolist() == [[cell, "01", "'-1+2"] for cell in cells]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare runs.csv --target cots", "Did you mean 'cost'?"),
        ("compare runs.csv --target cost --inputs rat", "Did you mean 'rate'?"),
        ("compare runs.csv --target cost --inputs cost", "is a target"),
        ("compare runs.csv --target cost --inputs rate:cost", "is a target"),
        ("compare runs.csv --target cost --inputs policy:rate", "'policy' comes after 'rate'"),
        ("compare runs.csv --target cost --inputs rat:policy", "Did you mean 'rate'?"),
        ("compare nothing.csv --target cost", "nothing.csv"),
        ("compare runs.csv --target cost --report ./runs.csv", "Will not write"),
        ("compare runs.csv --target cost --save x --report x", "Will not write"),
        ("compare runs.csv --target cost --save nowhere/m.npz", "no directory"),
        ("predict m.npz runs.csv --output runs.csv", "Will not write"),
        ("predict m.npz runs.csv --output m.npz", "Will not write"),
        ("predict runs.csv runs.csv --output o.csv", "not a model file"),
        ("predict m.npz odd.csv --output o.csv", "odd.csv has the category 'medium' on line 2"),
        ("predict m.npz runs.csv gap.csv --output o.csv", "gap.csv has no value on line 5, column 'rate'"),
        ("compare runs.csv gap.csv --target cost", "gap.csv has no value on line 5, column 'rate'"),
        ("compare runs.csv gap.csv --target cost", "--ignore"),
        ("compare runs.csv --target cost --test gap.csv", "gap.csv has no value on line 5"),
        ("compare word.csv --target cost", "name it in --text"),
        ("compare runs.csv --target cost --steps all", "Name it in --steps"),
        ("predict m.npz runs.csv --output o.csv --level 95", "level must"),
        ("sensitivity m.npz --target cots", "no output 'cots'. Did you mean 'cost'?"),
        ("sensitivity m.npz --bounds rat=0:1", "no input 'rat'. Did you mean 'rate'?"),
        ("sensitivity m.npz --bounds rate", "NAME=LOW:HIGH"),
        ("sensitivity m.npz --bounds rate=0-1", "'0-1' is not a number"),
        ("sensitivity m.npz --bounds rate=0:0.1:1", "only :log and :integer"),
        ("sensitivity m.npz --bounds rate=1:0", "reversed"),
        ("sensitivity m.npz --bounds policy=high", "no category 'high'"),
        ("sensitivity m.npz --output m.npz", "Will not write"),
        ("sensitivity mixed.npz", "--target"),
        ("calibrate m.npz --observed cots=1", "Did you mean 'cost'?"),
        ("calibrate m.npz --observed cost 1", "NAME=VALUE"),
        ("calibrate m.npz --observed 12.5", "NAME=VALUE"),
        ("calibrate m.npz --observed cost=1,5", "'1,5' is not a number"),
        ("calibrate m.npz --observed cost=1 --discrepancy rate=1", "no observed output 'rate'"),
        ("calibrate m.npz --observed runs.csv --output runs.csv", "Will not write"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(directory, mixed_model, capsys, command, message):
    (directory / "odd.csv").write_text("rate,policy\n0.5,medium\n")
    (directory / "gap.csv").write_text("# more\nrun,rate,policy,cost\n30,0.5,low,1\n\n31,,low,2\n")
    (directory / "word.csv").write_text("rate,cost\n1,1\n2,2\nmany,3\n")
    before = {path: path.read_bytes() for path in directory.iterdir()}
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


def test_a_missing_option_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "runs.csv"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "--target" in line


def test_help_does_not_import_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "surrogates.cli", "compare", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--target" in process.stdout
    assert "numpy" not in process.stderr


def test_version_is_the_same_in_the_command_the_package_and_the_citation(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"surrogates {surrogates.__version__}\n"
    assert f"\nversion: {surrogates.__version__}\n" in (Path(__file__).parents[1] / "CITATION.cff").read_text(
        "utf-8"
    )


def test_files_are_written_after_the_pipe_is_closed(directory):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "w") as pipe, contextlib.redirect_stdout(pipe):
        status = main(["sensitivity", "m.npz", "--output", "piped.csv", "--report", "piped.html"])
    assert status == 0
    assert (directory / "piped.html").exists()


def test_sensitivity_writes_the_indices_for_the_given_bounds(directory):
    assert main(["sensitivity", "m.npz", "--bounds", "Rate=0.1:0.9", "--output", "indices.csv"]) == 0
    variances = np.array([(2 * 0.8) ** 2 / 12, 5**2 / 4])
    totals = pd.read_csv("indices.csv", index_col="input")["total"]
    assert totals[["rate", "policy"]].tolist() == pytest.approx(variances / variances.sum(), abs=0.003)


def test_calibrate_gives_one_posterior_from_options_or_a_file(directory):
    (directory / "observed.csv").write_text("Cost;\n-4,5;\n")
    options = ["--observation-error", "cost=0.1", "--bounds", "policy=low", "--output", "posterior.csv"]
    for observed in ("cost=-4.5", "observed.csv"):
        assert main(["calibrate", "m.npz", "--observed", observed, *options]) == 0
        posterior = pd.read_csv("posterior.csv")
        assert set(posterior["policy"]) == {"low"}
        assert [posterior["rate"].mean(), posterior["rate"].std()] == pytest.approx([0.25, 0.05], abs=0.01)


@pytest.fixture(scope="module")
def mixed_model(compare_result):
    outputs = pd.DataFrame(np.outer(RUNS["rate"], [1, 2, 3, 4]), columns=["y[0]", "y[5]", "y[10]", "a = b"])
    model = MultiOutput({"y": Curves(Linear()), "a = b": Linear()}).fit(RUNS[["rate"]], outputs)
    save(model, compare_result[0] / "mixed.npz")


@pytest.mark.parametrize(
    "content",
    ["week,y\n0,\n5,1.5\n10,\n", "Y;t;remark\n1,5;5;checked\n", "y[10],y[5]\n,1.5\n", "t,y\n5,1.5\n99,NA\n"],
)
def test_calibrate_passes_a_curve_with_missing_steps(directory, mixed_model, monkeypatch, content):
    calibrate = Mock(return_value=Mock(posterior=RUNS))
    monkeypatch.setattr("surrogates.calibrate", calibrate)
    (directory / "observed.csv").write_text(content)
    command = ["calibrate", "mixed.npz", "--observed", "observed.csv"]
    assert main(command) == 0
    assert isinstance(calibrate.call_args.args[0], Curves)
    np.testing.assert_equal(calibrate.call_args.kwargs["observed"], {"y": [np.nan, 1.5, np.nan]})
    assert calibrate.call_args.kwargs.keys().isdisjoint(["likelihood", "dispersion"])
    assert main([*command, "--likelihood", "negative_binomial", "--dispersion", "3"]) == 0
    assert calibrate.call_args.kwargs["likelihood"] == "negative_binomial"
    assert calibrate.call_args.kwargs["dispersion"] == 3


def test_scalar_output_beside_a_curve_can_be_calibrated(directory, mixed_model):
    options = ["--observed", "a = b=2", "--discrepancy", "0.04", "--output", "posterior.csv"]
    assert main(["calibrate", "mixed.npz", *options]) == 0
    assert pd.read_csv("posterior.csv")["rate"].mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("y\n1\n\n3\n", "two numeric columns, the step and 'y'"),
        ("t,y\n5,1\n5,2\n", "a different number in the column 't'"),
        ("t,y\n0,1\n7,2\n", "no output 'y[7]'"),
        ("t,y\n0,\n5,\n", "every value is missing"),
        ("t,y\n0,few\n5,many\n", "must be numbers, not 'few'"),
    ],
)
def test_invalid_observed_curve_is_an_error(directory, mixed_model, capsys, content, message):
    (directory / "observed.csv").write_text(content)
    assert main(["calibrate", "mixed.npz", "--observed", "observed.csv"]) == 1
    assert message in capsys.readouterr().err
