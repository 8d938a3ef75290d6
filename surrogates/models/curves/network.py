"""An ensemble of mixture density networks (Bishop, 1994), with the members on a batch axis.

Each member maps a step's features to a mixture of logistic distributions. An observed value is an interval,
as in Salimans et al. (2017), so one likelihood serves counts, continuous values and values at a bound.
Arrays are shaped (members, features or mixture components, samples).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, logsigmoid, silu
from torch.optim.adamw import adamw

from surrogates.progress import track_progress
from surrogates.serialization import get_fields

MEMBER_COUNT = 8
HIDDEN_WIDTH = 32
MIXTURE_SIZE = 3
LOGISTIC_SD = np.pi / np.sqrt(3)  # at a scale of 1
LOG_SCALE_LIMITS = -12, 5  # keep the likelihood finite in single precision
# AdamW, with a linear warm-up and decay.
BATCH_SIZE = 128
EPOCH_COUNT = 20
ITERATION_LIMITS = 300, 15_000
WARMUP_ITERATIONS = 30
LEARNING_RATE = 0.02
ADAMW_SETTINGS: Any = {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
STEP_BIAS_GAIN = 0.3  # slows the learning of `step_bias`, each entry of which sees few samples


class LogisticMixture(NamedTuple):
    log_weights: Tensor
    locations: Tensor
    log_scales: Tensor

    def compute_log_probability(self, intervals: Tensor) -> Tensor:
        """`intervals` stacks the lower ends, the upper ends and the widths."""
        lower, upper, width = intervals[:, :, None]
        precision = torch.exp(-self.log_scales)
        # σ(b) − σ(a) = σ(b) σ(−a) (1 − exp(a − b)), which has no cancellation in the tails.
        terms = logsigmoid((upper - self.locations) * precision)
        terms = terms + logsigmoid((self.locations - lower) * precision)
        terms = terms + torch.log(-torch.expm1(-width * precision))
        return torch.logsumexp(self.log_weights + terms, dim=1)

    def sample(self, uniforms: Tensor) -> Tensor:
        """`uniforms` stacks two numbers for each sample: one picks a component, and one is its quantile."""
        thresholds = self.log_weights[:, :-1].exp().cumsum(1)
        component = (uniforms[0, :, None] > thresholds).sum(1, keepdim=True)
        locations = self.locations.gather(1, component)[:, 0]
        scales = self.log_scales.gather(1, component)[:, 0].exp()
        return locations + scales * uniforms[1].logit(1e-7)


class AdamW:
    """With clipped gradients. torch's own class takes over a second to import its compiler."""

    def __init__(self, parameters: list[Tensor]):
        self.parameters = parameters
        self.means = [torch.zeros_like(tensor) for tensor in parameters]
        self.squares = [torch.zeros_like(tensor) for tensor in parameters]
        self.steps = [tensor.new_zeros(()) for tensor in parameters]

    def step(self, loss: Tensor, learning_rate: float) -> None:
        gradients = torch.autograd.grad(loss, self.parameters)
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm().clamp(min=1)
        clipped = [(gradient / norm).contiguous() for gradient in gradients]
        settings = ADAMW_SETTINGS | {"lr": learning_rate, "fused": True, "amsgrad": False, "maximize": False}
        with torch.no_grad():
            adamw(self.parameters, clipped, self.means, self.squares, [], self.steps, **settings)


@dataclass(eq=False, repr=False)
class NetworkEnsemble:
    """Two hidden layers. The first has a bias for each bin of steps, which captures timed events."""

    input_weights: Tensor
    input_bias: Tensor
    step_bias: Tensor  # (members, hidden units, bins)
    hidden_weights: Tensor
    hidden_bias: Tensor
    output_weights: Tensor
    output_bias: Tensor

    @classmethod
    def initialize(cls, feature_count: int, bin_count: int, rng: np.random.Generator) -> Self:
        def draw(row_count: int, column_count: int, sd: float) -> Tensor:
            return torch.from_numpy(rng.normal(0, sd, (MEMBER_COUNT, row_count, column_count))).float()

        output_count = 1 + 3 * MIXTURE_SIZE
        return cls(
            input_weights=draw(HIDDEN_WIDTH, feature_count, (2 * feature_count) ** -0.5),
            input_bias=draw(HIDDEN_WIDTH, 1, 0.1),
            step_bias=draw(HIDDEN_WIDTH, bin_count, 0),
            hidden_weights=draw(HIDDEN_WIDTH, HIDDEN_WIDTH, HIDDEN_WIDTH**-0.5),
            hidden_bias=draw(HIDDEN_WIDTH, 1, 0.1),
            output_weights=draw(output_count, HIDDEN_WIDTH, 0.02),
            output_bias=draw(output_count, 1, 0.1),
        )

    def predict(self, features: Tensor, bins: Tensor) -> LogisticMixture:
        """`bins` has the bin of each sample's step, or one for all."""
        bin_indices = bins[:, None].expand(*self.step_bias.shape[:2], -1)
        bias = self.input_bias + STEP_BIAS_GAIN * self.step_bias.gather(2, bin_indices)
        hidden = silu(torch.baddbmm(bias, self.input_weights, features))
        hidden = silu(torch.baddbmm(self.hidden_bias, self.hidden_weights, hidden))
        outputs = torch.baddbmm(self.output_bias, self.output_weights, hidden)
        log_factor, logits, locations, log_scales = outputs.split([1, *[MIXTURE_SIZE] * 3], dim=1)
        # A factor that all components share lets the increments span several orders of magnitude.
        log_factor = log_factor.clamp(*LOG_SCALE_LIMITS)
        log_scales = (log_factor + log_scales - 1).clamp(*LOG_SCALE_LIMITS)
        return LogisticMixture(logits.log_softmax(1), locations * log_factor.exp(), log_scales)

    @torch.enable_grad()
    def train(
        self, features: Tensor, bins: Tensor, intervals: Tensor, folds: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Maximize the likelihood of the samples, which are on the first axis. Member k skips fold k."""
        parameters = [tensor.requires_grad_() for tensor in get_fields(self).values()]
        optimizer = AdamW(parameters)
        iteration_count = np.clip(EPOCH_COUNT * len(folds) // BATCH_SIZE, *ITERATION_LIMITS)
        batches = [
            rng.choice(np.flatnonzero(folds != member), (iteration_count, BATCH_SIZE))
            for member in range(MEMBER_COUNT)
        ]
        for iteration, rows in enumerate(track_progress(torch.from_numpy(np.stack(batches, 1)), "Training")):
            schedule = min((iteration + 1) / WARMUP_ITERATIONS, 1 - iteration / iteration_count)
            mixture = self.predict(embedding(rows, features).mT, bins[rows])
            loss = -mixture.compute_log_probability(embedding(rows, intervals).permute(2, 0, 1)).mean()
            optimizer.step(loss, float(LEARNING_RATE * schedule))
        for tensor in parameters:
            tensor.requires_grad_(False)
