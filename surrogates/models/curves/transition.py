"""A transition model: the distribution of a curve's next value, given the inputs and the values so far.

Iterating it draws a trajectory. A trajectory keeps one member of the network ensemble throughout, so the
members' disagreement acts as a persistent error of the surrogate.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from surrogates.models.curves.components import CurveBasis
from surrogates.models.curves.network import LOGISTIC_SD, MEMBER_COUNT, LogisticMixture, NetworkEnsemble
from surrogates.serialization import Arrays, get_fields

MAX_STEP_BINS = 100
HELD_OUT_RUNS_PER_MEMBER = 32
SMOOTHING_WEIGHT = 0.25  # of the newest value, in the exponential moving average
RESOLUTION = 1e-4  # of a continuous value, relative to the sd of the increments
WHITENING_RIDGE = 0.1  # keeps features that are nearly collinear from being amplified
EXTRAPOLATION_MARGIN = 0.25  # features are clipped this fraction of their range outside it
ENCODING_FIELDS = "unit", "direction", "has_fixed_start"
INFINITE_WIDTH = 1e6  # of an interval beyond a bound, in sds of the increments


@dataclass(eq=False, repr=False)
class Trajectories:
    """Curves that are being drawn. The last two axes of each array are (members, trajectories)."""

    x: np.ndarray  # the scaled inputs
    scores: np.ndarray  # their predicted principal scores
    history: np.ndarray  # the last three values, their moving average and their sum, all from the origin
    step: int = 0

    def append(self, offsets: np.ndarray) -> Self:
        """One step later, at these offsets from the origin."""
        last, second_last, _, average, total = self.history
        average = average + SMOOTHING_WEIGHT * (offsets - average)
        history = np.stack([offsets, last, second_last, average, total + offsets])
        return replace(self, history=history, step=self.step + 1)

    def select(self, members: np.ndarray, indices: np.ndarray) -> Self:
        x, scores, history = (part[:, members, indices] for part in (self.x, self.scores, self.history))
        return replace(self, x=x, scores=scores, history=history)


@dataclass(eq=False, repr=False)
class Encoding:
    """Converts between curves and what the networks read and predict."""

    basis: CurveBasis
    unit: float  # the sd of the increments
    direction: int  # 1 if no run ever falls, as a cumulative count; -1 if none rises; or else 0
    has_fixed_start: bool  # all runs have the same first value

    @property
    def origin(self) -> float:
        """A bound of the curves or, if they have none, their mean."""
        bounds = self.basis.bounds
        return next(filter(np.isfinite, [bounds.low, bounds.high, self.basis.mean.mean()]))

    @property
    def resolution(self) -> float:
        return 1.0 if self.basis.bounds.whole else RESOLUTION * self.unit

    def start(self, x: np.ndarray, scores: np.ndarray) -> Trajectories:
        """Before the first step. `x` and `scores` are shaped (members, trajectories, columns)."""
        history = np.full((5, *x.shape[:2]), self.basis.mean[0] - self.origin)
        history[-1] = 0
        return Trajectories(np.moveaxis(x, -1, 0).copy(), np.moveaxis(scores, -1, 0).copy(), history)

    def append(self, trajectories: Trajectories, values: np.ndarray) -> Trajectories:
        return trajectories.append(values - self.origin)

    def get_last_values(self, trajectories: Trajectories) -> np.ndarray:
        return trajectories.history[0] + self.origin

    def compute_features(self, trajectories: Trajectories) -> np.ndarray:
        """Shaped (members, features, trajectories)."""
        step = trajectories.step
        history = trajectories.history
        steps = [step, max(step - 1, 0)]
        # The mean curve that the principal components predict, at this step and the last.
        mean_curve = np.tensordot(self.basis.components[:, steps].T, trajectories.scores, 1)
        mean_curve += self.basis.mean[steps, None, None] - self.origin
        clock = np.broadcast_to(np.reshape([step, step == 0], (2, 1, 1)), mean_curve.shape)
        features = [history / self.unit, trajectories.x, mean_curve / self.unit, clock]
        if self.basis.bounds.is_bounded:  # logarithms resolve the values near a bound, such as small counts
            features.append(np.log1p(np.abs(history) / self.resolution))
        return np.concatenate(features, dtype=np.float32).swapaxes(0, 1)

    def get_limits(self, trajectories: Trajectories) -> tuple[Any, Any]:
        """The lowest and the highest next value."""
        bounds = self.basis.bounds
        if trajectories.step == 0:
            return tuple(self.basis.mean[[0, 0]]) if self.has_fixed_start else (bounds.low, bounds.high)
        last = self.basis.restrict(self.get_last_values(trajectories))
        return (last if self.direction > 0 else bounds.low), (last if self.direction < 0 else bounds.high)

    def to_intervals(self, references: np.ndarray, limits: tuple, values: np.ndarray) -> Tensor:
        """The increments from `references` that round or clip to `values`: lower ends, upper ends, widths."""
        increments = (values - references) / self.unit
        half_width = self.resolution / 2
        below = np.where(values < limits[0] + half_width, INFINITE_WIDTH, half_width / self.unit)
        above = np.where(values > limits[1] - half_width, INFINITE_WIDTH, half_width / self.unit)
        return torch.from_numpy(np.stack([increments - below, increments + above, below + above])).float()


@dataclass(eq=False, repr=False)
class StepDistribution:
    """The distribution of each trajectory's next value, as an increment from its reference value."""

    references: np.ndarray
    increments: LogisticMixture
    limits: tuple
    encoding: Encoding

    def sample(self, uniforms: np.ndarray) -> np.ndarray:
        increments = self.increments.sample(torch.from_numpy(uniforms).float()).double().numpy()
        return self.encoding.basis.restrict(
            np.clip(self.references + self.encoding.unit * increments, *self.limits)
        )

    def compute_typical_variance(self) -> float:
        """The median over the trajectories, within the mixture's components."""
        log_weights, _, log_scales = self.increments
        scale = torch.exp(log_weights + 2 * log_scales).sum(1).median().sqrt()
        return (LOGISTIC_SD * self.encoding.unit * float(scale)) ** 2

    def compute_log_probability(self, values: np.ndarray) -> np.ndarray:
        intervals = self.encoding.to_intervals(self.references, self.limits, values)
        return self.increments.compute_log_probability(intervals).double().numpy()


