"""Global sensitivity analysis: Sobol indices and main effects."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from surrogates.checks import check_count
from surrogates.preprocessing.curve_columns import find_curves
from surrogates.progress import track_progress
from surrogates.reports.sensitivity import MAX_FIXED_SHARE, SensitivityReportMixin
from surrogates.study.domain import ADD_RUNS, Domain, Model, find_output_cautions
from surrogates.study.evaluate import Evaluator, build_evaluator
from surrogates.study.parameter_space import Bounds, Floats, ParameterSpace, create_rng, sample_sobol

SCRAMBLE_COUNT = 8  # independent Sobol samples, whose spread gives the sampling error
CONFIDENCE_LEVEL = 0.95
GRID_SIZE = 21  # values along a main effect
MIN_TIE_RATIO = 0.9  # a total index of at least this fraction of the largest ties with it
REFIT_WITH_GP = (
    "This kind of surrogate cannot fully separate its own error from the simulator's noise. If the simulator "
    "is stochastic, refit with a GP on the same runs; otherwise add runs."
)


@dataclass(repr=False)
class Sensitivity(SensitivityReportMixin):
    """The result of `sensitivity`."""

    table: pd.DataFrame  # a row per input and output; a curve is one output
    by_step: pd.DataFrame  # the same for each step of each curve
    noise_share: pd.Series  # per output: the fraction of a run's variance that is noise; NaN if unknown
    error: pd.Series  # per output: the surrogate's rms error over the sd of its predictions
    effects: dict[str, pd.DataFrame]  # per input: each output's mean at several values of it
    effect_margins: dict[str, pd.DataFrame]  # half the width of a 95% band around each of those
    space: ParameterSpace
    domain: Domain | None  # None for a function or another library's regressor
    notes: list[str]
    cautions: list[str]  # reasons to distrust the indices, each with what to do

    @property
    def summary(self) -> list[str]:
        """A sentence or two for each output."""
        by_output = self.table.groupby("output", sort=False)
        return [_summarize_output(str(output), rows, self.noise_share[output]) for output, rows in by_output]

    @property
    def fixable_inputs(self) -> list[str]:
        """Inputs whose total indices sum to under 5% at their upper limits, for every output and step.

        That sum bounds the share of the variance that involves any of them.
        """
        rows = pd.concat([self.table, self.by_step])
        limits = rows.set_index(["output", "step"], append=True)["total_high"].unstack("input")
        order = limits.max().sort_values(kind="stable").index
        is_fixable = limits[order].cumsum(axis=1).max() < MAX_FIXED_SHARE
        return [] if is_fixable.all() else [name for name in self.space.inputs if is_fixable[name]]

    @property
    def _remedies(self) -> dict[str, str]:
        """For each output, how to narrow its intervals."""
        return {output: _get_remedy(self.domain, output) for output in self.error.index}

    def __repr__(self) -> str:
        lines = dict.fromkeys([*self.cautions, *self.summary, *self.notes])
        return "\n".join([*lines, self.table.round(3).to_string()])


def sensitivity(model_or_fn: Any, bounds: Bounds | None = None, n: int = 8192, seed: int = 0) -> Sensitivity:
    """First-order and total Sobol indices of the mean output, with 95% intervals, and main effects.

    It takes one of our fitted models, whose training ranges are the default bounds; any other fitted
    regressor; a function of an (n, d) array; or a simulator as `simulate` takes it. It costs about
    ``n * (1.3 * d + 3)`` evaluations.
    """
    check_count("n", n, minimum=64, maximum=2**20)
    if n & (n - 1):
        raise ValueError(f"n must be a power of two, such as {1 << int(n).bit_length()}, not {n}.")
    rng = create_rng(seed)
    domain = Domain(model_or_fn, bounds) if isinstance(model_or_fn, Model) else None
    space = domain.space if domain else ParameterSpace(bounds)
    notes = domain.collect_notes() if domain else []
    evaluate = domain.predict_steps if domain else build_evaluator(model_or_fn, list(space.inputs), seed)
    is_foreign_regressor = hasattr(model_or_fn, "predict") and not domain
    if is_foreign_regressor:
        notes = ["The intervals leave out this regressor's error. To count it, fit Calibrated(regressor)."]

    unit = np.vstack([sample_sobol(n // SCRAMBLE_COUNT, 2 * len(space), rng) for _ in range(SCRAMBLE_COUNT)])
    a, b = map(space.from_unit, np.hsplit(unit, 2))  # Saltelli's matrices A and B
    y = evaluate(a)
    outputs = _OutputLayout(list(y.columns))
    variance, noise, partial_variances = map(
        outputs.append_curve_sums, _decompose_variance(evaluate, a, b, y)
    )
    estimate, margin = _estimate_indices(partial_variances, variance - noise)
    signal = (variance - noise).mean(axis=0).clip(0)
    noise = noise.mean(axis=0) * (np.nan if is_foreign_regressor else 1)

    sample = a[: n // SCRAMBLE_COUNT]
    errors = np.zeros((len(sample), len(outputs.names)))
    if domain:
        errors, noise = map(outputs.append_curve_sums, domain.estimate_step_variances(sample))
    relative_error = np.sqrt(np.minimum(1, _divide_or_zero(errors.mean(axis=0), signal)))
    for index, output in enumerate(domain.output_models.values() if domain and not domain.curves else []):
        if not signal[index] and np.ptp(output.run_range):  # a flat surrogate explains none of the variation
            relative_error[index] = 1
    low = _shift_index(estimate - margin, -relative_error)
    high = _shift_index(estimate + margin, relative_error)
    table, by_step = outputs.build_tables(list(a), estimate.clip(0, 1), low, high)
    reported = table["output"].unique()
    noise_share = pd.Series(_divide_or_zero(noise, noise + signal), outputs.names, name="noise_share")[
        reported
    ]
    error = pd.Series(relative_error, outputs.names, name="error").loc[reported]

    margins = stats.norm.ppf((1 + CONFIDENCE_LEVEL) / 2) * np.sqrt(errors / outputs.step_counts)
    effects = {}
    bands = {}
    for name, parameter in space.inputs.items():
        grid = pd.Index(parameter.grid(GRID_SIZE), name=name).unique()
        effects[name] = _compute_main_effect(evaluate, grid, a[: max(n // 64, 8)], outputs)
        # Averaging the margins is conservative: it assumes that no errors cancel.
        bands[name] = pd.DataFrame(
            _compute_kernel_weights(space, grid, sample) @ margins, grid, outputs.names
        )
    cautions = [*(domain.find_cautions(sample) if domain else []), *_find_cautions(table, error, domain)]
    return Sensitivity(table, by_step, noise_share, error, effects, bands, space, domain, notes, cautions)


def _describe_ranking(output: str, rows: pd.DataFrame) -> str:
    """An input leads only if no other's interval overlaps its own, and no other's total index is close."""
    is_close = _is_near_maximum(rows["total"])
    may_lead = is_close | (rows["total_high"] >= rows["total_low"].max())
    names = ", ".join(map(str, rows.index[may_lead]))
    if may_lead.sum() == 1:
        return f"{output} depends most on {names}."
    if may_lead.sum() > is_close.sum():
        return f"The intervals do not settle which of {names} matters most to {output}."
    return f"{names} tie for the largest effect on {output}: their total indices are too close to rank."


def _is_near_maximum(totals: pd.Series) -> pd.Series:
    return totals >= MIN_TIE_RATIO * totals.max()


def _summarize_output(output: str, rows: pd.DataFrame, noise_share: float) -> str:
    if not rows["total_high"].any():
        return f"{output} does not depend on the inputs."
    ranking = _describe_ranking(output, rows)
    if rows["total_low"].max() == 0:
        ranking = f"No input is shown to affect {output}: every interval includes 0."
    if np.isnan(noise_share):
        return f"{ranking} This surrogate does not estimate the simulator's noise."
    return f"{ranking} Simulator noise is {noise_share:.1%} of its variance."


def _get_remedy(domain: Domain | None, output: str) -> str:
    if domain is None:
        return "Increase the sample size n."
    return ADD_RUNS if domain.separates_noise(output) else REFIT_WITH_GP


def _find_cautions(table: pd.DataFrame, error: pd.Series, domain: Domain | None) -> Iterator[str]:
    for output in error.index:
        rows = table[table["output"] == output]
        remedy = _get_remedy(domain, output)
        cautions = find_output_cautions(output, rows["total_high"].any(), error[output], remedy)
        if not cautions and _is_near_maximum(rows["total"]).sum() > 2:
            yield _describe_ranking(output, rows)
        yield from cautions


class _OutputLayout:
    """The output columns, followed by each curve as a whole, whose variance is the sum of its steps'."""

    def __init__(self, columns: list[str]):
        curves = find_curves(columns)
        self.names = pd.Index([*columns, *curves])
        self._step_indices = [self.names.get_indexer(list(steps.values())) for steps in curves.values()]
        steps = [(column, name, t) for name, steps in curves.items() for t, column in steps.items()]
        self._steps = pd.DataFrame(steps, columns=["column", "output", "step"])
        self.step_counts = self.append_curve_sums(np.ones(len(columns)))

    def append_curve_sums(self, values: Floats) -> Floats:
        """Extends a last axis of columns with each curve's sum."""
        sums = [values[..., indices].sum(-1, keepdims=True) for indices in self._step_indices]
        return np.concatenate([values, *sums], -1)

    def build_tables(self, inputs: list[str], *estimates: Floats) -> tuple[pd.DataFrame, pd.DataFrame]:
        """From the indices and their lower and upper limits, a table by output and a table by step."""
        columns = [kind + suffix for kind in ("first_order", "total") for suffix in ("", "_low", "_high")]
        table = pd.DataFrame(np.transpose(estimates).reshape(-1, 6), inputs * len(self.names), columns)
        table.insert(0, "output", self.names.repeat(len(inputs)))
        steps = table.reset_index(names="input").rename(columns={"output": "column"})
        by_step = self._steps.merge(steps).drop(columns="column").set_index("input")
        return table[~table["output"].isin(self._steps["column"])].rename_axis("input"), by_step


