"""One estimator made of a separate model for each output."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from surrogates.base import FittedOutputs, Surrogate
from surrogates.checks import check_known
from surrogates.models.calibrated import wrap_regressor
from surrogates.preprocessing.curve_columns import get_curve_columns
from surrogates.preprocessing.encoding import Inputs
from surrogates.preprocessing.input_table import InputTable
from surrogates.preprocessing.validation import convert_to_pandas
from surrogates.serialization import Arrays, State, select_prefixed
from surrogates.uncertainty.distribution import PredictiveDistribution
from surrogates.uncertainty.output_model import OutputModel


class MultiOutput(Surrogate):
    """`models` maps each output's name to its model. Predictions have a column for each of `output_names_`.

    Scalar outputs are joined in one `fitted_`, so that they share their inputs and every method works.
    With a `Curves` among the models there is no `fitted_`, and each prediction is delegated to `models_`.
    """

    def __init__(self, models: dict[str, Any]) -> None:
        self.models = models

    @property
    def has_curves(self) -> bool:
        return any(map(_is_curve_model, self.models.values()))

    def check_no_curves(self) -> None:
        if self.has_curves:
            name = next(iter(self.models))
            raise TypeError(f"With a curve among the outputs, give one at a time: model.models_[{name!r}].")

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Each model is fitted to the column or curve of y with its name or, in an array, with its index."""
        y = convert_to_pandas(y)
        if not isinstance(y, pd.DataFrame):
            y = pd.DataFrame(y, X.index if isinstance(X, pd.DataFrame) else None, list(self.models))
        y = y.rename(columns=str)
        table = InputTable.from_fit_arguments(X, y, groups)
        columns = get_curve_columns(y) | {name: name for name in y}
        models = self._clone_models()
        for name, model in models.items():
            model.fit(table, y[columns.get(name, name)])
        return self._set_models(models)

    def _clone_models(self) -> dict[str, Any]:
        models = {name: clone(model, safe=False) for name, model in self.models.items()}
        return {
            name: model if _is_curve_model(model) else wrap_regressor(model) for name, model in models.items()
        }

    def _set_models(self, models: dict[str, Any]) -> Self:
        if not self.has_curves:
            outputs = [replace(model.fitted_.outputs[0], name=name) for name, model in models.items()]
            self.fitted_ = FittedOutputs(outputs, is_vector=False)
        self.models_ = models
        return self

    # Predictions.

    def predict(self, X: Any, return_std: bool = False) -> Any:
        if not self.has_curves:
            return super().predict(X, return_std)
        check_is_fitted(self)
        predictions = [model.predict(X, return_std) for model in self.models_.values()]
        if return_std:
            return tuple(map(np.column_stack, zip(*predictions, strict=True)))
        return np.column_stack(predictions)

    def predict_interval(self, X: Any, level: ArrayLike = 0.95) -> tuple[np.ndarray, np.ndarray]:
        intervals = [
            np.reshape(forecast.interval(level), (2, *np.shape(level), len(forecast), -1))
            for forecast in self.forecast(X)
        ]
        low, high = np.concatenate(intervals, axis=-1)
        return low, high

    def forecast(self, X: Any, outputs: Sequence[str] | None = None) -> list[PredictiveDistribution]:
        if not self.has_curves:
            return super().forecast(X, outputs)
        check_is_fitted(self)
        check_known(outputs or [], list(self.models_), "output")
        return [self.models_[name].forecast(X)[0] for name in outputs or self.models_]

    # The fitted state.

    def to_arrays(self) -> Arrays:
        """With curves, each model's arrays are prefixed with its index: `0/state`, `1/state`, ..."""
        if not self.has_curves:
            return super().to_arrays()
        parts = enumerate(model.to_arrays() for model in self.models_.values())
        return {f"{index}/{name}": array for index, part in parts for name, array in part.items()}

    def from_arrays(self, arrays: Arrays) -> Self:
        if not self.has_curves:
            return super().from_arrays(arrays)
        models = self._clone_models()
        for index, model in enumerate(models.values()):
            model.from_arrays(select_prefixed(arrays, f"{index}/"))
        return self._set_models(models)

    def _set_state(self, state: State) -> None:
        models = self._clone_models()
        for model, output in zip(models.values(), state["outputs"], strict=True):
            model._set_state({"outputs": [output], "vector": True})
        self._set_models(models)

    @property
    def inputs_(self) -> Inputs:
        return next(iter(self.models_.values())).inputs_

    @property
    def output_names_(self) -> list[str]:
        """A curve has a name for each step."""
        names: list[str] = []
        for name, model in self.models_.items():
            names += model.output_names_ if _is_curve_model(model) else [name]
        return names

    def _get_outputs(self, names: Sequence[str] | None = None) -> list[OutputModel]:
        self.check_no_curves()
        return super()._get_outputs(names)

    def __sklearn_is_fitted__(self) -> bool:
        return "models_" in vars(self)


def _is_curve_model(model: Any) -> bool:
    """By attribute, because `Curves` imports this module."""
    return getattr(model, "has_curves", False)


def combine_models(models: dict[str, Any]) -> Surrogate:
    """Fitted one-output models as one: of their own class if they are scalar and have the same parameters."""
    combined = MultiOutput({name: clone(model) for name, model in models.items()})._set_models(models)
    first = next(iter(models.values()))
    if combined.has_curves or not all(have_same_parameters(model, first) for model in models.values()):
        return combined
    uniform = copy(first)
    uniform.fitted_ = combined.fitted_
    return uniform


def have_same_parameters(a: Any, b: Any) -> bool:
    """Objects are compared by identity: repr hides a GPyTorch kernel's settings and shortens long values."""
    return (
        type(a) is type(b) and hasattr(a, "get_params") and _get_parameter_keys(a) == _get_parameter_keys(b)
    )


def _get_parameter_keys(model: Any) -> dict[str, Any]:
    parameters = model.get_params(deep=False).items()
    return {name: value if isinstance(value, str | Real | None) else id(value) for name, value in parameters}
