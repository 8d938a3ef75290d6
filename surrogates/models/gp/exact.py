"""Gaussian process emulation: De Mulder et al., section II-A.

    ν̂(x) = m(x) + U(x)ᵀ A⁻¹ (ν − Hβ)

`hyperparameters.py` has the trend m, `kernels.py` the correlations in U and A, and `expert.py` the formula.
"""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel

from surrogates.base import Surrogate
from surrogates.models.gp import storage  # noqa: F401  (registers the committee's type)
from surrogates.models.gp.committee import Committee
from surrogates.models.gp.covariance import adapt_user_kernel, embed, get_length_scales
from surrogates.models.gp.data import GPData
from surrogates.models.gp.expert import Expert
from surrogates.models.gp.factor_cache import FactorCache
from surrogates.models.gp.hyperparameters import GPHyperparameters, Regressors
from surrogates.models.gp.kernel_spec import KernelSpec
from surrogates.models.gp.kernels import FAMILIES
from surrogates.models.gp.model import ExpertModel
from surrogates.models.gp.noise import fit_relative_noise
from surrogates.models.gp.partition import Partition
from surrogates.models.gp.search import FULL_SEARCH, SearchPlan, search_kernel
from surrogates.models.gp.transforms import TRANSFORMS
from surrogates.models.gp.tuning import tune_hyperparameters
from surrogates.numerics.parallel import MAX_ONE_THREAD_SETTINGS
from surrogates.preprocessing.encoding import Inputs
from surrogates.preprocessing.parameters import check_parameter
from surrogates.preprocessing.training_data import TrainingData
from surrogates.serialization import get_fields
from surrogates.uncertainty.comparison import HeldOutRuns, select_best
from surrogates.uncertainty.predictor import HeldOutMoments, Moments, cross_validate
from surrogates.uncertainty.regression import Regression
from surrogates.uncertainty.support import Support

MAX_SETTINGS = 20_000  # in one exact GP, whose factor then takes 3 GiB
INITIAL_NUGGET = 0.01  # between an exact simulator's and a noisy one's
# With more settings than this, a prior on the length scales only keeps irrelevant inputs switched on.
PRIOR_MAX_SETTINGS, PRIOR_SETTINGS_PER_INPUT = 100, 15
MAX_HELD_OUT = 3000  # leave-one-out residuals of one expert, whose cost grows as the cube


