"""Work on many queries, in chunks that fit in the processor's cache."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from surrogates.numerics.parallel import get_thread_count, map_in_threads

LOG2_E = math.log2(math.e)
CHUNK_ELEMENTS = 2**17  # in one chunk of a distance matrix
GPU_CHUNK_ELEMENTS = 2**24  # a GPU needs far more to keep it busy
SOLVE_WIDTH = 256  # as a width, this makes chunks of 512 queries, which triangular solves need to be fast
CHUNKS_PER_TASK = 4, 64  # enough to repay handing a task to a thread, and few enough for Ctrl-C to act soon


def exp_(x: Tensor, factor: float = 1.0) -> Tensor:
    """exp(factor * x), in place. torch's exp2 is up to three times as fast as its exp."""
    return x.mul_(factor * LOG2_E).exp2_()


def power_(x: Tensor, exponent: float) -> Tensor:
    """x ** exponent, in place and as much faster than torch's."""
    return exp_(x.log_(), exponent)


def get_chunk_size(width: int, x: Tensor, min_size: int = 16) -> int:
    """How many rows of `width` elements to process at once, on the device of `x`."""
    return max((GPU_CHUNK_ELEMENTS if x.is_cuda else CHUNK_ELEMENTS) // width, min_size)


def split_into_batches(keys: Sequence[Hashable], widths: Sequence[int], x: Tensor) -> list[list[int]]:
    """The indices of some tasks, in batches that have one key and are about a chunk on the device of `x`.

    A task needs `width` elements, and is padded to the widest of its batch. So similar widths go together.
    """
    batches: dict[Hashable, list[list[int]]] = defaultdict(lambda: [[]])
    for index in np.argsort(widths, kind="stable").tolist():
        own = batches[keys[index]]
        if len(own[-1]) >= get_chunk_size(widths[index], x, min_size=1):
            own.append([])
        own[-1].append(index)
    return [batch for own in batches.values() for batch in own]


def map_chunks(function: Callable[..., Tensor], width: int, *queries: Tensor) -> Tensor:
    """Apply `function` to chunks of the queries, each of which needs `width` elements of memory."""
    size = get_chunk_size(width, queries[0])
    query_count = len(queries[0])
    if query_count <= size:
        return function(*queries)

    def run_task(starts: range) -> Tensor:
        return torch.cat([function(*(part[start : start + size] for part in queries)) for start in starts])

    starts = range(0, query_count, size)
    task_size = int(np.clip(math.ceil(len(starts) / get_thread_count()), *CHUNKS_PER_TASK))
    tasks = [starts[i : i + task_size] for i in range(0, len(starts), task_size)]
    return torch.cat(list(map_in_threads(run_task, tasks)))


def compute_row_gradients(function: Callable[[Tensor], Tensor], width: int, x: Tensor) -> Tensor:
    """The gradient at each row of `x`, of a function that maps each row to one number."""

    @torch.enable_grad()
    def differentiate(chunk: Tensor) -> Tensor:
        chunk = chunk.detach().requires_grad_()
        return torch.autograd.grad(function(chunk).sum(), chunk)[0]

    return map_chunks(differentiate, width, x)
