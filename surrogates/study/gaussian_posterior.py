"""The joint posterior of the inputs and the curve, where a curve is its principal components plus an error.

The error is normal, with the covariance of the held-out residuals as a few factors and a diagonal:

    Σ = τ² (L Lᵀ + D)

The steps that were not observed then drop out of the likelihood, and have a normal conditional distribution.
Σ is taken at the inputs that match best. Were it to follow the inputs, a long curve would turn every small
error in the variances into evidence. τ ≥ 1 is unknown, for a curve that is predicted worse than most.

The surrogate's own error changes with the inputs, so inputs that have no effect could be chosen to fit it.
The likelihood therefore allows it any correlation, as it does a discrepancy.
"""

import numpy as np
from numpy.random import Generator
from scipy import stats
from sklearn.utils.extmath import randomized_svd

from surrogates.models.curves.selection import is_noisy
from surrogates.study.curve_likelihood import CurveLikelihood
from surrogates.study.parameter_space import Floats, sample_sobol
from surrogates.study.smc import INFEASIBLE_PENALTY, CostFunction, resample_indices, sample_tempered
from surrogates.uncertainty.families import MIN_DOF

PRIOR_SAMPLE_SIZE = 4096
BEST_MATCH_COUNT = 16  # prior draws, over which the variances are averaged
MAX_FACTORS = 16
MIN_UNIQUE_VARIANCE = 0.01  # of a standardized residual
MIN_STEP_VARIANCE = 1e-4  # relative to the mean over the steps
MAX_MEAN_SQUARE = 25  # of the standardized residuals at the best match. A few percent of runs reach 9.


