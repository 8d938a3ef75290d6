"""Accuracy, coverage and time on many drawn tables, to judge a change to the models.

    python benchmarks/scorecard.py --output before.csv
    python benchmarks/scorecard.py --baseline before.csv

A table has a random function, a design and a kind of noise. Each model is scored on new runs, uniform
over the input bounds. Errors are in standard deviations of those runs.
"""

import argparse
import time
import warnings
from itertools import product

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.special import expit
from scipy.stats import qmc
from small_tables import draw_named_function, draw_random_function

import surrogates

MODELS = ["GP", "IDW", "RBFN", "SGRBF"]
QUERY_COUNT = 500
ERROR_FLOOR = 1e-3  # smaller errors count as equal, or rounding would decide the geometric means


# A design gives training rows in the unit cube, about row_count of them.


def draw_scattered(rng, row_count, input_count):
    if rng.random() < 0.5:
        return rng.random((row_count, input_count))
    return qmc.LatinHypercube(input_count, rng=rng).random(row_count)


def draw_grid(rng, row_count, input_count):
    """A full factorial design whose levels may be uneven."""
    level_count = max(3, round(row_count ** (1 / input_count)))
    gaps = 1 + rng.choice([0, 1]) * rng.random((input_count, level_count - 1))
    levels = np.column_stack([np.zeros(input_count), gaps.cumsum(axis=1) / gaps.sum(axis=1, keepdims=True)])
    return np.array(list(product(*levels)))


