"""Sequential design and Bayesian optimization: where to run a simulator next."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import special
from scipy.constants import golden
from scipy.spatial import KDTree, distance
from sklearn.ensemble import ExtraTreesRegressor

from surrogates.checks import check_count, check_known
from surrogates.io.run_file import ERROR, SEED
from surrogates.preprocessing.duplicates import may_be_rounded_copies
from surrogates.preprocessing.validation import convert_to_pandas
from surrogates.progress import track_progress
from surrogates.study.calibrate import Calibration, resolve_bounds
from surrogates.study.design import design
from surrogates.study.differential_evolution import minimize_cost
from surrogates.study.domain import Domain
from surrogates.study.parameter_space import Bounds, Floats, ParameterSpace, create_rng, sample_sobol
from surrogates.study.penalties import drop_penalties
from surrogates.study.smc import INFEASIBLE_PENALTY
from surrogates.uncertainty.support import Support, parse_range

GOAL_SIGNS = {"explore": 0, "minimize": 1, "maximize": -1}
DEFAULT_FEASIBILITY = 0.5
MAX_BATCH_SIZE = 2000
CANDIDATE_COUNT = 8192
GLOBAL_START_COUNT = 512  # of the acquisition's optimization, over the whole space
LOCAL_START_COUNT = 128  # likewise, around the incumbent
SHORTLIST_SIZE = 96  # candidates whose error reduction is computed, for each run of a batch
MAX_INFEASIBILITY = 20  # a negative log probability, above which the probabilities mostly reflect the sd
MAX_DUPLICATE_DISTANCE = 1e-14  # squared, in the unit cube
MIN_DISTANCE = 1e-20  # squared
NEIGHBOR_TOLERANCE = 0.1  # per input: the relative error of the approximate nearest-neighbor search
MIN_SD_FACTOR = 0.1  # by which the expected improvement scales the sd
MAX_FAILURE_PROBABILITY = 0.1  # above it, a candidate is penalized
MIN_NOISE_FRACTION = 1e-3  # of an output's variance, for a replicate to be informative
MIN_TAIL_PROBABILITY = 1e-3  # of an input's distribution, in the acquisition's optimization
RowFunction = Callable[[pd.DataFrame], Floats]  # a value per row


def suggest(
    model: Any,
    bounds: Bounds | None = None,
    n: int = 10,
    within: Calibration | None = None,
    goal: str = "explore",
    output: str | None = None,
    seed: int = 0,
    constraints: Mapping[str, tuple[float | None, float | None]] | None = None,
    tried: Any = None,
    feasibility: float = DEFAULT_FEASIBILITY,
) -> pd.DataFrame:
    """`n` new runs to make next, the most useful first, as a design for `simulate`.

    The `goal` "explore" reduces the model's error in all outputs, or in the one named. "minimize" and
    "maximize" follow the expected improvement in `output`. `within` restricts the runs to a calibration's
    non-implausible region. `constraints` maps outputs to limits (low, high) on their means, with None for no
    limit. Each run meets them all with a probability of at least `feasibility`; an optimizer's first run is
    exempt unless that is above 0.5. `tried` is the run history: no run is repeated, and regions where runs
    failed, or returned a penalty value, are avoided.
    """
    check_count("n", n, maximum=MAX_BATCH_SIZE)
    check_known([goal], list(GOAL_SIGNS), "goal")
    if not (isinstance(feasibility, Real) and 0 < feasibility < 1):
        raise ValueError(
            f"feasibility must be a probability between 0 and 1, such as 0.9, not {feasibility!r}."
        )
    sign = GOAL_SIGNS[goal]
    domain = Domain(model, resolve_bounds(bounds, within))
    limits = _parse_constraints({} if constraints is None else constraints, domain.outputs)
    outputs = domain.outputs if output is None else [output]
    check_known(outputs, domain.outputs, "output")
    if domain.curves and (sign or limits):
        raise ValueError(
            "goal and constraints need a scalar output, not a curve. Fit a model to one, such as its peak."
        )
    if sign:
        outputs = [name for name in outputs if name not in limits] or outputs
        if len(outputs) > 1:
            raise ValueError(f"Name the output to {goal}: one of {outputs}.")
    surrogate, penalized = drop_penalties(domain, outputs[0], sign, list(limits))
    feasible_set = _FeasibleSet(surrogate, limits, feasibility)
    past_points, predict_risk = _fit_failure_model(domain, tried, penalized)
    # Seed by the run count, since the previous round's candidates include the runs that it suggested.
    rng = create_rng(seed, len(past_points))
    candidate_count = GLOBAL_START_COUNT if sign and n == 1 else CANDIDATE_COUNT
    candidates = _generate_candidates(domain.space, within, candidate_count, rng)
    tree = KDTree(past_points)
    if sign:
        log_acquisition, incumbent = _build_acquisition(feasible_set, outputs[0], sign, within, candidates)

        def compute_cost(X: pd.DataFrame) -> Floats:
            # The next fit would drop a near duplicate, which would then be suggested in every round.
            allowed = ~may_be_rounded_copies(tree, domain.encode(X))
            if within:
                allowed &= within.contains(X)
            violation = np.where(allowed, predict_risk(X), 1)
            if feasibility > DEFAULT_FEASIBILITY:
                shortfall = feasible_set.compute_shortfall(X)
                violation += shortfall / (1 + shortfall)
            return INFEASIBLE_PENALTY * violation - log_acquisition(X)

        candidates = _rank_with_optimum(compute_cost, domain.space, candidates, incumbent, rng)
    points = domain.encode(candidates)
    # Squared distances to the nearest run. The exact search is slow in high dimensions.
    distances = tree.query(points, eps=points.shape[1] * NEIGHBOR_TOLERANCE)[0] ** 2 + MIN_DISTANCE
    is_new = distances > MAX_DUPLICATE_DISTANCE
    if is_new.sum() < n:
        n = _limit_batch_size(domain, candidates, is_new.sum(), n)
    infeasibility = _compute_infeasibility(feasible_set, candidates, is_new, n)
    # The last two terms are each below 1, so every new candidate ranks before every duplicate.
    penalties = np.where(is_new, 0, 3) + predict_risk(candidates) + infeasibility / (1 + infeasibility)
    eligible = penalties <= np.sort(penalties)[n - 1]
    if sign:
        # By default, the acquisition's optimum is eligible even if it is probably infeasible.
        eligible[0] |= is_new[0] and feasibility <= DEFAULT_FEASIBILITY
        indices = _select_separated(points[eligible], distances[eligible], n)
    else:
        moments = [_predict_mean_and_error(domain, name, candidates[eligible]) for name in outputs]
        mean, sd = np.stack(moments, -1)
        errors = np.sum(sd**2 / (mean.var(axis=0) + np.mean(sd**2, axis=0)), axis=1) + 1e-100
        indices = _select_by_error_reduction(points[eligible], distances[eligible], errors, n, rng)
    return candidates[eligible].iloc[indices].reset_index(drop=True)


def _generate_candidates(
    space: ParameterSpace, within: Calibration | None, n: int, rng: Generator
) -> pd.DataFrame:
    """About n distinct points, or all points of a small discrete space."""
    size = math.prod(float(parameter.count) for parameter in space.inputs.values())
    if size <= CANDIDATE_COUNT:
        table = design(space.bounds, int(size), "grid")
    else:
        table = space.from_unit(sample_sobol(n, len(space), rng))
    if within:
        table = pd.concat([table[within.contains(table)], within.samples[:n][list(space.inputs)]])
    table = table[space.contains(table)].drop_duplicates()
    if table.empty:
        raise ValueError("No point in the bounds lies in the non-implausible region of `within`.")
    return table


def _parse_constraints(constraints: Any, outputs: list[str]) -> dict[str, Support]:
    if not isinstance(constraints, Mapping):
        raise TypeError(f'constraints must be a dict like {{"cost": (None, 30)}}, not {constraints!r}.')
    check_known(constraints, outputs, "output")
    return {name: parse_range(pair, f"The limits of {name!r}") for name, pair in constraints.items()}


def _fit_failure_model(domain: Domain, tried: Any, penalized: pd.DataFrame) -> tuple[Floats, RowFunction]:
    """All past runs, encoded; and a function for the failure probability above MAX_FAILURE_PROBABILITY."""
    points = domain.encode(domain.sites)
    failed = np.zeros(len(domain.sites))
    tried = None if tried is None else convert_to_pandas(tried)
    if tried is not None and len(tried):
        results = domain.check_columns(tried, "tried").drop(
            columns=[*domain.names, SEED, ERROR], errors="ignore"
        )
        output_columns = [name for name in domain.outputs if name in results] or list(results)
        has_nan = results[output_columns].isna().any(axis=1)
        has_error = tried[ERROR].astype("string").fillna("") != "" if ERROR in tried else False
        points = np.vstack([points, domain.encode(tried)])
        failed = np.append(failed, has_nan | has_error)
    if len(penalized):
        distances = KDTree(domain.encode(penalized)).query(points)[0]
        failed = np.maximum(failed, distances**2 <= MAX_DUPLICATE_DISTANCE)
    if not failed.any():
        return points, lambda X: np.zeros(len(X))
    # Random splits interpolate the probability between successful and failed runs, along the relevant inputs.
    trees = ExtraTreesRegressor(50, random_state=0).fit(points, failed.astype(float))
    return points, lambda X: (trees.predict(domain.encode(X)) - MAX_FAILURE_PROBABILITY).clip(0)


def _predict_mean_and_error(domain: Domain, output: str, X: pd.DataFrame) -> tuple[Floats, Floats]:
    """The output's mean and the sd of that estimate; for a log model, those of the mean's logarithm."""
    if output in domain.model.log_outputs_:
        mean, sd = domain.predict_log_mean(X, output)
    else:
        (forecast,) = domain.forecast(X, [output])
        mean = forecast.mean
        sd = forecast.sd(include_noise=False)
    return mean, sd.clip(1e-150)


def compute_log_interval_probability(low: Floats, high: Floats) -> Floats:
    """log(Φ(high) − Φ(low)), with the interval reflected into the lower tail, where Φ does not round to 1."""
    log_upper = special.log_ndtr(np.minimum(high, -low).clip(-1e15))
    log_lower = special.log_ndtr(np.minimum(low, -high))
    return log_upper + np.log(np.maximum(-np.expm1(np.minimum(log_lower - log_upper, 0)), 1e-300))


@dataclass
class _FeasibleSet:
    """The inputs at which the outputs' means are within `limits` with at least `min_probability`."""

    domain: Domain
    limits: dict[str, Support]
    min_probability: float

    def compute_log_probability(self, X: pd.DataFrame, constant_sd: bool = False) -> Floats:
        """The outputs' errors are taken as normal and independent."""
        total = np.zeros(len(X))
        for name, limit in self.limits.items():
            support = self.domain.output_models[name].support
            mean, sd = _predict_mean_and_error(self.domain, name, X)
            if support.log:  # the objective's estimate needs a GP and lognormal noise; this one does not
                mean = np.log(self.domain.predict_mean(X, name))
            sd = (sd.max() if constant_sd else sd) * np.sqrt(self.domain.estimate_error_share(name))
            low, high = support.to_model_scale([limit.low, limit.high])
            total += compute_log_interval_probability((low - mean) / sd, (high - mean) / sd)
        return total

    def compute_shortfall(self, X: pd.DataFrame) -> Floats:
        """How far each row's log probability is below that of `min_probability`."""
        return (np.log(self.min_probability) - self.compute_log_probability(X)).clip(0)


