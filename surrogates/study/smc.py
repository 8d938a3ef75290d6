"""Sequential Monte Carlo (SMC) on the unit cube, for a cost function that is vectorized over points."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from surrogates.progress import track_progress
from surrogates.study.parameter_space import Floats

CostFunction = Callable[[Floats], Floats]
Population = tuple[Floats, Floats]  # points, and their costs
HARD_CONSTRAINT_BETA = 1e100  # the inverse temperature at which any positive cost has zero weight
INFEASIBLE_PENALTY = 1e40  # per unit of constraint violation; it dominates any log likelihood
MIN_EFFECTIVE_SIZE = 1000  # after each increment of beta
MAX_LEVELS = 100  # each reduces the sampled volume about tenfold
# The first levels start from nearly independent points, so short chains suffice. Errors accumulate over the
# levels, so later chains are longer.
EARLY_LEVEL_COUNT = 2
EARLY_CHAINS = (400, 16)  # count, length
LATE_CHAINS = (250, 32)
# For an expensive cost: the late levels but the last, and the effective size that each of them keeps.
QUICK_CHAINS = (128, 10)
QUICK_EFFECTIVE_SIZE = 80


def sample_tempered(
    cost: CostFunction, initial: Population, final_beta: float, rng: Generator, is_quick: bool = False
) -> tuple[Floats, Floats, float]:
    """From uniform points: points and weights with density exp(-final_beta * cost), and a volume.

    This is waste-free SMC (Dau and Chopin, 2022) with an adaptive inverse temperature, beta. `final_beta=1`
    samples a posterior. HARD_CONSTRAINT_BETA samples the region of zero cost and estimates its volume; if
    that is 0, the points are the last population.
    """
    points, costs = initial
    beta = 0.0
    remaining_beta = final_beta
    volume = 1.0
    for level in track_progress(range(MAX_LEVELS), "Sampling"):
        relative_costs = costs - costs.min()
        is_quick_level = is_quick and level >= EARLY_LEVEL_COUNT
        min_size = QUICK_EFFECTIVE_SIZE if is_quick_level else MIN_EFFECTIVE_SIZE
        increment = _find_beta_increment(relative_costs, remaining_beta, min_size)
        weights = np.exp(-increment * relative_costs)
        beta += increment
        remaining_beta -= increment
        if final_beta == HARD_CONSTRAINT_BETA:
            volume *= np.mean(np.exp(-increment * costs))
        # Chain states are correlated, so run another level unless the weights are nearly uniform.
        well_mixed = level == 0 or _compute_effective_size(weights) > max(
            len(weights) / 2, 2 * MIN_EFFECTIVE_SIZE
        )
        if volume == 0 or (remaining_beta == 0 and well_mixed):
            return points, weights, volume
        chain_count, chain_length = EARLY_CHAINS if is_quick or level < EARLY_LEVEL_COUNT else LATE_CHAINS
        if is_quick_level and remaining_beta:
            chain_count, chain_length = QUICK_CHAINS
        start_indices = resample_indices(weights, chain_count, rng)
        proposal_pool = points[resample_indices(weights, chain_count * chain_length, rng)]
        starts = (points[start_indices], costs[start_indices])
        points, costs = _run_metropolis_chains(cost, beta, starts, proposal_pool, rng)
    return points, np.ones(len(points)), 0.0


def resample_indices(weights: Floats, n: int, rng: Generator) -> np.ndarray:
    """n indices in proportion to the weights, by systematic resampling, in random order."""
    order = rng.permutation(len(weights))  # a fixed stride would alias with the period of a Sobol sequence
    cumulative = np.cumsum(weights[order])
    positions = (np.arange(n) + rng.random()) / n * cumulative[-1]
    return rng.permutation(order[np.searchsorted(cumulative, positions)])


def _compute_effective_size(weights: Floats) -> float:
    return weights.sum() ** 2 / np.square(weights).sum()


def _find_beta_increment(costs: Floats, max_increment: float, min_size: int) -> float:
    """The largest increment, up to `max_increment`, that keeps `min_size` effective samples."""

    def is_too_large(increment: float) -> bool:
        return _compute_effective_size(np.exp(-increment * costs)) < min_size

    increments = max_increment * np.logspace(-250, 0, 5001)
    return increments[bisect_left(increments, True, lo=1, key=is_too_large) - 1]


def _run_metropolis_chains(
    cost: CostFunction, beta: float, starts: Population, proposal_pool: Floats, rng: Generator
) -> Population:
    """All states of the chains, shuffled: as many as `proposal_pool` has points.

    A step is a multiple of the difference of two points in `proposal_pool`, so it has the target's scale.
    """
    points, costs = starts
    chain_count, input_count = points.shape
    states = []
    for _ in range(len(proposal_pool) // chain_count):
        step_sizes = np.minimum(1, 10 ** rng.uniform(-0.7, 0.5, (chain_count, 1)) / np.sqrt(input_count))
        differences = rng.choice(proposal_pool, chain_count) - rng.choice(proposal_pool, chain_count)
        proposals = (points + step_sizes * differences) % 1
        # A quarter of the chains redraw one input instead, which mixes inputs that do not affect the cost.
        redrawn = rng.choice(chain_count, chain_count // 4, replace=False)
        new_values = rng.random(len(redrawn))
        proposals[redrawn] = points[redrawn]
        proposals[redrawn, rng.integers(input_count, size=len(redrawn))] = new_values
        proposal_costs = cost(proposals)
        accepted = beta * (proposal_costs - costs) <= rng.exponential(size=chain_count)
        points = np.where(accepted[:, None], proposals, points)
        costs = np.where(accepted, proposal_costs, costs)
        states.append(np.c_[points, costs])
    shuffled = rng.permutation(np.vstack(states))
    return shuffled[:, :-1], shuffled[:, -1]
