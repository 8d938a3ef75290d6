"""Compatibility with torch, GPyTorch, pandas and multiprocessing."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import constraints, kernels
from numpy.testing import assert_allclose, assert_array_equal

from surrogates import GP, IDW, compare

FORK_SCRIPT = """
import multiprocessing, numpy as np, sklearn.cluster, surrogates
X = np.random.default_rng(0).random((700, 2))
def fit_models(_):
    models = surrogates.GP(), surrogates.RBFN(8)
    return [model.fit(X, np.sin(5 * X).sum(1)).predict(X, True)[0] for model in models]
expected = fit_models(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    np.testing.assert_allclose(pool.map_async(fit_models, [0]).get(60)[0], expected, atol=1e-3)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="fork is unsafe elsewhere")
def test_a_forked_child_fits_and_predicts():
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    result = subprocess.run(
        [sys.executable, "-c", FORK_SCRIPT], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_multiprocessing_sends_a_model_as_plain_bytes(make_model, table):
    X, y, queries = table
    model = make_model().fit(X, y)
    pickled = bytes(ForkingPickler.dumps(model))
    assert b"torch.multiprocessing" not in pickled and "torch.multiprocessing" in sys.modules
    assert_array_equal(ForkingPickler.loads(pickled).predict(queries), model.predict(queries))


def test_the_callers_inference_mode_does_not_affect_gradients(make_model, table):
    X, y, queries = table
    expected = make_model().fit(X, y).predict_gradient(queries)
    with torch.inference_mode():
        assert_allclose(make_model().fit(X, y).predict_gradient(queries), expected)


def test_gradients_from_several_threads(make_model, table):
    X, y, queries = table
    model = make_model().fit(X, y)
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(
            list(pool.map(model.predict_gradient, [queries] * 8)), [model.predict_gradient(queries)] * 8
        )


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.RBFKernel(),
        kernels.MaternKernel(ard_num_dims=2),
        kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=2, active_dims=[1, 0])),
        kernels.PeriodicKernel(active_dims=[0]) + kernels.LinearKernel(active_dims=[1]),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_gradients_through_gpytorch_kernels(make_gp, kernel, table):
    X, y, queries = table
    model = make_gp(kernel).fit(X, y)
    differences = [model.predict(queries + step) - model.predict(queries - step) for step in 1e-5 * np.eye(2)]
    before = model.predict(queries)
    assert_allclose(model.predict_gradient(queries), np.transpose(differences) / 2e-5, atol=2e-3, rtol=1e-3)
    assert_array_equal(model.predict(queries), before)


def test_a_constraint_without_a_transform_is_kept(table):
    limits = constraints.Interval(1.0, 2.0, transform=None, initial_value=1.5)
    model = GP(kernels.RBFKernel(lengthscale_constraint=limits)).fit(table[0], np.sin(9 * table[0][:, 0]))
    assert 1 <= model.to_gpytorch().covar_module.base_kernel.lengthscale.item() <= 2


def test_a_batch_of_kernels_is_rejected(table):
    with pytest.raises(ValueError, match="batch_shape"):
        GP(kernels.RBFKernel(batch_shape=torch.Size([2]))).fit(*table[:2])


def test_models_with_the_same_repr_are_both_compared(table):
    names = compare(*table[:2], [GP(kernels.MaternKernel(nu)) for nu in (2.5, 0.5)], folds=2).table["model"]
    assert {"GP", "GP 2"} <= set(names)


class PolarsTableStub:
    """The part of the Polars DataFrame interface that the library uses."""

    def __init__(self, **columns):
        self.columns = list(columns)
        self.values = columns

    def __getitem__(self, name):
        return self.values[name]


def test_a_third_party_table_is_read_by_column_name(table):
    X, y, _ = table
    a, b = X.T
    assert_allclose(IDW().fit(PolarsTableStub(a=a, b=b), y).predict(PolarsTableStub(b=b, a=a)), y)
    assert compare(PolarsTableStub(a=a, seed=np.arange(len(a)), y=y), "y", []).inputs == ["a"]


def test_a_masked_value_is_missing(table):
    with pytest.raises(ValueError, match="missing value.* row 0"):
        IDW().fit(table[0], np.ma.masked_equal(np.r_[-9999, table[1][1:]], -9999))


@pytest.mark.parametrize("fit", [IDW().fit, lambda X, y: compare(X, y, [])])
def test_sorting_only_one_table_is_rejected(fit, table):
    X = pd.DataFrame(table[0], columns=["a", "b"]).sort_values("a")
    y = pd.Series(table[1])
    with pytest.raises(ValueError, match="same row labels in different orders"):
        fit(X, y)
    fit(X, y.loc[X.index])


def test_multiindex_columns(table):
    X = pd.DataFrame(table[0], columns=pd.MultiIndex.from_tuples([("in", "a"), ("in", "b")]))
    assert compare(X, table[1], [IDW()]).best.score(X, table[1]) > 0.9


def test_a_boolean_column_is_the_same_with_or_without_the_category_dtype(table):
    X = pd.DataFrame({"a": table[0][:, 0], "on": table[0][:, 1] > 0.5})
    assert_allclose(IDW().fit(X.astype({"on": "category"}), table[1]).predict(X), table[1])
    assert compare(X.astype({"on": "category"}), table[1], [IDW()]).best.score(X, table[1]) > 0.8


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_worker_threads_can_initialize_cuda():
    script = "import numpy, surrogates; X = numpy.eye(30); surrogates.SGRBF(device='cuda').fit(X, X[0])"
    assert (
        subprocess.run([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": "4"}).returncode
        == 0
    )
