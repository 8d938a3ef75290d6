"""Penalty values, such as 1e6, that a simulator returns for an invalid setting in place of an objective."""

import warnings

import numpy as np
import pandas as pd
from sklearn.base import clone

from surrogates.base import Surrogate
from surrogates.models.multi_output import combine_models
from surrogates.study.compare.cautions import OUTLIER_RANGES
from surrogates.study.domain import Domain
from surrogates.study.parameter_space import Floats

MIN_ORDINARY_VALUES = 6  # distinct ones; the range of fewer is often small by chance


def find_penalties(costs: Floats) -> np.ndarray:
    """Whether each cost lies above a gap wider than the range above it, and far wider than that below it.

    The first condition fails where the low costs are merely the runs of a search that has converged.
    """
    values = np.unique(costs)
    gaps = np.diff(values)
    is_wide = (gaps > OUTLIER_RANGES * (values[:-1] - values[:1])) & (gaps > values[-1:] - values[1:])
    is_wide[: MIN_ORDINARY_VALUES - 1] = False
    if not is_wide.any():
        return np.zeros(len(costs), dtype=bool)
    is_penalty = costs > values[is_wide.argmax()]
    is_penalty[~is_penalty] = find_penalties(costs[~is_penalty])  # there may be a smaller penalty too
    return is_penalty


def drop_penalties(
    domain: Domain, objective: str, sign: int, constrained: list[str]
) -> tuple[Domain, pd.DataFrame]:
    """The model refitted without the runs whose `objective` is a penalty, and the inputs of those runs.

    Otherwise the penalty sets the model's scale, and the differences between good runs are lost in its error.
    """
    X, y = domain.get_run_means(objective)
    penalized = X[find_penalties(sign * y)]
    if penalized.empty:
        return domain, penalized
    warnings.warn(
        f"'{objective}' is far worse at {len(penalized)} of {len(X)} settings than at all the others. Those "
        "values are taken as penalties: the search refits the model without them, and avoids their region.",
        stacklevel=3,
    )
    models = {name: _refit_without(domain, name, penalized) for name in [objective, *constrained]}
    return Domain(combine_models(models), domain.space.bounds), penalized


def _refit_without(domain: Domain, output: str, penalized: pd.DataFrame) -> Surrogate:
    X, y = domain.get_run_means(output)
    is_ordinary = ~pd.MultiIndex.from_frame(X).isin(pd.MultiIndex.from_frame(penalized))
    # A model predicts only the categories that it has seen, so one that is always penalized keeps its runs.
    is_kept = is_ordinary.copy()
    for name in domain.space.choices:
        is_kept |= ~X[name].isin(X[name][is_ordinary]).to_numpy()
    y = y.clip(y[is_ordinary].min(), y[is_ordinary].max())
    support = domain.output_models[output].support
    y = support.clip(np.exp(y) if support.log else y)
    return clone(domain.get_model(output)).fit(X[is_kept], y[is_kept])
