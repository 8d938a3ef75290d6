"""One exact Gaussian process on some of the settings. De Mulder et al., section II-A:

    ν̂(x) = m(x) + U(x)ᵀ A⁻¹ (ν − Hβ)

where A holds the correlations between the settings, plus the nugget, and U(x) those between them and x.
"R&W" is Rasmussen and Williams, Gaussian Processes for Machine Learning (2006).
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from surrogates.models.gp.algebra import (
    Solution,
    compute_inverse_diagonal,
    compute_noise_diagonal,
    factorize,
    summarize_replicates,
)
from surrogates.models.gp.covariance import apply_transforms, compute_covariance, embed
from surrogates.models.gp.data import GPData
from surrogates.models.gp.factorization import Factor, factorize_table
from surrogates.models.gp.hyperparameters import JITTER, GPHyperparameters
from surrogates.models.gp.model import ExpertModel
from surrogates.numerics.chunking import SOLVE_WIDTH, map_chunks
from surrogates.numerics.distances import SquaredDistances
from surrogates.uncertainty.predictor import NORMAL_DOF, Moments

NEAREST_COUNT = 16  # settings; the variance from more has nearly the same pattern, and its size is calibrated


class Posterior(NamedTuple):
    """All that the mean needs of a `Solution`. β and α are in the output's units."""

    beta: Tensor
    alpha: Tensor
    variance: Any  # this and the next are numbers, or tensors in a batch
    dof: Any

    @classmethod
    def stack(cls, posteriors: list["Posterior"]) -> "Posterior":
        betas, alphas, *numbers = zip(*posteriors, strict=True)
        return cls(torch.stack(betas), torch.stack(alphas), *alphas[0].new_tensor(numbers))


def _compute_posteriors(hyper: GPHyperparameters, data: GPData, solution: Solution) -> list[Posterior]:
    """One for each of a batch of tables."""
    squares, dof = solution.squares, solution.dof
    if hyper.known_noise:
        variance = torch.full_like(dof, hyper.known_noise / hyper.nugget)
        dof = torch.full_like(dof, NORMAL_DOF)
    else:
        scatter, replicate_dof = summarize_replicates(hyper, data)
        squares = squares + scatter / (hyper.nugget or 1)
        dof = dof + replicate_dof
        # A Student-t's variance. With too few runs to have one, that of the whole output stands in.
        variance = hyper.unit**2 * torch.where(dof >= 3, squares / (dof - 2), squares + 1)
    columns = solution.beta, solution.alpha, variance.tolist(), dof.clamp_min(3).tolist()
    return [
        Posterior(hyper.unit * beta, hyper.unit * alpha, variance, dof)
        for beta, alpha, variance, dof in zip(*columns, strict=True)
    ]


def _build_moments(
    hyper: GPHyperparameters, posterior: Posterior, mean: Tensor, variance_ratio: Tensor, relative_noise: Any
) -> Moments:
    """`variance_ratio` is the posterior variance over the prior one."""
    variance = posterior.variance * (variance_ratio + JITTER * posterior.alpha.shape[-1])
    noise = posterior.variance * (hyper.nugget * relative_noise + hyper.group_nugget)
    ones = torch.ones_like(mean)
    return Moments(mean, variance, noise * ones, posterior.dof * ones)


