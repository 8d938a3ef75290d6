"""Pivoting from a row per step to a row per run. A column that varies within a run becomes a curve."""

import re

import numpy as np
import pandas as pd

from surrogates.io.columns import find_columns
from surrogates.io.reader.behaviorspace import NLRX_ROW, STEP, label_runs
from surrogates.preprocessing.curve_columns import format_step_column

STEP_NAME = re.compile(r"\W*(step|tick|cycle|time[\W_]?(step)?|t)s?\W*", re.I)
RUN_NAME = re.compile(
    r"\W*(run|rep|replicat(e|ion)|iteration|sim(ulation)?|.*seed)[\W_]?(id|n[or]|number)?\W*", re.I
)
MAX_CELLS_PER_VALUE = 100  # in a sparser pivot table, the runs share almost no steps


def pivot_steps(table: pd.DataFrame, step: str, notes: list[str]) -> pd.DataFrame:
    """`table` is indexed by file and line. `step` names the step column, or is "all" to infer it."""
    reporters = table.attrs.get("outputs", [])
    candidates = [STEP] if reporters else list(filter(STEP_NAME.fullmatch, table))
    if step == "all" and len(candidates) != 1:
        raise ValueError("It is not clear which column counts the steps. Name it in the option `steps`.")
    step = candidates[0] if step == "all" else find_columns([step], table)[0]
    if table[step].dtype.kind not in "iuf" or table[step].hasnans:
        raise ValueError(f"Every row needs a number in the column {step!r}.")
    step_indices, steps = pd.factorize(table[step], sort=True)
    if reporters:
        reporters = [name for name in reporters if name != NLRX_ROW]
        keys = [table[name] for name in table.columns.drop(reporters)]
        run_indices = label_runs(table[step], [table.index.codes[0], *keys], notes).to_numpy()
    else:
        run_indices = _label_plain_runs(table, step)
    last_rows = table.iloc[pd.Series(step_indices).groupby(run_indices).idxmax()]
    run_count = len(last_rows)
    if run_count * len(steps) > MAX_CELLS_PER_VALUE * len(table):
        raise ValueError(f"The runs have few values of {step!r} in common. Record all at the same steps.")
    curves = [
        name
        for name in table.columns.drop(step)
        if name in reporters or not table[name].array.equals(last_rows[name].array.take(run_indices))
    ]
    blocks = [last_rows.drop(columns=[*curves, step]), last_rows[[step]]]
    for name, column in table[curves].items():
        if pd.api.types.infer_dtype(column) in ("string", "categorical"):
            notes.append(f"Left out {name!r}, since a curve cannot hold text.")
            continue
        values = np.full((run_count, len(steps)), np.nan)
        values[run_indices, step_indices] = column
        step_names = [format_step_column(name, value) for value in steps]
        blocks.append(pd.DataFrame(values, last_rows.index, step_names, copy=False))
    short_count = (np.bincount(run_indices) < len(steps)).sum()
    if short_count:
        notes.append(
            f"{short_count:,} of {run_count:,} runs lack some steps, where their curves have no value."
        )
    table = pd.concat(blocks, axis=1)
    table.attrs = {"outputs": list(table)[blocks[0].shape[1] :]}
    return table


def _label_plain_runs(table: pd.DataFrame, step: str) -> np.ndarray:
    """A run's key is its file and id columns. If steps repeat within that, add the columns before `step`."""
    id_keys = [table.index.codes[0], *filter(RUN_NAME.fullmatch, table)]
    leading_columns = list(table)[: list(table).index(step)]
    for keys in (id_keys, id_keys + leading_columns):
        run_indices = table.groupby(keys, dropna=False, observed=True, sort=False).ngroup().to_numpy()
        is_duplicate = pd.MultiIndex.from_arrays([run_indices, table[step]]).duplicated()
        if not is_duplicate.any():
            return run_indices
    raise ValueError(
        f"The row on line {table.index[is_duplicate.argmax()][1]} repeats a step. Each run needs one "
        f"row per step, and the columns that identify a run must come before {step!r}."
    )
