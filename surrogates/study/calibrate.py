"""Bayesian calibration and history matching: the inputs that could have produced an observation."""

import warnings
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special
from scipy.spatial.distance import cdist

from surrogates.checks import check_count
from surrogates.numerics.parallel import apply_torch_settings, run_on_one_thread
from surrogates.reports.calibration import CalibrationReportMixin
from surrogates.reports.rounding import format_significant
from surrogates.study.curve_likelihood import MISMATCH_CAUTION, CurveLikelihood, CurvePosterior
from surrogates.study.differential_evolution import minimize_cost
from surrogates.study.domain import Domain, find_output_cautions
from surrogates.study.gaussian_posterior import GaussianPosterior
from surrogates.study.likelihood import Likelihood
from surrogates.study.observations import ByOutput, CountNoise, Match, parse_observations
from surrogates.study.parameter_space import Bounds, Floats, create_rng, sample_sobol
from surrogates.study.particle_filter import ParticlePosterior
from surrogates.study.scenarios import check_scenario
from surrogates.study.smc import (
    HARD_CONSTRAINT_BETA,
    INFEASIBLE_PENALTY,
    CostFunction,
    resample_indices,
    sample_tempered,
)

PRIOR_SAMPLE_SIZE = 2**14
CURVE_PRIOR_SAMPLE_SIZE = 2**12  # it serves only the region
POSTERIOR_SAMPLE_SIZE = 4000
SUBSAMPLE_SIZE = 512  # for the cautions, and for the search for `best`


def calibrate(
    model: Any,
    observed: ByOutput,
    discrepancy: ByOutput = 0.0,
    observation_error: ByOutput = 0.0,
    bounds: Bounds | None = None,
    within: "Calibration | None" = None,
    seed: int = 0,
    threshold: float | None = None,
    likelihood: str = "normal",
    dispersion: float | None = None,
) -> "Calibration":
    """The posterior of the inputs, with `bounds` as their prior, and the non-implausible region.

    `observed` maps some of the model's outputs to a value each. `discrepancy` (between simulator and
    reality) and `observation_error` are standard deviations: one for all outputs, or one each. `within`
    is an earlier wave, whose exclusions still hold. `bounds` defaults to its bounds or the training ranges.
    An implausibility above `threshold` rules an input out: by default 3, or more for many outputs.

    For a `Curves` model, `observed` has a value for each step, with NaN where there is none. With
    `likelihood="poisson"` or `"negative_binomial"`, the observations are counts whose mean μ is the
    simulator's value. The latter's variance is μ + μ² / `dispersion`, which a curve can estimate.
    """
    if threshold is not None and not (isinstance(threshold, Real) and 0 < threshold < np.inf):
        raise ValueError(f"threshold must be a positive number of sds, such as 3, not {threshold!r}.")
    # Copy the model, so that refitting it for the next wave does not change this one.
    domain = Domain(copy(model), resolve_bounds(bounds, within))
    arguments = {"observed": observed, "observation_error": observation_error, "discrepancy": discrepancy}
    table = parse_observations(domain, arguments)
    noise = CountNoise.parse(likelihood, dispersion, table["observed"])
    likelihood_class = CurveLikelihood if domain.curves else Likelihood
    result = Calibration(likelihood_class(domain, table, noise), within, threshold, seed)
    result.notes = [] if within else domain.collect_notes()
    if result.samples.empty:
        warnings.warn(result.summary, stacklevel=2)
    return result


def resolve_bounds(bounds: Bounds | None, within: Any) -> Bounds | None:
    """Validates `within`, and returns `bounds` or, by default, the bounds of `within`."""
    if within is not None and not isinstance(within, Calibration):
        raise TypeError(f"within must be a result of calibrate, not {type(within).__name__}.")
    if within is not None and within.samples.empty:
        raise ValueError(
            "within ruled everything out: its non-implausible region is empty (share=0). "
            "Widen its bounds, or increase its discrepancy."
        )
    return within.domain.space.bounds if bounds is None and within else bounds


