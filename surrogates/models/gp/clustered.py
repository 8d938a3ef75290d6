"""A Gaussian process per cluster: De Mulder et al., sections III-B and III-C, and our blend of them.

    GP-closest:  ν̂(x) = ν̂ⱼ(x),  for the cluster j whose centre μⱼ is nearest
    GP-average:  ν̂(x) = Σⱼ wⱼ(x) ν̂ⱼ(x) / Σⱼ wⱼ(x),  with wⱼ(x) = 1 / ‖x − μⱼ‖

Each ν̂ⱼ is an `Expert`, and `partition.py` has the weights.
"""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from surrogates.models.gp.committee import Committee
from surrogates.models.gp.covariance import embed
from surrogates.models.gp.data import GPData
from surrogates.models.gp.exact import GaussianProcess, check_size, train_single_expert
from surrogates.models.gp.hyperparameters import GPHyperparameters
from surrogates.models.gp.kernel_spec import KernelSpec
from surrogates.models.gp.partition import Partition
from surrogates.models.gp.search import SearchPlan, search_kernel
from surrogates.models.gp.training import Trainer
from surrogates.models.gp.tuning import MAX_EXACT_SETTINGS, tune_hyperparameters
from surrogates.numerics.clustering import compute_centroids, find_clusters
from surrogates.numerics.neighbors import NeighborIndex, jitter_points
from surrogates.preprocessing.parameters import check_parameter
from surrogates.preprocessing.training_data import TrainingData
from surrogates.uncertainty.predictor import HeldOutMoments

MEAN_CLUSTER_SHARE = 0.63  # of `max_cluster_size`: k-means then seldom exceeds that
EXPERT_SIZE = 1000  # settings; its cost grows as the cube
MAX_FACTOR_ELEMENTS = 2**23  # 64 MiB of Cholesky factors; with more, variances come from the nearest settings


def _extend_clusters(
    clusters: list[Tensor], centers: Tensor, points: Tensor, size: int
) -> tuple[list[Tensor], Tensor]:
    """Each cluster, filled up to `size` rows from around its center; and its squared radius."""
    neighbors = NeighborIndex(jitter_points(points))
    neighborhoods = neighbors.find_nearest(centers, max(size, 1))
    sizes = [len(rows) for rows in clusters]
    labels = torch.repeat_interleave(neighborhoods.new_tensor(sizes))[torch.cat(clusters).argsort()]
    is_own = labels[neighborhoods] == torch.arange(len(clusters), device=labels.device)[:, None]
    others = neighborhoods.gather(1, is_own.argsort(stable=True))
    members = [
        torch.cat([own, rows[: max(size - len(own), 0)]]) for own, rows in zip(clusters, others, strict=True)
    ]
    padded = pad_sequence(members, batch_first=True, padding_value=-1)
    squared = neighbors.compute_squared_distances(centers, padded) * (padded >= 0)
    return members, squared.amax(1).clamp_min(1e-12)


