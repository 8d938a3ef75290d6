"""L-BFGS-B for functions written in torch."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

LossAndGradient = Callable[[Tensor], tuple[float, Tensor]]
HISTORY_SIZE = 30  # past steps: all that any of our searches takes


def add_gradient(loss: Callable[[Tensor], Tensor]) -> LossAndGradient:
    """The loss together with its gradient, by autograd."""

    @torch.enable_grad()
    def evaluate(theta: Tensor) -> tuple[float, Tensor]:
        value = loss(theta.requires_grad_())
        return value.item(), torch.autograd.grad(value, theta)[0]

    return evaluate


def minimize_lbfgs(
    loss: LossAndGradient,
    start: Tensor,
    bounds: Any,
    evaluations: int,
    tolerance: float,
) -> tuple[float, Tensor]:
    """The lowest value seen, and where. Stops once two steps together gain less than `tolerance`.

    A step on which the loss is not finite, or raises a `LinAlgError`, is rejected for a shorter one.
    """
    initial_value, initial_gradient = loss(start.clone())
    # SciPy's first step is the gradient itself, so make that of length one.
    unit = max(float(initial_gradient.nan_to_num().norm()), 1e-12)
    evaluated: list[tuple[float, Tensor]] = []
    accepted_values = [initial_value]

    def evaluate(theta: np.ndarray) -> tuple[float, np.ndarray]:
        if len(evaluated) == evaluations:  # SciPy's own limit lets a line search run on
            raise StopIteration
        try:
            value, gradient = (
                loss(start.new_tensor(theta)) if evaluated else (initial_value, initial_gradient)
            )
        except np.linalg.LinAlgError:
            value, gradient = np.nan, initial_gradient
        if not (np.isfinite(value) and gradient.isfinite().all()):  # an infinity would end the search
            value = initial_value + unit
            gradient = torch.zeros_like(start)
        evaluated.append((value, start.new_tensor(theta)))
        return value / unit, gradient.cpu().numpy() / unit

    def stop_when_flat(intermediate_result: Any) -> None:
        accepted_values.append(intermediate_result.fun * unit)
        if len(accepted_values) > 2 and accepted_values[-3] - accepted_values[-1] < tolerance:
            raise StopIteration

    with suppress(StopIteration):
        scipy.optimize.minimize(
            evaluate,
            start.cpu().numpy(),
            jac=True,
            method="L-BFGS-B",
            bounds=np.broadcast_to(bounds, (len(start), 2)),
            callback=stop_when_flat,
            options={"ftol": 0, "gtol": 1e-7, "maxcor": HISTORY_SIZE},
        )
    return min(evaluated, key=lambda pair: pair[0])
