"""Validates a scenario: new values for inputs that act only after the last observed step."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.preprocessing import PolynomialFeatures

from surrogates.checks import check_known
from surrogates.study.curve_likelihood import CurveLikelihood
from surrogates.study.domain import compute_design_margin

FALSE_REFUSAL_RATE = 0.002
MAX_TESTED_STEPS = 30
MIN_SETTINGS_PER_TERM = 3  # of the quadratic regression; with fewer, it is linear


def check_scenario(likelihood: CurveLikelihood, scenario: Any) -> None:
    if not isinstance(scenario, Mapping):
        raise TypeError(f'inputs must be a dict like {{"policy": 0.5}}, not {type(scenario).__name__}.')
    columns = likelihood.domain.columns
    check_known(scenario, list(columns), "input")
    relative_margin = compute_design_margin(len(likelihood.domain.sites))
    for name, value in scenario.items():
        column = columns[name]
        margin = 0 if column.levels else relative_margin * (column.high - column.low)
        if column.levels and not (np.isscalar(value) and value in [*column.levels, *(column.values or [])]):
            raise ValueError(f"inputs[{name!r}] must be one of {column.levels}, not {value!r}.")
        is_number = isinstance(value, Real | np.bool_)
        if not column.levels and not (is_number and column.low - margin <= value <= column.high + margin):
            raise ValueError(
                f"inputs[{name!r}] must be one number within its training range, {column.low:g} to "
                f"{column.high:g}, not {value!r}."
            )
        step = _find_affected_step(likelihood, name)
        if step is not None:
            names = likelihood.curves.output_names_
            raise ValueError(
                f"In the runs, {name!r} already affects {names[step]}, and the observations reach "
                f"{names[likelihood.steps[-1]]}. No run changed it midway, so inputs cannot set it. Give the "
                "simulator an input that acts only from a later step, or pass NaN for the steps it affects."
            )


def _find_affected_step(likelihood: CurveLikelihood, name: str) -> int | None:
    """The first step, up to the last observed one, whose mean or spread depends on this input in the runs."""
    basis = likelihood.curves.basis_
    settings = likelihood.domain.complete_inputs(likelihood.domain.sites).iloc[basis.sites]
    own = _encode_inputs(settings[[name]])
    others = _encode_inputs(settings.drop(columns=name))
    setting_count = len(np.unique(basis.sites))
    ranks = stats.rankdata(basis.restrict(basis.curves).astype(np.float32), axis=0)  # rounding errors tie
    normal_scores = special.ndtri(ranks / (len(own) + 1))
    steps = np.unique(np.linspace(0, likelihood.steps[-1], MAX_TESTED_STEPS).round().astype(int))
    for previous, step in zip([None, *steps], steps, strict=False):
        # Conditioning on the previous tested step removes most of the noise.
        lag = np.zeros((len(own), 1)) if previous is None else normal_scores[:, [previous]]
        controls = np.hstack([others, lag])
        design = PolynomialFeatures(2).fit_transform(controls)
        if design.shape[1] * MIN_SETTINGS_PER_TERM > setting_count:
            design = design[:, : 1 + controls.shape[1]]
        terms = np.hstack([own, own**2, *(own * column[:, None] for column in controls.T)])
        residuals = _subtract_fit(normal_scores[:, [step]], design)
        # Replicates share the regression's lack of fit, so each setting counts once.
        by_setting = [
            pd.DataFrame(part).groupby(basis.sites).mean().to_numpy()
            for part in (np.hstack([residuals, np.abs(residuals)]), terms, design)
        ]
        if _test_terms(*by_setting) < FALSE_REFUSAL_RATE / len(steps):
            return int(step)
    return None


def _encode_inputs(table: pd.DataFrame) -> np.ndarray:
    """Centered ranks, with a column for each level of a category."""
    if table.columns.empty:
        return np.empty((len(table), 0))
    return pd.get_dummies(table, drop_first=True).astype(float).rank(pct=True).to_numpy() - 0.5


def _subtract_fit(targets: np.ndarray, design: np.ndarray) -> np.ndarray:
    residuals = targets - design @ np.linalg.lstsq(design, targets)[0]
    return np.where(np.abs(residuals) < 1e-9, 0, residuals)  # what the design determines has rounding errors


def _test_terms(targets: np.ndarray, terms: np.ndarray, design: np.ndarray) -> float:
    """The smallest p-value of a term that is added to the regression of a target, with Bonferroni's factor.

    The standard errors allow unequal variances (HC3; MacKinnon and White, 1985).
    """
    y = _subtract_fit(targets, design)[:, :, None]
    x = _subtract_fit(terms, design)[:, None]
    sums_of_squares = np.square(x).sum(0).clip(min=1e-300)
    slopes = (x * y).sum(0) / sums_of_squares
    leverages = np.sum(design * np.linalg.pinv(design).T, axis=1)[:, None, None] + x**2 / sums_of_squares
    errors = (y - slopes * x) / (1 - leverages).clip(min=1e-6)
    standard_errors = np.linalg.norm(x * errors, axis=0) / sums_of_squares
    t_values = np.abs(slopes) / standard_errors.clip(min=1e-12)
    dof = max(len(design) - np.linalg.matrix_rank(design) - 1, 1)
    return float(2 * t_values.size * stats.t.sf(t_values.max(), dof))
