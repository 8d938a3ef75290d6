"""The CSV in which `simulate` stores its runs: a line per run, with its inputs, seed, outputs and error."""

import csv
import io
import math
import os
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from decimal import Decimal
from itertools import chain, repeat, zip_longest
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from surrogates.io.atomic import atomic_write, check_writable
from surrogates.io.reader.cells import (
    FORMATTED_NUMBER,
    FORMULA,
    MISSING,
    escape_text,
    is_number,
    unescape_text,
)
from surrogates.preprocessing.curve_columns import find_curves, group_curve_columns

SEED = "seed"
ERROR = "error"
MAX_RELATIVE_ROUNDING = 1e-5  # Excel saves about ten digits, but only six of a very small or large number
MAX_OUTPUT_ROUNDING = 0.005  # of an output that a spreadsheet formatted with two decimals
WRITE_TIMEOUT_SECONDS = 3600  # while another program has the file open

Outcome = dict[str, Any]  # a run's outputs or its ERROR, plus any columns that the user has added
RowLookup = dict[str, dict[int, None]]  # from a lookup key to an ordered set of design row indices


def compute_fingerprint(values: Iterable) -> str:
    """A key that ignores a number's type and its digits after the eighth. Seeds are hashed from it."""
    parts = [FORMULA.sub("'", _join_lines(v)) if isinstance(v, str) else f"{v + 0.0:.8g}" for v in values]
    return "\n".join(parts)


