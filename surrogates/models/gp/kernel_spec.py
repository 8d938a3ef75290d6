"""A named kernel's description, from which it is built, stored and changed."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from surrogates.models.gp.constraints import PARAMETER_LIMIT, LogInterval, LogLengthScalePrior, ShrinkagePrior
from surrogates.models.gp.kernels import FAMILIES
from surrogates.models.gp.transforms import TRANSFORMS


@dataclass(frozen=True)
class KernelSpec:
    family: str  # a key of FAMILIES
    transforms: frozenset[str] = frozenset()  # keys of TRANSFORMS

    @classmethod
    def parse(cls, name: Any) -> "KernelSpec | None":
        """From a name such as "rotated_warped_rbf"; None if it is no such name."""
        if not isinstance(name, str):
            return None
        transforms = frozenset(TRANSFORMS.keys() & name.split("_"))
        spec = cls(name.split("_", len(transforms))[-1], transforms)
        return spec if spec.family in FAMILIES and spec.name == name else None

    @property
    def name(self) -> str:
        return "_".join(
            [*(transform for transform in TRANSFORMS if transform in self.transforms), self.family]
        )

    def add_transform(self, transform: str) -> "KernelSpec":
        return replace(self, transforms=self.transforms | {transform})

    def build(
        self,
        x: Tensor,
        values: dict[str, Tensor] | None = None,
        min_length_scales: Any = 0.0,
        has_length_scale_prior: bool = False,
    ) -> Kernel:
        """The kernel for rows like `x`, with whichever of these parameter `values` it has."""
        input_count = x.shape[-1]
        bounds = LogInterval(
            np.maximum(min_length_scales, math.exp(-PARAMETER_LIMIT)), math.exp(PARAMETER_LIMIT)
        )
        kernel: Kernel = FAMILIES[self.family](ard_num_dims=input_count, lengthscale_constraint=bounds)
        kernel.register_prior("excess_length_prior", ShrinkagePrior(1.0), _compute_excess_length)
        if has_length_scale_prior:
            kernel.register_prior("lengthscale_prior", LogLengthScalePrior(input_count), "raw_lengthscale")
        for name, transform in TRANSFORMS.items():
            if name in self.transforms:
                kernel = transform(kernel, input_count)
        parameters = get_parameters(kernel.to(x))
        for name, parameter in parameters.items():
            parameter.data.copy_((values or {}).get(name, parameter.data))
        if np.any(min_length_scales):
            parameters["raw_lengthscale"].data.clamp_(min=bounds.lower_bound.log())
        return kernel


def get_parameters(kernel: Kernel) -> dict[str, Tensor]:
    """A named kernel's `raw_lengthscale` (the logs), `warp` and so on, however deeply they are nested."""
    return {path.rpartition(".")[2]: parameter for path, parameter in kernel.named_parameters()}


def _compute_excess_length(kernel: Kernel) -> Tensor:
    """By how many logs beyond one the length scales together exceed the ranges.

    The likelihood can be flat in that direction, until correlations differ by little more than rounding.
    """
    excess = -1 - kernel.lengthscale.reciprocal().norm().log()
    return excess if excess > 0 else torch.zeros_like(excess)
