"""Detecting a changed simulator on resume: a hash shows that it may differ, and repeated runs decide."""

import dis
import inspect
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from importlib.util import find_spec
from itertools import compress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from surrogates.io.atomic import atomic_write
from surrogates.io.run_file import ERROR, Outcome, RunFile, matches_output

REPEAT_COUNT = 4  # identical results that show an output to be reproducible; a count may recur by chance


class SimulatorRecord(NamedTuple):
    hashes: list[str | None]  # at the start and the end of the last call
    files: dict[str, float]  # the modification time of each file that it names, such as an external program


@contextmanager
def guard_simulator(
    fn: Callable, run_file: RunFile, run_rows: Callable, has_pending_rows: bool
) -> Iterator[None]:
    """Raise unless `fn` is, or reproduces, the simulator that a hidden file beside the runs describes."""
    assert run_file.path is not None
    path = run_file.path.with_name(f".{run_file.path.name}.simulator")
    stored = _read_record(path) if run_file.outputs else None
    if stored is None and not has_pending_rows:  # such as a copy of a complete file, which is only read
        yield
        return
    digest, files = _hash_simulator(fn)
    if stored and digest and digest in stored.hashes and stored.files.items() <= files.items():
        files = stored.files  # any other file was created by the runs
    elif _verify_stored_runs(run_file, run_rows):
        _write_record(path, SimulatorRecord([digest], files))
    else:  # nothing is recorded, so the next call verifies again
        yield
        return
    try:
        yield
    finally:  # the runs may have altered the simulator's caches and counters
        _write_record(path, SimulatorRecord([digest, _hash_simulator(fn)[0]], files))


def _read_record(path: Path) -> SimulatorRecord | None:
    try:
        return SimulatorRecord(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _write_record(path: Path, record: SimulatorRecord) -> None:
    # Without it, the next call only has to verify the runs again.
    with suppress(OSError), atomic_write(path) as file:
        file.write(json.dumps(record._asdict()).encode())


def _hash_simulator(fn: Callable) -> tuple[str | None, dict[str, float]]:
    """The hash of the code and values that `fn` refers to (None if unpicklable), and the files it names."""
    digest = sha256()
    pickler = _HashPickler(SimpleNamespace(write=digest.update))
    pickler.files = {}
    try:
        pickler.dump(fn)
    except Exception:  # pickling runs arbitrary code
        return None, {}
    return digest.hexdigest(), pickler.files


class _HashPickler(cloudpickle.Pickler):
    """Pickles the user's loaded code by value, without file names or line numbers. It cannot be unpickled."""

    files: dict[str, float]

    def persistent_id(self, value: Any) -> str | None:
        """Collects `files`. Returning a copy keeps the identity of strings out of the hash."""
        if not isinstance(value, str | PurePath):
            return None
        with suppress(OSError, ValueError):
            if Path(value).is_file():
                self.files[str(value)] = Path(value).stat().st_mtime
        return ascii(value)

    def reducer_override(self, value: Any) -> Any:
        state: Any
        if isinstance(value, CodeType):
            imported = [op.argval for op in dis.get_instructions(value) if op.opname == "IMPORT_NAME"]
            paths = [getattr(find_spec(name), "origin", None) for name in imported]  # it may not be loaded
            state = value.co_code, value.co_consts, value.co_names, value.co_varnames, paths
        elif isinstance(value, FunctionType) and _is_user_module(value.__globals__.get("__name__")):
            referenced = {name: value.__globals__.get(name) for name in _iterate_names(value.__code__)}
            defaults = value.__defaults__, value.__kwdefaults__
            state = value.__code__, defaults, value.__closure__, referenced, vars(value)
        elif isinstance(value, type) and _is_user_module(value.__module__):
            state = value.__bases__, _get_members(value)
        elif isinstance(value, ModuleType) and _is_user_module(value.__name__):
            state = [_get_members(value)]
        elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # functools.cache, Numba
            state = [value.__wrapped__]
        else:
            return super().reducer_override(value)
        return dict, (), state  # a state, unlike an argument, may refer back to `value`


def _is_user_module(name: Any) -> bool:
    """False for the standard library and installed packages."""
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return str(name).partition(".")[0] not in sys.stdlib_module_names and "-packages" not in path


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for nested_code in filter(inspect.iscode, code.co_consts):
        yield from _iterate_names(nested_code)


def _get_members(namespace: Any) -> dict[str, Any]:
    """Of the special attributes, only the methods."""
    return {
        name: value
        for name, value in vars(namespace).items()
        if callable(value) or not name.startswith(("__", "_abc_"))
    }


def _verify_stored_runs(run_file: RunFile, run_rows: Callable) -> bool:
    """Repeat the runs with the extreme outputs. Raise if one differs, and return False if one fails."""

    def repeat_run(index: int) -> Outcome:
        [(_, outcome)] = run_rows([index])
        return {ERROR: str(outcome)} if isinstance(outcome, Exception) else outcome

    stored = run_file.get_stored_outputs()
    by_size = sorted(stored, key=lambda index: sum(map(abs, stored[index].values())))
    failures = []
    random_outputs = []
    for index in dict.fromkeys([*by_size[-1:], *by_size[:1]]):
        label = f"row {run_file.design.index[index]}"
        result = repeat_run(index)
        if ERROR in result:
            failures.append(f"{label} succeeded before, but now fails: {result[ERROR]}")
            continue
        # A stored column that the result lacks may be the user's own, unless it lacks all of them.
        names = [name for name in stored[index] if name in result] or list(stored[index])
        values = {name: result.get(name, math.nan) for name in names}
        changed = {name: new for name, new in values.items() if not matches_output(stored[index][name], new)}
        if not changed:
            continue
        name = _find_reproducible_output(changed, partial(repeat_run, index))
        if name is not None:
            now = f"gives {values[name]}" if name in result else f"has the outputs {list(result)!r:.200}"
            raise ValueError(
                f"Cannot resume {run_file.path}, which was left as it is: the simulator has changed. "
                f"In {label}, {name!r} is {stored[index][name]}, but the same run now {now}. "
                "Pass another path to start a new file, or restore the simulator."
            )
        random_outputs.append(f"its output {next(iter(changed))!r} is not reproducible from the seed.")
    if failures or random_outputs:
        message = f"Resuming {run_file.path}, but cannot verify that the simulator is unchanged: "
        warnings.warn(message + [*failures, *random_outputs][0], stacklevel=5)
    return not failures


def _find_reproducible_output(values: Outcome, repeat_run: Callable[[], Outcome]) -> str | None:
    """The first of `values` that every repetition of the run gives again."""
    names = list(values)
    for _ in range(REPEAT_COUNT - 1):
        result = repeat_run()
        repeated = [result.get(name, math.nan) for name in names]
        is_same = np.isclose(repeated, [values[name] for name in names], atol=0, equal_nan=True)
        names = list(compress(names, is_same))
        if not names:
            return None
    return names[0]
