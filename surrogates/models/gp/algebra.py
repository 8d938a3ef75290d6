"""Our solver: the linear algebra of an exact Gaussian process, on one table or on a batch of blocks.

GPyTorch cannot integrate the trend out, pool replicates or predict variances alone, so that is done here.
"R&W" is Rasmussen and Williams, Gaussian Processes for Machine Learning (2006).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from surrogates.models.gp.data import GPData
from surrogates.models.gp.hyperparameters import JITTER, GPHyperparameters

INVERSE_CHUNK_SIZE = 200  # columns of a factor's inverse at a time


def factorize(build_matrix: Callable[[], Tensor], diagonal: Tensor) -> Tensor:
    """The Cholesky factor of the matrix plus diag(diagonal), in place, with more jitter if needed."""
    for jitter in (0, 1e-12, 1e-10, 1e-8, 1e-6, 1e-4):
        k = build_matrix()
        k = k.mT if k.is_contiguous() else k  # LAPACK works in place on columns
        k.diagonal(dim1=-2, dim2=-1).mul_(1 + jitter).add_(diagonal)
        failed = torch.empty(k.shape[:-2], dtype=torch.int32, device=k.device)
        torch.linalg.cholesky_ex(k, out=(k, failed))
        if not failed.any():
            return k
    raise np.linalg.LinAlgError(
        "The kernel's matrix is not positive definite, even with jitter. Try another kernel."
    )


def _compute_orthonormalizer(h: Tensor) -> Tensor:
    """T such that the columns of hT are orthonormal, or zero where h lacks full rank."""
    if h.shape[-1] <= 1:  # the usual constant
        return (h.mT @ h).rsqrt()
    values, vectors = torch.linalg.eigh(h.mT @ h)
    return vectors * values.where(values > 1e-12 * values[..., -1:], torch.inf).rsqrt()[..., None, :]


def compute_inverse_diagonal(factor: Tensor) -> Tensor:
    """Of (L Lᵀ)⁻¹. A column of L⁻¹ is zero above the diagonal, so later ones need less of L."""
    size = factor.shape[-1]
    parts = []
    for start in range(0, size, INVERSE_CHUNK_SIZE):
        width = min(INVERSE_CHUNK_SIZE, size - start)
        identity = torch.eye(size - start, width, dtype=factor.dtype, device=factor.device)
        columns = torch.linalg.solve_triangular(factor[..., start:, start:], identity, upper=False)
        parts.append(columns.square_().sum(-2))
    return torch.cat(parts, -1)


class Solution(NamedTuple):
    """Generalized least squares of the standardized output on the trend: R&W, section 2.7."""

    beta: Tensor
    beta_root: Tensor  # R, with R Rᵀ = (Hᵀ A⁻¹ H)⁻¹
    alpha: Tensor  # A⁻¹ (y − Hβ)
    residual: Tensor  # y − Hβ
    projection: Tensor  # A⁻¹ H R
    squares: Tensor  # (y − Hβ)ᵀ α
    dof: Tensor
    log_determinant: Tensor  # of A and of Hᵀ A⁻¹ H


def compute_noise_diagonal(data: GPData, nugget: Any) -> Tensor:
    """What A adds to the correlations: the noise in each setting's mean."""
    return nugget * data.relative_noise / data.count + JITTER * data.y.shape[-1]


def solve_gls(hyper: GPHyperparameters, data: GPData, factor: Tensor) -> Solution:
    """R&W, eq. (2.42) and (2.45), by QR: Hᵀ A⁻¹ H is as badly conditioned as A."""
    basis = _compute_orthonormalizer(data.h)
    is_absent = (basis == 0).all(-2)
    y = (data.y[..., None] - hyper.level) / hyper.unit
    whitened = torch.linalg.solve_triangular(factor, torch.cat([data.h @ basis, y], -1), upper=False)
    # The extra rows stand in for directions that h lacks.
    q, r = torch.linalg.qr(torch.cat([whitened[..., :-1], is_absent.to(y.dtype).diag_embed()], -2))
    q = q[..., : y.shape[-2], :]
    coefficients = q.mT @ whitened[..., -1:]
    residual = whitened[..., -1:] - q @ coefficients
    root = torch.linalg.solve_triangular(r, basis, upper=True, left=False)
    solved = torch.linalg.solve_triangular(factor.mT, torch.cat([q, residual], -1), upper=True)
    diagonals = torch.cat([matrix.diagonal(dim1=-2, dim2=-1) for matrix in (factor, r)], -1)
    beta = root @ coefficients
    return Solution(
        beta=beta[..., 0],
        beta_root=root,
        alpha=solved[..., -1],
        residual=(y - data.h @ beta)[..., 0],
        projection=solved[..., :-1],
        squares=residual.square().sum((-2, -1)) + 1e-30,
        dof=y.shape[-2] - (~is_absent).sum(-1, dtype=y.dtype),
        log_determinant=2 * diagonals.abs().log().sum(-1),
    )


def summarize_replicates(hyper: GPHyperparameters, data: GPData) -> Tensor:
    """The standardized squares of runs about their settings' means, and their degrees of freedom, by table.

    They are all that the means leave out of the likelihood (Binois, Gramacy and Ludkovski, 2018).
    """
    terms = torch.stack([data.scatter / data.relative_noise / hyper.unit**2, data.count - 1])
    return terms.sum(-1) * bool(hyper.nugget)


def compute_average_information(responses: Tensor, factor: Tensor, solution: Solution) -> Tensor:
    """vₚᵀ P v_q / 2, at a variance of one. The last row and column are for the log of that variance.

    It is the mean of the likelihood's observed and expected curvature (Gilmour, Thompson and Cullis, 1995).
    """
    v = torch.cat([responses, solution.residual[:, None]], 1)
    whitened = torch.linalg.solve_triangular(factor, v.mT, upper=False)
    of_trend = v @ solution.projection
    return (whitened.mT @ whitened - of_trend @ of_trend.mT).sum(0) / 2
