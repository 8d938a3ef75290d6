"""How `kernel="auto"` chooses: one greedy search, by one criterion.

It starts from a Matérn 5/2. Each step of FULL_SEARCH proposes changes to the best kernel so far. Candidates
are tuned on small blocks, and the most promising are scored on more data, by their loss plus an AIC penalty.
The loss is the restricted likelihood on a noisy or small table, and the leave-one-out error on any other.
The kernel with the lowest score is then tuned further.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

from surrogates.models.gp.blocks import BlockShape
from surrogates.models.gp.data import GPData
from surrogates.models.gp.hyperparameters import GPHyperparameters
from surrogates.models.gp.kernel_spec import KernelSpec
from surrogates.models.gp.kernels import FAMILIES, get_prototype
from surrogates.models.gp.objectives import LeaveOneOutError, Objective, RestrictedLikelihood
from surrogates.models.gp.optimization import compute_loss, optimize_hyperparameters
from surrogates.models.gp.tuning import (
    LARGE_BLOCKS,
    MAX_EXACT_SETTINGS,
    SMALL_BLOCKS,
    SMALL_NOISE_SD,
    change_family,
    guess_length_scales,
    initialize_hyperparameters,
    refine_on_blocks,
    refine_on_table,
)
from surrogates.numerics.newton import Budget
from surrogates.numerics.parallel import map_in_threads
from surrogates.progress import track_progress


class SearchPlan(NamedTuple):
    start: KernelSpec
    steps: tuple[str, ...] = ()  # each is "family" or a key of TRANSFORMS


# A warp and a rotation may each pay only after the other, so one that was rejected is tried again.
FULL_SEARCH = SearchPlan(
    KernelSpec("matern52"), ("rotated", "family", "warped", "rotated", "warped", "bent", "modulated")
)
# The listed families are tried only if their key, which is much like them, beats the best kernel so far.
FOLLOW_UP_FAMILIES = {"matern32": ["matern12"], "product_matern32": ["product_matern12", "product_matern52"]}
SHORTLIST_SIZE = 3  # candidates of one step that are scored
CANDIDATE_BUDGET = Budget(steps=16, tolerance=2.0, share=0.01)
SEPARABLE_STEPS = 6  # each costs about as much as a radial kernel's step, times the inputs
SEPARABLE_PENALTY = 4e-4  # per input and setting: on a large table, what repays a separable kernel's time

SETTINGS_PER_INPUT = 15  # in a tuning block, at least: smaller ones cannot show which inputs interact
# Through noise, near neighbors cannot show how smooth a surface is, so blocks are drawn from a wider span.
WIDE_SMALL_BLOCKS = BlockShape(max_count=5, size=180, span=1000)
WIDE_LARGE_BLOCKS = BlockShape(max_count=4, size=500, span=4000)


class Candidate(NamedTuple):
    hyper: GPHyperparameters
    tuning_loss: float  # on the tuning blocks, plus the effective number of parameters


def search_kernel(hyper: GPHyperparameters, data: GPData, plan: SearchPlan) -> GPHyperparameters:
    """The best kernel, tuned."""
    setting_count, input_count = data.x.shape
    if setting_count <= input_count:  # too few even for a plane: all inputs get one length scale
        return guess_length_scales(hyper, data[None])
    hyper, _ = initialize_hyperparameters(hyper.with_spec(plan.start, data.x), data)
    search = KernelSearch.prepare(hyper, data)
    compute_score: Callable[..., float] = cache(search.compute_score)
    best = search.tune_candidate(hyper)
    for step in track_progress(plan.steps, "Choosing the kernel"):
        shortlist = search.build_shortlist(best, step)
        if shortlist:
            best = min([best, *shortlist], key=partial(compute_score, select_objective(best.hyper)))
    objective = select_objective(best.hyper)
    if setting_count > MAX_EXACT_SETTINGS:
        return refine_on_blocks(best.hyper, search.tuning_blocks, search.scoring_blocks, objective)
    return refine_on_table(best.hyper, data, objective)


def select_objective(hyper: GPHyperparameters) -> type[Objective]:
    """The loss that scores kernels, given the best so far. A poor kernel takes detail for noise."""
    # No kernel is quite right for a real simulator, and with little noise that shows: the likelihood
    # serves the many easy settings, while the error comes from the few hard ones. With more noise, the
    # leave-one-out error would only follow outliers.
    return RestrictedLikelihood if hyper.noise_sd > SMALL_NOISE_SD else LeaveOneOutError


@dataclass
class KernelSearch:
    """The data on which candidates are tuned and scored."""

    tuning_blocks: GPData
    scoring_blocks: GPData  # the whole table, unless it is large
    is_large: bool
    tried: set[KernelSpec] = field(default_factory=set)

    @classmethod
    def prepare(cls, hyper: GPHyperparameters, data: GPData) -> "KernelSearch":
        setting_count, input_count = data.x.shape
        size = min(max(SMALL_BLOCKS.size, SETTINGS_PER_INPUT * input_count), LARGE_BLOCKS.size)
        max_count = round(SMALL_BLOCKS.max_count * SMALL_BLOCKS.size / size)
        tuning_blocks = BlockShape(max_count, size).draw(data, hyper)
        is_wide = hyper.noise_sd > SMALL_NOISE_SD and setting_count <= WIDE_LARGE_BLOCKS.span
        if is_wide and len(tuning_blocks) > 1:
            tuning_blocks = WIDE_SMALL_BLOCKS.draw(data, hyper)
        is_large = setting_count > MAX_EXACT_SETTINGS
        shape = WIDE_LARGE_BLOCKS if is_wide else LARGE_BLOCKS
        scoring_blocks = shape.draw(data, hyper) if is_large else data[None]
        return cls(tuning_blocks, scoring_blocks, is_large)

    def build_shortlist(self, best: Candidate, step: str) -> list[Candidate]:
        """This step's changes to `best`, tuned, less those that are not worth scoring."""
        if step == "family":
            candidates = chain(
                *map_in_threads(partial(self.try_family, best), self.list_families(best.hyper))
            )
            return sorted(candidates, key=lambda candidate: candidate.tuning_loss)[:SHORTLIST_SIZE]
        assert best.hyper.spec
        spec = best.hyper.spec.add_transform(step)
        is_allowed = step != "rotated" or not _is_separable(best.hyper)
        if spec in self.tried or not (is_allowed and self.can_estimate(step)):
            return []
        start = best.hyper.with_spec(spec, self.tuning_blocks.x)
        # Each block has to learn the broad shape anew, which favors transforms: they pay a second penalty.
        target = best.tuning_loss - (start.parameter_count - best.hyper.parameter_count)
        candidate = self.tune_candidate(start, target)
        return [candidate] if candidate.tuning_loss < target else []

    def list_families(self, hyper: GPHyperparameters) -> list[str]:
        assert hyper.spec
        # An ANOVA kernel has a part that is constant within a group, and would absorb the group's noise.
        excluded = {hyper.spec.family, "anova"} if hyper.group_nugget else {hyper.spec.family}
        excluded.update(*FOLLOW_UP_FAMILIES.values())
        return [family for family in FAMILIES if family not in excluded]

    def try_family(self, best: Candidate, family: str) -> list[Candidate]:
        """`best` in this family, tuned; and in those that follow it."""
        is_smoother = get_prototype(family).log_length_ratio < 0  # it starts far from its optimum
        start = change_family(best.hyper, family, self.tuning_blocks.x)
        candidate = self.tune_candidate(start, math.inf if is_smoother else best.tuning_loss)
        follow_ups = FOLLOW_UP_FAMILIES.get(family, []) if candidate.tuning_loss < best.tuning_loss else []
        return [candidate, *chain(*(self.try_family(candidate, follow_up) for follow_up in follow_ups))]

    def can_estimate(self, transform: str) -> bool:
        """Whether there are enough settings for the parameters that this transform adds."""
        x, group = self.tuning_blocks.x, self.tuning_blocks.group
        setting_count, input_count = x[..., 0].numel(), x.shape[-1]
        if transform == "rotated":
            return 1 < input_count <= 20 and setting_count >= 3 * input_count**2
        if transform == "warped":
            return setting_count >= 10 * input_count
        independent_count = setting_count if group is None else len(group.unique())
        return independent_count >= 20 * input_count

    def tune_candidate(self, start: GPHyperparameters, target: float = math.inf) -> Candidate:
        """By maximum likelihood. It stops early if a `tuning_loss` below `target` is out of reach."""
        assert start.spec
        self.tried.add(start.spec)
        budget = CANDIDATE_BUDGET._replace(target=target - start.effective_count)
        if _is_separable(start):
            budget = budget._replace(steps=SEPARABLE_STEPS)
        loss, tuned = optimize_hyperparameters(RestrictedLikelihood, start, self.tuning_blocks, budget)
        return Candidate(tuned, loss + tuned.effective_count)

    def compute_score(self, objective: type[Objective], candidate: Candidate) -> float:
        """The criterion, rounded so that rounding errors break no tie. Lower is better."""
        if len(self.tuning_blocks) == 1:  # the whole table, with too few leave-one-out errors to do better
            return round(candidate.tuning_loss, 1)
        penalty = candidate.hyper.effective_count
        if self.is_large and _is_separable(candidate.hyper):
            penalty += SEPARABLE_PENALTY * self.scoring_blocks.x.numel()
        return round(compute_loss(objective, candidate.hyper, self.scoring_blocks) + penalty, 1)


def _is_separable(hyper: GPHyperparameters) -> bool:
    assert hyper.spec
    return get_prototype(hyper.spec.family).is_separable
