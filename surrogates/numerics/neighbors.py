"""Nearest-neighbor search, and ways to keep its ties independent of rounding errors."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from surrogates.numerics.chunking import map_chunks
from surrogates.numerics.distances import SquaredDistances
from surrogates.numerics.parallel import get_thread_count
from surrogates.numerics.sampling import assign_folds

MIN_RELATIVE_SPREAD = 0.2  # of the widest column's: a narrower one costs a k-d tree nothing
TREE_MIN_POINTS = 32  # per corner of the box; with fewer, brute force is faster
JITTER = 1e-4  # of the spread: far above rounding error, far below any grid's step


def _compute_spread(points: Tensor) -> Tensor:
    return points[:: 1 + len(points) // 50_000].std(0, correction=0)


class NeighborIndex:
    """Finds the nearest of some fixed points: by k-d tree in few dimensions, by brute force in many."""

    def __init__(self, points: Tensor) -> None:
        self.points = points
        spread = _compute_spread(points)
        dimension = int((spread > MIN_RELATIVE_SPREAD * spread.max()).sum())
        self.search = (
            KDTree(points.cpu().numpy(), leafsize=32, compact_nodes=False, balanced_tree=False)
            if len(points) > TREE_MIN_POINTS * 2**dimension
            else SquaredDistances(points)
        )

    def find_nearest(self, queries: Tensor, k: int) -> Tensor:
        """For each query, the indices of its `k` nearest points, nearest first."""
        queries = queries.detach()
        k = min(k, len(self.points))
        if isinstance(self.search, SquaredDistances):
            return self.search.find_nearest(queries, k)
        workers = get_thread_count() if len(queries) > 200 else 1
        indices = self.search.query(queries.cpu().numpy(), k, workers=workers)[1]
        return torch.as_tensor(indices.reshape(len(queries), k), device=queries.device)

    def find_nearest_others(
        self, rows: Tensor, k: int, queries: Tensor | None = None, groups: Tensor | None = None
    ) -> Tensor:
        """The `k` nearest to each of the points `rows`, except itself or, with `groups`, its fold.

        `queries` are searched from instead of those points, if given.
        """
        queries = self.points[rows] if queries is None else queries
        if groups is not None:
            folds = assign_folds(groups)
            k = min(k, len(folds) - int(folds.bincount().max()))
            nearest = rows.new_empty(len(rows), k)
            for fold in folds[rows].unique():
                others = (folds != fold).nonzero()[:, 0]
                in_fold = folds[rows] == fold
                nearest[in_fold] = others[
                    NeighborIndex(self.points[others]).find_nearest(queries[in_fold], k)
                ]
            return nearest
        nearest = self.find_nearest(queries, k + 1)
        is_dropped = nearest == rows[:, None]
        is_dropped[:, -1] |= ~is_dropped.any(1)
        return nearest[~is_dropped].view(len(rows), -1)

    def compute_squared_distances(self, queries: Tensor, nearest: Tensor) -> Tensor:
        """From each query to each of the points in its row of `nearest`."""

        def compute(queries: Tensor, nearest: Tensor) -> Tensor:
            return (self.points[nearest] - queries[:, None]).square_().sum(-1)

        return map_chunks(compute, nearest.shape[1] * queries.shape[1], queries, nearest)


def compute_taper_weights(squared_distances: Tensor) -> Tensor:
    """Weights for all but the last of some sorted neighbors, which reach zero at that last one.

    A neighbor has no weight left at the moment it is replaced, so a weighted mean is continuous.
    """
    distances = squared_distances.clamp_min(1e-200).sqrt()
    return (1 - distances[:, :-1] / distances[:, -1:]).clamp_min(1e-12)


def jitter_points(points: Tensor, per_row: bool = False) -> Tensor:
    """The points plus tiny, fixed noise. On a grid distances tie, and rounding would break the ties.

    With `per_row`, a row's coordinates all get the same noise, so the order of the columns does not matter.
    """
    noise = np.random.default_rng(0).uniform(-JITTER, JITTER, (len(points), 1) if per_row else points.shape)
    return points + torch.as_tensor(noise, device=points.device).mul_(_compute_spread(points).max())


def quantize_scales(scales: Tensor) -> Tensor:
    """Learned scales in steps of 9%, so that an optimizer's last digits cannot change the neighbors."""
    return (scales.log2() * 8).round().div(8).exp2()
