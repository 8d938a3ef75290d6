"""Reading tables of simulator runs from text files and workbooks."""

import re
import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from pandas.api.types import is_float_dtype, is_numeric_dtype

from surrogates.io.columns import as_list, find_columns
from surrogates.io.reader import behaviorspace
from surrogates.io.reader.behaviorspace import NLRX_ROW, RUN_NUMBER, STEP
from surrogates.io.reader.body import read_body
from surrogates.io.reader.cells import (
    TextPolicy,
    convert_column,
    infer_decimal_mark,
    is_number,
    normalize_text,
    parse_text,
    unescape_text,
)
from surrogates.io.reader.layout import Layout, find_layout, is_comment
from surrogates.io.reader.long_tables import pivot_steps
from surrogates.io.reader.rows import open_row_sources


class ReadOptions(NamedTuple):
    steps: int | Sequence[int] | str | None
    text: list[str]
    decimal: str | None
    encoding: str | None
    parsed_columns: Sequence[str] = ()  # if not empty, all other columns are kept verbatim

    def parses_column(self, name: str) -> bool:
        parsed = {normalize_text(column).casefold() for column in [*self.parsed_columns, RUN_NUMBER, STEP]}
        return not self.parsed_columns or name.casefold() in parsed


def read_runs(
    path: str | PathLike | Sequence[str | PathLike],
    *,
    steps: int | Sequence[int] | str | None = None,
    text: str | Sequence[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read one table from a text file, an .xlsx workbook, a BehaviorSpace table, or a list of them.

    `steps` selects BehaviorSpace steps instead of each run's last. "all", or the name of the step column,
    pivots any table with a row per step into curves. `text` names columns to keep as strings. `decimal` and
    `encoding` override what is inferred. Each assumption or omission is issued as a warning and kept in
    `.attrs["notes"]`; `.attrs["outputs"]` lists the columns that the file marks as outputs.
    """
    options = ReadOptions(steps, as_list(text), decimal, encoding)
    return read_table(as_list(path), options).reset_index(drop=True)


def read_table(files: Sequence[str | PathLike], options: ReadOptions) -> pd.DataFrame:
    """As `read_runs`, but indexed by (index in `files`, line number)."""
    paths = [Path(file).expanduser() for file in files]
    if not paths:
        raise ValueError("The list of files is empty.")
    if options.decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {options.decimal!r}.")
    tables = []
    notes = []
    for path in paths:
        file_notes: list[str] = []
        try:
            layout = find_layout(open_row_sources(path, options.encoding, file_notes), file_notes)
            tables.append(_build_table(layout, options, file_notes))
            if len(tables) > 1:
                _check_same_schema(tables[-1], tables[0], paths[0])
        except (ValueError, LookupError) as error:
            raise ValueError(" ".join([f"Cannot read {path}: {error}", *file_notes])) from None
        notes += [f"{path.name}: {note}" for note in file_notes]
    table = pd.concat(tables, keys=range(len(tables)))
    table.attrs = tables[0].attrs
    if isinstance(options.steps, str):
        table = pivot_steps(table, options.steps, notes)
    for name, column in table.select_dtypes(exclude=["number", "bool"]).items():
        levels = pd.Series(column.dropna().unique() if options.parses_column(name) else [], dtype=str)
        if any(map(is_number, levels)):
            table[name] = column.astype("category")  # or a model would reject it as numbers with a typo
        folded = levels.str.normalize("NFKC").str.casefold().str.rstrip(".")
        similar = sorted(levels[folded.duplicated(keep=False)])
        if similar:
            notes.append(
                f"In {name!r}, {similar[:6]} differ only in case or punctuation, but are separate categories."
            )
    for note in notes:
        warnings.warn(note, stacklevel=3)
    table.attrs |= {"notes": notes} if notes else {}
    return table


def _check_same_schema(table: pd.DataFrame, first: pd.DataFrame, path: Path) -> None:
    unmatched = set(table) ^ set(first)
    if unmatched:
        raise ValueError(f"only one of it and {path} has the column {min(unmatched)!r}.")
    for name in table:
        pair = [frame[name].dropna().infer_objects() for frame in (table, first)]
        if all(map(len, pair)) and is_numeric_dtype(pair[0]) != is_numeric_dtype(pair[1]):
            raise ValueError(f"column {name!r} has numbers in one of it and {path}, and text in the other.")


def _find_escaped_inputs(names: list[str], rows: list[list[str]]) -> list[str]:
    """In a run file of `simulate`, an input with one escaped value is a text column."""
    inputs = names[: names.index("seed")] if "seed" in names else []
    cells = (pair for row in rows for pair in zip(inputs, row, strict=False))
    return [name for name, cell in cells if unescape_text(cell) != cell]


def _build_table(layout: Layout, options: ReadOptions, notes: list[str]) -> pd.DataFrame:
    names = layout.names
    first_reporter = behaviorspace.find_first_reporter(names)
    as_curves = isinstance(options.steps, str)
    steps = None if options.steps is None or as_curves else as_list(options.steps)
    if steps is not None and first_reporter is None:
        raise ValueError("steps can be chosen only from a BehaviorSpace table.")
    rows = [row for _, row in layout.sample if not is_comment(row)]
    text_names = find_columns(options.text, names) + _find_escaped_inputs(names, rows)
    str_indices = {i for i, name in enumerate(names) if name in text_names or not options.parses_column(name)}
    cells = (cell for row in rows for i, cell in enumerate(row) if i not in str_indices)
    default_decimal = "," if layout.source.separator == ";" else "."
    decimal = options.decimal or infer_decimal_mark(cells, default_decimal)
    raw = read_body(layout, decimal, str_indices, notes)

    columns: dict[str, pd.Series] = {}
    for i, name in enumerate(names):
        column = raw[i].rename(name)
        is_reporter = first_reporter is not None and i >= first_reporter
        is_unnamed = re.fullmatch(r"|Unnamed: \d+(\.\d+)?", name)
        if is_unnamed and (column.isna().all() or (not columns and not is_float_dtype(column))):
            continue  # an empty column, or pandas' or R's row labels
        if first_reporter and not is_numeric_dtype(column):
            column = behaviorspace.strip_quotes(column)
        if name in text_names:
            column = column.map(parse_text, na_action="ignore")
        elif i not in str_indices and not is_numeric_dtype(column):
            is_parameter = first_reporter and name != STEP
            on_text: TextPolicy = "missing" if is_reporter else "category" if is_parameter else "raise"
            column = convert_column(column, decimal, on_text, notes)
        if is_reporter and column.hasnans:
            notes.append(f"{name!r} has no value in {column.isna().sum():,} of the rows; those are missing.")
        name = name or f"column {i + 1}"
        if is_reporter and name in names[:first_reporter] and not columns[name].equals(column):
            name += " (reported)"  # a parameter that the model changes during a run
        if not columns.setdefault(name, column).equals(column):
            raise ValueError(f"two different columns are both named {name!r}.")
        if i + 1 == first_reporter and not as_curves:  # filter the rows before converting any reporter
            nlrx_rows = [raw[names.index(NLRX_ROW)]] if NLRX_ROW in names else []
            selected = behaviorspace.select_steps(pd.DataFrame(columns), nlrx_rows, steps, notes)
            raw = raw.loc[selected.index]
            columns = dict(selected.items())
    table = pd.DataFrame(columns, copy=False)
    if first_reporter:
        # A run's last step is an output; steps that `steps` selects are an input.
        outputs = list(columns)[list(columns).index(STEP) + 1 :]
        table.attrs["outputs"] = outputs + ([STEP] if steps is None else [])
    return table
