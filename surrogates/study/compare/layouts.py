"""What a table declares: seeds, run ids and steps by their names, and the layouts of known programs."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from surrogates.io.reader.behaviorspace import RUN_NUMBER, STEP

# Each must match the whole name, without case or punctuation, so that `seed_rate` stays an input.
ID_SUFFIX = r"(number|num|no|nr|id|index)?[xy]?"  # a merge adds _x and _y
SEED = re.compile(r"(random|rand|rng|run)?seed[xy]?|rng|randomstate")
RUN_ID = re.compile(rf"run{ID_SUFFIX}|(sim|simulation|job|row|sample|eval)?id|index|siminputrow|unnamed\d+")
REPLICATE_ID = re.compile(rf"(rep|replicate|replication|repetition|iteration|trial){ID_SUFFIX}|agentid")
TIME = re.compile(r"(time)?(step|tick)s?|t|time|day|week|month|year|period|generation|round")

MESA_RUN, MESA_ITERATION, MESA_STEP, MESA_AGENT = "RunId", "iteration", "Step", "AgentID"
MIN_HASHED_SEED = 2**24  # `simulate` draws seeds below 2**31, and people type far smaller ones


def matches_name(pattern: re.Pattern, name: str) -> bool:
    return bool(pattern.fullmatch(re.sub(r"[\W_]", "", name).lower()))


def is_run_id(column: pd.Series) -> bool:
    """Whether it is named like a run's or a replicate's id, and has no fractions."""
    name = str(column.name)
    if not (matches_name(RUN_ID, name) or matches_name(REPLICATE_ID, name)):
        return False
    values = column.dropna().infer_objects()
    return not (is_numeric_dtype(values) and (values.to_numpy(float) % 1).any())


def count_distinct(table: pd.DataFrame, names: Sequence[str]) -> int:
    """The number of distinct rows in these columns."""
    return int((~table[list(set(names))].duplicated()).sum()) if names else 1


def splits_rows(table: pd.DataFrame, name: str, key: Sequence[str]) -> bool:
    """Whether the column `name` varies among rows that agree in the columns `key`."""
    return count_distinct(table, [*key, name]) > count_distinct(table, key)


def find_step_column(table: pd.DataFrame) -> str | None:
    """The column of steps, if the table is from BehaviorSpace or from Mesa's `batch_run`."""
    if {MESA_RUN, MESA_ITERATION, MESA_STEP} <= set(table):
        return MESA_STEP
    return next((name for name in table if name.startswith(STEP)), None)


def find_parameters(
    table: pd.DataFrame, candidates: list[str], targets: list[str], declared_outputs: Sequence[str]
) -> list[str] | None:
    """The `candidates` that a known layout shows to be parameters, or None for a plain table."""
    names = list(table)
    step = find_step_column(table)
    end = None
    if step == MESA_STEP:
        end = _find_mesa_end(table, candidates)
    elif step is not None and table.columns.str.startswith(RUN_NUMBER).any():
        end = names.index(step)
    elif "seed" in names and is_numeric_dtype(table["seed"]):
        outputs_follow = set(targets) <= set(names[names.index("seed") :])
        if outputs_follow and (declared_outputs or table["seed"].astype(float).median() > MIN_HASHED_SEED):
            end = names.index("seed")
    if end is None and declared_outputs:  # as of a selection of columns, which has lost its seed
        first_output = min(map(names.index, [*declared_outputs, *targets]))
        end = first_output if set(candidates) <= set(names[:first_output]) else None
    return None if end is None else [name for name in names[:end] if name in candidates]


def _find_mesa_end(table: pd.DataFrame, candidates: list[str]) -> int | None:
    """The index after the last parameter of `batch_run`, or None if the table does not show it."""
    names = list(table)
    seed_names = [name for name in names if name in ("rng", "seed")]
    if table.duplicated(table.columns.intersection([MESA_RUN, MESA_STEP, MESA_AGENT])).any():
        return names.index("rng") if "rng" in names else None  # several batches, stacked
    # A batch is a full factorial, so its parameters end as soon as they identify its runs.
    runs = table.drop_duplicates(MESA_RUN).sort_values(MESA_RUN)
    factors = [MESA_ITERATION]
    for name in names:
        if name in candidates + seed_names and count_distinct(runs, factors) < len(runs):
            factors.append(name)
    # One parameter also identifies the runs of a scattered design that was renumbered, but is not sorted.
    first_iteration = runs[runs[MESA_ITERATION] == runs[MESA_ITERATION].min()]
    is_factorial = runs[factors].nunique().astype(float).prod() <= runs[MESA_RUN].max() + 1
    is_sweep = len(factors) > 2 or first_iteration[factors[-1]].is_monotonic_increasing
    known = factors + seed_names if is_factorial and is_sweep else seed_names
    return max((names.index(name) + 1 for name in known), default=None)


def has_several_steps(table: pd.DataFrame, parameters: list[str], step: str) -> bool:
    """Whether most runs were recorded at the first step and again later, and not only where they stopped."""
    run_ids = [name for name in table if name == MESA_RUN or name.startswith(RUN_NUMBER)]
    steps = table.groupby(run_ids + parameters, dropna=False, observed=True)[step]
    return bool(np.mean((steps.min() == table[step].min()) & (steps.nunique() > 1)) > 0.5)


def find_repeated_agent_rows(table: pd.DataFrame, used: list[str]) -> np.ndarray:
    """The rows that only repeat a Mesa run for another agent: none, if a `used` column is an agent's."""
    if not {MESA_RUN, MESA_AGENT} <= set(table):
        return np.zeros(len(table), dtype=bool)
    model_columns = [MESA_RUN, *table.loc[:, MESA_RUN:MESA_AGENT].columns[1:-1]]
    repeated = table.duplicated(model_columns).to_numpy()
    return repeated & (count_distinct(table, model_columns + used) == np.sum(~repeated))
