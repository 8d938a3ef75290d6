"""The likelihood and the implausibility of inputs, from observations and a model's forecasts."""

import numpy as np
import pandas as pd
from scipy import special

from surrogates.study.domain import Domain
from surrogates.study.observations import CountNoise, Match, compute_default_threshold
from surrogates.study.parameter_space import Floats
from surrogates.uncertainty.distribution import PredictiveDistribution
from surrogates.uncertainty.families import MAX_LOG, LogTransformed, StudentT
from surrogates.uncertainty.support import Support

# The density of a mode is a weighted sum of normal kernels, one at the quantile of each of these scores.
KERNEL_SCORES = np.linspace(-4.5, 4.5, 31)
KERNEL_WEIGHTS = special.softmax(-(KERNEL_SCORES**2) / 2)
KERNEL_BANDWIDTH = 0.6  # sd over spacing. The sum is then smooth, and 2% wider than a normal forecast.
INTEGER_SD = 0.4  # the sd at which a normal density at an integer equals that integer's probability
MIN_DUPLICATE_CORRELATION = 1 - 1e-6  # above it, one output duplicates another
MIN_SHARED_MODE_CORRELATION = 0.3  # above it, the modes of two multimodal outputs represent one event
NEAREST_RUN_COUNT = 24  # held-out runs nearest to the observation, on which the likelihood is validated
EXTREME_RUN_COUNT = 5  # whose sds say how far beyond the most extreme run a new one may lie
MAX_CANDIDATE_SITES = 512  # from which the likelihood must identify the site of each of those runs
TEMPERING_EXPONENTS = 0, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1  # of the likelihood of all outputs but the first
MIN_TEMPERING_GAIN = 2  # in log likelihood; one free parameter seldom gains this much on noise
THREE_SIGMA_LEVEL = 0.9973
MIN_POSITIVE = 1e-150


