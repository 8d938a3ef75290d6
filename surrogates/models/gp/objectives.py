"""What a kernel's parameters are tuned for, as GPyTorch marginal likelihoods.

Each has its derivative in the matrix A in closed form, so a Cholesky factorization is never differentiated.
Equations are those of Rasmussen and Williams (2006).
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor

from surrogates.models.gp.algebra import (
    compute_inverse_diagonal,
    compute_noise_diagonal,
    factorize,
    solve_gls,
    summarize_replicates,
)
from surrogates.models.gp.data import GPData
from surrogates.models.gp.derivatives import Derivatives
from surrogates.models.gp.factorization import Factor
from surrogates.models.gp.hyperparameters import GPHyperparameters, compute_group_correlations
from surrogates.numerics.custom_gradient import Backward, CustomGradient


class Loss(NamedTuple):
    """Without the priors."""

    value: float
    variance: float  # at which it was taken, in the output's variance
    nugget_slope: float = 0.0  # in the log of the nugget's sd, besides what acts through A


class SolvedBlocks(NamedTuple):
    blocks: GPData
    correlations: Tensor
    factor: Factor

    @classmethod
    def solve(cls, hyper: GPHyperparameters, blocks: GPData, correlations: Tensor) -> "SolvedBlocks":
        matrix = hyper.add_group_noise(correlations, blocks.group, blocks.group)
        lower = factorize(matrix.clone, compute_noise_diagonal(blocks, hyper.nugget))
        return cls(blocks, correlations, Factor(lower, solve_gls(hyper, blocks, lower)))

    def differentiate_noise(self, hyper: GPHyperparameters, weights: Tensor) -> tuple[Tensor, Derivatives]:
        """From a gradient in A: that in the correlations, and the derivatives in each log sd of `nuggets`."""
        blocks = self.blocks
        alpha = self.factor.solution.alpha[:, None]
        diagonal = 2 * hyper.nugget * (blocks.relative_noise / blocks.count)[:, None]
        gradient = (diagonal[:, 0] * weights.diagonal(dim1=-2, dim2=-1)).sum().view(1, 1)
        derivatives = Derivatives(gradient, diagonal * alpha)
        if not hyper.nugget:
            derivatives = derivatives.split(0)[0]
        if not hyper.group_nugget:
            return weights, derivatives
        offset, curve = (
            compute_group_correlations(self.correlations, blocks.group, blocks.group, share)
            for share in (1, 0)
        )
        for nugget, within in zip(hyper.nuggets[-2:], (offset, curve), strict=True):
            own = Derivatives(2 * nugget * (weights * within).sum().view(1, 1), 2 * nugget * alpha @ within)
            derivatives = Derivatives.concatenate(derivatives, own)
        return weights * (1 + hyper.nuggets[-1] * offset), derivatives


class Objective(MarginalLogLikelihood):
    """Minus a loss and plus the log priors, per setting. The solver calls its static methods directly.

    As usual, `objective(expert(*expert.train_inputs), expert.train_targets)` is to be maximized.
    """

    relative_curvature = 1.0  # over the likelihood's

    @staticmethod
    def compute_sums(factor: Factor) -> Tensor:
        """What the loss needs of some blocks, and can add up over them."""
        raise NotImplementedError

    @staticmethod
    def compute_loss(hyper: GPHyperparameters, blocks: GPData, sums: Tensor) -> Loss:
        raise NotImplementedError

    @staticmethod
    def differentiate(factor: Factor, variance: float) -> Tensor:
        """The loss's gradient in A."""
        raise NotImplementedError

    def forward(self, output: MultivariateNormal, target: Tensor) -> Tensor:
        data = replace(self.likelihood.describe_rows(self.model.train_inputs[0]), y=target)[None]

        def compute(correlations: Tensor, log_sds: Tensor) -> tuple[Tensor, Backward]:
            hyper = self.likelihood.hyper.with_nuggets((2 * log_sds).exp().tolist())
            solved = SolvedBlocks.solve(hyper, data, correlations.detach())
            loss = self.compute_loss(hyper, data, self.compute_sums(solved.factor))

            def backward(scale: Tensor) -> list[Tensor]:
                weights, noise = solved.differentiate_noise(
                    hyper, self.differentiate(solved.factor, loss.variance)
                )
                noise.gradient[:1] += loss.nugget_slope
                return [scale * weights, scale * noise.gradient[:, 0]]

            return target.new_tensor(loss.value), backward

        variance = self.model.covar_module.outputscale
        log_sds = self.likelihood.log_sds - variance.log() / 2
        loss = CustomGradient.apply(compute, output.covariance_matrix[None] / variance, log_sds)
        return (compute_log_prior(list(self.likelihood.hyper.kernel.named_priors())) - loss) / target.numel()


