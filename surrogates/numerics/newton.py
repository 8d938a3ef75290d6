"""Newton's method within bounds, damped as Levenberg and Marquardt do, for a log likelihood."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

INITIAL_DAMPING = 0.02  # of each parameter's curvature
DAMPING_DECAY = 6  # after a good step
MIN_DAMPING = 1e-5  # with which the remaining gain is estimated
MIN_CURVATURE = 0.5  # about that of a weak prior
FLAT_STEP = 4  # how far a parameter without curvature aims
MAX_STEP = 2.5
REMAINING_GAIN_FACTOR = 3  # what a search may still gain, over what its next step does


class Evaluation(NamedTuple):
    """The derivatives cost twice as much as the value, and a search's last point needs none."""

    value: float
    differentiate: Callable[[], tuple[Tensor, Tensor]]  # the gradient, and a positive semidefinite curvature


class Budget(NamedTuple):
    """A step is taken only if it should gain `tolerance`, plus this `share` of the gain so far."""

    steps: int
    tolerance: float
    share: float = 0.0
    target: float = np.inf  # a search stops once it has no prospect of getting below this


@dataclass
class QuadraticModel:
    """The loss near the present point. It corrects the given curvature by the steps so far, as BFGS does."""

    gradient: np.ndarray
    base_curvature: np.ndarray
    secants: list[tuple[np.ndarray, np.ndarray]]  # each step so far, and how it changed the gradient

    @classmethod
    def update(cls, previous: "QuadraticModel | None", step: Any, evaluation: Evaluation) -> "QuadraticModel":
        gradient, curvature = map(_to_finite_array, evaluation.differentiate())
        secants = [*previous.secants, (step, gradient - previous.gradient)] if previous else []
        np.fill_diagonal(curvature, np.abs(curvature.diagonal()) + MIN_CURVATURE)
        return cls(gradient, curvature, secants)

    @cached_property
    def curvature(self) -> np.ndarray:
        curvature = self.base_curvature
        for step, change in self.secants if len(self.secants) > 1 else []:  # a first step alone misleads
            predicted_change = curvature @ step
            observed, predicted = step @ change, step @ predicted_change
            if observed < predicted / 4:  # Powell's damping keeps it positive
                weight = (predicted / 4 - observed) / (predicted - observed)
                change = change + weight * (predicted_change - change)
            curvature = curvature + np.outer(change, change) / (step @ change)
            curvature -= np.outer(predicted_change, predicted_change) / predicted
        return curvature

    def compute_step(self, damping: float, is_free: np.ndarray) -> np.ndarray:
        ridge = damping * self.base_curvature.diagonal() + np.abs(self.gradient) / FLAT_STEP
        damped = self.curvature + np.diag(ridge)
        step = np.zeros_like(self.gradient)
        step[is_free] = -np.linalg.solve(damped[np.ix_(is_free, is_free)], self.gradient[is_free])
        return step


def _to_finite_array(derivative: Tensor) -> np.ndarray:
    return derivative.nan_to_num(0, 0, 0).cpu().numpy()


def minimize_newton(
    evaluate: Callable[[Tensor], Evaluation], start: Tensor, bounds: np.ndarray, budget: Budget
) -> tuple[float, Tensor]:
    """The lowest value seen, and where.

    A step on which the loss is not finite, or raises a `LinAlgError`, is rejected for a shorter one.
    """
    low, high = bounds.T
    x = start.cpu().numpy()
    evaluation: Evaluation | None = evaluate(start)  # freed once it is used, since it holds large matrices
    assert evaluation is not None
    initial_value = value = evaluation.value
    damping = INITIAL_DAMPING
    model = None
    step = np.zeros_like(x)
    previous_gain = 0.0

    def is_sufficient(gain: float) -> bool:
        min_gain = budget.tolerance + budget.share * (initial_value - value)
        return gain > min_gain and value - REMAINING_GAIN_FACTOR * gain < budget.target

    for _ in range(budget.steps):
        if evaluation:
            model = QuadraticModel.update(model, step, evaluation)
            evaluation = None
        assert model is not None
        is_free = ~((x <= low) & (model.gradient > 0) | (x >= high) & (model.gradient < 0))
        step = model.compute_step(damping, is_free)
        step = (x + step / max(1, np.abs(step).max() / MAX_STEP)).clip(low, high) - x
        predicted_gain = -step @ (model.gradient + model.curvature @ step / 2)
        # In a narrow valley damped steps gain little, however much remains.
        remaining_gain = -model.gradient @ model.compute_step(MIN_DAMPING, is_free) / 2
        if not (predicted_gain > 0 and is_sufficient(max(predicted_gain, remaining_gain))):
            break
        try:
            evaluation = evaluate(start.new_tensor(x + step))
            new_value = evaluation.value
        except np.linalg.LinAlgError:
            new_value = np.nan
        gain = value - new_value if np.isfinite(new_value) else -predicted_gain
        # At least as much damping as would have predicted this step's outcome.
        needed_damping = 2 * (predicted_gain - gain) / (model.base_curvature.diagonal() @ step**2)
        if gain <= 0:
            damping = max(2 * damping, needed_damping)
            evaluation = None
            continue
        x = x + step
        value = new_value
        damping = max(damping / DAMPING_DECAY, needed_damping)
        next_gain = gain * min(gain / (previous_gain or 2 * gain), 1)
        previous_gain = gain
        if gain > predicted_gain / 2 and not is_sufficient(max(next_gain, remaining_gain - predicted_gain)):
            break
    return value, start.new_tensor(x)
