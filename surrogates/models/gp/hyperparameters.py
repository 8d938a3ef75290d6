"""What a Gaussian process assumes before it sees the runs.

A run is  h(x)ᵀβ + f(x) + noise.  f has covariance  variance · kernel,  and the noise has variance
variance · nugget · relative_noise(x).  β and the variance are integrated out. Where the settings of a group,
such as a run's steps, share some of their noise, that adds  variance · group_nugget · group correlations.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from surrogates.models.gp.kernel_spec import KernelSpec, get_parameters
from surrogates.numerics.neighbors import quantize_scales
from surrogates.preprocessing.encoding import Inputs

JITTER = 1e-15  # per setting: a few times the rounding error of a Cholesky factorization


@dataclass(eq=False, repr=False)
class Regressors:
    """The paper's h(x): nothing; a constant; or a constant and each input, or each value of a function."""

    trend: str | Callable | None
    inputs: Inputs
    center: Tensor | float = 0.0  # a function's values are standardized, so that their units do not matter
    scale: Tensor | float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        if self.trend is None:
            return x[..., :0]
        columns = x if self.trend == "linear" else x[..., :0]
        if callable(self.trend):
            columns = (self.inputs.call_on_scaled(self.trend, x, "trend") - self.center) / self.scale
        return torch.nn.functional.pad(columns, (1, 0), value=1)

    def fit_transform(self, x: Tensor) -> Tensor:
        """h at the training settings, which also set the units of a function's values."""
        h = self(x)
        if callable(self.trend):
            self.center = h[:, 1:].mean(0)
            sd = h[:, 1:].std(0)
            self.scale = sd.where(sd > 1e-14 * self.center.abs(), torch.inf)
            h[:, 1:] = (h[:, 1:] - self.center) / self.scale
        return h


@dataclass(eq=False, repr=False)
class GPHyperparameters:
    kernel: Kernel
    spec: KernelSpec | None  # None for a user's kernel
    nugget: float
    known_noise: float | None  # a run's variance
    regressors: Regressors
    level: float  # the output's mean and standard deviation, by which the solver standardizes it
    unit: float
    group_nugget: float = 0.0
    offset_share: float = 0.5  # of a group's noise
    min_length_scales: Any = 0.0  # this and the next apply to a named kernel
    has_length_scale_prior: bool = False
    noise_sd: float = math.nan  # in `unit`. This and the next are as the last tuning estimated them.
    effective_count: float = math.inf  # of the parameters that the data determine, nuggets included

    @property
    def parameter_count(self) -> int:
        """Of the kernel's free parameters."""
        return sum(parameter.numel() for parameter in self.kernel.parameters() if parameter.requires_grad)

    @property
    def tuned_count(self) -> float:
        """How many parameters were in effect fitted to the runs. The choice of the kernel counts as one.

        It is at most the number of the kernel's parameters, and one for the noise.
        """
        return min(self.effective_count, self.parameter_count) + 1

    @property
    def nuggets(self) -> list[float]:
        """Those that are tuned: a run's, unless it is zero, and then a group's offset and its curve."""
        shares = [self.offset_share, 1 - self.offset_share] if self.group_nugget else []
        return [self.nugget] * bool(self.nugget) + [self.group_nugget * share for share in shares]

    def with_nuggets(self, nuggets: list[float]) -> "GPHyperparameters":
        """The inverse of `nuggets`."""
        hyper = replace(self, nugget=self.nugget and nuggets[0])
        if self.group_nugget:
            hyper.group_nugget = sum(nuggets[-2:])
            hyper.offset_share = min(
                nuggets[-2] / hyper.group_nugget, 1 - 1e-15
            )  # keeps the curve's positive
        return hyper

    def add_group_noise(self, correlations: Tensor, rows: Any, columns: Any) -> Tensor:
        """The `correlations` between settings of the groups `rows` and `columns`, plus their noise."""
        if not self.group_nugget:
            return correlations
        within = compute_group_correlations(correlations, rows, columns, self.offset_share)
        return correlations + self.group_nugget * within

    def copy(self, x: Tensor) -> "GPHyperparameters":
        """With a kernel of its own, for rows like `x`."""
        return self.with_spec(self.spec, x) if self.spec else replace(self, kernel=copy.deepcopy(self.kernel))

    def with_spec(self, spec: KernelSpec, x: Tensor, **values: Tensor) -> "GPHyperparameters":
        """With a new kernel, whose parameters are these `values`, or else the present ones."""
        values = get_parameters(self.kernel) | values
        kernel = spec.build(x, values, self.min_length_scales, self.has_length_scale_prior)
        return replace(self, kernel=kernel, spec=spec)

    def quantize(self, x: Tensor) -> "GPHyperparameters":
        """With a named kernel's parameters rounded, so that their last digits cannot change the neighbors."""
        if not self.spec:
            return self
        values = {
            name: quantize_scales(value.exp()).log() for name, value in get_parameters(self.kernel).items()
        }
        return replace(self, kernel=self.spec.build(x, values))


def compute_group_correlations(correlations: Tensor, rows: Any, columns: Any, offset_share: Any) -> Tensor:
    """Of the noise within groups, given the kernel's: part an offset, the rest a curve of the group's own."""
    return (offset_share + (1 - offset_share) * correlations) * (rows[..., :, None] == columns[..., None, :])
