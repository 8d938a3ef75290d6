"""Which columns of a table are inputs: as declared, as a known layout shows, or else as one block."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_hashable, is_numeric_dtype

from surrogates.io.columns import expand_columns
from surrogates.preprocessing.curve_columns import STEP_COLUMN
from surrogates.preprocessing.validation import check_cells
from surrogates.study.compare import layouts
from surrogates.study.compare.column_tests import MAX_LEVELS
from surrogates.study.compare.input_block import affects_targets, find_input_block, format_question

OUTPUT = "an output of the simulator"
SEED = "a seed"
RUN_ID = "a run number"
MAX_COUNTER_SPREAD = 1.25  # the largest value of a row counter with gaps, over its number of distinct values


def select_inputs(
    table: pd.DataFrame,
    targets: list[str],
    inputs: Any = None,
    ignore: Any = (),
    declared_outputs: Sequence[str] = (),
    has_only_inputs: bool = False,
) -> tuple[dict[str, str], list[str]]:
    """The reason for leaving out each column that is neither an input nor a target; and cautions.

    `table` has the columns in the user's order. `has_only_inputs` means that X was given apart from y.
    """
    names = list(table.columns.drop(targets))
    requested, implicit = (names, names) if inputs is None else expand_columns(inputs, table)
    reasons = dict.fromkeys(set(names) - set(requested), "not among the named inputs")
    reasons |= dict.fromkeys(set(names) & set(expand_columns(ignore, table)[0]), "ignored on request")
    is_inferred = inputs is None and not has_only_inputs
    if is_inferred:
        reasons = dict.fromkeys(set(names) & set(declared_outputs), OUTPUT) | reasons
    for name in table.columns.drop([*targets, *reasons]):
        reason = _describe_unusable(table[name], is_explicit=name not in implicit)
        if reason:
            reasons[name] = reason

    candidates = [name for name in names if name not in reasons]
    cautions: list[str] = []
    if is_inferred:
        inferred, cautions = _infer_roles(table, candidates, targets, reasons, declared_outputs)
        reasons |= inferred
    elif inputs is None:
        reasons |= dict.fromkeys(_find_row_counters(table, candidates), RUN_ID)
        for name in [name for name in candidates if name in declared_outputs][:1]:
            cautions.append(
                f"X has the simulator's output '{name}', which counts as an input. Drop it from X."
            )
    if len(reasons) == len(names):
        detail = "; ".join(f"{name!r} is {reasons[name]}" for name in names)
        raise ValueError(f"No column is left as an input: {detail or 'there are none'}.")
    return {name: reasons[name] for name in names if name in reasons}, cautions


def _describe_unusable(column: pd.Series, is_explicit: bool) -> str | None:
    """Why a column cannot be an input, if its name or its own values show that."""
    if has_list_cells(column):
        return None  # an error, if it turns out to be an input
    values = column.dropna().infer_objects()
    if not is_explicit and layouts.matches_name(layouts.SEED, str(column.name)):
        return SEED
    if not is_explicit and layouts.is_run_id(column):
        return RUN_ID
    if values.empty:
        return "empty"
    if not is_explicit and not is_numeric_dtype(values) and values.is_unique:
        return "text that never repeats"
    return "constant" if column.nunique(dropna=False) == 1 else None


def _infer_roles(
    table: pd.DataFrame,
    candidates: list[str],
    targets: list[str],
    reasons: dict[str, str],
    declared_outputs: Sequence[str],
) -> tuple[dict[str, str], list[str]]:
    """The reason for each of `candidates` that the table's layout leaves out; and cautions."""
    readable = blank_list_columns(table)
    step = layouts.find_step_column(table)
    others = [name for name in candidates if name != step]
    declared_outputs = [name for name in declared_outputs if name in table]
    inputs = layouts.find_parameters(readable, others, targets, declared_outputs)
    inferred = dict.fromkeys(candidates, OUTPUT)
    cautions: list[str] = []
    counters: list[str] = []
    if inputs is None or not (step or declared_outputs):
        counters = _find_row_counters(table, others) or _find_former_counter(readable, others, targets)
        if counters and inputs == counters:  # a sweep by `simulate`, or a row number, a seed and the inputs
            _check_no_effect(readable, counters[0], others, targets)
        inferred |= dict.fromkeys(counters, RUN_ID)
        inputs = [name for name in inputs or [] if name not in counters] or None
    if inputs is None:
        inputs = [name for name in others if name not in counters]
        inferred |= dict.fromkeys(inputs, "outside the block of inputs")
        for name in inputs:
            check_cells(table[name])
        labels = counters + [name for name in reasons if reasons[name] in (SEED, RUN_ID)]
        if len(inputs) > 1:
            inputs, cautions = find_input_block(readable, inputs, targets, labels)
    if step in candidates and layouts.has_several_steps(readable, inputs, step):
        inputs.append(step)
    inputs += [
        name for name in others if name not in inputs and _labels_stacked_tables(readable, name, inputs)
    ]
    return {name: reason for name, reason in inferred.items() if name not in inputs}, cautions


