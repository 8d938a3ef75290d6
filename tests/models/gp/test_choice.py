"""Kernel selection and interval coverage of the default GP on nonstationary and nonsmooth functions."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from surrogates import GP
from surrogates.metrics import rmse
from surrogates.models.gp.kernel_spec import KernelSpec


def compute_mean_coverage(model, Q, truth):
    mean, sd = model.predict(Q, return_std=True, include_noise=False)
    return np.mean(np.abs(mean - truth) < 1.96 * sd)


@torch.no_grad()
def test_bent_transform_fixes_endpoints_and_extrapolates_linearly():
    x = torch.linspace(-1, 2, 3001, dtype=torch.float64)[:, None]
    z = KernelSpec.parse("bent_rbf").build(x).transform(x, torch.tensor([-1.5]))[:, 0].numpy()
    slope = np.diff(z)
    assert_allclose(z[[1000, 1500, 2000]], [0, 0.5, 1], atol=1e-12)
    assert_allclose(np.r_[slope[:1000], slope[2000:]] / slope[1500], np.exp(-1.5), rtol=1e-4)


@torch.no_grad()
def test_modulated_kernel_preserves_correlations(rng):
    x = torch.tensor(rng.uniform(-1, 2, (30, 2)))
    kernel = KernelSpec.parse("modulated_matern32").build(x, {"modulation": torch.tensor([3, -1, 2, 0.5])})
    k = kernel(x).to_dense()
    sd = kernel(x, diag=True).sqrt()
    assert_allclose(k / sd / sd[:, None], KernelSpec("matern32").build(x)(x).to_dense(), atol=1e-12)
    assert 5 < sd.max() / sd.min() <= np.exp(3)


@pytest.mark.parametrize(
    "f, prefix",
    [
        (lambda X: np.sin(20 * X[:, 0] + 9 * X[:, 1]) * np.exp(-5 * X[:, 1]), "modulated"),
        (lambda X: np.cos(10 * np.arccos(2 * X[:, 0] - 1)) + X[:, 1], "bent"),
    ],
)
def test_auto_selects_nonstationary_kernel(f, prefix, rng):
    X, Q = rng.random((400, 2)), rng.random((1000, 2))
    y = f(X) + 0.2 * f(X).std() * rng.normal(size=400)
    model = GP().fit(X, y)
    baseline = GP(model.kernel_.replace(f"{prefix}_", "")).fit(X, y)
    assert rmse(f(Q), model.predict(Q)) < 0.95 * rmse(f(Q), baseline.predict(Q))


def test_mean_interval_covers_high_frequency_term(rng):
    def f(X):
        return np.sin(3 * X[:, 0]) + X[:, 1] + 0.002 * np.sin(900 * X[:, 0] * X[:, 1])

    X, Q = rng.random((200, 2)), rng.random((1000, 2))
    assert compute_mean_coverage(GP().fit(X, f(X)), Q, f(Q)) > 0.9


def test_replicates_identify_small_noise(rng):
    X = rng.random((100, 2)).repeat(3, axis=0)
    model = GP().fit(X, np.sin(3 * X[:, 0]) + X[:, 1] + 0.002 * rng.normal(size=300))
    assert np.median(model.predict(X, return_std=True, include_noise=False)[1]) < 0.001


def test_deterministic_output_censored_at_zero_has_narrow_intervals(rng):
    def f(X):
        return np.maximum(X[:, 0] + X[:, 1] ** 2 - 0.8, 0)

    X, Q = rng.random((300, 2)), rng.random((1000, 2))
    mean, sd = GP().fit(X, f(X)).predict(Q, return_std=True)
    assert 0 <= mean.min() < 1e-5 and rmse(f(Q), mean) < 0.005 and sd.max() < 0.05


def test_mean_interval_covers_truth_where_one_mode_is_rare(rng):
    def compute_mode_probability(X):
        return (1 - 1 / (0.5 + 2.5 * X[:, 0]) ** 2).clip(0)

    coverages = []
    for _ in range(6):
        X, Q = rng.random((200, 2)), rng.uniform([0.6, 0], 1, (200, 2))
        y = (rng.random(200) < compute_mode_probability(X)) * (3 + X[:, 1]) + 0.05 * rng.normal(size=200)
        coverages.append(
            compute_mean_coverage(GP().fit(X, y), Q, compute_mode_probability(Q) * (3 + Q[:, 1]))
        )
    assert np.mean(coverages) > 0.85


def test_nonsmooth_noisy_function_of_many_inputs_is_recovered(rng):
    X = rng.random((2000, 12))
    truth = np.prod((np.abs(4 * X - 2) + np.arange(2, 14)) / np.arange(3, 15), axis=1)
    y = truth + 0.3 * truth.std() * rng.normal(size=2000)
    mean, sd = GP().fit(X[:1000], y[:1000]).predict(X[1000:], return_std=True, include_noise=False)
    assert np.std(mean - truth[1000:]) < 0.15 * truth.std()
    assert np.mean(np.abs(mean - truth[1000:]) < 1.96 * sd) > 0.85