@dataclass(eq=False, repr=False)
class GaussianProcess(Surrogate):
    """What `GP` and `ClusteredGP` share. They differ in `_learn_hyperparameters` and `_train_committee`."""

    kernel: Any = "auto"
    _: KW_ONLY
    trend: Any = "constant"
    noise: float | str = "auto"

    @property
    def _max_one_thread_settings(self) -> int:
        return 0 if callable(self.trend) else MAX_ONE_THREAD_SETTINGS

    @property
    def _is_plain_posterior(self) -> bool:
        """A given `noise`, "constant" or a number, asks for the textbook GP. All that follows from that:

        the runs are not reweighted, the length scales have no lower bound and no prior, and the variances are
        not calibrated. Without calibration there is no inferred bound, skew or mixture either.
        """
        return self.noise != "auto"

    @property
    def _allows_log_inputs(self) -> bool:
        return self.kernel == "auto"

    def _get_min_setting_count(self, data: TrainingData) -> int:
        return Regressors(self.trend, data.inputs)(data.x[:1]).shape[1] + 1

    def _check_parameters(self) -> None:
        if not (isinstance(self.kernel, Kernel) or KernelSpec.parse(self.kernel) or self.kernel == "auto"):
            prefixes = ", ".join(f"'{transform}_'" for transform in TRANSFORMS)
            raise ValueError(
                f"kernel must be 'auto', a GPyTorch kernel or one of {list(FAMILIES)}, not {self.kernel!r}. "
                f"A name may start with any of {prefixes}, in that order."
            )
        if not callable(self.trend):
            check_parameter(self, "trend", "constant", "linear", None)
        check_parameter(self, "noise", "auto", "constant", number="a number, zero or more")

    def _fit_mixture_part(self, data: TrainingData, parent: Regression) -> Regression:
        """It takes the kind of kernel that all the runs chose, and tunes that without a search."""
        assert isinstance(parent.predictor, Committee)
        return self._fit_regression(data, SearchPlan(parent.predictor.hyper.spec or FULL_SEARCH.start))

    def _fit_regression(self, data: TrainingData, plan: SearchPlan = FULL_SEARCH) -> Regression:
        def fit(has_group_effect: bool) -> Regression:
            committee, held_out = self._fit_committee(data, has_group_effect, plan)
            return Regression.from_predictor(
                committee, data, held_out, calibrate=not self._is_plain_posterior
            )

        plain = fit(has_group_effect=False)
        if data.group is None or not isinstance(self.noise, str):
            return plain
        # The user declared the groups, so here it is the plain model that must be significantly better. Its
        # held-out score is optimistic, since its kernel was tuned to whatever noise the groups share.
        held = HeldOutRuns.from_regression(plain, data)
        return select_best(fit(has_group_effect=True), [plain], lambda model: held.score(model, Support()))

    def _fit_committee(
        self, pooled: TrainingData, has_group_effect: bool, plan: SearchPlan
    ) -> tuple[Committee, HeldOutMoments]:
        hyper = self._build_hyperparameters(pooled, has_group_effect)
        # Without replicates `count` is all ones, and reusing it saves a copy for each output.
        ones = pooled.count if pooled.count.max() == 1 else torch.ones_like(pooled.y)
        data = GPData(**get_fields(pooled), h=hyper.regressors.fit_transform(pooled.x), relative_noise=ones)
        term_count = data.h.shape[1]
        if len(data) <= term_count:
            raise ValueError(
                f"A trend of {term_count} terms needs at least {term_count + 1} distinct rows, but X has "
                f"{len(data)}."
            )
        relative_noise = None
        if not self._is_plain_posterior:
            relative_noise, data = fit_relative_noise(hyper, data)

        hyper = self._learn_hyperparameters(hyper, data, plan)
        committee, held_out = self._train_committee(hyper, data)
        if data.group is not None:  # with one step left out, a run's other steps would leak it
            refitted = cross_validate(lambda rows: self._train_committee(hyper, data[rows])[0], data)
            held_out = refitted._replace(tuned_count=held_out.tuned_count)

        table = replace(data, source=None)  # which would keep the user's X alive
        for expert in committee.experts:
            expert.table = table
        return replace(committee, relative_noise=relative_noise), held_out

    def _build_hyperparameters(self, data: TrainingData, has_group_effect: bool) -> GPHyperparameters:
        """Before any tuning."""
        spec = FULL_SEARCH.start if self.kernel == "auto" else KernelSpec.parse(self.kernel)
        known_noise = None if isinstance(self.noise, str) else float(self.noise)
        hyper = GPHyperparameters(
            kernel=spec.build(data.x) if spec else adapt_user_kernel(self.kernel, data.inputs, data.x),
            spec=spec,
            nugget=INITIAL_NUGGET if known_noise is None else known_noise / data.variance,
            known_noise=known_noise,
            regressors=Regressors(self.trend, data.inputs),
            level=float(data.y.mean()),
            unit=data.variance**0.5,
            group_nugget=INITIAL_NUGGET if has_group_effect else 0.0,
        )
        if not self._is_plain_posterior:
            # A grid's levels cannot tell a length scale below their gap from one of zero.
            hyper.min_length_scales = data.spacing
            max_settings = PRIOR_MAX_SETTINGS + PRIOR_SETTINGS_PER_INPUT * data.x.shape[1]
            hyper.has_length_scale_prior = len(data) < max_settings
        return hyper

    def _learn_hyperparameters(
        self, hyper: GPHyperparameters, data: GPData, plan: SearchPlan
    ) -> GPHyperparameters:
        raise NotImplementedError

    def _train_committee(self, hyper: GPHyperparameters, data: GPData) -> tuple[Committee, HeldOutMoments]:
        raise NotImplementedError

    def predict(self, X: Any, return_std: bool = False, include_noise: bool = True) -> Any:
        """The prediction and, if asked, the sd of a new run; without `include_noise`, that of the mean."""
        return self._predict(X, return_std, include_noise)

    @property
    def experts_(self) -> Any:
        """A `gpytorch.models.ExactGP` for each cluster, like that of `to_gpytorch` but the model's own."""

        def read(committee: Committee, _: Inputs) -> list[ExpertModel]:
            models = [expert.model for expert in committee.experts]
            # On a small table, one serves all clusters.
            return models * len(committee.cluster_sizes) if len(models) == 1 else models

        return self._read_predictors(read)

    @property
    def kernel_(self) -> Any:
        """The name of the kernel in use."""

        def read(committee: Committee, _: Inputs) -> str:
            hyper = committee.hyper
            return hyper.spec.name if hyper.spec else type(hyper.kernel).__name__

        return self._read_predictors(read)

    @property
    def length_scales_(self) -> Any:
        """GPyTorch's length scale for each input, in its own units, before any warp or rotation.

        Of several experts, this and the next two give the median.
        """

        def read(expert: Expert) -> np.ndarray:
            span = expert.table.inputs.span
            length_scales = get_length_scales(expert.hyper.kernel, len(span))
            if length_scales is None:
                raise AttributeError("This kernel has no single length scale per input. See experts_.")
            return length_scales.cpu().numpy() * span

        return self._read_median(read)

    @property
    def variance_(self) -> Any:
        """The prior variance of the surface about its trend, in the output's units squared."""
        return self._read_median(lambda expert: expert.posterior.variance)

    @property
    def noise_(self) -> Any:
        """The average noise variance that the posterior assumes, in the output's units squared."""
        return self._read_median(lambda expert: expert.posterior.variance * expert.hyper.nugget)

    def _read_median(self, read: Callable[[Expert], Any]) -> Any:
        def read_experts(committee: Committee, _: Inputs) -> Any:
            return np.quantile([read(expert) for expert in committee.experts], 0.5, axis=0, method="lower")

        return self._read_predictors(read_experts)

    def to_gpytorch(self) -> Any:
        """A copy of the one expert: a `gpytorch.models.ExactGP` that takes rows of `inputs_.encode(X)`.

        Its mean is the same (its logarithm, if the output was transformed). Its variance is the plain
        posterior's, with the trend taken as known.
        """

        def read(committee: Committee, _: Inputs) -> ExpertModel:
            count = len(committee.experts)
            if count > 1:
                raise ValueError(f"This model blends {count} GPyTorch models. They are in experts_.")
            return copy.deepcopy(committee.experts[0].model)

        return self._read_predictors(read)


