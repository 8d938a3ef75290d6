"""nbval runs the notebooks. These tests check that they have stored outputs for it to compare."""

import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted([*NOTEBOOK_DIRECTORY.glob("*.ipynb"), *NOTEBOOK_DIRECTORY.glob("solutions/*.ipynb")])


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: str(path.relative_to(NOTEBOOK_DIRECTORY)))
def test_committed_executed_from_top_to_bottom(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs and not any(o.output_type == "error" or o.get("name") == "stderr" for o in outputs)
    assert (NOTEBOOK_DIRECTORY / "solutions" / path.name).exists()


def test_a_changed_formula_fails_nbval(tmp_path):
    notebook = nbformat.read(NOTEBOOK_DIRECTORY / "02-shin-sargent-goel.ipynb", 4)
    last = next(i for i, cell in enumerate(notebook.cells) if "np.linalg.svd" in cell.source)
    notebook.cells = notebook.cells[: last + 1]  # no assertion so far: only the output comparison can fail
    for cell in notebook.cells:
        cell.source = cell.source.replace("(2 * width**2)", "(width**2)")
    nbformat.write(notebook, tmp_path / "changed.ipynb")
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "changed.ipynb"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed" in result.stdout and "Cell outputs differ" in result.stdout


def test_replicate_prints_the_papers_table_beside_ours():
    command = [sys.executable, NOTEBOOK_DIRECTORY.parent / "scripts" / "replicate.py", "02-shin-sargent-goel"]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "F 0.10 25 0.15 0.61 │ 25 0.15 0.61" in " ".join(stdout.split())
