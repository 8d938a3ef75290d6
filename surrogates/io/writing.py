"""Writing CSV with formulas escaped, so that a spreadsheet does not evaluate them."""

from pathlib import Path
from typing import Any

import pandas as pd

from surrogates.io.atomic import atomic_write
from surrogates.io.reader.cells import FORMULA, is_number


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) and not is_number(value) else value


def write_csv(table: pd.DataFrame, path: str | Path) -> None:
    escaped = table.copy()
    for name, column in table.select_dtypes(exclude=["number", "bool"]).items():
        escaped[name] = column.astype(object).map(_escape_formula, na_action="ignore")
    with atomic_write(path) as file:
        escaped.rename(columns=_escape_formula).to_csv(file, index=False, lineterminator="\n")
