"""The families of correlation functions, as GPyTorch kernels. De Mulder et al. use the Gaussian one:

    c(x, x′) = exp[−Σᵢ ((xᵢ − x′ᵢ) / δᵢ)²]    (1)

which is GPyTorch's `RBFKernel` with length scales δ / √2. The Matérn kernels are those of Rasmussen and
Williams, eq. (4.17). Each has `forward`, which GPyTorch calls and autograd can differentiate twice, and
`compute_matrix`, which our solver calls: the same matrix, computed in place. `linearize` adds the derivatives
that `derivatives.py` describes.

To add a family, subclass `KernelFamily` and add a line to FAMILIES. `kernel="auto"` then tries it.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel
from linear_operator import to_dense
from torch import Tensor

from surrogates.models.gp.constraints import PARAMETER_LIMIT
from surrogates.models.gp.derivatives import (
    Derivatives,
    Linearization,
    append_move,
    differentiate_moves,
    weight_moves,
)
from surrogates.numerics.chunking import LOG2_E, exp_
from surrogates.numerics.distances import SquaredDistances

MAX_TOTAL_LOG_ODDS = 600  # of all of an ANOVA kernel's weights, so that their product cannot overflow
MAX_DISTANCE = 200.0  # in length scales; a smaller correlation would be a denormal, which is slow
TAYLOR_THRESHOLD = 1e-10  # of a squared distance; below it, a Matérn's higher terms are rounding error


class KernelFamily(Kernel):
    """A correlation with a length scale per input. A subclass needs only `forward`."""

    has_lengthscale = True
    is_separable = False  # a product over the inputs: its time grows with them; the search rotates none
    # The log of its length scales over those with which a Matérn 5/2 fits the same data. Tuning starts there.
    log_length_ratio = 0.0
    has_derivatives = False  # whether it has `linearize`; without that it is tuned by L-BFGS, which is slower

    def compute_matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        """What `forward` gives, where no gradient is needed."""
        return to_dense(self.forward(x1, x2))


class Radial(KernelFamily):
    """A correlation of the distance in length scales, which are its only parameters.

    A subclass adds `compute_correlations` to `forward`, and is then tuned faster, by Newton's method.
    """

    has_derivatives = True
    nu = math.inf  # a Matérn's smoothness, whose distances are multiplied by √(2 nu)

    @property
    def scale(self) -> Tensor:
        return (1 if self.nu == math.inf else math.sqrt(2 * self.nu)) / self.lengthscale

    def compute_correlations(self, squared: Tensor, needs_slopes: bool) -> tuple[Tensor, Tensor]:
        """k(r) and, if `needs_slopes`, −k′(r) / r, from the squared distances r², which it may overwrite."""
        raise NotImplementedError

    def compute_matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        scale = self.scale
        distances = SquaredDistances(x1 * scale)
        squared = distances.compute_exactly(x2 * scale) if self.nu == 0.5 else distances(x2 * scale)
        return self.compute_correlations(squared, needs_slopes=False)[0].mT

    def linearize(self, x: Tensor, rotation: Tensor | None = None) -> Linearization:
        """`rotation` is a symmetric matrix that multiplies the rows, once they are in length scales."""
        scale = self.scale
        x = x - x.mean(-2, keepdim=True)
        z = x * scale if rotation is None else x * scale @ rotation
        squared = SquaredDistances(z)(z)
        squared.diagonal(dim1=-2, dim2=-1).zero_()
        k, slopes = self.compute_correlations(squared, needs_slopes=True)

        def differentiate(weights: Tensor, alpha: Tensor, moves: Tensor) -> Derivatives:
            # G_cᵢⱼ = slopesᵢⱼ (u_cⱼ − u_cᵢ), multiplied out so that each sum is a matrix product.
            u = (z * scale if rotation is None else z @ rotation * scale).mT.contiguous()
            moves = append_move(moves, -x)  # a longer length scale draws the settings together
            vectors = weight_moves(moves, alpha)
            both = torch.cat([vectors, vectors * u[:, None]], 1)
            plain, moments = (both.flatten(1, 2) @ slopes).view_as(both).chunk(2, 1)
            weighted = weights * slopes
            weighted.diagonal(dim1=-2, dim2=-1).zero_()
            row_sums = (u @ weighted).addcmul_(u, weighted.sum(-2, keepdim=True), value=-1)
            return differentiate_moves(moves, moments.addcmul_(plain, u[:, None], value=-1), row_sums)

        return Linearization(k, differentiate)


def _pair_rows(x1: Tensor, x2: Tensor, diag: bool) -> tuple[Tensor, Tensor]:
    """Shaped so that they broadcast to all pairs, or with `diag` to those of equal index."""
    return (x1, x2) if diag else (x1[..., :, None, :], x2[..., None, :, :])


def _split_inputs(z: Tensor) -> tuple[Tensor, ...]:
    """Each input, as a contiguous matrix of one row."""
    return z.mT.contiguous().split(1, -2)


def _compute_unclamped_squares(z1: Tensor, z2: Tensor, diag: bool) -> Tensor:
    """Squared distances. GPyTorch clamps them at zero, which drops the second derivative at equal rows."""
    if diag:
        return (z1 - z2).square().sum(-1)
    center = z1.detach().mean(-2, keepdim=True)
    a, b = z1 - center, z2 - center
    return a.square().sum(-1)[..., :, None] + b.square().sum(-1)[..., None, :] - 2 * a @ b.mT


class Gaussian(Radial, RBFKernel):
    log_length_ratio = -0.55

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if not (x1.requires_grad or x2.requires_grad):
            return RBFKernel.forward(self, x1, x2, diag=diag, **params)
        return (-_compute_unclamped_squares(x1 * self.scale, x2 * self.scale, diag) / 2).exp()

    def compute_correlations(self, squared: Tensor, needs_slopes: bool) -> tuple[Tensor, Tensor]:
        k = exp_(squared.clamp_(0, 2 * MAX_DISTANCE), -0.5)
        return k, k


def _compute_polynomial(r: Tensor, nu: float) -> Tensor:
    """For nu above 1/2, a Matérn correlation is (1 + polynomial(r)) exp(−r), with r = √(2 nu) distance."""
    return r if nu == 1.5 else torch.addcmul(r, r, r, value=1 / 3)


def _compute_smooth_matern(squared: Tensor, nu: float) -> Tensor:
    """For nu above 1/2, from r². Near zero it is the Taylor series, since the square root is singular."""
    r = squared.clamp_min(TAYLOR_THRESHOLD).sqrt()
    taylor = 1 - squared / (4 * (nu - 1))
    return taylor.where(squared <= TAYLOR_THRESHOLD, (1 + _compute_polynomial(r, nu)) * (-r).exp())


class Matern(Radial, MaternKernel):
    def __init__(self, nu: float, **options: Any) -> None:
        super().__init__(nu, **options)
        self.log_length_ratio = {0.5: 1.6, 1.5: 0.45, 2.5: 0.0}[nu] + 0.2 * self.is_separable

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if self.nu == 0.5 or not (x1.requires_grad or x2.requires_grad):
            return MaternKernel.forward(self, x1, x2, diag=diag, **params)
        squared = _compute_unclamped_squares(x1 * self.scale, x2 * self.scale, diag)
        return _compute_smooth_matern(squared, self.nu)

    def compute_correlations(self, squared: Tensor, needs_slopes: bool) -> tuple[Tensor, Tensor]:
        inverse = squared.clamp_(1e-30, MAX_DISTANCE**2).rsqrt()
        r = squared.mul_(inverse)
        decay = torch.mul(r, -LOG2_E).exp2_()
        if self.nu == 0.5:
            return decay, inverse.masked_fill_(r < 1e-6, 0).mul_(decay) if needs_slopes else decay
        k = torch.addcmul(decay, decay, _compute_polynomial(r, self.nu))
        return k, decay.addcmul_(decay, r).div_(3) if needs_slopes and self.nu == 2.5 else decay


class ProductMatern(Matern):
    """The product over the inputs of one-dimensional Matérn correlations."""

    is_separable = True

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        z1, z2 = _pair_rows(x1 * self.scale, x2 * self.scale, diag)
        k = z1.new_ones(())
        for a, b in zip(z1.unbind(-1), z2.unbind(-1), strict=True):
            r = (a - b).abs() if self.nu == 0.5 else (a - b).where(a >= b, b - a)  # abs has zero slope at 0
            k = k * (-r).exp() * (1 if self.nu == 0.5 else 1 + _compute_polynomial(r, self.nu))
        return k

    def compute_matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        scale = self.scale
        columns = zip(_split_inputs(x1 * scale), _split_inputs(x2 * scale), strict=True)
        distances = ((a.mT - b).abs_() for a, b in columns)
        total = next(distances)
        k = torch.ones_like(total) if self.nu == 0.5 else _compute_polynomial(total, self.nu) + 1
        for r in distances:
            total += r
            if self.nu > 0.5:
                k.addcmul_(k, _compute_polynomial(r, self.nu))
        return k.masked_fill_(total > MAX_DISTANCE, 0).mul_(exp_(total.clamp_max_(MAX_DISTANCE), -1))

    def linearize(self, x: Tensor, rotation: Tensor | None = None) -> Linearization:
        assert rotation is None
        k = self.compute_matrix(x, x)

        def differentiate(weights: Tensor, alpha: Tensor, moves: Tensor) -> Derivatives:
            scale = self.scale
            moves = append_move(moves, -x) * scale.T
            products, row_sums = [], []
            for z, vectors in zip(
                _split_inputs(x * scale), weight_moves(moves, alpha).unbind(2), strict=True
            ):
                slopes = self.compute_log_slopes(z.mT - z).mul_(k)  # the transpose of G_c
                products.append(vectors @ slopes)
                row_sums.append(slopes.mul_(weights).sum(-2))
            return differentiate_moves(moves, torch.stack(products, 2), torch.stack(row_sums, 1))

        return Linearization(k, differentiate)

    def compute_log_slopes(self, differences: Tensor) -> Tensor:
        """−k′ / k in one input. It overwrites `differences`."""
        if self.nu == 0.5:
            return differences.sign_()
        r = differences.abs().add_(1)
        return differences.div_(r) if self.nu == 1.5 else differences.mul_(r).div_(r.addcmul_(r, r).add_(1))


class Anova(KernelFamily, RBFKernel):
    """The product over the inputs of (1 − wⱼ + wⱼ kⱼ), where kⱼ is a Gaussian correlation in input j alone.

    Multiplied out, it is a sum of main effects and interactions. Small weights make the interactions weak.
    """

    is_separable = True
    log_length_ratio = -0.9
    has_derivatives = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register_parameter("raw_weight", torch.nn.Parameter(torch.zeros_like(self.raw_lengthscale[0])))
        max_log_odds = min(PARAMETER_LIMIT, MAX_TOTAL_LOG_ODDS / len(self.raw_weight))
        self.register_constraint("raw_weight", Interval(-PARAMETER_LIMIT, max_log_odds, transform=None))

    @property
    def scale(self) -> Tensor:
        return 1 / self.lengthscale

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        z1, z2 = _pair_rows(x1 * self.scale, x2 * self.scale, diag)
        k = z1.new_ones(())
        for a, b, weight in zip(z1.unbind(-1), z2.unbind(-1), self.raw_weight.sigmoid(), strict=True):
            k = k * (1 + weight * (-(a - b).square() / 2).expm1())
        return k

    def iterate_odds(self, z1: Tensor, z2: Tensor) -> Iterator[Tensor]:
        """wⱼ kⱼ / (1 − wⱼ) for each input in turn, all in the same memory."""
        # With the powers 0, 1 and 2 of each input, their logs are a matrix product.
        left = torch.stack([self.raw_weight - z1 * z1 / 2, z1, torch.full_like(z1, -0.5)], -1).movedim(-2, 0)
        right = torch.stack([torch.ones_like(z2), z2, z2 * z2], -1).movedim(-2, 0)
        may_underflow = max(z1.abs().max(), z2.abs().max()) ** 2 > MAX_DISTANCE
        logs = None
        for a, b in zip(LOG2_E * left, right.mT, strict=True):
            logs = torch.matmul(a, b, out=logs)
            yield (logs.clamp_min_(-MAX_DISTANCE) if may_underflow else logs).exp2_()

    def compute_matrix(self, x1: Tensor, x2: Tensor) -> Tensor:
        scale = self.scale
        factors = self.iterate_odds((x1 - 0.5) * scale, (x2 - 0.5) * scale)
        k = next(factors).add(1).mul_((-self.raw_weight).sigmoid().prod())
        for odds in factors:
            k.addcmul_(k, odds)
        return k

    def linearize(self, x: Tensor) -> Linearization:
        k = self.compute_matrix(x, x)

        def differentiate(weights: Tensor, alpha: Tensor, moves: Tensor) -> Derivatives:
            # As for a radial kernel, but each input has its own slopes: the terms of K that it is part of.
            scale = self.scale
            z = (x - 0.5) * scale
            u = (z * scale).mT[:, None]
            moves = append_move(moves, 0.5 - x)
            vectors = weight_moves(moves, alpha)
            both = torch.cat([vectors, vectors * u], 1).unbind(2)
            powers = torch.cat([torch.ones_like(u), u], 1).unbind(2)
            products, sums = [], []
            for odds, own_vectors, own_powers in zip(self.iterate_odds(z, z), both, powers, strict=True):
                slopes = odds.div_(odds + 1).mul_(k)
                products.append(own_vectors @ slopes)
                sums.append(own_powers @ slopes.mul_(weights))
            plain, moments = torch.stack(products, 2).chunk(2, 1)
            plain_sums, moment_sums = torch.stack(sums, 2).unbind(1)
            of_moves = differentiate_moves(moves, moments - plain * u, moment_sums - plain_sums * u[:, 0])
            w = self.raw_weight.sigmoid()[:, None]
            gradient = plain_sums.sum((0, -1))[:, None] - w * (weights * k).sum()
            return Derivatives.concatenate(of_moves, Derivatives(gradient, plain[:, 0] - w * (alpha @ k)))

        return Linearization(k, differentiate)


FAMILIES: dict[str, Callable[..., KernelFamily]] = {
    "matern52": partial(Matern, 2.5),
    "rbf": Gaussian,
    "anova": Anova,
    "matern32": partial(Matern, 1.5),
    "matern12": partial(Matern, 0.5),
    "product_matern52": partial(ProductMatern, 2.5),
    "product_matern32": partial(ProductMatern, 1.5),
    "product_matern12": partial(ProductMatern, 0.5),
}


def get_prototype(family: str) -> KernelFamily:
    """A shared instance of one of FAMILIES, from which to read its constants."""
    return _build_prototype(FAMILIES[family])


@cache
def _build_prototype(constructor: Callable[..., KernelFamily]) -> KernelFamily:
    return constructor()
