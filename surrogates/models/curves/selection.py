"""Chooses between principal components and a transition model, by how they draw held-out curves."""

import numpy as np

from surrogates.models.curves.components import CurveBasis
from surrogates.models.curves.network import MEMBER_COUNT
from surrogates.models.curves.transition import TransitionModel, select_held_out_runs
from surrogates.uncertainty.distribution import CRPS_LEVELS, compute_crps

# A transition model is not tried with fewer steps or settings, or a smaller relative error of the components.
MIN_STEPS = 4
MIN_SETTINGS = 2 * MEMBER_COUNT
MIN_RELATIVE_ERROR = 0.02
DRAW_COUNT = 32


def is_noisy(basis: CurveBasis) -> bool:
    """Whether the curves leave a transition model enough to learn."""
    if basis.curves.shape[1] < MIN_STEPS or len(np.unique(basis.sites)) < MIN_SETTINGS:
        return False
    squared_errors = np.mean((basis.curves - basis.compute_mean(basis.scores)) ** 2, axis=0)
    variances = basis.curves.var(0)
    varies = variances > (1e-12 * np.abs(basis.curves).max()) ** 2  # by more than rounding
    return bool(varies.any() and np.mean(squared_errors[varies] / variances[varies]) > MIN_RELATIVE_ERROR**2)


def is_transition_model_better(model: TransitionModel, x: np.ndarray, folds: np.ndarray) -> bool:
    """`x` and `folds` have a row for each of the basis's curves."""
    basis = model.encoding.basis
    rng = np.random.default_rng(0)
    rows = select_held_out_runs(folds, rng)
    repeated = rows.repeat(DRAW_COUNT, axis=1)
    uniforms = rng.random((model.step_count, 2, *repeated.shape), np.float32)
    simulated = model.simulate(x[repeated], basis.scores[repeated], uniforms)

    repeated = repeated.ravel()
    errors = np.sqrt(basis.held_out_variances[repeated]) * basis.sample_errors(len(repeated), rng)
    composed = basis.restrict(basis.compute_mean(basis.scores[repeated]) + errors)

    actual = basis.restrict(basis.curves[rows.ravel()])
    transition_scores = _score_draws(simulated.reshape(rows.size, DRAW_COUNT, -1), actual)
    component_scores = _score_draws(composed.reshape(rows.size, DRAW_COUNT, -1), actual)
    # A summary that is constant in the runs has scores of rounding size, which must not count.
    scale = np.maximum(transition_scores, component_scores).clip(min=1e-9 * component_scores.max())
    return bool(np.mean((component_scores - transition_scores) / scale) > 0)


def _score_draws(draws: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """The mean CRPS of each summary. `draws` is shaped (runs, draws, steps)."""
    ranks = (CRPS_LEVELS * draws.shape[1]).astype(int)
    scores = []
    pooled = np.sort(actual, axis=None)
    for drawn, observed in zip(
        _summarize_curves(draws, pooled), _summarize_curves(actual, pooled), strict=True
    ):
        quantiles = np.sort(np.moveaxis(drawn, 1, -1))[..., ranks]
        scores.append(compute_crps(quantiles, observed).mean())
    return np.array(scores)


def _summarize_curves(curves: np.ndarray, pooled: np.ndarray) -> list[np.ndarray]:
    """The steps, their ranks in `pooled`, and each curve's range, total and total variation.

    Where the values span decades, only the ranks show the errors of the small ones.
    """
    ranks = np.searchsorted(pooled, curves) + np.searchsorted(pooled, curves, side="right")
    return [
        curves,
        ranks / len(pooled),
        np.ptp(curves, axis=-1),
        curves.sum(-1),
        np.abs(np.diff(curves)).sum(-1),
    ]
