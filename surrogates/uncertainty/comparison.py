"""The one held-out comparison that decides on all inferred structure.

It judges an input's logarithm, a group effect, a bound, a skewed shape and a mixture. A candidate replaces
the present model only if its continuous ranked probability score (CRPS) on held-out runs is significantly
lower, by Diebold and Mariano's paired test. A setting counts once, as does a group of settings.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from scipy import special
from torch import Tensor

from surrogates.preprocessing.training_data import TrainingData
from surrogates.uncertainty.calibration import MAX_REPLICATES
from surrogates.uncertainty.distribution import CRPS_LEVELS, PredictiveDistribution, compute_crps
from surrogates.uncertainty.regression import ConditionalModel, Regression
from surrogates.uncertainty.support import Support

T = TypeVar("T")

SIGNIFICANCE = 0.05  # one-sided
MAX_SETTINGS = 2000  # more would seldom change a decision


@dataclass(eq=False, repr=False)
class HeldOutRuns:
    """The runs on which candidates are scored."""

    data: TrainingData
    x: Tensor  # their settings
    settings: np.ndarray  # the indices of those in the whole table
    index: np.ndarray  # of each run's setting in `x`
    rows: np.ndarray  # of each run in the table
    y: np.ndarray  # of each run, on the model's scale
    block: np.ndarray  # of each run; runs in different blocks are independent

    @classmethod
    def from_regression(cls, regression: Regression, data: TrainingData) -> "HeldOutRuns":
        settings = regression.held_out["site"][:MAX_SETTINGS].cpu().numpy()
        rows = torch.as_tensor(data.find_rows(settings), device=data.x.device)
        index, runs = data.sample_runs(rows, MAX_REPLICATES)
        block = index
        if data.group is not None:
            block = data.group[rows].unique(return_inverse=True)[1].cpu().numpy()[index]
        return cls(data, data.x[rows], settings, index, data.runs.row[runs], data.runs.y[runs], block)

    def get_mean_and_sd(self, regression: Regression) -> tuple[np.ndarray, np.ndarray]:
        """For each run, as predicted without its setting."""
        mean, variance, noise, _ = regression.predict_moments(self.x, self.settings)[:, self.index]
        return mean, np.sqrt(variance + noise)

    def predict_distribution(self, model: ConditionalModel, support: Support) -> PredictiveDistribution:
        """For each setting, as predicted without it."""
        return support.round(model.predict_distribution(self.x, support, self.settings))

    def score(self, model: ConditionalModel, support: Support) -> np.ndarray:
        return self.score_distribution(self.predict_distribution(model, support), support)

    def score_distribution(self, distribution: PredictiveDistribution, support: Support) -> np.ndarray:
        """The mean CRPS in each block, on the model's scale."""
        quantiles = distribution.quantile(CRPS_LEVELS).T
        crps = compute_crps(support.to_model_scale(quantiles)[self.index], self.y)
        return np.bincount(self.block, crps) / np.bincount(self.block)


def is_significantly_better(candidate_scores: np.ndarray, baseline_scores: np.ndarray) -> bool:
    gains = baseline_scores - candidate_scores
    standard_error = gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() > special.stdtrit(len(gains) - 1, 1 - SIGNIFICANCE) * standard_error)


def select_best(baseline: T, candidates: Iterable[T], score: Callable[[T], np.ndarray]) -> T:
    """Each candidate in turn replaces the best so far if it is significantly better."""
    best, best_scores = baseline, None
    for candidate in candidates:
        best_scores = score(best) if best_scores is None else best_scores
        scores = score(candidate)
        if is_significantly_better(scores, best_scores):
            best, best_scores = candidate, scores
    return best
