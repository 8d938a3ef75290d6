"""Statistical tests of a column: is it spread like a designed input, and does it depend on others?"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from scipy import stats

MAX_LEVELS = 16  # a column with more distinct values is treated as continuous
MIN_ROWS_PER_LEVEL = 10  # and so is one with fewer rows for each value
MAX_SAMPLE_ROWS = 1000  # a p-value is computed from the first rows, which the caller shuffles
MIN_ROWS_PER_TERM = 4  # in a regression
WEAK_P_VALUE = 0.01  # a column that fails a test at this level does not look designed
CLEAR_P_VALUE = 0.001  # a dependence at this level may end the block of inputs


def score_uniformity(column: pd.Series) -> float:
    """The log-likelihood ratio of a uniform or log-uniform distribution over a normal or log-normal one.

    It is -inf if a goodness-of-fit test rejects uniformity, and inf for text or a stratified sample.
    """
    if not is_numeric_dtype(column):
        return np.inf
    values = column.dropna().to_numpy(float)
    count = len(values)
    if column.nunique() <= min(MAX_LEVELS, count / MIN_ROWS_PER_LEVEL):
        # Levels may have any spacing. Balanced ones get a uniform sample's expected ratio, less if few.
        is_balanced = stats.chisquare(column.value_counts()).pvalue > WEAK_P_VALUE
        return (
            count * stats.norm.entropy(scale=stats.uniform.std()) * (1 - 1 / column.nunique())
            if is_balanced
            else -np.inf
        )
    if not 0 < np.ptp(values) < np.inf:
        return -np.inf
    scales = [(values, 0.0)]  # each with the log-Jacobian of its transform
    if values.min() > 0:
        scales.append((np.log(values), -np.log(values).sum()))
    normal = max(stats.norm.logpdf(x, x.mean(), x.std()).sum() + jacobian for x, jacobian in scales)
    ratio = -np.inf
    for x, jacobian in scales:
        quantiles = ((x - x.min()) / np.ptp(x) * (count - 1) + 0.5) / count
        p_value = stats.cramervonmises(quantiles[:MAX_SAMPLE_ROWS], "uniform").pvalue
        if p_value > 1 - CLEAR_P_VALUE and count > MAX_LEVELS:
            return np.inf
        if p_value > WEAK_P_VALUE:
            ratio = max(ratio, jacobian - count * np.log(np.ptp(x)) - normal)
    return ratio


def compute_p_value(
    table: pd.DataFrame, name: str, predictors: Sequence[str], given: Sequence[str] = ()
) -> float:
    """The partial F test of `predictors` in a regression of the column `name` that also has `given`.

    The regression is on ranks, with up to a cubic in each column.
    """
    errors, dofs = _regress_ranks(table, name, predictors, given)
    if not 0 < dofs[1] < dofs[0]:
        return 1.0
    extra_dof = dofs[0] - dofs[1]
    return stats.f.sf((errors[0] / errors[1] - 1) * dofs[1] / extra_dof, extra_dof, dofs[1])


def compute_r2(table: pd.DataFrame, name: str, predictors: Sequence[str]) -> float:
    """The R² of the same regression."""
    errors, _ = _regress_ranks(table, name, predictors, given=())
    return 1 - errors[1] / errors[0]


def _regress_ranks(
    table: pd.DataFrame, name: str, predictors: Sequence[str], given: Sequence[str]
) -> tuple[list[float], list[int]]:
    """The residual sums of squares without and with `predictors`, and their degrees of freedom."""
    sample = table.head(MAX_SAMPLE_ROWS)[list({name, *predictors, *given})]
    ranks = sample.rank(pct=True).fillna(0.5).astype(float)
    degree = np.clip(len(ranks) // (MIN_ROWS_PER_TERM * ranks.shape[1]), 1, 3)
    y = ranks[name].to_numpy()
    errors = []
    dofs = []
    for columns in (list(given), [*given, *predictors]):
        x = ranks[columns].to_numpy(float)
        terms = np.hstack([np.ones((len(x), 1)), *(x**power for power in range(1, degree + 1))])
        coefficients, _, rank, _ = np.linalg.lstsq(terms, y, rcond=1e-9)
        errors.append(np.sum((y - terms @ coefficients) ** 2) + 1e-12)  # above rounding error
        dofs.append(len(x) - int(rank))
    return errors, dofs