class GaussianPosterior:
    """A point of the unit cube has the inputs, then the prior quantiles of τ and of the dispersion."""

    def __init__(
        self, likelihood: CurveLikelihood, constraint: CostFunction, sample_size: int, rng: Generator
    ):
        self._likelihood = likelihood
        self._basis = likelihood.curves.basis_
        domain = likelihood.domain
        input_count = len(domain.space)
        points = sample_sobol(PRIOR_SAMPLE_SIZE, input_count + 2, rng)

        distances = np.square(self._predict_curves(points)[:, likelihood.steps] - likelihood.observed).sum(1)
        best_matches = domain.space.from_unit(points[np.argsort(distances)[:BEST_MATCH_COUNT], :input_count])
        forecast = likelihood.curves.forecast_by_components(domain.complete_inputs(best_matches))
        self._sds = np.sqrt(forecast.variance.mean(0))
        loadings, unique_variance = _fit_factors(self._basis.standardized_residuals, rng)
        self._loadings = self._sds[:, None] * loadings
        # At a step that is constant in the runs, the residuals are rounding errors.
        self._unique_variances = self._sds**2 * unique_variance + MIN_STEP_VARIANCE * np.mean(self._sds**2)

        if not is_noisy(self._basis):
            error_variances = self._sds**2
        elif domain.separates_noise(domain.outputs[0]):
            error_variances = domain.estimate_step_variances(best_matches)[0].mean(0)
        else:
            error_variances = np.zeros_like(self._sds)
        self._error_bounds = len(likelihood.steps) * error_variances[likelihood.steps]

        def compute_cost(points: Floats) -> Floats:
            return self._compute_cost(points) + INFEASIBLE_PENALTY * constraint(points[:, :input_count])

        points, weights, _ = sample_tempered(
            compute_cost, (points, compute_cost(points)), 1, rng, is_quick=True
        )
        self.points = points[resample_indices(weights, sample_size, rng)]
        residuals = self._compute_residuals(self.points[:64])
        variances = (self._sds**2 + self._unique_variances)[likelihood.steps]
        variances = variances + self._compute_noise_variances(self.points[:64])
        self.is_mismatched = bool(np.mean(residuals**2 / variances, axis=1).min() > MAX_MEAN_SQUARE)

    def _predict_curves(self, points: Floats, scenario: dict | None = None) -> Floats:
        return self._basis.compute_mean(self._likelihood.encode_points(points, scenario)[1])

    def _compute_residuals(self, points: Floats) -> Floats:
        likelihood = self._likelihood
        predictions = self._predict_curves(points)[:, likelihood.steps]
        return likelihood.noise.from_unit(points[:, -1:]).compute_residuals(likelihood.observed, predictions)

    def _compute_noise_variances(self, points: Floats) -> Floats:
        noise = self._likelihood.noise.from_unit(points[:, -1:])
        return self._likelihood.error_variances + noise.compute_variance(self._likelihood.observed)

    def _compute_cost(self, points: Floats) -> Floats:
        """The negative log likelihood."""
        likelihood = self._likelihood
        residuals = self._compute_residuals(points)
        inflation = _compute_inflation(points)
        noise_variances = self._compute_noise_variances(points) + inflation * self._error_bounds
        solution, log_determinant = self._solve(residuals, noise_variances, inflation)
        correction = likelihood.noise.from_unit(points[:, -1:]).compute_log_correction(likelihood.observed)
        return np.sum(residuals * solution / 2 - correction, axis=1) + log_determinant / 2

    def _solve(self, residuals: Floats, noise_variances: Floats, inflation: Floats) -> tuple[Floats, Floats]:
        """C⁻¹ residuals and log |C|, by Woodbury's identity. C is Σ at the observed steps, plus the noise."""
        steps = self._likelihood.steps
        loadings = self._loadings[steps]
        factor_count = loadings.shape[1]
        diagonal = inflation * self._unique_variances[steps] + noise_variances
        outer_products = (loadings[:, :, None] * loadings[:, None]).reshape(len(steps), -1)
        capacitance = (inflation / diagonal @ outer_products).reshape(-1, factor_count, factor_count)
        capacitance += np.eye(factor_count)
        projections = inflation * (residuals / diagonal @ loadings)
        factors = np.linalg.solve(capacitance, projections[..., None])[..., 0]
        log_determinant = np.log(diagonal).sum(1) + np.linalg.slogdet(capacitance)[1]
        return (residuals - factors @ loadings.T) / diagonal, log_determinant

    def sample_curves(self, n: int, scenario: dict, rng: Generator) -> Floats:
        """By Matheron's rule: draw a curve, and correct it by the kriged difference from the observations."""
        steps = self._likelihood.steps
        points = self.points[np.resize(rng.permutation(len(self.points)), n)]
        inflation = _compute_inflation(points)
        errors = np.sqrt(inflation) * self._sds * self._basis.sample_normal_errors(n, rng)
        noise_variances = self._compute_noise_variances(points)
        noise = np.sqrt(noise_variances) * rng.normal(size=(n, len(steps)))
        differences = self._compute_residuals(points) - errors[:, steps] - noise
        solution = inflation * self._solve(differences, noise_variances, inflation)[0]
        errors += solution @ self._loadings[steps] @ self._loadings.T
        errors[:, steps] += solution * self._unique_variances[steps]
        means = self._predict_curves(points)
        if scenario:
            means[:, steps[-1] + 1 :] = self._predict_curves(points, scenario)[:, steps[-1] + 1 :]
        return self._basis.restrict(means + errors)


def _compute_inflation(points: Floats) -> Floats:
    """τ², whose prior is the scale of a Student-t with unit variance, raised to at least 1."""
    return np.maximum((MIN_DOF - 2) / stats.chi2.isf(points[:, -2:-1].clip(max=1 - 1e-12), MIN_DOF), 1)


def _fit_factors(residuals: Floats, rng: Generator) -> tuple[Floats, float]:
    """The loadings and the unique variance, by probabilistic principal components.

    Half the runs give the axes and the others the variances, which few runs would else overstate (Lam, 2016).
    """
    first, second = np.array_split(rng.permutation(residuals), 2)
    step_count = residuals.shape[1]
    axes = randomized_svd(first, min(MAX_FACTORS, *first.shape), random_state=0)[2]
    variances = np.mean((second @ axes.T) ** 2, axis=0)
    remainder = (np.mean(second**2) * step_count - variances.sum()) / max(step_count - len(axes), 1)
    # The last axis bounds those left out, whose variance a smooth residual does not spread evenly.
    unique_variance = max(remainder, variances[-1], MIN_UNIQUE_VARIANCE)
    return axes.T * np.sqrt((variances - unique_variance).clip(min=0)), unique_variance
