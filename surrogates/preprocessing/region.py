"""The part of their bounding box that some runs cover. A score on held-out runs says nothing of the rest."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surrogates.numerics.neighbors import NeighborIndex
from surrogates.numerics.parallel import apply_torch_settings
from surrogates.numerics.sampling import draw_permutation
from surrogates.preprocessing.duplicates import find_distinct_rows
from surrogates.preprocessing.encoding import Inputs
from surrogates.serialization import serializable

MAX_POINTS = 20_000  # settings that stand for all
PROBE_COUNT = 400  # random points, which estimate a share to about 2%
SETTINGS_PER_LEVEL = 3  # an input whose values occur this often was set on a grid
COARSE_GAP = 0.22  # of the range: the gap between five even levels or fewer, in which a feature can hide
# In d inputs, a random point is more than 8^(1/d) median spacings from a random design once in 250 times.
# The box's faces add about a quarter.
HOLE_VOLUME, FACE_FACTOR = 8, 1.25
EDGE_GAPS = 3  # over the number of settings: the gap that a random design may leave at the end of a range
MIN_CROSS_SHARE = 0.9  # of the settings, for a design to be one-at-a-time
TOLERANCE = 0.01  # in ranges: a smaller distance or standard deviation may come from rounding
MIN_EMPTY_SHARE = 0.05  # of the box: a random design may leave so much empty
CAUTION_EMPTY_SHARE = 0.25
SPACING_QUANTILE = 0.9
NEGLIGIBLE_DISTANCE = 0.1  # beyond the spacing: what random designs leave in the corners of the box

ADVICE = " Runs from `design`, which fill the box, would settle it."
ONE_AT_A_TIME_CAUTION = (
    "The runs vary one input at a time, so the score holds only along those lines, and says nothing of how "
    "inputs act together." + ADVICE
)
FEW_LEVELS_CAUTION = (
    "The runs lie on a grid with few levels of {}, so the score holds at those levels only. Between them the "
    "model is guessing." + ADVICE
)
TIED_INPUTS_CAUTION = (
    "The inputs {} are tied to each other in every run, as shares that sum to one are, and the score holds "
    "only where that is so. To study them apart, leave one out."
)
CLUSTERED_CAUTION = (
    "The runs are clustered: about {:.0%} of the box that they span is far from all of them, and the score "
    "holds only near the runs." + ADVICE
)


def _find_grid_levels(column: Tensor) -> Tensor:
    """The distinct values of an input that was set on a grid; otherwise none."""
    sample = column[:PROBE_COUNT]
    return column.unique() if SETTINGS_PER_LEVEL * len(sample.unique()) <= len(sample) else column[:0]


def _find_wide_gap(values: Tensor) -> Tensor:
    """The two ends of a gap in some sorted values that uniform draws would not leave, if there is one."""
    if len(values) < 3:
        return values[:0]
    gap, index = values.diff().max(0)
    p_value = len(values) * (1 - gap) ** (len(values) - 2)
    return values[index : index + 2] if gap > COARSE_GAP and p_value < 1e-3 else values[:0]


@serializable("region")
@dataclass(eq=False, repr=False)
class Region:
    """Of the numeric inputs, scaled to [0, 1]. It moves no prediction, and only widens intervals."""

    inputs: Inputs
    edge: float  # how far beyond a range a query is still covered
    values: list[Tensor]  # each input's distinct values
    levels: list[Tensor]  # the same for an input that was set on a grid, and none for the others
    breaks: list[Tensor]  # the levels, or else the two ends of a wide gap
    center: Tensor
    cross: bool  # the runs vary one input at a time, from the center
    ties: Tensor  # a column for each direction in which the runs never leave the center
    points: Tensor  # some settings, or none if the runs fill the box
    spacing: float = 0.0  # nine in ten settings have another within this distance
    radius: float = math.inf  # how far from `points` a query is still covered
    empty_share: float = 0.0  # of the box

    @classmethod
    @apply_torch_settings()
    def from_settings(cls, inputs: Inputs, settings: np.ndarray, group: np.ndarray | None = None) -> "Region":
        sample = draw_permutation(len(settings), torch.device("cpu"))[:MAX_POINTS].numpy()
        x = torch.as_tensor(settings[sample][:, inputs.numeric], device="cpu")
        count, dimension = x.shape
        values = [column.unique() for column in x.T]
        levels = [_find_grid_levels(column) for column in x.T]
        breaks = [
            grid if len(grid) else _find_wide_gap(own) for grid, own in zip(levels, values, strict=True)
        ]
        no_ties = x.new_zeros(dimension, 0)
        region = cls(inputs, EDGE_GAPS / count, values, levels, breaks, x.mean(0), False, no_ties, x[:0])
        if 0 < dimension < count - 1:
            region._find_structure(x)
            region._find_holes(x, None if group is None else group[sample])
        return region

    def _find_structure(self, x: Tensor) -> None:
        count, dimension = x.shape
        median = x.median(0).values
        is_on_cross = ((x - median).abs() > 1e-9).sum(1) <= 1
        if dimension > 1 and is_on_cross.double().mean() >= MIN_CROSS_SHARE:
            self.cross = True
            self.center = median
        elif count > 2 * dimension + 4:  # fewer random points could lie near a plane
            variances, directions = torch.linalg.eigh(x.T.cov().view(dimension, dimension))
            self.ties = directions[:, variances < TOLERANCE**2]

    def _find_holes(self, x: Tensor, group: np.ndarray | None) -> None:
        # With categories, or a run's steps, many settings stand at or beside each other.
        first = find_distinct_rows(x.numpy().T, len(x))[0]
        self.points = x[first]
        groups = (
            None if group is None or not np.ptp(group[first]) else torch.as_tensor(group[first], device="cpu")
        )
        rows = draw_permutation(len(first), x.device)[:PROBE_COUNT]
        nearest = self.neighbors.find_nearest_others(rows, 1, groups=groups)
        spacings = self.neighbors.compute_squared_distances(self.points[rows], nearest).sqrt()
        self.spacing = float(spacings.quantile(SPACING_QUANTILE))
        radius = FACE_FACTOR * HOLE_VOLUME ** (1 / x.shape[1]) * float(spacings.median())
        distances = self.compute_nearest_distance(self._draw_probes())
        self.empty_share = float((distances > radius).double().mean())
        if self.empty_share >= MIN_EMPTY_SHARE:
            self.radius = radius
        elif distances.quantile(1 - MIN_EMPTY_SHARE) < self.spacing + NEGLIGIBLE_DISTANCE:
            self.points = x[:0]  # saves a search for each query
            del self.neighbors

    @cached_property
    def neighbors(self) -> NeighborIndex:
        return NeighborIndex(self.points)

    def _draw_probes(self) -> Tensor:
        """Random points of the box, at a grid's levels."""
        x = self.center.new_tensor(np.random.default_rng(0).random((PROBE_COUNT, len(self.levels))))
        for column, levels in zip(x.T, self.levels, strict=True):
            if len(levels):
                column[:] = levels[(column * len(levels)).long()]
        return x

    def select_numeric(self, x: Tensor) -> Tensor:
        """What the methods below take, from a model's scaled rows."""
        return x[:, self.inputs.numeric].to(self.center)

    def compute_isolation(self, x: Tensor) -> Tensor:
        """How much farther each query is from the runs than they are from each other."""
        return (self.compute_nearest_distance(x) - self.spacing).maximum(self.compute_structure_distance(x))

    def compute_value_distances(self, x: Tensor) -> Tensor:
        """For each query and input, the distance to the nearest value that was run."""
        distances = torch.empty_like(x)
        for j, values in enumerate(self.values):
            above = torch.searchsorted(values, x[:, j].contiguous()).clamp_max(len(values) - 1)
            below = (above - 1).clamp_min(0)
            distances[:, j] = torch.minimum((values[above] - x[:, j]).abs(), (x[:, j] - values[below]).abs())
        return distances

    def compute_nearest_distance(self, x: Tensor) -> Tensor:
        """The distance to the nearest setting, or zero if the runs fill the box."""
        if not len(self.points):
            return x.new_zeros(len(x))
        return self.neighbors.compute_squared_distances(x, self.neighbors.find_nearest(x, 1))[:, 0].sqrt()

    def compute_hole_depth(self, x: Tensor) -> Tensor:
        return (self.compute_nearest_distance(x) - self.radius).clamp_min(0)

    def compute_range_excess(self, x: Tensor) -> Tensor:
        return (x - x.clamp(-self.edge, 1 + self.edge)).norm(dim=1)

    def compute_structure_distance(self, x: Tensor) -> Tensor:
        """The distance from the cross or the plane on which all runs lie, if they do."""
        offsets = x - self.center
        if self.cross:
            return offsets.abs().sort(1).values[:, :-1].norm(dim=1)
        return ((offsets @ self.ties).norm(dim=1) - 3 * TOLERANCE).clamp_min(0)

    def locate_between_breaks(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For each query and input, the gap between the breaks around it; and a depth, 1 halfway between."""
        gaps = torch.zeros_like(x)
        depths = torch.zeros_like(x)
        for j, breaks in enumerate(self.breaks):
            if len(breaks):
                above = torch.searchsorted(breaks, x[:, j].contiguous()).clamp(1, len(breaks) - 1)
                gaps[:, j] = breaks[above] - breaks[above - 1]
                share = ((breaks[above] - x[:, j]) / gaps[:, j]).clamp(0, 1)
                depths[:, j] = 4 * share * (1 - share)
        return gaps, depths

    @apply_torch_settings()
    def covers(self, X: Any) -> np.ndarray:
        """Whether each row is among the runs."""
        x = self.select_numeric(torch.as_tensor(self.inputs.scale(X), device="cpu"))
        gaps, depths = self.locate_between_breaks(x)
        is_in_gap = ((gaps > COARSE_GAP) & (depths > 4 * TOLERANCE)).any(1)
        distance = (
            self.compute_range_excess(x) + self.compute_structure_distance(x) + self.compute_hole_depth(x)
        )
        return ((distance < TOLERANCE) & ~is_in_gap).cpu().numpy() & self.inputs.matches_constants(X)

    @property
    def tied_inputs(self) -> list[str]:
        """The inputs that a linear rule ties to each other in every run."""
        names = [column.name for column in self.inputs.columns if column.is_number]
        return [name for name, row in zip(names, self.ties, strict=True) if row.norm() > 10 * TOLERANCE]

    @property
    def coarse_inputs(self) -> list[str]:
        """The inputs with few levels, between which a query could lie."""
        columns = [column for column in self.inputs.columns if column.is_number]
        is_full_grid = all(map(len, self.levels))
        names = []
        for column, levels in zip(columns, self.levels, strict=True):
            # Beside scattered inputs, 0 and 1 are a switch, and 1, 2 and 3 a count.
            is_count = column.low % 1 == 0 and column.high - column.low + 1 == len(levels)
            is_discrete = column.kind == "bool" or (is_count and not is_full_grid)
            if len(levels) and not is_discrete and levels.diff().median() > COARSE_GAP:
                names.append(column.name)
        return names

    @property
    def cautions(self) -> list[str]:
        """Where a score of these runs holds, if not over their whole box."""
        if self.cross:
            return [ONE_AT_A_TIME_CAUTION]
        cautions = [FEW_LEVELS_CAUTION.format(", ".join(self.coarse_inputs))] if self.coarse_inputs else []
        if self.ties.numel():
            cautions.append(TIED_INPUTS_CAUTION.format(", ".join(self.tied_inputs)))
        elif self.empty_share > CAUTION_EMPTY_SHARE:
            cautions.append(CLUSTERED_CAUTION.format(self.empty_share))
        return cautions
