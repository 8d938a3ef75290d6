"""First use of GP in a process forked after the parent has started torch's OpenMP threads."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing
import sys

import numpy as np
import torch

import surrogates

torch.set_num_threads(2)
matrix = torch.rand(1000, 1000)
(matrix @ matrix).exp().sum()
assert "surrogates.models.gp.exact" not in sys.modules

X = np.random.default_rng(0).random((400, 2))

def fit_and_predict():
    model = surrogates.GP("matern52").fit(X, np.sin(5 * X).sum(1))
    return np.c_[np.transpose(model.predict(0.9 * X, return_std=True)), model.predict_gradient(0.9 * X)]

with multiprocessing.get_context("fork").Pool(1) as pool:
    actual = pool.apply_async(fit_and_predict).get(timeout=60)
np.testing.assert_allclose(actual, fit_and_predict(), atol=1e-3)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="fork is unsafe on other platforms")
def test_first_use_in_forked_child_does_not_deadlock():
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
