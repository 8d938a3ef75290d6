"""Each replicated setting's own noise, where that differs from the variance function's by more than sampling.

The estimate is the moderated variance of Smyth (2004), "Linear models and empirical Bayes methods for
assessing differential expression in microarray experiments".
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special, stats
from torch import Tensor

from surrogates.numerics.neighbors import NeighborIndex, compute_taper_weights
from surrogates.preprocessing.training_data import TrainingData
from surrogates.serialization import serializable
from surrogates.uncertainty.predictor import Moments

PRIOR_DOF_GRID = np.array([1, 2, 4, 8, 16, 32, 1e6])  # the last says that all settings have the same noise
MIN_LOG_LIKELIHOOD_GAIN = 3  # a Bayes factor of 20
TAPER_POWER = 4  # what the variance function missed has no pattern, so it says little of other settings


@serializable("replicate_noise")
@dataclass(eq=False, repr=False)
class ReplicateNoise:
    points: Tensor
    noise: Tensor  # the variance of a run at each
    error: Tensor  # the squared error of the prediction there

    @classmethod
    def fit(cls, data: TrainingData, calibrated: Moments) -> "ReplicateNoise | None":
        """Every setting of `data` has replicates. None if their variances differ by no more than sampling."""
        dof = (data.count - 1).cpu().numpy()
        ratios = (data.scatter / calibrated.total_variance).cpu().numpy() / dof
        # Under an inverse gamma prior, a sample variance has an F distribution. Equal replicates say
        # more of a discrete output than of its variance, so they do not count here.
        prior_dof = PRIOR_DOF_GRID[:, None]
        ratio, own_dof = ratios[ratios > 0], dof[ratios > 0]
        log_bias = special.digamma(own_dof / 2) - special.digamma(prior_dof / 2) + np.log(prior_dof / own_dof)
        prior_ratio = np.exp(np.mean(np.log(ratio) - log_bias, axis=1, keepdims=True))
        log_likelihoods = stats.f.logpdf(ratio, own_dof, prior_dof, scale=prior_ratio).sum(axis=1)
        best = log_likelihoods.argmax()
        if log_likelihoods[best] < log_likelihoods[-1] + MIN_LOG_LIKELIHOOD_GAIN:
            return None
        # The posterior mean of each variance.
        moderated = (prior_dof[best] * prior_ratio[best] + dof * ratios) / np.maximum(
            prior_dof[best] + dof - 2, 1
        )
        noise = data.x.new_tensor(moderated) * calibrated.total_variance
        return cls(data.x, noise, (calibrated.mean - data.y).square() + noise / data.count)

    @cached_property
    def neighbors(self) -> NeighborIndex:
        return NeighborIndex(self.points)

    def adjust(self, x: Tensor, moments: Moments) -> Moments:
        """At a replicated setting its own runs show the noise and the error. Elsewhere `moments` stand."""
        nearest = self.neighbors.find_nearest(x, 2)
        weight = compute_taper_weights(self.neighbors.compute_squared_distances(x, nearest))[:, 0]
        weight = weight**TAPER_POWER
        variance = moments.variance.lerp(self.error[nearest[:, 0]], weight)
        return moments._replace(
            variance=variance, noise=moments.noise.lerp(self.noise[nearest[:, 0]], weight)
        )