def _decompose_variance(
    evaluate: Evaluator, a: pd.DataFrame, b: pd.DataFrame, y: pd.DataFrame
) -> tuple[Floats, ...]:
    """The variance, the noise variance, and the first-order and total variances, shaped (2, inputs, ...).

    `y` holds the outputs at `a`. The last two axes are scrambles and outputs. The estimators are those of
    scipy.stats.sobol_indices (Saltelli's and Jansen's), which holds the samples of all inputs at once and so
    needs memory in d².
    """
    median = y.median().to_numpy()

    def center_outputs(values: pd.DataFrame) -> Floats:
        offsets = values.to_numpy() - median
        offsets[np.abs(offsets) <= 1e-14 * np.abs(median) + 1e-100] = 0  # ignore rounding errors
        return offsets.reshape(SCRAMBLE_COUNT, -1, len(median))

    f_a = center_outputs(y)
    f_b = center_outputs(evaluate(b))
    pooled = np.hstack([f_a, f_b])
    f_b -= pooled.mean(axis=1, keepdims=True)
    noise = np.mean((center_outputs(evaluate(a)) - f_a) ** 2, axis=1) / 2
    partial_variances = []
    for name in track_progress(list(a), "Sobol indices"):
        difference = center_outputs(evaluate(a.assign(**{name: b[name]}))) - f_a
        first_order = np.mean(f_b * difference, axis=1)
        total = np.mean(difference**2, axis=1) / 2 - noise
        partial_variances.append((first_order, total))
    return pooled.var(axis=1), noise, np.stack(partial_variances, axis=1)


