"""Tunes a given kernel's hyperparameters by maximum likelihood. `search.py` chooses the kernel."""

import math
from dataclasses import replace

from torch import Tensor

from surrogates.models.gp.blocks import BlockShape
from surrogates.models.gp.data import GPData
from surrogates.models.gp.hyperparameters import GPHyperparameters
from surrogates.models.gp.kernel_spec import KernelSpec, get_parameters
from surrogates.models.gp.kernels import get_prototype
from surrogates.models.gp.objectives import Objective, RestrictedLikelihood
from surrogates.models.gp.optimization import MIN_NUGGET, compute_loss, optimize_hyperparameters
from surrogates.numerics.newton import Budget

MAX_EXACT_SETTINGS = 2000  # up to here, the likelihood of the whole table is affordable
SURVEY_BLOCKS = BlockShape(32, 64)  # a first look at a large table, spread widely so as to miss no region
SMALL_BLOCKS = BlockShape(12, 120)
LARGE_BLOCKS = BlockShape(16, 248)
INITIAL_LENGTH_SCALES = 4, 1.5, 0.5, 0.15  # in a block's radius
SMALL_NOISE_SD = 0.05  # as a fraction of the output's sd
MIN_SIGNIFICANT_GAIN = 3.0  # in log likelihood: what one parameter seldom gains on noise
MIN_INITIAL_NUGGET = 1e-11  # from below the jitter, a search cannot recover
MAX_INITIAL_ANOVA_LENGTH = 0.3  # so that it can see the curvature of a weak input

INITIAL_BUDGET = Budget(8, 5.0, 0.03)
BLOCK_BUDGET = Budget(12, 3.0, 0.02)
CONVERGED_BUDGET = Budget(40, 0.001)
NO_NUGGET_BUDGET = Budget(5, 0.2)
SMALL_TABLE_BUDGET = Budget(20, 0.05)
REFINEMENT_BUDGET = Budget(10, 10.0, 0.03)
LIKELIHOOD_BUDGET = Budget(20, 15.0, 0.005)
LEAVE_ONE_OUT_BUDGET = Budget(20, 80.0, 0.005)  # a gain of 80 on 4,000 settings is 2% of the error


def guess_length_scales(hyper: GPHyperparameters, blocks: GPData) -> GPHyperparameters:
    """The likeliest of a few length scales, equal for all inputs. A user's kernel starts as it was given."""
    if not hyper.spec:
        return hyper.copy(blocks.x)
    radius = blocks.x.var(-2, correction=0).sum(-1).mean().sqrt().clamp_min(1e-3)
    candidates = [
        hyper.with_spec(hyper.spec, blocks.x, raw_lengthscale=(radius * size).log())
        for size in INITIAL_LENGTH_SCALES
    ]
    return min(candidates, key=lambda candidate: compute_loss(RestrictedLikelihood, candidate, blocks))


def change_family(hyper: GPHyperparameters, family: str, x: Tensor) -> GPHyperparameters:
    """Much the same correlations, in another family."""
    assert hyper.spec
    old, new = get_prototype(hyper.spec.family), get_prototype(family)
    logs = get_parameters(hyper.kernel)["raw_lengthscale"] + new.log_length_ratio - old.log_length_ratio
    values = {}
    if family == "anova":  # small weights in place of long length scales, which leaves the slopes as steep
        excess = (logs - math.log(MAX_INITIAL_ANOVA_LENGTH)).clamp_min(0)
        logs = logs - excess
        values["raw_weight"] = ((-2 * excess[0]).exp() / 2).logit().clamp_min(-5)
    transforms = hyper.spec.transforms - {"rotated"} if new.is_separable else hyper.spec.transforms
    hyper = replace(hyper, nugget=hyper.nugget and max(hyper.nugget, MIN_INITIAL_NUGGET))
    return hyper.with_spec(KernelSpec(family, transforms), x, raw_lengthscale=logs, **values)


