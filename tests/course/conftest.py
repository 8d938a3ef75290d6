from functools import cache
from pathlib import Path

import nbformat
import pytest

NOTEBOOK_DIRECTORY = Path(__file__).parents[2] / "notebooks"


@pytest.fixture(scope="session")
def read_cells():
    """A function from a notebook's name, such as "solutions/project", to its cells."""
    return cache(lambda name: nbformat.read(NOTEBOOK_DIRECTORY / f"{name}.ipynb", 4).cells)


@pytest.fixture
def run_check(read_cells, capsys):
    """A function that runs `answer` and a check in a copy of `namespace`, and returns the check's output."""

    def run(name, number, namespace, answer=""):
        (check,) = (
            cell for cell in read_cells(name) if cell.source.startswith(f"# Check of exercise {number}")
        )
        namespace = dict(namespace)
        exec("from surrogates.exercises import check_exercise, require_answer", namespace)
        exec(answer, namespace)
        capsys.readouterr()
        exec(check.source, namespace)
        return capsys.readouterr().out

    return run