def _find_row_counters(table: pd.DataFrame, candidates: list[str]) -> list[str]:
    """The columns that count the rows from 0 or 1. A sole candidate is a sweep, and stays."""
    counts = [np.arange(len(table)), np.arange(1, len(table) + 1)]
    numeric = table[candidates].select_dtypes("number").astype(float) if len(candidates) > 1 else {}
    return [name for name in numeric if any(np.array_equal(numeric[name], count) for count in counts)]


def _find_former_counter(table: pd.DataFrame, candidates: list[str], targets: list[str]) -> list[str]:
    """The first candidate, if it counted the rows before they were sorted, filtered or stacked."""
    if len(candidates) < 2 or not is_numeric_dtype(table[candidates[0]]):
        return []
    name, *others = candidates
    values = table[name].astype(float)
    is_dense = values.isin(range(int(MAX_COUNTER_SPREAD * values.nunique()))).all()
    counts_steps = table.duplicated(others[:1]).mean() > 0.5 and not values.is_unique
    if not is_dense or counts_steps or not (values.is_unique or values.diff().eq(1).mean() > 0.5):
        return []
    _check_no_effect(table, name, candidates, targets)
    return [name]


def _check_no_effect(table: pd.DataFrame, counter: str, candidates: list[str], targets: list[str]) -> None:
    """Ask for `inputs=` if a target depends on `counter`, as it would on an integer input."""
    sample = table.sample(frac=1, random_state=0)
    others = [name for name in candidates if name != counter]
    if any(affects_targets(sample, counter, given, targets) for given in ([], others)):
        question = format_question(candidates, others)
        raise ValueError(f"{counter!r} may be an input or a row number. {question}")


def _labels_stacked_tables(table: pd.DataFrame, name: str, inputs: list[str]) -> bool:
    """Whether each value of the column `name` marks a run of consecutive rows that holds every setting."""
    if STEP_COLUMN.fullmatch(name) or table[name].hasnans:
        return False
    codes, levels = pd.factorize(table[name])
    if not inputs or not 1 < len(levels) <= MAX_LEVELS or np.count_nonzero(np.diff(codes)) >= len(levels):
        return False
    return layouts.count_distinct(table, [*inputs, name]) == len(levels) * layouts.count_distinct(
        table, inputs
    )


def has_list_cells(column: pd.Series) -> bool:
    return not is_numeric_dtype(column) and not all(map(is_hashable, column))


def blank_list_columns(table: pd.DataFrame) -> pd.DataFrame:
    """The table with None in its columns of lists, so that rows can be grouped by any column."""
    non_numeric = table.select_dtypes(exclude="number")
    return table.assign(**{name: None for name in non_numeric if has_list_cells(table[name])})


def find_fixed_inputs(
    table: pd.DataFrame, inputs: list[str], reasons: dict[str, str]
) -> list[dict[str, Any]]:
    """The constant numbers that stand among the inputs, so that a new value of one can be noticed."""
    step = layouts.find_step_column(table)
    end = max(map(list(table).index, inputs)) + 1
    trailing = takewhile(lambda name: reasons.get(name) == "constant" and name != step, table.columns[end:])
    names = [
        name for name in (*table.columns[:end], *trailing) if reasons.get(name) == "constant" and name != step
    ]
    constants = table[names].select_dtypes("number")
    return [{"name": name, "value": float(column.iloc[0])} for name, column in constants.items()]