def _compute_infeasibility(feasible_set: _FeasibleSet, X: pd.DataFrame, is_new: Any, n: int) -> Floats:
    """Each row's shortfall. Warns if a batch of `n` has to include rows that fall short."""
    shortfall = feasible_set.compute_shortfall(X)
    feasible_count = np.sum(shortfall[is_new] == 0)
    if feasible_count < min(n, is_new.sum()):
        subject = f"Only {feasible_count} of the {n} runs are" if feasible_count else "No run is"
        warnings.warn(
            f"{subject} likely to meet the constraints, at feasibility={feasible_set.min_probability}. "
            "The batch is filled with the runs of highest probability.",
            stacklevel=3,
        )
    if shortfall.min() > MAX_INFEASIBILITY:
        return -feasible_set.compute_log_probability(X, constant_sd=True)
    return shortfall


def _limit_batch_size(domain: Domain, candidates: pd.DataFrame, new_count: int, n: int) -> int:
    """The batch size when fewer than `n` candidates are new. Only noisy runs are replicated."""
    _, noise_variances = domain.estimate_variances(candidates)
    is_noisy = (noise_variances > MIN_NOISE_FRACTION * domain.predict(candidates).var(ddof=0)).any()
    count = len(candidates)
    if not is_noisy and not new_count:
        raise ValueError(f"All {count} points in the bounds have already been run. Widen the bounds.")
    cause = f"n is {n}, but only {new_count} of the {count} points in the bounds have not been run."
    effect = (
        "The rest are replicates, since the runs are noisy." if is_noisy else "The batch holds only those."
    )
    warnings.warn(f"{cause} {effect}", stacklevel=3)
    return min(n, count) if is_noisy else new_count


