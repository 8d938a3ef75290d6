"""Blocks of neighboring settings, on which a kernel is tuned at a cost that does not grow with the table."""

from typing import NamedTuple

import torch
from torch import Tensor

from surrogates.models.gp.covariance import embed
from surrogates.models.gp.data import GPData
from surrogates.models.gp.hyperparameters import GPHyperparameters

TIE_BREAK = 1e-9  # of the squared spread. On a grid distances tie, and rounding would break the ties.


class BlockShape(NamedTuple):
    """Sizes of 128 or 256 would take half as long again, as their matrices' columns collide in the cache."""

    max_count: int
    size: int
    span: int = 0  # if this is more than `size`, a block is drawn at random from so many nearest settings

    def draw(self, data: GPData, hyper: GPHyperparameters | None = None) -> GPData:
        """A batch of blocks, compact in the distance of `hyper`. A small table is one block."""
        if len(data) < 2 * self.size:
            return data[None]
        points = data.x if hyper is None else embed(hyper.quantize(data.x).kernel, data.x)
        return data[self._select_rows(points, data.sample_rows(len(data)).argsort())]

    def _select_rows(self, points: Tensor, rank: Tensor) -> Tensor:
        """Each block lies around the setting of lowest `rank` that no earlier block took."""
        n = len(points)
        norms = torch.linalg.vector_norm(points, dim=1).square()
        norms += TIE_BREAK * norms.max() / n * rank
        is_taken = torch.zeros_like(rank, dtype=torch.bool)
        blocks = []
        for _ in range(min(self.max_count, n // self.size)):
            center = points[(rank + n * is_taken).argmin()]
            distances = norms.addmv(points, center, alpha=-2)
            nearest = distances.topk(min(max(self.size, self.span), n), largest=False).indices
            blocks.append(
                nearest[(rank[nearest] + n * is_taken[nearest]).argsort()[: self.size]]
            )  # new ones first
            is_taken[blocks[-1]] = True
        return torch.stack(blocks)
