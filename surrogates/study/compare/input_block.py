"""The inputs of a plain table: one block of adjacent columns, found by a scan towards the targets."""

import json
import shlex
from typing import NamedTuple

import numpy as np
import pandas as pd

from surrogates.preprocessing.curve_columns import STEP_COLUMN
from surrogates.study.compare.column_tests import (
    CLEAR_P_VALUE,
    MAX_LEVELS,
    MIN_ROWS_PER_TERM,
    WEAK_P_VALUE,
    compute_p_value,
    compute_r2,
    score_uniformity,
)
from surrogates.study.compare.layouts import TIME, count_distinct, matches_name, splits_rows

MIN_DESIGN_SCORE = 2  # of `score_uniformity`, for a column to count as part of the design
MIN_BOUNDARY_SCORE = 7  # for it to end the block; twice as much after a column that is not part of it
MAX_INPUT_R2 = 0.5  # of the last column on the others, for a table without a design to be read as X, then y
MAX_SCANNED_ROWS = 20_000  # these two only bound the time that a long or a wide table takes
MAX_UNDESIGNED_COLUMNS = 20


class Block(NamedTuple):
    columns: list[str]  # from the edge of the table up to the first clear output
    design: list[str]  # those of them that are uniform and independent
    has_clear_end: bool


def find_input_block(
    table: pd.DataFrame, candidates: list[str], targets: list[str], labels: list[str]
) -> tuple[list[str], list[str]]:
    """The inputs among `candidates`, and cautions. `labels` are the columns of seeds and run ids.

    If the end of the block is in doubt, raises a ValueError that has the `inputs=` to paste.
    """
    names = list(table.columns.intersection(candidates + labels + targets))
    target_indices = [names.index(target) for target in targets]
    table = table.sample(frac=1, random_state=0)
    left = _scan_columns(table, names[: min(target_indices)], labels, targets)
    right = _scan_columns(table, names[: max(target_indices) : -1], labels, targets)
    # Inputs usually come first, and an output can look designed by chance.
    is_right = not left.columns or len(right.design) > len(left.design) + 1
    block, opposite = (right, left) if is_right else (left, right)
    inputs = [name for name in candidates if name in block.columns]
    question = format_question(inputs or candidates, block.design)
    if opposite.design:
        name = opposite.design[0]
        is_independent = name == opposite.columns[0] and compute_p_value(table, name, inputs) > WEAK_P_VALUE
        is_input = is_independent and affects_targets(table, name, inputs, targets)
        if is_input or len(opposite.design) >= len(block.design):
            raise ValueError(f"{name!r}, on the other side of the target, may be an input too. {question}")
    if block.has_clear_end:
        return inputs, []
    # Measured inputs and small tables give no clear end, but the usual layout is X, then y.
    if inputs == candidates and block.design in ([], block.columns):
        *others, last = block.columns
        if affects_targets(table, last, others, targets) and compute_r2(table, last, others) < MAX_INPUT_R2:
            return inputs, [f"Every column was taken as an input, though some may be outputs. {question}"]
    raise ValueError(question)


def affects_targets(table: pd.DataFrame, name: str, given: list[str], targets: list[str]) -> bool:
    """Whether a target depends on the column `name`, given the columns `given`."""
    return any(compute_p_value(table, target, [name], given) < WEAK_P_VALUE for target in targets)


def format_question(columns: list[str], design: list[str]) -> str:
    """Ask for `inputs=`, with the range of the `design` and that of all `columns` ready to paste."""
    options = []
    for names in ([name for name in columns if name in design] or columns, columns):
        first, last = (json.dumps(name, ensure_ascii=False) for name in (names[0], names[-1]))
        options.append(f"inputs=slice({first}, {last}) (--inputs {shlex.quote(f'{names[0]}:{names[-1]}')})")
    suggestions = " or ".join(dict.fromkeys(options))
    return f"Cannot tell where the inputs end. Give the first and the last, such as {suggestions}."


