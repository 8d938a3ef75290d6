"""Interoperability with GPyTorch: user kernels and trends, and the exported ExactGP."""

import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels
from numpy.testing import assert_allclose

from surrogates import GP, ClusteredGP, design, save
from surrogates.metrics import rmse
from surrogates.models.gp.objectives import LeaveOneOutError, RestrictedLikelihood
from surrogates.numerics.optimize import minimize_lbfgs
from surrogates.simulators.functions import borehole


def test_each_cluster_has_an_exact_gp_that_predicts_at_its_center(table):
    X, y, _ = table
    model = ClusteredGP(n_clusters=3, overlap=80, combine="closest").fit(50 * X + 7, 1000 * y - 4)
    assert len(model.experts_) == 3
    for expert, center in zip(model.experts_, model.centers_, strict=True):
        assert isinstance(expert, gpytorch.models.ExactGP) and len(expert.train_targets) == 80
        assert expert(torch.tensor(center[None])).mean.item() == pytest.approx(model.predict([center])[0])
    assert model.length_scales_.shape == (2,) and model.noise_ == pytest.approx(50**2, rel=0.5)
    with pytest.raises(ValueError, match="experts_"):
        model.to_gpytorch()


def test_clustered_gp_has_every_attribute_of_gp_on_small_table(table):
    X, y, Q = table
    clustered, exact = ClusteredGP().fit(X, y), GP().fit(X, y)
    assert {name for name in dir(exact) if not name.startswith("__")} <= set(dir(clustered))
    for name in ("length_scales_", "noise_", "variance_"):
        assert_allclose(getattr(clustered, name), getattr(exact, name))
    assert_allclose(clustered.to_gpytorch()(torch.tensor(Q)).mean.detach(), exact.predict(Q), atol=1e-7)


def test_state_dict_holds_every_parameter(table):
    X, y, Q = table
    model = GP("rotated_warped_matern52").fit(X, y)
    exported = model.to_gpytorch()
    for parameter in exported.parameters():
        parameter.data.zero_()
    exported.load_state_dict(model.to_gpytorch().state_dict())
    assert {"warp", "rotation"} <= {name.rpartition(".")[2] for name in exported.state_dict()}
    assert_allclose(exported(torch.tensor(Q)).mean.detach(), model.predict(Q), atol=1e-7)


@pytest.mark.parametrize(
    "objective_class", [RestrictedLikelihood, LeaveOneOutError, gpytorch.ExactMarginalLogLikelihood]
)
def test_gpytorch_training_loop_recovers_optimum(objective_class, table):
    expert = GP("matern52").fit(table[0], 100 * table[1]).to_gpytorch().train()
    objective = objective_class(expert.likelihood, expert)

    def evaluate_objective():
        return objective(expert(*expert.train_inputs), expert.train_targets)

    optimum = evaluate_objective().item()
    optimizer = torch.optim.Adam(expert.parameters(), lr=0.1)
    expert.covar_module.base_kernel.lengthscale /= 10
    assert evaluate_objective() < optimum - 0.2
    for _ in range(60):
        optimizer.zero_grad()
        (-evaluate_objective()).backward()
        optimizer.step()
    assert evaluate_objective() > optimum - 0.05


@pytest.mark.parametrize("first", [3.0, ["a", "b", "c"] * 50])
def test_active_dims_index_the_original_columns(first, table):
    X = pd.DataFrame({"first": first, "b": table[0][:, 0], "c": table[0][:, 1]})
    for kernel in kernels.RBFKernel(active_dims=[1]), kernels.ScaleKernel(kernels.RBFKernel(active_dims=[1])):
        assert (
            GP(kernel).fit(X[:100], np.sin(5 * X["b"][:100])).score(X[100:], np.sin(5 * X["b"][100:])) > 0.999
        )


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (kernels.RBFKernel(active_dims=[0]), "'first', which is constant"),
        (kernels.RBFKernel(active_dims=[3]), "X has 3 columns"),
        (kernels.RBFKernel(ard_num_dims=3), "has 2 columns once"),
    ],
)
def test_kernel_incompatible_with_columns_raises(kernel, message, table):
    with pytest.raises(ValueError, match=message):
        GP(kernel).fit(pd.DataFrame({"first": 1, "b": table[0][:, 0], "c": table[0][:, 1]}), table[1])


