"""The notebooks run after the edits that their text invites. nbval runs them unedited."""

import ast
import os
from copy import deepcopy

import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient

from surrogates import load

TEMPLATE = "10-bring-your-own"
CHANGED_SETTINGS = [
    ("01-first-surrogate", {"N_RUNS": 21, "N_DESIGNS": 1}),  # a run lies at the input predicted by hand
    ("02-shin-sargent-goel", {"COVERAGE": 0.9, "WIDTH": 0.4, "N_SEEDS": 2}),
    # GPyTorch approximates above 800 runs.
    (
        "03-gaussian-process",
        {"N_RUNS": 810, "NOISE_SD": 0.3, "N_DESIGNS": 1, "N_SEEDS": 2, "SIZES": (50, 100)},
    ),
    ("04-fertility-model", {"N_SEEDS": 1, "N_REPLICATES": 5}),
    (
        "05-de-mulder",
        {
            "OUTPUT": "fertility_gap",
            "N_RUNS": 400,
            "N_CLUSTERS": None,
            "SEED": 11,
            "N_SEEDS": 2,
            "N_RERUNS": 5,
        },
    ),
    ("07-widths-and-clusters", {"N_RUNS": 200, "N_CENTERS": 10, "JUMPS": 0.5, "N_SEEDS": 1}),
    ("08-noise-and-intervals", {"N_SEEDS": 1, "N_RUNS": 60}),
    (
        "09-policy-study",
        {"N_FIRST": 40, "N_NEXT": 4, "N_CHECK": 3, "GAIN": 1.0, "SEED": 1},
    ),  # unreachable gain
    ("11-epidemic", {"N_RUNS": 64, "N_BRUTE": 1000, "WEEKS_SEEN": 5, "REDUCTION": 0.6, "SEED": 1}),
    ("12-optimisation", {"START": [0, 0.15, 0.2, 0.3, 0.5, 1], "N_FIRST": 8, "BUDGET": 5, "REPEATS": 1}),
    ("solutions/project", {"STUDENT": "2027001", "N_TOWNS": 1}),
]
OWN_MODEL = """
from sklearn.neighbors import KNeighborsRegressor
MY_MODELS = {"Neighbours": KNeighborsRegressor(3)}
"""
OWN_SIMULATOR = """
def simulate_growth(rate, capacity, seed):
    return {"size": capacity * (1 - np.exp(-rate)) + np.random.default_rng(seed).normal(0, 0.1)}

SIMULATOR = simulate_growth
BOUNDS = {"rate": (0.1, 2), "capacity": (5, 10, "integer")}
OUTPUT = "size"
TRUE_INPUTS = {"rate": 0.7, "capacity": 8}
UNKNOWN = "rate"
"""


def find_cell(cells, text):
    (cell,) = (cell for cell in cells if cell.cell_type == "code" and text in cell.source)
    return cell


def change_settings(cells, settings):
    """A copy of `cells` in which the settings cell assigns these values."""
    cells = deepcopy(cells)
    cell = find_cell(cells, "\nDEFAULTS = ")
    assert settings.keys() <= {getattr(node, "id", None) for node in ast.walk(ast.parse(cell.source))}
    assignments = "".join(f"\n{name} = {value!r}" for name, value in settings.items())
    cell.source = cell.source.replace("\nDEFAULTS = ", f"{assignments}\nDEFAULTS = ")
    return cells


def execute_cells(cells, directory, allow_errors=False):
    """Run `cells` in a new kernel, and store their outputs in them."""
    notebook = nbformat.v4.new_notebook()
    notebook.cells = cells
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    NotebookClient(notebook, allow_errors=allow_errors).execute(cwd=str(directory), env=environment)
    assert not any("Not yet." in get_text(cell) for cell in cells)


def get_text(cell):
    outputs = cell.get("outputs", [])
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)


