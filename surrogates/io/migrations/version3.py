"""Turns the arrays of a model file of version 3 into those of version 4, which differ only for curves.

Version 3 drew a curve from the 50 held-out runs with the nearest scores, each shifted to the query. Version 4
stores the variance that this gave at each run, and the setting of each run.
"""

import json

import numpy as np
from scipy import stats
from scipy.spatial import KDTree

from surrogates.serialization import Arrays, select_prefixed

ANALOG_COUNT = 50


def upgrade(arrays: Arrays) -> Arrays:
    upgraded = dict(arrays)
    for name in arrays:
        if name.endswith("curve_scores"):
            prefix = name.removesuffix("curve_scores")
            part = select_prefixed(arrays, prefix)
            upgraded[f"{prefix}curve_is_formula"] = np.array(True)
            upgraded[f"{prefix}curve_sites"] = _find_sites(part)
            upgraded[f"{prefix}curve_variance_factors"] = _compute_variance_factors(
                select_prefixed(part, "curve_")
            )
    return upgraded


def _find_sites(arrays: Arrays) -> np.ndarray:
    """A stored curve's first score is a copy of the held-out prediction at its setting."""
    held_out = json.loads(arrays["state"].tobytes())["outputs"][0]["regression"]["held_out"]
    predictions, sites = (arrays[held_out[key]["array"]] for key in ("mean", "site"))
    return sites[KDTree(predictions[:, None]).query(arrays["curve_scores"][:, :1])[1]]


def _compute_variance_factors(state: Arrays) -> np.ndarray:
    curves = state["curves"]
    scores = state["scores"]
    low, high, _ = state["bounds"]
    means = (state["mean"] + scores @ state["components"]).clip(low, high)
    scales = np.sqrt(state["sds"] ** 2 @ state["components"] ** 2 + state["residual_variance"] + 1e-200)
    residuals = (curves - means) / scales
    # A run at the lower bound stayed there.
    weights = np.ones((len(curves), 1))
    if np.isfinite(low):
        actual, expected = (np.sum(part - low, axis=1, keepdims=True) + 1e-200 for part in (curves, means))
        weights = np.minimum(2 * actual / expected, 1)
    analog_indices = KDTree(scores).query(scores, 1 + np.arange(min(ANALOG_COUNT, len(scores))))[1]
    squares = np.zeros(curves.shape)
    for rows in analog_indices.T:
        shifted = curves[rows] + weights[rows] * (means + scales * residuals[rows] - curves[rows])
        squares += ((shifted.clip(low, high) - means) / scales) ** 2
    factors = squares / analog_indices.shape[1] + ANALOG_COUNT**-2
    return factors / _compute_clipped_share(np.minimum(means - low, high - means) / scales / np.sqrt(factors))


def _compute_clipped_share(distances: np.ndarray) -> np.ndarray:
    """The share of a normal variance that a bound leaves. `distances` to it are in sds after clipping."""
    z = np.linspace(0, 8, 200)
    first_moments = stats.norm.pdf(z) - z * stats.norm.sf(z)
    shares = stats.norm.cdf(z) - z * first_moments - first_moments**2
    return np.interp(distances, z / np.sqrt(shares), shares)
