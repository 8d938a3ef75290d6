"""A model's inputs: their ranges and categories, and how they become a matrix."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from surrogates.numerics.custom_gradient import apply_with_finite_differences
from surrogates.numerics.parallel import apply_torch_settings
from surrogates.preprocessing.validation import convert_to_pandas, parse_numbers, read_columns, read_outputs
from surrogates.serialization import serializable

MAX_CATEGORIES = 100
MAX_COLUMNS = 500
ROUND_TRIP_DIGITS = 12
MIN_LOG_RATIO = 30  # of an input's ends, for its logarithm to be tried
MIN_UNEVENNESS = 0.2  # of the range: how far its values must then lie from even steps
LOG_FLOOR = 1e-6  # of the smallest value: a query of zero or less counts as this
MAX_SCALED_VALUE = 1e15  # queries are clipped to this, so that their squares stay finite


def _format_label(value: Any) -> str:
    """A category's name. 2.0 and 2 are one category, whichever way a file was read."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _factorize_labels(values: np.ndarray, name: str) -> tuple[np.ndarray, list[str]]:
    codes, distinct = pd.factorize(values)
    if (codes < 0).any():
        raise ValueError(f"X has NaN (a missing value) at row {codes.argmin()}, column {name!r}.")
    return codes, [_format_label(value) for value in distinct]


def _compute_unevenness(values: np.ndarray) -> float:
    """The largest distance of some sorted values from even steps, as a share of their range."""
    return np.abs((values - values[0]) / np.ptp(values) - np.linspace(0, 1, len(values))).max()


def propose_log_offset(values: np.ndarray, min_ratio: float = MIN_LOG_RATIO) -> float | None:
    """None, unless the values span decades and their logs are twice as even. A zero needs an offset."""
    values = np.unique(values)
    if values[0] < 0 or len(values) < 3:
        return None
    offset = 0.0 if values[0] else float(values[1])
    spans_decades = values[-1] > min_ratio * (values[0] + offset)
    threshold = max(MIN_UNEVENNESS, 2 * _compute_unevenness(np.log(values + offset)))
    return offset if spans_decades and _compute_unevenness(values) > threshold else None


@serializable("column")
@dataclass(repr=False)
class Column:
    """One input: a number with its range, or a category with its levels."""

    name: str
    low: float = 0.0
    high: float = 1.0
    levels: list[str] | None = None
    kind: str = "float"  # how it was given: "float", "int", "bool", "text" or "category"
    values: list | None = None  # the levels as they were given, where those were numbers
    log_offset: float | None = None  # if set, models see log(value + log_offset)

    @classmethod
    def learn(cls, name: str, values: np.ndarray, dtype: Any) -> "Column":
        is_declared = dtype == "category"
        # Mostly numbers with some text is a typo in a number, not a category for every value.
        if values.dtype == object and (is_declared or pd.isna(pd.to_numeric(values, "coerce")).mean() > 0.5):
            return cls._learn_levels(name, values, "category" if is_declared else "text")
        values = parse_numbers(values, name, "X")
        kind = {"i": "int", "u": "int", "b": "bool"}.get(dtype.kind, "float")
        return cls(name, float(values.min()), float(values.max()), kind=kind)

    @classmethod
    def _learn_levels(cls, name: str, values: np.ndarray, kind: str) -> "Column":
        levels = sorted(set(_factorize_labels(values, name)[1]))
        if len(levels) > MAX_CATEGORIES:
            raise ValueError(
                f"Column {name!r} has {len(levels):,} different labels, and the limit is "
                f"{MAX_CATEGORIES}. If it names the runs, leave it out."
            )
        given = {
            _format_label(value): value for value in pd.Series(pd.unique(values)).infer_objects().tolist()
        }
        numbers = [given[level] for level in levels] if pd.api.types.is_number(values[0]) else None
        return cls(name, levels=levels, kind=kind, values=numbers)

    @property
    def width(self) -> int:
        """How many numbers encode it. A column that varies by rounding alone is constant, and gets none."""
        if self.levels is not None:
            return len(self.levels) if len(self.levels) > 2 else len(self.levels) - 1
        return int(self.high - self.low > 1e-15 * max(abs(self.low), abs(self.high)))

    @property
    def is_number(self) -> bool:
        return self.levels is None and self.width == 1

    @property
    def ends(self) -> np.ndarray:
        """Of its range, on the scale that models see."""
        ends = np.array([self.low, self.high])
        return ends if self.log_offset is None else np.log(ends + self.log_offset)

    def encode(self, values: np.ndarray) -> np.ndarray:
        if self.levels is None:
            return parse_numbers(values, self.name, "X")[:, None][:, : self.width]
        codes, labels = _factorize_labels(values, self.name)
        for code, label in enumerate(labels):
            if label not in self.levels:
                raise ValueError(
                    f"X has the category {label!r} at row {(codes == code).argmax()}, column {self.name!r}, "
                    f"but the model was trained only on {self.levels}."
                )
        return np.eye(len(self.levels), self.width)[[self.levels.index(label) for label in labels]][codes]

    def decode(self, block: np.ndarray) -> Any:
        """From its encoded columns back to values of the kind that was given."""
        if self.levels is not None:  # of two levels, the second is coded by a zero
            codes = np.c_[block, 1 - block.sum(axis=1)][:, : len(self.levels)].argmax(axis=1)
            values = pd.Categorical.from_codes(codes, self.values or self.levels)
            return values if self.kind == "category" else np.asarray(values)
        values = block[:, 0] if self.width else np.full(len(block), self.low)
        # Scaling there and back turns 0.3 into 0.30000000000000004, which a user's function may tell apart.
        size = max(abs(self.low), abs(self.high)) if self.log_offset is None else values + self.log_offset
        scale = 10 ** (ROUND_TRIP_DIGITS - np.log10(np.maximum(size, 1e-280)).round())
        rounded = (values * scale).round() / scale
        values = np.where(np.abs(rounded - values) < 1e-14 * size, rounded, values)
        converted = values.astype(self.kind)
        return converted if (converted == values).all() else values


