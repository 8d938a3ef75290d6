"""A bimodal output, as when an epidemic dies out or takes off: w(x) upper(x) + (1 - w(x)) lower(x)."""

from dataclasses import dataclass

import numpy as np
from scipy import special
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from surrogates.serialization import serializable
from surrogates.uncertainty.distribution import PredictiveDistribution
from surrogates.uncertainty.families import Mixture, PointMass
from surrogates.uncertainty.regression import ConditionalModel, Regression
from surrogates.uncertainty.support import Support

MIN_GATE_SHARE = 0.02  # a regression on zeros and ones tells no finer probabilities apart than this
INPUT_SCALE = 3  # gives an input in [0, 1] a standard deviation of about 1, as ridge penalties assume


@serializable("constant_component")
@dataclass(eq=False, repr=False)
class ConstantComponent(ConditionalModel):
    """A mixture component whose runs all have one value, in the output's units."""

    value: float

    def predict_distribution(
        self, x: Tensor, support: Support, settings: np.ndarray | None = None
    ) -> PredictiveDistribution:
        return PointMass(np.full(len(x), self.value))


@serializable("gate")
@dataclass(eq=False, repr=False)
class Gate:
    """The weight w(x): a regression on zeros and ones, made a probability by Platt's scaling.

    The inputs are further covariates, so that a linear trend takes over where the regression has overfitted.
    """

    regression: Regression
    intercept: float
    coefficients: Tensor

    @classmethod
    def fit(cls, regression: Regression, x: Tensor, settings: np.ndarray, is_upper: np.ndarray) -> "Gate":
        """The other arguments have an entry for each of some held-out runs."""
        shares = regression.predict_moments(x, settings)[0]
        platt = LogisticRegression().fit(compute_gate_features(shares, x), is_upper)
        return cls(regression, float(platt.intercept_[0]), x.new_tensor(platt.coef_[0]))

    def predict_weight(self, x: Tensor, settings: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The weight, and its variance as an estimate."""
        shares, variance, noise, _ = self.regression.predict_moments(x, settings)
        log_odds = self.intercept + compute_gate_features(shares, x) @ self.coefficients.cpu().numpy()
        weight = special.expit(log_odds)
        # Far from the runs, either mode may occur.
        assert self.regression.calibrator
        floor = self.regression.calibrator.floor
        remoteness = (floor.compute_sd(x, has_posterior=True) / floor.output_sd).square().clamp_max(1)
        weight += remoteness.cpu().numpy() * (0.5 - weight)
        # A stretch of runs that all fell in one mode has no residuals, but the other mode may just be rare.
        typical = float(self.regression.held_out["run_sd"].square().mean())
        return weight, np.maximum(variance, typical * variance * noise / (variance + noise) ** 2)


def compute_gate_features(shares: np.ndarray, x: Tensor) -> np.ndarray:
    log_odds = special.logit(shares.clip(MIN_GATE_SHARE, 1 - MIN_GATE_SHARE))
    return np.column_stack([log_odds, INPUT_SCALE * x.cpu().numpy()])


@serializable("mixture_of_experts")
@dataclass(eq=False, repr=False)
class MixtureOfExperts(ConditionalModel):
    gate: Gate
    lower: ConditionalModel
    upper: ConditionalModel

    def predict_distribution(
        self, x: Tensor, support: Support, settings: np.ndarray | None = None
    ) -> PredictiveDistribution:
        lower = self.lower.predict_distribution(x, support, settings)
        upper = self.upper.predict_distribution(x, support, settings)
        return Mixture(*self.gate.predict_weight(x, settings), lower, upper)

    def get_regressions(self) -> list[Regression]:
        return [self.gate.regression, *self.lower.get_regressions(), *self.upper.get_regressions()]
