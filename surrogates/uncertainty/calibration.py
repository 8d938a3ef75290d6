"""Calibrates a predictor's variances on its held-out residuals, in three standard parts.

1. A variance function gives their pattern over the inputs. Replicates refine it at their own settings.
2. A conformal scale gives their size, so that 95% intervals hold 95% of new runs.
3. A floor grows with the distance from the runs, where there are no residuals to learn from.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from surrogates.preprocessing.training_data import TrainingData
from surrogates.serialization import serializable
from surrogates.uncertainty.floor import DistanceFloor
from surrogates.uncertainty.predictor import HeldOutMoments, Moments, Predictor
from surrogates.uncertainty.replicate_noise import ReplicateNoise
from surrogates.uncertainty.variance_function import VarianceFunction

LEVEL = 0.95
DOF_GRID = (3, 4, 6, 10, 20, 100)
MAX_REPLICATES = 20  # that one setting counts for, so that a few settings cannot decide alone
MIN_EXPLAINED_SHARE = 0.05  # of the output's variance, for the prediction to serve as a covariate
MIN_RELATIVE_VARIANCE = 1e-4  # of the mean: an expert whose runs are all equal has no variance to rescale
SHRINKAGE_SETTINGS = 30  # at which a GP's variance is shrunk halfway; chosen on benchmarks/scorecard.py
MAX_SHRINKAGE_FACTOR = 10  # so that the variance still vanishes at the runs
# Without replicates, noise this small, in the output's sd, is more likely detail that the predictor missed.
MISFIT_NOISE_SD, MAX_MISFIT_SHARE = 0.01, 0.9
MAX_OPTIMISM = 2  # the most by which tuning is taken to have shrunk the residuals


@serializable("shrinkage")
@dataclass
class Shrinkage:
    """Raises low variances towards their held-out mean, on a log scale.

    From few runs a GP can take noise for signal, and its variance then falls far too fast between them.
    """

    mean_variance: float
    weight: float

    def apply(self, moments: Moments) -> Moments:
        factor = (self.mean_variance / moments.variance.clamp_min(1e-300)) ** self.weight
        variance = moments.variance * factor.clamp(1, MAX_SHRINKAGE_FACTOR)
        return moments._replace(variance=variance + MIN_RELATIVE_VARIANCE * self.mean_variance)


@serializable("variance_calibrator")
@dataclass(eq=False, repr=False)
class VarianceCalibrator:
    shrinkage: Shrinkage  # is applied to the predictor's variance first
    variance_function: VarianceFunction  # then multiplies its variances; it includes the conformal scale
    unit: float  # divides the prediction, as a covariate of that function
    replicate_noise: ReplicateNoise | None
    misfit_share: float  # of the noise, which counts as the error of the mean
    dof: float
    floor: DistanceFloor
    output_variance: float
    run_range: list[float]  # the lowest and the highest run
    is_capped: bool  # no standard deviation among the runs exceeds their range

    @classmethod
    def fit(
        cls, predictor: Predictor, data: TrainingData, held_out: HeldOutMoments
    ) -> tuple["VarianceCalibrator", HeldOutMoments]:
        """The calibrator, and the first of the held-out predictions as it rescales them."""
        rows, moments, tuned_count = held_out
        weight = 1 / (1 + (len(rows) / SHRINKAGE_SETTINGS) ** 2) if predictor.has_posterior else 0.0
        shrinkage = Shrinkage(float(moments.variance.mean()), weight)
        moments = shrinkage.apply(moments)
        function, unit, factors = _fit_variance_function(predictor, data[rows], moments, data.variance)
        rows = rows[: len(factors)]
        moments = Moments(*(part[: len(rows)] for part in moments)).scale_variances(factors)

        scale, dof = _fit_scale(data, HeldOutMoments(rows, moments, tuned_count), predictor.has_posterior)
        function.level *= scale**2
        moments = moments.scale_variances(scale**2)

        calibrator = cls(
            shrinkage=shrinkage,
            variance_function=function,
            unit=unit,
            replicate_noise=None,
            misfit_share=_estimate_misfit_share(data, moments, tuned_count if predictor.has_posterior else 0),
            dof=dof,
            floor=DistanceFloor.fit(predictor, data),
            output_variance=data.variance,
            run_range=[data.runs.y.min(), data.runs.y.max()],
            is_capped=not predictor.has_posterior,
        )
        replicated = data[rows[data.count[rows] > 1]]
        if replicated.scatter.count_nonzero() > 1:
            calibrated = calibrator.calibrate(predictor, replicated.x)
            calibrator.replicate_noise = ReplicateNoise.fit(replicated, calibrated)
        return calibrator, HeldOutMoments(rows, moments)

    def calibrate(self, predictor: Predictor, x: Tensor) -> Moments:
        """The predictor's moments at `x`, with calibrated variances."""
        moments = self.shrinkage.apply(predictor.predict_moments(x))
        covariates = compute_covariates(x, moments, self.unit)
        moments = moments.scale_variances(self.variance_function(predictor.embed(x), covariates))
        if self.replicate_noise:
            moments = self.replicate_noise.adjust(x, moments)
        low, high = self.run_range
        if self.is_capped:
            max_variance = max((high - low) ** 2, self.output_variance)
            moments = moments.scale_variances((max_variance / moments.total_variance).clamp_max(1))
        noise = moments.noise.clamp_min(1e-30 * self.output_variance)

        floor = self.floor.compute_sd(x, predictor.has_posterior)
        if predictor.has_posterior:
            min_variance = floor.square()
        else:
            # Away from the runs a network can swing far, and its variance does not show it.
            anchor = moments.mean.clamp(low, high)
            is_outside = (floor > 0) & (x != x.clamp(0, 1)).any(1)
            if is_outside.any():
                anchor[is_outside] = predictor.predict_mean(x[is_outside].clamp(0, 1)).clamp(low, high)
            min_variance = (floor + (moments.mean - anchor).abs()).square().where(floor > 0, 0) - noise
        misfit = self.misfit_share * noise
        variance = moments.variance.maximum(min_variance) + misfit
        return Moments(moments.mean, variance, noise - misfit, torch.full_like(noise, self.dof))


