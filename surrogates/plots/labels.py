"""Labels and ticks that do not overlap, whatever their length."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import Locator, LogLocator, MaxNLocator, NullLocator

LABEL_LINE = re.compile(r".{1,24}(?:$|(?<=[ _-]))|.{24}")  # breaks between words where possible
MAX_LABEL_LINES = 5
MAX_AXIS_CHARACTERS = 24  # in all the labels that fit side by side on an axis


def format_label(name: object) -> str:
    """Wrap a long name, and escape dollar signs, which matplotlib would parse as a formula."""
    lines = [line.strip() for line in LABEL_LINE.findall(" ".join(str(name).split()))]
    if len(lines) > MAX_LABEL_LINES:
        lines[MAX_LABEL_LINES - 2 : -1] = ["…"]  # long names tend to differ at their ends
    return "\n".join(lines).replace("$", r"\$")


def format_levels(levels: Any) -> list[str]:
    return [format_label(f"{level:.10g}" if isinstance(level, float) else level) for level in levels]


def exceeds_axis_width(labels: Sequence[str]) -> bool:
    return len(labels) * max(map(len, labels)) > MAX_AXIS_CHARACTERS


def compute_stacked_height(labels: Sequence[str]) -> float:
    """In inches, with the labels evenly spaced."""
    line_count = 1 + max(label.count("\n") for label in labels)
    return len(labels) * (1.25 * line_count + 0.5) * plt.rcParams["font.size"] / 72


def _ensure_row_height(ax: Any, inches: float) -> None:
    """Make the figure taller until the subplot row of `ax` is at least `inches` high."""
    spec = ax.get_subplotspec()
    if spec:
        figure = ax.get_figure(root=True)
        ratios = np.array(spec.get_gridspec().get_height_ratios())
        heights = figure.get_figheight() * ratios / ratios.sum()
        heights[spec.rowspan[0]] += max(0, inches - heights[spec.rowspan].sum())
        spec.get_gridspec().set_height_ratios(heights)
        figure.set_figheight(heights.sum())


def label_rows(ax: Axes, labels: Sequence[str], margin: float = 1.3) -> None:
    """Label y = 0, 1, ... from the top. `margin` is the height, in inches, of everything else."""
    ax.set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.5, -0.5))
    _ensure_row_height(ax, compute_stacked_height(labels) + margin)


def add_legend_above(ax: Axes, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """In as many columns as fit a narrow panel."""
    column_count = max(1, MAX_AXIS_CHARACTERS // (4 + max(map(len, labels))))
    ax.legend(handles, labels, ncols=column_count, loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    _ensure_row_height(ax, compute_stacked_height(labels) / column_count + 2.3)


def _format_tick(axis: Any, value: float, _: Any = None) -> str:
    """All ticks of an axis have an exponent, or none has."""
    magnitudes = np.abs(axis.get_view_interval())
    is_plain = 1e-4 < magnitudes.max() < 1e7 and (axis.get_scale() != "log" or magnitudes.min() > 1e-6)
    value = float(f"{value:.12g}")
    text = (np.format_float_positional if is_plain or not value else np.format_float_scientific)(
        value, trim="-"
    )
    return text.replace("-", "−")


class NonOverlappingLocator(Locator):
    """As many ticks as fit with their actual labels. matplotlib assumes labels of four digits."""

    axis: Any

    def __call__(self) -> Any:
        low, high = sorted(self.axis.get_view_interval())
        transform = self.axis.get_transform().transform
        is_horizontal = self.axis.axis_name == "x"
        length_in_ems = self.axis.get_tick_space() * (3 if is_horizontal else 2)
        locators: list[Locator] = [MaxNLocator(n, steps=[1, 2, 5, 10]) for n in range(7, 1, -1)]
        if self.axis.get_scale() == "log" and high > 10 * low:
            locators = [LogLocator(subs=(1, 3)), *(LogLocator(numticks=n) for n in range(7, 1, -1))]
        candidates = [[x for x in locator.tick_values(low, high) if low <= x <= high] for locator in locators]
        candidates = [ticks for ticks in candidates if len(ticks) > 1] or [[low, high]]
        for ticks in [*candidates, [candidates[0][0], candidates[0][-1]]]:
            label_length = max(len(_format_tick(self.axis, tick)) for tick in ticks)
            min_spacing = 0.65 * label_length + 0.8 if is_horizontal else 2
            if length_in_ems * np.diff(transform(ticks)).min() >= min_spacing * np.ptp(
                transform([low, high])
            ):
                return ticks
        return candidates[-1][:1]


def label_axis(axis: Any, name: object, log: bool = False) -> None:
    """Label a numeric axis. Its ticks have no offset: 2020.5, and never 0.5 beside +2.02e3."""
    if log:
        getattr(axis.axes, f"set_{axis.axis_name}scale")("log", nonpositive="mask")
    axis.set(
        label_text=format_label(name), major_locator=NonOverlappingLocator(), minor_locator=NullLocator()
    )
    axis.set_major_formatter(partial(_format_tick, axis))
