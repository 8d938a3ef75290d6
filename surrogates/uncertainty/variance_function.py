"""How the size of errors varies over the inputs, learned from squared residuals.

log(variance) is a sum of piecewise linear functions: one of each covariate, and one of the mean squared
residual nearby. Each function is shrunk to zero unless the data give evidence for it.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from surrogates.numerics.chunking import map_chunks
from surrogates.numerics.neighbors import NeighborIndex, compute_taper_weights, jitter_points
from surrogates.numerics.parallel import run_on_one_thread
from surrogates.serialization import serializable

NEIGHBOR_COUNT = 24  # whose mean square is accurate to about a third
MAX_NEIGHBOR_POINTS = 20_000
MAX_REGRESSION_ROWS = 6_000
KNOT_QUANTILES = (0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1)
MIN_RAMP_WIDTH = 0.02  # covariates are of order one; a steeper ramp could pick up a setting's own output
MIN_WEIGHT_PER_COVARIATE = 10  # the usual rule for a regression
STEP_COUNT = 15  # the penalties settle within this many
INITIAL_PENALTY = 16.0
EVIDENCE_FACTOR = 1.5  # times MacKay's penalty, since one covariate among many finds some evidence in noise
MIN_RELATIVE_SQUARE = 1e-4  # beside runs that are predicted exactly, any residual would be an outlier


def compute_ramps(covariates: Tensor, knots: Tensor) -> Tensor:
    """For each covariate, lines that rise from 0 to 1 between two knots and are flat elsewhere."""
    widths = knots.diff().clamp_min(MIN_RAMP_WIDTH)
    return (covariates[:, :, None] - knots[:, :-1]).div_(widths).clamp_(0, 1)


def fit_gamma_regression(features: Tensor, sizes: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Coefficients b with E[sizes] proportional to exp(features · b), and the leave-one-out features · b.

    `features` has the shape (rows, covariates, ramps). MacKay's evidence rule sets each covariate's ridge.
    """
    row_count, covariate_count, ramp_count = features.shape
    coefficients = features.new_zeros(covariate_count * ramp_count)
    if weights.sum() < MIN_WEIGHT_PER_COVARIATE * covariate_count:
        return coefficients, torch.zeros_like(sizes)
    features = features.flatten(1)
    centered = features - weights @ features / weights.sum()
    gram = centered.T @ (centered * weights[:, None])  # the same at every step, which makes steps cheap
    penalties = features.new_full((covariate_count,), INITIAL_PENALTY)
    ratios = sizes  # over their fitted values
    for _ in range(STEP_COUNT):
        residuals = ratios / (weights @ ratios / weights.sum()) - 1
        dispersion = (weights @ residuals.square() / row_count).clamp_min(1)
        ridge = dispersion * penalties.repeat_interleave(ramp_count)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(gram + ridge.diag()).L)
        step = inverse @ (centered.T @ (weights * residuals) - ridge * coefficients)
        change = centered @ step
        damping = change.abs().max().clamp_min(1)
        coefficients = coefficients + step / damping
        ratios = ratios / (change / damping).exp()
        effective_counts = (1 - ridge * inverse.diagonal()).view(covariate_count, -1).sum(1)
        squared_norms = coefficients.view(covariate_count, -1).square().sum(1)
        penalties = (EVIDENCE_FACTOR * effective_counts / squared_norms.clamp_min(1e-12)).clamp(1, 1e7)
    leverage = (weights * (centered @ inverse * centered).sum(1)).clamp_max(0.5)
    return coefficients, features @ coefficients - (residuals * leverage / (1 - leverage)).clamp_max(1)


@serializable("variance_function")
@dataclass(eq=False, repr=False)
class VarianceFunction:
    """A continuous, positive function of the inputs that follows some squared residuals."""

    points: Tensor
    squares: Tensor  # at those points, relative to their mean
    knots: Tensor
    coefficients: Tensor
    level: float

    @classmethod
    def fit(
        cls, points: Tensor, covariates: Tensor, squares: Tensor, dof: Tensor, groups: Tensor | None = None
    ) -> tuple["VarianceFunction", Tensor]:
        """The function, and its leave-one-out values at the first rows.

        Rows must come in random order. `dof` is the degrees of freedom behind each square.
        """
        points = jitter_points(points[:MAX_NEIGHBOR_POINTS], per_row=True)
        squares = squares[:MAX_NEIGHBOR_POINTS]
        groups = None if groups is None else groups[:MAX_NEIGHBOR_POINTS]
        mean_square = float(squares.mean().clamp_min(1e-200))
        function = cls(points, squares / mean_square + MIN_RELATIVE_SQUARE, points[:0], points[:0], 0.0)

        rows = torch.arange(min(len(points), MAX_REGRESSION_ROWS), device=points.device)
        nearest = function.neighbors.find_nearest_others(rows, NEIGHBOR_COUNT + 1, groups=groups)
        # Two close settings predict each other, so the nearest residual would leak a row's own.
        nearest = nearest[:, 1:] if nearest.shape[1] > 1 else nearest
        covariates = function._add_local_covariate(points[rows], covariates[rows], nearest)
        function.knots = covariates.quantile(points.new_tensor(KNOT_QUANTILES), dim=0).T

        # Regressing sizes, not squares, keeps a few outliers from steering the fit.
        # A size's weight is its squared mean over its variance, which for a chi distribution is about this.
        squares, dof = function.squares[rows], dof[rows]
        weights = 2 * dof - 0.25
        if groups is not None:  # a group's errors are strongly correlated, so it counts once
            weights = weights / groups[rows].bincount()[groups[rows]]
        features = compute_ramps(covariates, function.knots)
        coefficients, log_sizes = run_on_one_thread(
            partial(fit_gamma_regression, features, squares.sqrt(), weights)
        )
        function.coefficients = 2 * coefficients
        pattern = (2 * log_sizes).exp()
        function.level = mean_square * max(float((squares / pattern) @ dof / dof.sum()), 1e-6)
        return function, function.level * pattern

    @cached_property
    def neighbors(self) -> NeighborIndex:
        return NeighborIndex(self.points)

    def _add_local_covariate(self, points: Tensor, covariates: Tensor, nearest: Tensor) -> Tensor:
        """The covariates, and one more: the log of the mean square nearby."""
        weights = compute_taper_weights(self.neighbors.compute_squared_distances(points, nearest)).square()
        local = (weights * self.squares[nearest[:, :-1]]).sum(1) / weights.sum(1).clamp_min(1e-200)
        return torch.column_stack([covariates, (local + 1e-8).log()])

    def __call__(self, points: Tensor, covariates: Tensor) -> Tensor:
        nearest = self.neighbors.find_nearest(points, NEIGHBOR_COUNT + 1)
        covariates = self._add_local_covariate(points, covariates, nearest)

        def compute_log(chunk: Tensor) -> Tensor:
            return compute_ramps(chunk, self.knots).flatten(1) @ self.coefficients

        return self.level * map_chunks(compute_log, self.knots.numel(), covariates).exp()
