"""Proposes the candidates for an output's inputs, bounds and shape. `comparison.py` decides on each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

from surrogates.preprocessing.training_data import Runs, TrainingData
from surrogates.uncertainty.comparison import HeldOutRuns, select_best
from surrogates.uncertainty.families import Censored
from surrogates.uncertainty.mixture import ConstantComponent, Gate, MixtureOfExperts
from surrogates.uncertainty.mode_assignment import assign_modes
from surrogates.uncertainty.regression import ConditionalModel, Regression
from surrogates.uncertainty.support import MIN_RUNS, MIN_TIES, Support, find_value_type, propose_bounds

PILOT_SETTINGS = 300  # enough to show whether an input's logarithm helps
MAX_SEPARATE_LOGS = 4  # inputs; each one that is tried on its own costs a fit
MIN_SHAPE_RUNS = 30  # fewer show neither skew nor two modes
MIN_NOISE_SHARE = 1e-3  # of the output's variance. Smaller residuals are the model's errors, and not noise.
MIN_REPLICATE_SHARE = 0.05  # of the residuals' variance, for two modes to be noise
MAX_MIXTURE_DEPTH = 2  # enough for a point mass at each end and a mode between


@dataclass
class Fitter:
    """How to fit the model again, to other runs."""

    fit: Callable[[TrainingData], Regression]
    fit_mixture_part: Callable[[TrainingData, Regression], Regression]  # given the fit to all runs
    min_setting_count: int  # that its parameters need
    device: torch.device

    def pool(self, runs: Runs) -> TrainingData:
        return TrainingData.pool(runs, self.device)


def fit_with_best_input_scales(fitter: Fitter, data: TrainingData) -> tuple[TrainingData, Regression]:
    """The data, with those inputs on a logarithmic scale for which that clearly helps; and the fit to it."""
    table = data.runs.table
    names = frozenset(table.log_offsets)
    if not names:
        return data, fitter.fit(data)

    @cache
    def fit(logs: frozenset[str], setting_count: int) -> tuple[TrainingData, Regression]:
        settings = data.setting_index[data.sample_rows(setting_count).cpu().numpy()]
        runs = replace(data.runs, table=table.with_log_inputs(logs))
        sample = fitter.pool(runs[np.isin(runs.setting, settings)])
        return sample, fitter.fit(sample)

    pilot_size = min(max(PILOT_SETTINGS, fitter.min_setting_count), len(data))

    def score(logs: frozenset[str]) -> np.ndarray:
        sample, regression = fit(logs, pilot_size)
        return HeldOutRuns.from_regression(regression, sample).score(regression, Support())

    best = select_best(frozenset[str](), [names], score)
    if 1 < len(names) <= MAX_SEPARATE_LOGS:
        best = select_best(best, [best ^ {name} for name in sorted(names)], score)
    return fit(best, len(data))


def select_support(regression: Regression, held: HeldOutRuns, y: np.ndarray, declared: Support) -> Support:
    """The declared support, with the bounds that clearly help. `y` has the runs in the output's units."""
    support = find_value_type(y, declared)
    if len(y) < MIN_RUNS or not np.ptp(y):
        return support
    distribution = held.predict_distribution(regression, support)

    def score(bounded: Support) -> np.ndarray:
        return held.score_distribution(Censored(distribution, bounded.low, bounded.high), bounded)

    for end, value in propose_bounds(y, distribution[held.index]).items():
        support = select_best(support, [support.with_bounds(**{end: value})], score)
    return support


def select_distribution(
    regression: Regression, held: HeldOutRuns, support: Support, fitter: Fitter | None, depth: int = 0
) -> ConditionalModel:
    """A Student-t, the shape of the residuals or, given a `fitter`, a mixture."""
    mean, sd = held.get_mean_and_sd(regression)
    residuals = held.y - mean
    if not np.ptp(held.y) or residuals.var() <= MIN_NOISE_SHARE * held.y.var():
        return regression

    # If replicates agree far better than the residuals do, a gate would blur settings that are known well.
    data = held.data
    is_misfit = data.count.median() > 1 and data.replicate_variance < MIN_REPLICATE_SHARE * residuals.var()

    def propose() -> Iterator[ConditionalModel]:
        if len(residuals) >= MIN_SHAPE_RUNS:
            yield regression.with_empirical_shape(residuals / sd)
        if fitter and depth < MAX_MIXTURE_DEPTH and not is_misfit:
            is_upper = _propose_split(regression, held, support)
            if is_upper is not None and _can_fit_components(fitter, held, is_upper):
                yield _fit_mixture(regression, held, support, fitter, is_upper, depth)

    return select_best(regression, propose(), lambda model: held.score(model, support))


def _propose_split(regression: Regression, held: HeldOutRuns, support: Support) -> np.ndarray | None:
    """Which runs are in the upper component: a point mass at a bound is one, or else a mode is."""
    y = held.data.runs.y
    at_low, at_high = y == support.to_model_scale([[support.low], [support.high]])
    inside = y[~(at_low | at_high)]
    # Small counts tie everywhere, and not only at a bound, so there it takes most of the runs.
    if 2 * len(np.unique(inside)) >= len(inside) or 2 * len(inside) < len(y):
        if at_low.sum() >= max(MIN_TIES, at_high.sum()):
            return ~at_low
        if at_high.sum() >= MIN_TIES:
            return at_high
    return assign_modes(regression, held) if len(held.y) >= MIN_SHAPE_RUNS else None


def _can_fit_components(fitter: Fitter, held: HeldOutRuns, is_upper: np.ndarray) -> bool:
    runs = held.data.runs
    for component in runs[~is_upper], runs[is_upper]:
        if not np.isin(component.setting, held.settings).any():
            return False
        if np.ptp(component.y) and len(np.unique(component.setting)) < max(
            fitter.min_setting_count, MIN_TIES
        ):
            return False
    return True


def _fit_mixture(
    regression: Regression,
    held: HeldOutRuns,
    support: Support,
    fitter: Fitter,
    is_upper: np.ndarray,
    depth: int,
) -> MixtureOfExperts:
    data = held.data

    def fit_component(runs: Runs) -> ConditionalModel:
        if not np.ptp(runs.y):
            return ConstantComponent(support.from_model_scale(runs.y[0]))
        own_data = fitter.pool(runs)
        own = fitter.fit_mixture_part(own_data, regression)
        assert own.calibrator
        own.calibrator.is_capped = True  # where only the other component has runs, its variance could explode
        component = select_distribution(
            own, HeldOutRuns.from_regression(own, own_data), support, fitter, depth + 1
        )
        rows = torch.as_tensor(data.find_rows(own_data.setting_index), device=fitter.device)
        own.predictor.share_training_data(regression.predictor, rows)
        return component

    labels = fitter.pool(replace(data.runs, y=is_upper.astype(float)))
    gate_regression = fitter.fit_mixture_part(labels, regression)
    held_labels = HeldOutRuns.from_regression(gate_regression, labels)
    index = held_labels.index
    gate = Gate.fit(gate_regression, held_labels.x[index], held_labels.settings[index], held_labels.y)
    return MixtureOfExperts(gate, fit_component(data.runs[~is_upper]), fit_component(data.runs[is_upper]))
