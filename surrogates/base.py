"""What every model shares: scikit-learn's contract, input checks, several outputs and error bars."""

import pickle
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self, TypeVar

import cloudpickle
import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from surrogates import serialization
from surrogates.checks import check_known
from surrogates.numerics.parallel import apply_torch_settings, get_openblas_pools, run_on_one_thread
from surrogates.preprocessing.encoding import Inputs
from surrogates.preprocessing.input_table import InputTable
from surrogates.preprocessing.parameters import check_device, check_parameter
from surrogates.preprocessing.region import Region
from surrogates.preprocessing.training_data import Runs, TrainingData
from surrogates.preprocessing.validation import read_outputs
from surrogates.progress import track_progress
from surrogates.serialization import Arrays, State
from surrogates.uncertainty.comparison import HeldOutRuns
from surrogates.uncertainty.distribution import PredictiveDistribution
from surrogates.uncertainty.outliers import describe_outliers, find_outliers
from surrogates.uncertainty.output_model import OutputModel
from surrogates.uncertainty.predictor import HeldOutMoments, Predictor, cross_validate
from surrogates.uncertainty.regression import Regression
from surrogates.uncertainty.selection import (
    Fitter,
    fit_with_best_input_scales,
    select_distribution,
    select_support,
)
from surrogates.uncertainty.support import Support, parse_output_range

T = TypeVar("T")

HELD_OUT_COLUMNS = ["actual", "mean", "sd", "run_sd", "run"]
MAX_CACHE_ELEMENTS = 2**26  # 512 MiB that a model keeps although it could recompute them


