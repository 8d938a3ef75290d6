import gpytorch
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from surrogates import GP
from surrogates.models.gp.kernels import FAMILIES


def predict_dense(X, y, Q, length_scales, nugget):
    """De Mulder's emulator by dense algebra: the Student-t's mean, squared scale and degrees of freedom."""
    A, U = (np.exp(-cdist(Z / length_scales, X / length_scales, "sqeuclidean") / 2) for Z in (X, Q))
    A += nugget * np.eye(len(X))
    H, h = np.c_[np.ones(len(X)), X], np.c_[np.ones(len(Q)), Q]
    W = np.linalg.inv(H.T @ np.linalg.solve(A, H))
    beta = W @ H.T @ np.linalg.solve(A, y)
    alpha = np.linalg.solve(A, y - H @ beta)
    V = np.linalg.solve(A, U.T).T
    dof = len(X) - len(beta)
    variance_ratio = 1 + nugget - (U * V).sum(1) + ((h - V @ H) @ W * (h - V @ H)).sum(1)
    return h @ beta + U @ alpha, (y - H @ beta) @ alpha / dof * variance_ratio, dof


@pytest.mark.parametrize(("n", "noise"), [(12, 0), (60, 0), (800, "constant"), (801, "constant")])
def test_posterior_matches_dense_solve(n, noise, rng):
    X, Q = rng.random((n, 3)) * [1, 10, 100], rng.random((30, 3)) * [1, 10, 100]
    y = np.sin(6 * X[:, 0]) + np.cos(X[:, 1] / 2) * X[:, 2] / 50 + 0.1 * rng.normal(size=n)
    model = GP("rbf", trend="linear", noise=noise).fit(X, y)
    mean, scale, dof = predict_dense(X, y, Q, model.length_scales_, model.noise_ / model.variance_)
    t = stats.t(dof, mean, np.sqrt(scale))
    assert_allclose(model.predict(Q, return_std=True), [mean, t.std()], atol=1e-5)
    assert_allclose(model.predict_interval(Q, 0.9), t.interval(0.9), atol=1e-5)


@pytest.mark.parametrize("n", [100, 801])
@pytest.mark.parametrize("kernel", ["rbf", "product_matern32", "rotated_warped_matern52"])
def test_posterior_matches_gpytorch(n, kernel, rng):
    X, Q = rng.random((n, 2)) * 50 + 7, rng.random((30, 2)) * 50 + 7
    model = GP(kernel, trend=None, noise="constant").fit(X, np.sin(X / 9).sum(1) + rng.normal(40, 0.1, n))
    exact = model.to_gpytorch()
    assert isinstance(exact, gpytorch.models.ExactGP)
    with torch.no_grad():
        latent = exact(torch.tensor(Q))
        assert_allclose(model.predict(Q, True, include_noise=False), [latent.mean, latent.stddev], atol=1e-6)
        assert_allclose(model.predict(Q, True)[1], exact.likelihood(latent).stddev, atol=1e-6)


def test_exported_model_includes_trend_and_replicates(table, rng):
    X, y, Q = table
    model = GP(trend="linear").fit(np.r_[X, X[:60]], np.r_[y, y[:60] + rng.normal(0, 0.05, 60)])
    before = torch.get_rng_state()
    assert_allclose(model.to_gpytorch()(torch.tensor(Q)).mean.detach(), model.predict(Q), atol=1e-6)
    assert torch.equal(before, torch.get_rng_state())


def test_optimum_matches_scikit_learn(table):
    X, y, Q = table
    kernel = ConstantKernel() * Matern([1, 1], nu=2.5) + WhiteKernel(0.01)
    reference = GaussianProcessRegressor(kernel, normalize_y=True).fit(X, y)
    actual = GP("matern52", trend=None, noise="constant").fit(X, y)
    theta = np.log([actual.variance_ / y.var(), *actual.length_scales_, actual.noise_ / y.var()])
    assert reference.log_marginal_likelihood(theta) == pytest.approx(
        reference.log_marginal_likelihood(), abs=0.05
    )
    assert_allclose(actual.predict(Q, return_std=True), reference.predict(Q, return_std=True), atol=0.002)


