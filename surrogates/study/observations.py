"""The observations that `calibrate` is given, and the distribution of their errors."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from surrogates.checks import check_known
from surrogates.models.curves import Curves
from surrogates.study.domain import Domain
from surrogates.study.parameter_space import Floats

ByOutput = Any  # a number, a list in the order of the outputs, or a dict or Series by name
LIKELIHOODS = ["normal", "poisson", "negative_binomial"]
POISSON_DISPERSION = 1e12  # at which a negative binomial distribution is Poisson's, to rounding
MAX_ESTIMATED_DISPERSION = 1e6  # above it, differences of log gamma functions lose their digits
MIN_COUNT_MEAN = 1e-3  # a count can be seen where the simulator has none, though rarely
FALSE_REJECTION_RATE = 0.01  # of the true inputs, by history matching


class Match(NamedTuple):
    """Predictions beside the observations, with a row per query and a column per observation."""

    prediction: Floats
    sd: Floats  # of the difference, with every source of error
    observed: Floats

    @property
    def implausibility(self) -> Floats:
        return np.abs(self.prediction - self.observed) / self.sd.clip(1e-150)


def compute_default_threshold(observation_count: int) -> float:
    """Three sigma, with a Bonferroni correction for many observations."""
    return max(3.0, float(-special.ndtri(FALSE_REJECTION_RATE / 2 / observation_count)))


@dataclass(frozen=True)
class CountNoise:
    """The noise of counts whose mean μ is the simulator's value, with variance μ + μ² / `dispersion`.

    It acts as a normal error on the scale of deviance residuals. That is exact where it is the only error,
    and lets normal errors be added to it. Without a dispersion, it adds no noise.
    """

    dispersion: Any = None  # a number, or an array that broadcasts against the predictions
    is_estimated: bool = False

    @classmethod
    def parse(cls, likelihood: str, dispersion: float | None, observed: pd.Series) -> "CountNoise":
        if likelihood not in LIKELIHOODS:
            raise ValueError(f"likelihood must be one of {LIKELIHOODS}, not {likelihood!r}.")
        if dispersion is not None and likelihood != "negative_binomial":
            raise ValueError(f'dispersion needs likelihood="negative_binomial", not {likelihood!r}.')
        if dispersion is not None and not (isinstance(dispersion, Real) and 0 < dispersion < np.inf):
            raise ValueError(
                f"dispersion must be a positive k, for a variance of mean + mean²/k, not {dispersion!r}."
            )
        if likelihood == "normal":
            return cls()
        for name, value in observed[(observed < 0) | (observed % 1 != 0)].items():
            raise ValueError(
                f"likelihood={likelihood!r} needs counts, which are whole numbers and not negative, but "
                f'{name} is observed as {value:g}. Pass raw counts, or likelihood="normal" with an '
                "observation_error."
            )
        is_estimated = likelihood == "negative_binomial" and dispersion is None
        return cls(dispersion or POISSON_DISPERSION, is_estimated)

    @property
    def is_poisson(self) -> bool:
        return self.dispersion == POISSON_DISPERSION

    def from_unit(self, unit: Floats) -> "CountNoise":
        """At these quantiles of an estimated dispersion's prior, by which 1/√dispersion is half-normal."""
        if not self.is_estimated:
            return self
        inverse = special.ndtri((1 + unit.clip(max=1 - 1e-12)) / 2) ** 2
        return CountNoise(1 / inverse.clip(min=1 / MAX_ESTIMATED_DISPERSION), is_estimated=True)

    def compute_variance(self, counts: Floats) -> Any:
        """Near these counts. One is added, since a count of 0 leaves its mean uncertain by about 1."""
        if self.dispersion is None:
            return 0.0
        mean = np.maximum(counts, 0) + 1
        return mean + mean**2 / self.dispersion

    def compute_residuals(self, observed: Floats, predicted: Floats) -> Floats:
        """observed − predicted or, for counts, the deviance residual times the sd at `observed`."""
        if self.dispersion is None:
            return observed - predicted
        counts = np.maximum(observed, 0)
        mean = np.maximum(predicted, MIN_COUNT_MEAN)
        half_deviance = special.xlogy(counts, counts / mean)
        half_deviance = half_deviance - (counts + self.dispersion) * np.log1p(
            (counts - mean) / (mean + self.dispersion)
        )
        return np.sign(counts - mean) * np.sqrt(2 * half_deviance.clip(min=0) * self.compute_variance(counts))

    def compute_log_correction(self, observed: Floats) -> Any:
        """The log probability of `observed`, less the residuals' normal log density, up to a constant."""
        if not self.is_estimated:
            return 0.0
        size = self.dispersion
        saturated = special.gammaln(observed + size) - special.gammaln(size)
        saturated = saturated - size * np.log1p(observed / size) - observed * np.log(size + observed)
        return saturated + np.log(self.compute_variance(observed)) / 2


