"""One output's runs, pooled by setting. Every model trains on this."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from surrogates.numerics.neighbors import jitter_points
from surrogates.numerics.sampling import draw_permutation
from surrogates.preprocessing.duplicates import ROUNDING_DISTANCE, find_distinct_rows
from surrogates.preprocessing.encoding import Inputs
from surrogates.preprocessing.input_table import InputTable

ROUNDING_SLOPE = 10  # in ranges of the output per range of an input: the most that a rounded copy allows for


@dataclass(eq=False, repr=False)
class Runs:
    """The individual runs behind some `TrainingData`, sorted by setting and then by value."""

    table: InputTable
    row: np.ndarray  # in the table
    y: np.ndarray
    column_order: np.ndarray  # of the encoded inputs: an order that does not depend on the user's
    rank: np.ndarray  # of each of the table's settings, when they are sorted by those columns

    @classmethod
    def from_column(cls, table: InputTable, y: np.ndarray) -> "Runs":
        """`y` has a value for each row of the table. Copies of a run count once."""
        row = find_distinct_runs(table, y[:, None])
        setting = table.setting_index[row]
        means = np.bincount(setting, y[row]) / np.bincount(setting)
        x = table.with_log_inputs(frozenset(table.log_offsets)).settings
        column_order = _order_columns(x, means)
        rank = find_distinct_rows((x[:, j] for j in column_order), len(means))[1]
        return cls(table, row, y[row], column_order, rank)

    @cached_property
    def setting(self) -> np.ndarray:
        return self.table.setting_index[self.row]

    def get_first_values(self) -> np.ndarray:
        """For each setting, the value of the run that comes first in the table."""
        order = np.argsort(self.row)
        return self.y[order][np.unique(self.setting[order], return_index=True)[1]]

    def __getitem__(self, mask: np.ndarray) -> "Runs":
        return replace(self, row=self.row[mask], y=self.y[mask])


@dataclass(eq=False, repr=False)
class TrainingData:
    """Each tensor has an entry per setting. Any leading axis is a batch of separate tables."""

    x: Tensor  # scaled to [0, 1]
    y: Tensor  # the mean of the runs
    count: Tensor
    scatter: Tensor  # their sum of squares about that mean
    group: Tensor | None  # settings with the same number are never used to validate each other
    inputs: Inputs
    spacing: np.ndarray  # see `InputTable.spacing`
    source: Runs | None  # indexing drops it

    @classmethod
    def pool(cls, runs: Runs, device: torch.device) -> "TrainingData":
        table = runs.table
        is_replicate = np.diff(runs.setting, prepend=-1) == 0
        if not np.diff(runs.y, prepend=0)[is_replicate].any():  # as in some mixture components and gates
            runs = runs[~is_replicate]
        settings, first, index = np.unique(runs.setting, return_index=True, return_inverse=True)
        count = np.bincount(index)
        # Offsets from a setting's first run keep its mean exact when all its runs agree.
        offset = runs.y - runs.y[first][index]
        mean_offset = np.bincount(index, offset) / count
        scatter = np.bincount(index, (offset - mean_offset[index]) ** 2)
        if device not in table.cache:  # all outputs share one copy of these
            x = torch.as_tensor(table.settings, device=device)
            table.cache[device] = x, x.new_ones(len(x)), x.new_zeros(len(x))
        x, ones, zeros = table.cache[device]
        if len(settings) < len(x):
            x, ones, zeros = x[settings], ones[settings], zeros[settings]
        counts, scatters = (x.new_tensor(count), x.new_tensor(scatter)) if count.max() > 1 else (ones, zeros)
        group = None
        if table.group is not None and np.ptp(table.group[settings]):
            labels = pd.Series(runs.rank).groupby(table.group).transform("min")  # whatever the columns' order
            group = torch.tensor(labels.to_numpy()[settings], device=device).long()
        y = x.new_tensor(runs.y[first] + mean_offset)
        return cls(x, y, counts, scatters, group, table.inputs, table.spacing, runs)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Any) -> Self:
        tensors: Any = {name: part[rows] for name, part in vars(self).items() if isinstance(part, Tensor)}
        return replace(self, **tensors, source=None)

    @property
    def runs(self) -> Runs:
        assert self.source is not None, "Indexing drops the individual runs."
        return self.source

    @cached_property
    def setting_index(self) -> np.ndarray:
        """Of each row, among the settings of the whole table."""
        return np.unique(self.runs.setting)

    def sample_rows(self, size: int) -> Tensor:
        """At most `size` row indices, in a random order.

        With `source`, that order does not depend on the order of the columns, and subsets of runs keep it.
        """
        if self.source is None:
            return draw_permutation(len(self), self.x.device)[:size]
        rank = self.runs.rank
        priority = draw_permutation(len(rank), self.x.device).argsort()
        return priority[rank[self.setting_index]].argsort()[:size]

    def find_rows(self, settings: np.ndarray) -> np.ndarray:
        """The row of each of these `settings`, which are indices in the whole table."""
        return np.searchsorted(self.setting_index, settings)

    def jitter_settings(self) -> Tensor:
        """`jitter_points` of `x`, in a way that does not depend on the order of the columns."""
        rows = self.sample_rows(len(self))
        columns = self.runs.column_order
        return jitter_points(self.x[rows][:, columns])[rows.argsort()][:, columns.argsort()]

    def sample_runs(self, rows: Tensor, max_replicates: int) -> tuple[np.ndarray, np.ndarray]:
        """The runs at these `rows`: for each, the index of its setting in `rows`, and its own in `runs`.

        Of more than `max_replicates` at one setting, evenly spaced ranks are taken.
        """
        count = self.count[rows].long().cpu().numpy()
        start = (self.count.cumsum(0) - self.count)[rows].long().cpu().numpy()
        kept_count = count.clip(max=max_replicates)
        index = np.repeat(np.arange(len(count)), kept_count)
        position = np.arange(len(index)) - (kept_count.cumsum() - kept_count)[index]
        rank = (2 * position + 1) * count[index] // (2 * kept_count[index])
        return index, start[index] + rank

    @property
    def variance(self) -> float:
        """The variance of a run. It is positive even for a constant output, so that it can divide."""
        total = self.y.var(correction=0) + (self.scatter / self.count).mean()
        return max(float(total), float(1e-15 * self.y.abs().max()) ** 2, 1e-200)

    @property
    def replicate_variance(self) -> float:
        """The variance between runs at one setting; NaN without replicates."""
        return float(self.scatter.sum() / (self.count - 1).sum())


def find_distinct_runs(table: InputTable, outputs: np.ndarray) -> np.ndarray:
    """The rows that are not copies of others, sorted by setting and then by `outputs`, which is a matrix."""
    rows = np.flatnonzero(~_is_rounded_copy(table, outputs))
    run_index = find_distinct_rows([table.setting_index[rows], *outputs[rows].T], len(rows))[1]
    rows = rows[np.argsort(run_index, kind="stable")]
    setting = table.setting_index[rows]
    is_replicate = np.diff(setting, prepend=-1) == 0
    differences = np.diff(outputs[rows], axis=0)[is_replicate[1:]]
    if (np.abs(differences) <= 1e-15 * np.abs(outputs).max()).all():
        return rows[~is_replicate]  # copies are no evidence of zero noise
    # Where replicates differ, equal ones are separate runs, unless every run is repeated alike.
    return rows[:: np.gcd.reduce(np.bincount(run_index))]


def _is_rounded_copy(table: InputTable, outputs: np.ndarray) -> np.ndarray:
    """Whether each row repeats the runs at its setting with other digits, in its outputs as well."""
    if not table.is_rounded.any():
        return table.is_rounded
    by_setting = pd.DataFrame(outputs, table.setting_index)
    rounded_means = by_setting[table.is_rounded].groupby(level=0).mean()
    exact_means = by_setting[~table.is_rounded].groupby(level=0).mean()
    tolerance = ROUNDING_SLOPE * ROUNDING_DISTANCE * np.ptp(outputs, axis=0)
    agrees = ((rounded_means - exact_means).abs() <= tolerance).all(axis=1).to_numpy()
    return table.is_rounded & agrees[table.setting_index]


def _order_columns(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The columns of `x` by their covariance with `y` and its square, whatever its units or sign."""
    z = (y - y.mean()) / (y.std() or 1)
    strength = (np.abs(z @ x) + np.abs((z**2 - 1) @ x)) / len(y)
    return np.argsort(-strength.round(9), kind="stable")
