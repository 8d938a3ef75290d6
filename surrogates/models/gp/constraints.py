"""GPyTorch constraints and priors for the named kernels."""

import math
from typing import Any, ClassVar

import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

PARAMETER_LIMIT = 8.0  # of a log length scale, a warp or a rotation; beyond it nothing changes but rounding
TYPICAL_LENGTH_SCALE = 0.75  # of the box's diagonal
LENGTH_SCALE_LOG_SD = 1.2
LENGTH_SCALE_DOF = 4


class LogInterval(Interval):
    """A positive parameter that is stored as its log over `power`. The optimizer enforces the bounds."""

    def __init__(self, low: Any, high: float, power: int = 1) -> None:
        super().__init__(low, high, transform=torch.exp, inv_transform=torch.log)
        self.power = power

    def transform(self, tensor: Tensor) -> Tensor:
        return tensor.exp() if self.power == 1 else (self.power * tensor).exp()

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        return transformed_tensor.log() / self.power


class UnnormalizedPrior(Prior):
    """A prior without its constant: kernels are compared by an AIC penalty instead.

    It holds no tensors, since a search builds many kernels, and a `NormalPrior` takes longer than a kernel.
    """

    arg_constraints: ClassVar[dict] = {}
    support = torch.distributions.constraints.real

    def __init__(self, center: float, sd: float) -> None:
        torch.nn.Module.__init__(self)
        Prior.__init__(self, validate_args=False)
        self.center = center
        self.sd = sd


class ShrinkagePrior(UnnormalizedPrior):
    """A normal prior about zero."""

    def __init__(self, sd: float) -> None:
        super().__init__(0.0, sd)

    def log_prob(self, x: Tensor) -> Tensor:
        return x.square() * (-0.5 / self.sd**2)


class LogLengthScalePrior(UnnormalizedPrior):
    """Its tails are a Student-t's, so that an input can still be switched off."""

    def __init__(self, input_count: int) -> None:
        super().__init__(math.log(TYPICAL_LENGTH_SCALE * input_count**0.5), LENGTH_SCALE_LOG_SD)

    def log_prob(self, x: Tensor) -> Tensor:
        scores = (x - self.center) / self.sd
        return (scores.square() / LENGTH_SCALE_DOF).log1p() * (-(LENGTH_SCALE_DOF + 1) / 2)
