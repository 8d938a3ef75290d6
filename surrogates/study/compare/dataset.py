"""The rows and columns that a comparison uses, and how they are split into training and test runs."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from surrogates.io.columns import as_list, find_columns
from surrogates.preprocessing.curve_columns import get_curve_columns
from surrogates.preprocessing.encoding import Inputs
from surrogates.preprocessing.input_table import InputTable
from surrogates.preprocessing.validation import (
    check_cells,
    check_order,
    convert_to_pandas,
    read_columns,
    read_outputs,
)
from surrogates.study.compare import folds
from surrogates.study.compare.cautions import check_failures, check_seeds
from surrogates.study.compare.layouts import find_repeated_agent_rows
from surrogates.study.compare.roles import blank_list_columns, find_fixed_inputs, select_inputs


class ParsedTable(NamedTuple):
    table: pd.DataFrame  # X, with the columns of Y where they stood, or else last
    Y: pd.DataFrame  # NaN where a run failed
    outputs: dict[str, Any]  # each output's column of Y, or a curve's list of columns
    is_vector: bool  # y was one-dimensional
    has_only_inputs: bool  # X held no column of Y


class Rows(NamedTuple):
    """The training runs or the test runs, in canonical order."""

    X: pd.DataFrame
    Y: pd.DataFrame
    labels: np.ndarray | None
    seeds: pd.DataFrame
    notes: list[str]


class Dataset:
    """The user's runs, validated and in canonical order, followed by those of a test set.

    Attributes
    ----------
    X, Y : the selected inputs, and the outputs, which are NaN where a run failed.
    outputs : each output's column of Y, or a curve's list of columns.
    has_column_names, is_vector : whether X came with column names, and whether y came as a vector.
    labels : for each training row, its group by `groups=`, a run id or a known layout; or None.
    groups, seeds : a code per row. No group is on both sides of a split, nor is a shared seed.
    """

    def __init__(self, X: Any, y: Any, inputs: Any, ignore: Any, groups: Any, test: Any) -> None:
        attrs = getattr(X, "attrs", {})
        X = convert_to_pandas(X)
        self.has_column_names = isinstance(X, pd.DataFrame)
        parsed = _parse_table(X, y)
        self.outputs = parsed.outputs
        self.is_vector = parsed.is_vector
        self.notes = [*attrs.get("notes", []), *_describe_failures(parsed)]
        succeeded = has_output(parsed.Y)

        group_columns = find_columns([groups], parsed.table) if isinstance(groups, str) else []
        labels = _encode_groups(parsed.table[group_columns[0]] if group_columns else groups, succeeded)
        ignored = as_list(ignore) + (group_columns if inputs is None else [])
        columns = list(parsed.table.columns.drop(parsed.Y.columns))
        keeps_width = not self.has_column_names and inputs is None and not ignored  # of an array
        self.left_out, self.cautions = select_inputs(
            parsed.table,
            list(parsed.Y),
            columns if keeps_width else inputs,
            ignored,
            attrs.get("outputs", []),
            parsed.has_only_inputs,
        )
        self.left_out |= {name: "it gives the groups" for name in group_columns if name in self.left_out}
        selected = [name for name in columns if keeps_width or name not in self.left_out]
        encoding = Inputs.learn(_replace_failed_rows(parsed.table[selected], succeeded))
        self._fixed_inputs = (
            find_fixed_inputs(parsed.table, selected, self.left_out) if self.has_column_names else []
        )

        parts = [_prepare_rows(parsed.table, parsed.Y, encoding, labels)]
        if test is not None:
            width = None if self.has_column_names else len(columns)
            parts.append(
                _prepare_rows(*_parse_test_table(test, list(parsed.Y), encoding, width), encoding, None)
            )
        train = parts[0]
        self.notes += train.notes
        self.X = pd.concat([part.X for part in parts]).astype(dict.fromkeys(encoding.categories, "category"))
        for column in encoding.columns:
            if column.kind == "bool" and self.X[column.name].isin([0, 1]).all():
                self.X[column.name] = self.X[column.name].astype(bool)
        self.Y = pd.concat([part.Y for part in parts])
        self.n_train = len(train.X)
        self.n_test = len(self.X) - self.n_train
        self.labels = train.labels
        self.groups = _find_groups(parts) if groups is None or train.labels is None else train.labels
        self.seeds = folds.find_shared_seeds(train.seeds, self.groups[: self.n_train])
        self.cautions += check_seeds(self.seeds)
        for name, output_columns in self.outputs.items():
            self.cautions += check_failures(
                name, parsed.table[selected], has_output(parsed.Y[output_columns])
            )
        self.has_replicates = parsed.table[selected][succeeded].duplicated().any()
        self._cached_runs: tuple[np.ndarray, InputTable] | None = None

    def split(self, fold_count: int, max_rows: int, seed: int) -> None:
        """Set the `splits`, which every model and output then shares."""
        rows = folds.sample_rows(self.groups[: self.n_train], max_rows, seed)
        self.seed = seed
        self.n_groups = len(np.unique(self.groups[rows]))
        if self.n_train > max_rows:
            self.notes.append(
                f"Compared the models on a random {max_rows:,} of {self.n_train:,} runs; "
                "the choice is then fitted on all."
            )
        if not self.n_test:
            self.splits, notes = folds.split_folds(self.X, rows, self.groups, self.seeds, fold_count, seed)
            self.notes += notes
            return
        self.splits = [(rows, np.arange(self.n_train, len(self.X)))]
        sites = folds.find_groups(self.X, None)
        shared_count = np.isin(sites[self.n_train :], sites[: self.n_train]).sum()
        if shared_count:
            self.notes.append(f"{shared_count:,} test runs have the same inputs as a training run.")

    def get_inputs(self, rows: np.ndarray) -> Any:
        """These rows of X, as a DataFrame or an array, whichever the user gave."""
        return self.X.iloc[rows] if self.has_column_names else self.X.iloc[rows].to_numpy(float)

    def get_runs(self, rows: np.ndarray) -> InputTable:
        """These training rows, preprocessed once for all the models and outputs that are fitted to them."""
        if self._cached_runs is None or not np.array_equal(self._cached_runs[0], rows):
            runs = InputTable.from_rows(
                self.get_inputs(rows), None if self.labels is None else self.labels[rows]
            )
            runs.inputs.fixed = self._fixed_inputs
            self._cached_runs = (rows, runs)
        return self._cached_runs[1]

    def fingerprint(self) -> str:
        """SHA-256 of the names and values in use, whatever kind of file they came from."""
        digest = sha256()
        for name, column in [*self.X.items(), *self.Y.items()]:
            is_text = column.dtype == "category"
            values = "\0".join(map(str, column)).encode() if is_text else column.to_numpy("<f8").tobytes()
            digest.update(f"{name}\0".encode() + values)
        return digest.hexdigest()


def has_output(y: pd.Series | pd.DataFrame) -> np.ndarray:
    """Whether each run has any value. One that has none failed."""
    return pd.DataFrame(y).notna().any(axis=1).to_numpy()


def _prepare_rows(table: pd.DataFrame, Y: pd.DataFrame, encoding: Inputs, labels: np.ndarray | None) -> Rows:
    """Drop failed runs, Mesa's rows for further agents and exact copies, and order the rest canonically."""
    table = blank_list_columns(table)
    inputs = encoding.names
    is_agent_row = find_repeated_agent_rows(table, inputs + list(Y))
    is_kept = has_output(Y) & ~is_agent_row
    notes = []
    if is_agent_row.any():
        notes.append(f"Left out {is_agent_row.sum():,} rows that repeat a run's values for another agent.")
    table = table[is_kept]
    Y = Y[is_kept]
    X = table[inputs].astype({name: "category" if name in encoding.categories else float for name in inputs})
    seeds = table[folds.find_seed_columns(table.drop(columns=list(Y)), inputs)]
    labels = folds.find_run_labels(table.drop(columns=list(Y)), inputs) if labels is None else labels[is_kept]

    sites = folds.number_rows(X.set_axis(range(X.shape[1]), axis=1).assign(label=labels))
    outcomes = folds.number_rows(Y.set_axis(range(Y.shape[1]), axis=1).assign(site=sites))
    if outcomes.max() == sites.max():  # no replicates differ, so they are copies and the seeds have no effect
        is_distinct = ~pd.Series(sites).duplicated().to_numpy()
        if len(seeds.assign(site=sites).drop_duplicates()) > is_distinct.sum():
            seeds = seeds[[]]
    else:  # tied replicates are separate runs, unless the whole table is repeated
        copies = pd.Series(folds.number_rows(seeds.assign(outcome=outcomes)))
        is_distinct = copies.groupby(copies).cumcount().to_numpy() % np.gcd.reduce(np.bincount(copies)) == 0
    if not is_distinct.all():
        notes.append(f"Left out {np.sum(~is_distinct):,} rows that are exact copies of others.")

    rows = np.flatnonzero(is_distinct)
    tie_breakers = [pd.factorize(column.iloc[rows], sort=True)[0] for _, column in seeds.items()]
    rows = rows[folds.compute_canonical_order(X.iloc[rows], Y.iloc[rows], tie_breakers)]
    labels = None if labels is None else pd.factorize(labels[rows])[0]
    return Rows(X.iloc[rows], Y.iloc[rows], labels, seeds.iloc[rows], notes)


