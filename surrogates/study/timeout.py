"""Timeouts for simulator runs. Only killing its process stops a run that hangs in C code or a subprocess."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
from joblib import ParallelBackendBase, cpu_count
from joblib.externals.loky import ProcessPoolExecutor
from joblib.externals.loky.process_executor import TerminatedWorkerError

from surrogates.io.run_file import ERROR

CRASHED_MESSAGE = "This run crashed Python, or ran out of memory."
GRACE_SECONDS = 10  # after the timeout, until a worker that its parent has not killed exits

_worker_task: Callable  # set in each worker process


class TimeoutRunner:
    """Calls `task(index, row)` in a worker process. Thread-safe: concurrent calls get separate workers.

    A worker is reused until it times out or crashes. Its start-up does not count towards `timeout`.
    """

    def __init__(self, task: Callable, timeout: float, worker_count: int, reuse_workers: bool = True):
        self._task = task
        self._timeout = min(float(timeout), threading.TIMEOUT_MAX / 2)
        self._worker_count = worker_count
        self._reuse_workers = reuse_workers
        self._pids: dict[ProcessPoolExecutor, int | None] = {}  # None during start-up
        self._idle_workers: list[ProcessPoolExecutor] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def __reduce__(self) -> tuple:
        """Nothing closes a copy that joblib sends to a cluster, so a copy keeps no idle worker."""
        return TimeoutRunner, (self._task, self._timeout, self._worker_count, False)

    def __call__(self, index: int, row: tuple) -> tuple[int, Any]:
        worker = self._acquire_worker()
        is_reusable = False
        try:
            result = worker.submit(_run_task, self._timeout, index, row).result(self._timeout)
            is_reusable = self._reuse_workers
            return result
        except TimeoutError:
            return index, {ERROR: f"TimeoutError: the run timed out (timeout={self._timeout:g} seconds)."}
        except TerminatedWorkerError:
            return index, {ERROR: CRASHED_MESSAGE}
        finally:
            if is_reusable:
                self._idle_workers.append(worker)
            else:
                self._kill_worker(worker)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for worker in list(self._pids):
            self._kill_worker(worker)

    def _acquire_worker(self) -> ProcessPoolExecutor:
        # Share the cores among the workers, as joblib does. A killed process would not flush its output.
        thread_count = str(max(cpu_count() // self._worker_count, 1))
        names = ParallelBackendBase.MAX_NUM_THREADS_VARS
        environment = {name: os.environ.get(name, thread_count) for name in names} | {"PYTHONUNBUFFERED": "1"}
        with self._lock:
            if self._is_closed:
                raise RuntimeError("The call of simulate has ended.")
            if self._idle_workers:
                return self._idle_workers.pop()
            multiprocessing.current_process().daemon = False  # or a Dask worker may start no process
            worker = ProcessPoolExecutor(1, env=environment)
            self._pids[worker] = None
            start_up = worker.submit(_initialize_worker, self._task, os.getpid())
        self._pids[worker] = start_up.result()
        return worker

    def _kill_worker(self, worker: ProcessPoolExecutor) -> None:
        with self._lock:
            worker.shutdown(kill_workers=True)  # also kills its descendants
            _kill_process_group(self._pids.pop(worker, None))


def _kill_process_group(pid: int | None) -> None:
    """The group also has the descendants whose parent has exited."""
    if pid and sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for zombies
            os.killpg(pid, signal.SIGKILL)


def _initialize_worker(task: Callable, parent_pid: int) -> int:
    global _worker_task
    _worker_task = task
    if sys.platform != "win32":
        os.setsid()
    threading.Thread(target=_exit_with_parent, args=[psutil.Process(parent_pid)], daemon=True).start()
    return os.getpid()


def _exit_with_parent(parent: psutil.Process) -> None:
    parent.wait()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    _kill_process_group(os.getpid())
    os._exit(1)


def _run_task(timeout: float, index: int, row: tuple) -> tuple[int, Any]:
    # Unlike `_exit_with_parent`, this watchdog works while C code holds the GIL.
    faulthandler.dump_traceback_later(timeout + GRACE_SECONDS, exit=True)
    try:
        return _worker_task(index, row)
    finally:
        faulthandler.cancel_dump_traceback_later()
