"""All that a model has learned about one output."""

import warnings
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from surrogates.numerics.custom_gradient import compute_central_differences
from surrogates.preprocessing.encoding import Inputs
from surrogates.preprocessing.region import Region
from surrogates.serialization import serializable
from surrogates.uncertainty.distribution import PredictiveDistribution
from surrogates.uncertainty.families import MAX_LOG
from surrogates.uncertainty.regression import ConditionalModel, Regression, split_batches
from surrogates.uncertainty.support import Support

MAX_OVERSHOOT = 3  # times the runs' range, beyond it: an uncalibrated GP warns of predictions further out


@serializable("output")
@dataclass(eq=False, repr=False)
class OutputModel:
    """It needs nothing of the model that fitted it, so outputs of different models can stand together.

    Its methods take scaled rows, and answer in the output's units.
    """

    name: str
    region: Region
    settings: Tensor
    replicate_variance: float
    run_range: list[float]  # the lowest and the highest run, on the model's scale
    regression: Regression  # the one fit to all runs
    mixture: ConditionalModel | None  # if set, it gives the distributions instead
    support: Support
    formula_range: Support | None  # if set, `predict` is the regression's formula, clipped to this
    outlier_rows: list[int] = field(default_factory=list)

    @property
    def inputs(self) -> Inputs:
        return self.region.inputs

    @property
    def model(self) -> ConditionalModel:
        return self.mixture or self.regression

    def predict_distribution(self, x: Tensor) -> PredictiveDistribution:
        return self.support.round(self.model.predict_distribution(x, self.support))

    def predict(self, x: Tensor) -> np.ndarray:
        """The model's formula, or else the mean of its distribution; for a log model, the median."""
        if self.formula_range:
            return self.formula_range.clip(self._predict_formula(x))
        distribution = self.model.predict_distribution(x, self.support)
        return distribution.quantile(0.5) if self.support.log else distribution.mean

    def predict_with_sd(self, x: Tensor, include_noise: bool) -> tuple[np.ndarray, np.ndarray]:
        distribution = self.predict_distribution(x)
        is_mean = not self.support.log and (not self.formula_range or not self.support.is_bounded)
        prediction = distribution.mean if is_mean else self.predict(x)
        return prediction, distribution.sd(include_noise)

    def predict_mean(self, x: Tensor) -> np.ndarray:
        """The mean of the distribution, without its variance where that has no effect."""
        if self.support.log or self.support.is_bounded or self.mixture:
            return self.model.predict_distribution(x, self.support).mean
        return self._predict_formula(x)

    def predict_gradient(self, x: Tensor) -> np.ndarray:
        """Of `predict`, in the user's inputs."""
        if not self.formula_range or self.mixture:  # it depends on variances, which have no autograd
            gradients = compute_central_differences(lambda x: x.new_tensor(self.predict(x)), x)
            return self.inputs.decode_gradients(x, gradients)
        gradients = torch.cat(
            [self.regression.predictor.predict_gradient(batch) for batch in split_batches(x)]
        )
        if self.support.log or self.formula_range.is_bounded:
            formula = self._predict_formula(x)
            slope = (self.formula_range.clip(formula) == formula) * (formula if self.support.log else 1.0)
            gradients *= x.new_tensor(slope)[:, None]
        return self.inputs.decode_gradients(x, gradients)

    def _predict_formula(self, x: Tensor) -> np.ndarray:
        mean = self.regression.predict_mean(x).cpu().numpy()
        return np.exp(mean.clip(-MAX_LOG, MAX_LOG)) if self.support.log else mean

    def warn_of_overshoot(self, predictions: np.ndarray) -> None:
        """An uncalibrated posterior has no error bars that could say so."""
        if self.regression.calibrator:
            return
        low, high = self.run_range
        values = self.support.to_model_scale(predictions)
        count = np.sum(
            np.abs(values - values.clip(low, high))
            > MAX_OVERSHOOT * max(high - low, 1e-9 * abs(high), 1e-100)
        )
        if count:
            warnings.warn(
                f"{count:,} predictions of {self.name!r} lie far beyond all the runs. A GP with noise=0 can "
                'swing so where runs are lacking. noise="auto" guards against that.',
                stacklevel=4,
            )
