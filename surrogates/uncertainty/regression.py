"""A fitted predictor with its calibration, which together give a distribution of one mode."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from surrogates.preprocessing.training_data import TrainingData
from surrogates.progress import track_progress
from surrogates.serialization import serializable
from surrogates.uncertainty.calibration import VarianceCalibrator
from surrogates.uncertainty.censoring import Censoring
from surrogates.uncertainty.distribution import PredictiveDistribution
from surrogates.uncertainty.families import Empirical, StudentT
from surrogates.uncertainty.predictor import NORMAL_DOF, HeldOutMoments, Moments, Predictor
from surrogates.uncertainty.quantile_table import QuantileTable, estimate_quantiles
from surrogates.uncertainty.support import Support

BATCH_SIZE = 100_000  # queries


class ConditionalModel:
    """Gives the distribution of a new run, before any rounding, as a function of the scaled inputs."""

    def predict_distribution(
        self, x: Tensor, support: Support, settings: np.ndarray | None = None
    ) -> PredictiveDistribution:
        """If `x` are training settings, `settings` has their indices, and their own runs are held out."""
        raise NotImplementedError

    def get_regressions(self) -> list["Regression"]:
        """Those that its predictions use."""
        return []


@serializable("regression")
@dataclass(eq=False, repr=False)
class Regression(ConditionalModel):
    predictor: Predictor
    calibrator: VarianceCalibrator | None  # without one, the predictor's own posterior is used
    held_out: dict[str, Tensor]  # see `Surrogate.held_out`
    residual_quantiles: Tensor | None = None  # standardized; without them, the distribution is a Student-t

    @classmethod
    def from_predictor(
        cls, predictor: Predictor, data: TrainingData, held_out: HeldOutMoments, calibrate: bool
    ) -> "Regression":
        calibrator = None
        if calibrate:
            calibrator, held_out = VarianceCalibrator.fit(predictor, data, held_out)
        rows, moments, _ = held_out
        columns = {
            "site": torch.as_tensor(data.setting_index, device=rows.device)[rows],
            "actual": data.y[rows],
            "mean": moments.mean,
            "sd": (moments.variance + moments.noise / data.count[rows]).sqrt(),
            "run_sd": moments.total_variance.sqrt(),
            "variance": moments.variance,
            "run": data.y.new_tensor(data.runs.get_first_values())[rows],
        }
        return cls(predictor, calibrator, columns)

    def with_empirical_shape(self, residuals: np.ndarray) -> "Regression":
        """With the shape of these standardized held-out residuals, about the same mean."""
        quantiles = estimate_quantiles(residuals)
        mean, variance = QuantileTable(quantiles).compute_moments()
        return replace(self, residual_quantiles=torch.from_numpy((quantiles - mean) / np.sqrt(variance)))

    def predict_mean(self, x: Tensor) -> Tensor:
        """The predictor's formula, on the model's scale."""
        return torch.cat([self.predictor.predict_mean(batch) for batch in split_batches(x)])

    def predict_moments(self, x: Tensor, settings: np.ndarray | None = None) -> np.ndarray:
        """The fields of `Moments`, as the rows of an array."""
        if settings is None:
            return torch.cat(
                [torch.stack(self._calibrate(batch)).cpu() for batch in split_batches(x)], 1
            ).numpy()
        held_out = {name: column.cpu().numpy() for name, column in self.held_out.items()}
        order = held_out["site"].argsort()
        index = order[np.searchsorted(held_out["site"], settings, sorter=order).clip(max=len(order) - 1)]
        moments = np.zeros((4, len(x)))
        moments[0] = held_out["mean"][index]
        moments[1] = held_out["variance"][index]
        moments[2] = (held_out["run_sd"][index] ** 2 - moments[1]).clip(min=0)
        moments[3] = self.calibrator.dof if self.calibrator else NORMAL_DOF
        # A mixture component has no runs at some settings, so its plain prediction is held out there.
        has_no_runs = held_out["site"][index] != settings
        if has_no_runs.any():
            moments[:, has_no_runs] = self.predict_moments(x[has_no_runs])
        return moments

    def predict_distribution(
        self, x: Tensor, support: Support, settings: np.ndarray | None = None
    ) -> PredictiveDistribution:
        mean, error_variance, noise, dof = self.predict_moments(x, settings)
        low, high = support.to_model_scale([support.low, support.high])
        mean = mean.clip(low, high)
        variance = support.subtract_rounding(error_variance + noise)
        if self.predictor.has_posterior:
            variance = np.maximum(variance, error_variance)
        else:
            error_variance = variance
        if support.is_bounded and self.calibrator and self.predictor.has_posterior:
            # A GP already estimates the mean of the censored runs, so censoring the noise must not move it.
            standard = self._build_distribution(*np.array([[0], [1], [1], [self.calibrator.dof]])).tabulate()
            censoring = Censoring(QuantileTable(standard.values[0]), low, high)
            target = censoring.compute_mean(mean, np.sqrt(error_variance))
            mean = censoring.solve_location(target, np.sqrt(variance))
        return support.restrict(self._build_distribution(mean, variance, error_variance, dof))

    def _build_distribution(
        self, mean: np.ndarray, variance: np.ndarray, error_variance: np.ndarray, dof: np.ndarray
    ) -> PredictiveDistribution:
        if self.residual_quantiles is None:
            return StudentT(mean, variance, error_variance, dof)
        return Empirical(mean, np.sqrt(variance), error_variance, self.residual_quantiles.cpu().numpy()[None])

    def get_regressions(self) -> list["Regression"]:
        return [self]

    def _calibrate(self, x: Tensor) -> Moments:
        return (
            self.calibrator.calibrate(self.predictor, x)
            if self.calibrator
            else self.predictor.predict_moments(x)
        )


def split_batches(x: Tensor) -> Iterable[Tensor]:
    batches = list(x.split(BATCH_SIZE))
    return track_progress(batches, "Predicting") if len(batches) > 1 else batches
