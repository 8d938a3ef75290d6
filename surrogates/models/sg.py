"""The SG algorithm: Shin, Sargent and Goel, section 4.

    f(x) = Σⱼ wⱼ exp(−‖x − μⱼ‖² / 2σ²)    (4)

Given σ, which is `width`, it finds the number of Gaussians, then their centres μ, then their weights w.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from surrogates.models.network import Basis, NetworkModel, fit_least_squares, predict_held_out, score_basis
from surrogates.numerics.chunking import exp_
from surrogates.numerics.parallel import map_in_threads
from surrogates.preprocessing.parameters import check_parameter
from surrogates.preprocessing.training_data import TrainingData
from surrogates.progress import track_progress
from surrogates.serialization import serializable
from surrogates.uncertainty.predictor import HeldOutMoments, Predictor

MIN_WIDTH = 0.01  # the end of the paper's range
WIDTH_RATIO = 0.75  # our step through that range
TUNING_SETTINGS = 6000
# Narrower Gaussians cost ever more, so the search stops once the log squared error is this far above its
# best. With few centers it goes on, since they may not yet resolve the function.
STOPPING_MARGIN = 0.05
MIN_CENTERS_TO_STOP = 50


@serializable("gaussians")
@dataclass(eq=False, repr=False)
class Gaussians(Basis):
    def evaluate(self, x: Tensor) -> Tensor:
        """The terms of equation (4): exp(-distance^2 / (2 width^2))."""
        return exp_((self.squared_distances(x) / self.widths.square()).clamp(0, 600), -0.5)


def select_centers(gaussians: Tensor, coverage: float) -> np.ndarray:
    """Steps 1 and 2: which rows are centers, given the Gaussian about each row at every other."""
    if coverage == 1:
        return np.arange(len(gaussians))
    # Step 1: count the singular values above (1 - coverage) of the largest. The matrix is
    # symmetric and positive definite, so they are its eigenvalues.
    values, vectors = torch.linalg.eigh(gaussians)
    leading = vectors[:, values > (1 - coverage) * values[-1]].T.cpu().numpy()
    # Step 2: pivoted QR picks the rows that best span those singular vectors. Of rows that tie, as
    # mirror images do, a bias far above rounding error makes the first win on every processor.
    tie_break = 1 - 1e-6 * np.linspace(0, 1, len(gaussians))
    pivots = scipy.linalg.qr(leading * tie_break, mode="r", pivoting=True)[1]
    return np.sort(pivots[: len(leading)])


def _tune_width(build_basis: Callable[[float], Basis], candidate_count: int, data: TrainingData) -> Basis:
    """Narrow the Gaussians through the paper's range, and keep the best by leave-one-out error."""
    sample = data[data.sample_rows(TUNING_SETTINGS)]

    def try_width(width: float) -> tuple[float, Basis]:
        basis = build_basis(width)
        return score_basis(basis, sample), basis

    max_width = math.sqrt(data.x.shape[1] / 2)
    # Narrower Gaussians would sag between a grid's levels. With two levels, wider ones bulge instead.
    min_width = np.clip(data.spacing.min(), MIN_WIDTH, 0.5)
    widths = max_width * WIDTH_RATIO ** np.arange(max(1, math.log(min_width / max_width, WIDTH_RATIO)))
    trials: list[tuple[float, Basis]] = []
    for start in track_progress(range(0, len(widths), 2), "Widths"):
        trials += map_in_threads(try_width, list(widths[start : start + 2]))
        error, basis = trials[-1]
        best_error, best_basis = min(trials, key=lambda trial: trial[0])
        is_past_minimum = error > best_error + STOPPING_MARGIN and len(basis.centers) > MIN_CENTERS_TO_STOP
        if is_past_minimum or len(basis.centers) == candidate_count:
            break
    return best_basis


@dataclass(eq=False, repr=False)
class SGRBF(NetworkModel):
    """A network of Gaussians, whose number and centres the SG algorithm picks from the training rows.

    Parameters
    ----------
    width : "auto" or float
        The paper's sigma, with each input scaled to [0, 1]. "auto" searches the paper's range,
        0.01 to the square root of half the number of inputs, by leave-one-out error.
    coverage : float
        The paper's delta. More coverage means more centres, and 1 makes every candidate a centre.
    fit_intercept : bool
        The paper has no intercept.
    max_candidates : int
        A larger table offers only this many rows, drawn at random, as centres. Weights use all rows.
    output_transform : None or "log"
    output_range : None or (low, high)
        Bounds that no prediction, interval or draw crosses. An end that is None is left to the runs.
    distribution : "auto" or "symmetric"
        "auto" takes the bounds and the skew that held-out runs show. "symmetric" is always a Student-t.
    device : "cpu" or "cuda"
    """

    width: float | str = "auto"
    _: KW_ONLY
    coverage: float = 0.995
    fit_intercept: bool = True
    max_candidates: int = 1000

    def _check_parameters(self) -> None:
        check_parameter(self, "width", "auto", number="a positive number")
        check_parameter(self, "coverage", number="a number above 0 and at most 1")
        check_parameter(self, "max_candidates", number="a positive integer")
        check_parameter(self, "fit_intercept", True, False)

    @property
    def _allows_log_inputs(self) -> bool:
        return self.width == "auto"

    def _fit_predictor(self, data: TrainingData) -> tuple[Predictor, HeldOutMoments]:
        rows = data.sample_rows(self.max_candidates).cpu().numpy()
        rows = rows[np.argsort(data.runs.rank[data.setting_index[rows]])]
        candidates = data.x[rows]
        cache = data.runs.table.cache

        def build_basis(width: float) -> Basis:
            scales = torch.ones_like(candidates[0])
            full = Gaussians(candidates, scales, candidates.new_tensor(width), bool(self.fit_intercept))
            # The costliest step does not look at the output, so outputs share it.
            key = ("SG centers", data.setting_index[rows].tobytes(), width, self.coverage)
            if key not in cache:
                cache[key] = select_centers(full.evaluate(candidates), self.coverage)
            return replace(full, centers=data.x[np.sort(rows[cache[key]])])

        if self.width == "auto":
            basis = _tune_width(build_basis, len(candidates), data)
        else:
            basis = build_basis(float(self.width))
        network = fit_least_squares(basis, data)  # step 3
        # Choosing the width also chooses how many centers there are, and which.
        tuned_count = 3 if self.width == "auto" else 0
        return network, predict_held_out(network, data)._replace(tuned_count=tuned_count)
