"""Inverse distance weighting: Shepard (1968), as in De Mulder et al., section II-C.

    ν̂(x) = Σᵢ wᵢ(x) ν(xᵢ) / Σⱼ wⱼ(x)    if d(x, xᵢ) ≠ 0 for all i    (4)
         = ν(xᵢ)                        otherwise                    (5)

with wᵢ(x) = 1 / d(x, xᵢ)^α. Here α is `power`, and `idw_tuning.py` chooses it.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from surrogates.base import Surrogate
from surrogates.models.idw_tuning import (
    NEGLIGIBLE_SPACING,
    ProbePredictor,
    Probes,
    count_affordable_probes,
    draw_probes,
    tune,
)
from surrogates.numerics.chunking import map_chunks, power_
from surrogates.numerics.distances import SquaredDistances, compute_squared_distances_in_metric
from surrogates.numerics.neighbors import NeighborIndex
from surrogates.numerics.parallel import MAX_ONE_THREAD_SETTINGS
from surrogates.numerics.sampling import assign_folds
from surrogates.preprocessing.parameters import check_parameter
from surrogates.preprocessing.training_data import TrainingData
from surrogates.serialization import serializable
from surrogates.uncertainty.predictor import HeldOutMoments, Moments, Predictor

ZERO_DISTANCE = 1e-300  # a squared distance that is too small to divide by
MAX_TREE_NEIGHBORS = 1000  # for more, computing all the distances is faster
TREE_QUERY_SIZE = 128  # makes chunks of a thousand queries, which repay a call of the tree


def compute_weighted_mean(weights: Tensor, values: Tensor) -> Tensor:
    """Equation (4), with a row of weights for each query."""
    total = weights @ values if values.ndim == 1 else (weights * values).sum(1)
    return total / weights.sum(1)


def compute_shepard_weights(squared: Tensor, power: float) -> Tensor:
    """w = 1 / d^α from d², which it overwrites. Each row is scaled to at most 1, so nothing overflows."""
    nearest = squared.detach().amin(1, keepdim=True)
    # Equation (5): at a setting, all the others count as infinitely far.
    at_setting = (nearest[:, 0] < ZERO_DISTANCE).nonzero()[:, 0]
    squared[at_setting] = torch.where(squared[at_setting] < ZERO_DISTANCE, 1, torch.inf).double()
    nearest[at_setting] = 1
    return power_(squared.mul_(1 / nearest), -power / 2)


@serializable("shepard")
@dataclass(eq=False, repr=False)
class Shepard(Predictor):
    """The settings, and how to weight them."""

    x: Tensor
    y: Tensor
    origin: Tensor  # matters to a metric such as the cosine
    scales: Tensor
    power: float
    n_neighbors: int | None
    metric: Any
    error: float = 0.0  # the mean squared leave-one-out error of a run
    group: Tensor | None = None  # of each setting, during tuning

    def embed(self, x: Tensor) -> Tensor:
        return (x + self.origin) * self.scales if self.metric != "euclidean" else x * self.scales

    @cached_property
    def neighbors(self) -> NeighborIndex:
        return NeighborIndex(self.embed(self.x))

    @cached_property
    def squared_distances(self) -> Callable[[Tensor], Tensor]:
        """From embedded queries to every setting."""
        if self.metric == "euclidean":
            return SquaredDistances(self.embed(self.x)).compute_exactly
        return partial(compute_squared_distances_in_metric, points=self.embed(self.x), metric=self.metric)

    def gather_neighbors(self, x: Tensor, held_out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Squared distances to the settings that count, and their values; each query without `held_out`."""
        queries = self.embed(x)
        k = self.n_neighbors
        if k and self.uses_tree:
            if held_out is None:
                nearest = self.neighbors.find_nearest(queries, k)
            else:
                nearest = self.neighbors.find_nearest_others(held_out, k, queries, self.group)
            return self.neighbors.compute_squared_distances(queries, nearest), self.y[nearest]
        squared = self.squared_distances(queries)
        if held_out is not None and self.group is not None:
            folds = assign_folds(self.group)
            squared.masked_fill_(folds[held_out, None] == folds, torch.inf)
        elif held_out is not None:
            squared.scatter_(1, held_out[:, None], torch.inf)
        if not k:
            return squared, self.y
        squared, nearest = squared.topk(min(k, len(self.y)), largest=False)
        return squared, self.y[nearest]

    @property
    def uses_tree(self) -> bool:
        return self.metric == "euclidean" and 0 < (self.n_neighbors or 0) < MAX_TREE_NEIGHBORS

    @property
    def query_size(self) -> int:
        return TREE_QUERY_SIZE if self.uses_tree else len(self.y) // 3 + 1

    def predict_mean(self, x: Tensor, *held_out: Tensor) -> Tensor:
        return self._reduce_neighbors(compute_weighted_mean, x, *held_out)

    def predict_gradient(self, x: Tensor) -> Tensor:
        if self.metric != "euclidean":
            raise ValueError("IDW has gradients only for metric='euclidean'.")
        return super().predict_gradient(x)

    def predict_moments(self, x: Tensor, *held_out: Tensor) -> Moments:
        """Errors are larger where heavily weighted settings differ in y. Calibration sets the scale."""

        def compute_moments(weights: Tensor, values: Tensor) -> Tensor:
            mean = compute_weighted_mean(weights, values)
            return torch.stack([mean, compute_weighted_mean(weights, (values - mean[:, None]).square_())], 1)

        mean, disagreement = self._reduce_neighbors(compute_moments, x, *held_out).T
        return Moments.from_mean(mean)._replace(noise=self.error + disagreement)

    def build_probe_predictor(self, probes: Probes) -> ProbePredictor:
        """Leave-one-out predictions for any power, and for up to its own number of neighbors."""
        if self.metric == "euclidean" and not self.uses_tree:  # too many distances to keep
            return lambda power, _: replace(self, power=power).predict_mean(probes.x, probes.rows)
        squared, values = self.gather_neighbors(probes.x, probes.rows)

        def predict(power: float, k: int | None) -> Tensor:
            return compute_weighted_mean(
                compute_shepard_weights(squared[:, :k].clone(), power), values[..., :k]
            )

        return predict

    def _reduce_neighbors(self, reduce: Callable[[Tensor, Tensor], Tensor], *queries: Tensor) -> Tensor:
        """`reduce` of the weights and the values, for a chunk of queries at a time."""

        def process(*chunk: Tensor) -> Tensor:
            squared, values = self.gather_neighbors(*chunk)
            return reduce(compute_shepard_weights(squared, self.power), values)

        return map_chunks(process, self.query_size, *queries)