class Likelihood:
    """Observed values of some outputs, each with a normal error: observation error and discrepancy."""

    def __init__(self, domain: Domain, table: pd.DataFrame, noise: CountNoise):
        """`table` has a row for each observed output."""
        if noise.is_estimated:
            raise ValueError("Only a curve's steps can estimate the dispersion. Pass dispersion as a number.")
        self.domain = domain
        self.noise = noise
        self.default_threshold = compute_default_threshold(len(table))
        self.table = table
        self.outputs = list(table.index)
        self.observed = table["observed"].to_numpy()
        self._normal_sds = np.hypot(table["observation_error"], table["discrepancy"]).to_numpy()
        self.error_sds = np.sqrt(self._normal_sds**2 + noise.compute_variance(self.observed))
        self._supports = [domain.output_models[name].support for name in self.outputs]
        # A model file of version 1 has no held-out runs, so these defaults average the log densities.
        output_count = len(table)
        self._distinct_indices = np.arange(output_count)
        self._mode_group_sizes = np.ones(output_count)
        self._copula_matrix = np.zeros((output_count, output_count))
        self._exponents = np.full(output_count + 1, 1 / output_count)
        held_out = domain.model.held_out(self.outputs)
        extremes = [self._find_extreme(index) for index in range(output_count)]
        self._extremes, self._extreme_sds = np.transpose(extremes)
        if output_count > 1 and held_out[0] is not None:
            self._fit_dependence(pd.concat(held_out, axis=1, join="inner"))

    def forecast(self, X: pd.DataFrame) -> list[PredictiveDistribution]:
        return self.domain.forecast(X, self.outputs)

    def match(self, forecasts: list[PredictiveDistribution]) -> Match:
        arguments = zip(forecasts, self._supports, self.observed, self._normal_sds, strict=True)
        predictions, sds = np.stack([_match_mode(*output, self.noise) for output in arguments], axis=-1)
        # Where a mode has no runs its sd is huge, which is no reason to expect a value beyond every run.
        reach = np.sign(self.observed - self._extremes) * (self._extremes - predictions)
        return Match(predictions, np.fmin(sds, self._extreme_sds + reach.clip(min=0) / 3), self.observed)

    def compute_log_likelihood(self, forecasts: list[PredictiveDistribution]) -> Floats:
        return self._compute_log_terms(forecasts, self.observed[None])[0] @ self._exponents

    def _find_extreme(self, index: int) -> tuple[float, float]:
        """The run in the bounds nearest to an observation beyond all of them, and the sd at such runs.

        Both are NaN unless there is such an observation, of an output with several modes.
        """
        output = self.domain.output_models[self.outputs[index]]
        if output.mixture is None:
            return np.nan, np.nan
        sites, runs = self.domain.get_run_means(output.name)
        is_inside = self.domain.space.contains(sites)
        runs = (np.exp(runs) if output.support.log else runs)[is_inside]
        observed = self.observed[index]
        if len(runs) < NEAREST_RUN_COUNT or runs.min() <= observed <= runs.max():
            return np.nan, np.nan
        nearest_indices = np.argsort(np.abs(runs - observed))[:EXTREME_RUN_COUNT]
        (forecast,) = self.domain.forecast(sites[is_inside].iloc[nearest_indices], [output.name])
        _, sds = _match_mode(forecast, output.support, observed, self._normal_sds[index], self.noise)
        return runs[nearest_indices[0]], np.median(sds)

    def _compute_log_terms(self, forecasts: list[PredictiveDistribution], observed: Floats) -> Floats:
        """The terms of the joint log density, shaped (rows of `observed`, queries, terms).

        They are each output's marginal, then a Gaussian copula's, which accounts for correlated noise.
        """
        marginals = [
            self._compute_marginal(forecasts[j], observed[:, j], j) for j in self._distinct_indices.tolist()
        ]
        log_densities, scores = np.stack(marginals, axis=-1)
        return np.dstack([log_densities, np.sum(scores @ self._copula_matrix * scores, axis=-1)])

    def _compute_marginal(self, forecast: PredictiveDistribution, observed: Floats, index: int) -> Floats:
        """The log density and the normal score of each observed value of output `index`, at each query."""
        support = self._supports[index]
        error_sd = self.error_sds[index]
        group_size = self._mode_group_sizes[index]  # of the outputs whose modes represent the same event
        min_width = max(error_sd, INTEGER_SD if support.whole else 1e-12 * np.abs(observed).max(), 1e-50)
        per_mode = []
        for weight, mode in forecast.get_modes():
            centers = support.clip(mode.quantile(special.ndtr(KERNEL_SCORES)))
            gaps = np.diff(centers, axis=0)
            # The nearer neighbor sets the width, which preserves a point mass at a bound.
            spacing = np.minimum(np.r_[gaps[:1], gaps], np.r_[gaps, gaps[-1:]])
            widths = np.hypot(KERNEL_BANDWIDTH * spacing, min_width)
            z = (self.noise.compute_residuals(observed[:, None, None], centers) / widths).clip(-1e15, 1e15)
            min_square = np.square(z).min(axis=1)  # factored out, to avoid underflow in the tails
            density = KERNEL_WEIGHTS @ (np.exp((min_square[:, None] - z**2) / 2) / widths)
            log_density = np.log(weight ** (1 / group_size) * density + 1e-300) - min_square / 2
            per_mode.append(np.broadcast_arrays(log_density, weight, KERNEL_WEIGHTS @ special.ndtr(z)))
        log_densities, weights, cdfs = np.stack(per_mode, axis=1)
        if (
            group_size > 1
        ):  # the group already counts the mixture weight, so use the cdf within the likely mode
            weights = special.softmax(log_densities, axis=0)
        scores = special.ndtri(np.sum(weights * cdfs, axis=0).clip(0, 1))
        return np.array(
            [np.logaddexp.reduce(log_densities), scores.clip(KERNEL_SCORES[0], KERNEL_SCORES[-1])]
        )

    def _fit_dependence(self, held_out: pd.DataFrame) -> None:
        """Fits the copula to all held-out runs, and the exponents to those nearest to the observation."""
        is_log = [support.log for support in self._supports]
        runs = np.where(is_log, np.exp(held_out["run"].clip(upper=600)), held_out["run"])
        distances = np.square((runs - self.observed) / runs.std(axis=0).clip(MIN_POSITIVE)).sum(axis=1)
        nearest_indices = np.argsort(distances, kind="stable")[:NEAREST_RUN_COUNT]
        candidate_indices = pd.unique(np.r_[nearest_indices, np.arange(len(runs))[:MAX_CANDIDATE_SITES]])
        forecasts = self.forecast(self.domain.sites.iloc[held_out.index[candidate_indices]])
        residuals = (held_out["run"].to_numpy() - held_out["mean"]) / held_out["run_sd"].to_numpy()
        self._fit_copula(special.ndtri(residuals.rank() / (len(held_out) + 1)), forecasts)
        self._select_exponents(self._compute_log_terms(forecasts, runs[nearest_indices]))

    def _fit_copula(self, scores: pd.DataFrame, forecasts: list[PredictiveDistribution]) -> None:
        """Fits the copula to the residuals' normal scores, and drops outputs that duplicate another."""
        correlation = scores.corr().fillna(0).to_numpy()
        is_exact = self.error_sds == 0
        duplicates = np.outer(is_exact, is_exact) & (np.abs(correlation) > MIN_DUPLICATE_CORRELATION)
        is_distinct = ~np.triu(duplicates, 1).any(axis=0)
        self._distinct_indices = np.flatnonzero(is_distinct)
        distinct_count = is_distinct.sum()
        # Correlated multimodal outputs report one event, so its mixture weight must count only once.
        is_multimodal = is_distinct & [len(forecast.get_modes()) > 1 for forecast in forecasts]
        is_correlated = np.abs(correlation) > MIN_SHARED_MODE_CORRELATION
        self._mode_group_sizes = (is_correlated & np.outer(is_multimodal, is_multimodal)).sum(axis=1).clip(1)
        # The errors are independent, so they dilute the runs' correlation.
        sds = np.array([np.median(f.sd()[:NEAREST_RUN_COUNT]) for f in forecasts]).clip(MIN_POSITIVE)
        run_weights = sds / np.hypot(sds, self.error_sds)
        correlation = correlation * np.outer(run_weights, run_weights)
        # Shrink toward the identity: few runs of many outputs underestimate the smallest eigenvalues.
        correlation *= 1 - np.clip((distinct_count / len(scores)) ** 2, 1 - MIN_DUPLICATE_CORRELATION, 0.5)
        np.fill_diagonal(correlation, 1)
        precision = np.linalg.inv(correlation[is_distinct][:, is_distinct])
        self._copula_matrix = (np.eye(distinct_count) - precision) / 2

    def _select_exponents(self, log_terms: Floats) -> None:
        """Tempers all outputs but one, if that better identifies the site of each held-out run.

        A copula omits other forms of dependence, such as a nonlinear one. A single output cannot be
        double-counted, so one keeps the exponent 1.
        """
        identity = np.eye(len(self._distinct_indices), log_terms.shape[-1])
        candidates = np.vstack([identity.clip(exponent) for exponent in TEMPERING_EXPONENTS])
        scores = np.array([np.trace(special.log_softmax(log_terms @ row, axis=1)) for row in candidates])
        self._exponents = candidates[
            scores.argmax() if scores.max() > scores[-1] + MIN_TEMPERING_GAIN else -1
        ]