@dataclass(eq=False, repr=False, kw_only=True)
class ClusteredGP(GaussianProcess):
    """An exact GP, or expert, for each k-means cluster of the runs. Its cost grows as the rows do.

    Experts overlap, and on a small table each has every row. Give `overlap=0` for clusters to differ there.

    Parameters
    ----------
    kernel, trend, noise
        As for `GP`.
    combine : "blend", "closest" or "average"
        A smooth blend of the four nearest experts; the paper's GP-closest; or its GP-average, of all
        experts by inverse distance.
    n_clusters : "auto" or int
        How many clusters k-means makes. One that exceeds the cap is split, which makes more.
    max_cluster_size : int
        The cap on a cluster's own distinct rows.
    overlap : "auto" or int
        Each expert adds the rows nearest its centre until it has this many; 0 adds none. "auto" is
        the whole table up to about 2,900 distinct rows, which makes one exact GP, and 1,000 from 4,000 on.
    length_scales : "auto", "shared" or "local"
        One set for all clusters; a set learned in each, as in the paper; or with "auto" a shared set
        that the worst clusters adapt where that predicts better.
    scale : "auto", "range" or None
        Clusters are compact in units of the shared length scales, of each input's range, or unscaled.
    random_state : int
        Seeds k-means.
    output_transform : None or "log"
    output_range : None or (low, high)
        Bounds that no prediction, interval or draw crosses. An end that is None is left to the runs.
    distribution : "auto" or "symmetric"
        "auto" takes the bounds, skew and modes that held-out runs show. "symmetric" is always a Student-t.
    device : "cpu" or "cuda"
    """

    combine: str = "blend"
    n_clusters: int | str = "auto"
    max_cluster_size: int = 500
    overlap: int | str = "auto"
    length_scales: str = "auto"
    scale: str | None = "auto"
    random_state: int = 0

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_parameter(self, "combine", "blend", "closest", "average")
        check_parameter(self, "n_clusters", "auto", number="a positive integer")
        check_parameter(self, "max_cluster_size", number="a positive integer")
        check_parameter(self, "overlap", "auto", number="an integer, zero or more")
        check_parameter(self, "length_scales", "auto", "shared", "local")
        check_parameter(self, "scale", "auto", "range", None)
        check_parameter(self, "random_state", number="an integer, zero or more")

    @property
    def _allows_log_inputs(self) -> bool:
        return super()._allows_log_inputs and self.scale is not None

    def _get_min_setting_count(self, data: TrainingData) -> int:
        return max(
            super()._get_min_setting_count(data), 0 if self.n_clusters == "auto" else int(self.n_clusters)
        )

    def _get_expert_size(self, n: int) -> int:
        """For a table of `n` settings."""
        if self.overlap != "auto":
            return min(n, int(self.overlap))
        # Experts shrink gradually as the table grows, and one serves for all for as long as that is cheaper.
        size = max(EXPERT_SIZE, round(MAX_EXACT_SETTINGS**2 / n))
        cluster_count = n / (MEAN_CLUSTER_SHARE * self.max_cluster_size)
        return n if n <= MAX_EXACT_SETTINGS or n**3 <= cluster_count * size**3 else size

    def _learn_hyperparameters(
        self, hyper: GPHyperparameters, data: GPData, plan: SearchPlan
    ) -> GPHyperparameters:
        n = len(data)
        if self.n_clusters != "auto" and int(self.n_clusters) > n:
            raise ValueError(
                f"{self.n_clusters} clusters need at least {self.n_clusters} distinct rows, but X has {n}."
            )
        size = self._get_expert_size(n)
        check_size(max(size, min(n, self.max_cluster_size)))
        if self.n_clusters != "auto" and self.trend == "linear" and size < n:
            mean_size = max(size, n / int(self.n_clusters))
            coefficient_count = data.x.shape[1] + 1
            if mean_size < 2 * coefficient_count:
                warnings.warn(
                    f"n_clusters={self.n_clusters} leaves about {mean_size:.0f} distinct rows in each "
                    f"cluster, for a linear trend with {coefficient_count} coefficients. Predictions may "
                    "lie far outside the runs. Use fewer clusters.",
                    stacklevel=2,
                )
        if self.kernel == "auto":
            return search_kernel(hyper, data, plan)
        if size < n and self.scale != "auto" and self.length_scales == "local":
            return hyper  # the paper's model shares nothing between clusters
        return tune_hyperparameters(hyper, data, max_exact=min(size, MAX_EXACT_SETTINGS))

    def _train_committee(self, hyper: GPHyperparameters, data: GPData) -> tuple[Committee, HeldOutMoments]:
        n = len(data)
        mean_size = MEAN_CLUSTER_SHARE * self.max_cluster_size
        cluster_count = min(
            n, math.ceil(n / mean_size) if self.n_clusters == "auto" else int(self.n_clusters)
        )
        metric, metric_spec = self._build_metric(hyper, data)
        points = embed(metric, data.x)
        clusters = find_clusters(points, cluster_count, self.random_state, self.max_cluster_size)
        means = compute_centroids(data.x, clusters)
        sizes = clusters[0].new_tensor([len(rows) for rows in clusters])

        expert_size = self._get_expert_size(n)
        if expert_size == n:  # every expert would be the same
            committee, held_out = train_single_expert(hyper, data)
            return replace(committee, cluster_centers=means, cluster_sizes=sizes), held_out
        centers = compute_centroids(points, clusters)
        members, squared_radii = _extend_clusters(clusters, centers, points, expert_size)
        partition = Partition(metric, metric_spec, centers, squared_radii, self.combine)
        experts, held_out = Trainer(data, partition, clusters, members).train_experts(
            hyper, self.length_scales
        )
        committee = Committee(experts, partition, means, sizes)
        # Local variances have the right pattern but not the right size, so they need calibration.
        if not self._is_plain_posterior and sum(len(rows) ** 2 for rows in members) > MAX_FACTOR_ELEMENTS:
            return committee.with_local_variances(held_out)
        return committee, held_out

    def _build_metric(self, hyper: GPHyperparameters, data: GPData) -> tuple[Any, KernelSpec | None]:
        """The kernel in whose length scales clusters are compact."""
        if self.scale == "auto":
            return hyper.quantize(data.x).kernel, hyper.spec
        spec = KernelSpec("rbf")
        values = {} if self.scale else {"raw_lengthscale": -data.x.new_tensor(data.inputs.span).log()}
        return spec.build(data.x, values), spec

    @property
    def centers_(self) -> Any:
        """The mean of each cluster's rows, in the inputs' own units."""
        return self._read_predictors(lambda committee, inputs: inputs.unscale(committee.cluster_centers))

    @property
    def cluster_sizes_(self) -> Any:
        return self._read_predictors(lambda committee, _: committee.cluster_sizes)
