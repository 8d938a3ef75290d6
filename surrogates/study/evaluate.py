"""A user's regressor, function or simulator, as a map from a table of inputs to a table of outputs."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import pandas as pd
from pandas.errors import InvalidIndexError

from surrogates.io.run_file import ERROR, SEED
from surrogates.preprocessing.validation import read_outputs
from surrogates.study.simulate import simulate, takes_seed

Evaluator = Callable[[pd.DataFrame], pd.DataFrame]


def build_evaluator(function: Any, names: list[str], seed: int) -> Evaluator:
    """`function` is a regressor if it has `predict`, and a simulator if it takes the inputs by name.

    Any other function takes one (n, d) array.
    """
    if hasattr(function, "predict"):
        return lambda table: _validate_outputs(_call_regressor(function, table), len(table))
    try:
        accepts_seed = takes_seed(function, names)
    except TypeError as signature_error:
        try:
            inspect.signature(function).bind("the array")
        except TypeError:
            raise signature_error from None
        return lambda table: _validate_outputs(function(table.to_numpy()), len(table))
    seeds = count(seed << 32)  # a repeated point must get independent noise

    def run_simulator(**inputs: Any) -> Any:
        result = function(**{name: value for name, value in inputs.items() if accepts_seed or name != SEED})
        return result if isinstance(result, Mapping) else {"y": result}

    def evaluate(table: pd.DataFrame) -> pd.DataFrame:
        outputs = simulate(run_simulator, table, seed=next(seeds)).iloc[:, len(names) + 1 :]
        if ERROR in outputs:
            raise RuntimeError(f"Sobol indices need every run, but one failed: {outputs[ERROR].max()}")
        return _validate_outputs(outputs, len(table))

    return evaluate


def _call_regressor(model: Any, table: pd.DataFrame) -> Any:
    """Passes a DataFrame or an array, whichever the regressor was fitted on."""
    columns = list(getattr(model, "feature_names_in_", table))
    if set(columns) != set(table):
        raise ValueError(f"bounds names {list(table)}, but the model's inputs are {columns}.")
    if hasattr(model, "feature_names_in_") or not hasattr(model, "n_features_in_"):
        # A regressor that records no feature names may need either type, so try the DataFrame first.
        with suppress(TypeError, KeyError, AttributeError, InvalidIndexError):
            return model.predict(table[columns])
    return model.predict(table[columns].to_numpy())


def _validate_outputs(result: Any, row_count: int) -> pd.DataFrame:
    try:
        table = pd.DataFrame(result) if isinstance(result, Mapping) else result
        values, names, _ = read_outputs(table, row_count, positive=False)
    except (TypeError, ValueError) as cause:
        raise ValueError(f"The function must return finite numbers, a row per row of X: {cause}") from None
    return pd.DataFrame(values, columns=names)
