"""Cross-validation for one output: the models' held-out predictions, and what they show."""

import time
from typing import Any

import numpy as np
import pandas as pd
from joblib import delayed
from sklearn.base import clone

from surrogates.models.curves import Curves
from surrogates.study.compare import cautions, verdict
from surrogates.study.compare.candidates import clone_with_parameters, is_log_better
from surrogates.study.compare.dataset import Dataset, has_output
from surrogates.study.compare.scores import (
    CONSTANT,
    LEVELS,
    HeldOut,
    average_steps,
    compute_coverage,
    compute_regional_coverage,
    estimate_noise_floor,
    score_models,
)
from surrogates.uncertainty.outliers import describe_outliers

MIN_GROUPS_TO_STOP = 1000  # scored, before the folds may stop early
MAX_SCORED_ROWS = 20_000  # more would hardly narrow an error bar
MAX_MAGNITUDE = 1e150  # of a prediction or a score, so that its square is finite


class Validation:
    """Collects predictions fold by fold. `select_model` then sets the choice, its table and its texts."""

    def __init__(
        self, data: Dataset, output: str, models: dict, pilot_rows: np.ndarray, log: bool | None
    ) -> None:
        self.data = data
        self.output = output
        self.y = data.Y[data.outputs[output]]
        self._succeeded = has_output(self.y)
        self.rows = np.flatnonzero(self._succeeded[: data.n_train])  # that the choice is fitted on
        self._check_output(log)
        if log is None and self.y.ndim == 1 and self.y.min() > 0:
            log = self._decide_log(models, self._drop_failed(pilot_rows))
        self.log = bool(log)
        if np.max(self.y.nunique()) == 1:
            models = {CONSTANT: models[CONSTANT]}
        if self.y.ndim > 1:
            models = {name: Curves(model) for name, model in models.items()}
        if self.log:
            models = {
                name: clone_with_parameters(model, output_transform="log") for name, model in models.items()
            }
        self._models = models
        self.held_out: dict[str, HeldOut] = {}
        self._scored_rows = np.zeros(0, dtype=int)

    def compute_mean_coverage(self) -> tuple[tuple[float, ...], dict[str, np.ndarray]]:
        """The interval levels, and the coverage at each of every model that did not fail."""
        succeeded = {name: held_out for name, held_out in self.held_out.items() if not held_out.error}
        return LEVELS, {name: held_out.coverage.mean(0) for name, held_out in succeeded.items()}

    def _check_output(self, log: bool | None) -> None:
        test_rows = self._drop_failed(np.concatenate([test for _, test in self.data.splits]))
        if len(np.unique(self.data.groups[test_rows])) < 2:
            raise ValueError(
                f"Too few runs of {self.output!r} can be scored: it takes 2 with different inputs, in "
                "categories that the training runs have too."
            )
        if self.y.ndim == 1:
            if log and self.y.min() <= 0:
                raise ValueError(
                    f"A logarithm needs a positive output, but {self.output!r} goes down to {self.y.min():g}."
                )
            return
        if log:
            raise ValueError(f"The curve {self.output!r} takes no log=. Put its logarithm in the table.")
        incomplete_rows = self.y.index[self.y.isna().any(axis=1) & self._succeeded]
        if len(incomplete_rows):
            raise ValueError(
                f"y has gaps in the curve {self.output!r} at row {incomplete_rows.min()}. Fill them: with "
                "ffill(axis=1) if a run that stops keeps its last value, or with fillna(0) if it falls "
                "to zero."
            )

    def _decide_log(self, models: dict, rows: np.ndarray) -> bool:
        try:
            return is_log_better(models, self.data.get_inputs(rows), self.y.iloc[rows])
        except Exception as error:  # a model's failure must not stop the others
            self.data.notes.append(f"Could not try the logarithm of '{self.output}': {_format_error(error)}")
            return False

    @property
    def actual(self) -> np.ndarray:
        """The outputs of the runs that have been scored."""
        return self.y.to_numpy()[self._scored_rows]

    def _drop_failed(self, rows: np.ndarray) -> np.ndarray:
        return rows[self._succeeded[rows]]

    def create_jobs(self, train: np.ndarray, test: np.ndarray) -> dict[str, Any]:
        """For each model, joblib's call that scores it on this fold; none once the verdict is settled."""
        train = self._drop_failed(train)
        test = self._drop_failed(test)
        if not len(test) or self._is_settled():
            return {}
        self._scored_rows = np.r_[self._scored_rows, test]
        fold = (
            self.data.get_runs(train),
            self.y.iloc[train],
            self.data.get_inputs(test),
            self.y.to_numpy()[test],
        )
        return {name: delayed(_evaluate_fold)(model, *fold) for name, model in self._models.items()}

    def add_result(self, name: str, result: HeldOut) -> None:
        self.held_out[name] = self.held_out[name].concatenate(result) if name in self.held_out else result

    def _score_models(self, log: bool) -> pd.DataFrame:
        if all(result.error for result in self.held_out.values()):
            raise ValueError(
                f"Every model failed on {self.output!r}. {CONSTANT}: {self.held_out[CONSTANT].error}"
            )
        return score_models(self.actual, self.data.groups[self._scored_rows], self.held_out, log)

    def _count_scored_groups(self) -> int:
        return len(np.unique(self.data.groups[self._scored_rows]))

    def _is_settled(self) -> bool:
        group_count = self._count_scored_groups()
        if group_count < MIN_GROUPS_TO_STOP:
            return False
        return len(self._scored_rows) >= MAX_SCORED_ROWS or verdict.is_settled(
            self._score_models(self.log), group_count
        )

    def select_model(self) -> None:
        """Choose a model and fit it on all runs. Sets `choice`, `model`, `table` and the texts."""
        runs = self.data.get_runs(self.rows)
        y = self.y.iloc[self.rows]
        transformed = np.log(y.to_numpy()) if self.log else y.to_numpy()
        noise_floor = estimate_noise_floor(transformed, runs.setting_index)
        settings_differ = cautions.has_site_effect(transformed, runs.setting_index, noise_floor)
        table = self._fit_choice(runs, y, settings_differ)

        X = self.data.X.iloc[self._scored_rows]
        groups = self.data.groups[self._scored_rows]
        regions = {
            name: compute_regional_coverage(X, groups, result.coverage)
            for name, result in self.held_out.items()
            if not result.error
        }
        self.cautions = list(self.model.region_.cautions)
        if y.ndim == 1:
            outliers = sorted(y.index[self.model.fitted_.outputs[0].outlier_rows])
            value_cautions = cautions.check_values(y, self.log)
            self.cautions += value_cautions or (
                [describe_outliers(self.output, outliers)] if outliers else []
            )
        if np.ptp(transformed, axis=0).any():
            self.verdict = verdict.explain_choice(table, self.choice, noise_floor, self.log)
            remedy = verdict.suggest_remedy(settings_differ, self.data.has_replicates)
            self.advice = verdict.advise_use(table, self.choice, noise_floor, remedy)
            self.cautions += cautions.check_score(self.output, table.loc[self.choice], noise_floor, remedy)
            self.cautions += cautions.check_intervals(self.output, regions[self.choice])
        else:
            value = "the same curve" if np.ptp(transformed) else f"{y.to_numpy().max():g}"
            self.verdict = f"Nothing beats the constant: the output is {value} in every run."
            self.advice = "Check the simulator, or widen the inputs' ranges."

        table["worst_coverage"] = pd.Series(
            {name: coverage[0.95].min() for name, coverage in regions.items()}
        )
        table["log_rmse"] = table["rmse"] if self.log else np.nan
        table[["rmse", "rmse_se"]] = self._score_models(log=False)[["rmse", "rmse_se"]]
        table.insert(
            table.columns.get_loc("seconds"), "noise_floor", estimate_noise_floor(y, runs.setting_index)
        )
        table["best"] = table.index == self.choice
        self.table = table.sort_values("difference", kind="stable")

    def _fit_choice(self, runs: Any, y: Any, settings_differ: bool) -> pd.DataFrame:
        """Set `choice` and `model`, and return the scores. If a fit fails, record that and choose again."""
        while True:
            table = self._score_models(self.log)
            self.choice = verdict.choose_model(table, self._count_scored_groups(), settings_differ)
            try:
                self.model = clone(self._models[self.choice]).fit(runs, y)
            except Exception as error:
                self.held_out[self.choice] = self.held_out[self.choice]._replace(error=_format_error(error))
            else:
                return table


