"""GPyTorch kernels that wrap another, to transform its inputs or its amplitude."""

import math
from collections.abc import Callable
from typing import Any

import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from torch import Tensor

from surrogates.models.gp.constraints import PARAMETER_LIMIT, ShrinkagePrior
from surrogates.models.gp.derivatives import Derivatives, Linearization, append_move

# The standard deviations of the priors.
WARP_SD = 2**0.5  # one of them makes an end of a range 4 times as dense
ROTATION_SD = 2**-0.5
AMPLITUDE_SD = 1.5
MAX_LOG_AMPLITUDE = 1.5  # with no bound, a region that looks flat would be taken as certain
STEP = 1e-6  # for the differences of a warp


class Transformed(Kernel):
    """Another kernel, on inputs that a learned `transform` has moved."""

    is_input_transform = True

    def __init__(self, base_kernel: Kernel, name: str, size: int, prior_sd: float) -> None:
        super().__init__()
        self.base_kernel = base_kernel
        self.register_parameter(name, torch.nn.Parameter(next(base_kernel.parameters()).new_zeros(size)))
        self.register_constraint(name, Interval(-PARAMETER_LIMIT, PARAMETER_LIMIT, transform=None))
        self.register_prior(f"{name}_prior", ShrinkagePrior(prior_sd), name)
        self.parameter_name = name

    @property
    def value(self) -> Tensor:
        """Its own parameter."""
        return getattr(self, self.parameter_name)

    @property
    def has_derivatives(self) -> bool:
        return self.base_kernel.has_derivatives

    def transform(self, x: Tensor, value: Tensor) -> Tensor:
        return x

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Any:
        return self.base_kernel.forward(*self.transform_both(x1, x2), diag=diag, **params)

    def transform_both(self, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
        z1 = self.transform(x1, self.value)
        return z1, z1 if x2 is x1 else self.transform(x2, self.value)

    def linearize(self, x: Tensor) -> Linearization:
        """For a transform in which each input has one parameter, and depends on no other input."""
        value = self.value
        moved = self.transform(x, value)
        inner = self.base_kernel.linearize(moved)

        def differentiate(weights: Tensor, alpha: Tensor, moves: Tensor) -> Derivatives:
            if moves.numel():
                moves = moves * (self.transform(x + STEP, value) - moved).mT[:, None] / STEP
            own_move = (self.transform(x, value + STEP) - moved) / STEP
            return inner.differentiate(weights, alpha, append_move(moves, own_move))

        return Linearization(inner.matrix, differentiate)


class Warped(Transformed):
    """Each input becomes log(1 + (eᵇ − 1) x) / b, which maps [0, 1] onto itself and is straight outside."""

    def __init__(self, base_kernel: Kernel, input_count: int) -> None:
        super().__init__(base_kernel, "warp", input_count, WARP_SD)

    def transform(self, x: Tensor, value: Tensor) -> Tensor:
        b = value + 1e-6  # avoids 0 / 0
        gain = b.expm1()
        inside = x.clamp(0, 1) * gain
        return inside.log1p().addcdiv(x * gain - inside, 1 + inside) / b


class Bent(Transformed):
    """Each input becomes a cubic, eᵇ times as steep at its ends as in its middle, and straight outside."""

    def __init__(self, base_kernel: Kernel, input_count: int) -> None:
        super().__init__(base_kernel, "bend", input_count, WARP_SD)

    def transform(self, x: Tensor, value: Tensor) -> Tensor:
        t = 2 * x - 1
        gain = value.expm1() / 3
        inside = t.clamp(-1, 1)
        return (t + gain * (3 * t - 2 * inside) * inside.square()) / (2 + 2 * gain) + 0.5


class Modulated(Transformed):
    """a(x) k(x, x′) a(x′): the surface varies more in some regions. log a is a parabola in each input."""

    is_input_transform = False

    def __init__(self, base_kernel: Kernel, input_count: int) -> None:
        super().__init__(base_kernel, "modulation", 2 * input_count, AMPLITUDE_SD)

    @staticmethod
    def compute_features(x: Tensor) -> Tensor:
        """Before it is bounded, log a is linear in these."""
        t = 2 * x - 1
        return torch.cat([t, t.square() - 1 / 3], -1) / 2

    def compute_amplitude(self, x: Tensor) -> Tensor:
        log = self.compute_features(x) @ self.value
        return (MAX_LOG_AMPLITUDE * (log / MAX_LOG_AMPLITUDE).tanh()).exp()

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Any:
        return self.modulate(super().forward(x1, x2, diag=diag, **params), x1, x2, diag)

    def modulate(self, k: Tensor, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        a1 = self.compute_amplitude(x1)
        a2 = a1 if x2 is x1 else self.compute_amplitude(x2)
        return k * a1 * a2 if diag else k * a1[..., :, None] * a2[..., None, :]

    def linearize(self, x: Tensor) -> Linearization:
        inner = self.base_kernel.linearize(x)
        amplitude = self.compute_amplitude(x)[:, None]
        products = amplitude.mT * amplitude
        k = inner.matrix * products

        def differentiate(weights: Tensor, alpha: Tensor, moves: Tensor) -> Derivatives:
            gradient, responses = inner.differentiate(weights * products, alpha * amplitude, moves)
            # The slopes r of log a, in the moves and then in its parameters. Kᵢⱼ changes by Kᵢⱼ (rᵢ + rⱼ).
            linear, quadratic = self.value.view(2, -1)
            of_moves = moves * (linear + quadratic * (4 * x - 2)).mT[:, None]
            saturation = 1 - (amplitude.log() / MAX_LOG_AMPLITUDE).square()
            r = torch.cat([of_moves.flatten(1, 2), self.compute_features(x).mT], 1) * saturation
            own = Derivatives(2 * (r @ (weights * k).sum(-1, True)).sum(0), r * (alpha @ k) + (r * alpha) @ k)

            move_count = moves.shape[1] * moves.shape[2]
            by_position, of_inner = Derivatives(gradient, responses * amplitude).split(move_count)
            by_amplitude, of_own = own.split(move_count)
            return Derivatives.concatenate(
                Derivatives(*map(torch.add, by_position, by_amplitude)), of_own, of_inner
            )

        return Linearization(k, differentiate)


class Rotated(Transformed):
    """Stretches along directions that mix the inputs, once these are in units of their length scales."""

    def __init__(self, base_kernel: Kernel, input_count: int) -> None:
        super().__init__(base_kernel, "rotation", math.comb(input_count, 2), ROTATION_SD)

    @property
    def has_derivatives(self) -> bool:
        return self.base_kernel.has_derivatives and not self.base_kernel.is_separable

    def compute_logarithm(self, value: Tensor) -> Tensor:
        """The symmetric matrix whose exponential, which is never singular, does the stretching."""
        d = self.base_kernel.ard_num_dims
        rows, columns = torch.triu_indices(d, d, 1, device=value.device)
        upper = value.new_zeros(*value.shape[:-1], d, d)
        upper[..., rows, columns] = value / 4
        return upper + upper.mT

    def transform(self, x: Tensor, value: Tensor) -> Tensor:
        lengths = self.base_kernel.lengthscale
        return x @ (torch.linalg.matrix_exp(self.compute_logarithm(value)) * lengths / lengths.T)

    def linearize(self, x: Tensor) -> Linearization:
        value = self.value
        values, vectors = torch.linalg.eigh(self.compute_logarithm(value))
        inner = self.base_kernel.linearize(x, (vectors * values.exp()) @ vectors.T)

        def differentiate(weights: Tensor, alpha: Tensor, moves: Tensor) -> Derivatives:
            # Each parameter moves the inputs by a linear map: the exponential's derivative, by the formula of
            # Daleckii and Krein, times its inverse. So move every input in proportion to every other.
            gaps = values[:, None] - values + 1e-100  # avoids 0 / 0
            directions = self.compute_logarithm(torch.ones_like(value).diag())
            maps = vectors @ (vectors.T @ directions @ vectors * (gaps.expm1() / gaps)) @ vectors.T
            lengths = self.base_kernel.lengthscale
            maps = (maps * lengths / lengths.T).flatten(1)
            d = x.shape[-1]
            linear_moves = (x - x.mean(-2, keepdim=True)).mT[:, :, None].expand(-1, -1, d, -1)
            derivatives = inner.differentiate(weights, alpha, torch.cat([moves, linear_moves], 1))
            move_count = moves.shape[1] * d
            of_moves, of_linear, of_inner = derivatives.split(move_count, move_count + d * d)
            own = Derivatives(maps @ of_linear.gradient, maps @ of_linear.responses)
            return Derivatives.concatenate(of_moves, own, of_inner)

        return Linearization(inner.matrix, differentiate)


# From the inside out, which is also their order in a name, such as "rotated_warped_rbf".
TRANSFORMS: dict[str, Callable[[Kernel, int], Kernel]] = {
    "rotated": Rotated,
    "modulated": Modulated,
    "bent": Bent,
    "warped": Warped,
}
