"""The kernels, objectives and experts, against GPyTorch's own and against brute force."""

from dataclasses import replace

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels
from numpy.testing import assert_allclose

from surrogates.models.gp.covariance import compute_covariance
from surrogates.models.gp.data import GPData
from surrogates.models.gp.expert import Expert
from surrogates.models.gp.hyperparameters import GPHyperparameters, Regressors
from surrogates.models.gp.kernel_spec import KernelSpec
from surrogates.models.gp.kernels import FAMILIES
from surrogates.models.gp.objectives import LeaveOneOutError, RestrictedLikelihood
from surrogates.models.gp.optimization import BlockObjective, compute_loss, optimize_hyperparameters
from surrogates.numerics import chunking
from surrogates.numerics.newton import Budget
from surrogates.preprocessing.encoding import Inputs

UNIT_CUBE = Inputs.learn(np.eye(3))


def sample_kernel(name, rng):
    if name == "stock":
        return kernels.RQKernel(ard_num_dims=3, lengthscale_prior=gpytorch.priors.GammaPrior(3, 6)).double()
    kernel = KernelSpec.parse(name).build(torch.eye(3).double())
    for parameter in kernel.parameters():
        parameter.data = torch.tensor(rng.normal(-0.5, 0.5, parameter.shape))
    return kernel


def build_reference_kernel(family, named):
    length_scales = named.lengthscale[0]

    def build_kernel(length_scales, **options):
        kernel = (
            kernels.RBFKernel
            if family == "rbf"
            else lambda **o: kernels.MaternKernel(int(family[-2]) / 2, **o)
        )
        return (
            kernel(ard_num_dims=len(length_scales), **options).double().initialize(lengthscale=length_scales)
        )

    if family == "anova":

        def build_factor(j, weight):
            constant = kernels.ConstantKernel().double().initialize(constant=1 - weight)
            varying = kernels.RBFKernel(active_dims=[j]).double().initialize(lengthscale=length_scales[j])
            return constant + kernels.ScaleKernel(varying).double().initialize(outputscale=weight)

        return kernels.ProductKernel(*map(build_factor, range(3), named.raw_weight.sigmoid()))
    if family.startswith("product"):
        return kernels.ProductKernel(
            *(build_kernel(length_scales[j : j + 1], active_dims=[j]) for j in range(3))
        )
    return build_kernel(length_scales)


def sample_hyperparameters(name, rng, *arguments):
    return replace(build_hyperparameters(sample_kernel(name, rng), *arguments), spec=KernelSpec.parse(name))


def build_hyperparameters(kernel, nugget, trend=None, noise=None):
    return GPHyperparameters(
        kernel=kernel,
        spec=None,
        nugget=nugget,
        known_noise=noise,
        regressors=Regressors(trend, UNIT_CUBE),
        level=0.0,
        unit=1.0,
    )


def build_unreplicated_data(x, y):
    return GPData(x, y, torch.ones_like(y), 0 * y, None, UNIT_CUBE, None, None, x[:, :0], torch.ones_like(y))


def sample_replicated_data(rng, *shape):
    x, count = torch.tensor(rng.random((*shape, 3))), torch.tensor(rng.integers(1, 4, shape)).double()
    y, scatter, noise = torch.tensor(rng.uniform(0.5, 1.5, (3, *shape)))
    h = Regressors("linear", UNIT_CUBE)(x)
    return GPData(x, y + x[..., 0], count, scatter * (count - 1) / 10, None, UNIT_CUBE, None, None, h, noise)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_kernels_and_likelihood_match_gpytorch(family, rng):
    x, y = torch.tensor(rng.random((40, 3))), torch.tensor(rng.normal(size=40))
    named = sample_kernel(family, rng)
    reference = build_reference_kernel(family, named)
    for rows in (x[30:], x[:30]), (x.view(2, 20, 3), x[:7]), (x,):
        expected = reference(*rows).to_dense()
        assert_allclose(named(*rows).to_dense(), expected, atol=1e-7)
        assert_allclose(compute_covariance(named, rows[0], rows[-1]), expected, atol=1e-7)
        differentiable_rows = [part.clone().requires_grad_() for part in rows]
        with torch.enable_grad():
            assert_allclose(named(*differentiable_rows).to_dense().detach(), expected, atol=1e-7)
    expected = reference(x[:20], x[20:], diag=True)
    assert_allclose(named(x[:20], x[20:], diag=True), expected, atol=1e-7)
    assert_allclose(compute_covariance(named, x[:20], x[20:], diag=True), expected, atol=1e-7)
    loss = compute_loss(
        RestrictedLikelihood,
        build_hyperparameters(named, 0.2, noise=0.3),
        build_unreplicated_data(x, y)[None],
    )
    matrix = 1.5 * reference(x).to_dense() + 0.3 * torch.eye(40).double()
    expected = gpytorch.distributions.MultivariateNormal(0 * y, matrix).log_prob(y)
    assert -loss - 20 * np.log(2 * np.pi) == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize("name", [*FAMILIES, "rotated_modulated_bent_warped_matern32"])
def test_kernel_input_gradients_match_finite_differences(name, rng):
    kernel = sample_kernel(name, rng)
    a, b = (torch.tensor(rng.random((n, 3))).requires_grad_() for n in (4, 5))
    assert torch.autograd.gradcheck(lambda a, b: kernel(a, b).to_dense(), (a, b))
    assert torch.autograd.gradcheck(lambda a, b: compute_covariance(kernel, a, b), (a, b))


