"""The figures and the HTML page of a calibration."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import ndimage, signal

from surrogates.checks import check_known
from surrogates.plots.study import CalibrationPlotter, plot_fan
from surrogates.reports.accuracy import format_accuracy
from surrogates.reports.rendering import MAX_PANELS, write_report
from surrogates.reports.rounding import (
    format_given_value,
    format_rounded,
    format_significant,
    format_with_error,
)

MIN_CORRELATION = 0.3  # the posterior rank correlation above which two inputs get a joint plot
GRID_SIZE = 31  # values along an input's axis
FAN_DRAW_COUNT = 1000
MAX_PRINTED_STEPS = 5
MODE_BIN_COUNT = 40
MIN_MODE_HEIGHT = 0.2  # relative to the highest. Its valley must also be under half its own height.


class CalibrationReportMixin:
    """The display methods of `Calibration`."""

    def plot(self: Any, inputs: Sequence[str] | None = None) -> np.ndarray:
        """A pairs plot of the region and the posterior: by default, of the six most narrowed inputs."""
        if inputs is None:
            inputs = [name for name in self.domain.names if name in self._select_narrowest_inputs(6)]
        check_known(inputs, self.domain.names, "input")
        return self._create_plotter(inputs).plot_pairs()

    def plot_forecast(self: Any, inputs: Mapping[str, Any] | None = None, ax: Axes | None = None) -> Axes:
        """An observed curve, and a fan chart of `sample_curves` for these `inputs`."""
        draws = self.sample_curves(FAN_DRAW_COUNT, inputs)
        curves = self.domain.curves
        steps = pd.Series(curves.steps_, curves.output_names_)
        observed = self._likelihood.step_table["observed"].rename(steps).rename(curves.name_)
        return plot_fan(pd.DataFrame(draws, columns=curves.steps_), observed, ax)

    def report(self: Any, path: str | Path) -> None:
        """Write one self-contained HTML page, for a reader who does not know this library."""
        space = self.domain.space
        names = self._select_narrowest_inputs(MAX_PANELS)
        priors = space.describe().rename(columns={"bounds": "prior"})
        inputs = priors.join(self._format_estimates(), on="input")
        if not self.share:
            inputs = inputs[["input", "prior", "best match"]].rename(columns={"best match": "closest"})
        choices = [name for name in names if name in space.choices]
        correlations = self.posterior[names].drop(columns=choices).corr("spearman").abs()
        pairs = [pair for pair in combinations(correlations, 2) if correlations.loc[pair] > MIN_CORRELATION]
        write_report(
            path,
            "calibration.html",
            result=self,
            inputs=inputs,
            accuracy=format_accuracy(self.domain, list(self.table.index)),
            plotter=self._create_plotter(names),
            choices=choices,
            forecast=self._format_forecast() if self.domain.curves and self.share else None,
            format_significant=format_significant,
            correlated_pairs=sorted(pairs, key=lambda pair: -correlations.loc[pair])[:3],
        )

    def _format_estimates(self: Any) -> pd.DataFrame:
        """Each input's best value and posterior interval, rounded to that interval's width."""
        space = self.domain.space
        intervals = self.intervals()
        rows = {}
        for name, bound in space.inputs.items():
            if name in space.choices:
                probabilities = self.posterior[name].value_counts(normalize=True)
                credible_set = probabilities[probabilities.cumsum() - probabilities < self.level]
                levels = [f"{level} ({probability:.0%})" for level, probability in credible_set.items()]
                rows[name] = str(self.best[name]), " or ".join(levels)
                continue
            values = [self.best[name], *intervals.loc[name, ["low", "high"]]]
            is_integer = self.share and self.posterior[name].dtype.kind == "i"
            width = values[2] - values[1] if self.share else np.ptp(bound.grid(2)) / 100
            widths = np.minimum(width, values) if name in space.logs else [width] * 3
            best, low, high = map(format_rounded, map(int, values) if is_integer else values, widths)
            rows[name] = best, f"{low} to {high}"
        return pd.DataFrame(rows, ["best match", f"{self.level:.0%} posterior interval"]).T

    def _format_matches(self: Any) -> pd.DataFrame:
        """`table` as text, with each prediction rounded to its sd. Of a curve, the steps that match least."""
        table = self.table
        if self.domain.curves:
            table = table[
                table["best_implausibility"].rank(method="first", ascending=False) <= MAX_PRINTED_STEPS
            ]
        return pd.DataFrame(
            {
                "output": row.Index,
                "observed": format_given_value(row.observed, row.best_sd),
                "observation error": format_significant(row.observation_error),
                "discrepancy": format_significant(row.discrepancy),
                "predicted ± sd": format_with_error(row.best_prediction, row.best_sd),
                "implausibility": f"{row.best_implausibility:.1f}",
                "rules out": f"{row.rules_out:.1%}",
                "alone": f"{row.rules_out_alone:.1%}",
            }
            for row in table.itertuples()
        )

    def _format_forecast(self: Any) -> pd.DataFrame:
        """The median and the interval of some summaries of the curve."""
        draws = self.sample_curves(FAN_DRAW_COUNT)
        names = self.domain.curves.output_names_
        start = self._likelihood.steps[-1] + 1
        summaries = {"highest value": draws.max(1), "total": draws.sum(1)}
        if start < len(names):
            summaries[f"total from {names[start]} on"] = draws[:, start:].sum(1)
            summaries[names[-1]] = draws[:, -1]
        rows = []
        for name, values in summaries.items():
            quantiles = np.quantile(
                values, [(1 - self.level) / 2, 0.5, (1 + self.level) / 2], method="nearest"
            )
            width = np.ptp(quantiles)
            if self.domain.curves.basis_.bounds.whole:
                width = max(width, 10)  # no decimals
            low, median, high = (format_rounded(value, width) for value in quantiles)
            rows.append(
                {"quantity": name, "median": median, f"{self.level:.0%} interval": f"{low} to {high}"}
            )
        return pd.DataFrame(rows)

    def _describe_modes(self: Any) -> list[str]:
        """A sentence for each continuous input whose posterior has separate peaks."""
        sentences = []
        for name, values in self.posterior.select_dtypes("float").items():
            if name in self.domain.space.choices or values.empty:
                continue
            bound = self.domain.space.inputs[name]
            counts, edges = np.histogram(bound.to_unit(values), MODE_BIN_COUNT)
            density = np.pad(ndimage.gaussian_filter1d(counts.astype(float), 1), 1)  # a peak may be at an end
            peaks = signal.find_peaks(density, MIN_MODE_HEIGHT * density.max(), prominence=density / 2)[0]
            if len(peaks) > 1:
                locations = bound.from_unit((edges[peaks - 1] + edges[peaks]) / 2)
                listed = " and ".join(format_rounded(value, np.ptp(locations)) for value in locations)
                sentences.append(
                    f"The posterior of {name} has {len(peaks)} modes, near {listed}, and values between them "
                    "are less probable than its interval suggests."
                )
        return sentences

    def _create_plotter(self: Any, inputs: Sequence[str]) -> CalibrationPlotter:
        grids = {name: self._create_axis_grid(name) for name in inputs}
        return CalibrationPlotter(self.samples, self.posterior, self.best, grids, self.domain.space.logs)

    def _select_narrowest_inputs(self: Any, count: int) -> list[str]:
        """By ascending posterior sd in the unit cube. Fixed inputs are omitted, unless all are fixed."""
        sds = pd.DataFrame(self.domain.space.to_unit(self.posterior), columns=self.domain.names).std()
        is_varied = [bound.count > 1 for bound in self.domain.space.inputs.values()]
        return list((sds[is_varied] if any(is_varied) else sds).sort_values(kind="stable").index[:count])

    def _create_axis_grid(self: Any, name: str) -> pd.Series:
        """Values across an input's bounds. A distribution has none, so its grid also spans all samples."""
        grid = self.domain.space.inputs[name].grid(GRID_SIZE)
        if name in self.domain.space.distributions:
            is_integer = grid.dtype.kind == "i"
            values = np.r_[grid, self.samples[name], self.posterior[name], self.best[name]].astype(float)
            grid = np.linspace(values.min(), values.max(), GRID_SIZE)
            if is_integer:
                grid = np.unique(np.rint(grid).astype(np.int64))
        return pd.Series(grid, name=name)
