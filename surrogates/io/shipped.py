"""The tables and notebooks that come with the package."""

from pathlib import Path

import pandas as pd

from surrogates.io.reader.cells import EXACT_FLOAT_OPTIONS


def shipped(name: str) -> Path:
    """The path of the "data" or "notebooks" directory: inside a built package, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def load_fertility() -> tuple[pd.DataFrame, pd.DataFrame]:
    """The fertility model's 10,732 training runs and 500 test runs: five inputs, a seed, three outputs."""
    train = pd.read_csv(shipped("data") / "fertility_train.csv", **EXACT_FLOAT_OPTIONS)
    test = pd.read_csv(shipped("data") / "fertility_test.csv", **EXACT_FLOAT_OPTIONS)
    for table in (train, test):
        table.attrs["outputs"] = list(table.columns[-3:])
    return train, test