@pytest.mark.parametrize(("name", "settings"), CHANGED_SETTINGS, ids=[name for name, _ in CHANGED_SETTINGS])
def test_notebook_runs_with_changed_settings(name, settings, read_cells, tmp_path):
    execute_cells(change_settings(read_cells(name), settings), tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_ablations_steps_can_be_reordered(read_cells, tmp_path):
    cells = change_settings(read_cells("06-why-idw"), {"N_RUNS": 100, "N_ABLATION": 200, "N_SEEDS": 1})
    steps = find_cell(cells, "STEPS = {")
    steps.source = steps.source.replace(
        "\n}\n", "\n}\nSTEPS = dict(reversed(STEPS.items()))\nDEFAULTS = True\n"
    )
    execute_cells(cells, tmp_path)
    table = get_text(find_cell(cells, "ablation.round"))
    assert table.index("choice of kernel") < table.index("a nugget")


def write_foreign_table(path):
    """Runs with a run number, a category, replicates, two outputs, failures and decimal commas."""
    rng = np.random.default_rng(0)
    inputs = {
        "rain (mm)": rng.uniform(200, 900, 50),
        "nitrogen": rng.uniform(0, 150, 50),
        "soil": rng.choice(["clay", "loam", "sand"], 50),
    }
    table = pd.concat([pd.DataFrame(inputs)] * 2, ignore_index=True)
    table.insert(0, "run", table.index + 1)
    mean = (
        2 + 6 * np.sin(table["rain (mm)"] / 500) + table["nitrogen"] / 300 + 0.5 * (table["soil"] == "loam")
    )
    table["harvest"] = mean + rng.normal(0, 0.1, 100)
    table["profit"] = 200 * table["harvest"] - table["nitrogen"]
    table.loc[[3, 40], ["harvest", "profit"]] = np.nan
    path.parent.mkdir(exist_ok=True)
    table.to_csv(path, sep=";", decimal=",", index=False)
    return table.assign(mean=mean)


def test_template_takes_a_foreign_table_by_editing_one_cell(read_cells, tmp_path):
    path = tmp_path / "results" / "runs.csv"
    table = write_foreign_table(path)
    content = path.read_bytes()
    settings = {
        "TABLE": "results/runs.csv",
        "TARGET": "harvest",
        "IGNORE": ["profit"],
        "N_POINTS": 24,
        "N_SEEDS": 1,
    }
    cells = change_settings(read_cells(TEMPLATE), settings)
    cells.append(
        nbformat.v4.new_code_cell(find_cell(cells, "model = load(").source)
    )  # a cell can be run again
    execute_cells(cells, tmp_path)

    assert "soil" in get_text(find_cell(cells, "overview = "))
    assert "Inputs: rain (mm), nitrogen, soil." in get_text(find_cell(cells, "compare(table"))
    sensitivity_cell = find_cell(cells, "indices.plot()")
    assert "rain (mm)" in get_text(sensitivity_cell) and "image/png" in sensitivity_cell.outputs[-1].data
    protocol = get_text(find_cell(cells, "papers.run_de_mulder_protocol"))
    assert "Quadratic" in protocol and "GP-closest" in protocol
    for name in ("report.html", "sensitivity.html"):
        page = (tmp_path / "runs-results" / name).read_text(encoding="utf-8")
        assert "harvest" in page and "rain (mm)" in page and "reorder_level" not in page
    predicted = load(tmp_path / "runs-results" / "model.npz").predict(
        table[["rain (mm)", "nitrogen", "soil"]]
    )
    assert np.std(predicted - table["mean"]) < 0.1
    assert path.read_bytes() == content


def test_template_takes_a_readers_model_and_simulator(read_cells, tmp_path):
    write_foreign_table(tmp_path / "runs.csv")
    settings = {
        "TABLE": "runs.csv",
        "TARGET": "profit",
        "INPUTS": ["rain (mm)", "nitrogen"],
        "OUTPUT_DIRECTORY": ".",
    }
    cells = change_settings(read_cells(TEMPLATE), settings | {"N_POINTS": 20, "N_SEEDS": 1})
    find_cell(cells, "MY_MODELS = {").source = OWN_MODEL
    find_cell(cells, "SIMULATOR = ").source = OWN_SIMULATOR
    execute_cells(cells, tmp_path)

    assert "Neighbours" in get_text(find_cell(cells, "papers.run_de_mulder_protocol"))
    assert "capacity" in get_text(find_cell(cells, "totals.round"))
    assert {path.name for path in tmp_path.iterdir()} == {
        "runs.csv",
        "model.npz",
        "report.html",
        "sensitivity.html",
    }


def test_a_traceback_has_no_literal_escape_codes(tmp_path):
    cell = nbformat.v4.new_code_cell("len(1)")  # the number is highlighted
    execute_cells([cell], tmp_path, allow_errors=True)
    traceback = "".join(cell.outputs[0].traceback)
    assert "TypeError" in traceback and "^[" not in traceback
