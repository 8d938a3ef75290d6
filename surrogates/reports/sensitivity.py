"""The figures and the HTML page of a sensitivity analysis."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from surrogates.checks import check_known
from surrogates.plots.study import plot_indices, plot_indices_by_step, plot_main_effect, plot_panels
from surrogates.reports.accuracy import format_accuracy
from surrogates.reports.rendering import MAX_PANELS, write_report
from surrogates.reports.rounding import format_rounded

MAX_FIXED_SHARE = 0.05  # of the variance, for all the inputs that can be fixed together
MIN_PLOTTED_INDEX = 0.005  # total; the report omits smaller inputs' main effects, which are flat


class SensitivityReportMixin:
    """The display methods of `Sensitivity`."""

    def plot(self: Any, output: str | None = None, ax: Axes | None = None) -> Axes:
        """Both indices with their 95% intervals, for one output: by default the first."""
        return plot_indices(_select_output(self.table, output), ax)

    def plot_effects(self: Any, output: str | None = None) -> np.ndarray:
        """The main effects of up to twelve inputs with their 95% bands, the most important first."""
        return plot_panels(self._create_effect_plots(output))

    def plot_steps(self: Any, output: str | None = None, ax: Axes | None = None) -> Axes:
        """The total indices along a curve, by default the first, of its six most important inputs."""
        if self.by_step.empty:
            raise ValueError("No output is a curve, so there are no steps to plot.")
        rows = _select_output(self.by_step, output)
        return plot_indices_by_step(rows, self._rank_inputs(rows["output"].iloc[0]).index[:6], ax)

    def report(self: Any, path: str | Path) -> None:
        """Write one self-contained HTML page, for a reader who does not know this library."""
        write_report(
            path,
            "sensitivity.html",
            result=self,
            accuracy=self.domain and format_accuracy(self.domain, list(self.noise_share.index)),
            max_fixed_share=MAX_FIXED_SHARE,
            min_plotted_index=MIN_PLOTTED_INDEX,
        )

    def _rank_inputs(self: Any, output: str | None) -> pd.DataFrame:
        """One output's rows of `table`, by descending total index."""
        return _select_output(self.table, output).sort_values("total", ascending=False, kind="stable")

    def _plot_top_indices(self: Any, output: str, ax: Axes) -> None:
        plot_indices(self._rank_inputs(output)[:MAX_PANELS], ax)

    def _create_effect_plots(self: Any, output: str | None) -> list[partial]:
        rows = self._rank_inputs(output)[:MAX_PANELS]
        output = rows["output"].iloc[0]
        low, high = self.domain.get_output_limits(output) if self.domain else (-np.inf, np.inf)
        effects = {name: self.effects[name][output] for name in rows.index}
        bands = {}
        for name, effect in effects.items():
            margin = self.effect_margins[name][output]
            bands[name] = np.clip([effect - margin, effect + margin], low, high)
        limits = np.hstack(list(bands.values()))
        return [
            partial(plot_main_effect, effects[name], bands[name], limits, name in self.space.logs)
            for name in bands
        ]

    def _format_indices(self: Any, output: str) -> pd.DataFrame:
        rows = self._rank_inputs(output)
        table = pd.DataFrame({"input": rows.index})
        for column, title in ("first_order", "first-order index"), ("total", "total index"):
            table[title] = list(
                map(_format_index, rows[column], rows[f"{column}_low"], rows[f"{column}_high"])
            )
        return table


def _format_index(index: float, low: float, high: float) -> str:
    width = np.clip(high - low, 0.01, 0.1)
    return "{} ({} to {})".format(*(format_rounded(value, width) for value in (index, low, high)))


def _select_output(table: pd.DataFrame, output: str | None) -> pd.DataFrame:
    output = table["output"].iloc[0] if output is None else output
    check_known([output], list(table["output"].unique()), "output")
    return table[table["output"] == output]
