"""The study's calls against closed forms and peers: ``python benchmarks/study.py [PART ...]``."""

import argparse
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from surrogates import (
    GP,
    IDW,
    RBFN,
    design,
    sensitivity,
    show_progress,
    simulate,
    suggest,
)
from surrogates.simulators import epidemic, functions
from surrogates.simulators.functions import ISHIGAMI_FIRST_ORDER, ISHIGAMI_TOTAL, ishigami


def time_call(function, *args, **options):
    start = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start


def make_unit_bounds(input_count):
    return {f"x{j}": (0, 1) for j in range(input_count)}


def simulate_constant(**inputs):
    return {"y": 0.1}


def measure_timings():
    """Seconds per call; the overhead of simulate in milliseconds per run."""
    for row_count, input_count in ((1000, 5), (10_000, 50)):
        points = design(make_unit_bounds(input_count), row_count)
        for n_jobs in (1, 2):
            with tempfile.TemporaryDirectory() as directory:
                simulate(simulate_constant, points[:8], n_jobs=n_jobs)  # starts the workers
                elapsed = time_call(simulate, simulate_constant, points, Path(directory) / "runs.csv", n_jobs)
                yield {
                    "case": f"{row_count} runs, {input_count} inputs, n_jobs={n_jobs}",
                    "ms/run": 1000 * elapsed / row_count,
                }
    for row_count, input_count in ((1000, 5), (1_000_000, 50)):
        yield {
            "case": f"{row_count} points, {input_count} inputs",
            "design": time_call(design, make_unit_bounds(input_count), row_count),
        }


def compare_with_salib():
    """The largest difference between our indices and SALib's, on the functions themselves."""
    from SALib.analyze.sobol import analyze
    from SALib.sample.sobol import sample

    for name in ("ishigami", "borehole", "piston", "friedman", "hartmann6"):
        function = getattr(functions, name)
        problem = {
            "num_vars": len(function.bounds),
            "names": list(function.bounds),
            "bounds": list(function.bounds.values()),
        }
        X = sample(problem, 2**15, calc_second_order=False, seed=0)
        salib_indices = analyze(problem, function(X), calc_second_order=False, seed=0)
        our_indices = sensitivity(function, function.bounds).table
        differences = {
            "first_order": our_indices["first_order"] - salib_indices["S1"],
            "total": our_indices["total"] - salib_indices["ST"],
        }
        yield {"case": name} | {index: difference.abs().max() for index, difference in differences.items()}


def measure_sobol_indices():
    """Ishigami indices from surrogates, over 10 designs: the error, and how often the intervals hold."""
    exact = np.c_[ISHIGAMI_FIRST_ORDER, ISHIGAMI_TOTAL]
    for model, row_count, noise in (
        (GP(), 512, 0),
        (GP(), 128, 0),
        (GP(), 512, 1),
        (RBFN(), 512, 0),
        (IDW(), 512, 0),
    ):
        errors, covered, widths, noise_shares = [], [], [], []
        for seed in range(10):
            X = design(ishigami.bounds, row_count, seed=seed)
            model.fit(X, np.random.default_rng(seed).normal(ishigami(X), noise))
            result = sensitivity(model, ishigami.bounds, seed=seed)
            value, low, high = (
                result.table[[f"first_order{suffix}", f"total{suffix}"]].to_numpy()
                for suffix in ("", "_low", "_high")
            )
            errors.append(np.abs(value - exact).max())
            covered.append((low <= exact) & (exact <= high))
            widths.append(high - low)
            noise_shares.append(result.noise_share.iloc[0])
        yield {
            "case": f"{type(model).__name__}, {row_count} runs, noise sd {noise}",
            "worst error": max(errors),
            "covered": np.mean(covered),
            "mean width": np.mean(widths),
            "noise share": np.mean(noise_shares),
        }


def measure_input_distributions():
    """A product of inputs with distributions: the largest error of its indices, over five seeds."""
    marginals = {
        "a": stats.norm(2, 0.5),
        "b": stats.lognorm(0.4),
        "c": stats.triang(0.2, 1, 3),
        "d": stats.gamma(9),
    }
    squared_cv = np.array([marginal.var() / marginal.mean() ** 2 for marginal in marginals.values()])
    variance = (1 + squared_cv).prod() - 1
    exact = np.c_[squared_cv, squared_cv / (1 + squared_cv) * (1 + variance)] / variance
    errors = []
    for seed in range(5):
        X = design(marginals, 256, seed=seed)
        models = {"the function": lambda x: x.prod(axis=1), "GP, 256 runs": GP().fit(X, X.prod(axis=1))}
        tables = {name: sensitivity(model, marginals, seed=seed).table for name, model in models.items()}
        errors.append(
            {
                name: np.abs(table[["first_order", "total"]] - exact).max(axis=None)
                for name, table in tables.items()
            }
        )
    yield pd.DataFrame(errors).max().to_dict()