def compute_covariates(x: Tensor, moments: Moments, unit: float) -> Tensor:
    return torch.column_stack([x, moments.mean / unit, moments.total_variance.log()])


def _fit_variance_function(
    predictor: Predictor, held: TrainingData, moments: Moments, output_variance: float
) -> tuple[VarianceFunction, float, Tensor]:
    """The function, the `unit` of its covariates, and its leave-one-out values."""
    total = moments.total_variance
    squares = ((held.y - moments.mean).square() + held.scatter / held.count) / total
    # Where predictions hardly vary, leaving a setting out is what moves them, which leaks its output.
    prediction_varies = moments.mean.var() > MIN_EXPLAINED_SHARE * output_variance
    # The sign makes the covariate the same for y and -y, since ramps between tied knots are not symmetric.
    sign = -1 if (held.y - held.y.mean()).pow(3).sum() < 0 else 1
    unit = sign * output_variance**0.5 if prediction_varies else math.inf
    covariates = compute_covariates(held.x, moments, unit)
    if not prediction_varies:
        covariates[:, -1] = 0
    # Satterthwaite's degrees of freedom: replicates share the error of the mean, so they count for less.
    noise_share = moments.noise / total / held.count
    dof = 1 / ((moments.variance / total + noise_share).square() + (held.count - 1) * noise_share.square())
    dof = dof.clamp_max(MAX_REPLICATES)
    function, factors = VarianceFunction.fit(predictor.embed(held.x), covariates, squares, dof, held.group)
    return function, unit, factors


def _fit_scale(data: TrainingData, held_out: HeldOutMoments, has_posterior: bool) -> tuple[float, float]:
    """The factor on the standard deviations, and the degrees of freedom of their Student-t."""
    rows, moments, tuned_count = held_out
    index, runs = data.sample_runs(rows, MAX_REPLICATES)
    residuals = data.runs.y[runs] - moments.mean.cpu().numpy()[index]
    variances = moments.total_variance.cpu().numpy().clip(min=1e-300)
    block_count = len(rows) if data.group is None else len(data.group[rows].unique())
    residual_dof: float = max(block_count - 2 * tuned_count, DOF_GRID[0])
    if data.scatter.any():  # by Satterthwaite's rule, replicates add degrees of freedom for their share
        share = min(data.replicate_variance / np.mean(residuals**2), 1)
        pooled_dof = 1 / ((1 - share) ** 2 / residual_dof + share**2 / float((data.count - 1).sum()))
        residual_dof = max(residual_dof, pooled_dof)  # a few replicates take nothing from the residuals
    scale, dof = _fit_conformal_scale(residuals / np.sqrt(variances[index]), max(residual_dof, DOF_GRID[0]))

    # Tuning on the held-out runs has shrunk their residuals, by about Akaike's 1 + 2 p / n.
    # With groups, some parameters rest on every run and some on the groups.
    run_count = float(data.count.sum())
    tuned_share = tuned_count / (run_count if data.group is None else math.sqrt(run_count * block_count))
    optimism = 2 * tuned_share
    if has_posterior:  # up to twice that where the error is the GP's own, since its kernel was chosen on it
        optimism *= 1 + float((moments.variance.cpu().numpy() / variances).mean())
    scale *= min(1 + optimism, MAX_OPTIMISM)
    # With about as many parameters or inputs as runs, residuals no longer show what was learned.
    min_variance = min(2 * max(tuned_share, data.x.shape[1] / len(data)) - 1, 1) * data.variance
    return max(scale, math.sqrt(max(min_variance, 0) / variances.mean())), dof


def _fit_conformal_scale(scores: np.ndarray, residual_dof: float) -> tuple[float, float]:
    """The standard deviation and the degrees of freedom of a Student-t for some standardized residuals."""
    corrected_level = min(LEVEL * (1 + 1 / len(scores)), 1)
    conformal = np.quantile(np.abs(scores), corrected_level)
    # The conformal quantile of few residuals is noisy, so it is kept above that of normal theory.
    half_width = max(conformal, special.stdtrit(residual_dof, (1 + LEVEL) / 2))
    # Of the Student-t distributions with that interval, take the likeliest.
    dofs = np.minimum(DOF_GRID, residual_dof)
    scales = half_width / special.stdtrit(dofs, (1 + LEVEL) / 2)
    best = stats.t.logpdf(scores[:, None], dofs, scale=scales).sum(axis=0).argmax()
    return float(scales[best] * np.sqrt(dofs[best] / (dofs[best] - 2))), float(dofs[best])


def _estimate_misfit_share(data: TrainingData, held_out: Moments, tuned_count: float) -> float:
    # A posterior takes its p hyperparameters as known, but fitting them adds about p / n of the noise.
    of_tuning = tuned_count / (tuned_count + float(data.count.sum()))
    if data.scatter.any():
        return of_tuning
    ratio = MISFIT_NOISE_SD**2 * data.variance / float(held_out.noise.mean().clamp_min(1e-300))
    return max(MAX_MISFIT_SHARE * min(ratio, 1) ** 2, of_tuning)