@pytest.mark.parametrize(
    "kernel", [*FAMILIES, "rotated_modulated_bent_warped_matern32", gpytorch.kernels.RQKernel()], ids=str
)
def test_predict_gradient_matches_finite_differences(kernel, table):
    X, y, Q = table
    model = GP(kernel, trend="linear").fit(X, y)
    numeric = [(model.predict(Q + h) - model.predict(Q - h)) / 2e-5 for h in 1e-5 * np.eye(2)]
    # Matérn 1/2 kernels are not differentiable at the training points, so a few differences are inaccurate.
    assert np.isclose(model.predict_gradient(Q).T, numeric, atol=1e-3).mean() > 0.95


def test_known_noise_is_not_tuned(table):
    assert GP(noise=0.04).fit(*table[:2]).noise_ == pytest.approx(0.04)


def test_stock_kernel_matches_named_kernel_and_is_not_mutated(make_gp, table):
    X, y, Q = table
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(2.5, ard_num_dims=2))
    actual = make_gp(kernel, noise="constant").fit(X, y).predict(Q, return_std=True)
    assert_allclose(
        actual, make_gp("matern52", noise="constant").fit(X, y).predict(Q, return_std=True), atol=0.03
    )
    assert kernel.raw_outputscale == 0 and kernel.raw_outputscale.dtype == torch.float32


def test_frozen_kernel_is_not_tuned(table):
    X, y, Q = table
    kernel = gpytorch.kernels.RBFKernel().double().requires_grad_(False)
    kernel.lengthscale = torch.tensor(0.05).double()
    model = GP(kernel, trend="linear", noise=0).fit(X, y)
    assert_allclose(model.predict(Q), predict_dense(X, y, Q, 0.05 * np.ptp(X, axis=0), 0)[0], atol=1e-6)


@pytest.mark.parametrize(
    ("f", "expected_prefix"),
    [
        (lambda X: np.sin(5 * (X[:, 0] - X[:, 1] + X[:, 2])), "rotated"),
        (lambda X: np.sin(2 * np.log(X[:, 0] + 0.01)) + X[:, 1], "warped"),
        (lambda X: np.abs(X - 0.4).sum(1), "product"),
    ],
)
def test_auto_selects_kernel_that_matches_function_structure(f, expected_prefix, rng):
    X, Q = rng.random((300, 3)), rng.random((500, 3))
    selected = GP().fit(X, f(X))
    baseline = GP("matern52").fit(X, f(X))
    assert expected_prefix in selected.kernel_
    assert np.median(abs(f(Q) - selected.predict(Q))) < 0.7 * np.median(abs(f(Q) - baseline.predict(Q)))


def test_too_many_or_too_few_rows_raise(rng):
    with pytest.raises(ValueError, match="at most 20,000.*ClusteredGP"):
        GP().fit(rng.random((20_001, 1)), rng.random(20_001))
    with pytest.raises(ValueError, match="at least 5 distinct rows"):
        GP(trend="linear").fit(rng.random((4, 3)), rng.random(4))


def test_replicate_weights_apply_only_where_they_reduce_error(rng):
    def compute_rmses(truth, sample_outputs):
        X, Q = np.linspace(0, 1, 60).repeat(4)[:, None], np.linspace(0, 1, 200)[:, None]
        tables = [sample_outputs(truth(X[:, 0]), X[:, 0]) for _ in range(8)]
        fits = [[GP(noise=noise).fit(X, y).predict(Q) for y in tables] for noise in ("auto", "constant")]
        return np.sqrt(np.mean((np.array(fits) - truth(Q[:, 0])) ** 2, axis=(1, 2)))

    # With skewed noise, low sample variance correlates with low sample mean, so weights would add bias.
    varying, constant = compute_rmses(
        lambda x: 1 / (0.1 + x), lambda mean, x: mean * rng.gamma(3, 1 / 3, len(x))
    )
    assert varying < 1.1 * constant
    varying, constant = compute_rmses(
        lambda x: np.sin(6 * x), lambda mean, x: rng.normal(mean, 0.02 + (abs(x - 0.5) < 0.1))
    )
    assert varying < 0.8 * constant
