"""What a table cannot settle: each caution names a cause, and what to do."""

import re

import numpy as np
import pandas as pd
from scipy import stats

from surrogates.reports.rounding import format_significant, format_values

MIN_SEEDS = 10  # fewer show too little of how much a run depends on its seed
POOR_R2 = 0.25  # well below the R² that noise as large as the signal leaves
NOISE_FLOOR_FACTOR = 1.1  # an RMSE within this factor of the noise floor leaves little to explain
MIN_DISTINCT_VALUES = 10  # that show an output's range
OUTLIER_RANGES = 10  # how many such ranges from the other values an outlier lies
FALSE_ALARM_RATE = 0.001  # of each test behind a caution
COVERAGE_TOLERANCES = {0.95: 0.1, 0.5: 0.25}  # how far the coverage in a region may be from each level
FAILURE_CODE = re.compile(r"-1|-9|-?9{3,}(\.9+)?|-99(\.9+)?")  # what programs write for a run that failed


def check_seeds(seeds: np.ndarray | None) -> list[str]:
    """A caution if few seeds serve all the runs. `seeds` has a code for each run."""
    if seeds is None or seeds.max() + 1 >= MIN_SEEDS:
        return []
    cause = f"The runs share only {seeds.max() + 1} seeds" if seeds.max() else "All runs share one seed"
    return [
        f"{cause}, so if the simulator is random, a run with a new seed may lie much further from the "
        "prediction than the scores and intervals say. Give each run its own seed."
    ]


def has_site_effect(y: np.ndarray, sites: np.ndarray, noise_floor: float) -> bool:
    """Whether sites differ by more than their replicates do: the F test of a one-way analysis of variance."""
    between_dof = len(np.unique(sites)) - 1
    within_dof = len(y) - 1 - between_dof
    if not between_dof or np.isnan(noise_floor):
        return False
    between_variance = (len(y) * y.var(0).mean() - within_dof * noise_floor**2) / between_dof
    return between_variance > stats.f.isf(FALSE_ALARM_RATE, between_dof, within_dof) * noise_floor**2


def check_failures(output: str, X: pd.DataFrame, succeeded: np.ndarray) -> list[str]:
    """A caution if failures depend on an input, by a Kolmogorov-Smirnov test on distinct settings."""
    if succeeded.all():
        return []
    regions = []
    settings = pd.util.hash_pandas_object(X, index=False, categorize=False)
    is_distinct = ~pd.MultiIndex.from_arrays([settings, succeeded]).duplicated()
    for name, column in X.items():
        if pd.to_numeric(column[succeeded], errors="coerce").notna().all():
            column = pd.to_numeric(column, errors="coerce")  # a failed run's cell may hold anything
        ranks = pd.factorize(column, sort=True)[0]
        is_counted = is_distinct & column.notna().to_numpy()
        failed = is_counted & ~succeeded
        samples = ranks[failed], ranks[is_counted & succeeded]
        if failed.any() and stats.ks_2samp(*samples, method="asymp").pvalue < FALSE_ALARM_RATE:
            regions.append(f"'{name}' is {format_values(column[failed])}")
    if not regions:
        return []
    return [
        f"The runs that failed for '{output}' are not a random sample: they lie where "
        f"{' and '.join(regions)}. Its scores leave them out, so do not rely on its predictions there."
    ]


def is_noise_limited(scores: pd.Series, noise_floor: float) -> bool:
    return scores["rmse"] < NOISE_FLOOR_FACTOR * noise_floor


def is_poor(scores: pd.Series, noise_floor: float) -> bool:
    """Whether a model explains little of what could be explained."""
    return not (scores["r2"] >= POOR_R2 or is_noise_limited(scores, noise_floor))


def check_score(output: str, scores: pd.Series, noise_floor: float, remedy: str) -> list[str]:
    if not is_poor(scores, noise_floor):
        return []
    share = max(scores["r2"], 0)
    return [
        f"No model predicts '{output}' well: the chosen one explains {share:.0%} of its variance. {remedy}"
    ]


def check_intervals(output: str, regions: pd.DataFrame) -> list[str]:
    """A caution if intervals are too wide or too narrow in one region, whatever their overall coverage."""
    critical_z = stats.norm.isf(FALSE_ALARM_RATE / len(regions))
    for level, tolerance in COVERAGE_TOLERANCES.items():
        deviations = (regions[level] - level).abs()
        # The arcsine transform stabilizes the variance of a proportion. A group is one observation.
        z = 2 * np.sqrt(regions["groups"]) * (np.arcsin(regions[level] ** 0.5) - np.arcsin(level**0.5))
        significant = deviations[(deviations > tolerance) & (z.abs() > critical_z)]
        if len(significant):
            name, region = significant.idxmax()
            coverage = regions.loc[(name, region), level]
            advice = (
                "It is too narrow, so do not rely on it" if coverage < level else "It is wider than needed"
            )
            return [
                f"Where '{name}' is {region}, the {level:.0%} interval of '{output}' held {coverage:.0%} of "
                f"the test runs. {advice} there."
            ]
    return []


def check_values(y: pd.Series, log: bool) -> list[str]:
    """A caution if an output never varies, or has a value that looks like a code for a failed run."""
    counts = y.value_counts().sort_index()
    values = counts.index.to_numpy()
    if len(values) == 1:
        value = format_significant(values[0], 6)
        return [f"'{y.name}' is {value} in every run. Check the simulator, or widen the ranges."]
    if len(values) < MIN_DISTINCT_VALUES:
        return []
    scaled = np.log(values) if log else values
    is_integer = values % 1 == 0
    for index in (0, len(values) - 1, counts.argmax()):
        others = np.delete(scaled, index)
        distance = np.abs(others - scaled[index]).min() / np.ptp(others)
        is_repeated_integer = counts.iloc[index] > 1 and is_integer[index]
        is_outlier = distance > (1 if is_repeated_integer else OUTLIER_RANGES)
        # A usual code also stands out among fractions, or as the only negative value.
        is_only_negative = index == 0 and values[0] < 0 <= values[1]
        is_distinctive = is_integer.mean() < 0.5 or is_only_negative or distance > 1
        if is_outlier or (is_distinctive and FAILURE_CODE.fullmatch(f"{values[index]:.10g}")):
            value = format_significant(values[index], 6)
            return [
                f"'{y.name}' is {value} in {counts.iloc[index]:,} of {len(y):,} runs, unlike its "
                "other values. If that marks a failed run, leave those cells empty: every score here "
                "counts them."
            ]
    return []
