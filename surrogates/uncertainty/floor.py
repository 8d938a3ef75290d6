"""A floor under a model's standard deviation where there are no runs, and so no residuals to learn from."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surrogates.preprocessing.region import Region
from surrogates.preprocessing.training_data import TrainingData
from surrogates.serialization import serializable
from surrogates.uncertainty.predictor import Predictor


class Growth(NamedTuple):
    """min((distance / DECORRELATION_LENGTH)^power, limit), in standard deviations of the output."""

    power: float
    limit: float
    outside_weight: float  # of the distance beyond the inputs' ranges


# These were chosen on the grids, sweeps and clusters of benchmarks/scorecard.py.
DECORRELATION_LENGTH = 1 / 3  # in ranges
POSTERIOR_GROWTH = Growth(2.0, 1.0, 0.3)  # a GP's own variance grows too, and the floor only guards it
DEFAULT_GROWTH = Growth(1.5, 3.0, 3.0)
HOLE_WEIGHT = 3  # in a hole no run is near, while between a grid's levels there are runs on both sides
NEGLIGIBLE_GAP = 0.04  # from the nearest value of an input: what random designs and fine grids leave
SCATTERED_SPACING = 3  # over the number of settings: a random design's spacing is about half of this
PROBE_COUNT = 100
NEAR_OFFSET = 0.2  # in steps of a grid: where the slope at a level is measured
PROBE_OFFSETS = [[-1], [-NEAR_OFFSET], [0], [NEAR_OFFSET], [1]]


@serializable("distance_floor")
@dataclass(eq=False, repr=False)
class DistanceFloor:
    """It is zero among the runs, and grows with the distance from them."""

    region: Region
    output_sd: float
    gap_slopes: Tensor  # for each numeric input, the error per distance from the nearest value that was run

    @classmethod
    def fit(cls, predictor: Predictor, data: TrainingData) -> "DistanceFloor":
        """Held-out runs lie on a grid's levels, so the error between those is judged by the curvature.

        It is half of what a straight line misses when it skips a level: a curve gives a quarter, a jump all.
        A predictor that is flat at each level, as IDW is, also misses that line's slope.
        """
        x = data.x[data.sample_rows(PROBE_COUNT)]
        spacing = data.spacing[data.inputs.numeric]
        repeated_shares = (1 - SCATTERED_SPACING / (len(data) * spacing)).clip(min=0)
        slopes = np.zeros(len(spacing))
        for i in np.flatnonzero((repeated_shares > 0) & (spacing < 0.51)):
            column, step = data.inputs.numeric[i], min(spacing[i], 0.5)
            points = x.repeat(len(PROBE_OFFSETS), 1, 1)
            points[..., column] = x[:, column].clamp(step, 1 - step) + step * x.new_tensor(PROBE_OFFSETS)
            below, left, middle, right, above = predictor.predict_mean(points.flatten(0, 1)).view(-1, len(x))
            curvature = (middle - (below + above) / 2).square().mean()
            missed_slope = ((above - below) / 2 - (right - left) / (2 * NEAR_OFFSET)).square().mean()
            slopes[i] = repeated_shares[i] * float(curvature.maximum(missed_slope).sqrt()) / step
        return cls(data.runs.table.region, data.variance**0.5, x.new_tensor(slopes))

    def compute_sd(self, x: Tensor, has_posterior: bool) -> Tensor:
        growth = POSTERIOR_GROWTH if has_posterior else DEFAULT_GROWTH
        numeric = self.region.select_numeric(x)
        inside = numeric.clamp(0, 1)
        gaps = self.region.compute_value_distances(inside)
        excess = (numeric - inside).abs() - min(self.region.edge, NEGLIGIBLE_GAP)
        distances = [
            HOLE_WEIGHT * self.region.compute_isolation(inside)[:, None],
            gaps - NEGLIGIBLE_GAP,
            growth.outside_weight * excess,
        ]
        distance = torch.cat(distances, 1).clamp_min(0).norm(dim=1)
        assumed = self.output_sd * ((distance / DECORRELATION_LENGTH) ** growth.power).clamp_max(growth.limit)
        return assumed.maximum((gaps * self.gap_slopes.to(gaps)).norm(dim=1)).to(x)
