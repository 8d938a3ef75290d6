"""Chooses a network's widths, and its number of centers."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from surrogates.models.network import Basis, score_basis
from surrogates.numerics.neighbors import quantize_scales
from surrogates.numerics.optimize import add_gradient, minimize_lbfgs
from surrogates.numerics.parallel import map_in_threads, run_on_one_thread
from surrogates.preprocessing.training_data import TrainingData
from surrogates.progress import track_progress

CenterSetter = Callable[[Basis, int], Basis]  # gives a basis so many centers, and a width to suit them


class SampleSize(NamedTuple):
    minimum: int
    per_center: int

    def draw(self, data: TrainingData, center_count: int) -> TrainingData:
        return data[data.sample_rows(max(self.minimum, self.per_center * center_count))]


WIDTH_SAMPLE = SampleSize(1500, 4)
GRADIENT_SAMPLE = SampleSize(2000, 10)
COUNT_SAMPLE = SampleSize(20_000, 1)
SMALL_NETWORK = 64  # centers: so small a network is cheap, and its error has several minima in the width
PILOTS = (64, 8), (128, 5)  # the most centers, and the settings per center, of each pilot network
MAX_WIDTH_STEPS = 16  # a factor of 256 either way
DOUBLING_PENALTY = 0.01  # what twice the centers must gain in log squared error, or noise would get hundreds


def tune_width(basis: Basis, data: TrainingData) -> Basis:
    """Search from the present width, in factors of the square root of 2, while leave-one-out error falls."""
    sample = WIDTH_SAMPLE.draw(data, len(basis.centers))
    min_width = (basis.scales * basis.scales.new_tensor(data.spacing)).max()

    def build_basis(step: int) -> Basis:
        return replace(basis, widths=(basis.widths * 2 ** (step / 2)).maximum(min_width))

    def score_steps(steps: list[int]) -> list[float]:
        return list(map_in_threads(lambda step: score_basis(build_basis(step), sample), steps))

    errors: dict[int, float] = {}
    steps = [0, -2, 2, -4, 4, -6, -8] if len(basis.centers) <= SMALL_NETWORK else [0, -1]
    while steps:
        errors |= zip(steps, run_on_one_thread(partial(score_steps, steps)), strict=True)
        best = min(errors, key=errors.__getitem__)
        steps = [step for step in (best - 1, best + 1) if step not in errors and abs(step) <= MAX_WIDTH_STEPS]
    return build_basis(best)


def learn_widths(basis: Basis, data: TrainingData, per_center: bool) -> Basis:
    """A width per input, and per center if asked, by gradient descent on the least-squares residual."""
    center_count, input_count = basis.centers.shape
    sample = GRADIENT_SAMPLE.draw(data, center_count)
    y = (sample.y - sample.y.mean()) / data.variance**0.5

    def build_basis(theta: Tensor) -> Basis:
        widths = basis.widths * theta[input_count:].exp() if per_center else basis.widths
        return replace(basis, scales=basis.scales * theta[:input_count].exp(), widths=widths)

    def compute_loss(theta: Tensor) -> Tensor:
        design = build_basis(theta)(sample.x)
        with torch.no_grad():  # the weights are optimal, so their own change adds nothing to the gradient
            gram = design.T @ design
            ridge = 1e-13 * float(gram.trace())
            gram.diagonal().add_(ridge)
            weights = torch.linalg.solve(gram, design.T @ y)
        residual = (design @ weights - y).square().sum() + ridge * weights.square().sum()
        return (residual + 1e-20).log() + 2 * theta.square().sum() / len(y)

    start = y.new_zeros(input_count + center_count * per_center)
    evaluations = 40 if per_center else 20
    _, theta = run_on_one_thread(
        lambda: minimize_lbfgs(add_gradient(compute_loss), start, (-3, 3), evaluations, 0.005)
    )
    learned = build_basis(theta)
    if per_center:
        return learned
    size = learned.scales.norm() / basis.scales.norm()  # goes into the width, so that scales stay comparable
    return replace(
        learned, scales=quantize_scales(learned.scales / size), widths=quantize_scales(learned.widths / size)
    )


def learn_input_widths(
    basis: Basis, set_centers: CenterSetter, max_centers: int, data: TrainingData
) -> Basis:
    """A width per input, from two small pilot networks in turn."""
    isotropic = basis
    for pilot_centers, settings_per_center in PILOTS:
        count = max(2, min(pilot_centers, len(data) // settings_per_center, max_centers))
        # A small network drops inputs that a larger one could use, so start halfway back to equal widths.
        basis = replace(basis, scales=(basis.scales * isotropic.scales).sqrt())
        basis = learn_widths(set_centers(basis, count), data, per_center=False)
    if data.group is None:
        return basis
    # The widths were learned on all groups at once, so they may have fitted the noise that a group shares.
    sample = COUNT_SAMPLE.draw(data, count)
    return min(set_centers(isotropic, count), basis, key=lambda candidate: score_basis(candidate, sample))


def select_center_count(
    basis: Basis, set_centers: CenterSetter, counts: list[int], data: TrainingData
) -> Basis:
    """Add centers until leave-one-out error has twice failed to fall."""
    if len(counts) == 1:
        return set_centers(basis, counts[0])
    sample = COUNT_SAMPLE.draw(data, counts[-1])
    trials: list[tuple[float, Basis]] = []
    for count in track_progress(counts, "Centers"):
        basis = set_centers(basis, count)
        trials.append((score_basis(basis, sample), basis))
        if len(trials) > 2 and min(trials[-1][0], trials[-2][0]) > trials[-3][0]:
            break
    return min(trials, key=lambda trial: trial[0] + DOUBLING_PENALTY * math.log2(len(trial[1].centers)))[1]
