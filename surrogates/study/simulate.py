"""Running a simulator over a design, with a checkpoint after each run."""

import inspect
import math
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from hashlib import sha256
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd
from joblib.externals.loky.process_executor import TerminatedWorkerError
from joblib.parallel import Parallel, delayed, effective_n_jobs, get_active_backend

from surrogates.io.atomic import check_writable
from surrogates.io.run_file import (
    ERROR,
    SEED,
    Outcome,
    RunFile,
    compute_fingerprint,
    lock_run_file,
    log_event,
)
from surrogates.progress import track_progress
from surrogates.study.simulator_changes import guard_simulator
from surrogates.study.timeout import CRASHED_MESSAGE, TimeoutRunner

MAX_INTERRUPTIONS = 2  # an interrupted run is scheduled last, so a second interruption is likely its fault
MAX_NONE_RESULTS = 20  # this many before any success indicate a missing `return`
# Stored in run files, and compared on resuming.
INTERRUPTED_MESSAGE = "Python crashed or was stopped twice during this run. Delete its line to try it again."


class NoResultError(TypeError):
    """The simulator returned None."""


def simulate(
    fn: Callable[..., Mapping[str, Any]],
    design: pd.DataFrame,
    path: str | Path | None = None,
    n_jobs: int | None = None,
    seed: int = 0,
    retry: bool = True,
    timeout: float | None = None,
) -> pd.DataFrame:
    """Call ``fn(**inputs, seed=...)`` on each row; return the design with its seeds and outputs.

    An output is a number, or a list or 1-D array, which becomes the columns `name[0]`, `name[1]`, ...
    Each run is added to the CSV at `path` as it finishes, and the same call resumes from there. A run
    that raises gets its message in a column "error", and the next call retries it unless `retry` is
    False. `n_jobs` is joblib's: -1 uses every core. A run's seed comes from the design's "seed" column,
    or else from its inputs and `seed`. A run that takes over `timeout` seconds is killed, and is a failed
    run. The file is refused if `fn` has changed and no longer reproduces the stored runs.
    """
    if timeout is not None and (isinstance(timeout, bool) or not (isinstance(timeout, Real) and timeout > 0)):
        raise ValueError(f"timeout must be a positive number of seconds, or None, not {timeout!r}.")
    _check_design(design)
    seeded_design = _assign_seeds(design, seed)
    input_names = list(seeded_design)[:-1]
    argument_names = [*input_names, SEED] if takes_seed(fn, input_names) else input_names
    target = None if path is None else check_writable(path)
    with lock_run_file(target) if target else nullcontext(), ExitStack() as stack:
        run_file = RunFile(seeded_design, target)
        task: Callable = partial(_call_simulator, fn, argument_names, run_file.log_path)
        if timeout is not None:
            n_jobs = effective_n_jobs(n_jobs)
            task = stack.enter_context(closing(TimeoutRunner(task, timeout, n_jobs)))
        run_rows = partial(_iterate_outcomes, run_file, task, n_jobs)
        pending = _find_pending_rows(run_file, retry)
        if target:
            stack.enter_context(guard_simulator(fn, run_file, run_rows, has_pending_rows=bool(pending)))
        _run_pending_rows(run_file, run_rows, pending)
        table = run_file.finalize_table()
    errors = run_file.get_errors()
    if errors:
        first = min(errors)
        warnings.warn(
            f"{len(errors)} of {len(design)} runs failed; see the column {ERROR!r}. "
            f"The first is row {design.index[first]}: {errors[first]}",
            stacklevel=2,
        )
    return table


