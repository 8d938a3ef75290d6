"""Parsing the rows below the header with pandas, into numbered columns indexed by line number."""

import io
import re
import warnings
from collections.abc import Iterator
from csv import QUOTE_NONE
from itertools import chain
from typing import Any

import pandas as pd
from pandas.errors import DtypeWarning, ParserError

from surrogates.io.reader.cells import EXACT_FLOAT_OPTIONS, is_number, normalize_text
from surrogates.io.reader.layout import Layout, is_comment
from surrogates.io.reader.rows import Row

# pandas parses these. Other markers take the slower path through `convert_column`.
COMMON_NA_VALUES = ["", "NA", "NaN", "nan", "-nan", "<RuntimePrimitiveException>"]
ROW_SENTINEL = -973  # appended to each row, since pandas silently pads a short row


def read_body(layout: Layout, decimal: str, str_indices: set[int], notes: list[str]) -> pd.DataFrame:
    """pandas reads a regular file directly. Any other is first cleaned row by row, which is far slower."""
    na_values = {i: [""] if i in str_indices else COMMON_NA_VALUES for i in range(len(layout.names))}
    options = {"decimal": decimal, "na_values": na_values, "dtype": dict.fromkeys(str_indices, str)}
    table = _read_regular_body(layout, options) if layout.source.separator and layout.sample else None
    if table is not None:
        return table
    lines = []
    file = io.BytesIO()
    for line, cells in _clean_rows(layout, notes):
        lines.append(line)
        # ASCII's unit and record separators need no quoting.
        file.write(("\x1f".join(cells) + f"\x1f{ROW_SENTINEL}\x1e").encode())
    if not lines:
        raise ValueError("there are no rows below the column names.")
    table = _parse_csv(file, 0, sep="\x1f", lineterminator="\x1e", quoting=QUOTE_NONE, **options)
    return table.set_axis(lines)


def _read_regular_body(layout: Layout, options: dict[str, Any]) -> pd.DataFrame | None:
    """None unless each line below the header is a complete row, with no #."""
    text = layout.source.text
    separator = layout.source.separator
    lines = range(layout.sample[0][0], text.count(b"\n") + 1)
    file = io.BytesIO(text.replace(b"\n", f"{separator}{ROW_SENTINEL}\n".encode()))
    offset = sum(len(file.readline()) for _ in range(lines[0] - 1))
    if file.getvalue().find(b"#", offset) >= 0:
        return None
    skip_spaces = separator == " " or b' "' in text
    try:
        table = _parse_csv(file, offset, sep=separator, skipinitialspace=skip_spaces, **options)
    except ParserError:
        return None
    if table.shape != (len(lines), len(layout.names) + 1) or not _is_regular(table, layout.names):
        return None
    return table.set_axis(lines)


def _parse_csv(file: io.BytesIO, offset: int, **options: Any) -> pd.DataFrame:
    file.seek(offset)
    try:
        with warnings.catch_warnings(action="error", category=DtypeWarning):
            return pd.read_csv(file, header=None, keep_default_na=False, **EXACT_FLOAT_OPTIONS | options)
    except DtypeWarning:  # its chunks inferred different types for a column
        return _parse_csv(file, offset, low_memory=False, **options)
    except ParserError as error:  # pandas 2 reports Ctrl-C as a failed read
        raise (KeyboardInterrupt() if "read(nbytes)" in str(error) else error) from None


def _is_regular(table: pd.DataFrame, names: list[str]) -> bool:
    """Whether no row is short, long or empty, or repeats the header."""
    if table[len(names)].ne(ROW_SENTINEL).any() or table[table[0].isna()].count(axis=1).eq(1).any():
        return False
    texts = table.select_dtypes(exclude="number")
    return not any(names[i] in map(normalize_text, map(str, texts[i].unique().tolist())) for i in texts)


def _clean_rows(layout: Layout, notes: list[str]) -> Iterator[Row]:
    """The data rows, padded or trimmed to the header's width."""
    width = len(layout.names)
    first_cells = [cells[0] for _, cells in layout.sample if not is_comment(cells)]
    has_labels = not any(map(is_number, first_cells))  # then #ff0000 in the first column is a value
    commented_lines = []
    short_row_error = None
    for line, cells in chain(layout.sample, layout.source.rows):
        if is_comment(cells) and not (has_labels and len(cells) == width and re.match(r"#\w", cells[0])):
            if len(cells) == width and is_number(cells[-1]):
                commented_lines.append(line)
            continue
        if cells[0].strip() == layout.names[0] and list(map(normalize_text, cells[:width])) == layout.names:
            continue  # concatenated files repeat their header
        if short_row_error:  # only the last row may be truncated
            raise ValueError(short_row_error)
        if layout.matches_width(cells):
            yield line, cells[:width] + [""] * (width - len(cells))
            continue
        message = f"line {line} has {len(cells)} values for {width} column names."
        if len(cells) > width:
            raise ValueError(message)
        short_row_error = message
    if short_row_error:
        notes.append(f"Left out the last row: {short_row_error}")
    if commented_lines:
        row_count = len(commented_lines)
        notes.append(f"Left out rows that start with #: {row_count:,}, from line {commented_lines[0]} on.")