def measure_memory():
    """The most that `sensitivity` allocates for a sum of many inputs."""
    for input_count in (50, 500):
        tracemalloc.start()
        sensitivity(lambda x: x.sum(axis=1), make_unit_bounds(input_count))
        yield {"inputs": input_count, "MiB": tracemalloc.get_traced_memory()[1] / 2**20}
        tracemalloc.stop()


def measure_tails():
    """The epidemic's P(peak > capacity) from a GP on 1,000 runs, over that from 40,000 runs."""
    scenarios = {
        "normal": (stats.norm(2, 0.3), stats.norm(3, 0.4), stats.norm(5, 0.6)),
        "log-normal": (
            stats.lognorm(0.18, scale=2),
            stats.lognorm(0.15, scale=3),
            stats.lognorm(0.12, scale=5),
        ),
        "triangular": (stats.triang(0.3, 1.2, 2.3), stats.triang(0.5, 2, 2), stats.triang(0.3, 3, 4)),
    }
    probabilities = np.array([0.5, 0.1, 0.02, 0.005])
    models = []
    for seed in range(3):
        runs = simulate(epidemic, design(epidemic.bounds, 250, replicates=4, seed=seed), seed=seed)
        models.append(GP().fit(runs[list(epidemic.bounds)], runs["peak"]))
    for name, marginals in scenarios.items():
        bounds = dict(zip(epidemic.bounds, marginals, strict=True))
        draws = design(bounds, 40_000, "random").to_numpy()
        peaks = np.array([epidemic(*x, seed=seed)["peak"] for seed, x in enumerate(draws)])
        for seed, model in enumerate(models):
            (forecast,) = model.forecast(design(bounds, 4096))
            yield {"inputs": name, "design": seed} | {
                f"P = {p:g}": forecast.probability(above=capacity).mean() / np.mean(peaks > capacity)
                for p, capacity in zip(probabilities, np.quantile(peaks, 1 - probabilities), strict=True)
            }


def count_required_runs(function, targets, seed, adaptive):
    """From 16 Sobol runs in batches of 8: the runs at which a GP's relative error first meets each target."""
    X = design(function.bounds, 16, seed=seed)
    queries = design(function.bounds, 4096, "random", seed=1000)
    run_counts = {}
    while len(run_counts) < len(targets) and len(X) <= 512:
        model = GP().fit(X, function(X))
        error = np.sqrt(np.mean((model.predict(queries) - function(queries)) ** 2)) / function(queries).std()
        run_counts = {target: len(X) for target in targets if error <= target} | run_counts
        batch = (
            suggest(model, function.bounds, 8)
            if adaptive
            else design(function.bounds, len(X) + 8, seed=seed)[-8:]
        )
        X = pd.concat([X, batch])
    return [run_counts.get(target, np.inf) for target in targets]


def measure_suggestions():
    """Median runs, over 15 seeds, to reach an rms error that is a given share of the output's sd."""
    for name, targets in (("gramacy_lee", (0.2, 0.1, 0.05, 0.02)), ("ishigami", (0.2, 0.1))):
        function = getattr(functions, name)
        sobol_counts, suggest_counts = (
            np.median([count_required_runs(function, targets, seed, adaptive) for seed in range(15)], axis=0)
            for adaptive in (False, True)
        )
        for target, sobol_count, suggest_count in zip(targets, sobol_counts, suggest_counts, strict=True):
            yield {
                "case": f"{name} to {target}",
                "sobol": sobol_count,
                "suggest": suggest_count,
                "ratio": suggest_count / sobol_count,
            }


PARTS = {
    "timings": measure_timings,
    "salib": compare_with_salib,
    "indices": measure_sobol_indices,
    "distributions": measure_input_distributions,
    "memory": measure_memory,
    "tails": measure_tails,
    "suggestions": measure_suggestions,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    show_progress(False)
    warnings.simplefilter("ignore")
    for part in [PARTS[name] for name in parser.parse_args().parts or PARTS]:
        table = pd.DataFrame(part()).to_string(index=False, na_rep="", float_format="{:.3g}".format)
        print(f"\n{part.__doc__}\n{table}", flush=True)
