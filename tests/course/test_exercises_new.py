"""The checks of notebooks 11 and 12 accept the worked answers, and reject the likely wrong ones."""

import re

import numpy as np
import pytest
from scipy.stats import norm

EPIDEMIC = "11-epidemic"
OPTIMIZATION = "12-optimisation"

# For each exercise, mutations of the solution as (correct substring, replacement).
MUTATIONS = {
    (EPIDEMIC, 1): [(">= MINOR", "< MINOR"), ("sizes[major]", "sizes"), ("major.mean()", "major.sum()")],
    (EPIDEMIC, 2): [(" / share", ""), ("np.log", "np.log10"), ("-np.log(1 - share) / share", "2.0")],
    (EPIDEMIC, 3): [("density * ", ""), (" * likelihood", ""), ("** 2) / 2", "** 2)")],
    (OPTIMIZATION, 1): [
        ("mean - best", "best - mean"),
        ("z = (mean - best)", "z = (best - mean)"),
        ("+ sd * norm.pdf(z)", ""),
        ("+ sd *", "- sd *"),
    ],
    (OPTIMIZATION, 2): [("cdf", "sf"), ("cdf", "pdf"), ("ei * ", ""), (" / cost_sd", " / cost_sd**2")],
    (OPTIMIZATION, 3): [(".min(axis=1)", ""), (".min(", ".max("), ("(10, 2,", "(10, 4,"), ("axis=1", "")],
}


@pytest.mark.parametrize(("name", "number"), MUTATIONS)
def test_a_check_accepts_only_the_correct_answer(name, number, read_cells, run_check):
    solution_cells = [cell for cell in read_cells(f"solutions/{name}") if cell.cell_type == "code"]
    answer = solution_cells[2 * number - 1].source
    namespace = {"np": np, "norm": norm}

    assert run_check(name, number, namespace, answer) == "Correct.\n"
    for correct, wrong in MUTATIONS[name, number]:
        assert correct in answer
        output = run_check(name, number, namespace, answer.replace(correct, wrong))
        assert output.startswith("Not yet.") and not re.search(r"\d\.\d", output)
