"""Converts the user's arrays and tables to validated columns."""

from itertools import filterfalse, zip_longest
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_hashable
from sklearn.utils import check_array

from surrogates.preprocessing.curve_columns import find_curves

MAX_MAGNITUDE = 1e100  # squares and their sums must not overflow


def convert_to_pandas(table: Any) -> Any:
    """A Polars or Arrow table as a DataFrame, which keeps its column names. Masked values become NaN."""
    if np.ma.isMaskedArray(table):
        return np.ma.filled(table.astype(np.float64), np.nan)
    if isinstance(table, pd.DataFrame) or not hasattr(table, "columns"):
        return table
    names = getattr(table, "column_names", table.columns)  # Arrow's, or else Polars'
    return pd.DataFrame({name: _convert_foreign_column(table[name]) for name in names})


def _convert_foreign_column(column: Any) -> Any:
    type_name = str(getattr(column, "dtype", getattr(column, "type", "")))
    is_categorical = type_name.startswith(("Categorical", "Enum", "dictionary"))  # in Polars, and in Arrow
    return pd.Categorical(np.asarray(column)) if is_categorical else np.asarray(column)


def read_columns(table: Any, table_name: str, selected: list[str] | None = None) -> dict[str, np.ndarray]:
    """A table's columns by name: numbers as float64, categories as objects. An array's are x0, x1, ..."""
    if not isinstance(table, pd.DataFrame):
        array = check_array(table, dtype=np.float64, ensure_all_finite=False, input_name=table_name)
        return {f"{table_name.lower()}{index}": column for index, column in enumerate(array.T)}
    if not table.size:
        raise ValueError(f"{table_name} is empty: its shape is {table.shape}.")
    names = [str(name) for name in table.columns]
    if len(set(names)) < len(names):
        raise ValueError(f"{table_name} has two columns named {max(names, key=names.count)!r}.")
    columns = zip(names, table.items(), strict=True)
    return {
        name: _read_column(column) for name, (_, column) in columns if selected is None or name in selected
    }


def _read_column(column: pd.Series) -> np.ndarray:
    if column.dtype == "category" and column.cat.categories.dtype.kind == "b":
        column = column.astype("boolean")  # binary, as it would be without the category dtype
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    if column.dtype.kind not in "OU":
        raise ValueError(f"Column {column.name!r} holds {column.dtype} values. Turn them into real numbers.")
    check_cells(column)
    return column.to_numpy(object)


def check_cells(column: pd.Series) -> None:
    """Reject an unhashable cell, such as a list or an array: it is neither a number nor a category."""
    if infer_dtype(column).startswith(("mixed", "unknown")):
        for cell in filterfalse(is_hashable, column):
            raise ValueError(
                f"Column {column.name!r} has a cell with several values, {cell!r:.60}. Give each value a "
                f"column of its own, such as '{column.name}[0]', or leave the column out."
            )


def parse_numbers(values: np.ndarray, name: str, table_name: str) -> np.ndarray:
    """The column as finite numbers, or an error about the first row that is not one."""
    parsed = pd.to_numeric(values, errors="coerce").astype(np.float64) if values.dtype == object else values
    is_valid = np.abs(parsed) <= MAX_MAGNITUDE
    if not is_valid.all():
        row = is_valid.argmin()
        value = "NaN (a missing value)" if pd.isna(values[row]) else repr(values[row : row + 1].item())
        raise ValueError(
            f"{table_name} has {value} at row {row}, column {name!r} (rows count from 0). "
            f"It needs a number there, no larger than {MAX_MAGNITUDE:g}."
        )
    return parsed


def check_order(X: Any, y: Any) -> None:
    """Rows are paired by position, so reject X and y that have the same index labels in different orders."""
    if not (isinstance(X, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame) and len(X) == len(y)):
        return
    if not X.index.equals(y.index) and X.index.is_unique and X.index.isin(y.index).all():
        raise ValueError(
            "X and y have the same row labels in different orders. Pass y.loc[X.index] to pair them by "
            "label, or y.to_numpy() to pair them by position."
        )


def read_outputs(y: Any, row_count: int, positive: bool) -> tuple[np.ndarray, list[str], bool]:
    """The outputs as a matrix, their names, and whether they came as a vector."""
    if y is None:
        raise ValueError("The model requires y to be passed, but the target y is None.")
    y = convert_to_pandas(y)
    if not isinstance(y, pd.Series | pd.DataFrame):
        y = check_array(y, dtype=np.float64, ensure_2d=False, ensure_all_finite=False, input_name="y")
    is_vector = y.ndim == 1
    if is_vector:
        name = getattr(y, "name", None)
        y = pd.Series(y).to_frame("y" if name is None else name)
    columns = read_columns(y, "y")
    matrix = np.column_stack([parse_numbers(values, name, "y") for name, values in columns.items()])
    if len(matrix) != row_count:
        raise ValueError(f"X has {row_count} rows but y has {len(matrix)}: inconsistent numbers of samples.")
    if positive and (matrix <= 0).any():
        row, column = np.argwhere(matrix <= 0)[0]
        raise ValueError(
            f'output_transform="log" needs positive outputs, but y has {matrix[row, column]} '
            f"at row {row}, column {list(columns)[column]!r}."
        )
    return matrix, list(columns), is_vector


def read_curves(y: Any, row_count: int) -> tuple[np.ndarray, str, np.ndarray, bool]:
    """The curves as a matrix, their name, their steps, and whether they came as a vector."""
    y = convert_to_pandas(y)
    if isinstance(y, list | tuple | pd.Series) and len(y) and np.ndim(next(iter(y))):
        y = pd.DataFrame(zip_longest(*y)).T  # an array for each run. Short ones are padded with NaN.
    if isinstance(y, np.ndarray | pd.DataFrame) and y.ndim == 2 and np.asarray(pd.isna(y)).any():
        row, step = np.argwhere(pd.isna(y))[0]
        raise ValueError(
            f"y has NaN at row {row}, column {str(pd.DataFrame(y).columns[step])!r} (rows count from 0). "
            "Curves needs every step of every run. If a run that stops keeps its last value, use "
            "y.ffill(axis=1); if it falls to zero, y.fillna(0); for gaps, y.interpolate(axis=1)."
        )
    values, names, is_vector = read_outputs(y, row_count, positive=False)
    curves = find_curves(names)
    if not curves:
        return values, "y", np.arange(len(names), dtype=float), is_vector
    name, columns = next(iter(curves.items()))
    if list(columns.values()) != names:
        raise ValueError(f"y must hold the steps of one curve, in order, such as y.filter(like='{name}[').")
    return values, name, np.array(list(columns)), is_vector
