"""`check_exercise`, and its use in every notebook."""

from pathlib import Path

import pytest

from surrogates.exercises import check_exercise, require_answer

LESSONS = sorted(path.stem for path in (Path(__file__).parents[2] / "notebooks").glob("[0-9]*.ipynb"))
CHECK = """
@check_exercise
def check_answer():
    expected = 42
    require_answer(compute_answer())
    assert abs(compute_answer() - 42) < 1, "Count again."
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return None", "Not answered yet."),
        ("return 42", "Correct."),
        ("return 0", "Not yet. Count again."),
        ("return 'text'", "Not yet. Checking your answer raised TypeError: unsupported operand"),
        (
            "return {}['key']",
            "Not yet. Checking your answer raised KeyError: 'key'\nIn compute_answer, line 2: return {}",
        ),
        (
            "assert False",
            "Not yet. Checking your answer raised AssertionError: \nIn compute_answer, line 2: assert False",
        ),
    ],
)
def test_a_check_prints_its_outcome_but_never_its_source(body, expected, tmp_path, capsys):
    namespace = {"check_exercise": check_exercise, "require_answer": require_answer}
    for name, source in {"answer": f"def compute_answer():\n    {body}", "check": CHECK}.items():
        path = tmp_path / f"{name}.py"  # a file per cell, as in Jupyter
        path.write_text(source)
        exec(compile(source, path, "exec"), namespace)
    output = capsys.readouterr().out
    assert output.startswith(expected) and "42" not in output
    assert "expected" not in namespace


@pytest.mark.parametrize("name", LESSONS)
def test_checks_are_collapsed_and_the_solutions_pass_the_same_ones(name, read_cells):
    lesson, solution = (
        [cell for cell in read_cells(path) if "@check_exercise" in cell.source]
        for path in (name, f"solutions/{name}")
    )
    assert len(lesson) >= 3 and [cell.source for cell in lesson] == [cell.source for cell in solution]
    for number, cell in enumerate(lesson, start=1):
        assert cell.source.startswith(f"# Check of exercise {number}\n")  # the one line that stays visible
        assert cell.metadata.jupyter.source_hidden and "hide-input" in cell.metadata.tags
    assert {output.text for cell in lesson for output in cell.outputs} == {"Not answered yet.\n"}
    assert {output.text for cell in solution for output in cell.outputs} == {"Correct.\n"}