@serializable("inputs")
@dataclass(repr=False)
class Inputs:
    """The inputs that a model was trained on.

    Rows are *encoded* as numbers in the user's units, and then *scaled* so that each range is [0, 1].
    """

    columns: list[Column]
    named: bool
    fixed: list[dict[str, Any]] = field(default_factory=list)  # name and value of constants left out of X

    @classmethod
    def learn(cls, X: Any) -> "Inputs":
        X = convert_to_pandas(X)
        columns = read_columns(X, "X")
        named = isinstance(X, pd.DataFrame)
        dtypes = X.dtypes if named else [np.dtype(float)] * len(columns)
        typed = zip(columns.items(), dtypes, strict=True)
        inputs = cls([Column.learn(name, values, dtype) for (name, values), dtype in typed], named)
        if len(inputs.low) > MAX_COLUMNS:
            raise ValueError(
                f"X has {len(inputs.low):,} inputs, counting each category, and the limit is {MAX_COLUMNS}."
            )
        return inputs

    def __hash__(self) -> int:
        """Outputs with equal inputs, as a file's have, share one encoding of the queries."""
        return hash(tuple(self.names))

    def propose_log_offsets(self, X: Any) -> dict[str, float]:
        """For each input whose logarithm is worth trying, the offset to add first."""
        offsets = {
            column.name: propose_log_offset(np.r_[column.encode(values)[:, 0], column.low])
            for column, values in self._match_columns(X)
            if column.is_number
        }
        return {name: offset for name, offset in offsets.items() if offset is not None}

    def with_log_offsets(self, offsets: dict[str, float]) -> "Inputs":
        columns = [replace(column, log_offset=offsets.get(column.name)) for column in self.columns]
        return replace(self, columns=columns)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        return {column.name: (column.low, column.high) for column in self.columns if column.levels is None}

    @property
    def categories(self) -> dict[str, list[str]]:
        return {column.name: column.levels for column in self.columns if column.levels is not None}

    @property
    def constant(self) -> list[str]:
        return [column.name for column in self.columns if not column.width]

    @property
    def logs(self) -> list[str]:
        """The inputs that are on a logarithmic scale."""
        return [column.name for column in self.columns if column.log_offset is not None]

    @cached_property
    def _encoded_columns(self) -> list[Column]:
        return [column for column in self.columns for _ in range(column.width)]

    @cached_property
    def numeric(self) -> list[int]:
        """The indices of the encoded columns that are not categories."""
        return [j for j, column in enumerate(self._encoded_columns) if column.is_number]

    @cached_property
    def _log_offsets(self) -> dict[int, float]:
        offsets = enumerate(column.log_offset for column in self._encoded_columns)
        return {j: offset for j, offset in offsets if offset is not None}

    @cached_property
    def low(self) -> np.ndarray:
        """The smallest training value of each encoded column, or its logarithm."""
        return np.array([column.ends[0] for column in self._encoded_columns])

    @cached_property
    def span(self) -> np.ndarray:
        """The training range of each encoded column, or of its logarithm."""
        return np.array([np.ptp(column.ends) for column in self._encoded_columns])

    def _match_columns(self, X: Any) -> list[tuple[Column, np.ndarray]]:
        """Each input with its values in `X`: by name if both have names, and otherwise by position."""
        X = convert_to_pandas(X)
        columns = read_columns(X, "X", self.names if self.named else None)
        if self.named and isinstance(X, pd.DataFrame):
            if missing := [name for name in self.names if name not in columns]:
                raise ValueError(f"X lacks the input {missing[0]!r}. The model's inputs are {self.names}.")
            columns = {name: columns[name] for name in self.names}
        elif len(columns) != len(self.columns):
            raise ValueError(
                f"X has {len(columns)} features, but Surrogate is expecting {len(self.columns)} "
                f"features as input: {self.names}."
            )
        return list(zip(self.columns, columns.values(), strict=True))

    def encode(self, X: Any) -> np.ndarray:
        """Numbers in the user's units: categories become 0/1 columns, and constant columns are dropped."""
        return np.hstack([column.encode(values) for column, values in self._match_columns(X)])

    def matches_constants(self, X: Any) -> np.ndarray:
        """Whether each row keeps the inputs that never varied at their value, to a spreadsheet's digits."""
        X = convert_to_pandas(X)
        pairs = [
            (values, column.low)
            for column, values in self._match_columns(X)
            if not (column.width or column.levels)
        ]
        names = getattr(X, "columns", ())
        pairs += [(X[fixed["name"]], fixed["value"]) for fixed in self.fixed if fixed["name"] in names]
        matches = np.ones(len(X), dtype=bool)
        for column, constant in pairs:
            values = pd.to_numeric(np.asarray(column), errors="coerce").astype(float)
            matches &= np.isnan(values) | np.isclose(values, constant, 1e-9, 0)
        return matches

    @apply_torch_settings()
    def scale(self, X: Any) -> np.ndarray:
        """The rows of `X`, encoded and scaled."""
        scaled = self.scale_encoded(torch.from_numpy(self.encode(X)))
        return scaled.clamp_(-MAX_SCALED_VALUE, MAX_SCALED_VALUE).numpy()

    def scale_encoded(self, encoded: Tensor) -> Tensor:
        x = encoded.clone()
        for j, offset in self._log_offsets.items():
            x[..., j] = (encoded[..., j] + offset).clamp_min(LOG_FLOOR * np.exp(self.low[j])).log()
        return x.sub_(x.new_tensor(self.low)).div_(x.new_tensor(self.span))

    @apply_torch_settings()
    def unscale(self, x: Tensor) -> Tensor:
        """Encoded rows, from scaled ones."""
        encoded = x * x.new_tensor(self.span) + x.new_tensor(self.low)
        for j, offset in self._log_offsets.items():
            encoded[..., j] = encoded[..., j].exp() - offset
        return encoded

    def decode(self, x: np.ndarray) -> Any:
        """From scaled rows to rows as the user gave them: a DataFrame, or an array."""
        blocks = self._split_by_input(self.unscale(torch.from_numpy(x.copy())).numpy())
        pairs = zip(self.columns, blocks, strict=True)
        table = pd.DataFrame({column.name: column.decode(block) for column, block in pairs})
        return table if self.named else table.to_numpy(float)

    def decode_gradients(self, x: Tensor, gradients: Tensor) -> np.ndarray:
        """From gradients in the scaled rows `x` to gradients in the user's inputs; NaN for a category."""
        gradients = gradients / x.new_tensor(self.span)
        for j in self._log_offsets:
            gradients[:, j] /= (x[:, j] * self.span[j] + self.low[j]).exp()
        blocks = self._split_by_input(gradients.cpu().numpy())
        factors = [1 if column.levels is None else np.nan for column in self.columns]
        return np.stack([block.sum(-1) for block in blocks], -1) * factors

    def call_on_scaled(self, function: Callable[[Any], Any], x: Tensor, name: str) -> Tensor:
        """Call a user's function of rows as they gave them. The result has a column for each value."""

        def call_and_check(x: np.ndarray) -> np.ndarray:
            result = function(self.decode(x))
            try:
                return read_outputs(result, len(x), positive=False)[0]
            except (TypeError, ValueError) as cause:
                raise ValueError(f"{name} must return finite numbers for each row: {cause}") from None

        return apply_with_finite_differences(call_and_check, x)

    def _split_by_input(self, encoded: np.ndarray) -> list[np.ndarray]:
        return np.split(encoded, np.cumsum([column.width for column in self.columns])[:-1], axis=-1)
