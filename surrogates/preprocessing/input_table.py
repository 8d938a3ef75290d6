"""The inputs of a table of runs, examined once for every model and output that is fitted to them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr

from surrogates.preprocessing.duplicates import (
    find_distinct_rows,
    find_rounded_copies,
    label_components,
    pair_by_label,
)
from surrogates.preprocessing.encoding import Inputs
from surrogates.preprocessing.region import Region
from surrogates.preprocessing.validation import check_order, convert_to_pandas

MAX_SAMPLED_ROWS = 20_000


@dataclass(eq=False, repr=False)
class InputTable:
    """A model's `fit` takes this in place of X.

    A setting is a distinct row of inputs. Rows that are equal up to rounding are one setting.
    """

    X: Any  # as it was given
    inputs: Inputs
    settings: np.ndarray  # scaled to [0, 1], and sorted, so that no model depends on the order of the rows
    setting_index: np.ndarray  # of each row
    first_row: np.ndarray  # of each setting
    is_rounded: np.ndarray  # whether each row differs from its setting
    group: np.ndarray | None  # of each setting, if groups were declared and some have several settings
    log_offsets: dict[str, float]  # the inputs whose logarithm is worth trying, and what to add first
    cache: dict = field(default_factory=dict)  # what the fits of all outputs share

    @classmethod
    def from_rows(cls, X: Any, groups: Any = None) -> "InputTable":
        """`groups` has a label for each row of `X`."""
        if isinstance(X, InputTable):
            return X if groups is None else cls.from_rows(X.X, groups)
        X = convert_to_pandas(X)
        inputs = Inputs.learn(X)
        x = inputs.scale(X)
        first_row, distinct_index = find_distinct_rows(x.T, len(x))
        x = x[first_row]
        log_offsets = inputs.propose_log_offsets(_take_rows(X, inputs, _sample_rows(first_row)))
        # The small values of an input that spans decades are close without being copies.
        spread = inputs.with_log_offsets(log_offsets).scale(X)[first_row] if log_offsets else x
        merged_index = label_components(len(x), find_rounded_copies(spread))
        kept = np.unique(merged_index, return_index=True)[1]
        setting_index = merged_index[distinct_index]
        is_rounded = kept[setting_index] != distinct_index
        group = None if groups is None else _group_settings(groups, setting_index)
        return cls(X, inputs, x[kept], setting_index, first_row[kept], is_rounded, group, log_offsets)

    @classmethod
    def from_fit_arguments(cls, X: Any, y: Any, groups: Any) -> "InputTable":
        """The same, after checking that the arguments of a model's `fit` go together."""
        table = cls.from_rows(X, groups)
        check_order(table.X, y)
        if len(table.settings) < 2:
            raise ValueError(
                "A model needs at least 2 rows with different inputs, but X has only 1 sample once repeats "
                "are pooled."
            )
        if groups is not None and table.group is not None and not table.group.any():
            raise ValueError(
                "groups makes one group of all the runs, so none is left to test the model on. Labels that "
                "share a row of inputs count as one. If the labels only mark replicates, leave groups out."
            )
        return table

    def __len__(self) -> int:
        return len(self.setting_index)

    def get_rows(self, rows: np.ndarray) -> Any:
        """These rows of X, in the form in which it was given."""
        return _take_rows(self.X, self.inputs, rows)

    def select_rows(self, rows: np.ndarray) -> "InputTable":
        """The same settings with only these `rows`, which must include each setting's first exact one."""
        X = self.get_rows(rows)
        is_rounded = self.is_rounded[rows]
        setting_index = self.setting_index[rows]
        exact = np.flatnonzero(~is_rounded)
        first_row = exact[np.unique(setting_index[exact], return_index=True)[1]]
        return replace(self, X=X, setting_index=setting_index, first_row=first_row, is_rounded=is_rounded)

    def with_log_inputs(self, names: frozenset[str]) -> "InputTable":
        """The same settings, with the inputs `names` on a logarithmic scale."""
        if not names:
            return self
        if names not in self.cache:
            inputs = self.inputs.with_log_offsets({name: self.log_offsets[name] for name in names})
            settings = inputs.scale(self.get_rows(self.first_row))
            self.cache[names] = replace(self, inputs=inputs, settings=settings, cache={})
        return self.cache[names]

    @cached_property
    def spacing(self) -> np.ndarray:
        """For each encoded input, the typical gap between its distinct values, as a share of its range.

        It is the geometric mean of the gap around a random query, which changes continuously with the
        design. Categories have 0. An input with two values may be a switch, so it takes the smallest spacing.
        """
        rows = self.setting_index[_sample_rows(self.first_row)]
        gaps = np.diff(
            np.sort(self.settings[rows][:, self.inputs.numeric], axis=0), axis=0, prepend=0, append=1
        )
        typical = np.exp(-entr(gaps.clip(min=0)).sum(axis=0))
        spacing = np.zeros(self.settings.shape[1])
        spacing[self.inputs.numeric] = np.where(typical > 1 - 1e-9, typical.min(initial=1), typical)
        return spacing

    @cached_property
    def region(self) -> Region:
        return Region.from_settings(self.inputs, self.settings, self.group)


def _take_rows(X: Any, inputs: Inputs, rows: np.ndarray) -> Any:
    return X.iloc[rows].set_axis(inputs.names, axis=1) if inputs.named else np.asarray(X)[rows]


def _sample_rows(rows: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)[:MAX_SAMPLED_ROWS]


def _group_settings(groups: Any, setting_index: np.ndarray) -> np.ndarray | None:
    """The group of each setting, or None if each is alone. Labels that share a setting are one group."""
    if np.shape(groups) != setting_index.shape or pd.isna(groups).any():
        raise ValueError(
            f"groups needs one label for each of the {len(setting_index):,} runs, with none missing."
        )
    labels = pd.factorize(np.asarray(groups))[0]
    group = label_components(setting_index.max() + 1, pair_by_label(labels, setting_index))
    return group if group.max() + 1 < len(group) else None
