"""An observed curve, which may have gaps, beside a `Curves` model's predictions."""

from functools import cached_property
from typing import Protocol

import numpy as np
import pandas as pd

from surrogates.study.domain import Domain
from surrogates.study.observations import FALSE_REJECTION_RATE, CountNoise, Match, compute_default_threshold
from surrogates.study.parameter_space import Floats

# Each step's variance gains this fraction of their mean. Steps that are nearly always constant, as after an
# epidemic, have rare residuals of many sds, which would otherwise set the threshold for all steps.
SHARED_VARIANCE = 0.1
MISMATCH_CAUTION = (
    "The observed curve has a shape that the runs do not show, so the posterior and the forecast are "
    "unreliable. Check the simulator and the bounds, or allow more observation_error or discrepancy."
)
Moments = tuple[Floats, Floats]  # a mean and a variance


class CurvePosterior(Protocol):
    points: Floats  # equally weighted, in the unit cube: the inputs, then the dispersion's prior quantile
    is_mismatched: bool  # no trajectory of the surrogate comes near the observations

    def sample_curves(self, n: int, scenario: dict, rng: np.random.Generator) -> Floats:
        """`scenario` replaces the values of some inputs after the last observed step."""


class CurveLikelihood:
    """`step_table` has a row for each observed step. `table`, for history matching, may add the total."""

    def __init__(self, domain: Domain, step_table: pd.DataFrame, noise: CountNoise):
        assert domain.curves is not None
        self.domain = domain
        self.curves = domain.curves
        self.noise = noise
        self.step_table = step_table
        self.steps = pd.Index(self.curves.output_names_).get_indexer(step_table.index)
        self.observed, errors, discrepancies = step_table.to_numpy().T
        # Independent errors of this variance bound a discrepancy of any correlation, by Cauchy and Schwarz.
        self.error_variances = errors**2 + len(step_table) * discrepancies**2
        self.table = step_table.copy()
        self._has_total = "total" in domain.outputs and len(step_table) == len(self.curves.steps_)
        if self._has_total:
            self.table.loc["total"] = [self.observed.sum(), np.linalg.norm(errors), discrepancies.sum()]

    def forecast(self, X: pd.DataFrame) -> Moments:
        """Of a new run, with a column for each row of `table`."""
        X = self.domain.complete_inputs(X)
        forecast = self.curves.forecast_by_components(X)
        mean, variance = self._select_steps(forecast.center, forecast.variance)
        if not self._has_total:
            return mean, variance
        ((total, sd),) = self.curves.model_.predict_outputs(X, ["total"], return_std=True)
        return np.c_[mean, total], np.c_[variance, sd**2]

    def match(self, forecast: Moments, observed: Floats | None = None) -> Match:
        mean, variance = forecast
        table_values, errors, discrepancies = self.table.to_numpy().T
        observed = table_values if observed is None else observed
        count_variance = self.noise.compute_variance(np.maximum(mean, observed))
        return Match(mean, np.sqrt(variance + errors**2 + discrepancies**2 + count_variance), observed)

    @cached_property
    def default_threshold(self) -> float:
        """A curve's steps are far from normal, so it is raised until it keeps nearly all held-out runs."""
        basis = self.curves.basis_
        mean, variance = self._select_steps(basis.compute_mean(basis.scores), basis.held_out_variances)
        runs = basis.curves[:, self.steps]
        if self._has_total:
            totals = self.curves.model_.held_out(["total"])[0].reindex(basis.sites)
            mean = np.c_[mean, totals["mean"]]
            variance = np.c_[variance, totals["run_sd"] ** 2]
            runs = np.c_[runs, totals["run"]]
        largest = np.nanmax(self.match((mean, variance), runs).implausibility, axis=1)
        empirical = np.quantile(largest, 1 - FALSE_REJECTION_RATE, method="higher")
        return max(compute_default_threshold(len(self.table)), float(empirical))

    def _select_steps(self, mean: Floats, variance: Floats) -> Moments:
        variance = variance[:, self.steps]
        return mean[:, self.steps], variance + SHARED_VARIANCE * variance.mean(1, keepdims=True)

    def encode_points(self, points: Floats, scenario: dict | None = None) -> tuple[Floats, Floats]:
        """The scaled inputs and the predicted scores at points of the unit cube, on any leading axes."""
        unit = points.reshape(-1, points.shape[-1])[:, : len(self.domain.space)]
        X = self.domain.complete_inputs(self.domain.space.from_unit(unit))
        X = X.assign(**scenario or {})
        x = self.curves.inputs_.scale(X)
        scores = self.curves.predict_scores(X)
        return x.reshape(*points.shape[:-1], -1), scores.reshape(*points.shape[:-1], -1)
