"""Converting the text of cells to numbers, booleans, categories and missing values."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

import pandas as pd

# Missing in any column: the markers of R, Python, C and GAMA, and the errors of spreadsheets and NetLogo.
MISSING = re.compile(
    r"|NA|<NA>|[-+]?(NaN|nan|NAN)(\(\w*\))?|-?1\.#(IND|QNAN)0*"
    r"|#(nan|NaN|N/A|[A-Z/0]+[!?])|<[\w$]*(Exception|Error)>|org\.nlogo\.[\s\S]*"
)
# Missing in a numeric column only: elsewhere "none" is a category.
MISSING_NUMBER = re.compile(r"n/?a|nan|none|null|missing|failed|error|[-–—.?]", re.I)
GAMA_INFINITY = "#infinity"
NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf(inity)?)", re.I)
# 1,234.5 or (2.5) or 5% or $3, which must not become categories.
FORMATTED_NUMBER = re.compile(r"[-+(]?[$€£]?(\d{1,3}([,.'\s]\d{3})+|\d+)([.,]\d+)?\s?[%$€£)-]?")
# 1,234 or 1.234: either a decimal mark or a thousands separator.
AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
FORMULA = re.compile(r"^(?=\s*[-=+@])")
# Text that would be parsed as a boolean, a comment, a byte-order mark or a negative number.
RESERVED_TEXT = re.compile(r"true|false|(.*\s)?#.*|[\ufeff−].*", re.I)

# From 3.1 on, pandas parses floats exactly by default.
PANDAS_VERSION = tuple(map(int, pd.__version__.split(".")[:2]))
EXACT_FLOAT_OPTIONS = {"float_precision": "round_trip"} if PANDAS_VERSION < (3, 1) else {}

TextPolicy = Literal["raise", "missing", "category"]


def normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell.strip()))


def escape_text(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet or this reader would not parse `text` as the same string."""
    bare = text.lstrip("'")
    is_special = any(regex.fullmatch(bare) for regex in (MISSING, NUMBER, FORMATTED_NUMBER, RESERVED_TEXT))
    return f"'{text}" if is_special or FORMULA.match(bare) or bare != normalize_text(bare) else text


def unescape_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and escape_text(cell[1:]) == cell else cell


def parse_text(cell: str) -> str:
    """Escaped text is kept verbatim; any other is normalized."""
    text = unescape_text(cell)
    return text if text != cell else normalize_text(cell)


def infer_decimal_mark(cells: Iterable[str], default: str) -> str:
    """The most frequent mark in unambiguous numbers. Without any, 1,234 is valid only if `default` is ","."""
    marked = [(mark, cell.strip()) for cell in filter(is_number, cells) for mark in ".," if mark in cell]
    unambiguous_marks = [mark for mark, cell in marked if not AMBIGUOUS_NUMBER.fullmatch(cell)]
    if unambiguous_marks:
        return max(".,", key=unambiguous_marks.count)
    for mark, cell in marked:
        if mark != default:
            raise ValueError(
                f"{cell} could be a decimal or have a thousands separator. "
                f"If it is a decimal, set the option `decimal` to {mark!r}; if not, remove the separators."
            )
    return default


def _parse_number(cell: str, decimal: str) -> float | None:
    cell = cell.replace("\N{MINUS SIGN}", "-").replace(GAMA_INFINITY, "inf")
    other_mark = "," if decimal == "." else "."
    return float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) and other_mark not in cell else None


def convert_column(column: pd.Series, decimal: str, on_text: TextPolicy, notes: list[str]) -> pd.Series:
    """Infer the type of a column that pandas left as text. `on_text` applies to text among numbers."""
    cells = {raw: normalize_text(str(raw)) for raw in column.dropna().unique()}
    cells = {raw: cell for raw, cell in cells.items() if not MISSING.fullmatch(cell)}
    if cells and {cell.lower() for cell in cells.values()} <= {"true", "false"}:
        return column.map({raw: cell.lower() == "true" for raw, cell in cells.items()})
    numbers = {raw: _parse_number(cell, decimal) for raw, cell in cells.items()}
    unparsed = [raw for raw, number in numbers.items() if number is None]
    invalid = [raw for raw in unparsed if not MISSING_NUMBER.fullmatch(cells[raw])]
    formatted = [raw for raw in invalid if FORMATTED_NUMBER.fullmatch(cells[raw]) or is_number(cells[raw])]
    number_count = len(cells) - len(unparsed)
    is_mostly_numeric = number_count + len(formatted) > len(invalid) - len(formatted)
    if cells and (not is_mostly_numeric or (unparsed and on_text == "category")):
        if number_count and on_text == "category":
            notes.append(f"Read {column.name!r} as categories, since {unparsed[0]!r} is among its numbers.")
        return column.map({raw: parse_text(str(raw)) for raw in cells})
    if formatted or (invalid and on_text == "raise"):
        raw = (formatted or invalid)[0]
        raise ValueError(
            f"line {(column == raw).idxmax()}, column {column.name!r}: {cells[raw][:40]!r} is "
            f"not a plain number like 1234{decimal}5. Correct or empty the cell, or, if the column "
            "holds categories, name it in the option `text`."
        )
    return column.map(numbers).astype(float)