@dataclass(eq=False, repr=False, kw_only=True)
class Surrogate(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A model implements `_fit_predictor`, for one output at distinct settings. The rest is done here.

    A model that is a dataclass takes these four parameters after its own.
    """

    output_transform: str | None = None
    output_range: Any = None
    distribution: str = "auto"
    device: str = "cpu"

    @apply_torch_settings()
    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Learn from runs: X has a row per run, and y a value per run or a column per output.

        Rows with the same label in `groups`, such as the steps of one run, are held out together.
        """
        check_parameter(self, "output_transform", None, "log")
        check_parameter(self, "distribution", "auto", "symmetric")
        self._check_parameters()
        device = check_device(self.device)
        is_log = self.output_transform == "log"
        table = InputTable.from_fit_arguments(X, y, groups)
        values, names, is_vector = read_outputs(y, len(table), positive=is_log)
        declared = replace(parse_output_range(self.output_range, values, names), log=is_log)

        outputs = []
        for name, column in _show_progress(list(zip(names, values.T, strict=True)), "Outputs"):
            with get_openblas_pools().limit(limits=1):
                fit = partial(self._fit_output, table, name, column, declared, device)
                is_small = len(table.settings) <= self._max_one_thread_settings
                outputs.append(run_on_one_thread(fit) if is_small else fit())
            _share_cache_budget(outputs, len(names))
            if (
                outputs[-1].outlier_rows and table is not X
            ):  # a caller that made the table reports them itself
                warnings.warn(describe_outliers(name, outputs[-1].outlier_rows), stacklevel=3)
        # One assignment, last: a fit that fails or is interrupted leaves the model as it was.
        self.fitted_ = FittedOutputs(outputs, is_vector)
        return self

    def _fit_output(
        self, table: InputTable, name: str, y: np.ndarray, declared: Support, device: torch.device
    ) -> OutputModel:
        # 1. Pool the runs by setting.
        data = TrainingData.pool(Runs.from_column(table, declared.to_model_scale(y)), device)

        # 2. Fit and calibrate the predictor, with an input's logarithm where that clearly helps.
        fitter = Fitter(
            self._fit_regression, self._fit_mixture_part, self._get_min_setting_count(data), device
        )
        if self._allows_log_inputs:
            data, regression = fit_with_best_input_scales(fitter, data)
        else:
            regression = fitter.fit(data)

        # 3. Choose the bounds and the shape of the distribution. Only a GP may become a mixture.
        is_formula = not (regression.calibrator and regression.predictor.has_posterior)
        held = HeldOutRuns.from_regression(regression, data)
        support, mixture = declared, None
        if regression.calibrator and self.distribution == "auto":
            support = select_support(regression, held, y[data.runs.row], declared)
            model = select_distribution(regression, held, support, None if is_formula else fitter)
            if isinstance(model, Regression):
                regression = model
            else:
                mixture = model

        # 4. `predict` gives the predictor's mean, unless a GP has a mixture, a bound or a skewed log output.
        has_skewed_median = support.log and regression.residual_quantiles is not None
        is_formula |= not (mixture or support.is_bounded or has_skewed_median)
        return OutputModel(
            name=name,
            region=data.runs.table.region,
            settings=data.x,
            replicate_variance=data.replicate_variance,
            run_range=[data.runs.y.min(), data.runs.y.max()],
            regression=regression,
            mixture=mixture,
            support=support,
            formula_range=declared if is_formula else None,
            outlier_rows=find_outliers(regression, held) if regression.calibrator else [],
        )

    def _fit_regression(self, data: TrainingData) -> Regression:
        predictor, held_out = self._fit_predictor(data)
        if held_out is None:
            held_out = cross_validate(lambda rows: self._fit_predictor(data[rows])[0], data)
        return Regression.from_predictor(predictor, data, held_out, calibrate=True)

    def _fit_mixture_part(self, data: TrainingData, parent: Regression) -> Regression:
        """The gate or a component of a mixture that may replace `parent`, whose choices it can reuse."""
        return self._fit_regression(data)

    # What a model implements.

    def _fit_predictor(self, data: TrainingData) -> tuple[Predictor, HeldOutMoments | None]:
        """The fitted predictor, and its held-out predictions. Without them it is cross-validated."""
        raise NotImplementedError

    def _check_parameters(self) -> None:
        """Raise for a bad parameter, before any work starts."""

    def _get_min_setting_count(self, data: TrainingData) -> int:
        """The fewest settings that the parameters allow in a fit to part of `data`."""
        return 2

    @property
    def _allows_log_inputs(self) -> bool:
        """Of inputs. It must be false where a given parameter is in the units of the inputs."""
        return False

    @property
    def _max_one_thread_settings(self) -> int:
        """Up to so many, a fit uses `run_on_one_thread`. A user's code may rely on the caller's thread."""
        return 0

    # Predictions.

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The prediction at each row and, if asked, the standard deviation of a new run there.

        With `output_transform="log"` the prediction is the median.
        """
        return self._predict(X, return_std, include_noise=True)

    def predict_interval(self, X: Any, level: ArrayLike = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The low and high ends of an interval that holds a new run with probability `level`.

        A list of levels adds a first axis.
        """
        low, high = self._stack_outputs([forecast.interval(level) for forecast in self.forecast(X)])
        return low, high

    def predict_gradient(self, X: Any) -> np.ndarray:
        """The slope of the prediction along each input, in the user's units, on a last axis.

        It is zero for a constant column and NaN for a category.
        """
        gradients = self._map_outputs(lambda output, x: output.predict_gradient(x), X)
        return gradients[0] if self.fitted_.is_vector else np.stack(gradients, 1)

    def forecast(self, X: Any, outputs: Sequence[str] | None = None) -> list[PredictiveDistribution]:
        """For each output, or each of those named, the predictive distribution of a new run at each row."""
        return self._map_outputs(lambda output, x: output.predict_distribution(x), X, outputs)

    def means(self, X: Any, outputs: Sequence[str] | None = None) -> list[np.ndarray]:
        """For each output, or each of those named, the mean of `forecast`, often at far less cost."""
        return self._map_outputs(lambda output, x: output.predict_mean(x), X, outputs)

    def held_out(self, outputs: Sequence[str] | None = None) -> list[Any]:
        """For each output, a sample of the sites as predicted without their own runs.

        The index is the row of `sites_`. `actual` is the mean of the runs there, and `mean` and `sd` predict
        it, as `mean` and `run_sd` do `run`, the first run there. All are of the logarithm, if that was taken.
        A model file of version 1 has none.
        """
        tables = []
        for output in self._get_outputs(outputs):
            columns = {name: column.cpu().numpy() for name, column in output.regression.held_out.items()}
            tables.append(pd.DataFrame(columns).set_index("site")[HELD_OUT_COLUMNS] if columns else None)
        return tables

    def predict_outputs(
        self,
        X: Any,
        outputs: Sequence[str] | None = None,
        return_std: bool = False,
        include_noise: bool = True,
    ) -> list[Any]:
        """For each output, or each of those named, what `predict` gives for it alone."""

        def predict_output(output: OutputModel, x: Tensor) -> Any:
            answer: Any = output.predict_with_sd(x, include_noise) if return_std else output.predict(x)
            output.warn_of_overshoot(answer[0] if return_std else answer)
            return answer

        return self._map_outputs(predict_output, X, outputs)

    def _predict(self, X: Any, return_std: bool, include_noise: bool) -> Any:
        answer = self._stack_outputs(self.predict_outputs(X, None, return_std, include_noise))
        return tuple(answer) if return_std else answer

    @apply_torch_settings()
    def _map_outputs(
        self, function: Callable[[OutputModel, Tensor], T], X: Any, names: Sequence[str] | None = None
    ) -> list[T]:
        """Apply `function` to each output, and to the rows of X as that output scales them."""

        @cache
        def scale(inputs: Inputs, device: torch.device) -> Tensor:
            return torch.as_tensor(inputs.scale(X), device=device)

        outputs = _show_progress(self._get_outputs(names), "Predicting")
        return [function(output, scale(output.inputs, output.settings.device)) for output in outputs]

    def _stack_outputs(self, answers: list) -> np.ndarray:
        """From an entry per output to a last axis of outputs, unless y was a vector."""
        return np.array(answers[0]) if self.fitted_.is_vector else np.stack(answers, -1)

    # The fitted state.

    def to_arrays(self) -> Arrays:
        """The fitted state, as named arrays of numbers."""
        return serialization.to_arrays({"outputs": self._get_outputs(), "vector": self.fitted_.is_vector})

    @apply_torch_settings()
    def from_arrays(self, arrays: Arrays) -> Self:
        """Become fitted, with the state that `to_arrays` gave."""
        self._set_state(serialization.from_arrays(arrays, check_device(self.device)))
        return self

    def _set_state(self, state: State) -> None:
        self.fitted_ = FittedOutputs(state["outputs"], state["vector"])

    @property
    def inputs_(self) -> Inputs:
        """The inputs' names, ranges and categories, and the first output's `logs`."""
        return self.fitted_.outputs[0].inputs

    @property
    def region_(self) -> Region:
        """Where the runs were: `.covers(X)` and `.cautions`."""
        return self.fitted_.outputs[0].region

    @property
    def output_names_(self) -> list[str]:
        return [output.name for output in self.fitted_.outputs]

    @property
    def log_outputs_(self) -> list[str]:
        """The outputs that are modeled on their logarithms, whose predictions are medians."""
        return [output.name for output in self.fitted_.outputs if output.support.log]

    @property
    def sites_(self) -> np.ndarray:
        """The distinct training rows (settings), encoded and sorted."""
        return self.inputs_.unscale(self.fitted_.outputs[0].settings).cpu().numpy()

    @property
    def replicate_variance_(self) -> np.ndarray:
        """For each output, the variance between runs at one setting (of the log, if transformed), or NaN."""
        return np.array([output.replicate_variance for output in self.fitted_.outputs])

    @property
    def n_features_in_(self) -> int:
        return len(self.inputs_.names)

    @property
    def feature_names_in_(self) -> np.ndarray:
        if not self.inputs_.named:
            raise AttributeError("The model was fitted on an array, whose columns have no names.")
        return np.array(self.inputs_.names, dtype=object)

    def _read_predictors(self, read: Callable[[Any, Inputs], Any]) -> Any:
        """A value read from the predictor and its inputs, or a list of them if y had columns."""
        values = [read(output.regression.predictor, output.inputs) for output in self._get_outputs()]
        values = [
            value.numpy(force=True).copy()[()] if isinstance(value, Tensor) else value for value in values
        ]
        return values[0] if self.fitted_.is_vector else values

    def _get_outputs(self, names: Sequence[str] | None = None) -> list[OutputModel]:
        check_is_fitted(self)
        by_name = {output.name: output for output in self.fitted_.outputs}
        check_known(names or [], list(by_name), "output")
        return [by_name[name] for name in names or by_name]

    def __sklearn_is_fitted__(self) -> bool:
        return "fitted_" in vars(self)


@dataclass(eq=False, repr=False)
class FittedOutputs:
    outputs: list[OutputModel]
    is_vector: bool  # y came as one

    def __post_init__(self) -> None:
        _share_cache_budget(self.outputs, len(self.outputs))

    def __reduce__(self) -> tuple:
        """As plain bytes: multiprocessing would hold a file open for each tensor."""
        return _unpickle_outputs, (cloudpickle.dumps(vars(self)),)


@apply_torch_settings()
def _unpickle_outputs(data: bytes) -> FittedOutputs:
    return FittedOutputs(**pickle.loads(data))


def _share_cache_budget(outputs: list[OutputModel], output_count: int) -> None:
    """Predictors cache in output order until MAX_CACHE_ELEMENTS is reached. Unused ones cache nothing."""
    budget = MAX_CACHE_ELEMENTS
    for output in outputs:
        if output.mixture:
            output.regression.predictor.set_cache_budget(0, is_only_predictor=False)
        for regression in output.model.get_regressions():
            budget -= regression.predictor.set_cache_budget(budget, output_count == 1 and not output.mixture)


def _show_progress(jobs: list, description: str) -> Any:
    """With a progress bar, unless there is only one job."""
    return track_progress(jobs, description) if len(jobs) > 1 else jobs
