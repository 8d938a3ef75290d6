"""Builds and factorizes the matrix A of a table, or of each of a batch of tables, in little memory."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surrogates.models.gp.algebra import Solution, compute_noise_diagonal, factorize, solve_gls
from surrogates.models.gp.covariance import apply_transforms, compute_covariance
from surrogates.models.gp.data import GPData
from surrogates.models.gp.hyperparameters import GPHyperparameters
from surrogates.numerics.chunking import get_chunk_size


class Factor(NamedTuple):
    lower: Tensor  # A's Cholesky factor
    solution: Solution

    def select(self, index: int) -> "Factor":
        """One of a batch."""
        return Factor(self.lower[index], Solution(*(part[index] for part in self.solution)))


def factorize_table(hyper: GPHyperparameters, data: GPData) -> Factor:
    kernel, z, _ = apply_transforms(hyper.kernel, data.x, data.x)
    shape = (*data.y.shape, data.y.shape[-1])
    step = get_chunk_size(data.y.numel(), z, min_size=64)
    group = torch.zeros_like(data.y) if data.group is None else data.group

    def build_triangle() -> Tensor:
        """The half of the correlation matrix that a Cholesky factorization reads."""
        # NumPy's allocator reuses a freed factor's memory, where torch's aligned one leaves it as a hole.
        k = torch.from_numpy(np.empty(shape)) if z.is_cpu else z.new_empty(shape)
        for start in range(0, shape[-1], step):
            rows, columns = slice(start, start + step), slice(start, None)
            block = compute_covariance(kernel, z[..., columns, :], z[..., rows, :]).mT
            k[..., rows, columns] = hyper.add_group_noise(block, group[..., rows], group[..., columns])
        return k

    lower = factorize(build_triangle, compute_noise_diagonal(data, hyper.nugget))
    return Factor(lower, solve_gls(hyper, data, lower))
