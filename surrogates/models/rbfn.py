"""Radial basis function networks: De Mulder et al., section II-B.

    φⱼ(x) = exp(−(‖x − μⱼ‖ / ρ)^τ)    (2)
    ν̂(x) = γ + Σⱼ wⱼ φⱼ(x)            (3)

Here μ is `centers`, ρ is `width` and τ is `exponent`. k-means places the centres,
`rbfn_tuning.py` chooses the widths, and `network.py` finds the weights.
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surrogates.models.network import Basis, NetworkModel, fit_least_squares, predict_held_out
from surrogates.models.rbfn_tuning import learn_input_widths, learn_widths, select_center_count, tune_width
from surrogates.numerics.chunking import exp_
from surrogates.numerics.clustering import compute_centroids, find_clusters
from surrogates.preprocessing.parameters import check_parameter
from surrogates.preprocessing.training_data import TrainingData
from surrogates.serialization import serializable
from surrogates.uncertainty.predictor import HeldOutMoments, Predictor

MAX_CENTERS = 4000
# k-means sees a sample this large: more hardly moves a center.
MIN_KMEANS_SAMPLE = 20_000
KMEANS_SETTINGS_PER_CENTER = 50
MIN_SETTINGS_PER_WIDTH = 5  # with fewer, a width per input would overfit
CENTER_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256, 512)
MAX_COUNTS_TRIED = 6  # the largest that a table allows
TUNED_WIDTHS = ("auto", "single", "per_center")


@serializable("powered_exponentials")
@dataclass(eq=False, repr=False)
class PoweredExponentials(Basis):
    exponent: float = 2.0

    def evaluate(self, x: Tensor) -> Tensor:
        """Equation (2): exp(-(distance / width)^exponent)."""
        is_gaussian = self.exponent == 2
        squared = self.squared_distances(x) if is_gaussian else self.squared_distances.compute_exactly(x)
        # At zero a root has no gradient, and past the upper limit the result would be a slow denormal.
        ratio = (squared / self.widths.square()).clamp(1e-200, 300 ** min(2 / self.exponent, 100))
        return exp_(ratio if is_gaussian else ratio.pow(self.exponent / 2), -1)


def compute_heuristic_width(centers: Tensor) -> float:
    """The largest distance between two of the r centers, over the square root of 2r."""
    return float(torch.pdist(centers).max() / (2 * len(centers)) ** 0.5) if len(centers) > 1 else 1.0


def _find_centers(data: TrainingData, scales: Tensor, count: int, seed: int, is_tuned: bool) -> Tensor:
    """k-means' start depends on the order of the rows, which for a tuned network is made canonical."""
    sample_size = max(MIN_KMEANS_SAMPLE, KMEANS_SETTINGS_PER_CENTER * count)
    x = data.x[data.sample_rows(sample_size)] if is_tuned or len(data) > sample_size else data.x
    columns = data.runs.column_order if is_tuned else slice(None)
    return compute_centroids(x, find_clusters((x * scales)[:, columns], count, seed))


