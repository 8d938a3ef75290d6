"""Runs independent tasks on a pool of as many threads as torch may use.

torch would split each small operation instead. That scales worse, and when another program needs
a core its threads spin on each other and a fit takes ten times as long.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

from surrogates.process import IMPORTING_PID

T = TypeVar("T")
R = TypeVar("R")
MAX_ONE_THREAD_SETTINGS = 2000  # a fit to more has large operations, and Ctrl-C must be able to stop it
MAX_WORKERS = 16  # more would only queue for the interpreter

_thread_state = threading.local()


def get_thread_count() -> int:
    """How many threads the caller may use. Some builds of torch count per process, so our own are marked."""
    return getattr(_thread_state, "thread_count", None) or torch.get_num_threads()


@contextmanager
def apply_torch_settings() -> Iterator[None]:
    """The settings that our computations need, restored afterwards."""
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        # OpenMP's threads do not survive a fork, and torch would wait for them.
        if os.getpid() != IMPORTING_PID:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


@cache
def get_openblas_pools() -> ThreadpoolController:
    """NumPy's and SciPy's thread pools. After each small solve they spin, and take cores from torch."""
    return ThreadpoolController().select(internal_api="openblas").select(threading_layer="pthreads")


@cache
def _get_executor(thread_count: int, nested_count: int = 1) -> ThreadPoolExecutor:
    """Threads in which torch uses one thread, and `map_in_threads` uses `nested_count`."""
    size = min(thread_count, MAX_WORKERS)
    executor = ThreadPoolExecutor(size)
    barrier = threading.Barrier(size)

    def initialize_worker(_: int) -> None:
        _thread_state.thread_count = nested_count
        torch.get_num_threads()  # makes torch set this thread up now, and not after the next line
        torch.set_num_threads(1)  # for this thread, and as the default of threads yet to start
        barrier.wait()

    list(executor.map(initialize_worker, range(size)))
    torch.set_num_threads(thread_count)  # the caller's own count is the default again
    return executor


def _bind_grad_mode(function: Callable[..., R]) -> Callable[..., R]:
    """Whether autograd records is set per thread, so pass that on."""
    return (torch.enable_grad if torch.is_grad_enabled() else torch.no_grad)()(function)


def map_in_threads(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`function` of each item, in order. Within it, torch and nested calls keep to one thread."""
    thread_count = get_thread_count()
    if thread_count == 1 or len(items) < 2:
        return map(function, items)
    return _get_executor(thread_count).map(_bind_grad_mode(function), items)


def run_on_one_thread(function: Callable[[], R]) -> R:
    """Run a short chain of small operations, none of which torch splits. It may still `map_in_threads`."""
    thread_count = get_thread_count()
    if thread_count == 1 or hasattr(_thread_state, "thread_count"):
        return function()
    _get_executor(thread_count)  # starting a pool resets the thread count of whichever thread does it
    return _get_executor(thread_count, thread_count).submit(_bind_grad_mode(function)).result()