def parse_observations(domain: Domain, arguments: dict[str, ByOutput]) -> pd.DataFrame:
    """A column per argument, and a row per observed output, or per step of a curve that is not NaN."""
    curves = domain.curves
    if curves:
        arguments = {parameter: _select_curve(value, curves) for parameter, value in arguments.items()}
    observed = arguments["observed"]
    keys = _get_keys(observed)
    known = curves.output_names_ if curves else domain.outputs
    check_known(keys or [], known, "output")
    outputs = known if curves or keys is None else keys
    if curves and keys is None and np.size(observed) != len(known):
        raise ValueError(
            f"observed needs a value for each of the {len(known):,} steps of the curve, not "
            f"{np.size(observed):,}. Pass NaN for a step that is missing or still to come."
        )
    if not outputs or (keys is None and np.size(observed) != len(outputs)):
        raise ValueError(f"observed needs a value for each of {known}, or a dict with some of them.")
    columns = {name: _broadcast_to_outputs(name, value, outputs) for name, value in arguments.items()}
    table = pd.DataFrame(columns, outputs)
    if curves:
        table = table.dropna(subset="observed")
    if table.empty:
        raise ValueError("observed is NaN at every step. Pass a value for at least one step.")
    for parameter, values in table.items():
        for output, value in values[~np.isfinite(values)].items():
            raise ValueError(f"{parameter} must be finite, but is {value} for {output}.")
        for output, value in values[(values < 0) & (parameter != "observed")].items():
            raise ValueError(
                f"{parameter} is a standard deviation, and so not negative, but is {value:g} for {output}."
            )
    return table


def _select_curve(value: Any, curves: Curves) -> Any:
    """Unwraps a dict of the curve's name or a table of one row, and sorts a Series of steps."""
    if _get_keys(value) == [curves.name_]:
        value = value[curves.name_]
    if isinstance(value, pd.DataFrame):
        value = value.squeeze()
    if (
        isinstance(value, pd.Series)
        and len(value) == len(curves.steps_)
        and set(value.index) == set(curves.steps_)
    ):
        return value.loc[curves.steps_]
    return value


def _get_keys(value: Any) -> list[str] | None:
    """The keys of a mapping, or of a Series with a string index. None for a positional value."""
    is_labeled = isinstance(value, pd.Series) and value.index.inferred_type == "string"
    return list(value.keys()) if is_labeled or isinstance(value, Mapping) else None


def _broadcast_to_outputs(parameter: str, value: Any, outputs: list[str]) -> Floats:
    if _get_keys(value) is not None:
        check_known(value.keys(), outputs, "observed output")
        value = [value.get(name, np.nan if parameter == "observed" else 0) for name in outputs]
    try:
        numbers = pd.Series(np.ravel(value)).to_numpy(np.float64, na_value=np.nan)
        return np.broadcast_to(numbers, len(outputs))
    except (TypeError, ValueError):
        expected = f"the {len(outputs):,} outputs or steps, from {outputs[0]!r} to {outputs[-1]!r}"
        raise ValueError(f"{parameter} needs one number for each of {expected}, not {value!r}.") from None
