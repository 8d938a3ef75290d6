"""Which surrogate should I use, and can I trust it?"""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from joblib import Parallel

from surrogates.checks import check_count
from surrogates.models.curves import Curves
from surrogates.models.multi_output import combine_models
from surrogates.progress import track_progress
from surrogates.reports.comparison import ComparisonReportMixin
from surrogates.study.compare.candidates import Models, collect_models, wrap_model
from surrogates.study.compare.dataset import Dataset
from surrogates.study.compare.folds import sample_rows
from surrogates.study.compare.validation import Validation

PILOT_ROWS = 300  # enough to show which scale suits an output, and whether a model takes categories


def compare(
    X: Any,
    y: Any,
    models: Models | None = None,
    *,
    add: Models = (),
    inputs: str | slice | Sequence[str | slice] | None = None,
    ignore: str | slice | Sequence[str | slice] = (),
    log: bool | None = None,
    test: Any = None,
    groups: Any = None,
    folds: int = 5,
    max_rows: int = 100_000,
    seed: int = 0,
    n_jobs: int = 1,
) -> "Comparison":
    """Cross-validate surrogates, and fit the simplest that is shown to be about as good as the leader.

    Parameters
    ----------
    X, y : the inputs and the outputs. Or X is a whole table, and y names its columns to predict, or its
        curves: `sick` for `sick[0]`, ...
    models : scikit-learn regressors, simplest first, as a list or by name, in place of IDW, the RBF
        networks and the GP. The constant and the linear model always take part.
    add : regressors to try as well.
    inputs, ignore : the columns to use, or to leave out besides outputs, run numbers, seeds and constants.
        `slice("a", "f")` is a range of columns, ends included.
    log : whether to model the outputs' logarithms. By default it is tried where an output spans decades.
    test : `(X, y)`, or one table with both, to score on in place of cross-validation.
    groups : a label for each run, or a column's name. A group stays in one fold; by default, a site
        does, and so do the steps of a run.
    max_rows : a larger table is compared on a sample of this size. The choice is fitted on all rows.
    n_jobs : how many processes fit at once; -1 for one per core.
    """
    check_count("folds", folds, minimum=2)
    check_count("max_rows", max_rows, minimum=10)
    check_count("seed", seed, minimum=0)
    if test is not None and groups is not None:
        raise ValueError("Give a test set or groups, not both: groups only shape the folds.")
    if log not in (None, True, False):
        raise ValueError(f"log must be True, False or None, not {log!r}.")
    named_models = collect_models(models, add)
    data = Dataset(X, y, inputs, ignore, groups, test)
    pilot_rows = sample_rows(data.groups[: data.n_train], PILOT_ROWS, seed)
    candidates = {
        name: wrap_model(model, data.X.iloc[pilot_rows], seed) for name, model in named_models.items()
    }
    data.split(folds, max_rows, seed)
    validations = {output: Validation(data, output, candidates, pilot_rows, log) for output in data.outputs}
    with Parallel(n_jobs) as parallel:
        for train_rows, test_rows in track_progress(data.splits, "Comparing"):
            jobs = {
                (validation, name): job
                for validation in validations.values()
                for name, job in validation.create_jobs(train_rows, test_rows).items()
            }
            for (validation, name), result in zip(jobs, parallel(jobs.values()), strict=True):
                validation.add_result(name, result)
    for validation in track_progress(validations.values(), "Fitting on all runs"):
        validation.select_model()
    return Comparison(data, candidates, validations)


class Comparison(ComparisonReportMixin):
    """What `compare` found.

    Attributes
    ----------
    table : a row per output and model, the leader first.
    best : the chosen model, fitted on all runs. With several outputs it holds each one's own choice.
    verdicts : for each output, a sentence that says which model to use, why, and how good it is.
    cautions : what the table cannot settle, each with its cause and what to do. Empty on a clean table.
    inputs, left_out, notes : the columns used, the reason for each other one, and what happened to the rows.
    """

    def __init__(self, data: Dataset, candidates: dict[str, Any], validations: dict[str, Validation]) -> None:
        self._data = data
        self._candidates = candidates
        self._validations = validations
        self.inputs = [name for name in data.X if name not in data.left_out]
        self.left_out = data.left_out
        self.notes = data.notes
        self.verdicts = {output: validation.verdict for output, validation in validations.items()}
        output_cautions = [caution for validation in validations.values() for caution in validation.cautions]
        self.cautions = list(dict.fromkeys(data.cautions + output_cautions))
        tables = {output: validation.table for output, validation in validations.items()}
        self.table = pd.concat(tables, names=["output", "model"]).reset_index()
        fitted = {output: validation.model for output, validation in validations.items()}
        has_curves = any(isinstance(model, Curves) for model in fitted.values())
        if data.is_vector or (has_curves and len(fitted) == 1):
            (self.best,) = fitted.values()
        else:
            self.best = combine_models(fitted)
