"""User-defined kernels: composite GPyTorch kernels, bounded priors and new families."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from gpytorch import constraints, kernels, priors
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from surrogates import GP, load, save
from surrogates.models.gp.kernels import FAMILIES, KernelFamily, Radial


def evaluate_additive_function(X):
    return np.sin(5 * X[:, 0]) * np.cos(2 * X[:, 1]) + 2 * X[:, 2]


@pytest.fixture
def additive_table(rng):
    X = rng.random((150, 3))
    return X, evaluate_additive_function(X) + 0.05 * rng.normal(size=150), rng.random((40, 3))


def build_additive_kernel():
    return kernels.RBFKernel(ard_num_dims=2, active_dims=[0, 1]) + kernels.LinearKernel(active_dims=[2])


def test_additive_kernel_matches_dense_solve(additive_table):
    X, y, Q = additive_table
    model = GP(build_additive_kernel(), trend=None, noise="constant").fit(X, y)
    linear_variance = model.to_gpytorch().covar_module.base_kernel.kernels[1].variance.item()

    def compute_kernel(A, B):
        scales = model.length_scales_[:2]
        rbf = np.exp(-cdist(A[:, :2] / scales, B[:, :2] / scales, "sqeuclidean") / 2)
        a, b = ((rows[:, 2] - X[:, 2].min()) / np.ptp(X[:, 2]) for rows in (A, B))
        return model.variance_ * (rbf + linear_variance * np.outer(a, b))

    weights = np.linalg.solve(compute_kernel(X, X) + model.noise_ * np.eye(len(X)), compute_kernel(X, Q)).T
    mean, sd = model.predict(Q, return_std=True, include_noise=False)
    assert_allclose(mean, y.mean() + weights @ (y - y.mean()), atol=1e-7)
    assert_allclose(sd**2, np.diag(compute_kernel(Q, Q) - weights @ compute_kernel(X, Q)), rtol=1e-5)
    assert model.length_scales_[2] == np.inf


def test_additive_kernel_fits_with_default_options(make_gp, additive_table):
    X, y, Q = additive_table
    assert make_gp(build_additive_kernel()).fit(X, y).score(Q, evaluate_additive_function(Q)) > 0.99


def test_length_scales_follow_active_dims(additive_table):
    X, y, _ = additive_table
    kernel = kernels.RBFKernel(active_dims=[2]) + kernels.ScaleKernel(
        kernels.MaternKernel(ard_num_dims=2, active_dims=[1, 0])
    )
    model = GP(kernel).fit(X, y)
    rbf, scaled = model.to_gpytorch().covar_module.base_kernel.kernels
    expected = torch.cat([scaled.base_kernel.lengthscale[0].flip(0), rbf.lengthscale[0]]).detach().numpy()
    assert_allclose(model.length_scales_, expected * np.ptp(X, axis=0))


def test_length_scales_raise_if_an_input_has_several(table):
    model = GP(kernels.RBFKernel() + kernels.MaternKernel()).fit(*table[:2])
    with pytest.raises(AttributeError, match="no single length scale"):
        _ = model.length_scales_


@pytest.mark.parametrize("low, high", [(0.5, 1.0), (0.01, 0.05), (0.1, 5.0)])
def test_uniform_prior_equals_interval_constraint(low, high, table):
    X, y, _ = table
    with_prior = kernels.RBFKernel(ard_num_dims=2, lengthscale_prior=priors.UniformPrior(low, high))
    bounded = kernels.RBFKernel(ard_num_dims=2, lengthscale_constraint=constraints.Interval(low, high))
    actual = GP(with_prior).fit(X, y).length_scales_ / np.ptp(X, axis=0)
    assert_allclose(actual, GP(bounded).fit(X, y).length_scales_ / np.ptp(X, axis=0), rtol=0.03)
    assert np.all((actual > low - 1e-7) & (actual < high + 1e-7))


def test_uniform_priors_bound_parameters_of_nested_kernels(make_gp, table):
    X, y, Q = table
    inner = kernels.RBFKernel(lengthscale_prior=priors.UniformPrior(0.5, 1))
    kernel = kernels.ScaleKernel(inner, outputscale_prior=priors.UniformPrior(2, 3)) + kernels.LinearKernel()
    model = make_gp(kernel).fit(X, y)
    for expert in model.experts_:
        fitted = expert.covar_module.base_kernel.kernels[0]
        assert 0.5 <= fitted.base_kernel.lengthscale.item() <= 1
        assert 2 <= fitted.outputscale.item() <= 3
    assert np.isfinite(model.predict(Q, return_std=True)).all()


def test_uniform_prior_disjoint_from_constraint_raises(table):
    kernel = kernels.RBFKernel(
        lengthscale_prior=priors.UniformPrior(0.5, 1), lengthscale_constraint=constraints.Interval(2, 3)
    )
    with pytest.raises(ValueError, match="lengthscale_prior.*constraint"):
        GP(kernel).fit(*table[:2])


class CauchyFamily(KernelFamily):
    def forward(self, x1, x2, diag=False, **params):
        squared = self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, diag=diag, square_dist=True)
        return 1 / (1 + squared)


class CauchyRadial(Radial, CauchyFamily):
    def compute_correlations(self, squared, needs_slopes):
        k = 1 / (1 + squared)
        return k, 2 * k.square()


@pytest.mark.parametrize("family", [CauchyFamily, CauchyRadial])
def test_registered_family_has_transforms_and_is_tried_by_auto(family, table, monkeypatch):
    X, y, Q = table
    constructor = Mock(side_effect=family)
    monkeypatch.setitem(FAMILIES, "cauchy", constructor)
    expected = GP().fit(X, y).predict(Q)
    assert constructor.called
    model = GP("rotated_warped_cauchy").fit(X, y)
    assert_allclose(model.predict(Q), expected, atol=0.05)
    assert_allclose(model.from_arrays(model.to_arrays()).predict(Q), model.predict(Q))
    assert_allclose(model.to_gpytorch()(torch.tensor(Q)).mean.detach(), model.predict(Q), atol=1e-6)


def test_a_file_with_an_unregistered_family_names_it(table, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setitem(FAMILIES, "cauchy", CauchyFamily)
        save(GP("cauchy").fit(*table[:2]), tmp_path / "model.npz")
    with pytest.raises(ValueError, match="uses the kernel 'cauchy', which this installation"):
        load(tmp_path / "model.npz")
