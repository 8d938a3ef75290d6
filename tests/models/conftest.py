from functools import partial

import numpy as np
import pytest
import torch

from surrogates import GP, IDW, RBFN, SGRBF, ClusteredGP

# On a small table the default ClusteredGP is one exact GP, so these parameters force several experts.
MODELS = {
    "IDW": IDW,
    "RBFN": RBFN,
    "SGRBF": SGRBF,
    "GP": GP,
    "ClusteredGP": partial(ClusteredGP, max_cluster_size=30, overlap=60),
}


@pytest.fixture(params=["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def device(request):
    """Where there is a GPU, every test of a model runs on it too."""
    return request.param


@pytest.fixture(params=MODELS)
def make_model(request, device):
    return partial(MODELS[request.param], device=device)


@pytest.fixture(params=["GP", "ClusteredGP"])
def make_gp(request, device):
    return partial(MODELS[request.param], device=device)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def table(rng):
    """Noisy runs of a smooth function, and some queries."""
    X = rng.random((150, 2))
    return X, np.sin(5 * X[:, 0]) + X[:, 1] ** 2 + 0.05 * rng.normal(size=150), rng.random((40, 2))
