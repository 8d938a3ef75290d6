"""The mean of a censored location-scale variable, and the location that gives it a chosen mean."""

from typing import NamedTuple

import numpy as np

from surrogates.uncertainty.quantile_table import QuantileTable

NEWTON_STEPS = 6  # a fixed count keeps the result smooth; they reach three standard deviations past a bound


class Censoring(NamedTuple):
    """clip(location + scale × Z, low, high), where Z has mean zero and the quantiles `standard`."""

    standard: QuantileTable
    low: float
    high: float

    def compute_mean(self, location: np.ndarray, scale: np.ndarray) -> np.ndarray:
        low, high = self._standardize_bounds(location, scale)
        shortfall = self.standard.integrate_cdf(low)  # E[max(low - Z, 0)]
        excess = self.standard.integrate_cdf(high) - high  # E[max(Z - high, 0)]
        return location + scale * (shortfall - excess)

    def solve_location(self, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """By Newton's method. The slope of the mean in the location is the share that is not censored."""
        location = mean
        for _ in range(NEWTON_STEPS):
            low, high = self._standardize_bounds(location, scale)
            slope = self.standard.compute_cdf(high) - self.standard.compute_cdf(low)
            step = (mean - self.compute_mean(location, scale)) / slope.clip(min=1e-9)
            location = location + step.clip(-scale, scale)
        return location

    def _standardize_bounds(self, location: np.ndarray, scale: np.ndarray) -> np.ndarray:
        scores = (np.array([[self.low], [self.high]]) - location) / scale.clip(min=1e-150)
        return scores.clip(self.standard.values[0], self.standard.values[-1])
