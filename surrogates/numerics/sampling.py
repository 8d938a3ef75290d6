"""Reproducible permutations and folds."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

FOLD_COUNT = 5


def draw_permutation(size: int, device: torch.device) -> Tensor:
    """A random permutation of range(size), the same on every call."""
    return torch.tensor(_draw_permutation(size), device=device)


@lru_cache(maxsize=2)  # tuning asks for the same one hundreds of times
def _draw_permutation(size: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(size)


def assign_folds(groups: Tensor) -> Tensor:
    """A random fold for each entry of `groups`, the same for equal entries."""
    labels, label_index = groups.unique(return_inverse=True)
    return draw_permutation(len(labels), groups.device).argsort()[label_index] % FOLD_COUNT