class Calibration(CalibrationReportMixin):
    """The result of `calibrate`.

    `posterior` holds equally weighted draws of the inputs, and `best` is the maximum a posteriori estimate.
    `samples` are draws from the prior within the non-implausible region, whose prior probability is `share`.
    `table` has, for each output or observed step, the prediction at `best` and the fraction of the prior that
    it rules out. `dispersion` is that of a negative binomial likelihood: as given, or its posterior median.
    """

    notes: list[str]
    level = 0.9  # of the posterior intervals

    def __init__(self, likelihood: Any, within: Self | None, threshold: float | None, seed: int):
        self._likelihood = likelihood
        self.domain = likelihood.domain
        self.within = within
        self.wave: int = within.wave + 1 if within else 1
        space = self.domain.space
        is_curve = self.domain.curves is not None
        rng = create_rng(seed)

        # 1. A curve's posterior comes first, since the region depends on the dispersion that it estimates.
        self._curve_posterior = self._sample_curve_posterior(rng) if is_curve else None
        likelihood = self._likelihood
        self.dispersion: float | None = None if likelihood.noise.is_poisson else likelihood.noise.dispersion
        self.threshold: float = threshold or likelihood.default_threshold

        # 2. The non-implausible region.
        prior_size = CURVE_PRIOR_SAMPLE_SIZE if is_curve else PRIOR_SAMPLE_SIZE
        prior_points = sample_sobol(prior_size, len(space), rng)
        prior_sample = space.from_unit(prior_points)
        forecasts = likelihood.forecast(prior_sample)
        prior_match = likelihood.match(forecasts)
        self._scales = (prior_match.prediction.std(axis=0) + np.median(prior_match.sd, axis=0)).clip(1e-150)
        cost = self._map_to_unit_cube(self._compute_violation)
        initial = (prior_points, self._compute_violation(prior_sample, prior_match))
        points, weights, self.share = sample_tempered(cost, initial, HARD_CONSTRAINT_BETA, rng, is_curve)
        self.samples = space.from_unit(points[weights > 0.5] if self.share else points[:0])

        # 3. The posterior and the best match or, if the region is empty, the closest prediction.
        if self.share and self._curve_posterior:
            points = self._curve_posterior.points[:, : len(space)]
            best = space.from_unit(_find_densest_point(points))
        else:
            if self.share:
                cost = self._map_to_unit_cube(self._compute_posterior_cost)
                initial = (prior_points, self._compute_posterior_cost(prior_sample, forecasts))
                points, weights, _ = sample_tempered(cost, initial, 1, rng)
            points = points[resample_indices(weights, POSTERIOR_SAMPLE_SIZE, rng)]
            cost = self._map_to_unit_cube(self._compute_best_match_cost)
            population = points[:SUBSAMPLE_SIZE]
            if not self.share:  # the sampler ends where the sd is large, which may be far from the closest
                population = np.r_[population, prior_points[:SUBSAMPLE_SIZE]]
            best = space.from_unit(minimize_cost(cost, population, cost(population), rng))
        self.posterior = space.from_unit(points if self.share else points[:0])
        self.best: dict[str, Any] = best.to_dict("records")[0]

        self.table = self._build_table(best, prior_match.implausibility > self.threshold)
        self.cautions = self._find_cautions(prior_sample[:SUBSAMPLE_SIZE])
        self.excluded_by = self._find_excluding_wave(within, seed) if within and not self.share else None

    def sample_curves(self, n: int, inputs: Mapping[str, Any] | None = None, seed: int = 0) -> np.ndarray:
        """The posterior predictive: n of the simulator's trajectories, given the observed steps, as rows.

        `inputs` sets inputs that act only after the last observed step. Calls with the same `n` and `seed`
        are paired row by row, so their difference is the effect of those inputs.
        """
        if self._curve_posterior is None:
            raise TypeError(
                "sample_curves needs a calibration of a Curves model. Use model.forecast(posterior)."
            )
        if not self.share:
            raise ValueError(f"There is no posterior to draw from. {self.summary}")
        check_count("n", n)
        scenario = {} if inputs is None else inputs
        check_scenario(self._likelihood, scenario)
        sample = partial(self._curve_posterior.sample_curves, n, dict(scenario), create_rng(seed))
        with apply_torch_settings():
            return run_on_one_thread(sample)

    def implausibility(self, X: pd.DataFrame) -> pd.DataFrame:
        """For each row and observed output, |prediction - observation| in standard deviations."""
        return pd.DataFrame(self._match(X).implausibility, X.index, self.table.index)

    def contains(self, X: pd.DataFrame) -> np.ndarray:
        """Whether each row lies in the bounds and is not ruled out, by this wave or an earlier one."""
        return (self._compute_violation(X) == 0) & self.domain.space.contains(X)

    def intervals(self, level: float = level) -> pd.DataFrame:
        """For each numeric input, the posterior median and the central credible interval."""
        probabilities = [(1 - level) / 2, 0.5, (1 + level) / 2]
        table = self.posterior.select_dtypes("number").quantile(probabilities, interpolation="nearest")
        return table.T.set_axis(["low", "median", "high"], axis=1).rename_axis("input")

    @property
    def summary(self) -> str:
        varied = [name for name, parameter in self.domain.space.inputs.items() if parameter.count > 1]
        estimates = list(self._format_estimates().loc[varied or self.domain.names].itertuples())
        best = ", ".join(f"{name} = {value}" for name, value, _ in estimates)
        intervals = "; ".join(f"{name} {interval}" for name, _, interval in estimates)
        if self.share:
            return " ".join(
                [
                    f"{self.level:.0%} posterior intervals: {intervals}. The best match is {best}.",
                    *self._describe_modes(),
                    f"{format_significant(100 * self.share)}% of the input space is not ruled out.",
                ]
            )
        if self.excluded_by:
            return (
                f"Everything is ruled out. Some inputs match these observations, but wave {self.excluded_by} "
                "excludes them. Check that the waves' observations agree, or allow more discrepancy."
            )
        implausibility = self.table["best_implausibility"]
        return (
            f"Everything is ruled out. The closest prediction is at {best}, where {implausibility.idxmax()} "
            f"is still {format_significant(implausibility.max())} standard deviations off. The bounds are "
            "too narrow, or the discrepancy or observation error too small, or the simulator cannot produce "
            "these observations together."
        )

    def __repr__(self) -> str:
        lines = dict.fromkeys([*self.cautions, self.summary, *self.notes])
        return "\n".join([*lines, self._format_matches().to_string(index=False)])

    def _map_to_unit_cube(self, function: Callable[[pd.DataFrame], Floats]) -> CostFunction:
        return lambda unit: function(self.domain.space.from_unit(unit))

    def _match(self, X: pd.DataFrame) -> Match:
        return self._likelihood.match(self._likelihood.forecast(X))

    def _sample_curve_posterior(self, rng: np.random.Generator) -> CurvePosterior:
        """Also fixes an estimated dispersion at its posterior median, for history matching."""
        likelihood = self._likelihood
        sampler: Any = ParticlePosterior if likelihood.curves.transitions_ else GaussianPosterior
        constraint = self._map_to_unit_cube(self._compute_earlier_violation)
        with apply_torch_settings():
            posterior = run_on_one_thread(
                partial(sampler, likelihood, constraint, POSTERIOR_SAMPLE_SIZE, rng)
            )
        if likelihood.noise.is_estimated:
            dispersion = likelihood.noise.from_unit(np.median(posterior.points[:, -1])).dispersion
            self._likelihood = CurveLikelihood(
                self.domain, likelihood.step_table, CountNoise(float(dispersion))
            )
        return posterior

    def _compute_violation(
        self, X: pd.DataFrame, match: Match | None = None, threshold: float | None = None
    ) -> Floats:
        """Each row's distance from the non-implausible region of this and earlier waves; 0 inside it.

        It uses a fixed scale per output, because minimizing the implausibility would favor a large sd.
        """
        match = match or self._match(X)
        threshold = self.threshold if threshold is None else threshold
        excess = (match.implausibility - threshold).clip(0)
        violations = excess * (match.sd / self._scales).clip(1e-12)
        return np.log1p(violations).sum(axis=1) + self._compute_earlier_violation(X)

    def _compute_earlier_violation(self, X: pd.DataFrame) -> Floats:
        if self.within is None:
            return np.zeros(len(X))
        return self.within._compute_violation(X) + self.within.domain.space.compute_violation(X).clip(0)

    def _compute_posterior_cost(self, X: pd.DataFrame, forecasts: list | None = None) -> Floats:
        """The negative log likelihood. Earlier waves only constrain it, since they may share observations."""
        log_likelihood = self._likelihood.compute_log_likelihood(forecasts or self._likelihood.forecast(X))
        return INFEASIBLE_PENALTY * self._compute_earlier_violation(X) - log_likelihood

    def _compute_best_match_cost(self, X: pd.DataFrame) -> Floats:
        """The negative log posterior or, if the region is empty, the distance from the observations."""
        if self.share:
            return self._compute_posterior_cost(X) - self.domain.space.compute_log_density(X)
        return self._compute_violation(X, threshold=0)

    def _build_table(self, best: pd.DataFrame, is_implausible: np.ndarray) -> pd.DataFrame:
        """`is_implausible` has a row per prior draw and a column per output."""
        match = self._match(best)
        table = self._likelihood.table.rename_axis("output")
        table["best_prediction"] = match.prediction[0]
        table["best_sd"] = match.sd[0]
        table["best_implausibility"] = match.implausibility[0]
        table["rules_out"] = is_implausible.mean(axis=0)
        has_one_cause = is_implausible.sum(axis=1, keepdims=True) == 1
        table["rules_out_alone"] = (is_implausible & has_one_cause).mean(axis=0)
        return table

    def _find_cautions(self, sample: pd.DataFrame) -> list[str]:
        queries = sample if self.within is None else self.within.samples[: len(sample)]
        cautions = self.domain.find_cautions(queries)
        if self._curve_posterior:
            return cautions + [MISMATCH_CAUTION] * self._curve_posterior.is_mismatched
        means = self.domain.predict(sample)
        error_variances, _ = self.domain.estimate_variances(sample)
        relative_errors = np.sqrt(error_variances.mean(axis=0)) / means.std().clip(1e-150)
        for output in self.table.index:
            varies = means[output].std() > 1e-14 * means[output].abs().max() + 1e-100
            cautions += find_output_cautions(output, varies, min(relative_errors[output], 1))
        return cautions

    def _find_excluding_wave(self, wave: Self, seed: int) -> int | None:
        """The first earlier wave that rules out the whole region that this wave alone would keep."""
        matches = Calibration(self._likelihood, None, self.threshold, seed).samples
        while len(matches) and wave.within and not wave.within.contains(matches).any():
            wave = wave.within
        return wave.wave if len(matches) else None


def _find_densest_point(points: Floats) -> Floats:
    """Among the first points, the mode of a kernel density estimate on the probit scale, as one row."""
    probits = special.ndtri(points.clip(1e-12, 1 - 1e-12))
    distances = cdist(probits[:SUBSAMPLE_SIZE], probits, "seuclidean", V=probits.var(0).clip(1e-300))
    return points[[np.exp(-(distances**2) / 2).sum(1).argmax()]]