@dataclass(eq=False, repr=False)
class IDW(Surrogate):
    """Inverse distance weighting: a mean of the runs in which near ones count for more.

    Parameters
    ----------
    power : "auto" or float
        Weights fall as 1 / distance^power. "auto" minimises the leave-one-out error.
    scale : "auto", "range" or None
        Distances use a learned weight per input, each input scaled to [0, 1], or the raw inputs.
    n_neighbors : "auto", int or None
        How many of the nearest settings count. None means all of them, as Shepard has it.
    metric : str or callable
        Any metric of `scipy.spatial.distance.cdist`. Only "euclidean" runs in torch or uses a k-d tree.
    output_transform : None or "log"
    output_range : None or (low, high)
        Bounds that no prediction, interval or draw crosses. An end that is None is left to the runs.
    distribution : "auto" or "symmetric"
        "auto" takes the bounds and the skew that held-out runs show. "symmetric" is always a Student-t.
    device : "cpu" or "cuda"
    """

    power: float | str = "auto"
    _: KW_ONLY
    scale: str | None = "auto"
    n_neighbors: int | str | None = "auto"
    metric: str | Callable = "euclidean"

    _max_one_thread_settings = MAX_ONE_THREAD_SETTINGS

    def _check_parameters(self) -> None:
        check_parameter(self, "power", "auto", number="a positive number")
        check_parameter(self, "scale", "auto", "range", None)
        check_parameter(self, "n_neighbors", "auto", None, number="a positive integer")

    @property
    def _allows_log_inputs(self) -> bool:
        return self.power == self.scale == "auto"

    def _fit_predictor(self, data: TrainingData) -> tuple[Predictor, HeldOutMoments]:
        span = data.x.new_tensor(data.inputs.span)
        # On a grid distances tie, and rounding errors would choose the held-out runs' neighbors.
        has_ties = self.metric == "euclidean" and data.spacing.max() > NEGLIGIBLE_SPACING
        shepard = Shepard(
            x=data.jitter_settings() if has_ties else data.x,
            y=data.y,
            origin=data.x.new_tensor(data.inputs.low) / span
            if self.scale is None
            else torch.zeros_like(span),
            scales=span if self.scale is None else torch.ones_like(span),
            power=2.0 if self.power == "auto" else float(self.power),
            n_neighbors=None if self.n_neighbors in ("auto", None) else int(self.n_neighbors),
            metric=self.metric,
            group=data.group,
        )
        free = {name for name in ("power", "scale", "n_neighbors") if getattr(self, name) == "auto"}
        probes = draw_probes(data)
        tuned_count = tune(shepard, free, data, probes)

        rows, x, y = probes if shepard.uses_tree else probes.take(2 * count_affordable_probes(data))
        moments = shepard.predict_moments(x, rows)
        mean_square = (moments.mean - y).square().mean() + (data.scatter / data.count).mean()
        error = max(float(mean_square), 1e-30 * data.variance)
        # A probe that was moved off its setting hands its residual back to that setting.
        moments = moments._replace(mean=moments.mean + data.y[rows] - y, noise=moments.noise + error)
        return replace(shepard, x=data.x, error=error, group=None), HeldOutMoments(rows, moments, tuned_count)

    @property
    def power_(self) -> Any:
        return self._read_predictors(lambda shepard, _: shepard.power)

    @property
    def n_neighbors_(self) -> Any:
        return self._read_predictors(lambda shepard, _: shepard.n_neighbors)

    @property
    def scales_(self) -> Any:
        """What each input, in its own units, is multiplied by before distances are taken."""
        return self._read_predictors(lambda shepard, inputs: shepard.scales.cpu().numpy() / inputs.span)
