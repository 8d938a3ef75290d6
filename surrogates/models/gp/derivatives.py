"""The derivatives of a loss in a named kernel's parameters θ, for Newton's method, in one pass.

With W the loss's gradient in the kernel's matrix K, its gradient in θₚ is  Σᵢⱼ Wᵢⱼ ∂Kᵢⱼ/∂θₚ.  Its curvature
needs only the responses  vₚ = (∂K/∂θₚ) α:  see `algebra.compute_average_information`.

Autograd would take a pass for each response. But nearly every parameter only moves the settings, and if
input c moves by m, Kᵢⱼ changes by  G_cᵢⱼ (mᵢ − mⱼ),  where G_c is the slope of K in its first argument's
input c. So each transform hands its moves to the kernel inside it, and the innermost one multiplies by G.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Derivatives(NamedTuple):
    """With a row for each move of each input, and then for each parameter, outermost kernel first."""

    gradient: Tensor  # (rows, 1)
    responses: Tensor  # (blocks, rows, settings)

    @classmethod
    def concatenate(cls, *parts: "Derivatives") -> "Derivatives":
        return cls(*(torch.cat(field, -2) for field in zip(*parts, strict=True)))

    def split(self, *starts: int) -> list["Derivatives"]:
        """Into consecutive rows, with a new part at each of `starts`."""
        return list(map(Derivatives, *(field.tensor_split(starts, -2) for field in self)))


class Linearization(NamedTuple):
    """A kernel's matrix on a batch of blocks, and the function `differentiate(W, α, moves)`.

    α has the shape (blocks, 1, settings), and the moves (blocks, moves, inputs, settings).
    """

    matrix: Tensor
    differentiate: Callable[[Tensor, Tensor, Tensor], Derivatives]


def append_move(moves: Tensor, move: Tensor) -> Tensor:
    """`move` is laid out as the settings are: (blocks, settings, inputs)."""
    return torch.cat([moves, move.mT[:, None]], 1)


def weight_moves(moves: Tensor, alpha: Tensor) -> Tensor:
    """The vectors that G must multiply: α, and then α times each move."""
    return torch.nn.functional.pad(moves, (0, 0, 0, 0, 1, 0), value=1).mul_(alpha[:, None])


def differentiate_moves(moves: Tensor, products: Tensor, row_sums: Tensor) -> Derivatives:
    """`products` is G_c times each of `weight_moves`, and `row_sums` is Σⱼ Wᵢⱼ G_cᵢⱼ for each input c."""
    gradient = 2 * (moves * row_sums[:, None]).sum((0, -1))
    responses = (moves * products[:, :1]).sub_(products[:, 1:])
    return Derivatives(gradient.view(-1, 1), responses.flatten(1, 2))
