"""Figures of a sensitivity analysis and of a calibration."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from surrogates.plots.diagnostics import extend_output_limits, plot_with_band
from surrogates.plots.labels import (
    add_legend_above,
    compute_stacked_height,
    exceeds_axis_width,
    format_levels,
    label_axis,
    label_rows,
)
from surrogates.plots.style import BLACK, BLUE, COLORS, ORANGE, ensure_axes

BEST_STYLE: dict[str, Any] = {"marker": "*", "color": BLACK, "ms": 12, "mec": "white", "clip_on": False}


def plot_indices(rows: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Bars for one output's first-order and total indices, with their intervals."""
    ax = ensure_axes(ax, (6.4, 1.6 + 0.35 * len(rows)))
    y = np.arange(len(rows))
    bars = ("first_order", "first order", BLUE, -0.2), ("total", "total", ORANGE, 0.2)
    for column, label, color, offset in bars:
        ax.barh(y + offset, rows[column], 0.4, color=color, label=label)
        ax.hlines(y + offset, rows[f"{column}_low"], rows[f"{column}_high"], color="black", linewidth=1.2)
    label_rows(ax, format_levels(rows.index), margin=1.5)
    label_axis(ax.xaxis, f"share of the variance of {rows['output'].iloc[0]}")
    ax.set_xlim(left=0)
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    return ax


def plot_indices_by_step(rows: pd.DataFrame, names: Sequence[str], ax: Axes | None = None) -> Axes:
    """The total indices of the inputs `names` along one curve, with their intervals."""
    ax = ensure_axes(ax)
    lines = []
    for name, color, linestyle in zip(names, COLORS, ["-", "--", "-.", ":"] * 2, strict=False):
        steps = rows.loc[[name]]
        lines += ax.plot(steps["step"], steps["total"], linestyle, color=color)
        ax.fill_between(steps["step"], steps["total_low"], steps["total_high"], color=color, alpha=0.15, lw=0)
    add_legend_above(ax, lines, format_levels(names))
    label_axis(ax.xaxis, f"step of {rows['output'].iloc[0]}")
    ax.set(ylabel="total index", ylim=(0, 1.02))
    return ax


def plot_main_effect(effect: pd.Series, band: np.ndarray, limits: np.ndarray, log: bool, ax: Axes) -> None:
    """`effect` is indexed by the input and named after the output, whose axis includes `limits`."""
    discrete = not _has_numeric_axis(effect.index)
    plot_with_band(effect.rename(f"mean {effect.name}"), band, ax, discrete=discrete, log_input=log)
    extend_output_limits(ax, limits)


def plot_panels(plots: Sequence[Callable]) -> np.ndarray:
    """Call each plot function with its own axes, in a figure of up to three columns."""
    row_count = math.ceil(len(plots) / 3)
    column_count = math.ceil(len(plots) / row_count)
    figure = plt.figure(figsize=(3.5 * column_count, 2.8 * row_count), layout="constrained")
    for index, plot in enumerate(plots, start=1):
        plot(ax=figure.add_subplot(row_count, column_count, index))
    return np.array(figure.axes)


def plot_fan(draws: pd.DataFrame, observed: pd.Series, ax: Axes | None = None) -> Axes:
    """The median and two intervals of curves, whose columns are steps, and the values observed at some."""
    ax = ensure_axes(ax)
    steps = draws.columns
    for level, opacity in (0.9, 0.2), (0.5, 0.45):
        low, high = draws.quantile([(1 - level) / 2, (1 + level) / 2]).to_numpy()
        ax.fill_between(steps, low, high, color=ORANGE, alpha=opacity, linewidth=0, label=f"{level:.0%}")
    ax.plot(steps, draws.median(), color=ORANGE, linewidth=1.2, label="median")
    ax.plot(observed, ".", color=BLACK, markersize=5 if len(observed) < 100 else 2, label="observed")
    if observed.index[-1] < steps[-1]:
        ax.axvline(observed.index[-1], color=BLACK, linestyle=":", linewidth=1)
    ax.legend(
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=4,
        frameon=False,
        columnspacing=0.8,
        handlelength=1,
        handletextpad=0.3,
    )
    label_axis(ax.xaxis, "step")
    label_axis(ax.yaxis, observed.name)
    return ax


