"""Squared distances between two sets of points."""

from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from surrogates.numerics.chunking import map_chunks

CANCELLATION_LIMIT = 1e-7  # of the points' squared spread: below it, the product has lost half its digits
TOPK_MIN_RATIO = 64  # points per neighbor; with fewer, torch's topk takes three times as long as NumPy


class SquaredDistances:
    """|a - b|² from any points a to fixed points b, as one matrix product."""

    def __init__(self, b: Tensor) -> None:
        # The product's rounding error grows with the norms, so center first.
        self.center = b.mean(-2, keepdim=True)
        b = b - self.center
        norms = b.square().sum(-1, keepdim=True)
        self.right = torch.cat([b, torch.ones_like(norms), norms], -1).mT
        self.b = self.right.mT[..., :-2]

    def __call__(self, a: Tensor) -> Tensor:
        """Accurate to about 1e-16 of the points' squared spread, so zero may come out slightly negative."""
        a = a - self.center
        norms = a.square().sum(-1, keepdim=True)
        return torch.cat([-2 * a, norms, torch.ones_like(norms)], -1) @ self.right

    def compute_exactly(self, a: Tensor) -> Tensor:
        """The same, with close pairs recomputed by subtraction, so that equal points give zero."""
        squared = self(a)
        threshold = CANCELLATION_LIMIT * self.right[..., -1, :].max()
        if squared.amin() < threshold:
            *batch, i, j = (squared < threshold).nonzero(as_tuple=True)
            a = (a - self.center).expand(*squared.shape[:-2], -1, -1)
            b = self.b.expand(*squared.shape[:-2], -1, -1)
            squared[*batch, i, j] = (a[*batch, i] - b[*batch, j]).square().sum(-1)
        return squared

    def find_nearest(self, a: Tensor, k: int) -> Tensor:
        """For each point of `a`, the indices of its `k` nearest points of b, nearest first.

        If b is a batch, that is the second axis of `a` and of the result.
        """
        point_count = self.b.shape[-2]
        k = min(k, point_count)

        def search(chunk: Tensor) -> Tensor:
            squared = self(chunk.movedim(0, -2)).movedim(-2, 0)
            if squared.is_cpu and TOPK_MIN_RATIO * k > point_count:
                unsorted = torch.from_numpy(squared.numpy().argpartition(k - 1)[..., :k])
                return unsorted.gather(-1, squared.gather(-1, unsorted).argsort(-1))
            return squared.topk(k, largest=False).indices

        return map_chunks(search, self.b.shape[:-1].numel(), a)


def compute_squared_distances_in_metric(queries: Tensor, points: Tensor, metric: Any) -> Tensor:
    """The squared distances in any metric of `scipy.spatial.distance.cdist`."""
    a = queries.cpu().numpy()
    b = points.cpu().numpy()
    # SciPy would estimate these from the queries too, and a prediction would depend on its batch.
    options: dict[str, Any] = {}
    if metric == "seuclidean":
        options = {"V": b.var(0, ddof=1)}
    elif metric == "mahalanobis":
        options = {"VI": np.linalg.pinv(np.atleast_2d(np.cov(b.T)))}
    distances = cdist(a, b, {"manhattan": "cityblock"}.get(metric, metric), **options)
    is_valid = np.isfinite(distances) & (distances >= 0)
    if not is_valid.all():
        i, j = np.argwhere(~is_valid)[0]
        raise ValueError(
            f"The metric {metric!r} gave {distances[i, j]} between {a[i]} and {b[j]}, once scaled."
        )
    return queries.new_tensor(distances).square_()