@dataclass(eq=False, repr=False)
class Expert:
    """Its methods take rows scaled to [0, 1], and their regressors h.

    A `stack` of experts takes, and returns, tensors whose first two axes are the queries and the experts.
    """

    hyper: GPHyperparameters
    table: GPData  # which all experts share
    rows: Tensor
    posterior: Posterior

    @classmethod
    def fit_batch(
        cls, hyper: GPHyperparameters, table: GPData, rows: Tensor, held_out_count: int
    ) -> tuple[list["Expert"], Factor, Moments]:
        """An expert on each row of `rows`, and their factors.

        Also their leave-one-out predictions for the last `held_out_count` settings of each.
        """
        data = table[rows]
        factor = factorize_table(hyper, data)
        posteriors = _compute_posteriors(hyper, data, factor.solution)
        experts = [
            cls(hyper, table, own.int(), posterior) for own, posterior in zip(rows, posteriors, strict=True)
        ]

        # R&W, eq. (5.12). The last entries of the diagonal of A⁻¹ need only the last corner of the factor.
        last = slice(rows.shape[1] - held_out_count, None)
        precision = compute_inverse_diagonal(factor.lower[:, last, last])
        of_trend = factor.solution.projection[:, last].square().sum(-1)
        precision = (precision - of_trend).clamp_min(1e-12 * precision)
        variance_ratio = (1 / precision - compute_noise_diagonal(data, hyper.nugget)[:, last]).clamp_min(0)
        stacked = Posterior.stack(posteriors)
        mean = data.y[:, last] - stacked.alpha[:, last] / precision
        moments = _build_moments(hyper, stacked, mean.T, variance_ratio.T, data.relative_noise[:, last].T)
        return experts, factor, Moments(*(part.T for part in moments))

    @classmethod
    def stack(cls, experts: list["Expert"]) -> "Expert":
        """Experts with the same `batch_key` as one, for predictions that need no factor."""
        rows = torch.stack([expert.rows for expert in experts])
        return replace(
            experts[0], rows=rows, posterior=Posterior.stack([expert.posterior for expert in experts])
        )

    @property
    def batch_key(self) -> Hashable:
        return self.hyper.kernel, *self.hyper.nuggets, self.rows.shape[-1]

    @cached_property
    def model(self) -> ExpertModel:
        """Made only on request: its modules take more memory than all the rest."""
        return ExpertModel(
            self.hyper, self.table[self.rows], self.posterior.beta, self.posterior.variance
        ).eval()

    def factorize(self) -> Factor:
        return factorize_table(self.hyper, self.table[self.rows])

    @property
    def settings(self) -> Tensor:
        return self.table.x.index_select(0, self.rows.flatten()).view(*self.rows.shape, -1)

    def _transform(self, x: Tensor) -> tuple[Kernel, Tensor, Tensor]:
        """The inner kernel, and its own settings and the queries as that sees them."""
        return apply_transforms(self.hyper.kernel, self.settings, x)

    def predict_trend(self, h: Tensor) -> Tensor:
        return self.hyper.level + (h * self.posterior.beta).sum(-1)

    def predict_correction(self, x: Tensor) -> Tensor:
        """U(x)ᵀ A⁻¹ (ν − Hβ): what the correlated settings add to the trend."""
        kernel, settings, z = self._transform(x)

        def predict_chunk(z: Tensor) -> Tensor:
            u = compute_covariance(kernel, settings, z.movedim(0, -2))
            return (self.posterior.alpha[..., None, :] @ u)[..., 0, :].movedim(-1, 0)

        return map_chunks(predict_chunk, self.rows.numel(), z)

    def predict_mean(self, x: Tensor, h: Tensor) -> Tensor:
        return self.predict_trend(h) + self.predict_correction(x)

    def find_nearest(self, x: Tensor, skip: int) -> Tensor:
        """Row indices of each query's nearest settings. With skip=1, a setting excludes itself."""
        both = torch.cat([self.settings.movedim(-2, 0), x])
        settings, queries = embed(self.hyper.kernel, both).tensor_split([self.rows.shape[-1]])
        nearest = SquaredDistances(settings.movedim(0, -2)).find_nearest(queries, NEAREST_COUNT + skip)
        return self.rows.expand(len(x), *self.rows.shape).gather(-1, nearest[..., skip:])

    def compute_local_variance_ratio(self, x: Tensor, rows: Tensor) -> Tensor:
        """R&W, eq. (2.26), over the prior variance, if each query had only its own `rows` of the table."""
        local = self.table[rows]
        kernel, settings, z = apply_transforms(self.hyper.kernel, local.x, x[:, None])
        noise = self.hyper.nugget * local.relative_noise / local.count + JITTER * self.rows.shape[-1]
        lower = factorize(lambda: compute_covariance(kernel, settings, settings), noise)
        u = torch.linalg.solve_triangular(lower, compute_covariance(kernel, settings, z), upper=False)
        ratio = compute_covariance(kernel, z, z, diag=True)[:, 0] - u.square().sum((1, 2))
        return ratio.clamp_min(JITTER * NEAREST_COUNT)

    def predict_moments(self, x: Tensor, h: Tensor, factor: Factor | None) -> Moments:
        """R&W, eq. (2.42). Without a factor, the mean's variance is left out."""
        if factor is None:
            mean = self.predict_mean(x, h)
            return _build_moments(self.hyper, self.posterior, mean, torch.zeros_like(mean), 1)
        kernel, settings, z = self._transform(x)
        lower, solution = factor

        def predict_chunk(z: Tensor, h: Tensor) -> Tensor:
            u = map_chunks(lambda chunk: compute_covariance(kernel, settings, chunk).T, len(settings), z)
            explained = torch.linalg.solve_triangular(lower, u.T, upper=False).square_().sum(0)
            of_trend = (h @ solution.beta_root - u @ solution.projection).square().sum(1)
            ratio = (compute_covariance(kernel, z, z, diag=True) - explained).clamp_min(0) + of_trend
            return torch.stack([u @ self.posterior.alpha, ratio], 1)

        correction, variance_ratio = map_chunks(predict_chunk, SOLVE_WIDTH, z, h).T
        return _build_moments(
            self.hyper, self.posterior, self.predict_trend(h) + correction, variance_ratio, 1
        )