def check_size(setting_count: int) -> None:
    if setting_count > MAX_SETTINGS:
        raise ValueError(
            f"An exact GP takes at most {MAX_SETTINGS:,} distinct rows, not {setting_count:,}. "
            "Use ClusteredGP()."
        )


def train_single_expert(hyper: GPHyperparameters, data: GPData) -> tuple[Committee, HeldOutMoments]:
    """A committee of one expert, which sees every setting."""
    order = data.sample_rows(len(data))
    held_out = order[:MAX_HELD_OUT]
    (expert,), factor, moments = Expert.fit_batch(
        hyper, data, order.roll(-len(held_out))[None], len(held_out)
    )
    center = data.x.mean(0, keepdim=True)
    partition = Partition(
        hyper.kernel, hyper.spec, embed(hyper.kernel, center), center.new_ones(1), "closest"
    )
    sizes = order.new_tensor([len(order)])
    committee = Committee([expert], partition, center, sizes, cache=FactorCache({expert: factor.select(0)}))
    return committee, HeldOutMoments(held_out, Moments(*(part[0] for part in moments)), hyper.tuned_count)


class GP(GaussianProcess):
    """An exact Gaussian process. `GP(kernel="rbf", trend="linear", noise=0)` is De Mulder's emulator.

    Parameters
    ----------
    kernel : "auto", a name or a GPyTorch kernel
        "auto" searches for the best. Names are "rbf", "matern12", "matern32" and "matern52"; a Matérn
        with "product_" in front is separable, and so is "anova". Any may have "rotated_", "modulated_",
        "bent_" and "warped_" in front, in that order.
        A GPyTorch kernel sees the inputs scaled to [0, 1], and its `active_dims` count X's columns.
    trend : "constant", "linear", None or a function
        The regression mean, whose coefficients are integrated out. None is the mean of the settings.
        A function takes rows like X's and returns one or more values for each, such as a cheap simulator's.
    noise : "auto", "constant" or float
        "auto" learns noise that may vary over the inputs and calibrates the intervals on
        leave-one-out residuals. "constant" learns one level, and a number is a known variance:
        both give the plain posterior.
    output_transform : None or "log"
    output_range : None or (low, high)
        Bounds that no prediction, interval or draw crosses. An end that is None is left to the runs.
    distribution : "auto" or "symmetric"
        "auto" takes the bounds, skew and modes that held-out runs show. "symmetric" is always a Student-t.
    device : "cpu" or "cuda"
    """

    def _learn_hyperparameters(
        self, hyper: GPHyperparameters, data: GPData, plan: SearchPlan
    ) -> GPHyperparameters:
        check_size(len(data))
        return (
            search_kernel(hyper, data, plan) if self.kernel == "auto" else tune_hyperparameters(hyper, data)
        )

    def _train_committee(self, hyper: GPHyperparameters, data: GPData) -> tuple[Committee, HeldOutMoments]:
        return train_single_expert(hyper, data)
