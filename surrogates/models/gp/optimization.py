"""Evaluates an objective on a batch of blocks, and minimizes it in the hyperparameters."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from surrogates.models.gp.algebra import compute_average_information
from surrogates.models.gp.covariance import compute_covariance
from surrogates.models.gp.data import GPData
from surrogates.models.gp.derivatives import Derivatives, Linearization
from surrogates.models.gp.factorization import factorize_table
from surrogates.models.gp.hyperparameters import GPHyperparameters
from surrogates.models.gp.objectives import (
    Objective,
    RestrictedLikelihood,
    SolvedBlocks,
    compute_log_prior,
)
from surrogates.numerics.chunking import get_chunk_size
from surrogates.numerics.custom_gradient import compute_flat_gradient
from surrogates.numerics.newton import MIN_CURVATURE, Budget, Evaluation, minimize_newton
from surrogates.numerics.optimize import minimize_lbfgs
from surrogates.numerics.parallel import get_thread_count, map_in_threads

MIN_NUGGET, MAX_NUGGET = 1e-16, 1e4  # from rounding error to pure noise
MIN_VARIANCE, MAX_VARIANCE = 1e-6, 1e8  # relative to the output's variance; they apply if the noise is known
KNOWN_NOISE_DOF = 1e9  # so many replicates are as good as knowing the noise
EVALUATIONS_PER_STEP = 4  # that L-BFGS needs in place of a Newton step


def _add_up(terms: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, terms)


def _split_blocks(blocks: GPData) -> list[GPData]:
    """A few blocks at a time: as many as stay in the processor's cache."""
    count, size = blocks.y.shape
    max_count = get_chunk_size(size**2, blocks.x, min_size=1)
    if count <= max_count:  # so few are not worth sharing among threads
        return [blocks]
    step = min(max_count, math.ceil(count / get_thread_count()))
    return [blocks[start : start + step] for start in range(0, count, step)]


def compute_loss(kind: type[Objective], hyper: GPHyperparameters, blocks: GPData) -> float:
    """On a batch of blocks. Lower is better."""
    sums = map_in_threads(lambda part: kind.compute_sums(factorize_table(hyper, part)), _split_blocks(blocks))
    log_prior = compute_log_prior(list(hyper.kernel.named_priors()))
    return kind.compute_loss(hyper, blocks, _add_up(sums)).value - float(log_prior)


