"""The exported ExactGP, against finite differences, dense algebra and stock GPyTorch."""

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from surrogates import GP
from surrogates.models.gp.kernels import FAMILIES
from surrogates.models.gp.objectives import RestrictedLikelihood
from surrogates.models.gp.optimization import compute_loss

SMOOTH_KERNELS = [name for name in FAMILIES if not name.endswith("12")]
# Trend variance over kernel variance. It approximates a flat prior, with an error of about its inverse.
TREND_VARIANCE_RATIO = 1e5


def assert_hessian_matches_finite_differences(model, point):
    exported = model.to_gpytorch()
    actual = torch.autograd.functional.hessian(lambda x: exported(x[None]).mean[0], torch.tensor(point))
    steps = 1e-6 * np.eye(len(point))
    expected = (model.predict_gradient(point + steps) - model.predict_gradient(point - steps)) / 2e-6
    assert np.abs(expected).max() > 0.1
    assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("kernel", ["auto", *SMOOTH_KERNELS, "rotated_modulated_bent_warped_matern52"])
@pytest.mark.parametrize("at_training_point", [False, True])
def test_hessian_of_mean_matches_finite_differences(kernel, at_training_point, table):
    X, y, Q = table
    model = GP(kernel).fit(X, y)
    for point in (X if at_training_point else Q)[3:9]:
        assert_hessian_matches_finite_differences(model, point)


def test_hessian_of_mean_includes_function_trend(table):
    X, y, Q = table
    model = GP("rbf", trend=lambda X: np.sin(5 * X[:, 0])).fit(X, y)
    exported = model.to_gpytorch()
    point = Q[0]
    actual = torch.autograd.functional.hessian(lambda x: exported(x[None]).mean[0], torch.tensor(point))
    corners = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    steps = 1e-3 * np.eye(2)
    expected = [
        [sum(i * j * model.predict([point + i * a + j * b])[0] for i, j in corners) / 4e-6 for b in steps]
        for a in steps
    ]
    assert_allclose(actual, expected, atol=1e-2)


def sample_runs(rng, replicate_counts):
    X = rng.random((len(replicate_counts), 2)).repeat(replicate_counts, axis=0) * [10, 2] + 3
    return X, 7 + np.sin(X[:, 0] / 2) + X[:, 1] ** 2 / 9 + 0.1 * rng.normal(size=len(X))


@pytest.fixture(params=[[1] * 30, [1, 2, 5] * 10], ids=["unreplicated", "replicated"])
def runs(request, rng):
    return sample_runs(rng, request.param)


def assert_posterior_matches_dense_solve(exported, model, X, y, Q):
    """Condition an RBF GP with the hyperparameters of `model` on every run, without pooling replicates."""

    def compute_kernel(A, B):
        scales = model.length_scales_
        return model.variance_ * np.exp(-cdist(A / scales, B / scales, "sqeuclidean") / 2)

    level = model.to_gpytorch().mean_module(torch.zeros(1, 2).double()).item()
    weights = np.linalg.solve(compute_kernel(X, X) + model.noise_ * np.eye(len(X)), compute_kernel(X, Q)).T
    with torch.no_grad():
        posterior = exported(torch.tensor(Q))
        assert_allclose(posterior.mean, level + weights @ (y - level), atol=1e-7)
        expected = compute_kernel(Q, Q) - weights @ compute_kernel(X, Q)
        assert_allclose(posterior.covariance_matrix, expected, atol=1e-7)


@pytest.mark.parametrize("fast_pred_var", [False, True])
def test_fantasy_models_match_dense_solve(runs, fast_pred_var, rng):
    X, y = runs
    Q, _ = sample_runs(rng, [1] * 8)
    model = GP("rbf", noise="constant").fit(X, y)
    fantasy = exported = model.to_gpytorch()
    with gpytorch.settings.fast_pred_var(fast_pred_var):
        exported(torch.tensor(Q))  # GPyTorch requires a prediction before get_fantasy_model
        for _ in range(2):
            new_X, new_y = sample_runs(rng, [1, 2])
            fantasy = fantasy.get_fantasy_model(torch.tensor(new_X), torch.tensor(new_y))
            X, y = np.r_[X, new_X], np.r_[y, new_y]
            assert_posterior_matches_dense_solve(fantasy, model, X, y, Q)
    assert_posterior_matches_dense_solve(fantasy.train().eval(), model, X, y, Q)  # without GPyTorch's cache
    assert_posterior_matches_dense_solve(exported, model, *runs, Q)


def test_fantasies_at_the_training_inputs_count_as_one_run_each(runs, rng):
    X, y = runs
    Q, _ = sample_runs(rng, [1] * 8)
    model = GP("rbf", noise="constant").fit(X, y)
    exported = model.to_gpytorch()
    exported(torch.tensor(Q))
    new_X, new_y = exported.train_inputs[0], exported.train_targets + 0.3
    fantasy = exported.get_fantasy_model(new_X, new_y)
    assert_posterior_matches_dense_solve(fantasy, model, np.r_[X, new_X], np.r_[y, new_y], Q)


def test_batch_of_fantasies_matches_separate_fantasies(runs, rng):
    Q = torch.tensor(sample_runs(rng, [1] * 8)[0])
    exported = GP("rbf", noise="constant").fit(*runs).to_gpytorch()
    exported(Q)
    new_X, new_y = map(torch.tensor, sample_runs(rng, [1] * 6))
    new_X, new_y = new_X.view(2, 3, 2), new_y.view(2, 3)
    with torch.no_grad():
        batch = exported.get_fantasy_model(new_X, new_y)(Q)
        for index in range(2):
            expected = exported.get_fantasy_model(new_X[index], new_y[index])(Q)
            assert_allclose(batch.mean[index], expected.mean, atol=1e-8)
            assert_allclose(batch.variance[index], expected.variance, atol=1e-8)


