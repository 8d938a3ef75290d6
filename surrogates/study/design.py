"""Experimental designs: where to run a simulator first."""

import math
from bisect import bisect_left

import numpy as np
import pandas as pd
from scipy.stats import qmc

from surrogates.checks import check_count, check_known
from surrogates.study.parameter_space import Bounds, Choice, Floats, ParameterSpace, sample_sobol

MAX_CELLS = 100_000_000
# With more inputs, some Sobol columns are dependent over hundreds of points, which confounds their effects.
MAX_SOBOL_INPUTS = 4


def _sample_nested_lhs(n: int, input_count: int, rng: np.random.Generator) -> Floats:
    """A sequence whose first 2, 4, 8, ... points are each a Latin hypercube."""
    points = rng.random((input_count, 1))
    while points.shape[1] < n:
        stratum_count = 2 * points.shape[1]
        # Each previous stratum splits in two, and its point occupies one half.
        empty_strata = (points * stratum_count).astype(int) ^ 1
        new_points = (rng.permuted(empty_strata, axis=1) + rng.random(empty_strata.shape)) / stratum_count
        points = np.hstack([points, new_points])
    return points.T[:n]


SAMPLERS = {
    "auto": lambda n, d, rng: (sample_sobol if d <= MAX_SOBOL_INPUTS else _sample_nested_lhs)(n, d, rng),
    "sobol": sample_sobol,
    "lhs": lambda n, d, rng: qmc.LatinHypercube(d, rng=rng).random(n),
    "random": lambda n, d, rng: rng.random((n, d)),
}


def design(bounds: Bounds, n: int, method: str = "auto", replicates: int = 1, seed: int = 0) -> pd.DataFrame:
    """A table of `n` points, each in `replicates` consecutive rows, with a column per input.

    Each of `bounds` is ``(low, high)``, which ``"log"``, ``"integer"`` or both may follow; a list of
    strings or booleans; or ``{"choices": [...]}`` for levels that are numbers.

    `method` is "sobol", "lhs" (a Latin hypercube), "grid", "random" or "auto": Sobol points for up to four
    inputs, and nested Latin hypercubes for more. A larger design starts with the smaller one, unless the
    method is "lhs" or "grid".
    """
    space = ParameterSpace(bounds)
    check_count("n", n)
    check_count("replicates", replicates)
    check_count("seed", seed, minimum=0)
    check_known([method], [*SAMPLERS, "grid"], "method")
    if int(n) * int(replicates) * len(space) > MAX_CELLS:
        raise ValueError(f"n x replicates x inputs is over the limit of {MAX_CELLS:,} values.")
    rng = np.random.default_rng(seed)
    if method == "grid":
        points = _build_grid(space, n)
    else:
        points = space.from_unit(SAMPLERS[method](n, len(space), rng))
    return points.loc[points.index.repeat(replicates)].reset_index(drop=True)


def _build_grid(space: ParameterSpace, n: int) -> pd.DataFrame:
    """The full factorial design of all choices and of equally many levels of each range."""
    inputs = space.inputs.values()

    def count_points(level_count: int) -> int:
        return math.prod(int(x.count if isinstance(x, Choice) else min(level_count, x.count)) for x in inputs)

    level_count = bisect_left(range(n + 1), n, lo=2, key=count_points)
    if count_points(level_count) != n:
        sizes = {count_points(max(level_count - 1, 2)), count_points(level_count)}
        nearest = " or ".join(map(str, sorted(sizes)))
        raise ValueError(f"n counts all points, and no full grid on these inputs has {n}. Try n={nearest}.")
    axes = [x.grid(level_count) for x in inputs]
    return pd.MultiIndex.from_product(axes, names=list(space.inputs)).to_frame(index=False)
