"""Assigns runs to two modes, by a quick mixture of two regressions (Dempster, Laird and Rubin's EM)."""

from collections.abc import Callable

import numpy as np

from surrogates.uncertainty.comparison import HeldOutRuns
from surrogates.uncertainty.mixture import INPUT_SCALE
from surrogates.uncertainty.regression import Regression

STEP_COUNT = 20
RIDGE = 0.1  # on standardized features: enough to solve for a mode with few runs
MIN_WEIGHT = 0.02  # of a mode, anywhere
MIN_RELATIVE_SD = 0.3  # of a mode anywhere, over its average
MAX_INPUTS = 5  # more would overfit
MIN_GAIN = 0.35  # in mean log density. Cutting a single skewed mode in two gains up to 0.3.
RESOLUTION = 0.01  # of the residuals' standard deviation: a floor, so that a few ties do not decide
LATTICE_RESOLUTION = 0.25  # of the step between counts: a normal density is then about a certain count's


class LinearMixture:
    """Each mode's mean, standard deviation and weight are linear in some features. The first is 1."""

    def __init__(
        self, features: np.ndarray, y: np.ndarray, responsibilities: np.ndarray, min_sd: float
    ) -> None:
        """`responsibilities` has the shape (searches, modes, runs): where each of several searches starts."""
        run_count, feature_count = features.shape
        mode_count = responsibilities.shape[1]
        self.min_sd = min_sd
        products = (features[:, :, None] * features[:, None]).reshape(run_count, -1)
        ridge = RIDGE * np.diag(np.arange(feature_count) > 0)

        def build_solver(weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
            """Least squares, for each row of `weights`."""
            gram = np.tensordot(weights, products, 1).reshape(-1, mode_count, feature_count, feature_count)
            inverse = np.linalg.inv(gram + ridge)
            return lambda target: (inverse @ ((weights * target) @ features)[..., None])[..., 0]

        solve_unweighted = build_solver(np.ones((mode_count, run_count)))
        for _ in range(STEP_COUNT if mode_count > 1 else 1):
            responsibilities = responsibilities + 1e-9
            solve = build_solver(responsibilities)
            self.means = solve(y)
            self.weights = solve_unweighted(responsibilities)
            sizes = np.abs(y - self.means @ features.T) * np.sqrt(np.pi / 2)
            self.sds = solve(sizes)
            self.average_sds = (sizes * responsibilities).sum(2) / responsibilities.sum(2)
            log_joint = self.compute_log_joint(features, y)
            log_densities = np.logaddexp.reduce(log_joint, axis=1, keepdims=True)
            responsibilities = np.exp(log_joint - log_densities)
        # For each search, Akaike's estimate of the mean log density of new runs.
        self.scores = log_densities.mean((1, 2)) - (3 * mode_count - 1) * feature_count / run_count

    def compute_log_joint(self, features: np.ndarray, y: np.ndarray) -> np.ndarray:
        """For each search, the joint log density of each mode and each run."""
        sds = np.maximum(self.sds @ features.T, MIN_RELATIVE_SD * self.average_sds[..., None])
        weights = (self.weights @ features.T).clip(MIN_WEIGHT, 1)
        log_weights = np.log(weights / weights.sum(1, keepdims=True))
        return log_weights + _compute_log_density(y - self.means @ features.T, sds**2 + self.min_sd**2)


def _compute_log_density(residuals: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return -(np.log(2 * np.pi * variance) + residuals**2 / variance) / 2


def assign_modes(regression: Regression, held: HeldOutRuns) -> np.ndarray | None:
    """Which of all the runs are in the upper mode; None unless two modes fit the held-out runs far better."""
    mean, sd = held.get_mean_and_sd(regression)
    residuals = held.y - mean
    min_sd = max(RESOLUTION * residuals.std(), LATTICE_RESOLUTION * np.diff(np.unique(held.y)).min())
    x = held.x.cpu().numpy()[held.index]
    center = x.mean(0)
    relevance = np.abs(np.array([held.y, np.abs(residuals)]) @ (x - center)).sum(0)
    inputs = np.argsort(-relevance)[:MAX_INPUTS]

    def build_features(mean: np.ndarray, x: np.ndarray) -> np.ndarray:
        powers = np.vander((mean - held.y.mean()) / held.y.std(), 3, increasing=True)
        return np.column_stack([powers, INPUT_SCALE * (x - center[inputs])])

    features = build_features(mean, x[:, inputs])
    # The gap between the modes may follow the prediction, or lie at a fixed value.
    thresholds = held.y.min() + np.ptp(held.y) * np.array([[0.05], [0.5], [0.95]])
    starts = np.vstack([residuals > 0, held.y > thresholds])
    one_mode = LinearMixture(features, held.y, np.ones((1, 1, len(mean))), min_sd)
    two_modes = LinearMixture(features, held.y, np.stack([~starts, starts], 1), min_sd)
    baseline = max(one_mode.scores[0], _compute_log_density(residuals, sd**2 + min_sd**2).mean())
    if two_modes.scores.max() < baseline + MIN_GAIN:
        return None

    data = held.data
    row = data.find_rows(data.runs.setting)
    means = regression.predict_mean(data.x).cpu().numpy()
    means[data.find_rows(held.settings)[held.index]] = mean
    features = build_features(means[row], data.x[:, inputs].cpu().numpy()[row])
    return two_modes.compute_log_joint(features, data.runs.y)[two_modes.scores.argmax()].argmax(0) == 1