def _find_groups(parts: list[Rows]) -> np.ndarray:
    """A code for each row of the parts in turn. No two parts share one."""
    groups = np.zeros(0, dtype=int)
    for part in parts:
        groups = np.r_[groups, len(groups) + folds.find_groups(part.X, part.labels)]
    return groups


def _encode_groups(groups: Any, succeeded: np.ndarray) -> np.ndarray | None:
    if groups is None:
        return None
    if np.shape(groups) != succeeded.shape or pd.isna(np.asarray(groups)[succeeded]).any():
        raise ValueError(
            f"groups needs one label for each of the {len(succeeded):,} runs, with none missing."
        )
    check_cells(pd.Series(groups, name="groups"))
    return pd.factorize(np.asarray(groups))[0]


def _describe_failures(parsed: ParsedTable) -> Iterator[str]:
    run_count = len(parsed.Y)
    for name, columns in parsed.outputs.items():
        failed_count = np.sum(~has_output(parsed.Y[columns]))
        if failed_count == run_count:
            raise ValueError(f"No run has a value of {name!r}.")
        if failed_count:
            share = f"{failed_count:,} of {run_count:,}"
            yield f"Left out {share} runs as failed: they have no value of '{name}'."


def _parse_table(X: Any, y: Any) -> ParsedTable:
    """Join X and y, where y holds the outputs or names columns of X."""
    X = convert_to_pandas(X)
    y = convert_to_pandas(y)
    check_order(X, y)
    X = X if isinstance(X, pd.DataFrame) else pd.DataFrame(read_columns(X, "X"))
    X = X.set_axis(list(map(str, X)), axis=1).reset_index(drop=True)
    X.attrs = {}  # pandas would copy them with every column
    if X.columns.has_duplicates:
        raise ValueError(f"X has two columns named {X.columns[X.columns.duplicated()][0]!r}.")

    if isinstance(y, str | list | tuple) and all(isinstance(name, str) for name in as_list(y)):
        available = get_curve_columns(X) | {name: name for name in X}
        outputs = {name: available[name] for name in find_columns(as_list(y), available)}
        columns = [column for output_columns in outputs.values() for column in as_list(output_columns)]
        selection = next(iter(outputs.values())) if isinstance(y, str) else columns
        Y, is_vector = _read_outputs_with_nan(X[selection], len(X))
        return ParsedTable(X, Y, outputs, is_vector, has_only_inputs=False)

    values = y if isinstance(y, pd.Series | pd.DataFrame) else np.asarray(y, float)
    Y, is_vector = _read_outputs_with_nan(values, len(X))
    for name in X.columns.intersection(Y.columns):
        if np.array_equal(pd.to_numeric(X[name], errors="coerce").astype(float), Y[name], equal_nan=True):
            continue
        if name != "y" or getattr(y, "name", None):
            raise ValueError(f"X and y both have a column {name!r}. Drop it from X, or rename one.")
        Y = Y.rename(columns={"y": "output"})  # X may hold the coordinates x and y of a map
    curves = {name: columns for name, columns in get_curve_columns(Y).items() if len(columns) > 1}
    curve_by_column = {column: (name, columns) for name, columns in curves.items() for column in columns}
    outputs = dict(curve_by_column.get(column, (column, column)) for column in Y)
    table = pd.concat([X, Y.drop(columns=X.columns, errors="ignore")], axis=1)
    return ParsedTable(table, Y, outputs, is_vector, has_only_inputs=X.columns.intersection(Y.columns).empty)


