"""Evaluates the calibrations and mixtures in files of versions 1 and 2, which no new fit makes.

Their formulas and constants are part of those formats, and must not change.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special
from torch import Tensor

from surrogates.preprocessing.region import Region
from surrogates.serialization import serializable
from surrogates.uncertainty.calibration import compute_covariates
from surrogates.uncertainty.distribution import PredictiveDistribution
from surrogates.uncertainty.families import MAX_LOG, Empirical, Mixture, PointMass
from surrogates.uncertainty.output_model import OutputModel
from surrogates.uncertainty.predictor import Moments, Predictor
from surrogates.uncertainty.quantile_table import NODE_LEVELS, interpolate
from surrogates.uncertainty.regression import ConditionalModel, Regression
from surrogates.uncertainty.support import Support
from surrogates.uncertainty.variance_function import VarianceFunction

NORMAL_WIDTHS = np.array([0.3, 0.67, 1.0, 1.5, 1.96, 2.6])  # for which a calibrator has its own `widths`
SKEW_SCORES = np.linspace(-6, 6, 61)


@serializable("version2_calibrator")
@dataclass(eq=False, repr=False)
class Version2Calibrator:
    factor: VarianceFunction
    widths: Tensor
    dof: float
    output_variance: float
    unit: float
    region: Region
    extrapolation: dict[str, Any] | None
    misfit: float = 0.0
    floor: float = 0.0

    def calibrate(self, predictor: Predictor, x: Tensor) -> Moments:
        raw = predictor.predict_moments(x)
        raw = raw._replace(variance=raw.variance + self.floor)
        scaled = raw.scale_variances(self.factor(predictor.embed(x), compute_covariates(x, raw, self.unit)))
        outside = -(-(x - x.clamp(0, 1)).square().sum(1).square()).expm1()
        noise = scaled.noise.clamp_min(1e-30 * self.output_variance)
        variance = scaled.variance.maximum(outside * self.output_variance) + self.misfit * noise
        moments = Moments(raw.mean, variance, (1 - self.misfit) * noise, raw.dof.clamp_max(self.dof))
        return (
            self._apply_floor(predictor, x, moments, **self.extrapolation) if self.extrapolation else moments
        )

    def _apply_floor(
        self,
        predictor: Predictor,
        x: Tensor,
        moments: Moments,
        low: float,
        high: float,
        sd: float,
        **sds: Any,
    ) -> Moments:
        region = self.region
        numeric = region.select_numeric(x)
        gaps, depths = region.locate_between_breaks(numeric)
        hole = region.compute_hole_depth(numeric)
        off_design = region.compute_structure_distance(numeric)
        floor = (depths * (0.7 * sd * gaps**3).hypot(sds["interpolation_sd"])).square().sum(1)
        floor += (0.7 * sd * (3 * hole).clamp_max(1) ** 3).square()
        if predictor.has_posterior:
            return moments._replace(variance=moments.variance.maximum(floor + (5 * sd * off_design).square()))
        floor += (5 * sds["isolated_sd"] * hole).square()
        ceiling = max(high - low, sd) ** 2
        moments = moments.scale_variances((ceiling / moments.total_variance).clamp_max(1))
        floor = floor.clamp_max(ceiling) + (moments.mean - moments.mean.clamp(low, high)).square() * (
            floor > 0
        )
        distance = region.compute_range_excess(numeric) + off_design
        if distance.any():
            projected = x.clamp(0, 1)
            offsets = region.select_numeric(projected) - region.center
            projected[:, region.inputs.numeric] -= offsets @ region.ties @ region.ties.T
            change = (moments.mean - predictor.predict_mean(projected)).abs()
            floor += (change + 5 * sd * distance.clamp_max(1)).square() * (distance > 0)
        return moments._replace(variance=moments.variance.maximum(floor - moments.noise))


@serializable("version2_regression")
@dataclass(eq=False, repr=False)
class Version2Regression(Regression):
    calibrator: Any
    skew: list[Tensor] | None = None  # some predictions, and the standardized quantiles of a run at each

    @property
    def extrapolation(self) -> dict[str, Any]:
        return self.calibrator.extrapolation

    def predict_distribution(
        self, x: Tensor, support: Support, settings: Any = None, max_variance: float = np.inf
    ) -> PredictiveDistribution:
        center, variance, noise, dof = _predict_moments(self, x, support, max_variance)
        sd = np.sqrt(variance + noise)
        dof, index = np.unique(np.maximum(dof, 3).round(1), return_inverse=True)
        scores = special.stdtrit(dof[:, None], NODE_LEVELS) * np.sqrt(1 - 2 / dof[:, None])
        knots, widths = (np.r_[0, w, 1e9 * w[-1]] for w in (NORMAL_WIDTHS, self.calibrator.widths.numpy()))
        quantiles = (np.sign(scores) * np.interp(np.abs(scores), knots, widths))[index]
        if self.skew:
            predictions, tables = (part.numpy() for part in self.skew)
            tables = interpolate(special.ndtri(NODE_LEVELS), SKEW_SCORES, tables)
            weights = np.column_stack([np.interp(center, predictions, row) for row in np.eye(len(tables))])
            symmetry = (2 * variance / sd**2 - 1).clip(min=0)[:, None]
            quantiles = symmetry * quantiles + (1 - symmetry) * (weights @ tables)
        if support.whole and not support.log:  # to the nearest, and not at random
            quantiles = ((center[:, None] + sd[:, None] * quantiles).round() - center[:, None]) / sd[:, None]
        error_variance = variance if self.predictor.has_posterior else sd**2
        return support.restrict(Empirical(center, sd, error_variance, quantiles))


@serializable("version2_mixture")
@dataclass(eq=False, repr=False)
class Version2Mixture(ConditionalModel):
    gate: Version2Regression
    lower: Any  # a regression, a mixture or one value
    upper: Any
    intercept: float
    slope: float
    tilt: Tensor
    extrapolation: dict[str, Any] | None = None

    def predict_weight(self, x: Tensor, shares: np.ndarray) -> np.ndarray:
        log_odds = self.slope * special.logit(shares.clip(0.02, 0.98)) + (x @ self.tilt).numpy()
        return special.expit(self.intercept + log_odds)

    def predict_gate(self, x: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The weight in the distribution, which tends to a half away from the runs; and its variance."""
        shares, variance, noise, _ = self.gate.predict_moments(x)
        weight = self.predict_weight(x, shares)
        weight += (2 * variance / self.gate.calibrator.output_variance - 1).clip(0, 1) * (0.5 - weight)
        typical = float(self.gate.held_out["run_sd"].square().mean())
        return weight, np.maximum(variance, typical * variance * noise / (variance + noise) ** 2)

    def predict_distribution(
        self, x: Tensor, support: Support, settings: Any = None, max_variance: float = np.inf
    ) -> PredictiveDistribution:
        lower, upper = (
            PointMass(np.full(len(x), support.from_model_scale(part)))
            if isinstance(part, float)
            else part.predict_distribution(x, support, max_variance=_get_max_variance(part))
            for part in (self.lower, self.upper)
        )
        return Mixture(*self.predict_gate(x), lower, upper)

    def get_regressions(self) -> list[Regression]:
        parts = [part for part in (self.gate, self.lower, self.upper) if not isinstance(part, float)]
        return [regression for part in parts for regression in part.get_regressions()]


