"""What can be asked of the distribution of a new run. `families.py` has the distributions themselves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from surrogates.checks import check_count
from surrogates.serialization import get_fields
from surrogates.uncertainty.quantile_table import NODE_LEVELS, QuantileTable

CRPS_LEVELS = (np.arange(100) + 0.5) / 100  # enough for a normal distribution's score to 0.1%
CHUNK_SIZE = 1000  # distributions at a time, whose tables fit in the processor's cache


class Summary(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    error_variance: np.ndarray  # the part of it that is the model's error, and not the simulator's noise


@dataclass(eq=False, repr=False)
class PredictiveDistribution:
    """The distribution of a new run at each of some rows. Indexing it selects rows.

    A family is a dataclass whose first field has an entry per row. It implements `compute_quantiles`,
    `compute_cdf` and `compute_summary`, which must describe the same law.
    """

    @property
    def mean(self) -> np.ndarray:
        return self._summary.mean

    def sd(self, include_noise: bool = True) -> np.ndarray:
        """The standard deviation of a new run or, without `include_noise` and for a GP, of the mean."""
        return np.sqrt(self._summary.variance if include_noise else self._summary.error_variance)

    def quantile(self, p: ArrayLike) -> np.ndarray:
        """The value that a new run stays at or below with probability `p`. A list adds a first axis."""
        levels = _check_probabilities(p, "p")
        values = self._map_chunks(lambda part, _: part.compute_quantiles(levels.ravel()))
        return np.moveaxis(values, -1, 0).reshape(levels.shape + self.shape)

    def interval(self, level: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the central prediction interval that holds a new run with probability `level`."""
        tail = (1 - _check_probabilities(level, "level")) / 2
        low, high = self.quantile(np.stack([tail, 1 - tail]))
        return low, high

    def probability(self, above: ArrayLike | None = None, below: ArrayLike | None = None) -> np.ndarray:
        """The probability that a new run is strictly above one value, strictly below another, or both."""
        if above is None and below is None:
            raise TypeError("probability needs a value for above, below or both.")

        def get_cdf(values: np.ndarray) -> np.ndarray:
            return self._map_chunks(lambda part, rows: part.compute_cdf(values[rows, ..., None]))[..., 0]

        upper = 1.0 if below is None else get_cdf(np.nextafter(self._broadcast(below, "below"), -np.inf))
        lower = 0.0 if above is None else get_cdf(self._broadcast(above, "above"))
        return np.maximum(upper - lower, 0)

    def sample(self, n: int, seed: int = 0) -> np.ndarray:
        """New runs, of shape (n, rows). Each is drawn independently of the others."""
        check_count("n", n)
        levels = np.random.default_rng(seed).uniform(NODE_LEVELS[0], NODE_LEVELS[-1], (len(self), n))
        return self._map_chunks(lambda part, rows: part.compute_quantiles(levels[rows])).T

    def crps(self, actual: ArrayLike) -> np.ndarray:
        """The continuous ranked probability score of a run at each row, in its units. Lower is better."""
        values = self._broadcast(actual, "actual")
        return self._map_chunks(
            lambda part, rows: compute_crps(part.compute_quantiles(CRPS_LEVELS), values[rows])
        )

    # What a family implements. Levels and values are on a last axis, and levels may be the same for all rows.

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def compute_summary(self) -> Summary:
        raise NotImplementedError

    def tabulate(self) -> QuantileTable:
        """A close approximation, on which other families build."""
        return QuantileTable(self.compute_quantiles(NODE_LEVELS))

    def get_modes(self) -> list[tuple[np.ndarray, "PredictiveDistribution"]]:
        """The weight and the distribution of each mixture component, before any censoring or rounding."""
        return [(np.ones(self.shape), self)]

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(get_fields(self).values())).shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Self:
        rows = [rows] if isinstance(rows, int | np.integer) else rows
        selected: Any = {
            name: value[rows]
            for name, value in get_fields(self).items()
            if isinstance(value, np.ndarray | PredictiveDistribution) and len(value) == len(self)
        }
        return replace(self, **selected)

    @cached_property
    def _summary(self) -> Summary:
        stacked = self._map_chunks(lambda part, _: np.stack(part.compute_summary(), axis=-1))
        return Summary(*np.moveaxis(stacked, -1, 0).copy())

    def _map_chunks(self, function: Callable[[Self, slice], np.ndarray]) -> np.ndarray:
        size = 1 + CHUNK_SIZE // int(np.prod(self.shape[1:]))
        if len(self) <= size:
            return function(self, slice(None))
        chunks = [slice(start, start + size) for start in range(0, len(self), size)]
        return np.concatenate([function(self[rows], rows) for rows in chunks])

    def _broadcast(self, values: ArrayLike, name: str) -> np.ndarray:
        array = np.asarray(values, dtype=np.float64)
        if np.isnan(array).any() or array.shape not in ((), self.shape[1:], self.shape):
            raise ValueError(f"{name} must be a number or have the shape {self.shape}, and hold no NaN.")
        return np.broadcast_to(array, self.shape)


def compute_crps(quantiles: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Twice the quantile loss, averaged over CRPS_LEVELS, which are on the last axis of `quantiles`."""
    residuals = actual[..., None] - quantiles
    return 2 * (residuals @ CRPS_LEVELS - residuals.clip(max=0).sum(axis=-1)) / len(CRPS_LEVELS)


def _check_probabilities(p: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(p, dtype=np.float64)
    if not ((array > 0) & (array < 1)).all():
        raise ValueError(f"{name} must lie between 0 and 1, such as 0.95, not {p!r}.")
    return array
