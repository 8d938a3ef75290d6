"""Functions whose derivatives autograd cannot compute, or computes slowly."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# Maps the gradient in a function's value to the gradient in each of its arguments.
Backward = Callable[[Tensor], Sequence[Tensor]]

STEP = 1e-5  # of an input's range: about the cube root of the rounding error, as suits a central difference


class CustomGradient(torch.autograd.Function):
    """`CustomGradient.apply(function, *tensors)`, where `function` returns its value and its `Backward`."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., tuple[Tensor, Backward]], *tensors: Tensor) -> Tensor:
        value, ctx.backward_pass = function(*tensors)
        return value.detach()  # the backward pass may hold `value`, which must not in turn hold the graph

    @staticmethod
    @once_differentiable  # `backward_pass` gives first derivatives only
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.backward_pass(*gradients)


def compute_central_differences(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The derivatives of `function`, which acts row by row, with the columns of `x` on a new last axis."""
    steps = STEP * torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    return torch.stack([function(x + step) - function(x - step) for step in steps], -1) / (2 * STEP)


def apply_with_finite_differences(function: Callable[[np.ndarray], np.ndarray], x: Tensor) -> Tensor:
    """Apply a NumPy function that maps each row of `x` to a row of values, and make it differentiable."""

    def evaluate(x: Tensor) -> Tensor:
        values = function(x.flatten(0, -2).cpu().numpy())
        return x.new_tensor(values).unflatten(0, x.shape[:-1])

    def backward(gradient: Tensor) -> list[Tensor]:
        return [compute_central_differences(lambda x: (evaluate(x) * gradient).sum(-1), x.detach())]

    return CustomGradient.apply(lambda x: (evaluate(x.detach()), backward), x)


def compute_flat_gradient(value: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """The gradient of a scalar in `parameters`, as one vector."""
    if not (value.requires_grad and parameters):
        return value.new_zeros(sum(parameter.numel() for parameter in parameters))
    gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])