@pytest.mark.parametrize("failure", ["raises", "nan"])
def test_lbfgs_rejects_failed_step(failure):
    def compute_loss(theta):
        if theta < 0.4 and failure == "raises":
            raise np.linalg.LinAlgError
        return float((theta - 0.5).square()) if theta >= 0.4 else np.nan, 2 * (theta - 0.5)

    assert minimize_lbfgs(compute_loss, torch.ones(1).double(), (-9, 9), 20, 1e-9)[1] == pytest.approx(
        0.5, abs=1e-3
    )


def test_stock_kernel_fits_large_deterministic_table():
    X, Q = design(borehole.bounds, 10_000, "random"), design(borehole.bounds, 200, "random", seed=1)
    model = ClusteredGP(kernels.MaternKernel(2.5, ard_num_dims=8), overlap=0).fit(X, borehole(X))
    assert model.score(Q, borehole(Q)) > 0.9999


def simulate_low_fidelity(rows):
    assert list(rows) == ["policy", "x", "agents"] and rows["agents"].dtype == np.int64
    return 1e6 + np.sin(30 * rows["x"]) + (rows["policy"] == "tax")


def test_low_fidelity_simulator_as_trend(make_gp, rng, tmp_path):
    X = pd.DataFrame(
        {
            "policy": rng.choice(["tax", "none"], 600),
            "x": rng.random(600),
            "agents": rng.integers(9, size=600),
        }
    )
    y = 2 * simulate_low_fidelity(X) + X["x"] ** 2
    model, baseline = make_gp(trend=simulate_low_fidelity).fit(X[:20], y[:20]), make_gp().fit(X[:20], y[:20])
    assert rmse(y, model.predict(X)) < 0.02 * rmse(y, baseline.predict(X))
    with pytest.raises(TypeError, match="Cannot save.*code"):
        save(model, tmp_path / "m.npz")


def test_identity_function_trend_equals_linear_trend(make_gp, table):
    X, y, Q = table
    custom, linear = (make_gp("matern52", trend=trend).fit(9 * X, y) for trend in (lambda X: X, "linear"))
    assert_allclose(custom.predict(9 * Q, return_std=True), linear.predict(9 * Q, return_std=True), atol=1e-4)
    assert_allclose(custom.predict_gradient(9 * Q), linear.predict_gradient(9 * Q), atol=1e-4)


@pytest.mark.parametrize("trend", [lambda X: X[:3], lambda X: np.nan * X, lambda X: None])
def test_invalid_trend_output_raises(trend, table):
    with pytest.raises(ValueError, match="trend must return finite numbers"):
        GP(trend=trend).fit(*table[:2])


def test_scale_none_clusters_unscaled_inputs(rng):
    X = rng.random((400, 2)) * [1, 100]
    raw, scaled = (
        ClusteredGP(n_clusters=4, overlap=0, scale=s).fit(X, X[:, 0]).centers_ for s in (None, "range")
    )
    assert np.ptp(raw[:, 0]) < 0.15 and np.ptp(scaled[:, 0]) > 0.4


def test_fitted_kernel_can_be_frozen_and_reused(table):
    X, y, Q = table
    first = GP("warped_matern32").fit(X, y)
    first.experts_[0](torch.tensor(Q))  # fills GPyTorch's cache
    kernel = pickle.loads(pickle.dumps(first)).to_gpytorch().covar_module.base_kernel.requires_grad_(False)
    assert_allclose(GP(kernel).fit(X, np.sin(20 * X[:, 1])).length_scales_, first.length_scales_)