def initialize_hyperparameters(hyper: GPHyperparameters, data: GPData) -> tuple[GPHyperparameters, GPData]:
    """A quick first tuning, and the blocks on which it was done."""
    blocks = (SURVEY_BLOCKS if len(data) > MAX_EXACT_SETTINGS else SMALL_BLOCKS).draw(data)
    start = guess_length_scales(hyper, blocks)
    return optimize_hyperparameters(RestrictedLikelihood, start, blocks, INITIAL_BUDGET)[1], blocks


def tune_hyperparameters(
    hyper: GPHyperparameters, data: GPData, max_exact: int = MAX_EXACT_SETTINGS
) -> GPHyperparameters:
    """On blocks, and then on the whole table if that has at most `max_exact` settings."""
    hyper, _ = initialize_hyperparameters(hyper, data)
    blocks = LARGE_BLOCKS.draw(data, hyper)
    if len(blocks) > 1:
        loss, hyper = optimize_hyperparameters(RestrictedLikelihood, hyper, blocks, BLOCK_BUDGET)
    if len(blocks) == 1 or len(data) <= max_exact:
        blocks = data[None]
        loss, hyper = optimize_hyperparameters(RestrictedLikelihood, hyper, blocks, CONVERGED_BUDGET)
    return drop_negligible_nugget(hyper, blocks, loss)


def refine_on_table(hyper: GPHyperparameters, data: GPData, objective: type[Objective]) -> GPHyperparameters:
    """The last tuning of a search's winner, with fewer steps the more each one costs."""
    setting_count = len(data)
    budget = SMALL_TABLE_BUDGET
    if setting_count >= 2 * LARGE_BLOCKS.size:
        step_count = round(8 * min(1, 1000 / setting_count) ** 2)
        budget = Budget(step_count, 0.002 * setting_count, 0.02)
        if (
            objective is not RestrictedLikelihood
        ):  # with little noise, blocks come close at a fraction of the cost
            blocks = LARGE_BLOCKS.draw(data, hyper)
            _, hyper = optimize_hyperparameters(RestrictedLikelihood, hyper, blocks, BLOCK_BUDGET)
    loss, hyper = optimize_hyperparameters(RestrictedLikelihood, hyper, data[None], budget)
    return drop_negligible_nugget(hyper, data[None], loss)


def refine_on_blocks(
    hyper: GPHyperparameters, small_blocks: GPData, large_blocks: GPData, objective: type[Objective]
) -> GPHyperparameters:
    """The same for a table whose own likelihood is not affordable."""
    loss, hyper = optimize_hyperparameters(RestrictedLikelihood, hyper, small_blocks, REFINEMENT_BUDGET)
    hyper = drop_negligible_nugget(hyper, small_blocks, loss)
    budget = LIKELIHOOD_BUDGET if objective is RestrictedLikelihood else LEAVE_ONE_OUT_BUDGET
    return optimize_hyperparameters(objective, hyper, large_blocks, budget)[1]


def drop_negligible_nugget(hyper: GPHyperparameters, blocks: GPData, loss: float) -> GPHyperparameters:
    """A small noise is set to zero unless it is significant, so that exact runs are reproduced.

    `hyper` has just been tuned on these blocks, to this `loss`.
    """
    if hyper.known_noise is not None or hyper.noise_sd > SMALL_NOISE_SD:
        return hyper
    threshold = loss + MIN_SIGNIFICANT_GAIN
    exact = replace(hyper, nugget=MIN_NUGGET)
    loss = compute_loss(RestrictedLikelihood, exact, blocks)
    if loss > threshold and blocks.y.numel() < 2 * LARGE_BLOCKS.size:  # cheap enough to retune the kernel
        loss, exact = optimize_hyperparameters(
            RestrictedLikelihood, exact.copy(blocks.x), blocks, NO_NUGGET_BUDGET
        )
    return exact if loss < threshold else hyper