class CalibrationPlotter(NamedTuple):
    """Plots the samples of a calibration."""

    region: pd.DataFrame  # samples of the non-implausible region
    posterior: pd.DataFrame
    best: Mapping[str, Any]
    grids: Mapping[str, pd.Series]  # for each input to show, values across its bounds
    log_inputs: Sequence[str]

    def plot_marginal(self, name: str, ax: Axes) -> None:
        """Histograms of one input, each scaled to its peak."""
        grid = self.grids[name]
        is_log = name in self.log_inputs
        for samples, color, opacity in (self.region, BLUE, 0), (self.posterior, ORANGE, 0.5):
            values = _compute_positions(samples[name], grid)
            if not len(values):
                continue
            edges = _compute_bin_edges(grid)
            if _has_numeric_axis(grid) and grid.dtype.kind == "f":
                # Bins over the samples' own range resolve a narrow posterior.
                edges = (np.geomspace if is_log else np.linspace)(min(values), max(values), 21)
            counts = np.histogram(values, edges)[0]
            heights = counts / counts.max()
            ax.stairs(heights, edges, fill=True, facecolor=(color, opacity), edgecolor=color, lw=1.2)
        ax.plot(_compute_positions([self.best[name]], grid), 0, **BEST_STYLE, zorder=3)
        ax.set(yticks=[], ylim=(0, 1.05))
        _configure_axis(ax.xaxis, grid, is_log)

    def plot_probabilities(self, name: str, ax: Axes) -> None:
        """The posterior probability of each of an input's choices."""
        probabilities = self.posterior[name].value_counts(normalize=True)
        probabilities = probabilities.reindex(self.grids[name], fill_value=0).rename("probability")
        plot_with_band(probabilities, (0, probabilities), ax, discrete=True, color=ORANGE)

    def plot_joint(self, names: Sequence[str], ax: Axes) -> None:
        """The samples of two inputs against each other."""
        rng = np.random.default_rng(0)
        for samples, color in (self.region, BLUE), (self.posterior, ORANGE):
            samples = samples.sample(min(len(samples), 1500), random_state=0)
            x, y = (
                _compute_positions(samples[name], self.grids[name], rng.uniform(-0.3, 0.3, len(samples)))
                for name in names
            )
            ax.plot(x, y, ".", color=color, markersize=3, markeredgewidth=0, alpha=0.5)
        ax.plot(*(_compute_positions([self.best[name]], self.grids[name]) for name in names), **BEST_STYLE)
        for axis, name in zip((ax.xaxis, ax.yaxis), names, strict=True):
            _configure_axis(axis, self.grids[name], name in self.log_inputs)

    def plot_pairs(self) -> np.ndarray:
        """Each pair of inputs, with histograms on the diagonal."""
        names = list(self.grids)
        levels = {
            name: format_levels(grid) for name, grid in self.grids.items() if not _has_numeric_axis(grid)
        }
        sizes = [max(2, compute_stacked_height(levels[name])) if name in levels else 2 for name in names]
        has_rotated_labels = any(map(exceeds_axis_width, levels.values()))
        size = max(4.6, sum(sizes) + (4 if has_rotated_labels else 1.4))
        figure = plt.figure(figsize=(size, size), layout="constrained")
        ratios = {"width_ratios": sizes, "height_ratios": sizes}
        panels = figure.subplots(len(names), len(names), squeeze=False, gridspec_kw=ratios)
        for (i, j), ax in np.ndenumerate(panels):
            if i == j:
                self.plot_marginal(names[j], ax)
            elif i > j:
                self.plot_joint((names[j], names[i]), ax)
            ax.set_visible(i >= j)
            ax.label_outer()
        legend = {"not ruled out": (BLUE, "o"), "posterior": (ORANGE, "o"), "best match": (BLACK, "*")}
        if self.region.empty:
            legend = {"closest, though everything is ruled out": (BLACK, "*")}
        handles = [Line2D([], [], color=color, marker=marker, ls="") for color, marker in legend.values()]
        figure.legend(
            handles, list(legend), loc="outside upper center", ncols=3, frameon=False, columnspacing=0.5
        )
        return panels


def _has_numeric_axis(grid: Any) -> bool:
    """Otherwise the axis is categorical, with a tick for each level."""
    return grid.dtype.kind in "if" and len(grid) > 10


def _compute_positions(values: Any, grid: pd.Series, jitter: Any = 0) -> np.ndarray:
    """The values themselves on a numeric axis, or else their indices in `grid` plus `jitter`."""
    return np.asarray(values) if _has_numeric_axis(grid) else pd.Index(grid).get_indexer(values) + jitter


def _compute_bin_edges(grid: pd.Series) -> np.ndarray:
    if not _has_numeric_axis(grid):
        return np.arange(len(grid) + 1) - 0.5
    return np.sort(grid) if grid.dtype.kind == "f" else np.append(np.sort(grid), grid.max() + 1) - 0.5


def _configure_axis(axis: Any, grid: pd.Series, log: bool) -> None:
    label_axis(axis, grid.name, log and _has_numeric_axis(grid))
    if not _has_numeric_axis(grid):
        labels = format_levels(grid)
        rotation = 90 if axis.axis_name == "x" and exceeds_axis_width(labels) else 0
        axis.set_ticks(range(len(grid)), labels, rotation=rotation)
    axis.axes.set(**{f"{axis.axis_name}lim": _compute_bin_edges(grid)[[0, -1]]})
