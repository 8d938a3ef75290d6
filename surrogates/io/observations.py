"""Observations from a table: one row with a column per output, or a curve with a row per step."""

import math
from typing import Any

import pandas as pd
from pandas.api.types import is_numeric_dtype

from surrogates.io.columns import find_columns
from surrogates.preprocessing.curve_columns import find_curves, format_step_column


def parse_observations(table: pd.DataFrame, output_names: list[str]) -> dict[str, Any]:
    """A number per observed output. A curve has a list instead, with NaN at each step that `table` lacks."""
    curves = find_curves(output_names)
    known = {name.casefold() for name in [*output_names, *curves]}
    for name, column in table.items():
        if name.casefold() in known and not is_numeric_dtype(column):
            raise ValueError(
                f"The observations of {name!r} must be numbers, not {column.dropna().iloc[0]!r}."
            )
    table = table.select_dtypes(["number", "bool"])  # without remarks and dates
    if len(table) > 1 or {name.casefold() for name in curves} & {name.casefold() for name in table}:
        values = _pivot_curve(table, list(curves))
    else:
        values = table.iloc[0].dropna()
    if values.empty:
        raise ValueError("There are no observations: every value is missing.")
    names = find_columns(values.index, output_names, "output")
    observed: dict[str, Any] = dict(zip(names, map(float, values), strict=True))
    for curve, steps in curves.items():
        if observed.keys() & steps.values():
            observed[curve] = [observed.pop(name, math.nan) for name in steps.values()]
    return observed


def _pivot_curve(table: pd.DataFrame, curves: list[str]) -> pd.Series:
    """The observed values by step name. The steps are required, since the reader skips an empty line."""
    if not curves:
        raise ValueError(f"The observations must be one row with a column per output, not {len(table)} rows.")
    if table.shape[1] != 2:
        raise ValueError(
            f"An observed curve needs two numeric columns, the step and {' or '.join(map(repr, curves))}, "
            f"not {list(table)}."
        )
    step, name = sorted(table, key=lambda name: name.casefold() in map(str.casefold, curves))
    (curve,) = find_columns([name], curves, "curve")
    table = table.dropna(subset=name)
    if table[step].hasnans or not table[step].is_unique:
        raise ValueError(f"Each observation of {name!r} needs a different number in the column {step!r}.")
    return table[name].set_axis([format_step_column(curve, value) for value in table[step]])
