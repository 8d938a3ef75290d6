"""Newton's method, against SciPy's least squares and closed forms."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear

from surrogates.numerics.newton import Budget, Evaluation, minimize_newton

ROSENBROCK_START = torch.tensor([-1.2, 1]).double()
WIDE_BOUNDS = np.tile([-9, 9], (2, 1))


class LeastSquaresLoss:
    """Half the sum of squared residuals, with Gauss-Newton curvature. Records each evaluated point."""

    def __init__(self, compute_residuals):
        self.compute_residuals = compute_residuals
        self.evaluated_points = []

    def __call__(self, x):
        self.evaluated_points.append(x)
        r = self.compute_residuals(x)
        jacobian = torch.autograd.functional.jacobian(self.compute_residuals, x)
        return Evaluation(float(r @ r / 2), lambda: (jacobian.T @ r, jacobian.T @ jacobian))


def compute_rosenbrock_residuals(x):
    return 10 * torch.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def compute_log_residuals(x):
    """Zero at exp(-3), and NaN for x < 0."""
    return 10 * (x.log() + 3)


@pytest.mark.parametrize("seed", range(10))
def test_bounded_least_squares_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(30, 5)) * rng.lognormal(2, 1, 5)
    b = rng.normal(size=30) * 40
    loss = LeastSquaresLoss(lambda x: torch.tensor(a) @ x - torch.tensor(b))
    value, x = minimize_newton(loss, torch.zeros(5).double(), np.tile([-1, 1], (5, 1)), Budget(30, 1e-8))
    expected = lsq_linear(a, b, (-1, 1), method="bvls")
    assert value == pytest.approx(expected.cost)
    assert_allclose(x, expected.x, atol=1e-3)
    assert torch.stack(loss.evaluated_points).abs().max() <= 1


def test_converges_on_rosenbrock_function():
    loss = LeastSquaresLoss(compute_rosenbrock_residuals)
    _, x = minimize_newton(loss, ROSENBROCK_START, WIDE_BOUNDS, Budget(60, 1e-9))
    assert_allclose(x, 1, atol=1e-3)


def test_stops_early_if_target_is_unreachable():
    loss = LeastSquaresLoss(compute_rosenbrock_residuals)
    minimize_newton(loss, ROSENBROCK_START, WIDE_BOUNDS, Budget(60, 1e-9, target=-1e5))
    assert len(loss.evaluated_points) == 1


def test_rejects_step_with_nonfinite_loss():
    loss = LeastSquaresLoss(compute_log_residuals)
    _, x = minimize_newton(loss, torch.ones(1).double(), WIDE_BOUNDS[:1], Budget(40, 1e-9))
    assert x == pytest.approx(np.exp(-3), 1e-3)
    assert min(loss.evaluated_points) < 0


def test_rejects_step_that_raises_linalg_error():
    loss = LeastSquaresLoss(compute_log_residuals)

    def evaluate_with_cholesky(x):
        evaluation = loss(x)
        np.linalg.cholesky(x.numpy()[None])
        return evaluation

    _, x = minimize_newton(evaluate_with_cholesky, torch.ones(1).double(), WIDE_BOUNDS[:1], Budget(40, 1e-9))
    assert x == pytest.approx(np.exp(-3), 1e-3)
    assert min(loss.evaluated_points) < 0
