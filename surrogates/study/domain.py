"""A fitted model together with a parameter space that is validated against its training runs."""

import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from surrogates.base import Surrogate
from surrogates.checks import check_known
from surrogates.models.curves import Curves
from surrogates.models.multi_output import MultiOutput
from surrogates.numerics.parallel import apply_torch_settings
from surrogates.preprocessing.encoding import Column, propose_log_offset
from surrogates.reports.rounding import format_range
from surrogates.study.parameter_space import Bounds, Choice, Floats, ParameterSpace, Range
from surrogates.uncertainty.distribution import PredictiveDistribution
from surrogates.uncertainty.output_model import OutputModel
from surrogates.uncertainty.support import Support

Model = Surrogate | Curves
MAX_GRID_LEVELS = 20  # up to this many integers on a grid may be levels of a continuous input
MAX_OUTSIDE_FRACTION = 0.25  # of the query points outside the training region, without a caution
MAX_RELATIVE_ERROR = 0.5  # error over the sd of the predictions; a Sobol index can then be off by 0.4
ADD_RUNS = "Add runs at new settings, and fit the surrogate again."


def _infer_bounds(column: Column, values: pd.Series, is_scattered: bool) -> Any:
    """The bounds from which `values` were probably drawn. `is_scattered` is false for a grid design."""
    if column.levels:
        return {"choices": column.values or column.levels}
    low, high = column.low, column.high
    distinct = np.unique(values.to_numpy(float))
    if len(distinct) == 2:
        return [False, True] if (low, high) == (0, 1) else (low, high)
    has_integer_values = not (distinct % 1).any() and max(-low, high) < 1e9
    is_integer = has_integer_values and (is_scattered or len(distinct) > MAX_GRID_LEVELS)
    is_log = propose_log_offset(distinct, min_ratio=10) == 0
    return (low, high, *compress(["integer", "log"], [is_integer, is_log]))


def compute_design_margin(setting_count: int) -> float:
    """The fraction of its bounds that a design of this size may leave empty at each end."""
    return float(np.clip(5 / setting_count, 0.01, 0.15))


def find_output_cautions(
    output: str, varies: bool, relative_error: float, remedy: str = ADD_RUNS
) -> list[str]:
    """A caution if the output is constant, or if its `relative_error` exceeds MAX_RELATIVE_ERROR."""
    if not varies:
        return [f"{output} is constant over these bounds. Check the simulator's output, or widen the bounds."]
    if relative_error > MAX_RELATIVE_ERROR:
        return [
            f"The surrogate of {output} is too poor for precise results: its estimated error is at least "
            f"{relative_error:.0%} of the standard deviation of its predictions. {remedy}"
        ]
    return []


def _decode_settings(output: OutputModel) -> pd.DataFrame:
    return pd.DataFrame(output.inputs.decode(output.settings.cpu().numpy()), columns=output.inputs.names)


