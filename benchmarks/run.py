"""Runs our models and their peers side by side: ``python benchmarks/run.py TABLE [TABLE ...]``.

A table is a CSV file whose last column is the output, `fertility`, or a test function and a number
of rows such as `borehole:10732`. If NAME_train_rows.txt and NAME_test_rows.txt are in the directory
of NAME.csv, they define the split. Every fit runs in a new process, and imports are not timed.
"""

import argparse
import multiprocessing
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from peers import PEERS

import surrogates
from surrogates import metrics
from surrogates.simulators import functions

# The range of training row counts on which each model is run by default.
OUR_ROW_RANGES = {
    "ClusteredGP": (2001, np.inf),
    "GP": (0, 2000),
    **dict.fromkeys(["IDW", "RBFN", "SGRBF"], (0, np.inf)),
}
ROW_RANGES = OUR_ROW_RANGES | {name: row_range for name, (_, *row_range) in PEERS.items()}


def load_split(table: str, seed: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Training and test rows, with the output last. A predefined split exists only for seed 0."""
    rng = np.random.default_rng(seed)
    path = Path(table)
    if table == "fertility":
        parts = [t.drop(columns="seed").to_numpy()[:, :6] for t in surrogates.load_fertility()]
        return None if seed else tuple(parts)
    if not path.exists():
        name, _, row_count = table.partition(":")
        if not (hasattr(functions, name) and row_count.isdigit()):
            sys.exit(
                f"TABLE must be a file, `fertility` or FUNCTION:ROWS such as `borehole:1000`, not {table}."
            )
        low, high = np.array(list(getattr(functions, name).bounds.values())).T
        X = rng.uniform(low, high, (int(row_count) + 2000, len(low)))
        rows = np.c_[X, getattr(functions, name)(X)]
        return rows[2000:], rows[:2000]
    rows = surrogates.read_runs(path).to_numpy(float)
    index_paths = [path.with_name(f"{path.stem}_{part}_rows.txt") for part in ("train", "test")]
    if all(file.exists() for file in index_paths):
        return None if seed else tuple(rows[np.loadtxt(file, dtype=int)] for file in index_paths)
    rows = rng.permutation(rows)
    n_test = min(2000, len(rows) // 10)
    return rows[n_test:], rows[:n_test]


def get_peak_mib() -> float:
    """The peak resident memory of this process, or NaN without /proc."""
    status = Path("/proc/self/status")  # getrusage would count the parent's peak too
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024 if status.exists() else np.nan


def measure_model(model: str, train: np.ndarray, test: np.ndarray) -> dict[str, float]:
    surrogates.show_progress(False)
    center = train.mean(0)
    scale = np.where(train.std(0) > 0, train.std(0), 1)
    train = (train - center) / scale
    test = (test - center) / scale

    def fit_model(X, y):
        if model in PEERS:
            return PEERS[model][0](X, y)
        fitted = getattr(surrogates, model)().fit(X, y)
        return lambda queries: fitted.predict(queries, return_std=True)

    warm_up_rows = np.random.default_rng(0).normal(size=(60, 3))
    predict = fit_model(warm_up_rows[:, :2], warm_up_rows[:, 2])
    predict(warm_up_rows[:, :2])
    start = time.perf_counter()
    predict = fit_model(train[:, :-1].copy(), train[:, -1].copy())
    fit_end = time.perf_counter()
    mean, sd = predict(test[:, :-1].copy())
    y = test[:, -1]
    row = {"fit_s": fit_end - start, "predict_s": time.perf_counter() - fit_end, "peak_mib": get_peak_mib()}
    row["rmse"] = metrics.rmse(y, mean)
    if sd is not None:
        sd = sd.clip(1e-12)
        row["log_density"] = metrics.log_density(y, mean, sd)
        row["coverage"] = metrics.coverage(y, mean - 1.96 * sd, mean + 1.96 * sd)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+", metavar="TABLE")
    parser.add_argument(
        "--models", nargs="+", choices=ROW_RANGES, metavar="MODEL", help=f"of {list(ROW_RANGES)}"
    )
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--limit", type=float, default=600, help="timeout of a fit, in seconds")
    parser.add_argument("--output", type=Path, help="a CSV file to append each result to")
    options = parser.parse_args()
    columns = [
        "table",
        "rows",
        "seed",
        "model",
        "fit_s",
        "predict_s",
        "peak_mib",
        "rmse",
        "log_density",
        "coverage",
        "failure",
    ]
    results = []
    for table, seed in product(options.tables, range(options.splits)):
        parts = load_split(table, seed)
        if parts is None:
            continue
        row_count = len(parts[0])
        default_models = [name for name, (low, high) in ROW_RANGES.items() if low <= row_count <= high]
        for model in options.models or default_models:
            row = {"table": Path(table).stem, "rows": row_count, "seed": seed, "model": model}
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                try:
                    row |= pool.apply_async(measure_model, (model, *parts)).get(options.limit)
                except Exception as error:
                    row["failure"] = type(error).__name__
            results.append(pd.DataFrame([row], columns=columns))
            print(f"{row['table']}, split {seed}: {model}", file=sys.stderr)
            path = options.output
            if path:
                results[-1].to_csv(path, mode="a", header=not path.exists(), index=False, float_format="%.5g")
    table = pd.concat(results).drop(columns="seed")
    print(
        table.groupby(["table", "model"], sort=False)
        .agg(dict.fromkeys(columns[4:-1], "mean") | {"failure": "first"})
        .to_string(float_format="%.4g")
    )


if __name__ == "__main__":
    main()
