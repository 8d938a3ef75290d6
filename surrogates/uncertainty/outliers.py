"""Finds the few runs that lie far from what all the others predict, as failed or mistyped ones do."""

import numpy as np
import torch
from scipy import special

from surrogates.numerics.neighbors import NeighborIndex
from surrogates.uncertainty.comparison import HeldOutRuns
from surrogates.uncertainty.regression import Regression

MIN_RUNS = 20
NEIGHBOR_COUNT = 10
MIN_RATIO = 6  # of an outlier's residual to the median one: four standard deviations of normal noise
MIN_LOCAL_RATIO = 4  # the same among its neighbors, whose residuals it inflates
PEAK_SCORE = 2  # robust standard deviations above the median, for both of the two nearest neighbors
MIN_EXCESS = 0.5  # robust standard deviations beyond the other runs; some run is always the highest
MAX_SHARE = 0.1  # of the runs; more are a mode or a tail of the output
MIN_ERROR_SHARE = 0.5  # of the squared residuals; outliers that make less do little harm
MAX_LISTED = 20


def find_outliers(regression: Regression, held: HeldOutRuns) -> list[int]:
    """Their rows in the table, in order; none unless they dominate the error."""
    spread = np.median(np.abs(held.y - np.median(held.y))) / special.ndtri(0.75)  # a robust sd
    if len(held.y) < MIN_RUNS or not spread:
        return []
    signed_residuals = held.y - held.get_mean_and_sd(regression)[0]
    residuals = np.abs(signed_residuals)
    suspects = np.flatnonzero(residuals > max(spread, MIN_RATIO * np.median(residuals)))
    if not 0 < len(suspects) <= 2 * MAX_SHARE * len(residuals):
        return []
    neighbors = NeighborIndex(held.x[held.index])
    suspect_rows = torch.as_tensor(suspects, device=held.x.device)
    nearest = neighbors.find_nearest_others(suspect_rows, NEIGHBOR_COUNT).cpu().numpy()
    # At a jump of the output the neighbors have large residuals too, and on a steep peak extreme values.
    is_isolated = residuals[suspects] > MIN_LOCAL_RATIO * np.median(residuals[nearest], axis=1)
    neighbor_excess = np.sign(signed_residuals[suspects])[:, None] * (
        held.y[nearest[:, :2]] - np.median(held.y)
    )
    is_on_peak = neighbor_excess.min(axis=1) > PEAK_SCORE * spread
    outliers = suspects[is_isolated & ~is_on_peak]
    # Values that are common elsewhere in the table, as an epidemic's extinctions are, form a mode.
    ordinary = np.delete(held.y, suspects)
    excess = np.abs(held.y[outliers] - held.y[outliers].clip(ordinary.min(), ordinary.max()))
    if 2 * np.sum(excess < MIN_EXCESS * spread) > len(outliers):
        return []
    dominate = np.sum(residuals[outliers] ** 2) > MIN_ERROR_SHARE * np.sum(residuals**2)
    return (
        sorted(held.rows[outliers].tolist())
        if dominate and len(outliers) <= MAX_SHARE * len(residuals)
        else []
    )


def describe_outliers(output: str, rows: list[int]) -> str:
    listed = ", ".join(map(str, rows[:MAX_LISTED])) + (", ..." if len(rows) > MAX_LISTED else "")
    return (
        f"'{output}' has outliers, which lie far from what the other runs predict and dominate the "
        f"error: {'rows' if len(rows) > 1 else 'row'} {listed} (rows count from 0). If those runs failed, "
        "leave them out and fit again."
    )
