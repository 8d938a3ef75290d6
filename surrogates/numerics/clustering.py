"""k-means, with a cap on the size of a cluster."""

import math
from functools import cache

import numpy as np
import torch
from sklearn.cluster import KMeans
from threadpoolctl import ThreadpoolController
from torch import Tensor

from surrogates.numerics.neighbors import jitter_points
from surrogates.numerics.parallel import get_thread_count

# Past both of these limits k-means runs hierarchically, or its time would grow as the square of the rows.
MAX_FLAT_CLUSTERS = 128
MAX_FLAT_PAIRS = 2e7
MAX_BRANCHES = 32  # of an upper level, which only has to be approximate
ROWS_PER_BRANCH = 1000
MAX_ITERATIONS = 30  # later ones move few rows
ROWS_PER_THREAD = 256  # scikit-learn's chunk


@cache
def _get_openmp_pools() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _run_kmeans(points: np.ndarray, k: int, seed: int, init: str, subsample: bool) -> np.ndarray:
    # As many threads as torch has, which is one after a fork; and no idle ones, of which Windows warns.
    thread_count = min(torch.get_num_threads(), get_thread_count(), math.ceil(len(points) / ROWS_PER_THREAD))
    with _get_openmp_pools().limit(limits=thread_count):
        model = KMeans(k, init=init, n_init=1, max_iter=MAX_ITERATIONS, random_state=seed)
        if not subsample:
            return model.fit(points).labels_
        sample = np.random.default_rng(seed).permutation(len(points))[: ROWS_PER_BRANCH * k]
        return model.fit(points[sample]).predict(points)


def find_clusters(points: Tensor, k: int, seed: int, max_size: float = math.inf) -> list[Tensor]:
    """The row indices of `k` clusters, or of more where one had to be split to keep within `max_size`."""
    array = jitter_points(points).cpu().numpy()
    # For many clusters, k-means++ nearly doubles the time to gain 1%.
    init = "k-means++" if k <= MAX_FLAT_CLUSTERS else "random"

    def split(rows: np.ndarray, k: int) -> list[np.ndarray]:
        if k == 1 and len(rows) <= max_size:
            return [rows]
        if k == 1:
            k = math.ceil(len(rows) / max_size)
        is_upper_level = k > MAX_FLAT_CLUSTERS and len(rows) * k > MAX_FLAT_PAIRS
        branch_count = min(math.isqrt(k), MAX_BRANCHES) if is_upper_level else k
        labels = _run_kmeans(array[rows], branch_count, seed, init, is_upper_level)
        branches = np.split(rows[np.argsort(labels, kind="stable")], np.cumsum(np.bincount(labels))[:-1])
        branches = [branch for branch in branches if len(branch)]
        # Each branch gets one cluster, and the rest are allocated by size.
        offsets = np.cumsum([0] + [len(branch) - 1 for branch in branches])
        counts = 1 + np.diff(offsets * (k - len(branches)) // max(offsets[-1], 1))
        return [
            leaf for branch, count in zip(branches, counts, strict=True) for leaf in split(branch, int(count))
        ]

    clusters = split(np.arange(len(array)), k)
    return list(
        torch.as_tensor(np.concatenate(clusters), device=points.device).split(list(map(len, clusters)))
    )


def compute_centroids(points: Tensor, clusters: list[Tensor]) -> Tensor:
    sizes = clusters[0].new_tensor([len(rows) for rows in clusters])
    return torch.segment_reduce(points[torch.cat(clusters)], "mean", lengths=sizes)
