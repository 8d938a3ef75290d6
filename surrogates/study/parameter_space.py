"""The parameter space: bounds, parsed into a map between the unit cube and the user's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import qmc, rv_histogram

from surrogates.checks import check_count
from surrogates.io.run_file import compute_fingerprint
from surrogates.reports.rounding import format_range

Floats = NDArray[np.float64]
Bounds = Mapping[str, Any]

BOUNDS_HELP = (
    'Write (low, high), (low, high, "log"), (low, high, "integer"), '
    '["text", "levels"], {"choices": [1, 2, 5]} or a frozen distribution such as scipy.stats.norm(0, 1).'
)
MIN_TAIL_PROBABILITY = 1e-12  # 0 and 1 would map to infinity


@dataclass(frozen=True)
class Range:
    """A numeric input between two bounds."""

    low: float
    high: float
    log: bool = False
    integer: bool = False

    @property
    def count(self) -> float:
        return self.high - self.low + 1 if self.integer else np.inf

    def __str__(self) -> str:
        flags = [flag for flag, is_set in (("log scale", self.log), ("integer", self.integer)) if is_set]
        return ", ".join([format_range(self.low, self.high), *flags])

    def _get_scaled_limits(self) -> Floats:
        padding = 0.5 if self.integer else 0  # so that low and high get a full rounding interval
        limits = np.array([self.low - padding, self.high + padding])
        return np.log(limits) if self.log else limits

    def from_unit(self, unit: Floats) -> NDArray:
        low, high = self._get_scaled_limits()
        x = low + unit * (high - low)
        x = np.clip(np.exp(x) if self.log else x, self.low, self.high)
        return np.rint(x).astype(np.int64) if self.integer else x

    def to_unit(self, values: Any) -> Floats:
        low, high = self._get_scaled_limits()
        x = np.asarray(values, dtype=np.float64)
        return ((np.log(np.maximum(x, 1e-300)) if self.log else x) - low) / (high - low)

    def grid(self, n: int) -> NDArray:
        """Up to n evenly spaced values, including low and high."""
        x = (np.geomspace if self.log else np.linspace)(self.low, self.high, int(min(n, self.count)))
        if not self.integer:
            return x
        steps = np.arange(len(x))  # rounding must not merge the close values at a log scale's low end
        return np.maximum.accumulate(np.rint(x).astype(np.int64) - steps) + steps


@dataclass(frozen=True)
class Choice:
    """A categorical input."""

    levels: tuple

    @property
    def count(self) -> float:
        return len(self.levels)

    def __str__(self) -> str:
        return ", ".join(map(str, self.levels))

    def from_unit(self, unit: Floats) -> NDArray:
        return self.grid(0)[np.minimum(unit * self.count, self.count - 1).astype(int)]

    def to_unit(self, values: Any) -> Floats:
        """The midpoint of each level's subinterval; negative for a value that is not a level."""
        indices = {compute_fingerprint([level]): i for i, level in enumerate(self.levels)}
        return (
            np.array([indices.get(compute_fingerprint([value]), -1) for value in values]) + 0.5
        ) / self.count

    def grid(self, n: int) -> NDArray:
        return pd.Series(self.levels).to_numpy()


@dataclass(frozen=True)
class InputDistribution:
    """A numeric input that follows a SciPy distribution: a frozen one, or a random variable like `Normal`."""

    distribution: Any
    count = np.inf  # a grid takes its quantiles, which may repeat

    @property
    def discrete(self) -> bool:
        if hasattr(self.distribution, "ppf"):
            return hasattr(self.distribution, "pmf")
        # Every random variable has a `pmf`, and SciPy does not export the base class.
        return any(base.__name__ == "DiscreteDistribution" for base in type(self.distribution).__mro__)

    def compute_quantile(self, probability: Any) -> Any:
        is_frozen = hasattr(self.distribution, "ppf")
        return self.distribution.ppf(probability) if is_frozen else self.distribution.icdf(probability)

    def __str__(self) -> str:
        low, high = self.compute_quantile(np.array([0.05, 0.95]))
        name = self.distribution.dist.name if hasattr(self.distribution, "dist") else "custom"
        if hasattr(self.distribution, "icdf"):
            name = " ".join(str(self.distribution).split())
        return f"{name} distribution, 90% from {format_range(low, high)}"

    def from_unit(self, unit: Floats) -> NDArray:
        x = self.compute_quantile(unit.clip(MIN_TAIL_PROBABILITY, 1 - MIN_TAIL_PROBABILITY))
        return x.astype(np.int64) if self.discrete and not (x % 1).any() else x

    def to_unit(self, values: Any) -> Floats:
        """Negative for a value outside the support."""
        x = np.asarray(values, dtype=np.float64)
        low, high = self.distribution.support()
        unit = self.distribution.cdf(x) - (self.distribution.pmf(x) / 2 if self.discrete else 0)
        return np.where((low <= x) & (x <= high), unit, -1)

    def grid(self, n: int) -> NDArray:
        """The medians of n equally probable strata."""
        return self.from_unit((np.arange(n) + 0.5) / n)


