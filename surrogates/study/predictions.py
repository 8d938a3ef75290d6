"""A table of new inputs with a model's predictions beside them."""

import math
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from surrogates.io.columns import find_columns
from surrogates.preprocessing.curve_columns import STEP_COLUMN
from surrogates.preprocessing.region import Region

OUTSIDE_COLUMN = "outside_range"


def _get_regions(model: Any) -> list[Region]:
    """Of each output's own runs, which differ if some runs failed for one output only."""
    if hasattr(model, "models_"):
        return [region for member in model.models_.values() for region in _get_regions(member)]
    return (
        [output.region for output in model.fitted_.outputs] if hasattr(model, "fitted_") else [model.region_]
    )


def build_prediction_table(model: Any, table: pd.DataFrame, level: float) -> pd.DataFrame:
    """`table`, then each output's prediction, sd and interval, then whether a row is an extrapolation."""
    X = table[find_columns(model.inputs_.names, table)].set_axis(model.inputs_.names, axis=1)
    new_columns: dict[str, np.ndarray] = {}
    output_names = iter(model.output_names_)
    predictions, sds = (iter(array.reshape(len(X), -1).T) for array in model.predict(X, return_std=True))
    for forecast in model.forecast(X):
        names = list(islice(output_names, math.prod(forecast.shape[1:])))  # a curve has a name for each step
        lows, highs = (bound.reshape(len(X), -1).T for bound in forecast.interval(level))
        for suffix, columns in {"": predictions, "_sd": sds, "_low": lows, "_high": highs}.items():
            for name, column in zip(names, columns, strict=False):
                step = STEP_COLUMN.fullmatch(name)
                label = f"{step[1]}{suffix}[{step[2]}]" if step and len(names) > 1 else name + suffix
                new_columns[label] = column
    is_outside = np.zeros(len(X), dtype=bool)
    for region in dict.fromkeys(_get_regions(model)):
        is_outside |= ~region.covers(table.assign(**X))
        for name, (low, high) in region.inputs.ranges.items():
            tolerance = 1e-12 * max(abs(low), abs(high))  # a spreadsheet rounds to 15 digits
            is_outside |= ~X[name].astype(float).between(low - tolerance, high + tolerance).to_numpy()
    new_columns[OUTSIDE_COLUMN] = is_outside
    for name in table.columns.intersection(list(new_columns)):  # such as the simulator's result, in test runs
        unique_name = name
        while unique_name in table or unique_name in new_columns:
            unique_name += "_given"
        table = table.rename(columns={name: unique_name})
    return pd.concat([table, pd.DataFrame(new_columns, index=table.index)], axis=1)