def _select_by_error_reduction(
    points: Floats, distances: Floats, errors: Floats, n: int, rng: Generator
) -> list[int]:
    """Greedily selects the point that most reduces the error, summed over all candidates.

    The error is assumed proportional to the squared distance to the nearest run, which needs no refit.
    Weighting it by that distance again favors unsampled regions, which may contain undetected features.
    """
    slopes = errors / distances
    selected: list[int] = []
    for _ in track_progress(range(n), "Choosing runs"):
        weights = slopes * distances**2
        weights[selected] = 0
        shortlist = rng.choice(len(points), SHORTLIST_SIZE, p=weights / weights.sum())
        new_distances = distance.cdist(points[shortlist], points, "sqeuclidean") + MIN_DISTANCE
        new_distances = np.minimum(new_distances, distances)
        best_index = np.argmin(new_distances @ (weights / distances))
        selected.append(shortlist[best_index])
        distances = new_distances[best_index]
    return selected


def _select_separated(points: Floats, distances: Floats, n: int) -> list[int]:
    """Greedily selects the first point that is half the median distance from the batch; duplicates last."""
    batch_distances = np.where(distances > MAX_DUPLICATE_DISTANCE, np.inf, 0)
    min_separation = np.median(distances) / 4  # the distances are squared
    selected = []
    for _ in range(n):
        index = int(np.argmax(batch_distances >= min(min_separation, batch_distances.max() / 2)))
        selected.append(index)
        batch_distances = np.minimum(batch_distances, np.square(points - points[index]).sum(axis=1))
        batch_distances[index] = -1
    return selected