@dataclass(eq=False, repr=False)
class RBFN(NetworkModel):
    """A network of radial basis functions.

    Parameters
    ----------
    n_centers : "auto" or int
        How many centres k-means places. "auto" goes by leave-one-out error.
    centers : table or None
        Centres of your own, laid out like X, in place of k-means.
    width : "auto", "single", "per_center", "heuristic", float or a float per centre
        "auto" learns a width per input, "single" tunes one width, "per_center" learns one per input
        and one per centre, and "heuristic" is the paper's rule of thumb.
    exponent : float
        2 gives Gaussians; less gives pointed basis functions.
    scale : "range" or None
        Distances and widths are measured with each input scaled to [0, 1], or in the raw inputs.
    random_state : int
        Seeds k-means.
    output_transform : None or "log"
    output_range : None or (low, high)
        Bounds that no prediction, interval or draw crosses. An end that is None is left to the runs.
    distribution : "auto" or "symmetric"
        "auto" takes the bounds and the skew that held-out runs show. "symmetric" is always a Student-t.
    device : "cpu" or "cuda"
    """

    n_centers: int | str = "auto"
    _: KW_ONLY
    centers: Any = None
    width: Any = "auto"
    exponent: float = 2
    scale: str | None = "range"
    random_state: int = 0

    def _check_parameters(self) -> None:
        check_parameter(self, "n_centers", "auto", number="a positive integer")
        check_parameter(self, "exponent", number="a positive number")
        check_parameter(self, "scale", "range", None)
        check_parameter(self, "random_state", number="an integer, zero or more")
        count = self.n_centers if self.centers is None else len(self.centers)
        if self.n_centers not in ("auto", count):
            raise ValueError(f"n_centers is {self.n_centers}, but {count} centers were given.")
        if count != "auto" and int(count) > MAX_CENTERS:
            raise ValueError(f"RBFN takes at most {MAX_CENTERS:,} centers, not {count:,}.")
        if not np.ndim(self.width):
            check_parameter(self, "width", *TUNED_WIDTHS, "heuristic", number="a positive number")
        elif np.shape(self.width) != (count,):
            raise ValueError("A list of widths needs one per center: set n_centers or centers to match.")
        elif not np.all(np.isfinite(self.width) & np.greater(self.width, 0)):
            raise ValueError(f"RBFN's widths must be positive numbers, not {self.width!r}.")

    @property
    def _width_rule(self) -> str:
        return self.width if isinstance(self.width, str) else "given"

    @property
    def _allows_log_inputs(self) -> bool:
        return self._width_rule in TUNED_WIDTHS and self.scale is not None and self.centers is None

    def _get_min_setting_count(self, data: TrainingData) -> int:
        return 2 if self.n_centers == "auto" else int(self.n_centers)

    def _fit_predictor(self, data: TrainingData) -> tuple[Predictor, HeldOutMoments]:
        setting_count, input_count = data.x.shape
        rule = self._width_rule
        is_tuned = rule in TUNED_WIDTHS
        given_centers = None if self.centers is None else data.x.new_tensor(data.inputs.scale(self.centers))
        counts = self._get_center_counts(setting_count)

        def set_centers(basis: Basis, count: int) -> Basis:
            """The basis with `count` centers, and a width to suit them."""
            centers = given_centers
            if centers is None:
                centers = _find_centers(data, basis.scales, count, self.random_state, is_tuned)
            if is_tuned:
                return tune_width(replace(basis, centers=centers), data)
            width = compute_heuristic_width(centers * basis.scales) if rule == "heuristic" else self.width
            return replace(basis, centers=centers, widths=centers.new_tensor(np.array(width)))

        scales = data.x.new_tensor(data.inputs.span if self.scale is None else np.ones(input_count))
        half_diagonal = scales.norm() / 2  # where tuning starts
        basis: Basis = PoweredExponentials(
            data.x[:0], scales, half_diagonal, regularized=is_tuned, exponent=float(self.exponent)
        )
        tuned_count = 0
        if rule in ("auto", "per_center") and 1 < input_count <= setting_count / MIN_SETTINGS_PER_WIDTH:
            basis = learn_input_widths(basis, set_centers, counts[-1], data)
            tuned_count += input_count
        basis = select_center_count(basis, set_centers, counts, data)
        if rule == "per_center":
            basis = learn_widths(basis, data, per_center=True)
        if is_tuned:
            tuned_count += basis.widths.numel()
        network = fit_least_squares(basis, data)
        return network, predict_held_out(network, data)._replace(tuned_count=tuned_count)

    def _get_center_counts(self, setting_count: int) -> list[int]:
        """The numbers of centers to choose from."""
        if self.centers is not None:
            return [len(self.centers)]
        if self.n_centers == "auto":
            return [count for count in CENTER_COUNTS if count <= max(2, setting_count / 2)][
                -MAX_COUNTS_TRIED:
            ]
        count = int(self.n_centers)
        if count > setting_count:
            raise ValueError(
                f"{count} centers need at least {count} distinct rows, but X has {setting_count}."
            )
        return [count]

    @property
    def scales_(self) -> Any:
        """What each input, in its own units, is multiplied by before distances are taken."""
        return self._read_predictors(lambda network, inputs: network.basis.scales.cpu().numpy() / inputs.span)
