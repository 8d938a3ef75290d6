"""Splitting a file into rows of cells: text once per candidate separator, a workbook once per sheet."""

import codecs
import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from bs4 import UnicodeDammit

MAX_BYTES = 2 * 1024**3
MAX_CELL_LENGTH = 2**24  # a NetLogo list can exceed the csv module's default of 128 KiB
SEPARATORS = "\t;,| "  # in order of precedence
WORKBOOK_ERRORS = (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, OSError, TypeError)
RESAVE_HINT = "Save it again as CSV or as an ordinary Excel Workbook."

Row = tuple[int, list[str]]  # a line number and its cells


class RowSource(NamedTuple):
    rows: Iterator[Row]  # empty rows are skipped
    separator: str = ""
    text: bytes = b""  # the whole file in UTF-8, with \n after each line and no trailing empty line
    sheet: str = ""


def open_row_sources(path: Path, encoding: str | None, notes: list[str]) -> list[RowSource]:
    _check_size(path.stat().st_size)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return _open_sheets(path.read_bytes(), notes)
    text = _normalize_newlines(_read_text(path, codecs.lookup(encoding or "utf-8").name, notes).encode())
    return [RowSource(_split_rows(text, separator), separator, text) for separator in SEPARATORS]


def get_row_width(cells: list[str]) -> int:
    """The number of cells, excluding trailing empty ones."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _check_size(size: int) -> None:
    if not 0 < size <= MAX_BYTES:
        raise ValueError(f"it has {size:,} bytes; the limit is {MAX_BYTES:,}." if size else "it is empty.")


def _read_text(path: Path, encoding: str, notes: list[str]) -> str:
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=[encoding, "windows-1252"])
    text = decoded.unicode_markup or ""
    actual = decoded.original_encoding or encoding
    if "\0" in text:
        raise ValueError("it contains null bytes, so it is not a text table. Save it as .csv or .xlsx.")
    if decoded.contains_replacement_characters:
        raise ValueError(f"it is not valid {encoding}. Set the option `encoding`.")
    if not actual.startswith(("utf", encoding)):
        notes.append(f"It is not {encoding}, so read it as {actual}; if wrong, set the option `encoding`.")
    return text


def _normalize_newlines(text: bytes) -> bytes:
    """The conditions avoid scanning or copying a large file that needs no change."""
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return text if re.fullmatch(b".\n", text[-2:]) else text.rstrip(b"\n") + b"\n"


def _split_rows(text: bytes, separator: str) -> Iterator[Row]:
    lines = enumerate(map(bytes.decode, io.BytesIO(text)), start=1)
    for line_number, line in lines:
        if " # " in line and '"' not in line:  # strip a comment that follows a number
            line = re.sub(rf"((^|[{separator}]) *[-+.,\deE]*\d)\s+# .*", r"\1", line)
        if separator == " ":
            line = " ".join(line.split()) + "\n"
        if separator.isspace() and line.startswith(f"%{separator}"):  # MATLAB's comment prefix
            line = f"#{line[1:]}"
        if '"' not in line or line.lstrip().startswith("#"):  # a comment may have unbalanced quotes
            cells = line[:-1].split(separator)
        else:
            cells = _split_quoted_row(chain([line], (rest for _, rest in lines)), separator, line_number)
        if get_row_width(cells):
            yield line_number, cells


def _split_quoted_row(lines: Iterator[str], separator: str, line_number: int) -> list[str]:
    """Consume one row, which may span several lines. An unclosed quote runs into the null sentinel."""
    reader = csv.reader(chain(lines, ["\0"]), delimiter=separator, skipinitialspace=True)
    previous_limit = csv.field_size_limit(MAX_CELL_LENGTH)  # process-wide, so it is restored below
    try:
        cells = next(reader)
    except csv.Error:
        cells = ["\0"]
    finally:
        csv.field_size_limit(previous_limit)
    if not cells[-1].endswith("\0"):
        return cells
    if reader.line_num > 2:
        raise ValueError(f"line {line_number} opens a quotation mark that is not closed.")
    return cells[:-1]  # the last line was truncated inside its last cell


def _open_sheets(data: bytes, notes: list[str]) -> list[RowSource]:
    formula_sheets = _load_sheets(data, data_only=False)
    sources = []
    for sheet, formulas in zip(_load_sheets(data, data_only=True), formula_sheets, strict=True):
        if sheet.sheet_state == "visible":
            sources.append(RowSource(_read_sheet(sheet, formulas, notes), sheet=sheet.title))
        else:
            notes.append(f"Left out the hidden sheet {sheet.title!r}.")
    return sources


def _load_sheets(data: bytes, data_only: bool) -> list[Any]:
    from openpyxl import load_workbook  # slow to import, and most tables are text

    try:
        _check_size(sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()))
        sheets = load_workbook(io.BytesIO(data), read_only=True, data_only=data_only).worksheets
    except WORKBOOK_ERRORS as error:
        raise ValueError(f"it is damaged, or not an Excel workbook ({error}). {RESAVE_HINT}") from error
    if not sheets:
        raise ValueError(f"it has no worksheet, or is in the Strict Open XML format. {RESAVE_HINT}")
    return sheets


def _read_sheet(sheet: Any, formulas: Any, notes: list[str]) -> Iterator[Row]:
    """`sheet` has the stored results, and `formulas` is the same sheet with its formulas."""
    sheet.reset_dimensions()  # some writers store wrong dimensions, which would truncate the table
    formulas.reset_dimensions()
    formula_rows = enumerate(formulas.iter_rows(), start=1)  # parsed only as far as there are empty cells
    unevaluated = None
    try:
        for line_number, row in enumerate(sheet.iter_rows(), start=1):
            # The type "str" marks a formula whose stored result is text, which may be empty.
            empty = [i for i, cell in enumerate(row) if cell.value is None and cell.data_type != "str"]
            if empty and not unevaluated:
                formula_row = next(cells for number, cells in formula_rows if number == line_number)
                unevaluated = [formula_row[i].coordinate for i in empty if formula_row[i].data_type == "f"]
                if unevaluated:
                    notes.append(
                        f"Formulas in the sheet {sheet.title!r} have no stored result, from {unevaluated[0]} "
                        "on, and are missing values. Open and save the workbook in a spreadsheet program."
                    )
            cells = ["" if cell.value is None else str(cell.value) for cell in row]
            width = get_row_width(cells)
            if width:
                yield line_number, cells[:width]
    except WORKBOOK_ERRORS as error:
        raise ValueError(f"the sheet {sheet.title!r} is damaged.") from error
