"""Curves as a mean plus principal components, and the distribution of what a prediction of them misses.

The variance at a step is that of the predicted scores and of the truncation, times a local factor: the mean
squared standardized residual of the held-out runs with the nearest scores.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import stats
from scipy.spatial import KDTree

from surrogates.uncertainty.families import StudentT
from surrogates.uncertainty.predictor import NORMAL_DOF
from surrogates.uncertainty.support import Support, find_value_type, propose_bounds

NEIGHBOR_COUNT = 50  # enough to estimate a variance to a fifth, and few enough to be local
MIN_VARIANCE_FACTOR = 1e-4  # for a step at which all runs agree
DOF_CANDIDATES = 3.0, 4.0, 6.0, 10.0, 20.0, NORMAL_DOF
MAX_STORED_CURVES = 2000
MAX_SAMPLED_VALUES = 20_000


@dataclass(eq=False, repr=False)
class CurveBasis:
    """The principal components, and a sample of the runs with their held-out scores.

    A model file stores each field as the array `curve_<field>`.
    """

    mean: np.ndarray
    components: np.ndarray
    residual_variance: np.ndarray  # of the truncation error, at each step
    curves: np.ndarray
    sites: np.ndarray  # the setting of each of `curves`, as a row of the model's `sites_`
    scores: np.ndarray  # the held-out predictions for `curves`
    sds: np.ndarray  # of those predictions
    variance_factors: np.ndarray  # near each of `curves`, at each step
    is_formula: bool  # the prediction is the clipped sum of the components, and not the distribution's mean
    bounds: Support

    @classmethod
    def fit(
        cls,
        curves: np.ndarray,
        setting_index: np.ndarray,
        components: np.ndarray,
        predictions: np.ndarray,
        sds: np.ndarray,
        declared: Support,
        is_formula: bool,
    ) -> Self:
        """`predictions` and `sds` are of each run's scores, and NaN for a run that was not held out."""
        mean = curves.mean(0)
        all_scores = (curves - mean) @ components.T

        # 1. Take a systematic sample of the held-out runs.
        rows = np.flatnonzero(np.isfinite(predictions).all(1))
        rows = rows[np.lexsort([all_scores[rows, 0], setting_index[rows]])]
        rows = rows[:: 1 + (len(rows) - 1) // MAX_STORED_CURVES]
        scores = all_scores[rows]
        predictions = predictions[rows]
        sds = sds[rows].clip(min=1e-100)

        # 2. A training curve's truncation error is smaller than a new curve's by the factor 1 - leverage.
        leverage = (scores**2 / (all_scores**2).sum(0).clip(1e-300)).sum(1, keepdims=True) + 1 / len(curves)
        projections = mean + scores @ components
        truncation_errors = (curves[rows] - projections) / (1 - leverage.clip(max=0.9))

        # 3. Tuning biases held-out errors low, which the sds correct. Standardize by sds without that
        # correction, so that the rescaled residuals receive it.
        error_ratios = np.quantile(np.abs(scores - predictions) / sds, 0.95, axis=0) / 1.96
        sds = sds * np.average(error_ratios, weights=(sds**2).mean(0)).clip(0.5, 1)
        residual_variance = (truncation_errors**2).mean(0)
        sample = projections + truncation_errors
        sites = setting_index[rows]
        basis = cls(
            mean,
            components,
            residual_variance,
            sample,
            sites,
            predictions,
            sds,
            np.ones(1),
            is_formula,
            Support(),
        )

        # 4. Infer bounds from a normal approximation at a sample of the runs' steps.
        means = basis.compute_mean(predictions).ravel()
        variances = basis.compute_scale(sds).ravel() ** 2
        stride = 1 + len(means) // MAX_SAMPLED_VALUES
        normal = StudentT(means, variances, variances, np.full(len(means), NORMAL_DOF))[::stride]
        bounds = find_value_type(curves, declared).with_bounds(**propose_bounds(curves, normal))
        basis = replace(basis, curves=bounds.clip(basis.curves), bounds=bounds)
        basis.variance_factors = basis._local_sums / (basis._neighbor_count + 1)
        return basis

    def compute_mean(self, scores: np.ndarray) -> np.ndarray:
        return self.bounds.clip(self.mean + scores @ self.components)

    def compute_scale(self, sds: np.ndarray) -> np.ndarray:
        """A run's sd at each step, if its scores were independent."""
        return np.sqrt(sds**2 @ self.components**2 + self.residual_variance + 1e-200)

    def predict_variance(self, scores: np.ndarray, sds: np.ndarray) -> np.ndarray:
        """Of a new run at each step, from the predictions of its scores."""
        nearest_indices = self._score_tree.query(scores)[1]
        return self.compute_scale(sds) ** 2 * self.variance_factors[nearest_indices]

    @cached_property
    def held_out_variances(self) -> np.ndarray:
        """`predict_variance` for each of `curves`, without its own residual."""
        sums = (self._local_sums - self._scaled_squares).clip(min=MIN_VARIANCE_FACTOR)
        return self.compute_scale(self.sds) ** 2 * sums / self._neighbor_count

    @cached_property
    def standardized_residuals(self) -> np.ndarray:
        """Of `curves`, with a mean square of 1 at each step. Their products give the steps' correlation."""
        residuals = (self.curves - self.compute_mean(self.scores)) / np.sqrt(self.held_out_variances)
        return residuals / np.sqrt(np.mean(residuals**2, axis=0)).clip(min=1e-150)

    @cached_property
    def dof(self) -> float:
        """The degrees of freedom of the Student-t that fits the standardized residuals best."""
        residuals = self.standardized_residuals.ravel()
        residuals = residuals[:: 1 + len(residuals) // MAX_SAMPLED_VALUES]
        scores = [stats.t.logpdf(residuals, dof, scale=np.sqrt(1 - 2 / dof)).sum() for dof in DOF_CANDIDATES]
        return DOF_CANDIDATES[np.argmax(scores)]

    def sample_normal_errors(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Rows with unit variances, and the residuals' correlation."""
        return rng.normal(size=(count, len(self._correlation_root))) @ self._correlation_root

    def sample_errors(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The same, as a multivariate Student-t."""
        normal = self.sample_normal_errors(count, rng)
        return normal * np.sqrt((self.dof - 2) / rng.chisquare(self.dof, (count, 1)))

    def restrict(self, curves: np.ndarray) -> np.ndarray:
        """Rounded if the runs are whole numbers, and within their bounds."""
        return self.bounds.clip(curves.round() + 0.0 if self.bounds.whole else curves)

    @property
    def _neighbor_count(self) -> int:
        return min(NEIGHBOR_COUNT, len(self.scores))

    @cached_property
    def _correlation_root(self) -> np.ndarray:
        return np.linalg.qr(self.standardized_residuals, mode="r") / np.sqrt(len(self.curves))

    @cached_property
    def _score_tree(self) -> KDTree:
        return KDTree(self.scores)

    @cached_property
    def _scaled_squares(self) -> np.ndarray:
        return ((self.curves - self.compute_mean(self.scores)) / self.compute_scale(self.sds)) ** 2

    @cached_property
    def _local_sums(self) -> np.ndarray:
        """Of `_scaled_squares`, over each run's neighbors and one imaginary run with the average values."""
        neighbor_indices = self._score_tree.query(self.scores, 1 + np.arange(self._neighbor_count))[1]
        sums = sum(self._scaled_squares[column] for column in neighbor_indices.T)
        return sums + self._scaled_squares.mean(0).clip(min=MIN_VARIANCE_FACTOR)