def compute_log_expected_improvement(gain: Floats, sd: Floats) -> Floats:
    """log E[max(0, gain + sd Z)], as probability of improvement times its mean, which avoids underflow."""
    z = np.maximum(gain / sd, -1e15)
    clipped = np.maximum(z, -1e6)  # below this the sum cancels, and the probability alone keeps the order
    conditional_mean = sd * (clipped + np.sqrt(2 / np.pi) / special.erfcx(-clipped / np.sqrt(2)))
    return special.log_ndtr(z) + np.log(conditional_mean)


def _build_acquisition(
    feasible_set: _FeasibleSet, output: str, sign: int, within: Any, candidates: pd.DataFrame
) -> tuple[RowFunction, pd.DataFrame]:
    """The log of the constrained expected improvement (Gardner et al., 2014), and the incumbent.

    The incumbent is the run with the best prediction, since the best observed output is biased by noise.
    """
    domain = feasible_set.domain
    sites = domain.sites
    min_probability = max(feasible_set.min_probability, DEFAULT_FEASIBILITY)
    is_feasible = feasible_set.compute_log_probability(sites) >= np.log(min_probability)
    is_inside = domain.space.contains(sites) & (within.contains(sites) if within else True)
    order = np.lexsort([sign * domain.predict(sites, [output])[output], ~is_inside, ~is_feasible])
    incumbent = sites.iloc[order[:1]]
    means, sds = _predict_mean_and_error(
        domain, output, pd.concat([incumbent, candidates[:GLOBAL_START_COUNT]])
    )
    # Calibrated sds cause too much exploration. So each round scales them by a factor between the model's
    # relative error and 1, and a poor model always explores. Multiples of the golden ratio cover that range
    # evenly for any batch size.
    relative_error = np.median(sds) / max(means.std(), 1e-150)
    sd_factor = np.clip(relative_error, MIN_SD_FACTOR, 1) ** (len(sites) * golden % 1)

    def compute_log_acquisition(X: pd.DataFrame) -> Floats:
        mean, sd = _predict_mean_and_error(domain, output, X)
        log_improvement = compute_log_expected_improvement(sign * (means[0] - mean), sd_factor * sd)
        # Until a run is feasible, maximize only the feasibility.
        return feasible_set.compute_log_probability(X) + (log_improvement if is_feasible.any() else 0)

    return compute_log_acquisition, incumbent


def _rank_with_optimum(
    cost: RowFunction,
    space: ParameterSpace,
    candidates: pd.DataFrame,
    incumbent: pd.DataFrame,
    rng: Generator,
) -> pd.DataFrame:
    """The minimum of `cost`, often nearer the incumbent than any candidate; then the candidates by cost."""
    step_sizes = np.geomspace(1e-4, 0.2, LOCAL_START_COUNT)[:, None]
    offsets = rng.normal(size=(LOCAL_START_COUNT, len(space))) * step_sizes
    margin = np.where([name in space.distributions for name in space.inputs], MIN_TAIL_PROBABILITY, 0)
    starts = np.r_[space.to_unit(candidates), (space.to_unit(incumbent) + offsets).clip(margin, 1 - margin)]
    costs = cost(space.from_unit(starts))
    optimum = minimize_cost(lambda unit: cost(space.from_unit(unit)), starts, costs, rng, margin)
    ranked = candidates.iloc[costs[: len(candidates)].argsort()]
    return pd.concat([space.from_unit(optimum), ranked]).drop_duplicates()