def _match_mode(
    forecast: PredictiveDistribution, support: Support, observed: float, error_sd: float, noise: CountNoise
) -> Floats:
    """The center and the sd, errors included, of the mode that is the fewest sds from `observed`."""
    error_sd = np.hypot(error_sd, INTEGER_SD * support.whole)
    candidates = []
    for weight, mode in forecast.get_modes():
        base = mode.base if isinstance(mode, LogTransformed) else mode
        center = base.mean if base is mode else np.exp(base.mean.clip(-MAX_LOG, MAX_LOG))
        sd = base.sd()
        if not isinstance(base, StudentT):
            # A third of the distance to the three-sigma quantile on the observation's side.
            sd = np.abs(np.where(observed < center, *mode.interval(THREE_SIGMA_LEVEL)) - center) / 3
        elif base is not mode:
            # Convert sd to the output's units, by the secant slope of exp between center and observed.
            sd = sd * center * special.exprel(np.log(max(observed, MIN_POSITIVE)) - np.log(center))
        center = support.clip(center)
        count_sd = np.sqrt(noise.compute_variance(np.maximum(center, observed)))
        # The sd of a rare mode shrinks, until as few of all runs lie beyond three sds as for a single mode.
        tail = (1 - THREE_SIGMA_LEVEL) / np.maximum(weight, 1 - THREE_SIGMA_LEVEL)
        shrinkage = special.ndtri(tail / 2) / special.ndtri((1 - THREE_SIGMA_LEVEL) / 2)
        sd = shrinkage * np.hypot(sd, np.hypot(error_sd, count_sd))
        candidates.append([center, sd, np.abs(center - observed) / sd.clip(MIN_POSITIVE)])
    by_mode = np.array(candidates)
    return np.take_along_axis(by_mode[:, :2], by_mode[None, :, 2:].argmin(axis=1), axis=0)[0]
