"""Differential evolution on the unit cube, for a cost function that is vectorized over points."""

import numpy as np
from numpy.random import Generator

from surrogates.study.parameter_space import Floats
from surrogates.study.smc import CostFunction

# Predicting hundreds of points costs about as much as predicting one, so generations are few and large.
MIN_GENERATIONS = 5
PARENT_COUNT = 16
CHILD_COUNT = 384


def minimize_cost(
    cost: CostFunction, points: Floats, costs: Floats, rng: Generator, margin: Floats | float = 0
) -> Floats:
    """The best point found from this initial population, as one row. New points are `margin` inside."""
    for _ in range(MIN_GENERATIONS + points.shape[1] // 2):
        parents = points[np.unique(costs, return_index=True)[1][:PARENT_COUNT]]
        differences = rng.choice(parents, CHILD_COUNT) - rng.choice(parents, CHILD_COUNT)
        differences += differences.std(axis=0) * rng.normal(size=differences.shape) / 2
        bases = rng.choice(parents, CHILD_COUNT)
        step_sizes = 10 ** rng.uniform(-1.5, 0, (CHILD_COUNT, 1))
        children = (bases + differences * step_sizes).clip(margin, 1 - margin)
        points = np.r_[points, children]
        costs = np.r_[costs, cost(children)]
    return points[[costs.argmin()]]