@serializable("version2_output")
@dataclass(eq=False, repr=False)
class Version2Output(OutputModel):
    """Its prediction is a clipped center, and its standard deviation is that before any censoring."""

    def predict(self, x: Tensor) -> np.ndarray:
        center = _predict_center(self.model, x, self.support)
        return self.support.clip(np.exp(center.clip(-MAX_LOG, MAX_LOG)) if self.support.log else center)

    def predict_with_sd(self, x: Tensor, include_noise: bool) -> tuple[np.ndarray, np.ndarray]:
        prediction = self.predict(x)
        _, variance, noise, _ = _predict_moments(self.model, x, self.support)
        if include_noise or not self.regression.predictor.has_posterior:
            variance = variance + noise
        sd = np.sqrt(variance)
        if self.support.log:  # a lognormal's root mean square distance from its median
            variance = variance.clip(max=100)
            sd = prediction * np.sqrt(np.expm1(2 * variance) - 2 * np.expm1(variance / 2))
        return prediction, sd.clip(max=(self.support.high - self.support.low) / 2)


def _get_max_variance(component: Any) -> float:
    runs = component.extrapolation
    return max(runs["high"] - runs["low"], runs["sd"]) ** 2


def _predict_center(model: Any, x: Tensor, support: Support) -> np.ndarray:
    if isinstance(model, float):
        return np.full(len(x), model)
    if isinstance(model, Regression):
        return model.predict_mean(x).numpy().clip(*support.to_model_scale([support.low, support.high]))
    weight = model.predict_weight(x, model.gate.predict_mean(x).numpy())
    lower, upper = (_predict_center(part, x, support) for part in (model.lower, model.upper))
    return lower + weight * (upper - lower)


def _predict_moments(model: Any, x: Tensor, support: Support, max_variance: float = np.inf) -> np.ndarray:
    """The fields of `Moments`, about the center."""
    moments = np.zeros((4, len(x)))
    if isinstance(model, Regression):
        moments = model.predict_moments(x)
    elif isinstance(model, Version2Mixture):
        lower, upper = (
            _predict_moments(part, x, support, np.inf if isinstance(part, float) else _get_max_variance(part))
            for part in (model.lower, model.upper)
        )
        weight, weight_variance = model.predict_gate(x)
        center = _predict_center(model, x, support)
        about_lower, about_upper = (part[1] + part[2] + (part[0] - center) ** 2 for part in (lower, upper))
        total = (1 - weight) * about_lower + weight * about_upper
        error = (
            (1 - weight) ** 2 * lower[1] + weight**2 * upper[1] + (upper[0] - lower[0]) ** 2 * weight_variance
        )
        moments[1] = np.minimum(error, total)
        moments[2] = total - moments[1]
    moments[0] = _predict_center(model, x, support)
    moments[1] = moments[1].clip(max=max_variance)
    return moments
