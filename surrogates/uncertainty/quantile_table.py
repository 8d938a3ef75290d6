"""A piecewise linear distribution function, which stands in wherever a distribution has no closed form."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special

# The probability levels of a table: dense in the tails, and out to one in a billion.
NODE_LEVELS = special.ndtr(np.linspace(-6, 6, 121))
TABLE_LEVELS = np.r_[0, NODE_LEVELS[1:-1], 1]
TAIL_SAMPLES = 10  # their mean excess estimates the length of a tail to about a third


class QuantileTable(NamedTuple):
    """On the last axis: sorted values, and the probability of staying at or below each, from 0 to 1.

    Equal values make a point mass. The arguments and results of the methods have a last axis too.
    """

    values: np.ndarray
    levels: np.ndarray = TABLE_LEVELS

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        return interpolate(levels, self.levels, self.values)

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        return interpolate(values, self.values, self.levels)

    def compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance."""
        widths = np.diff(self.values)
        origin = self.values[..., self.values.shape[-1] // 2, None]  # avoids cancellation
        midpoints = self.values[..., :-1] - origin + widths / 2
        masses = np.diff(self.levels)
        shift = np.sum(masses * midpoints, axis=-1, keepdims=True)
        variance = np.sum(masses * ((midpoints - shift) ** 2 + widths**2 / 12), axis=-1)
        return (origin + shift)[..., 0], variance

    def integrate_cdf(self, values: np.ndarray) -> np.ndarray:
        """The integral of the distribution function up to each of `values`."""
        levels = np.broadcast_to(self.levels, self.values.shape)
        areas = np.diff(self.values) * (levels[..., 1:] + levels[..., :-1]) / 2
        integrals = np.concatenate([np.zeros_like(areas[..., :1]), areas.cumsum(axis=-1)], axis=-1)
        node = (_search_sorted(self.values, values) - 1).clip(min=0)
        start, level, integral = (
            np.take_along_axis(part, node, -1) for part in (self.values, levels, integrals)
        )
        return integral + (values - start).clip(min=0) * (level + self.compute_cdf(values)) / 2


def estimate_quantiles(samples: np.ndarray) -> np.ndarray:
    """The quantiles at NODE_LEVELS along the last axis, with exponential tails where samples are sparse."""
    samples = np.sort(samples)
    count = samples.shape[-1]
    tail_count = min(TAIL_SAMPLES, count // 4)
    position = (NODE_LEVELS * (count + 1) - 1).clip(tail_count, count - 1 - tail_count)
    quantiles = interpolate(position, np.arange(count), samples)
    depth = np.log((tail_count + 1) / (count + 1) / NODE_LEVELS).clip(min=0)
    for ordered, tail_depth in (samples, depth), (samples[..., ::-1], depth[::-1]):
        excess = ordered[..., :tail_count] - ordered[..., tail_count, None]
        quantiles += excess.sum(axis=-1, keepdims=True) / max(tail_count, 1) * tail_depth
    return np.maximum.accumulate(quantiles, axis=-1)  # against rounding errors


def interpolate(at: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`np.interp` along the last axis, for each row. It is continuous from the right."""
    if x.ndim == at.ndim == 1:  # one search serves every row
        take: Any = np.take
        after = np.searchsorted(x, at, side="right")
    else:
        take = np.take_along_axis
        rows = np.broadcast_shapes(at.shape[:-1], x.shape[:-1], y.shape[:-1])
        at, x, y = (np.broadcast_to(part, (*rows, part.shape[-1])) for part in (at, x, y))
        after = _search_sorted(x, at)
    left = (after - 1).clip(min=0)
    right = after.clip(max=x.shape[-1] - 1)
    x_left, y_left = take(x, left, -1), take(y, left, -1)
    width = take(x, right, -1) - x_left
    fraction = np.divide(at - x_left, width, out=np.zeros(at.shape), where=width > 0)
    return y_left + (take(y, right, -1) - y_left) * fraction


def _search_sorted(x: np.ndarray, at: np.ndarray) -> np.ndarray:
    """`np.searchsorted(side="right")` for each row."""
    return torch.searchsorted(torch.from_numpy(x.copy()), torch.from_numpy(at.copy()), right=True).numpy()
