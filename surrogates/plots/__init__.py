"""Figures. Each function takes and returns matplotlib axes."""

from surrogates.plots.diagnostics import (
    plot_coverage,
    plot_curves,
    plot_predicted,
    plot_ranking,
    plot_residuals,
    plot_slice,
    plot_surface,
)
from surrogates.plots.style import use_style

__all__ = [
    "plot_coverage",
    "plot_curves",
    "plot_predicted",
    "plot_ranking",
    "plot_residuals",
    "plot_slice",
    "plot_surface",
    "use_style",
]
