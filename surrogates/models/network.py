"""A weighted sum of radial basis functions, fitted by least squares. RBFN and SGRBF both build one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surrogates.base import Surrogate
from surrogates.numerics.chunking import SOLVE_WIDTH, map_chunks
from surrogates.numerics.distances import SquaredDistances
from surrogates.numerics.parallel import MAX_ONE_THREAD_SETTINGS, map_in_threads
from surrogates.preprocessing.training_data import TrainingData
from surrogates.serialization import serializable
from surrogates.uncertainty.predictor import MAX_HELD_OUT, HeldOutMoments, Moments, Predictor, cross_validate

RIDGE = 1e-11  # of the basis's norm: drops only directions that rounding has already spoiled
INTERPOLATION_RIDGE = 1e-6
# Tuning favors wide basis functions, whose huge weights cancel at the runs but not between them.
MAX_WEIGHT = 30  # in standard deviations of the output
MAX_LEVERAGE = 100  # leverage is unbounded where the runs leave a weight free, but errors are not
TUNING_RESIDUALS = 2000
OVERSHOOT_PROBES = 64  # settings beside which a network is tried between the levels of each input
NEGLIGIBLE_SPACING = 0.1  # in a narrower gap, networks of tuned widths do not overshoot
CHUNK_ELEMENTS = 2**21  # of the design matrix, held at a time


@dataclass(eq=False, repr=False)
class Basis:
    """Where the basis functions are. Each paper has its own formula for their shape."""

    centers: Tensor
    scales: Tensor  # multiply the inputs before distances are taken
    widths: Tensor  # one, or one per center
    intercept: bool = True
    regularized: bool = False  # by a ridge that keeps weights below about MAX_WEIGHT

    def evaluate(self, x: Tensor) -> Tensor:
        """Each basis function at each row of `x`, which is already multiplied by `scales`."""
        raise NotImplementedError

    @cached_property
    def squared_distances(self) -> SquaredDistances:
        return SquaredDistances(self.centers * self.scales)

    def __call__(self, x: Tensor) -> Tensor:
        """The design matrix: a column per center, and one of ones for an intercept."""
        values = self.evaluate(x * self.scales)
        return torch.cat([values, torch.ones_like(x[:, :1])], 1) if self.intercept else values


@serializable("network")
@dataclass(eq=False, repr=False)
class Network(Predictor):
    """De Mulder et al., eq. (3), and Shin et al., eq. (4)."""

    basis: Basis
    weights: Tensor
    factor: Tensor  # R of the design matrix's QR decomposition

    def embed(self, x: Tensor) -> Tensor:
        return x * self.basis.scales

    def predict_mean(self, x: Tensor) -> Tensor:
        return map_chunks(lambda chunk: self.basis(chunk) @ self.weights, self.query_size, x)

    @property
    def query_size(self) -> int:
        return len(self.weights)

    def predict_moments(self, x: Tensor) -> Moments:
        """The variance of the mean is the leverage: large where the runs do not determine the weights."""

        def compute_moments(chunk: Tensor) -> Tensor:
            design = self.basis(chunk)
            whitened = torch.linalg.solve_triangular(self.factor, design, upper=True, left=False)
            return torch.stack([design @ self.weights, whitened.square_().sum(1)], 1)

        mean, leverage = map_chunks(compute_moments, SOLVE_WIDTH, x).T
        return Moments.from_mean(mean)._replace(variance=leverage.clamp_max(MAX_LEVERAGE))


def _compute_r_factor(*blocks: Tensor) -> Tensor:
    return torch.linalg.qr(torch.cat(blocks), mode="r").R


def fit_least_squares(basis: Basis, data: TrainingData, ridge: float = RIDGE) -> Network:
    """The network that fits all runs best.

    By QR, a chunk of rows at a time: the normal equations would square a condition number that wide
    basis functions already make enormous.
    """
    m = len(basis.centers) + (1 if basis.intercept else 0)
    level = data.y.mean() if basis.intercept else data.y.new_zeros(())
    chunk_size = max(CHUNK_ELEMENTS // m, 4 * m)

    def reduce_chunk(start: int) -> Tensor:
        chunk = data[start : start + chunk_size]
        rows = torch.column_stack([map_chunks(basis, m, chunk.x), chunk.y - level])
        return _compute_r_factor(rows.mul_(chunk.count.sqrt()[:, None]))

    factors = [data.x.new_zeros(1, m + 1)]
    for factor in map_in_threads(reduce_chunk, range(0, len(data), chunk_size)):
        factors = [_compute_r_factor(*factors, factor)] if len(factors) > 8 else [*factors, factor]
    identity = torch.eye(m, m + 1, dtype=level.dtype, device=level.device)
    factor = _compute_r_factor(*factors, identity * ridge * torch.cat(factors)[:, :m].norm().clamp_min(1))
    if basis.regularized:
        residual_sd = factor[m, m].abs() / (max(len(data) - m, 1) * data.variance) ** 0.5
        factor = _compute_r_factor(factor, identity * residual_sd / MAX_WEIGHT)
    weights = torch.linalg.solve_triangular(factor[:m, :m], factor[:m, m:], upper=True)[:, 0]
    weights[-1] += level
    return Network(basis, weights, factor[:m, :m].clone())


def predict_held_out(
    network: Network, data: TrainingData, count: int = MAX_HELD_OUT, ridge: float = RIDGE
) -> HeldOutMoments:
    """Leave-one-out predictions at up to `count` settings, which least squares gives with no refitting."""
    if data.group is not None:
        return cross_validate(lambda rows: fit_least_squares(network.basis, data[rows]), data)
    rows = data.sample_rows(count)
    held = data[rows]
    fitted = network.predict_moments(held.x)
    remainder = 1 - fitted.variance * held.count
    if remainder.min() < 1e-9 and ridge == RIDGE:  # a setting is interpolated, and the formula is 0 / 0
        smoothed = fit_least_squares(network.basis, data, INTERPOLATION_RIDGE)
        return predict_held_out(smoothed, data, count, INTERPOLATION_RIDGE)
    mean = held.y - (held.y - fitted.mean) / remainder
    leverage = (fitted.variance / remainder).clamp_max(MAX_LEVERAGE)
    return HeldOutMoments(rows, fitted._replace(mean=mean, variance=leverage))


def score_basis(basis: Basis, data: TrainingData) -> float:
    """The log of the mean squared leave-one-out error, to few enough digits that rounding decides nothing."""
    network = fit_least_squares(basis, data)
    rows, moments, _ = predict_held_out(network, data, TUNING_RESIDUALS)
    error = (moments.mean - data.y[rows]).square() @ data.count[rows] / data.count[rows].sum()
    error += _compute_overshoot(network, data.x[rows[:OVERSHOOT_PROBES]], data.spacing) ** 2
    return round(float((error / data.variance + 1e-14).log()), 4)


def _compute_overshoot(network: Network, x: Tensor, spacing: np.ndarray) -> float:
    """How far the network swings halfway to the next level of each input, which no held-out run can show."""
    coarse = np.flatnonzero(spacing > NEGLIGIBLE_SPACING)
    if not len(coarse):
        return 0.0
    steps = x.new_tensor(np.diag(spacing)[coarse])[:, None] * torch.where(
        x < 0.49, 1, -1
    )  # inward; 0.5 would tie
    points = x + steps * x.new_tensor([0, 1, 0.5])[:, None, None, None]
    start, end, middle = network.predict_mean(points.flatten(0, 2)).view(3, len(coarse), -1)
    overshoot = middle - middle.clamp(torch.minimum(start, end), torch.maximum(start, end))
    return float(overshoot.square().mean(1).sqrt().sum())


class NetworkModel(Surrogate):
    """A model whose predictor is a `Network`."""

    _max_one_thread_settings = MAX_ONE_THREAD_SETTINGS

    @property
    def centers_(self) -> Any:
        """The centers, in the inputs' own units."""
        return self._read_predictors(lambda network, inputs: inputs.unscale(network.basis.centers))

    @property
    def width_(self) -> Any:
        return self._read_predictors(lambda network, _: network.basis.widths)

    @property
    def weights_(self) -> Any:
        """A weight per center, then the intercept if there is one."""
        return self._read_predictors(lambda network, _: network.weights)
