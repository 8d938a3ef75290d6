"""The values that an output can take: as the user declares them, or as candidates from the runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from surrogates.serialization import serializable
from surrogates.uncertainty.distribution import PredictiveDistribution
from surrogates.uncertainty.families import Censored, LogTransformed, Rounded

MIN_RUNS = 10  # fewer show nothing of the support
MAX_WHOLE = 1e9  # rounding means nothing to larger numbers
MIN_TIES = 3  # runs at one value, for a point mass
# The rule of three: if so many runs were expected beyond a value, seeing none has a probability of 5%.
MIN_EXPECTED_RUNS = 3
ROUNDING_VARIANCE = 1 / 6  # what `Rounded` adds to a wide distribution


@serializable("support")
@dataclass(frozen=True)
class Support:
    """In the output's units."""

    low: float = -np.inf
    high: float = np.inf
    whole: bool = False  # only whole numbers
    log: bool = False  # the model is fitted to the logarithm

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).any())

    def clip(self, values: np.ndarray) -> np.ndarray:
        return values.clip(self.low, self.high)

    def to_model_scale(self, values: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(values, 0)) if self.log else np.asarray(values)

    def from_model_scale(self, value: float) -> float:
        """The inverse, which gives a bound back exactly."""
        bounds = dict(zip(self.to_model_scale([self.low, self.high]), [self.low, self.high], strict=True))
        return float(bounds.get(value, np.exp(value) if self.log else value))

    def restrict(self, distribution: PredictiveDistribution) -> PredictiveDistribution:
        """A distribution on the model's scale, in the output's units and within the bounds."""
        if self.log:
            distribution = LogTransformed(distribution)
        return Censored(distribution, self.low, self.high) if self.is_bounded else distribution

    def round(self, distribution: PredictiveDistribution) -> PredictiveDistribution:
        return Rounded(distribution) if self.whole else distribution

    def subtract_rounding(self, variance: np.ndarray) -> np.ndarray:
        """The variance before `round`, which itself accounts for nearly all that of a rare count."""
        if not self.whole or self.log:
            return variance
        return np.maximum(variance - ROUNDING_VARIANCE, np.minimum(variance, ROUNDING_VARIANCE) ** 2)

    def with_bounds(self, low: float = -np.inf, high: float = np.inf) -> "Support":
        """With these bounds in place of its open ends."""
        low = self.low if np.isfinite(self.low) else float(low)
        high = self.high if np.isfinite(self.high) else float(high)
        return replace(self, low=low, high=high)


def parse_range(ends: Any, what: str) -> Support:
    if not (np.shape(ends) == (2,) and all(end is None or isinstance(end, Real) for end in ends)):
        raise ValueError(f"{what} must be (low, high), with None for an open end, not {ends!r}.")
    low = -np.inf if ends[0] is None else float(ends[0])
    high = np.inf if ends[1] is None else float(ends[1])
    if not low < high:
        raise ValueError(f"{what} must have the low end below the high one, not {ends!r}.")
    return Support(low, high)


def parse_output_range(ends: Any, values: np.ndarray, names: list[str]) -> Support:
    """The user's `output_range`, which must hold every run. `values` has a column for each name."""
    declared = Support() if ends is None else parse_range(ends, "output_range")
    for row, column in np.argwhere(declared.clip(values) != values)[:1]:
        raise ValueError(
            f"output_range is {ends}, but y has {values[row, column]} at row {row}, column {names[column]!r}."
        )
    return declared


def find_value_type(y: np.ndarray, declared: Support) -> Support:
    """The declared support, narrowed if the runs `y` are whole numbers, counts or of just two values."""
    values, counts = np.unique(y, return_counts=True)
    if y.size < MIN_RUNS or len(values) == 1:
        return declared
    support = declared
    if len(values) == 2 and counts.min() >= MIN_TIES:
        support = support.with_bounds(*values)
    if (values % 1).any() or np.abs(values).max() > MAX_WHOLE:
        return support
    # Counts, of either sign, have a run at zero and none beyond it.
    support = support.with_bounds(0 if values[0] == 0 else -np.inf, 0 if values[-1] == 0 else np.inf)
    return replace(support, low=float(np.ceil(support.low)), high=float(np.floor(support.high)), whole=True)


def propose_bounds(y: np.ndarray, held_out: PredictiveDistribution) -> dict[str, float]:
    """The values that no run passes, although their `held_out` distributions expect several to."""
    low = _propose_low(y, lambda value: held_out.probability(below=value).sum())
    high = _propose_low(-y, lambda value: held_out.probability(above=-value).sum())
    bounds = {"low": low, "high": None if high is None else 0.0 - high}
    return {end: value for end, value in bounds.items() if value is not None}


def _propose_low(y: np.ndarray, count_expected_below: Callable[[float], float]) -> float | None:
    """The lowest value if runs tie there, and otherwise zero."""
    lowest = np.sort(y, axis=None)[:MIN_TIES]
    value = 0.0 if np.ptp(lowest) else lowest[0]
    return value if lowest[0] >= value and count_expected_below(value) >= MIN_EXPECTED_RUNS else None