@pytest.mark.parametrize("row_count", [5, 30, 45])
def test_set_train_data_replaces_the_runs(runs, row_count, rng):
    model = GP("rbf", noise="constant").fit(*runs)
    exported = model.to_gpytorch()
    X, y = sample_runs(rng, [1] * row_count)
    exported.set_train_data(torch.tensor(X), torch.tensor(y), strict=False)
    assert_posterior_matches_dense_solve(exported, model, X, y, runs[0][:8])

    mll = gpytorch.ExactMarginalLogLikelihood(exported.likelihood, exported.train())
    prior = exported(*exported.train_inputs)
    matrix = prior.covariance_matrix + model.noise_ * torch.eye(row_count).double()
    expected = torch.distributions.MultivariateNormal(prior.mean, matrix).log_prob(exported.train_targets)
    expected += sum(
        p.log_prob(get_value(owner)).sum() for _, owner, p, get_value, _ in exported.named_priors()
    )
    assert mll(prior, exported.train_targets).item() == pytest.approx(expected.item() / row_count)


def test_set_train_data_with_appended_rows_keeps_replicate_counts(runs, rng):
    X, y = runs
    model = GP("rbf", noise="constant").fit(X, y)
    exported = model.to_gpytorch()
    new_X, new_y = sample_runs(rng, [1] * 4)
    inputs = torch.cat([exported.train_inputs[0], torch.tensor(new_X)])
    exported.set_train_data(inputs, torch.cat([exported.train_targets, torch.tensor(new_y)]), strict=False)
    assert_posterior_matches_dense_solve(exported, model, np.r_[X, new_X], np.r_[y, new_y], X[:8])


def test_fantasy_model_with_group_noise_matches_set_train_data(rng):
    X, y = sample_runs(rng, [1] * 80)
    groups = np.arange(80) // 5
    model = GP("rbf").fit(X, y + 0.5 * rng.normal(size=16)[groups], groups=groups)
    exported, expected = model.to_gpytorch(), model.to_gpytorch()
    assert exported.likelihood.group_noise > 0
    Q = torch.tensor(X[:8])
    exported(Q)
    fantasy = exported.get_fantasy_model(*map(torch.tensor, sample_runs(rng, [1] * 3)))
    expected.set_train_data(fantasy.train_inputs, fantasy.train_targets, strict=False)
    with torch.no_grad():
        assert_allclose(fantasy(Q).mean, expected(Q).mean, atol=1e-7)
        assert_allclose(fantasy(Q).variance, expected(Q).variance, atol=1e-7)


class ReferenceGP(gpytorch.models.ExactGP):
    """A stock ExactGP on standardized data. A ConstantKernel with a large variance models the trend."""

    def __init__(self, x, y, kernel, variance, nugget):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood().double())
        self.likelihood.noise = y.new_tensor(variance * nugget)
        scaled = kernels.ScaleKernel(kernel).double().initialize(outputscale=y.new_tensor(variance))
        self.trend_variance = TREND_VARIANCE_RATIO * variance
        trend = kernels.ConstantKernel().double().initialize(constant=y.new_tensor(self.trend_variance))
        self.covar_module = scaled + trend

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.covar_module(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda X: np.sin(5 * X[:, 0]) + X[:, 1] ** 2,
        lambda X: np.sin(9 * (X[:, 0] - X[:, 1])),
        lambda X: np.sin(2 * np.log(X[:, 0] + 0.01)) + np.abs(X[:, 1] - 0.4),
    ],
    ids=["additive", "ridge", "nonstationary"],
)
def test_default_fit_matches_gpytorch_objective_and_posterior(function, rng):
    n = 150
    X, Q = rng.random((n, 2)), rng.uniform(0.2, 0.8, (40, 2))
    y = 30 + 4 * function(X) + 0.2 * rng.normal(size=n)
    model = GP().fit(X, y)
    committee = model.fitted_.outputs[0].regression.predictor
    hyper, data = committee.hyper, committee.experts[0].table
    x, queries = (torch.tensor(model.inputs_.scale(rows)) for rows in (X, Q))
    targets = torch.tensor((y - hyper.level) / hyper.unit)
    variance = model.variance_ / hyper.unit**2

    with torch.no_grad():
        # The loss uses the variance squares / (n - 1); the Student-t posterior has squares / (n - 3).
        reference = ReferenceGP(x, targets, hyper.kernel, variance * (n - 3) / (n - 1), hyper.nugget)
        mll = gpytorch.ExactMarginalLogLikelihood(reference.likelihood, reference)
        constant = (n * np.log(2 * np.pi) + np.log(n * reference.trend_variance)) / 2
        expected_loss = -n * mll(reference(x), targets).item() - constant
        assert compute_loss(RestrictedLikelihood, hyper, data[None]) == pytest.approx(expected_loss, abs=1e-3)

        posterior = ReferenceGP(x, targets, hyper.kernel, variance, hyper.nugget).eval()(queries)
        assert_allclose(model.predict(Q), hyper.level + hyper.unit * posterior.mean, atol=1e-4)
        # predict(return_std=True) is calibrated on residuals, so compare the variance before calibration.
        actual_variance = committee.predict_moments(queries).variance
        assert_allclose(actual_variance, hyper.unit**2 * posterior.variance, rtol=1e-3)