@torch.no_grad()
def check_gradient(objective_class, hyper, blocks):
    objective = BlockObjective(objective_class, hyper, blocks)
    theta = objective.get_theta()
    expected = [
        (objective.evaluate(theta + step).value - objective.evaluate(theta - step).value) / 2e-6
        for step in 1e-6 * torch.eye(len(theta)).double()
    ]
    evaluation = objective.evaluate(theta)
    assert evaluation.value == pytest.approx(compute_loss(objective_class, hyper, blocks))
    assert_allclose(evaluation.differentiate()[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("noise", [None, 0.3])
@pytest.mark.parametrize("objective_class", [RestrictedLikelihood, LeaveOneOutError])
@pytest.mark.parametrize(
    "name",
    [
        *FAMILIES,
        "rotated_modulated_bent_warped_rbf",
        "modulated_bent_warped_anova",
        "warped_product_matern52",
        "rotated_product_matern32",
        "stock",
    ],
)
def test_objective_gradients_match_finite_differences(name, objective_class, noise, rng, monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_ELEMENTS", 2 * 25**2)  # two blocks at a time
    hyper = sample_hyperparameters(name, rng, 0.1, "linear", noise)
    check_gradient(objective_class, hyper, sample_replicated_data(rng, 3, 25))


@pytest.mark.parametrize(
    "name",
    [
        *(prefixes + family for prefixes in ("", "modulated_bent_warped_") for family in FAMILIES),
        *(f"rotated_warped_{family}" for family in ("rbf", "matern12", "matern32", "matern52")),
    ],
)
@torch.no_grad()
def test_curvature_matches_dense_average_information(name, rng):
    x, y = torch.tensor(rng.random((25, 3))), torch.tensor(rng.normal(size=(25, 2)))
    hyper = sample_hyperparameters(name, rng, 0.2, "linear")
    data = replace(
        build_unreplicated_data(x, y.mean(1)), count=2 + 0 * y[:, 0], scatter=y.var(1), h=hyper.regressors(x)
    )
    objective = BlockObjective(RestrictedLikelihood, hyper, data[None])
    actual = objective.evaluate(objective.get_theta()).differentiate()[1]

    def build_matrix(theta):
        nugget = objective.set_theta(theta[:-1]).nugget
        return theta[-1].exp() * (
            compute_covariance(hyper.kernel, x, x) + nugget / 2 * torch.eye(25).double()
        )

    theta = torch.cat([objective.get_theta(), y.new_zeros(1)])
    inverse, h = build_matrix(theta).inverse(), data.h
    p = inverse - inverse @ h @ (h.T @ inverse @ h).inverse() @ h.T @ inverse
    steps = 1e-5 * torch.eye(len(theta)).double()
    v = torch.stack(
        [(build_matrix(theta + step) - build_matrix(theta - step)) @ p @ data.y / 2e-5 for step in steps]
    )
    variance = (data.y @ p @ data.y + data.scatter.sum() / 0.2) / (50 - 4)
    information = v @ p @ v.T / (2 * variance)
    information[-2:, -2:] += 25 / 2 * y.new_tensor([[4, 2], [2, 1]])  # of 25 differences between replicates
    assert_allclose(
        actual,
        information[:-1, :-1] - information[-1].outer(information[-1])[:-1, :-1] / information[-1, -1],
        rtol=1e-3,
        atol=1e-4,
    )


def test_group_noise_gradient_matches_finite_differences(rng):
    data = replace(sample_replicated_data(rng, 2, 24), group=torch.tensor(rng.integers(6, size=(2, 24))))
    hyper = replace(
        build_hyperparameters(sample_kernel("rbf", rng), 0.1, "linear"), group_nugget=0.3, offset_share=0.8
    )
    check_gradient(RestrictedLikelihood, replace(hyper, spec=KernelSpec("rbf")), data)


@torch.no_grad()
def test_effective_count_ignores_inputs_that_are_switched_off(rng):
    x = torch.tensor(rng.random((80, 3)))
    data = build_unreplicated_data(x, (6 * x[:, 0]).sin() + 0.1 * torch.tensor(rng.normal(size=80)))
    start = sample_hyperparameters("rbf", rng, 0.01)
    _, hyper = optimize_hyperparameters(RestrictedLikelihood, start, data[None], Budget(40, 1e-3))
    assert 1.5 < hyper.effective_count < 2.5  # one length scale and the nugget, of four parameters
    assert hyper.noise_sd == pytest.approx(0.1, rel=0.2)


@torch.no_grad()
def test_pooled_likelihood_equals_unpooled_likelihood(rng):
    x, y = torch.tensor(rng.random((15, 3))), torch.tensor(rng.normal(size=(15, 4)))
    hyper = build_hyperparameters(sample_kernel("matern52", rng), 0.3)
    pooled = replace(
        build_unreplicated_data(x, y.mean(1)), count=torch.full((15,), 4.0), scatter=3 * y.var(1)
    )
    unpooled = build_unreplicated_data(x.repeat_interleave(4, 0), y.flatten())
    losses = [compute_loss(RestrictedLikelihood, hyper, data[None]) for data in (pooled, unpooled)]
    assert losses[0] + 15 * np.log(4) / 2 == pytest.approx(losses[1])


@torch.no_grad()
def test_leave_one_out_equals_refitting(rng):
    data = sample_replicated_data(rng, 30)
    hyper = build_hyperparameters(sample_kernel("matern32", rng), 0.1, "linear", 0.2)
    rows = torch.arange(30)
    held_out = Expert.fit_batch(hyper, data, rows[None], 3)[2]
    experts, factors, _ = Expert.fit_batch(
        hyper, data, torch.stack([rows[rows != 27 + i] for i in range(3)]), 1
    )
    for i, expert in enumerate(experts):
        omitted = data[27 + i][None]
        refit = expert.predict_moments(omitted.x, omitted.h, factors.select(i))
        assert_allclose([held_out.mean[0, i], held_out.variance[0, i]], torch.cat(refit[:2]), atol=1e-9)