class BlockObjective:
    """An objective as a function of θ: the kernel's free parameters, then the log sds of the `nuggets`.

    It sets the parameters of `hyper.kernel` in place.
    """

    def __init__(self, kind: type[Objective], hyper: GPHyperparameters, blocks: GPData) -> None:
        self.kind = kind
        self.hyper = hyper
        self.blocks = blocks
        self.parts = _split_blocks(blocks)
        self.priors = list(hyper.kernel.named_priors())
        self.parameters = [parameter for parameter in hyper.kernel.parameters() if parameter.requires_grad]
        self.parameter_count = sum(parameter.numel() for parameter in self.parameters)
        self.has_derivatives = hyper.spec is not None and hyper.kernel.has_derivatives
        self.curvature: Tensor | None = None  # the last one
        self.noise_sds: dict[
            float, float
        ] = {}  # for each value so far, the noise that the likelihood implies

    def get_theta(self) -> Tensor:
        log_sds = self.blocks.x.new_tensor(self.hyper.nuggets).log() / 2
        return parameters_to_vector([*self.parameters, log_sds]).detach()

    def set_theta(self, theta: Tensor) -> GPHyperparameters:
        vector_to_parameters(theta, self.parameters)
        return self.hyper.with_nuggets((2 * theta[self.parameter_count :]).exp().tolist())

    def get_bounds(self) -> np.ndarray:
        """A (low, high) row for each entry of θ."""
        hyper = self.hyper
        nuggets = np.array([MIN_NUGGET, MAX_NUGGET])
        if hyper.known_noise:
            nuggets = hyper.known_noise / hyper.unit**2 / np.array([MAX_VARIANCE, MIN_VARIANCE])
        of_kernel = [
            _get_raw_bounds(parameter, constraint)
            for _, parameter, constraint in hyper.kernel.named_parameters_and_constraints()
            if parameter.requires_grad
        ]
        return np.vstack([*of_kernel, np.tile(np.log(nuggets) / 2, (len(hyper.nuggets), 1))])

    def evaluate(self, theta: Tensor) -> Evaluation:
        hyper = self.set_theta(theta)

        def solve(blocks: GPData) -> tuple[Linearization, SolvedBlocks, Tensor]:
            linearization = self._linearize(blocks.x)
            solved = SolvedBlocks.solve(hyper, blocks, linearization.matrix)
            return linearization, solved, self.kind.compute_sums(solved.factor)

        parts = list(map_in_threads(solve, self.parts))
        loss = self.kind.compute_loss(hyper, self.blocks, _add_up(sums for *_, sums in parts))
        variance = loss.variance
        if self.kind is not RestrictedLikelihood:
            sums = _add_up(RestrictedLikelihood.compute_sums(solved.factor) for _, solved, _ in parts)
            variance = RestrictedLikelihood.compute_loss(hyper, self.blocks, sums).variance
        with torch.enable_grad():
            log_prior = theta.new_zeros(()) + compute_log_prior(self.priors)
        value = loss.value - log_prior.item()
        self.noise_sds[value] = math.sqrt(sum(hyper.nuggets) * variance)

        def differentiate_part(part: tuple[Linearization, SolvedBlocks, Tensor]) -> tuple[Tensor, Tensor]:
            linearization, solved, _ = part
            weights = self.kind.differentiate(solved.factor, loss.variance)
            weights, of_noise = solved.differentiate_noise(hyper, weights)
            no_moves = solved.blocks.x.mT[:, None][:, :0]
            of_kernel = linearization.differentiate(weights, solved.factor.solution.alpha[:, None], no_moves)
            gradient, responses = Derivatives.concatenate(of_kernel, of_noise)
            return gradient[:, 0], compute_average_information(responses, *solved.factor)

        def differentiate() -> tuple[Tensor, Tensor]:
            gradient, information = map(_add_up, zip(*map_in_threads(differentiate_part, parts), strict=True))
            gradient[: self.parameter_count] -= compute_flat_gradient(log_prior, self.parameters)
            if loss.nugget_slope and hyper.nugget:
                gradient[self.parameter_count] += loss.nugget_slope
            self.curvature = self._profile_variance(information * (self.kind.relative_curvature / variance))
            return gradient, self.curvature

        return Evaluation(value, differentiate)

    def count_effective_parameters(self) -> float:
        """MacKay's number of well-determined parameters. An input that is switched off adds nothing to it."""
        if not self.has_derivatives or self.curvature is None:
            return self.parameter_count + len(self.hyper.nuggets)
        values = np.linalg.eigvalsh(self.curvature.nan_to_num(0, 0, 0).cpu().numpy()).clip(min=0)
        return float(np.sum(values / (values + MIN_CURVATURE)))

    def _linearize(self, x: Tensor) -> Linearization:
        if self.has_derivatives:
            return self.hyper.kernel.linearize(x)
        with torch.enable_grad():
            k = compute_covariance(self.hyper.kernel, x, x)

        @torch.enable_grad()
        def differentiate(weights: Tensor, alpha: Tensor, moves: Tensor) -> Derivatives:
            """By autograd, which gives no responses. L-BFGS needs none."""
            gradient = compute_flat_gradient((k * weights).sum(), self.parameters)[:, None]
            return Derivatives(gradient, torch.zeros_like(alpha * gradient))

        return Linearization(k.detach(), differentiate)

    def _profile_variance(self, information: Tensor) -> Tensor:
        """The curvature in θ alone, with the variance at its best for each θ."""
        replicate_dof = KNOWN_NOISE_DOF if self.hyper.known_noise else float((self.blocks.count - 1).sum())
        if replicate_dof and self.hyper.nugget:  # replicates measure the nugget times the variance
            noise = torch.zeros_like(information[0])
            noise[self.parameter_count] = 2
            noise[-1] = 1
            information = information + replicate_dof / 2 * noise.outer(noise)
        shared = information[:-1, -1:]
        return information[:-1, :-1] - shared * shared.T / information[-1, -1].clamp_min(1e-30)


def optimize_hyperparameters(
    kind: type[Objective], hyper: GPHyperparameters, blocks: GPData, budget: Budget
) -> tuple[float, GPHyperparameters]:
    """The lowest loss found from `hyper`, and its hyperparameters. `hyper.kernel` is tuned in place."""
    objective = BlockObjective(kind, hyper, blocks)
    bounds = objective.get_bounds()
    if not len(bounds):
        return compute_loss(kind, hyper, blocks), replace(hyper, noise_sd=0.0)

    def evaluate_with_gradient(theta: Tensor) -> tuple[float, Tensor]:
        evaluation = objective.evaluate(theta)
        return evaluation.value, evaluation.differentiate()[0]

    start = objective.get_theta()
    start = start.clamp(*start.new_tensor(bounds).T)
    if objective.has_derivatives:
        loss, theta = minimize_newton(objective.evaluate, start, bounds, budget)
    else:
        evaluations = EVALUATIONS_PER_STEP * budget.steps
        loss, theta = minimize_lbfgs(evaluate_with_gradient, start, bounds, evaluations, budget.tolerance)
    return loss, replace(
        objective.set_theta(theta),
        noise_sd=objective.noise_sds.get(loss, math.nan),
        effective_count=objective.count_effective_parameters(),
    )


def _get_raw_bounds(parameter: Tensor, constraint: Any) -> np.ndarray:
    """A (low, high) row per entry: infinite, unless the optimizer must enforce the constraint."""
    ends = [parameter.new_tensor(-torch.inf), parameter.new_tensor(torch.inf)]
    if constraint is not None:
        raw = map(constraint.inverse_transform, constraint)
        ends = [given.where(given.isfinite(), end) for given, end in zip(raw, ends, strict=True)]
    return torch.stack([end.expand_as(parameter).flatten() for end in ends], 1).cpu().numpy()
