"""Generate the fertility tables: ``python data/make_fertility.py OUTPUT_DIRECTORY``. Rerun it to resume."""

import argparse
import itertools
from pathlib import Path

import numpy as np
import pandas as pd

from surrogates import simulate
from surrogates.simulators.fertility_model import BOUNDS, fertility

N_LEVELS = 7
N_TRAIN = 10_732
N_TEST = 500


def build_designs() -> dict[str, pd.DataFrame]:
    """A seeded subset of an equidistant grid, and uniform draws that lie off it."""
    rng = np.random.default_rng(0)
    low, high = np.array(list(BOUNDS.values())).T
    grid = np.array(list(itertools.product(*np.linspace(low, high, N_LEVELS).T)))
    train = grid[np.sort(rng.choice(len(grid), N_TRAIN, replace=False))]
    test = rng.uniform(low, high, (N_TEST, len(BOUNDS)))
    combined = pd.DataFrame(np.vstack([train, test]).round(6), columns=list(BOUNDS))
    combined["seed"] = np.arange(len(combined))
    return {"train": combined[:N_TRAIN], "test": combined[N_TRAIN:]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--jobs", type=int, default=-1, help="worker processes (default: one per core)")
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    for name, design in build_designs().items():
        path = options.output_directory / f"fertility_{name}.csv"
        simulate(fertility, design, path, n_jobs=options.jobs)