def _read_outputs_with_nan(y: Any, row_count: int) -> tuple[pd.DataFrame, bool]:
    """The outputs, validated as in `fit` but for missing values; and whether y is a vector."""
    is_missing = np.asarray(pd.isna(y))
    if is_missing.any():  # a placeholder lets the other values be validated
        y = (
            np.where(is_missing, 0, y)
            if isinstance(y, np.ndarray)
            else y.astype(object).where(~is_missing, 0)
        )
    values, names, is_vector = read_outputs(y, row_count, positive=False)
    return pd.DataFrame(values, columns=names).mask(is_missing.reshape(values.shape)), is_vector


def _replace_failed_rows(X: pd.DataFrame, succeeded: np.ndarray) -> pd.DataFrame:
    """X with a valid row for each failed run, so that an error gives the user's row numbers."""
    valid_row = (succeeded & X.notna().all(axis=1)).argmax()
    return X.iloc[np.where(succeeded, np.arange(len(X)), valid_row)]


def _parse_test_table(
    test: Any, targets: list[str], encoding: Inputs, width: int | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The test table and its Y, under the training names. `width` is that of a training array."""
    try:
        test = convert_to_pandas(test)
        parsed = _parse_table(test, targets) if isinstance(test, pd.DataFrame) else _parse_table(*test)
        X = parsed.table.drop(columns=list(parsed.Y))
        Y = parsed.Y[targets] if set(targets) <= set(parsed.Y) else parsed.Y.set_axis(targets, axis=1)
        if width and X.shape[1] != width:
            raise ValueError(f"X has {X.shape[1]} columns, but the training runs have {width}.")
        X = X.rename(columns=dict(zip(find_columns(encoding.names, X), encoding.names, strict=True)))
        if not has_output(Y).any():
            raise ValueError("No run has an output.")
        encoding.encode(_replace_failed_rows(X[encoding.names], has_output(Y)))
    except ValueError as error:
        raise ValueError(f"In the test set: {error}") from None
    return pd.concat([X.drop(columns=targets, errors="ignore"), Y], axis=1), Y
