"""From held-out predictions to errors with error bars."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from surrogates import metrics

LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
TERCILES = ["low", "middling", "high"]
CONSTANT = "Constant"


class HeldOut(NamedTuple):
    """One model's predictions of one output, for runs that it was not fitted on."""

    mean: np.ndarray
    coverage: np.ndarray  # for each run and level, the share of the run that lies in the interval
    crps: np.ndarray
    seconds: float
    error: str = ""

    def concatenate(self, other: "HeldOut") -> "HeldOut":
        """With another fold's predictions after these. A model that fails in one fold has failed."""
        seconds = self.seconds + other.seconds
        if self.error or other.error:
            return self._replace(seconds=seconds, error=self.error or other.error)
        return HeldOut(
            mean=np.concatenate([self.mean, other.mean]),
            coverage=np.concatenate([self.coverage, other.coverage]),
            crps=np.concatenate([self.crps, other.crps]),
            seconds=seconds,
        )


def average_steps(values: np.ndarray) -> np.ndarray:
    """For each run, the mean over a curve's steps."""
    return values.mean(1) if values.ndim > 1 else values


def compute_coverage(below: np.ndarray, above: np.ndarray, level: float) -> np.ndarray:
    """The share of each run in the central interval, from the predicted probabilities `below` and `above` it.

    A run on a point mass, as a count is, has its rank spread evenly over that mass: the non-randomized
    probability integral transform. Counting it whole would make intervals of counts seem too wide.
    """
    tail = (1 - level) / 2
    mass = np.maximum(1 - below - above, 1e-12)
    return 1 - np.clip((tail - below) / mass, 0, 1) - np.clip((tail - above) / mass, 0, 1)


def _compute_standard_error(values: np.ndarray, groups: np.ndarray) -> float:
    """The cluster-robust standard error of the mean of `values`."""
    totals = np.bincount(groups, values - values.mean())
    return float(np.sqrt(totals @ totals * len(totals) / (len(totals) - 1)) / len(values))


def score_models(
    actual: np.ndarray, groups: np.ndarray, held_out: dict[str, HeldOut], log: bool = False
) -> pd.DataFrame:
    """A row per model. `difference` is its RMSE less the leader's, with a paired 90% interval."""
    means = {name: result.mean for name, result in held_out.items() if not result.error}
    if log:  # a model without a log scale of its own may predict zero or less
        means = {name: np.log(mean.clip(actual.min() / 1e6)) for name, mean in means.items()}
        actual = np.log(actual)
    groups = np.unique(groups, return_inverse=True)[1]
    t_quantile = stats.t.ppf(0.95, groups.max())  # each end is a one-sided test at 5%
    rmse = {name: metrics.rmse(actual, mean) for name, mean in means.items()}
    leader = min(rmse, key=rmse.__getitem__)
    # Errors that are mere rounding count as equal.
    rounding_variance = (1e-9 * actual.std() + 1e-15 * np.abs(actual).max()) ** 2 + 1e-300
    squares = {name: average_steps((actual - mean) ** 2) + rounding_variance for name, mean in means.items()}
    relative = {name: square / square.mean() for name, square in squares.items()}
    leader_rmse = np.sqrt(squares[leader].mean())
    rows = {}
    for name in means:
        # The interval is for the log of the ratio of the RMSEs. One for their difference would let a
        # model pass as equal whenever it has a few outlying errors.
        log_ratio = np.log(np.sqrt(squares[name].mean()) / leader_rmse)
        margin = t_quantile * _compute_standard_error(relative[name] - relative[leader], groups) / 2
        margin += 1e-6 * (name != leader)
        rows[name] = {
            "rmse": rmse[name],
            "rmse_se": rmse[name] * _compute_standard_error(relative[name], groups) / 2,
            "difference": rmse[name] - rmse[leader],
            "difference_low": leader_rmse * np.expm1(log_ratio - margin),
            "difference_high": leader_rmse * np.expm1(log_ratio + margin),
            "r2": 1 - rmse[name] ** 2 / actual.var(0).mean() if np.ptp(actual, 0).any() else np.nan,
            "crps": held_out[name].crps.mean(),
            "coverage": held_out[name].coverage[:, LEVELS.index(0.95)].mean(),
        }
    table = pd.DataFrame.from_dict(rows, orient="index").reindex(held_out)
    # On a constant output, only rounding error and the model's minimum variance remain.
    table.loc[table["r2"].isna() & (table["rmse"] ** 2 <= rounding_variance), ["rmse", "rmse_se", "crps"]] = (
        0.0
    )
    table["seconds"] = [result.seconds for result in held_out.values()]
    table["error"] = [result.error for result in held_out.values()]
    return table


def compute_regional_coverage(X: pd.DataFrame, groups: np.ndarray, coverage: np.ndarray) -> pd.DataFrame:
    """For each tercile or category of each input, the coverage at each level, and the number of groups."""
    regions = {}
    for name, column in X.items():
        if column.dtype == "category":
            labels, codes = column.cat.categories, column.cat.codes.to_numpy()
        else:
            labels, codes = TERCILES, 3 * (stats.rankdata(column) - 0.5) // len(column)
        for code in np.unique(codes):
            is_inside = codes == code
            regions[name, labels[int(code)]] = [
                *coverage[is_inside].mean(0),
                len(np.unique(groups[is_inside])),
            ]
    return pd.DataFrame(list(regions.values()), pd.MultiIndex.from_tuples(regions), [*LEVELS, "groups"])


def estimate_noise_floor(y: Any, sites: np.ndarray) -> float:
    """The pooled sd between runs with the same inputs. NaN if no such runs differ by more than rounding."""
    runs = pd.DataFrame(np.asarray(y))
    deviations = runs - runs.groupby(sites).transform("mean")
    if (deviations.abs() <= 1e-14 * runs.abs()).all(axis=None):
        return np.nan
    dof = len(sites) - len(np.unique(sites))
    return float(np.sqrt((deviations**2).sum().mean() / dof))