def _scan_columns(table: pd.DataFrame, names: list[str], labels: list[str], targets: list[str]) -> Block:
    """Read the columns `names` in order, until one is clearly an output or follows a complete design."""
    candidates = [name for name in names if name not in labels]
    factors = _find_factors(table, candidates, labels)
    table = table.head(MAX_SCANNED_ROWS)
    design = list(factors)
    has_clear_end = bool(factors)
    for index in range(len(factors), len(candidates)):
        name = candidates[index]
        previous = candidates[:index]
        if len(previous) - len(design) > MAX_UNDESIGNED_COLUMNS:
            return Block(candidates, design, has_clear_end=False)
        sample = _select_distinct_rows(table, name, previous)
        score = score_uniformity(sample[name])
        p_values = {
            other: compute_p_value(sample, name, [other]) * len(design) for other in design
        }  # Bonferroni
        p_value = min([compute_p_value(sample, name, design), *p_values.values()])
        is_designed = score > MIN_DESIGN_SCORE and p_value > WEAK_P_VALUE
        if is_designed and previous != design:
            is_designed = compute_p_value(sample, name, previous) > WEAK_P_VALUE
        is_uniform = score > MIN_BOUNDARY_SCORE * (1 if previous[-1:] == design[-1:] else 2)

        if previous and names[names.index(name) - 1] in labels:
            if is_designed and is_uniform:
                return Block([*previous, name], previous, has_clear_end=False)
            return Block(previous, previous, has_clear_end=True)
        # A grid or a replicated design is complete, unless its levels are crossed with a scattered design.
        is_complete = has_clear_end and (previous == factors or _splits_replicates(table, name, previous))
        if is_complete and not (is_designed and is_uniform and len(sample) < len(table)):
            may_be_input = (is_designed and is_uniform) or affects_targets(table, name, previous, targets)
            if matches_name(TIME, name) or (may_be_input and p_value > CLEAR_P_VALUE):
                return Block([*previous, name], previous, has_clear_end=False)
            return Block(previous, previous, has_clear_end=True)
        if previous and not is_designed and STEP_COLUMN.fullmatch(name):
            return Block(previous, design, has_clear_end)
        if p_value < CLEAR_P_VALUE and not is_uniform:
            # An input that is correlated with another, or bounded by it, depends on that one only.
            strongest = min(p_values, key=p_values.__getitem__)
            depends_on_several = compute_p_value(sample, name, design, given=[strongest]) < WEAK_P_VALUE
            if depends_on_several and not _does_design_resume(table, candidates[index + 1 :], design):
                return Block(previous, design, has_clear_end)

        is_testable = score == np.inf or len(sample) > MIN_ROWS_PER_TERM * (len(design) + 1)
        has_clear_end = is_designed and is_uniform and is_testable
        if is_designed:
            design.append(name)
    if candidates and names[-1] in labels:
        return Block(candidates, candidates, has_clear_end=True)
    return Block(candidates, design, has_clear_end)


def _does_design_resume(table: pd.DataFrame, remaining: list[str], design: list[str]) -> bool:
    """Whether the first of the `remaining` columns is clearly uniform, and independent of the `design`."""
    if not remaining or score_uniformity(table[remaining[0]]) < 2 * MIN_BOUNDARY_SCORE:
        return False
    return compute_p_value(table, remaining[0], design) > WEAK_P_VALUE


def _find_factors(table: pd.DataFrame, names: list[str], labels: list[str]) -> list[str]:
    """The leading columns that form a grid, a one-at-a-time sweep or the steps of labeled runs."""
    factors: list[str] = []
    varied_counts = np.zeros(len(table))  # in each row, of the columns that are off their modal value
    for index, name in enumerate(names):
        previous = names[:index]
        varied_counts += table[name].ne(table[name].value_counts().idxmax()).to_numpy(bool, na_value=True)
        is_sweep = varied_counts.max() <= 1
        # Crossed: most settings occur with most levels, and every such cell has the same number of rows.
        cell_sizes = table.groupby(names[: index + 1], dropna=False, observed=True).size()
        levels_per_setting = len(cell_sizes) / count_distinct(table, previous)
        is_crossed = levels_per_setting > max(1.5, table[name].nunique() / 2) and cell_sizes.nunique() == 1
        is_step = bool(labels) and matches_name(TIME, name) and splits_rows(table, name, previous + labels)
        if previous and (is_sweep or is_crossed or is_step):
            factors = names[: index + 1]
        if len(cell_sizes) == len(table) and not is_sweep:
            break
    return factors


def _splits_replicates(table: pd.DataFrame, name: str, previous: list[str]) -> bool:
    """Whether `previous` is a scattered design, and the column `name` varies between its replicates."""
    is_scattered = len(previous) > 1 and count_distinct(table, previous) == table[previous[0]].nunique()
    return is_scattered and splits_rows(table, name, previous)


def _select_distinct_rows(table: pd.DataFrame, name: str, previous: list[str]) -> pd.DataFrame:
    """The rows, without those in which replicates or steps repeat a value of the column `name`."""
    counts = table[name].value_counts()
    if len(counts) > MAX_LEVELS and counts.min() > 1:
        return table.drop_duplicates(name)
    return table.drop_duplicates(previous) if previous and not splits_rows(table, name, previous) else table