class ParameterSpace:
    """Named inputs. A uniform point in the unit cube maps to a draw from their independent distributions."""

    def __init__(self, bounds: Bounds | None):
        if not isinstance(bounds, Mapping):
            raise TypeError(f'bounds must be a dict like {{"x": (0, 1)}}, not {type(bounds).__name__}.')
        if not bounds:
            raise ValueError('bounds is empty. Name at least one input, as in {"x": (0, 1)}.')
        self.bounds = dict(bounds)
        self.inputs = {name: _parse_bound(name, bound) for name, bound in bounds.items()}
        self.logs = [name for name, x in self.inputs.items() if isinstance(x, Range) and x.log]
        self.choices = [name for name, x in self.inputs.items() if isinstance(x, Choice)]
        self.distributions = {name: x for name, x in self.inputs.items() if isinstance(x, InputDistribution)}

    def __len__(self) -> int:
        return len(self.inputs)

    def from_unit(self, unit: Floats) -> pd.DataFrame:
        columns = zip(self.inputs.items(), unit.T, strict=True)
        return pd.DataFrame({name: parameter.from_unit(column) for (name, parameter), column in columns})

    def to_unit(self, table: pd.DataFrame) -> Floats:
        return np.column_stack([parameter.to_unit(table[name]) for name, parameter in self.inputs.items()])

    def compute_violation(self, table: pd.DataFrame) -> Floats:
        """Each row's distance outside the bounds, in the unit cube; negative inside."""
        return np.abs(self.to_unit(table) - 0.5).max(axis=1) - 0.5 - 1e-9

    def contains(self, table: pd.DataFrame) -> NDArray[np.bool_]:
        return self.compute_violation(table) <= 0

    def compute_log_density(self, table: pd.DataFrame) -> Floats | float:
        """Up to a constant. The density of a log range is that of its logarithm, so it is uniform."""
        return sum(
            x.distribution.logpmf(table[name]) if x.discrete else x.distribution.logpdf(table[name])
            for name, x in self.distributions.items()
        )

    def describe(self) -> pd.DataFrame:
        return pd.DataFrame({"input": list(self.inputs), "bounds": list(map(str, self.inputs.values()))})


def _is_distribution(bound: Any) -> bool:
    """False for a family that still needs its parameters, such as `norm` or `Normal`."""
    is_frozen = hasattr(bound, "ppf") and hasattr(bound, "dist")
    is_tabulated = isinstance(bound, rv_histogram) or hasattr(bound, "xk")  # rv_discrete(values=...)
    is_random_variable = hasattr(bound, "icdf") and hasattr(bound, "logpdf") and not isinstance(bound, type)
    return is_frozen or is_tabulated or is_random_variable


def _parse_bound(name: str, bound: Any) -> Range | Choice | InputDistribution:
    if _is_distribution(bound):
        parameter = InputDistribution(bound)
        median = parameter.compute_quantile(0.5)
        if np.ndim(median) or not np.isfinite(median):
            raise ValueError(f"The distribution of {name!r} has impossible parameters, or arrays of them.")
        return parameter
    is_choice = isinstance(bound, Mapping) and list(bound) == ["choices"]
    values = bound["choices"] if is_choice else bound
    if not isinstance(values, list | tuple | np.ndarray | pd.Series | pd.Index) or not len(values):
        raise ValueError(f"The bounds of {name!r} are {bound!r}, which is empty or not a list. {BOUNDS_HELP}")
    items = list(values)
    if is_choice or all(isinstance(item, str | bool | np.bool_) for item in items):
        if not any(all(isinstance(item, kind) for item in items) for kind in (str, Real | np.bool_)):
            raise ValueError(f"The choices of {name!r} must be all strings or all numbers, not {items}.")
        if len(set(items)) < len(items):
            raise ValueError(f"The choices of {name!r} must all be different, not {items}.")
        return Choice(tuple(items))
    limits = items[:2]
    flags = items[2:]
    if sum(isinstance(x, Real) for x in limits) < 2 or any(f not in ("log", "integer") for f in flags):
        raise ValueError(f"The bounds of {name!r} are {bound!r}. {BOUNDS_HELP}")
    low, high = map(float, limits)
    for is_invalid, cause in (
        (not np.isfinite(high - low), "must be finite"),
        (low > high, "are reversed: the low end comes first"),
        (low == high, f'are empty; to hold it fixed, write {{"choices": [{limits[0]}]}}'),
        ("log" in flags and low <= 0, "must be positive on a log scale"),
        ("integer" in flags and (low % 1 or high % 1 or max(-low, high) > 1e15), "must be whole, up to 1e15"),
    ):
        if is_invalid:
            raise ValueError(f"The bounds of {name!r}, ({limits[0]}, {limits[1]}), {cause}.")
    return Range(low, high, "log" in flags, "integer" in flags)


def create_rng(seed: int, *stream_keys: int) -> np.random.Generator:
    """A stream independent of `design`'s for the same seed, which would reproduce the training points."""
    check_count("seed", seed, minimum=0)
    return np.random.default_rng([seed, 1, *stream_keys])


def sample_sobol(n: int, input_count: int, rng: np.random.Generator) -> Floats:
    """The first n points of a scrambled Sobol sequence, drawn as a power of two to avoid a warning."""
    return qmc.Sobol(input_count, rng=rng).random_base2(int(n - 1).bit_length())[:n]
