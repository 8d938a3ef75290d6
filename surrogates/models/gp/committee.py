"""The fitted predictor of `GP` and `ClusteredGP`: the weighted mean of some experts' predictions."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from surrogates.models.gp.covariance import embed
from surrogates.models.gp.expert import Expert
from surrogates.models.gp.factor_cache import FactorCache
from surrogates.models.gp.hyperparameters import GPHyperparameters
from surrogates.models.gp.noise import compute_noise_covariates
from surrogates.models.gp.partition import BLENDED_COUNT, Partition, group_by_expert
from surrogates.numerics.chunking import SOLVE_WIDTH, compute_row_gradients, map_chunks, split_into_batches
from surrogates.numerics.parallel import MAX_ONE_THREAD_SETTINGS, map_in_threads, run_on_one_thread
from surrogates.preprocessing.duplicates import find_distinct_rows
from surrogates.uncertainty.predictor import HeldOutMoments, Moments, Predictor
from surrogates.uncertainty.variance_function import VarianceFunction

MIN_THREADED_QUERIES = 50

ExpertFunction = Callable[[Expert, Tensor], Tensor]  # of an expert and the indices of its queries


class Job(NamedTuple):
    """The queries at which an expert has weight."""

    expert: Expert
    rows: Tensor
    weights: Tensor

    @classmethod
    def stack(cls, jobs: list["Job"]) -> "Job":
        """With a column for each expert, padded with weights of zero."""
        if len(jobs) == 1:
            return jobs[0]
        experts, rows, weights = map(list, zip(*jobs, strict=True))
        return cls(Expert.stack(experts), pad_sequence(rows), pad_sequence(weights))


@dataclass(eq=False, repr=False)
class Committee(Predictor):
    experts: list[Expert]
    partition: Partition
    cluster_centers: Tensor
    cluster_sizes: Tensor
    relative_noise: VarianceFunction | None = None
    nearest_scale: float | None = None  # if set, variances are this times those from the nearest settings
    cache: FactorCache = field(default_factory=FactorCache)
    has_posterior = True

    @property
    def hyper(self) -> GPHyperparameters:
        """The experts differ only in their kernels' parameters and their nuggets."""
        return self.experts[0].hyper

    def embed(self, x: Tensor) -> Tensor:
        return embed(self.partition.metric, x)

    def predict_mean(self, x: Tensor) -> Tensor:
        h = self.hyper.regressors(x)
        weights = self.partition.compute_weights(x)
        return self._average(
            lambda expert, rows: expert.predict_mean(x[rows], h[rows]), *weights, can_stack=True
        )

    def predict_moments(self, x: Tensor) -> Moments:
        first, inverse = find_distinct_rows(x.cpu().numpy().T, len(x))
        if len(first) < len(x):  # held-out runs are often replicates, and a variance is costly
            return Moments(*(part[inverse] for part in self.predict_moments(x[first])))
        h = self.hyper.regressors(x)
        nearest, weights = self.partition.compute_weights(x)

        def predict(expert: Expert, rows: Tensor) -> Tensor:
            factor = None if self.nearest_scale else self.cache.get_factor(expert)
            return torch.stack(expert.predict_moments(x[rows], h[rows], factor))

        # Neighboring experts share most of their settings, and so their errors: variances average.
        average = partial(self._average, predict, nearest, weights, 4, can_stack=bool(self.nearest_scale))
        is_small = max(len(x), len(self.experts[0].rows)) <= MAX_ONE_THREAD_SETTINGS
        moments = Moments(*(run_on_one_thread(average) if is_small else average()))
        if self.nearest_scale:
            moments = moments._replace(variance=self.nearest_scale * self.compute_local_variance(x, nearest))
        if self.relative_noise:
            covariates = compute_noise_covariates(self.hyper, x, moments.mean)
            moments = moments._replace(noise=moments.noise * self.relative_noise(x, covariates))
        return moments

    def predict_gradient(self, x: Tensor) -> Tensor:
        """By the product rule, so that autograd holds the correlations of only one chunk at a time."""

        def differentiate_correction(expert: Expert, rows: Tensor) -> Tensor:
            return compute_row_gradients(expert.predict_correction, len(expert.rows), x[rows]).T

        def predict_with_fixed_corrections(x: Tensor) -> Tensor:
            h = self.hyper.regressors(x)

            def predict(expert: Expert, rows: Tensor) -> Tensor:
                with torch.no_grad():
                    correction = expert.predict_correction(x[rows])
                return expert.predict_trend(h[rows]) + correction

            return self._average(predict, *self.partition.compute_weights(x))

        of_corrections = self._average(
            differentiate_correction, *self.partition.compute_weights(x), x.shape[1]
        )
        return of_corrections.T + compute_row_gradients(predict_with_fixed_corrections, BLENDED_COUNT, x)

    def _average(
        self, predict: ExpertFunction, nearest: Tensor, weights: Tensor, *shape: int, can_stack: bool = False
    ) -> Tensor:
        """The weighted mean of `predict(expert, rows)`, which has `shape` and then the axes of those rows."""
        jobs = self._split_jobs(nearest, weights, can_stack)
        apply = map_in_threads if len(nearest) > MIN_THREADED_QUERIES else map
        predictions = apply(lambda job: predict(job.expert, job.rows), jobs)
        total = weights.new_zeros(*shape, len(nearest))
        for job, prediction in zip(jobs, predictions, strict=True):
            total.index_add_(-1, job.rows.flatten(), (job.weights * prediction).flatten(len(shape)))
        return total

    def _split_jobs(self, nearest: Tensor, weights: Tensor, can_stack: bool) -> list[Job]:
        """A job for each expert that has any weight or, if `can_stack`, for each batch of them."""
        jobs = [Job(self.experts[j], *own) for j, own in group_by_expert(nearest, weights).items()]
        if not can_stack:
            return jobs
        keys = [job.expert.batch_key for job in jobs]
        widths = [len(job.expert.rows) * max(len(job.rows), self.partition.centers.shape[1]) for job in jobs]
        return [Job.stack([jobs[i] for i in batch]) for batch in split_into_batches(keys, widths, weights)]

    def compute_local_variance(self, x: Tensor, nearest: Tensor, skip: int = 0) -> Tensor:
        """From the closest expert's nearest settings. Experts with equal hyperparameters share one solve."""
        jobs = self._split_jobs(nearest[:, :1], x.new_ones(len(x), 1), can_stack=True)
        neighborhoods = map_in_threads(lambda job: job.expert.find_nearest(x[job.rows], skip), jobs)
        batches = defaultdict(list)
        for job, rows in zip(jobs, neighborhoods, strict=True):
            batches[job.expert.batch_key].append(
                (job.expert, job.rows.flatten(), job.weights.flatten(), rows.flatten(0, -2))
            )
        ratios = x.new_empty(len(x))
        for batch in batches.values():
            experts, *columns = zip(*batch, strict=True)
            queries, weights, rows = map(torch.cat, columns)
            queries, rows = queries[weights > 0], rows[weights > 0]  # without the padding
            ratios[queries] = map_chunks(
                experts[0].compute_local_variance_ratio, SOLVE_WIDTH, x[queries], rows
            )
        return ratios * x.new_tensor([expert.posterior.variance for expert in self.experts])[nearest[:, 0]]

    def with_local_variances(self, held_out: HeldOutMoments) -> tuple["Committee", HeldOutMoments]:
        """The committee with variances that need no factors, and the held-out predictions likewise."""
        x = self.experts[0].table.x[held_out.rows]
        variance = self.compute_local_variance(
            x, self.partition.neighbors.find_nearest(self.embed(x), 1), skip=1
        )
        scale = float((held_out.moments.variance / variance).median())
        moments = held_out.moments._replace(variance=scale * variance)
        return replace(self, nearest_scale=scale), held_out._replace(moments=moments)

    def set_cache_budget(self, budget: int, is_only_predictor: bool) -> int:
        """One exact GP always keeps its factor, which any variance would have to recompute."""
        is_exempt = is_only_predictor and len(self.experts) == 1
        return self.cache.set_budget(
            [] if self.nearest_scale else self.experts, math.inf if is_exempt else budget
        )

    def share_training_data(self, parent: "Committee", rows: Tensor) -> None:
        own, table = self.experts[0].table, parent.experts[0].table
        columns = "y", "count", "relative_noise", "h"  # which differ if replicates fall in both components
        if own.group is None and all(
            getattr(own, name).equal(getattr(table, name)[rows]) for name in columns
        ):
            for expert in self.experts:
                expert.table = table
                expert.rows = rows[expert.rows].int()
