"""The distribution of a new curve, by either method. Results have a row per query and a column per step."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.stats import qmc

from surrogates.checks import check_count
from surrogates.models.curves.components import CurveBasis
from surrogates.models.curves.network import MEMBER_COUNT
from surrogates.models.curves.transition import TransitionModel
from surrogates.numerics.parallel import run_on_one_thread
from surrogates.uncertainty.distribution import PredictiveDistribution, Summary
from surrogates.uncertainty.families import StudentT
from surrogates.uncertainty.quantile_table import QuantileTable, estimate_quantiles

TRAJECTORY_COUNT = 256  # per query. Their mean's error is under a sixteenth of a run's sd.
BATCH_SIZE = 8192  # trajectories at a time


@dataclass(eq=False, repr=False)
class ComponentDistribution(PredictiveDistribution):
    """A multivariate Student-t around `center`, clipped and rounded like the runs."""

    center: np.ndarray  # the curve that the principal components predict
    variance: np.ndarray
    basis: CurveBasis

    def compute_summary(self) -> Summary:
        return self._marginals.compute_summary()

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        return self._marginals.compute_quantiles(levels)

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        return self._marginals.compute_cdf(values)

    def sample(self, n: int, seed: int = 0) -> np.ndarray:
        """Whole new curves, of shape (n, rows, steps)."""
        check_count("n", n)
        rng = np.random.default_rng(seed)
        bounds = self.basis.bounds
        errors = self.basis.sample_errors(n * len(self), rng).reshape(n, *self.shape)
        curves = bounds.clip(self.center + np.sqrt(bounds.subtract_rounding(self.variance)) * errors)
        return np.floor(curves + rng.random(curves.shape)) if bounds.whole else curves

    @property
    def _marginals(self) -> PredictiveDistribution:
        bounds = self.basis.bounds
        variance = bounds.subtract_rounding(self.variance)
        dof = np.full(self.shape, self.basis.dof)
        return bounds.round(bounds.restrict(StudentT(self.center, variance, variance, dof)))


@dataclass(eq=False, repr=False)
class TransitionDistribution(PredictiveDistribution):
    """Moments and quantiles are those of TRAJECTORY_COUNT draws, whose random numbers every query shares."""

    x: np.ndarray
    scores: np.ndarray
    model: TransitionModel

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.x), self.model.step_count

    def compute_summary(self) -> Summary:
        """The variance has a floor, so it is positive even where all draws are equal."""
        curves = self._simulate_common_sample()
        variance = curves.var(-1) + self.model.encoding.resolution**2 / TRAJECTORY_COUNT
        return Summary(curves.mean(-1), variance, variance)

    def compute_quantiles(self, levels: np.ndarray) -> np.ndarray:
        return self.model.encoding.basis.restrict(self.tabulate().compute_quantiles(levels))

    def compute_cdf(self, values: np.ndarray) -> np.ndarray:
        bounds = self.model.encoding.basis.bounds
        cdf = self.tabulate().compute_cdf(np.floor(values) + 0.5 if bounds.whole else values)
        return np.select([values < bounds.low, values >= bounds.high], [0.0, 1.0], cdf)

    def sample(self, n: int, seed: int = 0) -> np.ndarray:
        """Whole new curves, of shape (n, rows, steps)."""
        check_count("n", n)
        rng = np.random.default_rng(seed)
        # In a random order, each draw gets a random member of the ensemble.
        order = rng.permutation(n * len(self))
        curves = np.empty((len(order), self.model.step_count))
        for start in range(0, len(order), BATCH_SIZE):
            indices = order[start : start + BATCH_SIZE]
            padded = np.resize(indices, (MEMBER_COUNT, -(-len(indices) // MEMBER_COUNT)))
            uniforms = rng.random((self.model.step_count, 2, *padded.shape), np.float32)
            curves[padded] = self._simulate(padded % len(self), uniforms)
        return curves.reshape(n, *self.shape)

    def tabulate(self) -> QuantileTable:
        """Before rounding and clipping."""
        return QuantileTable(estimate_quantiles(self._simulate_common_sample()))

    def _simulate_common_sample(self) -> np.ndarray:
        """Shaped (rows, steps, trajectories)."""
        step_count = self.model.step_count
        per_member = TRAJECTORY_COUNT // MEMBER_COUNT
        uniforms = qmc.LatinHypercube(2 * step_count, rng=0).random(TRAJECTORY_COUNT).T
        uniforms = np.tile(uniforms.reshape(step_count, 2, MEMBER_COUNT, per_member), len(self))
        rows = np.tile(np.arange(len(self)).repeat(per_member), (MEMBER_COUNT, 1))
        curves = self._simulate(rows, uniforms).reshape(MEMBER_COUNT, len(self), per_member, step_count)
        return curves.transpose(1, 3, 0, 2).reshape(*self.shape, TRAJECTORY_COUNT)

    def _simulate(self, rows: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        return run_on_one_thread(partial(self.model.simulate, self.x[rows], self.scores[rows], uniforms))
