"""Where each expert's settings lie, and the three ways to weight the experts at a query."""

from dataclasses import dataclass
from functools import cached_property

from gpytorch.kernels import Kernel
from torch import Tensor

from surrogates.models.gp.covariance import embed
from surrogates.models.gp.kernel_spec import KernelSpec
from surrogates.numerics.neighbors import NeighborIndex, compute_taper_weights

BLENDED_COUNT = 4  # experts
OUTSIDE_WEIGHT = 1e-6  # of an expert beyond its settings, which matters only where no other has any
MIN_RELATIVE_WEIGHT = 1e-5  # an expert with less is not evaluated


@dataclass(eq=False, repr=False)
class Partition:
    metric: Kernel  # whose length scales define distances
    metric_spec: KernelSpec | None
    centers: Tensor  # in that kernel's coordinates
    squared_radii: Tensor  # from each center to its expert's farthest setting
    combine: str

    @cached_property
    def neighbors(self) -> NeighborIndex:
        return NeighborIndex(self.centers)

    def compute_weights(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For each query, the indices of the nearest experts and their weights."""
        points = embed(self.metric, x)
        count = {"closest": 1, "blend": BLENDED_COUNT + 1}.get(self.combine, len(self.centers))
        nearest = self.neighbors.find_nearest(points, count)
        squared = self.neighbors.compute_squared_distances(points, nearest).clamp_min(1e-30)
        if self.combine == "blend":
            # An expert is best at the center of its settings. Weighting by variance blends no better, and
            # would need every Cholesky factor.
            depth = self.squared_radii[nearest] / squared
            weights = (depth - 1).clamp_min(0).square() + OUTSIDE_WEIGHT * depth.square()
            if nearest.shape[1] > BLENDED_COUNT:
                nearest = nearest[:, :-1]
                weights = weights[:, :-1] * compute_taper_weights(squared)
        else:  # De Mulder et al., section III-C: inverse distance weighting with power 1
            weights = squared.rsqrt()
        weights = (weights - MIN_RELATIVE_WEIGHT * weights.amax(1, keepdim=True)).clamp_min(0)
        return nearest, weights / weights.sum(1, keepdim=True)


def group_by_expert(nearest: Tensor, weights: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
    """For each expert that has any weight, the indices of the queries at which it has, and its weights."""
    sorted_experts, order = nearest.masked_fill(weights == 0, -1).flatten().sort(stable=True)
    experts, counts = (part.tolist() for part in sorted_experts.unique_consecutive(return_counts=True))
    queries = (order // nearest.shape[1]).split(counts)
    own_weights = weights.flatten()[order].split(counts)
    return {j: (rows, own) for j, rows, own in zip(experts, queries, own_weights, strict=True) if j >= 0}
