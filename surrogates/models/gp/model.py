"""An exact Gaussian process as a GPyTorch model: what `experts_` and `to_gpytorch` return."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from surrogates.models.gp.constraints import LogInterval
from surrogates.models.gp.data import GPData
from surrogates.models.gp.hyperparameters import JITTER, GPHyperparameters, compute_group_correlations
from surrogates.numerics.custom_gradient import compute_central_differences


class CentralDifferences(torch.autograd.Function):
    """`apply(function, x)` is `function(x)`, a scalar per row. Its backward pass is itself differentiable."""

    @staticmethod
    def forward(ctx: Any, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        (x,) = ctx.saved_tensors
        slopes = compute_central_differences(lambda x: CentralDifferences.apply(ctx.function, x), x)
        return None, gradients[0][..., None] * slopes


class Trend(Mean):
    """m(x) = level + h(x)ᵀβ."""

    def __init__(self, hyper: GPHyperparameters, beta: Tensor) -> None:
        super().__init__()
        self.regressors = hyper.regressors
        self.register_buffer("level", beta.new_tensor(hyper.level))
        self.register_buffer("beta", beta)

    def forward(self, x: Tensor) -> Tensor:
        if callable(self.regressors.trend):  # NumPy code, of which autograd has no second derivative
            return self.level + CentralDifferences.apply(lambda x: self.regressors(x) @ self.beta, x)
        return self.level + self.regressors(x) @ self.beta


class PooledLikelihood(GaussianLikelihood):
    """`noise` is the variance of one run. A target of the fit is a setting's mean, which has less."""

    def __init__(self, hyper: GPHyperparameters, data: GPData, variance: float) -> None:
        # Stored as the log of an sd, as our solver tunes it.
        super().__init__(noise_constraint=LogInterval(0, torch.inf, power=2))
        self.to(data.y).raw_noise.data = data.y.new_tensor([variance * hyper.nugget]).log() / 2
        self.raw_noise.requires_grad_(hyper.nugget > 0)
        self.hyper = hyper
        self.data = data
        self.train_inputs: Tensor | None = None  # the model's, for calls in training mode, which pass none
        if hyper.group_nugget:
            shares = data.y.new_tensor([hyper.offset_share, 1 - hyper.offset_share])
            self.raw_group_noise = torch.nn.Parameter((variance * hyper.group_nugget * shares).log() / 2)
        self.jitter = JITTER * data.y.shape[-1] * variance

    @property
    def group_noise(self) -> Tensor:
        if not self.hyper.group_nugget:
            return torch.zeros_like(self.raw_noise)
        return (2 * self.raw_group_noise).exp().sum(0, True)

    @property
    def log_sds(self) -> Tensor:
        """Of the noises in `hyper.nuggets`."""
        own = self.raw_noise if self.hyper.nugget else self.raw_noise[:0]
        return torch.cat([own, self.raw_group_noise]) if self.hyper.group_nugget else own

    @property
    def offset_share(self) -> Tensor:
        return (2 * self.raw_group_noise).softmax(0)[0]

    def describe_rows(self, inputs: Tensor | None) -> GPData:
        """The data behind some training inputs, with zeros for `y`.

        If they start with the settings of the fit, those keep their replicates. Any other row is one new run.
        """
        data = self.data
        if inputs is None:
            return data
        x = data.inputs.scale_encoded(inputs)
        size = x.shape[-2]
        has_settings = size >= len(data) and torch.allclose(x[..., : len(data), :], data.x, rtol=0, atol=1e-9)
        kept = len(data) if has_settings else 0

        def extend(column: Tensor, value: float) -> Tensor:
            return torch.nn.functional.pad(column[:kept], (0, size - kept), value=value)

        group = None
        if data.group is not None:
            group = torch.cat([data.group[:kept], -1 - torch.arange(size - kept, device=x.device)])
        return replace(
            data,
            x=x,
            y=data.y.new_zeros(size),
            h=self.hyper.regressors(x),
            count=extend(data.count, 1),
            scatter=extend(data.scatter, 0),
            relative_noise=extend(data.relative_noise, 1),
            group=group,
        )

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> Any:
        # To predict, an ExactGP asks for its training noise by passing the list of its training inputs.
        has_inputs = bool(params) and isinstance(params[0], list | tuple)
        if not (self.training or has_inputs):
            return DiagLinearOperator((self.noise + self.group_noise).expand(base_shape))
        data = self.describe_rows(params[0][0] if has_inputs else self.train_inputs)
        diagonal = self.noise * data.relative_noise / data.count + self.jitter
        noise = DiagLinearOperator(diagonal.expand(base_shape))
        if not self.hyper.group_nugget:
            return noise
        correlations = self.hyper.kernel(data.x).to_dense()
        within = compute_group_correlations(correlations, data.group, data.group, self.offset_share)
        return noise + self.group_noise * within


class ExpertModel(ExactGP):
    """It takes rows of `inputs_.encode(X)`, and answers in the output's units."""

    def __init__(self, hyper: GPHyperparameters, data: GPData, beta: Tensor, variance: float) -> None:
        super().__init__(data.inputs.unscale(data.x), data.y, PooledLikelihood(hyper, data, variance))
        self.mean_module = Trend(hyper, beta)
        self.covar_module = ScaleKernel(hyper.kernel, outputscale_constraint=LogInterval(0, torch.inf))
        self.covar_module.raw_outputscale.data = data.y.new_tensor(variance).log()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"prediction_strategy": None}  # GPyTorch's cache cannot be pickled

    def forward(self, x: Tensor) -> MultivariateNormal:
        x = self.mean_module.regressors.inputs.scale_encoded(x)
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.training:
            self.likelihood.train_inputs = self.train_inputs[0]
        # Above 800 rows GPyTorch would otherwise switch silently to approximate, randomized solves.
        with settings.fast_computations(False, False, False):
            return super().__call__(*args, **kwargs)

    def get_fantasy_model(self, *args: Any, **kwargs: Any) -> Any:
        with settings.fast_computations(False, False, False):
            model = super().get_fantasy_model(*args, **kwargs)
        # GPyTorch copies the likelihood apart from the model, so point it at the new model's kernel.
        model.likelihood.hyper = replace(model.likelihood.hyper, kernel=model.covar_module.base_kernel)
        return model
