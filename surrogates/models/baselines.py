"""The two models that any surrogate has to beat."""

import torch

from surrogates.base import Surrogate
from surrogates.preprocessing.training_data import TrainingData
from surrogates.uncertainty.predictor import MAX_HELD_OUT, HeldOutMoments, Moments, Plane, Predictor


class Linear(Surrogate):
    """Least squares on the inputs, with an intercept."""

    def _fit_predictor(self, data: TrainingData) -> tuple[Predictor, HeldOutMoments | None]:
        weights = data.count / data.count.sum()
        center = weights @ data.x
        level = weights @ data.y
        x = data.x - center
        # The pseudo-inverse allows inputs that depend on each other, as a category's columns do.
        inverse = torch.linalg.pinv(x.T @ (weights[:, None] * x), rtol=1e-12, hermitian=True)
        slopes = inverse @ (x.T @ (weights * (data.y - level)))
        plane = Plane(level - center @ slopes, slopes)
        if data.group is not None:
            return plane, None
        rows = data.sample_rows(MAX_HELD_OUT)
        leverage = weights[rows] * (1 + (x[rows] @ inverse * x[rows]).sum(1))
        held_out = data.y[rows] - (data.y[rows] - plane.predict_mean(data.x[rows])) / (1 - leverage)
        # A setting that alone decides a slope cannot be predicted by the others, except by their level.
        return plane, HeldOutMoments(rows, Moments.from_mean(held_out.where(leverage < 1 - 1e-9, level)), 1)


class Constant(Linear):
    """The mean of the runs, whatever the inputs."""

    def _fit_predictor(self, data: TrainingData) -> tuple[Predictor, HeldOutMoments]:
        plane = Plane(data.count @ data.y / data.count.sum(), torch.zeros_like(data.x[0]))
        rows = data.sample_rows(MAX_HELD_OUT)
        return plane, HeldOutMoments(rows, Moments.from_mean(plane.predict_mean(data.x[rows])), 1)
