"""The training data, with the two columns that a Gaussian process adds."""

from dataclasses import dataclass

from torch import Tensor

from surrogates.preprocessing.training_data import TrainingData


@dataclass(eq=False, repr=False)
class GPData(TrainingData):
    h: Tensor  # the trend's regressors, which may be costly to evaluate
    relative_noise: Tensor  # the variance of a run here, over its average
