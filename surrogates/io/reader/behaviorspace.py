"""NetLogo's BehaviorSpace tables: `[run number]`, the parameters, `[step]`, then the reporters."""

import re
from collections.abc import Sequence

import pandas as pd

RUN_NUMBER = "[run number]"
STEP = "[step]"
NLRX_ROW = "siminputrow"  # the design row, which the R package nlrx appends; its run number is always 1


def is_header(cells: list[str]) -> bool:
    """Whether `cells` is the header of the Table layout. Any other BehaviorSpace layout is a ValueError."""
    if cells[0] == RUN_NUMBER and cells[1:] and cells[1].isdigit():
        layout = "spreadsheet"
    elif cells[:2] == ["[reporter]", RUN_NUMBER]:
        layout = "lists"
    elif STEP in cells[:-1] and cells[cells.index(STEP) + 1].startswith("(mean) "):
        layout = "statistics"
    else:
        return cells[0] == RUN_NUMBER
    raise ValueError(f"it has BehaviorSpace's {layout} layout. Run the experiment with Table output.")


def find_first_reporter(names: list[str]) -> int | None:
    """The index of the first output column, or None if the file is not from BehaviorSpace."""
    if RUN_NUMBER not in names or STEP not in names:
        return None
    if names.index(RUN_NUMBER) > names.index(STEP):
        raise ValueError("its columns were moved, and only BehaviorSpace's order shows which are reporters.")
    return names.index(STEP) + 1


def strip_quotes(column: pd.Series) -> pd.Series:
    """NetLogo may put a second pair of quotes around a string."""
    return column.map({cell: re.sub(r'^"(.*)"$', r"\1", str(cell)) for cell in column.dropna().unique()})


def label_runs(steps: pd.Series, keys: list, notes: list[str]) -> pd.Series:
    """Number each row's run from 0. Several runs may have the same `keys`, as in concatenated experiments."""
    groups = steps.groupby(keys, dropna=False, observed=True, sort=False).ngroup()
    by_group = steps.groupby(groups)
    first_steps = by_group.transform("min")
    has_several_steps = by_group.transform("max") > first_steps
    increments = by_group.diff()
    is_later_row = increments.notna()
    # Time series start together or have consecutive steps. Otherwise each row is the end of a run.
    starts_together = has_several_steps & (first_steps == steps.min())
    is_time_series = max(starts_together[is_later_row].mean(), (increments[is_later_row] == 1).mean()) > 0.5
    is_start = (steps == first_steps) | (not is_time_series)
    is_repeated = is_start.groupby(groups).transform("sum") > 1
    if not is_repeated.any():
        return groups
    is_unordered = (has_several_steps & increments.eq(0)).where(is_start, ~increments.ge(0)) & is_repeated
    if is_time_series and is_unordered.any():
        raise ValueError(
            f"line {steps.index.get_level_values(-1)[is_unordered.argmax()]} is out of order among runs with "
            "the same run number and parameters. Restore the order of the rows, or renumber the runs."
        )
    notes.append("Some runs have the same run number and parameters. They are kept as separate runs.")
    repetitions = is_start.groupby(groups).cumsum().where(is_repeated, 1)
    return steps.groupby([groups, repetitions], sort=False).ngroup()


def select_steps(
    table: pd.DataFrame, nlrx_rows: list[pd.Series], steps: Sequence[int] | None, notes: list[str]
) -> pd.DataFrame:
    """Each run's last row, or its rows at `steps`. `table` has the columns up to and including STEP."""
    is_numbered = table[[RUN_NUMBER, STEP]].apply(pd.to_numeric, errors="coerce").notna().all(axis=1)
    if not is_numbered.all():
        raise ValueError(
            f"line {is_numbered.idxmin()} has no run number or step. Delete it if it is not a run."
        )
    runs = label_runs(table[STEP], [*(table[name] for name in table.columns[:-1]), *nlrx_rows], notes)
    order = pd.DataFrame({"number": table[RUN_NUMBER], "run": runs, "step": table[STEP]})
    # Parallel runs are interleaved, and a run's last step may be written twice.
    order = order.sort_values(list(order)).drop_duplicates(keep="last")
    last = table.loc[order.drop_duplicates("run", keep="last").index]
    min_end = last[STEP].min()
    max_end = last[STEP].max()
    if steps is None:
        if len(last) < len(table):
            notes.append(f"Took the last step of each of {len(last):,} runs, from {len(table):,} rows.")
        if min_end < max_end:
            notes.append(f"The runs end at different steps, from {min_end} to {max_end}.")
        return last
    selected = table.loc[order.index[order["step"].isin(steps)]]
    missing_steps = sorted(set(steps) - set(selected[STEP]))
    if missing_steps:
        raise ValueError(f"no run recorded step {missing_steps[0]}; the last is {max_end}.")
    max_step = max(steps)
    early_count = (last[STEP] < max_step).sum()
    if early_count:
        notes.append(
            f"{early_count:,} of {len(last):,} runs stopped early, and have no row for step {max_step}."
        )
    return selected