@contextmanager
def lock_run_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock, which the operating system releases if this process is killed."""
    # Beside the file and world-writable, so that other users and machines share the lock.
    lock_path = path.with_name(f".{path.name}.lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock_path, timeout=0, mode=0o666))
        except Timeout:
            raise RuntimeError(
                f"Another call of simulate is writing {path}. Wait, or stop it. "
                f"If none is running, delete {lock_path}."
            ) from None
        except OSError as error:  # some network file systems have no locks
            message = f"Cannot lock {lock_path} ({error}), so start no second call on {path}."
            warnings.warn(message, stacklevel=4)
        try:
            yield
        finally:
            if os.name != "nt":  # on Windows it is still open, and filelock removes it
                with suppress(OSError):  # which would mask the error about a read-only directory
                    lock_path.unlink()


def log_event(log_path: str | None, event: str, index: int, row: Sequence) -> None:
    """Append "started" or "ended" to a hidden log, from which a later call finds the interrupted runs."""
    if log_path:
        # No O_CREAT, since a worker may be on another machine.
        with suppress(OSError), io.FileIO(os.open(log_path, os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(f"{index}-{row[-1]} {event}\n".encode())


class RunFile:
    """The outcome of each row of a design, whose last column is the seed. In memory if `path` is None."""

    def __init__(self, design: pd.DataFrame, path: Path | None):
        self.design = design
        self.path = path
        self.log_path = str(path.with_name(f".{path.name}.log")) if path else None
        self.rows = list(zip(*(design[name].tolist() for name in design), strict=True))
        self.outputs: dict[str, None] = {}  # an ordered set of names
        self.outcomes: dict[int, Outcome] = {}
        self._design_columns = list(design)
        self._user_columns: list[str] = []  # text columns that the user has added
        self._comment_rows: list[list[str]] = []
        self._fill_values: dict[str, float | None] = {}  # for each outcome column that this call has written
        if path and path.exists():
            try:
                self._parse_file(path.read_bytes().rstrip(b"\0"))  # a power failure can leave null bytes
            except (ValueError, csv.Error) as cause:
                raise ValueError(f"Cannot resume {path}, which was left as it is: {cause}") from None

    def create_log(self) -> None:
        if self.log_path:
            Path(self.log_path).touch()

    def get_stored_outputs(self) -> dict[int, Outcome]:
        """The outputs of each successful run that has any, without the missing ones."""
        outputs = {
            index: {name: x for name, x in outcome.items() if isinstance(x, Real) and not math.isnan(x)}
            for index, outcome in self.outcomes.items()
            if ERROR not in outcome
        }
        return {index: values for index, values in outputs.items() if values}

    def count_interruptions(self, indices: list[int]) -> dict[int, int]:
        """For those of `indices` that earlier calls started and did not end, the number of such starts."""
        start_counts = Counter[str]()
        for line in Path(self.log_path).read_text("latin-1").splitlines() if self.log_path else []:
            run_id, _, event = line.partition(" ")
            start_counts[run_id] = start_counts[run_id] + 1 if event == "started" else 0
        counts = {index: start_counts[f"{index}-{self.rows[index][-1]}"] for index in indices}
        return {index: count for index, count in counts.items() if count}

    def record_outcome(self, index: int, outcome: Outcome) -> None:
        self._merge_outcome(index, outcome)
        if ERROR not in outcome and not outcome.keys() <= self.outputs.keys():
            self.outputs = dict.fromkeys(group_curve_columns(self.outputs | outcome))
        if self.path:
            self._append_run(self.path, index)
            log_event(self.log_path, "ended", index, self.rows[index])

    def get_errors(self) -> dict[int, str]:
        return {index: outcome[ERROR] for index, outcome in self.outcomes.items() if ERROR in outcome}

    def finalize_table(self) -> pd.DataFrame:
        """Rewrite the file in the design's order, and return the design with every row's outcome."""
        outcomes = [self.outcomes[index] for index in range(len(self.rows))]
        for curve in find_curves(self.outputs):  # None returned instead of a curve needs no scalar column
            if all(pd.isna(outcome.get(curve)) for outcome in outcomes):
                self.outputs.pop(curve, None)
        if self.path:
            self._rewrite_file(self.path)
            Path(str(self.log_path)).unlink(missing_ok=True)
        names = [name for name in self._get_outcome_columns() if name in self.outputs or name == ERROR]
        results = pd.DataFrame(outcomes, self.design.index, names).fillna({ERROR: ""})
        table = pd.concat([self.design, results], axis=1)
        table.attrs["outputs"] = names  # so that `compare` excludes them from the inputs
        return table

    def _merge_outcome(self, index: int, outcome: Outcome) -> None:
        previous = {name: value for name, value in self.outcomes.get(index, {}).items() if name != ERROR}
        self.outcomes[index] = previous | outcome

    def _get_outcome_columns(self) -> list[str]:
        names = [*self.outputs, *self._user_columns, *([ERROR] if self.get_errors() else [])]
        return list(dict.fromkeys(names))

    def _encode_run(self, index: int) -> bytes:
        outcome = self.outcomes[index]
        defaults = repeat(None) if ERROR in outcome else self._fill_values.values()
        return _encode_values([*self.rows[index], *map(outcome.get, self._fill_values, defaults)])

    def _append_run(self, path: Path, index: int) -> None:
        """Append a line, or rewrite the file for a new column. Reopening it follows a replaced file."""
        if self.outcomes[index].keys() <= self._fill_values.keys():
            with suppress(PermissionError), path.open("ab") as file:
                file.write(self._encode_run(index))
                return
        self._rewrite_file(path)

    def _rewrite_file(self, path: Path) -> None:
        """Replace the file atomically. Retry until the timeout while a program such as Excel has it open."""
        names = self._get_outcome_columns()
        self._fill_values = {name: math.nan if name in self.outputs else None for name in names}
        deadline = time.monotonic() + WRITE_TIMEOUT_SECONDS
        while True:
            check_writable(path)  # a read-only file or directory is not retried
            try:
                with atomic_write(path) as file:
                    file.write(_encode_values([*self._design_columns, *names]))
                    file.writelines(map(self._encode_run, sorted(self.outcomes)))
                    file.writelines(map(_encode_cells, self._comment_rows))
                return
            except PermissionError as error:
                if time.monotonic() >= deadline:
                    raise
                warnings.warn(f"{error} Waiting for up to {WRITE_TIMEOUT_SECONDS} s.", stacklevel=1)
                time.sleep(1)

    def _parse_file(self, data: bytes) -> None:
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        tail = data[end:]
        prefixes = (_encode_values(row)[:-1] for row in (self.rows if end else [self._design_columns]))
        if tail and any(tail.startswith(prefix[: len(tail)]) for prefix in prefixes):
            data = data[:end]  # drop the truncated last line
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
        if text:
            reader = csv.reader(io.StringIO(text, newline=""), strict=True)
            self._parse_rows(self._parse_header(next(reader)), reader)

    def _parse_header(self, cells: list[str]) -> list[str]:
        header = [unescape_text(cell) for cell in cells]
        while header and not header[-1]:  # a spreadsheet may save trailing empty columns
            header.pop()
        expected = self._design_columns
        starts_with_design = sorted(header[: len(expected)]) == sorted(expected)
        if not starts_with_design or len(header) == len(expected) or len(set(header)) < len(header):
            raise ValueError(
                f"its first line is {header!r:.300}, not {expected} followed by outputs. It belongs to a "
                "different design, or has a title, moved columns, or a separator other than commas."
            )
        return header

    def _parse_rows(self, header: list[str], reader: Any) -> None:
        outcome_columns = header[len(self._design_columns) :]
        unmatched: RowLookup = defaultdict(dict)
        for index, row in enumerate(self.rows):
            for key in _get_lookup_keys(row):
                unmatched[key][index] = None
        for cells in filter(any, reader):
            line = dict(zip_longest(header, cells[: len(header)], fillvalue=""))
            if not (is_number(line[SEED]) or FORMATTED_NUMBER.fullmatch(line[SEED])):
                self._comment_rows.append([f"# {cells[0].removeprefix('# ')}", *cells[1:]])
                continue
            try:
                if any(cells[len(header) :]):
                    raise ValueError("has more values than the header has names.")
                outcome = {name: _parse_cell(line[name], name) for name in outcome_columns if line[name]}
                if outcome:
                    design_cells = [line[name] for name in self._design_columns]
                    self._merge_outcome(self._match_row(design_cells, unmatched, ERROR in outcome), outcome)
            except ValueError as cause:
                raise ValueError(f"line {reader.line_num} {cause}") from None
        succeeded = [outcome for outcome in self.outcomes.values() if ERROR not in outcome]
        names = [name for name in outcome_columns if name != ERROR]
        self._user_columns = [
            name for name in names if all(isinstance(outcome.get(name, ""), str) for outcome in succeeded)
        ]
        self.outputs = dict.fromkeys(name for name in names if name not in self._user_columns)
        if self.outputs:  # a spreadsheet pads a truncated last line, which then lacks only its last output
            last_output = next(reversed(self.outputs))
            incomplete = [outcome for outcome in succeeded if last_output not in outcome]
            if len(incomplete) == 1 and incomplete[0] is succeeded[-1]:
                incomplete[0][ERROR] = "Its line in the file was cut short."

    def _match_row(self, cells: list[str], unmatched: RowLookup, has_failed: bool) -> int:
        """Remove from `unmatched`, and return, the design row that equals `cells` up to rounding."""
        values = [
            unescape_text(cell) if isinstance(example, str) else _parse_cell(cell, name)
            for cell, example, name in zip(cells, self.rows[0], self._design_columns, strict=True)
        ]
        same_fingerprint, same_seed = (unmatched[key] for key in _get_lookup_keys(values))
        exact = (index for index in same_fingerprint if self.rows[index] == tuple(values))
        for index in chain(exact, same_fingerprint, same_seed):
            if all(map(_matches_value, cells, values, self.rows[index])):
                for key in _get_lookup_keys(self.rows[index]):
                    del unmatched[key][index]
                    if has_failed:  # requeue it, since a later line may be a retry
                        unmatched[key][index] = None
                return index
        run = dict(zip(self._design_columns, values, strict=True))
        raise ValueError(
            f"holds the run {run}, which this design lacks or has fewer times. The file belongs to a "
            "different design or seed, or a spreadsheet rounded its numbers to fewer than six digits. "
            "Pass another path to start a new file."
        )


def _get_lookup_keys(row: Sequence) -> tuple[str, str]:
    """A line is looked up by its values or, if a spreadsheet rounded those, by six digits of its seed."""
    return compute_fingerprint(row), f"{row[-1]:.5e}"


def _join_lines(text: str) -> str:
    return " ".join(text.splitlines())


def _encode_cells(cells: Iterable) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerow(cells)
    return buffer.getvalue().encode(errors="backslashreplace")


def _encode_values(values: Iterable) -> bytes:
    return _encode_cells([escape_text(_join_lines(v)) if isinstance(v, str) else v for v in values])


def _parse_cell(cell: str, name: str) -> float | str:
    try:
        return int(cell) if cell.strip().removeprefix("-").isdecimal() else float(cell)
    except ValueError:
        if is_number(cell) or FORMATTED_NUMBER.fullmatch(cell):
            raise ValueError(f"has {cell!r} in column {name!r}, which is not a plain number.") from None
        booleans = {"true": True, "false": False}
        return math.nan if MISSING.fullmatch(cell) else booleans.get(cell.lower(), unescape_text(cell))


def _matches_value(cell: str, parsed: Any, expected: Any) -> bool:
    """Whether `cell`, whose value is `parsed`, equals `expected` to as many digits as it has."""
    if isinstance(expected, str):
        return _join_lines(expected) in (cell, parsed)
    if parsed == expected or not is_number(cell) or math.isinf(parsed):
        return parsed == expected
    tolerance = _compute_rounding_error(cell) + 1e-14 * abs(
        expected
    )  # a spreadsheet first rounds to 15 digits
    return abs(parsed - expected) <= min(tolerance, MAX_RELATIVE_ROUNDING * abs(expected))


def matches_output(stored: float, computed: float) -> bool:
    """Whether `stored` is `computed`, possibly after a spreadsheet has rounded it."""
    if math.isinf(stored):
        return stored == computed
    tolerance = min(_compute_rounding_error(str(float(stored))), MAX_OUTPUT_ROUNDING)
    return math.isclose(stored, computed, rel_tol=MAX_RELATIVE_ROUNDING, abs_tol=tolerance)


def _compute_rounding_error(number: str) -> float:
    """Half a unit of its last digit."""
    return float(Decimal(1).scaleb(int(Decimal(number).as_tuple().exponent))) / 2