def compute_log_prior(priors: list) -> Tensor | int:
    """The sum over a kernel's `named_priors`."""
    return sum(prior.log_prob(get_value(owner)).sum() for _, owner, prior, get_value, _ in priors)


def _compute_precision(factor: Factor, weight: float = 1, alpha_weight: float = 0) -> Tensor:
    """weight · P + alpha_weight · ααᵀ, in one pass. P is A⁻¹ with the trend projected out: α = P y."""
    lower, s = factor
    columns = torch.cat([s.projection, s.alpha[..., None]], -1)
    weighted = torch.cat([-weight * s.projection, alpha_weight * s.alpha[..., None]], -1)
    return torch.cholesky_inverse(lower).mT.baddbmm_(weighted, columns.mT, beta=weight)


class RestrictedLikelihood(Objective):
    """The likelihood with the trend integrated out (REML), eq. (2.45), and its gradient, eq. (5.9).

    The variance is at its best value, unless the noise is known.
    """

    @staticmethod
    def compute_sums(factor: Factor) -> Tensor:
        s = factor.solution
        return torch.stack([s.squares, s.dof, s.log_determinant]).sum(1)

    @staticmethod
    def compute_loss(hyper: GPHyperparameters, blocks: GPData, sums: Tensor) -> Loss:
        squares, dof, log_determinant = sums.tolist()
        scatter, replicate_dof = summarize_replicates(hyper, blocks).sum(1).tolist()
        replicate_squares = scatter / (hyper.nugget or 1)
        log_determinant += replicate_dof * math.log(hyper.nugget or 1)
        total_squares = squares + replicate_squares
        total_dof = dof + replicate_dof
        if hyper.known_noise:  # the nugget then sets the variance
            variance = hyper.known_noise / hyper.unit**2 / hyper.nugget
            nugget_slope = squares / variance - dof
        else:
            variance = total_squares / max(total_dof, 1)
            nugget_slope = replicate_dof - replicate_squares / variance
        value = (total_squares / variance + total_dof * math.log(variance) + log_determinant) / 2
        return Loss(value, variance, nugget_slope)

    @staticmethod
    def differentiate(factor: Factor, variance: float) -> Tensor:
        return _compute_precision(factor, 0.5, -0.5 / variance)


class LeaveOneOutError(Objective):
    """The normal likelihood of the leave-one-out residuals αᵢ / Pᵢᵢ, at one variance: eq. (5.12), (5.13)."""

    relative_curvature = 2.0

    @staticmethod
    def compute_sums(factor: Factor) -> Tensor:
        lower, s = factor
        diagonal = compute_inverse_diagonal(lower) - s.projection.square().sum(-1)
        return (s.alpha / diagonal.clamp_min(1e-100)).square().sum()

    @staticmethod
    def compute_loss(hyper: GPHyperparameters, blocks: GPData, sums: Tensor) -> Loss:
        count = blocks.y.numel()
        variance = (float(sums) + 1e-30) / count
        return Loss(count * (1 + math.log(variance)) / 2, variance)

    @staticmethod
    def differentiate(factor: Factor, variance: float) -> Tensor:
        alpha = factor.solution.alpha
        p = _compute_precision(factor)
        diagonal = p.diagonal(dim1=-2, dim2=-1).clamp_min(1e-100)
        residual = alpha / diagonal
        by_alpha = residual / diagonal / (2 * variance)
        pair = torch.cat([p @ by_alpha[..., None], alpha[..., None]], -1)
        return ((p * (2 * residual * by_alpha)[:, None]) @ p).baddbmm_(pair, pair.flip(-1).mT, alpha=-1)
