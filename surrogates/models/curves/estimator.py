"""A curve as one output.

Every fit predicts the mean curve as mean + Σ score_k(x) component_k, with a model of each principal score.
For noisy curves, that prediction is an input to a transition model, which draws the steps one by one.
"""

from dataclasses import astuple
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin, clone
from sklearn.utils.extmath import randomized_svd
from sklearn.utils.validation import check_is_fitted

from surrogates.models.calibrated import wrap_regressor
from surrogates.models.curves.components import CurveBasis
from surrogates.models.curves.distribution import (
    ComponentDistribution,
    TransitionDistribution,
)
from surrogates.models.curves.network import MEMBER_COUNT
from surrogates.models.curves.selection import is_noisy, is_transition_model_better
from surrogates.models.curves.transition import TransitionModel
from surrogates.models.gp.clustered import ClusteredGP
from surrogates.models.multi_output import combine_models
from surrogates.numerics.parallel import apply_torch_settings, run_on_one_thread
from surrogates.preprocessing.curve_columns import format_step_column
from surrogates.preprocessing.input_table import InputTable
from surrogates.preprocessing.parameters import check_parameter
from surrogates.preprocessing.training_data import find_distinct_runs
from surrogates.preprocessing.validation import read_curves
from surrogates.serialization import Arrays, State, get_fields, select_prefixed
from surrogates.uncertainty.distribution import PredictiveDistribution
from surrogates.uncertainty.support import Support, parse_output_range

MAX_COMPONENTS = 50
# Relative to the held-out mean squared error of the components so far:
MIN_VARIANCE_TO_FIT = 0.05  # a score's variance
MIN_GAIN_TO_KEEP = 0.003  # the error that its model removes
MAX_CONSECUTIVE_REJECTIONS = 2  # of components, before the search stops
MIN_TOTAL_VARIANCE = 1e-4  # relative to the curves' variance. A total with less, as of shares, is constant.
MAX_TRANSITIONS = 2_000_000  # runs times steps, to train on


