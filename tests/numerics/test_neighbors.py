import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from surrogates.numerics.neighbors import NeighborIndex


@pytest.mark.parametrize("n, d", [(1, 3), (17, 3), (1000, 8), (3000, 8), (3000, 2)])
@pytest.mark.parametrize("k", [1, 17, 40])
def test_every_way_to_search_finds_the_nearest_in_order(n, d, k):
    points, queries = np.split(np.random.default_rng(0).random((n + 300, d)), [n])
    found = NeighborIndex(torch.tensor(points)).find_nearest(torch.tensor(queries), k)
    assert np.array_equal(found, cdist(queries, points).argsort()[:, :k])
