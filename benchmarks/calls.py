"""Times each public call on tables of given shapes: ``python benchmarks/calls.py 2000x50x1 [...]``.

A shape is rows x inputs x outputs. Each output is a product of sines of three random inputs, plus a small
linear term and noise of sd 0.02. The first use of a model, which imports torch, is not timed.
"""

import argparse
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from run import get_peak_mib

import surrogates
from surrogates.metrics import coverage, rmse

MODELS = ["IDW", "RBFN", "SGRBF", "ClusteredGP"]
CALLS = ["sds", "gradients", "files", "sensitivity", "calibrate", "suggest"]
QUERY_COUNT = 2000


def draw_table(row_count: int, input_count: int, output_count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    rng = np.random.default_rng([row_count, input_count, output_count])
    active_indices = rng.integers(input_count, size=(3, output_count))
    slopes = rng.normal(size=(input_count, output_count))
    X = rng.random((row_count + QUERY_COUNT, input_count))
    Y = np.sin(3 * X[:, active_indices]).prod(1) + 0.1 * X @ slopes / input_count**0.5
    Y += 0.02 * rng.normal(size=Y.shape)
    return pd.DataFrame(X).add_prefix("x"), pd.DataFrame(Y).add_prefix("y")


def measure_calls(
    name: str, device: str, calls: list[str], X: pd.DataFrame, Y: pd.DataFrame
) -> dict[str, float]:
    row: dict[str, float] = {}

    def time_call(call: str, function, *args, **options):
        start = time.perf_counter()
        result = function(*args, **options)
        row[call] = time.perf_counter() - start
        return result

    queries, X = X[:QUERY_COUNT], X[QUERY_COUNT:]
    actual, Y = Y[:QUERY_COUNT], Y[QUERY_COUNT:]
    if name == "compare":
        model = time_call("fit", surrogates.compare, X, Y).best
    else:
        model = getattr(surrogates, name)(device=device).fit(queries.iloc[:60, :3], actual.iloc[:60, 0])
        time_call("fit", model.fit, X, Y)
    row["rmse"] = rmse(actual, time_call("means", model.predict, queries))
    if "sds" in calls:
        row["coverage"] = coverage(actual, *time_call("sds", model.predict_interval, queries))
    if "gradients" in calls:
        time_call("gradients", model.predict_gradient, queries)
    if "files" in calls:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.npz")
            time_call("save", surrogates.save, model, path)
            time_call("load", surrogates.load, path)
    for call, args in {"sensitivity": (), "calibrate": (actual.iloc[0],), "suggest": ()}.items():
        if call in calls:
            time_call(call, getattr(surrogates, call), model, *args)
    return row | {"peak_mib": get_peak_mib()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="+", metavar="ROWSxINPUTSxOUTPUTS")
    parser.add_argument("--models", nargs="+", default=MODELS, choices=[*MODELS, "GP", "compare"])
    parser.add_argument("--calls", nargs="*", default=CALLS, choices=CALLS, help="besides fit and means")
    parser.add_argument("--devices", nargs="+", default=["cpu"])
    options = parser.parse_args()
    surrogates.show_progress(False)
    for shape in options.shapes:
        X, Y = draw_table(*map(int, shape.split("x")))
        for name, device in product(options.models, options.devices):
            row = measure_calls(name, device, options.calls, X, Y)
            print(shape, name, device, *(f"{call}={value:.3g}" for call, value in row.items()), flush=True)


if __name__ == "__main__":
    main()
