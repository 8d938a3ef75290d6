"""Anyone's scikit-learn regressor, as a surrogate like the others."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from torch import Tensor

from surrogates.base import Surrogate
from surrogates.preprocessing.encoding import Inputs
from surrogates.preprocessing.training_data import TrainingData
from surrogates.uncertainty.predictor import HeldOutMoments, Predictor, cross_validate


@dataclass(eq=False, repr=False)
class EstimatorPredictor(Predictor):
    estimator: Any
    inputs: Inputs

    def predict_mean(self, x: Tensor) -> Tensor:
        name = f"{type(self.estimator).__name__}.predict"
        return self.inputs.call_on_scaled(self.estimator.predict, x, name)[:, 0]


@dataclass(eq=False, repr=False)
class Calibrated(Surrogate):
    """Any object with `fit` and `predict`, given error bars by its residuals in cross-validation.

    Parameters
    ----------
    estimator : a regressor of one output
        A copy is fitted to each output, on the rows as you give them. That copy is `estimator_`, and its
        attributes can be read from this model.
    output_transform : None or "log"
    output_range : None or (low, high)
        Bounds that no prediction, interval or draw crosses. An end that is None is left to the runs.
    distribution : "auto" or "symmetric"
        "auto" takes the bounds and the skew that held-out runs show. "symmetric" is always a Student-t.
    device : "cpu" or "cuda"
        Where the error bars are computed. The estimator has its own settings.
    """

    estimator: Any

    def _check_parameters(self) -> None:
        has_methods = hasattr(self.estimator, "fit") and hasattr(self.estimator, "predict")
        if isinstance(self.estimator, type) or not has_methods:
            raise TypeError(f"estimator must be an object with fit and predict, not {self.estimator!r}.")

    def _fit_predictor(self, data: TrainingData) -> tuple[Predictor, HeldOutMoments]:
        runs = data.runs[np.argsort(data.runs.row)]  # in the user's order

        def fit(is_training: np.ndarray) -> Predictor:
            training = runs[is_training[runs.setting]]
            estimator = clone(self.estimator, safe=False)
            estimator.fit(runs.table.get_rows(training.row), training.y)
            return EstimatorPredictor(estimator, data.inputs)

        return fit(np.ones(len(data), dtype=bool)), cross_validate(lambda mask: fit(mask.cpu().numpy()), data)

    @property
    def estimator_(self) -> Any:
        return self._read_predictors(lambda predictor, _: predictor.estimator)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "fitted_" not in vars(self):
            raise AttributeError(f"'Calibrated' object has no attribute {name!r}")
        return getattr(self.estimator_, name)


def wrap_regressor(model: Any) -> Surrogate:
    """An unfitted model as an estimator of this package."""
    return model if isinstance(model, Surrogate) else Calibrated(model)
