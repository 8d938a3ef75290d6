"""`calibrate` against brute force: ``python benchmarks/calibration.py [--truths 100] [CASE ...]``.

Each case fits a GP to 1,000 runs, and calibrates it to one new run at each of --truths random parameter
vectors. The reference is rejection sampling: it accepts the 200 of 100,000 runs nearest to the observation.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from curve_simulators import simulate_epidemic

from surrogates import GP, calibrate, design, show_progress

PRIOR_SAMPLE_COUNT = 100_000
ACCEPTED_COUNT = 200


def simulate_skewed(X, rng):
    return pd.DataFrame({"y": np.exp(3 * X["a"] + np.sin(3 * X["b"]) / 2 + rng.normal(0, 0.2, len(X)))})


def simulate_correlated(X, rng):
    """Four outputs, whose noise is mostly one shared draw."""
    a = X["a"].to_numpy()
    b = X["b"].to_numpy()
    means = np.c_[a + b / 3, a + a**2 / 2, np.sin(1.5 * a) + b / 5, a - b**2 / 4]
    noise = rng.normal(0, 0.1, (len(X), 1)) + rng.normal(0, 0.025, means.shape)
    return pd.DataFrame(means + noise * (0.6 + a[:, None]), columns=list("pqrs"))


def simulate_weekly_cases(X, rng):
    inputs = X[["r0"]].assign(latent_days=3, infectious_days=X["days"], policy=0)
    return simulate_epidemic(inputs, rng)


def simulate_final_size(X, rng):
    return pd.DataFrame({"size": simulate_weekly_cases(X, rng).sum(axis=1)})


def simulate_size_and_peak(X, rng):
    cases = simulate_weekly_cases(X, rng)
    return pd.DataFrame({"size": cases.sum(axis=1), "peak": cases.max(axis=1)})


UNIT_SQUARE = {"a": (0, 1), "b": (0, 1)}
EPIDEMIC_BOUNDS = {"r0": (1.2, 3.5), "days": (3, 7)}
CASES = {
    "skewed": (simulate_skewed, UNIT_SQUARE, lambda: GP(output_transform="log")),
    "correlated": (simulate_correlated, UNIT_SQUARE, GP),
    "final_size": (simulate_final_size, EPIDEMIC_BOUNDS, GP),
    "size_and_peak": (simulate_size_and_peak, EPIDEMIC_BOUNDS, GP),
}


def measure_case(name, options):
    simulator, bounds, make_model = CASES[name]
    rng = np.random.default_rng(options.seed)
    prior = design(bounds, PRIOR_SAMPLE_COUNT, "random", seed=options.seed + PRIOR_SAMPLE_COUNT)
    truths = design(bounds, options.truths, "random", seed=options.seed + options.truths)
    prior_runs = simulator(prior, rng)
    observations = simulator(truths, rng)
    metric = np.linalg.inv(np.atleast_2d(prior_runs.cov()))  # of the Mahalanobis distance
    rows = []
    for i, (truth, observed) in enumerate(zip(truths.to_numpy(), observations.to_numpy(), strict=True)):
        if i % options.per_fit == 0:
            X = design(bounds, 1000 // options.replicates, "lhs", options.replicates, options.seed + i)
            model = make_model().fit(X, simulator(X, rng))
        start = time.process_time()
        result = calibrate(model, dict(zip(prior_runs, observed, strict=True)), bounds=bounds)
        seconds = time.process_time() - start
        residuals = prior_runs.to_numpy() - observed
        squared_distances = np.sum(residuals @ metric * residuals, axis=1)
        accepted = prior.to_numpy()[np.argsort(squared_distances, kind="stable")[:ACCEPTED_COUNT]]
        row = {"kept": result.contains(truths[i : i + 1])[0], "share": result.share, "seconds": seconds}
        if hasattr(result, "posterior"):  # earlier releases have only the non-implausible region
            low, high = result.posterior.quantile([0.05, 0.95]).to_numpy()
            is_covered = (low <= truth) & (truth <= high)
            widths = (high - low) / np.ptp(np.quantile(accepted, [0.05, 0.95], axis=0), axis=0)
            row |= dict(zip(["holds 1", "holds 2"], is_covered, strict=True))
            row |= dict(zip(["width 1", "width 2"], widths, strict=True))
        rows.append(row)
    return pd.DataFrame(rows).mean().rename(name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--truths", type=int, default=100)
    parser.add_argument("--per-fit", type=int, default=25, help="true parameter vectors per fitted model")
    parser.add_argument("--replicates", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    show_progress(False)
    warnings.simplefilter("ignore")
    print("Means over the truths. Widths of 90% intervals are over brute force's, for inputs 1 and 2.")
    for name in options.cases or CASES:
        scores = measure_case(name, options)
        print(name, *(f"{key}: {value:.3g}" for key, value in scores.items()), sep=", ", flush=True)