class Curves(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Predicts a curve for each run: y has a row per run and a column per step.

    Parameters
    ----------
    model : one of this library's models, any scikit-learn regressor, or None for a `ClusteredGP`
        A copy is fitted to each principal component's score, until the held-out error stops falling.
    method : "auto", "components" or "transitions"
        How a curve is drawn: all at once, or step by step from a transition model. "auto" goes by the CRPS
        of held-out curves.
    output_range : None or (low, high)
        Bounds that no step crosses. An end that is None is inferred from the runs.
    """

    has_curves = True  # read by `MultiOutput`

    def __init__(self, model: Any = None, *, method: str = "auto", output_range: tuple | None = None) -> None:
        self.model = model
        self.method = method
        self.output_range = output_range

    def _create_model(self) -> Any:
        if self.model is None:
            return ClusteredGP(distribution="symmetric")  # only the scores' means and sds are used
        model = wrap_regressor(clone(self.model, safe=False))
        if model.output_transform or model.output_range:
            raise ValueError(
                "The model inside Curves predicts scores of either sign, so it takes no output_transform or "
                "output_range. Give the range to Curves itself, or fit it to the logarithm of the curves."
            )
        return model

    def fit(self, X: Any, y: Any, groups: Any = None, *, total: bool = True) -> Self:
        """y is an array, or a table with one curve's columns, named like `sick[0]`, `sick[1]`, ...

        `total=False` skips the model of the curves' totals, which only narrows `calibrate`'s region.
        """
        check_parameter(self, "method", "auto", "components", "transitions")
        table = InputTable.from_fit_arguments(X, y, groups)
        curves, name, steps, is_vector = read_curves(y, len(table))
        columns = [format_step_column(name, step) for step in steps]
        declared = parse_output_range(self.output_range, curves, columns)
        rows = np.sort(find_distinct_runs(table, curves))
        table = table.select_rows(rows)
        curves = curves[rows]

        # More components than half the settings would overfit.
        max_components = max(min(MAX_COMPONENTS, len(steps), len(table.settings) // 2), 1)
        centered = curves - curves.mean(0)
        variance = curves.var(0).sum()
        components = randomized_svd(centered, max_components, random_state=0)[2]
        models = self._fit_scores(table, centered @ components.T, variance)
        held_out = [part.reindex(table.setting_index) for part in combine_models(models).held_out()]
        scores = np.column_stack([part["mean"] for part in held_out])
        sds = np.column_stack([part["run_sd"] for part in held_out])
        is_formula = not models["component 1"].fitted_.outputs[0].regression.predictor.has_posterior
        basis = CurveBasis.fit(
            curves, table.setting_index, components[: len(models)], scores, sds, declared, is_formula
        )

        transitions = None
        if self.method == "transitions" or (self.method == "auto" and is_noisy(basis)):
            x = combine_models(models).inputs_.scale(table.get_rows(table.first_row))
            with apply_torch_settings():
                transitions = run_on_one_thread(
                    partial(self._fit_transitions, basis, table, x, scores, curves)
                )

        # For `calibrate`: random shifts in time add noise to every score, but not to the total.
        if total and len(steps) > 1 and curves.sum(1).var() > MIN_TOTAL_VARIANCE * len(steps) * variance:
            models["total"] = self._create_model().fit(table, curves.sum(1))
        self.model_ = combine_models(models)
        self.basis_ = basis
        self.transitions_ = transitions
        self.name_ = name
        self.steps_ = steps
        self._is_vector = is_vector
        return self

    def _fit_scores(self, table: InputTable, scores: np.ndarray, error: float) -> dict[str, Any]:
        """Models of the leading scores. `error` is the mean squared error of a whole curve without them."""
        models = {}
        kept_count = 1
        for index, score in enumerate(scores.T):
            is_negligible = score.var() <= MIN_VARIANCE_TO_FIT * error
            if index and (is_negligible or index >= kept_count + MAX_CONSECUTIVE_REJECTIONS):
                break
            model = self._create_model().fit(table, score)
            models[f"component {index + 1}"] = model
            prediction = model.held_out()[0]["mean"].reindex(table.setting_index).to_numpy()
            squared_errors = (score - prediction) ** 2  # NaN for a run that was not held out
            if np.nanmean(score**2 - squared_errors) > MIN_GAIN_TO_KEEP * error:
                kept_count = index + 1
            error = max(error - score.var(), 0) + np.nanmean(squared_errors)
        return dict(list(models.items())[:kept_count])

    def _fit_transitions(
        self, basis: CurveBasis, table: InputTable, x: np.ndarray, scores: np.ndarray, curves: np.ndarray
    ) -> TransitionModel | None:
        """None if it loses to the components. `x` has a row per setting, `scores` and `curves` per run."""
        # Settings are ranked by their curves, so that the folds do not depend on the order of the columns.
        labels = np.arange(len(x)) if table.group is None else table.group
        order = np.argsort(np.abs(curves - basis.mean).sum(1), kind="stable")
        ranked_labels = pd.Index(pd.unique(labels[table.setting_index[order]]))
        if len(ranked_labels) < MEMBER_COUNT:
            if self.method == "auto":
                return None
            raise ValueError(f'method="transitions" needs at least {MEMBER_COUNT} settings or groups.')
        folds = ranked_labels.get_indexer(labels) % MEMBER_COUNT

        rows = np.flatnonzero(np.isfinite(scores).all(1))
        rows = rows[:: 1 + curves[rows].size // MAX_TRANSITIONS]
        settings = table.setting_index[rows]
        model = TransitionModel.fit(basis, x[settings], scores[rows], curves[rows], folds[settings])
        if self.method == "auto" and not is_transition_model_better(
            model, x[basis.sites], folds[basis.sites]
        ):
            return None
        return model

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean curve at each row and, if asked, the standard deviation of a new run at each step."""
        check_is_fitted(self)
        basis = self.basis_
        is_center = not self.transitions_ and (basis.is_formula or not basis.bounds.is_bounded)
        if is_center and not return_std:
            return self._restore_shape(basis.compute_mean(self.predict_scores(X)))
        forecast: Any = self.forecast(X)[0]
        prediction = self._restore_shape(forecast.center if is_center else forecast.mean)
        return (prediction, self._restore_shape(forecast.sd())) if return_std else prediction

    def predict_interval(self, X: Any, level: ArrayLike = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """At each step, the ends of an interval that holds a new run with probability `level`."""
        low, high = map(self._restore_shape, self.forecast(X)[0].interval(level))
        return low, high

    def forecast(self, X: Any) -> list[PredictiveDistribution]:
        """The distribution of a new curve at each row, in a list of one since a curve is one output."""
        check_is_fitted(self)
        if self.transitions_ is None:
            return [self.forecast_by_components(X)]
        scores = self.predict_scores(X)
        return [TransitionDistribution(self.inputs_.scale(X), scores, self.transitions_)]

    def forecast_by_components(self, X: Any) -> ComponentDistribution:
        """The distribution without the transition model, whose moments need no simulation."""
        scores, sds = np.stack(self.model_.predict_outputs(X, self._score_names, return_std=True), -1)
        variance = self.basis_.predict_variance(scores, sds)
        return ComponentDistribution(self.basis_.compute_mean(scores), variance, self.basis_)

    def predict_scores(self, X: Any) -> np.ndarray:
        """A column for each of `components_`."""
        return np.column_stack(self.model_.predict_outputs(X, self._score_names))

    @property
    def method_(self) -> str:
        return "transitions" if self.transitions_ else "components"

    @property
    def _score_names(self) -> list[str]:
        return self.model_.output_names_[: len(self.components_)]

    def to_arrays(self) -> Arrays:
        """The fitted state, as named arrays of numbers."""
        state = get_fields(self.basis_) | {"steps": self.steps_, "vector": self._is_vector}
        state["bounds"] = astuple(self.basis_.bounds)[:3]
        state["name"] = np.frombuffer(self.name_.encode(), dtype=np.uint8)
        arrays = self.model_.to_arrays() | {f"curve_{name}": np.array(value) for name, value in state.items()}
        transition_state = self.transitions_.to_arrays() if self.transitions_ else {}
        return arrays | {f"transition_{name}": value for name, value in transition_state.items()}

    def from_arrays(self, arrays: Arrays) -> Self:
        """Restore the fitted state that `to_arrays` gave."""
        state: State = select_prefixed(arrays, "curve_")
        self.name_ = bytes(state.pop("name")).decode()
        self.steps_ = state.pop("steps")
        self._is_vector = bool(state.pop("vector"))
        low, high, is_integer = state.pop("bounds").tolist()
        state["is_formula"] = bool(state["is_formula"])
        self.basis_ = CurveBasis(**state, bounds=Support(low, high, bool(is_integer)))
        state = select_prefixed(arrays, "transition_")
        self.transitions_ = TransitionModel.from_arrays(state, self.basis_) if state else None
        self.model_ = self._create_model().from_arrays(arrays)
        return self

    def _restore_shape(self, curves: np.ndarray) -> np.ndarray:
        return curves[..., 0] if self._is_vector else curves

    @property
    def output_names_(self) -> list[str]:
        """The steps' columns."""
        return [format_step_column(self.name_, step) for step in self.steps_]

    def __getattr__(self, name: str) -> Any:
        if name in ("mean_", "components_", "residual_variance_") and "basis_" in vars(self):
            return getattr(self.basis_, name[:-1])
        if name in ("inputs_", "region_", "n_features_in_", "feature_names_in_") and "model_" in vars(self):
            return getattr(self.model_, name)
        raise AttributeError(f"'Curves' object has no attribute {name!r}")