@dataclass(eq=False, repr=False)
class FeatureScaler:
    """Clips the features, and whitens them, which speeds up training."""

    feature_low: Tensor
    feature_high: Tensor
    feature_mean: Tensor
    whitening: Tensor

    @classmethod
    def fit(cls, features: Tensor) -> Self:
        """`features` has a column per sample."""
        low, high = features.aminmax(dim=1, keepdim=True)
        margin = EXTRAPOLATION_MARGIN * (high - low)
        mean = features.mean(1, keepdim=True)
        sds = torch.where(high > low, features.std(1, keepdim=True), torch.inf)
        eigenvalues, eigenvectors = torch.linalg.eigh(torch.cov((features - mean) / sds))
        whitening = eigenvectors / torch.sqrt(eigenvalues + WHITENING_RIDGE) @ eigenvectors.T / sds.T
        return cls(low - margin, high + margin, mean, whitening)

    def transform(self, features: Tensor) -> Tensor:
        return self.whitening @ (features.clamp(self.feature_low, self.feature_high) - self.feature_mean)


@dataclass(eq=False, repr=False)
class TransitionModel:
    encoding: Encoding
    scaler: FeatureScaler
    networks: NetworkEnsemble
    overconfidence: np.ndarray  # by which the likelihood of the steps up to each overstates its information

    @classmethod
    def fit(
        cls, basis: CurveBasis, x: np.ndarray, scores: np.ndarray, curves: np.ndarray, folds: np.ndarray
    ) -> Self:
        """Each argument has a row per run. `scores` were predicted without it, and member k skips fold k."""
        run_count, step_count = curves.shape
        increments = np.diff(curves, prepend=basis.mean[0])
        direction = int((increments[:, 1:] >= 0).all()) - int((increments[:, 1:] <= 0).all())
        encoding = Encoding(basis, float(increments.std()) or 1.0, direction, not np.ptp(curves[:, 0]))

        # 1. Turn each step of each run into a sample.
        trajectories = encoding.start(x[None], scores[None])
        feature_blocks = []
        interval_blocks = []
        for values in curves.T:
            feature_blocks.append(torch.from_numpy(encoding.compute_features(trajectories)[0]))
            last = encoding.get_last_values(trajectories)
            interval_blocks.append(
                encoding.to_intervals(last, encoding.get_limits(trajectories), values[None])[:, 0]
            )
            trajectories = encoding.append(trajectories, values[None])
        features = torch.hstack(feature_blocks)
        intervals = torch.hstack(interval_blocks).T.contiguous()

        # 2. Train the networks.
        rng = np.random.default_rng(0)
        scaler = FeatureScaler.fit(features)
        networks = NetworkEnsemble.initialize(len(features), min(step_count, MAX_STEP_BINS), rng)
        model = cls(encoding, scaler, networks, np.ones(step_count))
        bins = model._find_bins(np.arange(step_count).repeat(run_count))
        networks.train(
            scaler.transform(features).T.contiguous(), bins, intervals, np.tile(folds, step_count), rng
        )

        # 3. Check the likelihood on the runs that each member skipped.
        samples = torch.from_numpy(
            select_held_out_runs(folds, rng)[..., None] + run_count * np.arange(step_count)
        )
        first_input = len(trajectories.history)
        slopes = model._compute_slopes(features.T[samples], bins[samples], intervals[samples])
        model.overconfidence = _estimate_overconfidence(slopes[..., first_input : first_input + x.shape[1]])
        return model

    @torch.enable_grad()
    def _compute_slopes(self, features: Tensor, bins: Tensor, intervals: Tensor) -> np.ndarray:
        """Of each sample's log likelihood along each feature. The axes are members, runs, steps, columns."""
        features.requires_grad_()
        mixture = self.networks.predict(self.scaler.transform(features.flatten(1, 2).mT), bins.flatten(1))
        log_likelihoods = mixture.compute_log_probability(intervals.flatten(1, 2).permute(2, 0, 1))
        return torch.autograd.grad(log_likelihoods.sum(), features)[0].flatten(0, 1).double().numpy()

    @property
    def step_count(self) -> int:
        return len(self.encoding.basis.mean)

    def predict_step(self, trajectories: Trajectories) -> StepDistribution:
        features = self.scaler.transform(torch.from_numpy(self.encoding.compute_features(trajectories)))
        increments = self.networks.predict(features, self._find_bins(np.array([[trajectories.step]])))
        last = self.encoding.get_last_values(trajectories)
        return StepDistribution(last, increments, self.encoding.get_limits(trajectories), self.encoding)

    def simulate(
        self, x: np.ndarray, scores: np.ndarray, uniforms: np.ndarray, start: np.ndarray | None = None
    ) -> np.ndarray:
        """Whole curves, which begin with the values in `start` if it is given.

        `uniforms` is shaped (steps, 2, members, trajectories), and the rest (members, trajectories, columns).
        """
        trajectories = self.encoding.start(x, scores)
        curves = np.empty((self.step_count, *x.shape[:2]))
        for step in range(self.step_count):
            if start is not None and step < start.shape[-1]:
                curves[step] = start[..., step]
            else:
                curves[step] = self.predict_step(trajectories).sample(uniforms[step])
            trajectories = self.encoding.append(trajectories, curves[step])
        return np.moveaxis(curves, 0, -1)

    def _find_bins(self, steps: np.ndarray) -> Tensor:
        return torch.from_numpy(steps * self.networks.step_bias.shape[-1] // self.step_count)

    def to_arrays(self) -> Arrays:
        tensors = get_fields(self.scaler) | get_fields(self.networks)
        arrays = {name: np.array(getattr(self.encoding, name)) for name in ENCODING_FIELDS}
        arrays["overconfidence"] = self.overconfidence
        return arrays | {name: part.numpy() for name, part in tensors.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays, basis: CurveBasis) -> Self:
        def load_part(part: type) -> Any:
            return part(*(torch.from_numpy(arrays[field.name].copy()) for field in fields(part)))

        return cls(
            Encoding(basis, *(arrays[name].item() for name in ENCODING_FIELDS)),
            load_part(FeatureScaler),
            load_part(NetworkEnsemble),
            arrays["overconfidence"],
        )


def select_held_out_runs(folds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each member, a row of the indices of runs that it skipped, with repeats if there are few."""
    skipped = [rng.permutation(np.flatnonzero(folds == member)) for member in range(MEMBER_COUNT)]
    return np.stack([np.resize(rows, HELD_OUT_RUNS_PER_MEMBER) for rows in skipped])


def _estimate_overconfidence(slopes: np.ndarray) -> np.ndarray:
    """The magnitude adjustment of a composite likelihood (Ribatet et al., 2012), averaged over the inputs.

    `slopes` is shaped (runs, steps, inputs). Were the model right, a run's slopes would be uncorrelated, and
    the variance of their sum would be the sum of their variances. An error that persists makes it larger.
    """
    variance_of_sum = np.square(slopes.cumsum(1)).sum(0)
    sum_of_variances = np.square(slopes).cumsum(1).sum(0)
    ratios = np.ma.divide(variance_of_sum, sum_of_variances)  # masked for a constant input
    return ratios.mean(1).filled(1).clip(min=1)
