"""Plots of a model's accuracy and of its predictions."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from cycler import cycler
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from surrogates.plots.labels import (
    add_legend_above,
    exceeds_axis_width,
    format_label,
    format_levels,
    label_axis,
    label_rows,
)
from surrogates.plots.style import BLACK, BLUE, COLORS, GRAY, ORANGE, ensure_axes

MAX_POINTS = 20_000
SLICE_BIN_COUNT = 10  # quantile bins of a slice's input
MAX_RUNS_PER_BIN = 20


def plot_ranking(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """One output's rows of a comparison's table: each RMSE with two standard errors either side.

    For a log model it shows the RMSE of the logarithm, which has no standard error.
    """
    ax = ensure_axes(ax)
    label = f"RMSE of {table['output'].iloc[0]}"
    if "log_rmse" in table and table["log_rmse"].notna().any():
        label += ", in logs"
        table = table.assign(rmse=table["log_rmse"], rmse_se=0, noise_floor=0)
    table = table.sort_values("rmse")
    for index, row in enumerate(table.itertuples()):
        error_bar = [[min(2 * row.rmse_se, row.rmse)], [2 * row.rmse_se]]
        color, marker = (ORANGE, "D") if row.best else (BLUE, "o")
        ax.errorbar(row.rmse, index, xerr=error_bar, color=color, marker=marker, capsize=3, clip_on=False)
    noise_floor = table["noise_floor"].iloc[0]
    if noise_floor > 0:
        ax.axvline(noise_floor, color=GRAY, linestyle="--", label="noise floor")
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, frameon=False)
    suffixes = np.select([table["best"], table["error"] != ""], [" (chosen)", " (failed)"], "")
    label_rows(ax, format_levels(table["model"] + suffixes))
    label_axis(ax.xaxis, label)
    ax.set_xlim(left=0)
    return ax


def _plot_points(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    stride = len(x) // MAX_POINTS + 1
    size, alpha = (3, 0.3) if len(x) > 1000 else (6, 0.6)
    ax.plot(x[::stride], y[::stride], ".", color=BLUE, markersize=size, alpha=alpha, mew=0)


def plot_predicted(
    actual: ArrayLike, predicted: ArrayLike, name: str = "y", ax: Axes | None = None, log: bool = False
) -> Axes:
    """Predicted against actual values. A perfect model lies on the diagonal."""
    ax = ensure_axes(ax)
    actual = np.ravel(actual)
    _plot_points(ax, actual, np.ravel(predicted))
    limits = [actual.min(), actual.max()]
    ax.plot(limits, limits, color=GRAY, linewidth=1)
    label_axis(ax.xaxis, f"actual {name}", log)
    label_axis(ax.yaxis, f"predicted {name}", log)
    return ax


def plot_residuals(
    actual: ArrayLike, predicted: ArrayLike, name: str = "y", ax: Axes | None = None, log: bool = False
) -> Axes:
    """Residuals against predictions. A trend shows bias, and a varying spread shows heteroscedastic noise."""
    ax = ensure_axes(ax)
    predicted = np.ravel(predicted)
    _plot_points(ax, predicted, np.ravel(actual) / predicted if log else np.ravel(actual) - predicted)
    ax.axhline(1 if log else 0, color=GRAY, linewidth=1)
    label_axis(ax.xaxis, f"predicted {name}", log)
    label_axis(ax.yaxis, "actual / predicted" if log else "actual − predicted", log)
    return ax


def plot_coverage(levels: Sequence[float], coverage: Mapping[str, ArrayLike], ax: Axes | None = None) -> Axes:
    """The fraction of runs inside each model's intervals. Below the diagonal, they are too narrow."""
    ax = ensure_axes(ax)
    ax.plot([min(levels), 1], [min(levels), 1], color=GRAY, linestyle="--", linewidth=1)
    ax.set_prop_cycle(cycler(linestyle=["-", ":", "-."]) * cycler(color=COLORS, marker=list("os^vDPX*")))
    lines = [ax.plot(levels, fractions, markersize=4)[0] for fractions in coverage.values()]
    add_legend_above(ax, lines, format_levels(coverage))
    ax.set(xlabel="nominal coverage", ylabel="observed coverage")
    return ax


