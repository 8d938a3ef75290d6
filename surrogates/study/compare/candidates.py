"""The models that take part in a comparison, and the scale on which they work."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator

from surrogates.base import Surrogate
from surrogates.io.columns import as_list
from surrogates.models.baselines import Constant, Linear
from surrogates.models.calibrated import Calibrated
from surrogates.models.gp.clustered import ClusteredGP
from surrogates.models.idw import IDW
from surrogates.models.multi_output import have_same_parameters
from surrogates.models.rbfn import RBFN
from surrogates.models.sg import SGRBF
from surrogates.preprocessing.input_table import InputTable
from surrogates.study.compare.scores import CONSTANT

Models = Mapping[str, Any] | Sequence[Any]

MIN_DECADES = 1.5  # between an output's 5th and 95th percentiles, for its logarithm to be a candidate


def collect_models(models: Models | None, add: Models) -> dict[str, Any]:
    """Every model by name, simplest first. On a small table the clustered GP is one exact GP."""
    if models is None:
        models = {"IDW": IDW(), "RBFN": RBFN(), "SGRBF": SGRBF(), "GP": ClusteredGP()}
    collected: dict[str, Any] = {CONSTANT: Constant(), "Linear": Linear()}
    for name, model in [*_name_models(models), *_name_models(add)]:
        _check_model(name, model)
        unique_name = str(name)
        suffix = 1
        while unique_name in collected and not have_same_parameters(collected[unique_name], model):
            suffix += 1
            unique_name = f"{name} {suffix}"
        collected[unique_name] = model
    return collected


def _name_models(models: Models) -> list[tuple[str, Any]]:
    if isinstance(models, Mapping):
        return list(models.items())
    return [(type(model).__name__, model) for model in as_list(models)]


def _check_model(name: str, model: Any) -> None:
    if isinstance(model, type) or not (hasattr(model, "fit") and hasattr(model, "predict")):
        raise TypeError(f"A model must be a regressor object, such as IDW(), not {model!r}.")
    # The memo of a deep copy holds every nested object, whatever kind of wrapper contains it.
    memo: dict[int, Any] = {}
    deepcopy(clone(model, safe=False), memo)
    if any(isinstance(part, FrozenEstimator) for part in memo.values()):
        raise ValueError(
            f"The model {name!r} is or contains a FrozenEstimator, which ignores fit, so it could be scored "
            "on its own training rows. Pass the estimator unfrozen."
        )


class OneHotRegressor(BaseEstimator):
    """Gives an estimator a 0/1 column for each category. Unlike a pipeline, it takes any object."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, X: pd.DataFrame, y: np.ndarray) -> Self:
        encoded = pd.get_dummies(X, dtype=float)
        self.columns_ = encoded.columns
        self.estimator_ = clone(self.estimator, safe=False)
        self.estimator_.fit(encoded, y)
        return self

    def predict(self, X: pd.DataFrame) -> np.ndarray:
        encoded = pd.get_dummies(X, dtype=float).reindex(columns=self.columns_, fill_value=0.0)
        return self.estimator_.predict(encoded)


def wrap_model(model: Any, X: pd.DataFrame, seed: int) -> Surrogate:
    """Another library's model as a `Surrogate`: seeded, and one-hot encoded if it fails on X's categories."""
    model = clone(model, safe=False)
    if isinstance(model, Surrogate):
        return model
    parameters = model.get_params() if hasattr(model, "get_params") else {}
    unseeded = [name for name, value in parameters.items() if name.endswith("random_state") and value is None]
    if unseeded:
        model.set_params(**dict.fromkeys(unseeded, seed))
    if not X.select_dtypes("category").empty:
        try:
            Calibrated(model).fit(X, np.arange(1.0, len(X) + 1)).predict(X)
        except Exception:  # if categories were not the cause, the folds report the error
            model = OneHotRegressor(model)
    return Calibrated(model)


def clone_with_parameters(model: Surrogate, **parameters: Any) -> Surrogate:
    """A clone with those of the `parameters` that it has: a user's subclass may lack some."""
    supported = parameters.keys() & model.get_params()
    return clone(model).set_params(**{name: parameters[name] for name in supported})


def is_log_better(models: dict[str, Surrogate], X: Any, y: pd.Series) -> bool:
    """Whether a positive y spans decades, and the most flexible built-in model does better on its log."""
    low, high = y.quantile([0.05, 0.95])
    if np.log10(high / low) < MIN_DECADES or any(model.output_transform for model in models.values()):
        return False
    model = [model for model in models.values() if not isinstance(model, Calibrated)][-1]
    plain, logged = _predict_held_out(model, X, y, None).align(
        _predict_held_out(model, X, y, "log"), "inner", 0
    )
    residuals = plain["actual"] - plain["mean"]
    if residuals.std() < low / 100:  # within 1% of even the small values
        return False
    # Box and Cox's criterion: times the geometric mean, residuals of the log are in the output's units.
    scaled_log_sd = (logged["actual"] - logged["mean"]).std() * np.exp(logged["actual"].mean())
    # A bimodal output passes that test, though the log predicts a value far from the mean.
    log_mean_absolute_error = (plain["actual"] - np.exp(logged["mean"])).abs().mean()
    return bool(scaled_log_sd < residuals.std() and log_mean_absolute_error < residuals.abs().mean())


def _predict_held_out(model: Surrogate, X: Any, y: pd.Series, output_transform: str | None) -> pd.DataFrame:
    model = clone_with_parameters(model, output_transform=output_transform, distribution="symmetric")
    return model.fit(InputTable.from_rows(X), y).held_out()[0]  # with a table, no warning of outliers