def takes_seed(fn: Callable, names: Iterable[str]) -> bool:
    """Whether `fn` accepts `seed`. Raises TypeError unless it accepts `names` as keyword arguments."""
    if not callable(fn):
        raise TypeError(f"The simulator must be a function, not {type(fn).__name__}.")
    signature = inspect.signature(fn)
    inputs = dict.fromkeys(names)
    has_seed = any(p.name == SEED or p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    try:
        signature.bind(**inputs, **({SEED: 0} if has_seed else {}))
    except TypeError as cause:
        raise TypeError(f"The simulator cannot be called with the inputs {list(inputs)}: {cause}.") from None
    return has_seed


def _check_design(design: pd.DataFrame) -> None:
    if not isinstance(design, pd.DataFrame):
        raise TypeError(f"design must be a DataFrame with a column per input, not {type(design).__name__}.")
    if design.empty:
        raise ValueError("design is empty.")
    if not all(map(_is_valid_name, design)) or design.columns.has_duplicates or ERROR in design:
        raise ValueError(f"Inputs need different one-line names other than {ERROR!r}, not {list(design)}.")
    for name, column in design.items():
        if column.isna().any():
            raise ValueError(f"design has no value for {name!r} in row {column.isna().idxmax()}.")
        values = column.tolist()
        types = set(map(type, values))
        if not any(all(issubclass(value_type, base) for value_type in types) for base in (str, Real)):
            raise ValueError(f"The design's column {name!r} must hold only numbers or only text.")
        if name == SEED and any(isinstance(value, str) or value < 0 or value % 1 for value in values):
            raise ValueError(f"The design's column {SEED!r} must hold whole numbers, zero or more.")


def _is_valid_name(name: Any) -> bool:
    return isinstance(name, str) and name.splitlines() == [name]


def _assign_seeds(design: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Seeds are hashed from the inputs, so that adding, dropping or sorting rows changes no other run."""
    if SEED in design:
        return design.drop(columns=SEED).assign(seed=[int(value) for value in design[SEED]])
    seeds: dict[int, None] = {}  # an ordered set
    counters = Counter[str]()
    for index, row in enumerate(design[sorted(design)].itertuples(index=False, name=None)):
        key = compute_fingerprint(row)
        while len(seeds) == index:  # a replicate or a hash collision takes the key's next counter
            counters[key] += 1
            digest = sha256(f"{seed} {counters[key]} {key}".encode()).digest()
            seeds[int.from_bytes(digest[:4]) >> 1] = None
    return design.assign(seed=list(seeds))


def _find_pending_rows(run_file: RunFile, retry: bool) -> list[int]:
    retried = {i for i, error in run_file.get_errors().items() if retry and error != INTERRUPTED_MESSAGE}
    return [i for i in range(len(run_file.rows)) if i not in run_file.outcomes or i in retried]


def _run_pending_rows(run_file: RunFile, run_rows: Callable, pending: list[int]) -> None:
    """Run and record the `pending` rows. Failed and interrupted rows are scheduled last."""
    retried = run_file.get_errors()
    run_file.create_log()
    interruptions = run_file.count_interruptions(pending)
    if interruptions:
        rows = ", ".join(f"row {label}" for label in run_file.design.index[list(interruptions)])
        warnings.warn(f"An earlier call stopped during {rows}. The other runs go first.", stacklevel=3)
    for index, count in interruptions.items():
        if count >= MAX_INTERRUPTIONS and run_file.outputs:
            run_file.record_outcome(index, {ERROR: INTERRUPTED_MESSAGE})
            pending.remove(index)
    pending.sort(key=lambda i: (interruptions.get(i, 0), i in retried))
    failure_count = 0
    outcomes = run_rows(pending)
    with closing(outcomes), track_progress(None, "Simulating", len(pending)) as bar:
        for index, outcome in outcomes:
            if isinstance(outcome, Exception):
                # Fail fast on an invalid return value, unless some run has succeeded.
                is_none = isinstance(outcome, NoResultError)
                max_failures = min(MAX_NONE_RESULTS, len(pending)) if is_none else 1
                if not run_file.outputs and failure_count + 1 >= max_failures and index not in retried:
                    raise type(outcome)(f"Row {run_file.design.index[index]}: {outcome}")
                outcome = {ERROR: str(outcome)}
            if ERROR in outcome:
                failure_count += 1
                bar.set_postfix(failed=failure_count, refresh=False)
            # Interned, or a curve's thousands of column names would be stored again for each run.
            run_file.record_outcome(index, {sys.intern(name): value for name, value in outcome.items()})
            bar.update()


def _iterate_outcomes(run_file: RunFile, task: Callable, n_jobs: int | None, pending: list[int]) -> Generator:
    """Yield (index, outcome) as runs end. A crash terminates all workers, so bisect the active runs."""
    prefer = "threads" if isinstance(task, TimeoutRunner) else None  # it has its own processes
    batches = [pending]
    while batches:
        batch = batches.pop()
        if not batch:
            continue
        unfinished = dict.fromkeys(batch)
        # A larger batch_size would delay checkpoints. "c" maps large arrays copy-on-write.
        parallel = Parallel(
            n_jobs, return_as="generator_unordered", batch_size=1, mmap_mode="c", prefer=prefer
        )
        calls = (delayed(task)(index, run_file.rows[index]) for index in batch)
        try:
            with _report_killed_dask_workers(get_active_backend()[0]), closing(parallel(calls)) as results:
                for index, outcome in results:
                    del unfinished[index]
                    yield index, outcome
        except TerminatedWorkerError:
            if len(batch) == 1:
                yield batch[0], {ERROR: CRASHED_MESSAGE}
            else:
                remaining = list(unfinished)
                active_count = min(effective_n_jobs(n_jobs), len(remaining))
                middle = active_count // 2
                batches += [remaining[active_count:], remaining[middle:active_count], remaining[:middle]]


@contextmanager
def _report_killed_dask_workers(backend: Any) -> Iterator[None]:
    """joblib invokes no callback when Dask abandons a task with KilledWorker, and would block forever."""

    def submit(batch: Any, callback: Callable) -> Any:
        def report_error(future: Any) -> None:
            error = future.exception()
            if error:
                _, (index, *_), _ = batch.items[0]
                is_killed = type(error).__name__ == "KilledWorker"
                callback([(index, {ERROR: CRASHED_MESSAGE})] if is_killed else error)

        future = type(backend).submit(backend, batch, callback)
        future.add_done_callback(report_error)
        return future

    with ExitStack() as stack:
        if type(backend).__name__ == "DaskDistributedBackend":
            backend.submit = submit
            stack.callback(delattr, backend, "submit")
        yield


def _call_simulator(
    fn: Callable, names: list[str], log_path: str | None, index: int, row: tuple
) -> tuple[int, Any]:
    """Runs in a worker. Returns `index` with the outcome, or with an exception if the result is invalid."""
    log_event(log_path, "started", index, row)
    try:
        result = fn(**dict(zip(names, row, strict=False)))
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"
        return index, {ERROR: " ".join(message.replace("\0", " ").split())[:2000]}
    try:
        return index, _flatten_outputs(result, {*names, SEED, ERROR})
    except (TypeError, ValueError, OverflowError) as error:
        return index, error


def _flatten_outputs(result: Any, reserved_names: set[str]) -> Outcome:
    if not isinstance(result, Mapping | pd.Series) or not len(result):
        error_type = NoResultError if result is None else TypeError
        raise error_type(f'The simulator must return a dict like {{"y": 1.5}}, not {result!r:.80}.')
    outputs: Outcome = {}
    for name, value in result.items():
        if not _is_valid_name(name) or name in reserved_names or f"{name}[0]" in reserved_names:
            raise ValueError(f"Rename the output {name!r}: it needs a one-line name that no column has.")
        if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
            curve = value.tolist() if hasattr(value, "tolist") else value
            for step, item in enumerate(curve or [None]):
                outputs[f"{name}[{step}]"] = _to_number(item, name)
        else:
            outputs[str(name)] = _to_number(value, name)
    return outputs


def _to_number(value: Any, name: str) -> float:
    value = value.tolist() if hasattr(value, "tolist") else value  # a masked value becomes None
    if value is None or value is pd.NA:
        return math.nan
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"An output is a list of numbers or one number, not {name!r}: {value!r:.80}.")
    return int(value) if isinstance(value, int) and abs(value) < 2**63 else float(value)