class Domain:
    """`bounds` defaults to the ranges of the training runs. Predictions have a column per output."""

    def __init__(self, model: Any, bounds: Bounds | None):
        if isinstance(model, MultiOutput):
            model.check_no_curves()
        if not isinstance(model, Model):
            raise TypeError(
                f"This call needs a model with error bars, not {type(model).__name__}. "
                "Fit it as surrogates.Calibrated(regressor), or enter it in compare."
            )
        check_is_fitted(model)
        # For a curve, the outputs are the principal scores and the total.
        self.curves: Curves | None = model if isinstance(model, Curves) else None
        model = self.curves.model_ if self.curves else model
        self.model = model
        self._has_inferred_bounds = bounds is None
        self.outputs: list[str] = model.output_names_
        self.output_models = {output.name: output for output in model.fitted_.outputs}
        # Runs may have failed for some outputs only. The output with the most settings shows the design.
        self._reference = max(model.fitted_.outputs, key=lambda output: len(output.settings))
        inputs = self._reference.inputs
        sites = _decode_settings(self._reference)
        if bounds is None:
            is_scattered = sites.nunique().max() > len(sites) / 2
            bounds = {
                c.name: _infer_bounds(c, sites[c.name], is_scattered) for c in inputs.columns if c.width
            }
        self.space = ParameterSpace(bounds)
        self.names = names = list(self.space.inputs)
        # An array's columns have no names, so they take the names in `bounds`, in order.
        if not inputs.named and len(names) == len(inputs.names) and not set(names) <= set(sites):
            sites.columns = pd.Index(names)
        self.columns = dict(zip(sites, inputs.columns, strict=True))
        check_known(names, list(sites), "input")
        self._constant_inputs = {name: sites[name][0] for name in sites if name not in names}
        missing = [name for name in self._constant_inputs if self.columns[name].width]
        if missing:
            raise ValueError(
                f'bounds lacks the inputs {missing}. To hold one fixed, write {{"choices": [x]}}.'
            )
        self.sites = sites[names]  # the distinct training rows
        for name, bound in self.space.inputs.items():
            levels = self.columns[name].levels
            if levels and not isinstance(bound, Choice):
                raise ValueError(f"{name!r} is a category, so its bounds are a list of levels: {levels}.")
        dependent = [
            name for name, column in self.columns.items() if column.name in model.region_.tied_inputs
        ]
        if any(self.space.inputs[name].count > 1 for name in dependent):
            raise ValueError(
                f"In the runs, the inputs {dependent} determine one another, as shares that sum to one do. "
                "Refit on inputs that can vary independently: for shares a, b and c, on a and b / (1 - a)."
            )

    def check_columns(self, table: Any, argument_name: str = "X") -> pd.DataFrame:
        if not isinstance(table, pd.DataFrame) or not set(self.names) <= set(table):
            raise ValueError(f"{argument_name} must be a DataFrame with the columns {self.names}.")
        return table

    def complete_inputs(self, table: pd.DataFrame) -> pd.DataFrame:
        """The model's inputs, in its order, with the constant ones filled in."""
        if list(self.check_columns(table)) == list(self.columns) and not self._constant_inputs:
            return table
        return table.assign(**self._constant_inputs)[list(self.columns)]

    def encode(self, table: pd.DataFrame) -> Floats:
        """The rows in the model's own coordinates."""
        return self._reference.inputs.scale(self.complete_inputs(table))

    def get_model(self, name: str) -> Surrogate:
        """The estimator of one output."""
        return getattr(self.model, "models_", {}).get(name, self.model)

    def get_run_means(self, name: str) -> tuple[pd.DataFrame, Floats]:
        """An output's recorded settings, at most a few thousand, and the runs' mean at each, on its scale."""
        (held_out,) = self.model.held_out([name])
        means = pd.Series(dtype=float) if held_out is None else held_out["actual"].sort_index()
        settings = _decode_settings(self.output_models[name]).set_axis(list(self.columns), axis=1)
        return settings.loc[means.index].reset_index(drop=True), means.to_numpy()

    def get_output_limits(self, name: str) -> tuple[float, float]:
        """Of an output's mean: its support, and 0 if no run is negative. For a curve, if no prediction is."""
        if self.curves:
            return 0 if self.predict_steps(self.sites[:100]).min(axis=None) >= 0 else -np.inf, np.inf
        output = self.output_models[name]
        is_nonnegative = output.support.log or output.run_range[0] >= 0
        return max(output.support.low, 0 if is_nonnegative else -np.inf), output.support.high

    def separates_noise(self, name: str) -> bool:
        """Whether the model of an output, or of a curve, tells its own error from the simulator's noise."""
        return self.output_models[self.outputs[0] if self.curves else name].regression.predictor.has_posterior

    def estimate_error_share(self, name: str) -> float:
        """The share of `sd(include_noise=False)**2` that is error. Outside a GP, that includes the noise."""
        output = self.output_models[name]
        (held_out,) = self.model.held_out([name])
        if self.separates_noise(name) or held_out is None:
            return 1.0
        unexplained = 1 - output.replicate_variance / max(np.mean(held_out["run_sd"] ** 2), 1e-300)
        # That difference is imprecise, so add the relative standard error of a variance.
        return np.fmin(1, np.maximum(unexplained, 0) + np.sqrt(2 / len(output.settings)))

    def predict(self, table: pd.DataFrame, outputs: Sequence[str] | None = None) -> pd.DataFrame:
        predictions = self.model.predict_outputs(self.complete_inputs(table), outputs)
        return pd.DataFrame(np.column_stack(predictions), columns=outputs or self.outputs)

    def forecast(
        self, table: pd.DataFrame, outputs: Sequence[str] | None = None
    ) -> list[PredictiveDistribution]:
        return self.model.forecast(self.complete_inputs(table), outputs)

    @apply_torch_settings()
    def predict_mean(self, table: pd.DataFrame, name: str) -> Floats:
        """An output's mean. For a log model that is not `predict`, which is the median."""
        prediction = self.predict(table, [name])[name].to_numpy()
        output = self.output_models[name]
        if not output.support.log:
            return prediction
        x = output.settings.new_tensor(output.inputs.scale(self.complete_inputs(table)))
        _, error_variance, noise, _ = output.regression.predict_moments(x)
        # The model's error also lifts the predictive mean above the median, without limit far from the runs.
        # Only the noise's share of that gap belongs to the simulator; for a lognormal this is exact.
        noise_share = noise / (noise + error_variance).clip(1e-300)
        return prediction * (output.predict_mean(x) / prediction) ** noise_share

    @apply_torch_settings()
    def predict_log_mean(self, table: pd.DataFrame, name: str) -> tuple[Floats, Floats]:
        """For a log model: the logarithm of the output's mean, as for a lognormal, and that estimate's sd."""
        output = self.output_models[name]
        x = output.settings.new_tensor(output.inputs.scale(self.complete_inputs(table)))
        log_forecast = output.regression.predict_distribution(x, Support())
        error_sd = log_forecast.sd(include_noise=False)
        return log_forecast.mean + (log_forecast.sd() ** 2 - error_sd**2) / 2, error_sd

    def estimate_variances(self, table: pd.DataFrame) -> tuple[Floats, Floats]:
        """The variance of the model's error at each row, and the mean variance of the noise, or NaN."""
        errors = []
        noises = []
        for forecast, output in zip(self.forecast(table), self.output_models.values(), strict=True):
            pooled = output.replicate_variance
            total = forecast.sd() ** 2
            error = forecast.sd(include_noise=False) ** 2
            noise = np.mean(forecast.mean**2) * np.expm1(pooled) if output.support.log else pooled
            if self.separates_noise(output.name) and np.isnan(noise):
                noise = np.mean(total - error)
            errors.append(error * self.estimate_error_share(output.name))
            noises.append(noise)
        return np.column_stack(errors), np.array(noises)

    def predict_steps(self, table: pd.DataFrame) -> pd.DataFrame:
        """Each output's mean or, for a curve, each step's."""
        if self.curves:
            scores = self.curves.predict_scores(self.complete_inputs(table))  # simulating would take minutes
            return pd.DataFrame(self.curves.basis_.compute_mean(scores), columns=self.curves.output_names_)
        if self.model.log_outputs_:
            return pd.DataFrame({name: self.predict_mean(table, name) for name in self.outputs})
        return self.predict(table)

    def estimate_step_variances(self, table: pd.DataFrame) -> tuple[Floats, Floats]:
        """`estimate_variances` per step. The truncation variance is split like the last component's."""
        errors, noise = self.estimate_variances(table)
        if self.curves is None:
            return errors, noise
        weights = self.curves.components_**2
        residual = self.curves.residual_variance_
        errors = errors[:, : len(weights)]
        noise = noise[: len(weights)]
        noise_fraction = np.nan_to_num(noise[-1] / (noise[-1] + errors[:, -1].mean() + 1e-300))
        return errors @ weights + (1 - noise_fraction) * residual, noise @ weights + noise_fraction * residual

    def collect_notes(self) -> list[str]:
        """Describes inferred bounds, or lists and warns of given bounds outside the training range."""
        if not self._has_inferred_bounds:
            messages = self._find_exceeded_ranges()
            for message in messages:
                warnings.warn(message, stacklevel=3)
            return messages
        ranges = {name: x for name, x in self.space.inputs.items() if isinstance(x, Range)}
        return [f"Took '{name}' as {x}, like the runs." for name, x in ranges.items() if x.log or x.integer]

    def find_cautions(self, sample: pd.DataFrame) -> list[str]:
        """Cautions about extrapolation, for the bounds and for the query points in `sample`."""
        cautions = self._find_exceeded_ranges()
        for subject, output in self._get_designs().items():
            outside_fraction = 1 - output.region.covers(self.complete_inputs(sample)).mean()
            if outside_fraction > MAX_OUTSIDE_FRACTION and output.region.cautions:
                summary = f"{outside_fraction:.0%} of the bounds lie away from the runs{subject}."
                cautions.append(" ".join([summary, *output.region.cautions]))
        return cautions

    def _get_designs(self) -> dict[str, OutputModel]:
        """Each output, by a phrase that names it; or only one, if all have as many settings and one range."""
        outputs = self.output_models
        if len({(len(output.settings), *output.inputs.ranges.values()) for output in outputs.values()}) == 1:
            return {"": self._reference}
        return {f" for '{name}'": output for name, output in outputs.items()}

    def _find_exceeded_ranges(self) -> list[str]:
        """A message for each bound that exceeds a training range by more than a design's usual margin."""
        messages = []
        for subject, output in self._get_designs().items():
            margin = compute_design_margin(len(output.settings))
            quantiles = np.array([margin, 1 - margin])
            columns = dict(zip(self.columns, output.inputs.columns, strict=True))
            for name, bound in self.space.inputs.items():
                column = columns[name]
                values = bound.levels if isinstance(bound, Choice) else bound.from_unit(quantiles)
                if not column.levels and (min(values) < column.low or max(values) > column.high):
                    messages.append(
                        f"The bounds of '{name}', {bound}, reach outside its training range{subject}, "
                        f"{format_range(column.low, column.high)}. The model extrapolates there: narrow "
                        "them, or add runs."
                    )
        return messages