def draw_sweep(rng, row_count, input_count):
    """Scattered settings, each repeated at a few levels of the last input."""
    levels = np.linspace(0, 1, rng.choice([3, 6]))
    settings = rng.random((row_count // len(levels), input_count - 1))
    return np.array([[*setting, level] for setting in settings for level in levels])


def draw_clusters(rng, row_count, input_count):
    centers = rng.uniform(0.1, 0.9, (5, input_count))
    return centers[rng.integers(5, size=row_count)] + rng.normal(0, 0.05, (row_count, input_count))


def draw_one_at_a_time(rng, row_count, input_count):
    levels = np.linspace(0, 1, 12)[:, None]
    return np.vstack([np.where(np.arange(input_count) == j, levels, 0.5) for j in range(input_count)])


def draw_replicates(rng, row_count, input_count):
    return draw_scattered(rng, row_count // 2, input_count).repeat(rng.choice([3, 10]), axis=0)


# A kind of noise gives a run for each value of a signal with mean 0 and standard deviation 1.

NOISE = {
    "exact": lambda rng, signal: signal,
    "low": lambda rng, signal: rng.normal(signal, 0.05),
    "high": lambda rng, signal: rng.normal(signal, 0.4),
    "varying": lambda rng, signal: rng.normal(signal, 0.6 * expit(2 * signal)),
    "heavy": lambda rng, signal: signal + 0.2 * rng.standard_t(3, signal.shape),
    "skewed": lambda rng, signal: rng.gamma(1.5, 0.2 + 2 * expit(signal)),
    "counts": lambda rng, signal: rng.poisson(6 * expit(2 * signal - 2)).astype(float),
    "binary": lambda rng, signal: (rng.random(signal.shape) < expit(3 * signal)).astype(float),
    "shares": lambda rng, signal: rng.beta(8 * expit(signal), 8 * expit(-signal)),
    "censored": lambda rng, signal: rng.normal(signal, 0.3).clip(min=0),
    "clipped": lambda rng, signal: signal.clip(min=-0.3),
    "bimodal": lambda rng, signal: rng.normal((rng.random(signal.shape) < expit(signal)) * (5 + signal), 0.2),
}
PLAIN_NOISE = ["exact", "low", "high"]

# For each kind of table: its design, kinds of noise, numbers of rows, and numbers of inputs.
KINDS = {
    "tiny": (draw_scattered, PLAIN_NOISE, [10, 15, 20], range(1, 5)),
    "small": (draw_scattered, PLAIN_NOISE, [30, 50, 80], range(1, 11)),
    "medium": (draw_scattered, PLAIN_NOISE, [150, 300], range(1, 11)),
    "grid": (draw_grid, PLAIN_NOISE, [30, 100], range(2, 5)),
    "sweep": (draw_sweep, PLAIN_NOISE, [60, 120], range(2, 5)),
    "clusters": (draw_clusters, PLAIN_NOISE, [60, 120], range(2, 5)),
    "one-at-a-time": (draw_one_at_a_time, PLAIN_NOISE, [0], range(2, 5)),
    "replicates": (draw_replicates, ["high", "varying", "counts"], [30, 100], range(1, 5)),
    "decades": (draw_scattered, PLAIN_NOISE, [40, 120], range(1, 5)),
    "run-offsets": (draw_sweep, ["low"], [90, 180], range(2, 5)),
    **{name: (draw_scattered, [name], [60, 150, 400], range(1, 5)) for name in list(NOISE)[3:]},
}


def draw_signal(rng, input_counts):
    """An input count from `input_counts`, and a standardised function of that many inputs."""
    while True:
        draw_function = draw_named_function if rng.random() < 0.3 else draw_random_function
        input_count, function = draw_function(rng)
        values = function(rng.random((2000, input_count)))
        if input_count in input_counts and values.std() > 1e-9:
            break
    return input_count, lambda X: (function(X.clip(0, 1)) - values.mean()) / values.std()


def draw_table(kind, rng):
    """The arguments of `fit`; then the queries, a new run at each, and the true mean there."""
    draw_design, noise_names, row_counts, input_counts = KINDS[kind]
    input_count, signal = draw_signal(rng, input_counts)
    add_noise = NOISE[rng.choice(noise_names)]
    X = draw_design(rng, rng.choice(row_counts), input_count)
    queries = rng.random((QUERY_COUNT, input_count))
    y = add_noise(rng, signal(X))
    new_runs = add_noise(rng, np.tile(signal(queries), (500, 1)))
    actual = new_runs[0].copy()
    groups = None
    if kind == "run-offsets":
        groups = np.unique(X[:, 0], return_inverse=True)[1]
        offset_sd = rng.choice([0, 0.2, 0.5])
        y += rng.normal(0, offset_sd, groups.max() + 1)[groups]
        actual += rng.normal(0, offset_sd, QUERY_COUNT)
    if kind == "decades":
        bases = 10.0 ** rng.choice([2, 3, 6], input_count)
        X, queries = bases**X, bases**queries
    return (X, y, groups), queries, actual, new_runs.mean(axis=0)


def score_model(name, training, queries, actual, true_mean):
    start = time.process_time()
    model = getattr(surrogates, name)().fit(*training)
    prediction, _ = model.predict(queries, return_std=True)
    seconds = time.process_time() - start
    (forecast,) = model.forecast(queries)
    # A run's rank in its distribution. Ties are broken at random, or counts would seem over-covered.
    below = forecast.probability(below=actual)
    tied = 1 - below - forecast.probability(above=actual)
    off_center = np.abs(below + tied * np.random.default_rng(0).random(len(actual)) - 0.5)
    in_band = np.abs(prediction - true_mean) <= 1.96 * forecast.sd(include_noise=False)
    return {
        "rmse": max(np.sqrt(np.mean((prediction - true_mean) ** 2)) / actual.std(), ERROR_FLOOR),
        "crps": max(forecast.crps(actual).mean() / actual.std(), ERROR_FLOOR),
        "seconds": seconds,
        "cover50": np.mean(off_center <= 0.25),
        "cover95": np.mean(off_center <= 0.475),
        "mean_band": in_band.mean(),
    }


def score_table(kind, index, seed, models):
    surrogates.show_progress(False)
    table = draw_table(kind, np.random.default_rng([seed, index, list(KINDS).index(kind)]))
    with warnings.catch_warnings(action="ignore"):
        return [{"kind": kind, "table": index, "model": name, **score_model(name, *table)} for name in models]


def summarize(scores, baseline, by):
    """Geometric means of the errors and times, over the baseline's if there is one; and mean coverages."""
    logs = np.log(scores[["rmse", "crps", "seconds"]])
    shares = scores[["cover50", "cover95", "mean_band"]].assign(under80=scores["cover95"] < 0.8)
    if baseline is not None:
        baseline = baseline.loc[scores.index]
        logs -= np.log(baseline[logs.columns])
        shares = shares.assign(
            old_under80=baseline["cover95"] < 0.8,
            old_cover95=baseline["cover95"],
            old_mean_band=baseline["mean_band"],
        )
    return np.exp(logs.groupby(by, sort=False).mean()).join(shares.groupby(by, sort=False).mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tables", type=int, default=12, help="of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--output", help="a CSV file for each table's scores")
    parser.add_argument("--baseline", help="such a file, from an earlier run with the same seed")
    args = parser.parse_args()
    tables = product(args.kinds or KINDS, range(args.tables))
    parts = Parallel(args.jobs)(delayed(score_table)(*table, args.seed, args.models) for table in tables)
    scores = pd.DataFrame([row for part in parts for row in part]).set_index(["kind", "table", "model"])
    if args.output:
        scores.to_csv(args.output)
    baseline = pd.read_csv(args.baseline, index_col=[0, 1, 2]) if args.baseline else None
    for by in "kind", "model":
        print(summarize(scores, baseline, by).round(3).to_string(), end="\n\n")


if __name__ == "__main__":
    main()