def _evaluate_fold(model: Any, X: Any, y: Any, X_test: Any, actual: np.ndarray) -> HeldOut:
    """Fit and predict one fold. An exception or a non-finite score is recorded as the model's failure."""
    start = time.perf_counter()
    try:
        if isinstance(model, Curves):  # a transition model would hide the differences between the candidates
            fitted = clone(model).set_params(method="components").fit(X, y, total=False)
        else:
            fitted = clone(model).fit(X, y)
        prediction = fitted.predict(X_test)
        _check_finite(prediction, "it predicted")
        (forecast,) = fitted.forecast(X_test)
        crps = average_steps(forecast.crps(actual))
        _check_finite(crps, "its CRPS is")
        below = forecast.probability(below=actual)
        above = forecast.probability(above=actual)
        coverage = np.column_stack([average_steps(compute_coverage(below, above, level)) for level in LEVELS])
        _check_finite(coverage, "its probabilities are")
        return HeldOut(prediction, coverage, crps, time.perf_counter() - start)
    except Exception as error:
        empty = np.empty(0)
        return HeldOut(empty, empty, empty, time.perf_counter() - start, _format_error(error))


def _check_finite(values: np.ndarray, description: str) -> None:
    if not (np.abs(values) < MAX_MAGNITUDE).all():
        raise ValueError(f"{description} NaN or infinity.")


def _format_error(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]
