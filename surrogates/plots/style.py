"""The style of every figure: colors, fonts and axes."""

import re
from typing import Any

import matplotlib.pyplot as plt
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.font_manager import get_font_names

# Okabe and Ito's palette, which color-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GRAY, BLACK = COLORS = (
    "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#666666", "#000000",
)  # fmt: skip

# matplotlib's font has no Chinese, Japanese or Korean, and it warns of a fallback that is not installed.
CJK = re.compile(r"Noto Sans CJK|WenQuanYi|Microsoft YaHei|Malgun Gothic|Hiragino Sans|Arial Unicode MS")
FONTS = ["sans-serif", *sorted(filter(CJK.match, get_font_names()))]

STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "figure.dpi": 90,
    "figure.figsize": (6.4, 3.6),
    "font.family": FONTS,
    "image.cmap": "viridis",
    "legend.frameon": False,
}


def use_style() -> None:
    """Draw all later figures in this style, as the notebooks do."""
    plt.rcParams.update(STYLE)


def ensure_axes(ax: Axes | None, size: tuple[float, float] | None = None) -> Axes:
    """The caller's axes, or those of a new figure."""
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax
