"""Trains an expert per cluster, retunes the worst, and finds the committee's leave-one-out predictions."""

import math
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from surrogates.models.gp.data import GPData
from surrogates.models.gp.expert import Expert
from surrogates.models.gp.hyperparameters import GPHyperparameters
from surrogates.models.gp.objectives import LeaveOneOutError, RestrictedLikelihood
from surrogates.models.gp.optimization import compute_loss, optimize_hyperparameters
from surrogates.models.gp.partition import Partition, group_by_expert
from surrogates.models.gp.tuning import guess_length_scales, tune_hyperparameters
from surrogates.numerics.chunking import split_into_batches
from surrogates.numerics.newton import Budget
from surrogates.numerics.parallel import map_in_threads
from surrogates.progress import track_progress
from surrogates.uncertainty.predictor import HeldOutMoments, Moments
from surrogates.uncertainty.variance_function import MAX_NEIGHBOR_POINTS

MAX_AVERAGED_HELD_OUT = 2000  # settings under GP-average, where every expert predicts each
MIN_HELD_OUT_WEIGHT = 0.2  # in a blend, an expert with less hardly moves a leave-one-out prediction
RETUNING_SETTINGS = 400
RETUNING_BUDGET = Budget(3, 5.0, 0.1)
MAX_RETUNED_SHARE = 0.25  # of the clusters
# In units of an average cluster's squared error:
MIN_RETUNING_GAIN = 1.0  # what retuning two more experts must save
RESTART_ERROR = 6  # above it the shared blocks may have missed a feature, so tuning also starts afresh


class TrainedExpert(NamedTuple):
    expert: Expert
    error: float  # the sum of its squared leave-one-out residuals in its own cluster
    held_out_index: Tensor  # the held-out settings at which it has weight
    terms: Tensor  # that weight, and its weighted leave-one-out moments


@dataclass
class Trainer:
    data: GPData
    partition: Partition
    clusters: list[Tensor]
    members: list[Tensor]  # each expert's settings: its own cluster first, then the nearest others

    def __post_init__(self) -> None:
        is_average = self.partition.combine == "average"
        self.held_out = self.data.sample_rows(MAX_AVERAGED_HELD_OUT if is_average else MAX_NEIGHBOR_POINTS)
        nearest, weights = self.partition.compute_weights(self.data.x[self.held_out])
        if self.partition.combine == "blend":
            weights = weights * (weights > MIN_HELD_OUT_WEIGHT)
        self.assignments = group_by_expert(nearest, weights)

    def train_experts(
        self, hyper: GPHyperparameters, length_scales: str
    ) -> tuple[list[Expert], HeldOutMoments]:
        def train(batch: list[int]) -> list[TrainedExpert]:
            if length_scales == "local":
                tuned = (tune_hyperparameters(hyper, self.data[self.members[j]]) for j in batch)
                return [self.train_batch([j], own)[0] for j, own in zip(batch, tuned, strict=True)]
            return self.train_batch(batch, hyper)

        sizes = [len(rows) for rows in self.members]
        batches = split_into_batches(sizes, [size**2 for size in sizes], self.data.x)
        results = track_progress(map_in_threads(train, batches), "Clusters", total=len(batches))
        by_index = dict(zip(chain(*batches), chain(*results), strict=True))
        trained = [by_index[j] for j in range(len(sizes))]
        if length_scales == "auto":
            self.retune_worst(trained, hyper)
        index = torch.cat([result.held_out_index for result in trained])
        terms = torch.cat([result.terms for result in trained], 1)
        sums = terms.new_zeros(len(terms), len(self.held_out)).index_add_(1, index, terms)
        held_out = HeldOutMoments(self.held_out, Moments(*sums[1:] / sums[0]), hyper.tuned_count)
        return [result.expert for result in trained], held_out

    def train_batch(self, batch: list[int], hyper: GPHyperparameters) -> list[TrainedExpert]:
        """These experts, which have equally many settings."""
        members = torch.stack([self.members[j] for j in batch])
        size = members.shape[1]
        cluster_sizes = members.new_tensor([len(self.clusters[j]) for j in batch])
        is_in_cluster = torch.arange(size, device=members.device) < cluster_sizes[:, None]
        # Each expert's held-out settings, padded with weights of zero; and where they are among its members.
        assignments = [self.assignments.get(j, (self.held_out[:0], self.data.y[:0])) for j in batch]
        index, weights = (
            pad_sequence(list(part), batch_first=True) for part in zip(*assignments, strict=True)
        )
        rows = self.held_out[index]
        sorted_members, order = members.sort()
        position = order.gather(1, torch.searchsorted(sorted_members, rows).clamp_max(size - 1))
        is_member = members.gather(1, position) == rows

        # Leave-one-out predictions are cheapest for the last rows, so those that need one go there.
        is_needed = is_in_cluster.long().scatter_add(1, position, (is_member & (weights > 0)).long()) > 0
        order = is_needed.argsort(stable=True)
        count = int(is_needed.sum(1).max())
        experts, factor, moments = Expert.fit_batch(hyper, self.data, members.gather(1, order), count)
        last = order[:, -count:]
        residuals = (moments.mean - self.data.y[members.gather(1, last)]) * is_in_cluster.gather(1, last)
        errors = residuals.square().sum(1).tolist()

        # Of its own settings an expert gives leave-one-out predictions, and of the others plain ones.
        position = (order.argsort().gather(1, position) - (size - count)).clamp_min(0)
        predictions = torch.stack([part.gather(1, position) for part in moments])
        is_outside = ~is_member & (weights > 0)
        for i in is_outside.any(1).nonzero()[:, 0].tolist():
            others = self.data[rows[i, is_outside[i]]]
            plain = experts[i].predict_moments(others.x, others.h, factor.select(i))
            predictions[:, i, is_outside[i]] = torch.stack(
                plain._replace(noise=plain.noise * others.relative_noise)
            )
        terms = torch.cat([weights[None], weights * predictions])
        return list(map(TrainedExpert, experts, errors, index, terms.unbind(1)))

    def retune_worst(self, trained: list[TrainedExpert], hyper: GPHyperparameters) -> None:
        """Replace experts by retuned ones: worst first, two at a time, while that repays its time."""
        mean_error = sum(result.error for result in trained) / len(trained)

        def retune(j: int) -> TrainedExpert:
            block = self.data[self.members[j][:RETUNING_SETTINGS]][None]
            start = hyper.copy(self.data.x)
            if trained[j].error > RESTART_ERROR * mean_error:
                fresh = guess_length_scales(hyper, block)
                _, fresh = optimize_hyperparameters(RestrictedLikelihood, fresh, block, RETUNING_BUDGET)
                start = min(start, fresh, key=lambda start: compute_loss(LeaveOneOutError, start, block))
            _, tuned = optimize_hyperparameters(LeaveOneOutError, start, block, RETUNING_BUDGET)
            return self.train_batch([j], tuned)[0]

        # Tuning on the settings that score it makes an expert's error too low, by about Akaike's factor.
        optimism = 1 + 2 * (hyper.parameter_count + 1) / RETUNING_SETTINGS
        worst = sorted(range(len(trained)), key=lambda j: -trained[j].error)
        for start in track_progress(range(0, math.ceil(MAX_RETUNED_SHARE * len(worst)), 2), "Adapting"):
            pair = worst[start : start + 2]
            total_gain = 0.0
            for j, retuned in zip(pair, map_in_threads(retune, pair), strict=True):
                gain = trained[j].error - retuned.error * optimism
                if gain > 0:
                    total_gain += gain
                    trained[j] = retuned
            if total_gain <= MIN_RETUNING_GAIN * mean_error:
                break
