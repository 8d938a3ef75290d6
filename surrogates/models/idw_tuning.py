"""Chooses IDW's parameters by leave-one-out error. The training error is zero whatever they are."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from surrogates.numerics.chunking import map_chunks
from surrogates.numerics.neighbors import NeighborIndex, quantize_scales
from surrogates.numerics.optimize import add_gradient, minimize_lbfgs
from surrogates.numerics.parallel import map_in_threads, run_on_one_thread
from surrogates.preprocessing.training_data import TrainingData
from surrogates.uncertainty.predictor import MAX_HELD_OUT

MIN_POWER, MAX_POWER = 0.25, 40.0  # from nearly a plain mean to nearly the nearest setting
NEIGHBOR_COUNTS = (2, 4, 8, 16, 32, 64)  # more are slower, and no better
# The work that tuning may take.
MIN_PROBES, MAX_PROBES = 200, 2000
MAX_PAIRS = 10**7  # probes times settings, without a tree
MAX_PROBE_ELEMENTS = 40_000  # probes times inputs
MAX_SETTINGS = 50_000  # on which scales are learned: with many inputs, a search takes time in proportion
SCALE_ROUNDS = 4  # each finds the neighbors anew
SCALE_NEIGHBORS = 48
MIN_SETTINGS_PER_SCALE = 3  # with fewer, scales would overfit
MIN_SETTINGS = 12  # fewer cannot judge scales, nor neighborhoods of several inputs
NEGLIGIBLE_SPACING = 0.01

ProbePredictor = Callable[[float, int | None], Tensor]  # from a power and a number of neighbors


class Probes(NamedTuple):
    """Where to test IDW, each time with one setting left out, and what it should predict there."""

    rows: Tensor
    x: Tensor
    y: Tensor

    def take(self, count: int) -> "Probes":
        return Probes(self.rows[:count], self.x[:count], self.y[:count])


def count_affordable_probes(data: TrainingData) -> int:
    """How many probes can be compared with every setting."""
    return max(MIN_PROBES, MAX_PAIRS // len(data))


def draw_probes(data: TrainingData) -> Probes:
    """Some settings, of which every other one is moved by up to half of each input's spacing.

    On a grid a setting has neighbors that match it exactly in the inputs that matter. A new query has
    none, so parameters tuned at the settings alone would predict in steps, and with false confidence.
    """
    rows = data.sample_rows(MAX_HELD_OUT)
    if data.x.shape[1] == 1 and len(data) > 4:  # a line's ends have no neighbor on one side, unlike any query
        rows = rows[(rows > 0) & (rows < len(data) - 1)]
    x, y = data.x[rows], data.y[rows]
    spacing = (data.spacing - NEGLIGIBLE_SPACING).clip(min=0)
    if not spacing.any():
        return Probes(rows, x, y)
    shares = np.random.default_rng(0).uniform(-0.5, 0.5, x.shape)[:, data.runs.column_order.argsort()]
    shares[::2] = 0
    moves = (x + x.new_tensor(shares * spacing)).clamp(0, 1) - x

    def estimate_change(nearest: Tensor, moves: Tensor) -> Tensor:
        """What each move adds to the output, by a plane through the nearest other settings."""
        offsets = data.x[nearest] - data.x[nearest].mean(1, keepdim=True)
        gram = offsets.mT @ offsets
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += 1e-3 * diagonal.mean(1, keepdim=True) + 1e-30
        slopes = torch.linalg.solve(gram, offsets.mT @ data.y[nearest, None])[..., 0]
        return (slopes * moves).sum(1)

    input_count = x.shape[1]
    nearest = NeighborIndex(data.jitter_settings()).find_nearest_others(rows, 4 * input_count + 4)
    changes = map_chunks(estimate_change, nearest.shape[1] * input_count, nearest, moves)
    return Probes(rows, x + moves, y + changes)


def learn_scales(data: TrainingData, probes: Probes) -> Tensor:
    """A scale per input, by gradient descent on the leave-one-out error among the nearest settings."""
    d = data.x.shape[1]
    _, x, target = probes.take(min(MAX_PROBES, MAX_PROBE_ELEMENTS // d))
    sample = data.sample_rows(MAX_SETTINGS)  # which begins with the probes' settings
    points = data.jitter_settings()[sample]
    data = data[sample]
    rows = torch.arange(len(x), device=x.device)
    y, target = ((values - data.y.mean()) / data.variance**0.5 for values in (data.y, target))
    theta = data.x.new_zeros(d + 1)  # the log of each scale, then of a quarter of the power
    for _ in range(SCALE_ROUNDS):
        scales = quantize_scales(theta[:d].exp())
        nearest = NeighborIndex(points * scales).find_nearest_others(
            rows, SCALE_NEIGHBORS, x * scales, data.group
        )
        gaps = (data.x[nearest] - x[:, None]).square_()

        def compute_loss(theta: Tensor, gaps: Tensor = gaps, values: Tensor = y[nearest]) -> Tensor:
            squared = (gaps @ (2 * theta[:d]).exp()).clamp_min(1e-200)
            weights = (-2 * theta[d].exp() * squared.log()).softmax(1)
            error = ((weights * values).sum(1) - target).square().mean()
            return (error + 1e-20).log() + 0.5 * (theta[:d] - theta[:d].mean()).square().sum() / len(rows)

        bounds = torch.stack([theta - 1.5, theta + 1.5], 1).cpu().numpy()
        _, theta = minimize_lbfgs(add_gradient(compute_loss), theta, bounds, evaluations=15, tolerance=0.003)
    return quantize_scales((theta[:d] - theta[:d].max()).exp())


def tune(shepard: Any, free: set[str], data: TrainingData, probes: Probes) -> int:
    """Set the `free` parameters of a `Shepard` predictor, and return how many numbers were tuned."""
    n, d = data.x.shape
    if n <= 2:
        return 0
    if n < MIN_SETTINGS or data.y.min() == data.y.max():
        free = free & ({"power", "n_neighbors"} if d == 1 else {"power"})
    if not free:
        return 0
    learns_scales = "scale" in free and 1 < d <= n / MIN_SETTINGS_PER_SCALE
    if learns_scales:
        shepard.scales = run_on_one_thread(lambda: learn_scales(data, probes))
    counts = [shepard.n_neighbors]
    if "n_neighbors" in free:
        counts = list(dict.fromkeys(k if k < n - 1 else None for k in NEIGHBOR_COUNTS))
        shepard.n_neighbors = NEIGHBOR_COUNTS[-1]  # one search serves them all
    probes = probes.take(MAX_PROBES if shepard.uses_tree else count_affordable_probes(data))
    predict = shepard.build_probe_predictor(probes)

    def compute_error(power: float, k: int | None) -> float:
        return float((predict(power, k) - probes.y).square().mean())

    def try_count(k: int | None) -> tuple[float, float, int | None]:
        if "power" in free:
            return *_minimize_over_power(compute_error, k), k
        return compute_error(shepard.power, k), shepard.power, k

    # Rounded, so that of two equal candidates the first wins on every processor.
    best = min(map_in_threads(try_count, counts), key=lambda trial: round(trial[0] / data.variance, 12))
    _, shepard.power, shepard.n_neighbors = best
    return len(free) + (d - 2 if learns_scales else 0)


def _minimize_over_power(
    compute_error: Callable[[float, int | None], float], k: int | None
) -> tuple[float, float]:
    """The lowest error with `k` neighbors, and the power that gives it."""
    # A low power averages noise away, but among few neighbors it makes plateaus with a spike at each setting.
    bounds = np.log([max(MIN_POWER, 2 / (k or math.inf)), MAX_POWER])
    result = minimize_scalar(
        lambda log: compute_error(math.exp(log), k), bounds=bounds, options={"xatol": 0.05}
    )
    return result.fun, round(math.exp(result.x), 2)
