"""Plots of the model that a comparison selected for one output."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from surrogates.plots import diagnostics
from surrogates.reports.rounding import format_given_value, format_values

MIN_RELATIVE_EFFECT = 0.05  # of the largest slice's range


class CurveStepModel:
    """One step of a `Curves` model, as a model of one output."""

    def __init__(self, model: Any, step: int) -> None:
        self.inputs_ = model.inputs_
        self.predict = lambda X: model.predict(X)[:, step]
        self.predict_interval = lambda X: np.array(model.predict_interval(X))[..., step]


class ModelPlotter:
    """Plots a `Validation`'s model and training runs. For a curve it uses the step of largest variance."""

    def __init__(self, validation: Any, inputs: list[str]) -> None:
        self.validation = validation
        self.inputs = inputs
        self.model = validation.model
        self.X = validation.data.X.iloc[validation.rows]
        self.y = validation.y.iloc[validation.rows]
        if self.y.ndim > 1:
            step = self.y.var().argmax()
            self.model = CurveStepModel(self.model, step)
            self.y = self.y.iloc[:, step]

    @cached_property
    def _slices(self) -> dict[str, Any]:
        return {name: diagnostics.predict_slice(self.model, self.X, name) for name in self.inputs}

    @property
    def ranked_inputs(self) -> list[str]:
        """By descending range of the prediction along each input's slice."""
        return sorted(self.inputs, key=lambda name: -np.ptp(self._slices[name][0]))

    @property
    def influential_inputs(self) -> list[str]:
        """Those of `ranked_inputs` whose slices are not flat on a common scale."""
        ranges = {name: np.ptp(self._slices[name][0]) for name in self.ranked_inputs}
        return [name for name in ranges if ranges[name] >= MIN_RELATIVE_EFFECT * max(ranges.values())]

    @property
    def ranked_numeric_inputs(self) -> list[str]:
        return [name for name in self.ranked_inputs if not diagnostics.is_discrete(self.X[name])]

    def describe_inputs(self) -> pd.DataFrame:
        """Each input's values in this output's own runs, and the value at which slices hold it."""
        central_run = diagnostics.find_central_run(self.X)
        rows = []
        for name in self.inputs:
            column = self.X[name]
            value = central_run[name]
            if column.dtype.kind == "f":
                value = format_given_value(value, np.ptp(column))
            rows.append((name, format_values(column), str(value)))
        return pd.DataFrame(rows, columns=["input", "range of the runs", "held in plots at"])

    def plot_slice(self, name: str, ax: Axes | None, share_scale_with: Sequence[str] = ()) -> Axes:
        ax = diagnostics.plot_slice(self.model, self.X, name, self.y.name, ax, self.y)
        for other in share_scale_with:
            diagnostics.extend_output_limits(ax, self._slices[other][1])
        return ax

    def plot_surface(self, names: Sequence[str], ax: Axes | None) -> Axes:
        return diagnostics.plot_surface(self.model, self.X, names, self.y.name, ax)

    def plot_median_curve(self, ax: Axes) -> Axes:
        """The run whose curve has the median sum."""
        curves = self.validation.y.iloc[self.validation.rows]
        rows = [np.argsort(curves.sum(axis=1).to_numpy())[len(curves) // 2]]
        return diagnostics.plot_curves(self.validation.model, self.X.iloc[rows], curves.iloc[rows], ax=ax)
