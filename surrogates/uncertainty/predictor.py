"""What every model fits for an output, and what that predicts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surrogates.numerics.chunking import compute_row_gradients
from surrogates.numerics.sampling import assign_folds
from surrogates.preprocessing.training_data import TrainingData
from surrogates.serialization import serializable

NORMAL_DOF = 1e9  # a Student-t with so many degrees of freedom is a normal distribution
MAX_HELD_OUT = 5000  # settings: more residuals would hardly change the calibration


class Moments(NamedTuple):
    """Of a new run at each query."""

    mean: Tensor
    variance: Tensor  # of that mean, as an estimate of the true one
    noise: Tensor  # the variance of a run about the true mean
    dof: Tensor  # of a Student-t

    @classmethod
    def from_mean(cls, mean: Tensor) -> "Moments":
        """For a model that has no variance of its own. Calibration supplies the size."""
        return cls(mean, torch.zeros_like(mean), torch.ones_like(mean), torch.full_like(mean, NORMAL_DOF))

    @property
    def total_variance(self) -> Tensor:
        return self.variance + self.noise

    def scale_variances(self, factor: Tensor | float) -> "Moments":
        return self._replace(variance=factor * self.variance, noise=factor * self.noise)


class HeldOutMoments(NamedTuple):
    """What a predictor gives for some of its settings, each without its own runs or those of its group."""

    rows: Tensor  # in random order
    moments: Moments
    tuned_count: float = 0  # of the parameters that were tuned on these same settings


class Predictor:
    """One output's fitted function of the scaled inputs. It needs only `predict_mean`."""

    # A GP's variance is a posterior: it tells error from noise, and grows with the distance from the runs.
    has_posterior = False

    @property
    def query_size(self) -> int:
        """About how many elements `predict_mean` holds in memory for each query."""
        return 1

    def predict_mean(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def predict_moments(self, x: Tensor) -> Moments:
        return Moments.from_mean(self.predict_mean(x))

    def predict_gradient(self, x: Tensor) -> Tensor:
        """Of the mean, with a row per query."""
        return compute_row_gradients(self.predict_mean, self.query_size, x)

    def embed(self, x: Tensor) -> Tensor:
        """Coordinates in which Euclidean distance measures how similar two settings are."""
        return x

    def set_cache_budget(self, budget: int, is_only_predictor: bool) -> int:
        """Cache at most `budget` elements that could be recomputed, and return how many it will cache."""
        return 0

    def share_training_data(self, parent: Any, rows: Tensor) -> None:
        """Free its training data, if it can use these `rows` of the data of `parent`, a like predictor."""


@serializable("plane")
@dataclass(eq=False, repr=False)
class Plane(Predictor):
    level: Tensor | float
    slopes: Tensor

    def predict_mean(self, x: Tensor) -> Tensor:
        return self.level + x @ self.slopes


def cross_validate(fit: Callable[[Tensor], Predictor], data: TrainingData) -> HeldOutMoments:
    """Held-out predictions by refitting, for a model with no shortcut. `fit` takes a mask of the settings."""
    order = data.sample_rows(len(data))
    folds = assign_folds(order.argsort() if data.group is None else data.group)
    moments = data.y.new_full((4, len(data)), torch.nan)
    for fold in folds.unique():
        if data.group is not None or moments[0].isfinite().sum() < MAX_HELD_OUT:  # groups may be few
            moments[:, folds == fold] = torch.stack(fit(folds != fold).predict_moments(data.x[folds == fold]))
    rows = order[moments[0, order].isfinite()][:MAX_HELD_OUT]
    return HeldOutMoments(rows, Moments(*moments[:, rows]))