def _divide_or_zero(numerator: Floats, denominator: Floats) -> Floats:
    return numerator / np.where(denominator <= 0, np.inf, denominator)


def _estimate_indices(partial_variances: Floats, signal: Floats) -> tuple[Floats, Floats]:
    """The Sobol indices, pooled over the scrambles, and their margins of error."""
    mean_signal = signal.mean(axis=0)
    estimate = _divide_or_zero(partial_variances.mean(axis=-2), mean_signal)
    # The delta method for a ratio: linearize it as numerator - estimate * denominator.
    residuals = partial_variances - estimate[..., None, :] * signal
    standard_error = _divide_or_zero(
        np.std(residuals, axis=-2, ddof=1) / np.sqrt(SCRAMBLE_COUNT), mean_signal
    )
    return estimate, stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, SCRAMBLE_COUNT - 1) * standard_error


def _shift_index(index: Floats, error: Floats) -> Floats:
    """The furthest that an index can move if the function changes by `error` of its standard deviation.

    An index is the squared sine of an angle between the function and a subspace, and such a change
    rotates the function by at most arcsin(error), whatever its shape.
    """
    return np.sin(np.clip(np.arcsin(np.sqrt(index.clip(0, 1))) + np.arcsin(error), 0, np.pi / 2)) ** 2


def _compute_main_effect(
    evaluate: Evaluator, grid: pd.Index, rows: pd.DataFrame, outputs: _OutputLayout
) -> pd.DataFrame:
    """The outputs averaged over the other inputs, along a grid of this one; a curve also over its steps."""
    table = rows.iloc[np.tile(np.arange(len(rows)), len(grid))].assign(**{grid.name: grid.repeat(len(rows))})
    means = evaluate(table).to_numpy().reshape(len(grid), len(rows), -1).mean(axis=1)
    return pd.DataFrame(outputs.append_curve_sums(means) / outputs.step_counts, grid, outputs.names)


def _compute_kernel_weights(space: ParameterSpace, grid: pd.Index, sample: pd.DataFrame) -> Floats:
    """Gaussian kernel weights of the rows of `sample`, normalized for each value of `grid`."""
    to_unit = space.inputs[grid.name].to_unit
    offsets = to_unit(grid)[:, None] - to_unit(sample[grid.name])
    return special.softmax(-((GRID_SIZE * offsets) ** 2), axis=1)
