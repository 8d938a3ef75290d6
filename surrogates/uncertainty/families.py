"""Predictive distributions. They compose, as in Rounded(Mixture(w, PointMass, Censored(t))).

To add a family:

1. Subclass `PredictiveDistribution` here, as `StudentT` does.
2. Give `Regression` a field that selects it, and build it in `Regression._build_distribution`.
3. Yield such a `Regression` in `selection.select_distribution`, where the held-out comparison decides on it.

Every candidate gets the same variance, which is calibrated for a Student-t's 95% interval.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from surrogates.uncertainty.distribution import PredictiveDistribution, Summary
from surrogates.uncertainty.quantile_table import QuantileTable

MIN_DOF = 3.0  # the fewest whole degrees of freedom with which a Student-t has a variance
LOG_TAIL_SCORE = special.ndtri(0.995)  # 99% intervals end before the tail of `LogTransformed` is shortened
MAX_LOG = 300  # the square of its exponential is finite
TINY = 1e-300

Modes = list[tuple[np.ndarray, PredictiveDistribution]]


@dataclass(eq=False, repr=False)
class StudentT(PredictiveDistribution):
    """A Student-t with this mean and variance."""

    location: np.ndarray
    variance: np.ndarray
    error_variance: np.ndarray
    dof: np.ndarray

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        if levels.ndim == 1:  # the inverse is slow, and most rows have the same degrees of freedom
            dof, index = np.unique(self._rounded_dof, return_inverse=True)
            scores = special.stdtrit(dof[:, None], levels)[index]
        else:
            scores = special.stdtrit(self._rounded_dof[..., None], levels)
        return self.location[..., None] + self._scale[..., None] * scores

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            scores = (values - self.location[..., None]) / self._scale[..., None].clip(min=TINY)
        return special.stdtr(self._rounded_dof[..., None], scores)

    def compute_summary(self) -> Summary:
        return Summary(self.location, self.variance, self.error_variance)

    @property
    def _rounded_dof(self) -> np.ndarray:
        return np.maximum(self.dof, MIN_DOF).round(1)

    @property
    def _scale(self) -> np.ndarray:
        return np.sqrt(self.variance * (1 - 2 / self._rounded_dof))


@dataclass(eq=False, repr=False)
class Empirical(PredictiveDistribution):
    """location + scale × a variable whose quantiles are tabulated, once for all rows or for each."""

    location: np.ndarray
    scale: np.ndarray
    error_variance: np.ndarray
    standard_quantiles: np.ndarray  # a matrix, with a column for each of NODE_LEVELS

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        scores = QuantileTable(self.standard_quantiles).compute_quantiles(levels)
        return self.location[:, None] + self.scale[:, None] * scores

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            scores = (values - self.location[:, None]) / self.scale[:, None].clip(min=TINY)
        return QuantileTable(self.standard_quantiles).compute_cdf(scores)

    def compute_summary(self) -> Summary:
        mean, variance = QuantileTable(self.standard_quantiles).compute_moments()
        variance = variance * self.scale**2
        return Summary(self.location + self.scale * mean, variance, self.error_variance.clip(max=variance))


@dataclass(eq=False, repr=False)
class Tabulated(PredictiveDistribution):
    """A family whose law is its `tabulate()`."""

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        return self.tabulate().compute_quantiles(levels)

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        return self.tabulate().compute_cdf(values)


@dataclass(eq=False, repr=False)
class PointMass(Tabulated):
    value: np.ndarray

    def tabulate(self) -> QuantileTable:
        return QuantileTable(np.stack([self.value, self.value], axis=-1), np.array([0.0, 1.0]))

    def compute_summary(self) -> Summary:
        return Summary(self.value, np.zeros(self.shape), np.zeros(self.shape))


@dataclass(eq=False, repr=False)
class Mixture(Tabulated):
    """`upper` with probability `weight`, and otherwise `lower`."""

    weight: np.ndarray
    weight_variance: np.ndarray  # of `weight`, as an estimate
    lower: PredictiveDistribution
    upper: PredictiveDistribution

    def tabulate(self) -> QuantileTable:
        lower, upper = self.lower.tabulate(), self.upper.tabulate()
        weight = self.weight[:, None]
        at_lower = (1 - weight) * lower.levels + weight * upper.compute_cdf(lower.values)
        at_upper = (1 - weight) * lower.compute_cdf(upper.values) + weight * upper.levels
        levels = np.sort(np.hstack([at_lower, at_upper]))
        levels[:, 0] = 0  # if both components have a point mass at the lowest value, neither gives this
        levels[:, -1] = 1
        return QuantileTable(np.sort(np.hstack([lower.values, upper.values])), levels)

    def compute_summary(self) -> Summary:
        lower, upper = self.lower.compute_summary(), self.upper.compute_summary()
        weight = self.weight
        gap = upper.mean - lower.mean
        variance = (1 - weight) * lower.variance + weight * upper.variance + weight * (1 - weight) * gap**2
        error_variance = (1 - weight) ** 2 * lower.error_variance + weight**2 * upper.error_variance
        error_variance += gap**2 * self.weight_variance
        return Summary(lower.mean + weight * gap, variance, error_variance.clip(max=variance))

    def get_modes(self) -> Modes:
        components = (1 - self.weight, self.lower), (self.weight, self.upper)
        return [(outer * inner, mode) for outer, part in components for inner, mode in part.get_modes()]


@dataclass(eq=False, repr=False)
class Censored(PredictiveDistribution):
    """`base`, clipped to [low, high]. What lay beyond a bound is a point mass there."""

    base: PredictiveDistribution
    low: float
    high: float

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        return self.base.compute_quantiles(levels).clip(self.low, self.high)

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        return np.select([values < self.low, values >= self.high], [0.0, 1.0], self.base.compute_cdf(values))

    def tabulate(self) -> QuantileTable:
        return self._censor(self.base.tabulate())

    def compute_summary(self) -> Summary:
        base = self.base.compute_summary()
        table = self.base.tabulate()
        mean, variance = self._censor(table).compute_moments()
        # As a ratio the table's own small error cancels, so a distant bound changes nothing.
        variance = base.variance * (variance / table.compute_moments()[1].clip(min=TINY))
        return Summary(mean.clip(self.low, self.high), variance, base.error_variance.clip(max=variance))

    def get_modes(self) -> Modes:
        return self.base.get_modes()

    def _censor(self, table: QuantileTable) -> QuantileTable:
        at_bounds = table.compute_cdf(np.array([self.low, self.high]))
        levels = table.levels.clip(at_bounds[..., :1], at_bounds[..., 1:])
        levels[..., 0] = 0
        levels[..., -1] = 1
        return QuantileTable(table.values.clip(self.low, self.high), levels)


@dataclass(eq=False, repr=False)
class LogTransformed(PredictiveDistribution):
    """exp(`base`). The upper 0.5% of `base` is no longer than a normal tail, so that moments are finite."""

    base: PredictiveDistribution

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        start, sd = self._get_tail()
        limit = start + sd * (special.ndtri(levels) - LOG_TAIL_SCORE).clip(min=0)
        return np.exp(np.minimum(self.base.compute_quantiles(levels), limit).clip(-MAX_LOG, MAX_LOG))

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        start, sd = self._get_tail()
        with np.errstate(divide="ignore", over="ignore"):
            logs = np.log(values.clip(min=0))
            in_tail = special.ndtr(LOG_TAIL_SCORE + (logs - start) / sd.clip(min=TINY))
        return np.maximum(self.base.compute_cdf(logs), in_tail * (logs > start))

    def compute_summary(self) -> Summary:
        base = self.base.compute_summary()
        mean, variance = self.tabulate().compute_moments()
        return Summary(mean, variance, variance * (base.error_variance / base.variance.clip(min=TINY)))

    def _get_tail(self) -> tuple[np.ndarray, np.ndarray]:
        """Where the tail starts, and the standard deviation of `base`."""
        return self.base.compute_quantiles(special.ndtr([LOG_TAIL_SCORE])), self.base.sd()[..., None]


@dataclass(eq=False, repr=False)
class Rounded(PredictiveDistribution):
    """floor(`base` + U), with U uniform on [0, 1). This stochastic rounding keeps the mean."""

    base: PredictiveDistribution

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        table = self.base.tabulate()
        below = np.floor(table.compute_quantiles(levels))
        return below + (self._compute_cdf(table, below) < levels)

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        return self._compute_cdf(self.base.tabulate(), np.floor(values))

    def compute_summary(self) -> Summary:
        base = self.base.compute_summary()
        table = self.base.tabulate()
        fractions = (table.values[..., 1:] + table.values[..., :-1]) / 2 % 1
        variance = base.variance + np.sum(np.diff(table.levels) * fractions * (1 - fractions), axis=-1)
        has_noise = base.error_variance < base.variance
        return Summary(base.mean, variance, np.where(has_noise, base.error_variance, variance))

    def get_modes(self) -> Modes:
        return self.base.get_modes()

    @staticmethod
    def _compute_cdf(table: QuantileTable, integers: np.ndarray) -> np.ndarray:
        """P(floor(X + U) ≤ k) is the integral of X's distribution function from k to k + 1."""
        first, last = table.values[..., :1], table.values[..., -1:]
        ends = integers.clip(first - 1, last)
        inside = table.integrate_cdf(ends + 1) - table.integrate_cdf(ends)
        return np.select([integers <= first - 1, integers >= last], [0.0, 1.0], inside.clip(0, 1))
