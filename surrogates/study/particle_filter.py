"""The joint posterior of the inputs and the trajectory under a transition model, by a particle filter.

Each member of the ensemble has a filter of its own, and the filters are pooled with equal weights. So the
posterior is widened by the members' disagreement, and no long curve can select a single member.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from scipy import special

from surrogates.models.curves.network import LOGISTIC_SD, MEMBER_COUNT, LogisticMixture
from surrogates.models.curves.transition import StepDistribution, Trajectories
from surrogates.progress import track_progress
from surrogates.study.curve_likelihood import CurveLikelihood
from surrogates.study.observations import CountNoise
from surrogates.study.parameter_space import Floats, sample_sobol
from surrogates.study.smc import HARD_CONSTRAINT_BETA, CostFunction, resample_indices, sample_tempered

PARTICLE_COUNT = 2048  # for each member
# The largest weights are clipped to a common value, so that this many particles survive any observation
# (Koblents and Míguez, 2015).
CLIPPED_COUNT = 16
MIN_EFFECTIVE_SIZE = (
    2  # before that. With less for most members, the observation is out of the model's reach.
)
MIN_DISTINCT_POINTS = 128  # effective; with fewer, the inputs are jittered
JITTER_BANDWIDTH = 0.3  # in posterior sds
MEMBERS = np.arange(MEMBER_COUNT)[:, None]


class ParticlePosterior:
    """Arrays are shaped (members, particles, ...). `constraint` is 0 where earlier waves allow the inputs."""

    def __init__(
        self, likelihood: CurveLikelihood, constraint: CostFunction, sample_size: int, rng: Generator
    ):
        assert likelihood.curves.transitions_ is not None
        self._likelihood = likelihood
        self._model = likelihood.curves.transitions_
        self.is_mismatched = False
        input_count = len(likelihood.domain.space)

        def compute_violation(points: Floats) -> Floats:
            return constraint(points[:, :input_count])

        # 1. Draw from the prior, within the earlier waves.
        points = sample_sobol(MEMBER_COUNT * PARTICLE_COUNT, input_count + 1, rng)
        initial = (points, compute_violation(points))
        allowed, weights, _ = sample_tempered(compute_violation, initial, HARD_CONSTRAINT_BETA, rng)
        points = allowed[resample_indices(weights, len(points), rng)]

        # 2. Filter.
        points, log_weights, history = self._run_filter(points.reshape(MEMBER_COUNT, PARTICLE_COUNT, -1), rng)

        # 3. Draw the sample, and trace each draw's trajectory back through its ancestors.
        violations = compute_violation(_pool_members(points)).reshape(log_weights.shape)
        log_weights[violations > violations.min(1, keepdims=True)] = -np.inf  # jitter can leave the region
        indices = _resample(log_weights, sample_size // MEMBER_COUNT, rng)
        self._points = points[MEMBERS, indices]
        self.points = rng.permutation(_pool_members(self._points))
        self._paths = np.empty((*indices.shape, len(history)))
        for step, (parents, values) in reversed(list(enumerate(history))):
            self._paths[..., step] = values[MEMBERS, indices]
            indices = parents[MEMBERS, indices]

    def _run_filter(self, points: Floats, rng: Generator) -> tuple[Floats, Floats, list]:
        """The final particles, their log weights, and for each step their parents and values."""
        likelihood = self._likelihood
        encoding = self._model.encoding
        observation_indices = {step: index for index, step in enumerate(likelihood.steps)}
        trajectories = encoding.start(*likelihood.encode_points(points))
        log_weights = np.zeros(points.shape[:2])
        identity = np.broadcast_to(np.arange(PARTICLE_COUNT), log_weights.shape)
        origins = identity  # equal for particles that have the same inputs
        history = []
        for step in track_progress(range(likelihood.steps[-1] + 1), "Filtering"):
            parents = identity
            if _compute_effective_sizes(log_weights).min() < PARTICLE_COUNT / 2:
                parents = _resample(log_weights, PARTICLE_COUNT, rng)
                log_weights = np.zeros_like(log_weights)
                points = points[MEMBERS, parents]
                origins = origins[MEMBERS, parents]
                trajectories = trajectories.select(MEMBERS, parents)
                if _count_distinct(origins) < MIN_DISTINCT_POINTS:
                    points = _jitter_points(points, rng)
                    origins = identity
                    moved = encoding.start(*likelihood.encode_points(points))
                    trajectories = Trajectories(moved.x, moved.scores, trajectories.history, step)

            transition = self._model.predict_step(trajectories)
            values = transition.sample(rng.random((2, *log_weights.shape), np.float32))
            if step in observation_indices:
                noise = likelihood.noise.from_unit(points[..., -1])
                values, increments = self._condition(
                    transition, values, observation_indices[step], noise, rng
                )
                log_weights = log_weights + increments
                if np.median(_compute_effective_sizes(log_weights)) < MIN_EFFECTIVE_SIZE:
                    self.is_mismatched = True
                ceilings = np.partition(log_weights, -CLIPPED_COUNT)[:, [-CLIPPED_COUNT]]
                log_weights = np.minimum(log_weights, ceilings)
            trajectories = encoding.append(trajectories, values)
            history.append((parents, values))
        return points, log_weights, history

    def _condition(
        self, transition: StepDistribution, drawn: Floats, index: int, noise: CountNoise, rng: Generator
    ) -> tuple[Floats, Floats]:
        """Each particle's value given observation `index`, and the increment of its log weight.

        A draw from the transition misses a precise observation, and a draw around the observation misses a
        precise transition. So both are weighted, by the balance heuristic (Veach and Guibas, 1995).
        """
        encoding = self._model.encoding
        observed = np.full((1, 1), self._likelihood.observed[index])
        variance = self._likelihood.error_variances[index] + noise.compute_variance(observed)
        scales = np.broadcast_to(np.sqrt(variance) / LOGISTIC_SD / encoding.unit, drawn.shape)
        log_scales = torch.from_numpy(np.log(scales.clip(min=1e-12))).float()[:, None]
        zeros = torch.zeros_like(log_scales)
        guide = replace(transition, references=observed, increments=LogisticMixture(zeros, zeros, log_scales))

        candidates = np.stack([drawn, guide.sample(rng.random((2, *drawn.shape), np.float32))])
        log_priors = np.stack([transition.compute_log_probability(values) for values in candidates])
        log_guides = np.stack([guide.compute_log_probability(values) for values in candidates])
        variance = variance + (encoding.resolution / 8) ** 2  # positive, yet it tells adjacent counts apart
        log_likelihoods = (
            -(noise.compute_residuals(observed, candidates) ** 2 / variance + np.log(variance)) / 2
        )
        log_likelihoods += noise.compute_log_correction(observed)
        log_weights = log_likelihoods + special.log_expit(log_priors - log_guides)
        is_first = rng.logistic(size=drawn.shape) < log_weights[0] - log_weights[1]

        # The surrogate's persistent error matters as far as the observation resolves a single transition.
        resolved_share = 1 - np.median(variance) / (
            np.median(variance) + transition.compute_typical_variance()
        )
        temperature = 1 + resolved_share * (self._model.overconfidence[self._likelihood.steps[-1]] - 1)
        return np.where(is_first, *candidates), np.logaddexp(*log_weights) / temperature

    def sample_curves(self, n: int, scenario: dict, rng: Generator) -> Floats:
        per_member = -(-n // MEMBER_COUNT)
        indices = np.resize(rng.permutation(self._points.shape[1]), per_member)
        x, scores = self._likelihood.encode_points(self._points[:, indices], scenario)
        uniforms = rng.random((self._model.step_count, 2, MEMBER_COUNT, per_member), np.float32)
        curves = self._model.simulate(x, scores, uniforms, start=self._paths[:, indices])
        return rng.permutation(_pool_members(curves))[:n]


def _pool_members(values: Floats) -> Floats:
    return values.reshape(-1, values.shape[-1])


def _compute_effective_sizes(log_weights: Floats) -> Floats:
    return 1 / np.square(special.softmax(log_weights, axis=1)).sum(1)


def _resample(log_weights: Floats, count: int, rng: Generator) -> np.ndarray:
    return np.stack(
        [resample_indices(weights, count, rng) for weights in special.softmax(log_weights, axis=1)]
    )


def _count_distinct(origins: np.ndarray) -> float:
    """The effective number of distinct labels, for the median member."""
    return float(np.median([len(labels) ** 2 / np.square(np.bincount(labels)).sum() for labels in origins]))


def _jitter_points(points: Floats, rng: Generator) -> Floats:
    """The kernel of Liu and West (2001) on the probit scale. It keeps each member's mean and covariance."""
    probits = special.ndtri(points.clip(1e-12, 1 - 1e-12))
    means = probits.mean(1, keepdims=True)
    centered = probits - means
    variances, axes = np.linalg.eigh(centered.mT @ centered / PARTICLE_COUNT)
    noise = (rng.normal(size=points.shape) * np.sqrt(variances.clip(min=0))[:, None]) @ axes.mT
    return special.ndtr(means + np.sqrt(1 - JITTER_BANDWIDTH**2) * centered + JITTER_BANDWIDTH * noise)