def is_discrete(column: pd.Series) -> bool:
    """Whether the column is categorical or binary."""
    return column.dtype.kind not in "iuf" or bool(column.isin([0, 1]).all())


def _get_log_inputs(model: Any) -> list[str]:
    return list(model.inputs_.logs) if hasattr(model, "inputs_") else []


def _has_log_output(model: Any) -> bool:
    return getattr(model, "output_transform", None) == "log"


def _create_grid(column: pd.Series, size: int = 60, log: bool = False) -> np.ndarray:
    """Values across an input's range, or its categories."""
    if is_discrete(column):
        return np.array(sorted(column.unique(), key=str))
    if log:
        return np.geomspace(column[column > 0].min(), column.max(), size)
    return np.linspace(column.min(), column.max(), size)


def find_central_run(X: pd.DataFrame) -> dict[Any, Any]:
    """The run nearest the medians and modes. With dependent inputs, those can be far from every run."""
    X = X.sample(min(len(X), 5000), random_state=0)
    distances = sum(
        1.0 * (column != column.mode()[0])
        if is_discrete(column)
        else (column.rank() / (len(X) + 1) - 0.5) ** 2
        for _, column in X.items()
    )
    return X.iloc[[np.argmin(np.asarray(distances))]].to_dict("records")[0]


def vary_central_run(X: pd.DataFrame, values: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Copies of the central run, with the columns in `values` replaced."""
    return pd.DataFrame(find_central_run(X) | dict(values))


def predict_slice(model: Any, X: pd.DataFrame, name: str) -> tuple[pd.Series, np.ndarray]:
    """A one-output model along one input of the runs X, and the two edges of its 95% band if it has one."""
    values = _create_grid(X[name], log=name in _get_log_inputs(model))
    rows = vary_central_run(X, {name: values})
    mean = pd.Series(np.ravel(model.predict(rows)), pd.Index(values, name=name))
    band = model.predict_interval(rows) if hasattr(model, "predict_interval") else (mean, mean)
    return mean, np.reshape(band, (2, -1))


def plot_with_band(
    mean: pd.Series,
    band: Any,
    ax: Axes,
    *,
    discrete: bool,
    log_input: bool = False,
    log_output: bool = False,
    color: str = BLUE,
) -> None:
    """`mean` and `band` against `mean.index`. Categories that do not fit on the x axis go on the y axis."""
    positions = np.arange(len(mean))
    labels = format_levels(mean.index)
    input_label = format_label(mean.index.name)
    if discrete and exceeds_axis_width(labels):
        ax.plot(mean.to_numpy(), positions, "o", color=color)
        ax.hlines(positions, band[0], band[1], color=color, alpha=0.2, linewidth=8)
        ax.set_title(input_label, fontsize="medium", loc="right")
        label_rows(ax, labels, margin=1.8)
        label_axis(ax.xaxis, mean.name, log_output)
        return
    if discrete:
        ax.plot(mean.to_numpy(), "o", color=color)
        ax.vlines(positions, band[0], band[1], color=color, alpha=0.2, linewidth=8)
        ax.set(xticks=positions, xticklabels=labels, xlim=(-0.5, len(mean) - 0.5), xlabel=input_label)
    else:
        ax.plot(mean.index.to_numpy(), mean.to_numpy(), color=color)
        ax.fill_between(mean.index, band[0], band[1], color=color, alpha=0.2, linewidth=0)
        label_axis(ax.xaxis, mean.index.name, log_input)
    label_axis(ax.yaxis, mean.name, log_output)


def extend_output_limits(ax: Axes, values: ArrayLike) -> None:
    """Extend the output axis of `plot_with_band` to include `values`, so that panels share a scale."""
    is_transposed = bool(ax.yaxis_inverted())  # `label_rows` inverts the y axis
    points = np.column_stack([np.ravel(values)] * 2)
    ax.update_datalim(points, updatex=is_transposed, updatey=not is_transposed)
    ax.autoscale_view()


def plot_slice(
    model: Any, X: pd.DataFrame, name: str, output: str = "y", ax: Axes | None = None, y: Any = None
) -> Axes:
    """A one-output model along one input of the runs X, with its 95% band if it has one.

    Given the runs' outputs `y`, dots show the runs whose predictions are nearest to this slice.
    """
    ax = ensure_axes(ax)
    mean, band = predict_slice(model, X, name)
    discrete = is_discrete(X[name])
    log_input = name in _get_log_inputs(model)
    log_output = _has_log_output(model)
    plot_with_band(
        mean.rename(output), band, ax, discrete=discrete, log_input=log_input, log_output=log_output
    )
    if y is not None:
        rows = np.arange(len(X))[:: 1 + len(X) // MAX_POINTS]
        values = X[name].to_numpy()[rows]
        at_runs = np.ravel(model.predict(X.iloc[rows]))
        on_slice = np.ravel(model.predict(vary_central_run(X, {name: values})))
        positions = mean.index.get_indexer(values) if discrete else values
        # Select per bin of the input. Otherwise all runs would come from where the output is flat.
        bins = positions if discrete else pd.qcut(positions, SLICE_BIN_COUNT, labels=False, duplicates="drop")
        ranks = pd.Series(np.abs(at_runs - on_slice)).groupby(bins).rank(method="first").to_numpy()
        is_shown = ranks <= MAX_RUNS_PER_BIN
        points = positions[is_shown], np.ravel(y)[rows[is_shown]]
        ax.plot(*(points[::-1] if ax.yaxis_inverted() else points), ".", color=GRAY, ms=4, alpha=0.6, mew=0)
    return ax


def plot_surface(
    model: Any, X: pd.DataFrame, names: Sequence[str], output: str = "y", ax: Axes | None = None
) -> Axes:
    """A one-output model over two numeric inputs of the runs X, with a dot where there are runs."""
    if len(set(names)) != 2 or any(X[name].dtype.kind not in "iuf" for name in names):
        raise ValueError(f"A surface needs two different numeric inputs, not {list(names)}.")
    ax = ensure_axes(ax)
    x_name, y_name = names
    log_inputs = _get_log_inputs(model)
    x_grid, y_grid = np.meshgrid(*(_create_grid(X[name], 50, name in log_inputs) for name in names))
    queries = vary_central_run(X, {x_name: x_grid.ravel(), y_name: y_grid.ravel()})
    mean = np.reshape(model.predict(queries), x_grid.shape)
    if _has_log_output(model):
        mean = np.log10(mean)
        output = f"log10 of {output}"
    contours = ax.contourf(x_grid, y_grid, mean, levels=14)
    label_axis(ax.figure.colorbar(contours, ax=ax).ax.yaxis, output)
    runs = X[[x_name, y_name]].drop_duplicates()
    runs = runs.sample(min(len(runs), 1000), random_state=0)
    ax.plot(runs[x_name], runs[y_name], "o", mfc="white", mec=GRAY, mew=0.4, markersize=2.5, clip_on=False)
    label_axis(ax.xaxis, x_name, x_name in log_inputs)
    label_axis(ax.yaxis, y_name, y_name in log_inputs)
    return ax


def plot_curves(
    model: Any, X: Any, actual: ArrayLike | None = None, draws: int = 10, ax: Axes | None = None
) -> Axes:
    """For each row of X, a `Curves` model's mean, its 95% band and some draws. `actual` curves are dots."""
    ax = ensure_axes(ax)
    steps = model.steps_
    (forecast,) = model.forecast(X)
    low, high = forecast.interval(0.95)
    for row, color in zip(range(len(forecast)), cycle(COLORS), strict=False):
        ax.fill_between(steps, low[row], high[row], color=color, alpha=0.15, linewidth=0)
        if draws:
            ax.plot(steps, forecast[row].sample(draws)[:, 0].T, color=color, alpha=0.5, linewidth=0.6)
        ax.plot(steps, forecast.mean[row], color=color, linewidth=2.5, label=f"row {row}")
    if actual is not None:
        ax.plot(steps, np.atleast_2d(actual).T, ".", color=BLACK, markersize=4)
    if 1 < len(forecast) <= len(COLORS):
        ax.legend()
    label_axis(ax.xaxis, "step")
    label_axis(ax.yaxis, model.name_)
    return ax
