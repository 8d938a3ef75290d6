"""Predictive distributions and curves beside peers: ``python benchmarks/shapes.py PART [TABLE ...]``.

`distributions` needs quantile-forest, and `curves` needs autoemulate. Times are of one core.
"""

import argparse
import logging
import time
import warnings

import numpy as np
import pandas as pd
from run import get_peak_mib, load_split
from scipy import stats
from scipy.linalg import expm
from scipy.special import expit
from sklearn.model_selection import GroupKFold

from surrogates import GP, ClusteredGP, Curves, design, metrics, show_progress
from surrogates.simulators import epidemic

LEVELS = (np.arange(50) + 0.5) / 50
DESIGNS = [(200, 1), (50, 4), (100, 10), (1000, 1)]  # sites and replicates

# Each simulator returns one run per row of X, whose three inputs lie in [0, 1]. The first is dominant.


def simulate_forest_fire(X, rng):
    """The share of a 20 by 20 forest's trees that a fire from its middle burns."""
    density, ignition, wind = (X * [0.5, 0.2, 0.2] + [0.45, 0.8, 0]).T[:, :, None, None]
    trees = rng.random((len(X), 20, 20)) < density
    fire = np.zeros_like(trees)
    fire[:, 10, 10] = trees[:, 10, 10] = True
    tree_count = trees.sum((1, 2))
    active_rows = np.arange(len(X))
    while len(active_rows):
        trees[active_rows] &= ~fire
        padded = np.pad(fire, ((0, 0), (1, 1), (1, 1)))
        across = padded[:, :-2, 1:-1] | padded[:, 2:, 1:-1] | padded[:, 1:-1, :-2]
        upwind = padded[:, 1:-1, 2:]
        probability = np.where(across, ignition[active_rows], (ignition - wind)[active_rows] * upwind)
        fire = trees[active_rows] & (rng.random(fire.shape) < probability)
        is_burning = fire.any((1, 2))
        active_rows = active_rows[is_burning]
        fire = fire[is_burning]
    return 1 - trees.sum((1, 2)) / tree_count


def simulate_allele_frequency(X, rng):
    """An allele's frequency after 60 generations of Wright and Fisher's model: often 0 or 1."""
    selection = 0.16 * X[:, 0] - 0.08
    frequency = 0.3 + 0.4 * X[:, 1]
    size = (40 + 80 * X[:, 2]).astype(int)
    for _ in range(60):
        frequency = rng.binomial(size, frequency * (1 + selection) / (1 + frequency * selection)) / size
    return frequency


def simulate_opinions(X, rng):
    """The lead of one of two opinions among 400 conformists, after 40 rounds: bimodal."""
    conformity = 0.6 + 1.4 * X[:, 0]
    bias = 0.04 * X[:, 1] - 0.02
    lead = 0.06 * X[:, 2] - 0.03
    for _ in range(40):
        lead = rng.binomial(400, expit(2 * (conformity * lead + bias))) / 200 - 1
    return lead


def simulate_floods(X, rng):
    """A decade's losses to floods that top a dike: a point mass at zero."""
    count = rng.poisson(3 * np.exp(-3 * X[:, 0]) * (1 + X[:, 1]))
    return rng.gamma(1.5 * count, 10 + 10 * X[:, 2])


def simulate_queue(X, rng):
    """The mean wait of a day's 60 customers: skewed."""
    load = 0.4 + 0.7 * X[:, 0]
    shape = 1 + 2 * X[:, 1]
    initial_wait = 3 * X[:, 2]
    waits = [initial_wait]
    for _ in range(59):
        waits.append(np.maximum(waits[-1] + rng.gamma(shape, load / shape) - rng.exponential(size=len(X)), 0))
    return np.mean(waits, 0)


def simulate_herd(X, rng, years=30):
    """A harvested population with an Allee effect, year by year: counts that may end at zero."""
    growth = 0.2 + 0.6 * X[:, 0]
    capacity = 150 + 150 * X[:, 1]
    size = np.round(15 + 15 * X[:, 2])
    sizes = []
    for _ in range(years):
        rate = growth * (1 - size / capacity) - 0.1 + 0.15 * rng.normal(size=len(X))
        size = rng.poisson(size * np.exp(rate) * size / (size + 6))
        sizes.append(size)
    return np.transpose(sizes).astype(float)


def simulate_epidemics(X, rng):
    low, high = np.transpose(list(epidemic.bounds.values()))
    return pd.DataFrame([epidemic(*row, seed=rng.integers(2**32)) for row in low + X * (high - low)])


def simulate_drug(X, rng, steps=200):
    """A drug's concentration over a day after one oral dose, in two compartments. No noise."""
    times = np.linspace(0, 24, steps)
    clearance, absorption, exchange = (X * [0.4, 1.5, 0.5] + [0.1, 0.5, 0.1]).T
    rates = np.zeros((len(X), 3, 3))
    rates[:, 0, 0] = -absorption
    rates[:, 1, 0] = absorption
    rates[:, 1, 1] = -clearance - exchange
    rates[:, 2, 1] = exchange
    rates[:, 1, 2] = 0.2
    rates[:, 2, 2] = -0.2
    transition = expm(rates * times[1])
    state = np.tile([100.0, 0, 0], (len(X), 1))
    concentrations = []
    for _ in times:
        concentrations.append(state[:, 1])
        state = np.einsum("nij,nj->ni", transition, state)
    return np.transpose(concentrations)


def simulate_sir(X, rng, steps=200):
    """The number infected over 120 days of an SIR model, whose peak moves. No noise."""
    r0 = 1.5 + 1.5 * X[:, 0]
    recovery = 0.1 + 0.1 * X[:, 1]
    infected = 0.002 + 0.008 * X[:, 2]
    susceptible = 1 - infected
    trajectory = []
    for _ in range(steps):
        trajectory.append(5000 * infected)
        recoveries = 120 / steps * recovery * infected
        infections = recoveries * (r0 * susceptible)
        susceptible = susceptible - infections
        infected = infected + infections - recoveries
    return np.transpose(trajectory)


OUTPUTS = {  # each output's simulator, minimum and maximum
    "burnt share": (simulate_forest_fire, 0, 1),
    "allele frequency": (simulate_allele_frequency, 0, 1),
    "opinion lead": (simulate_opinions, -1, 1),
    "flood losses": (simulate_floods, 0, np.inf),
    "mean wait": (simulate_queue, 0, np.inf),
    "herd size": (lambda X, rng: simulate_herd(X, rng)[:, -1], 0, np.inf),
    "herd survives": (lambda X, rng: 1.0 * (simulate_herd(X, rng)[:, -1] > 0), 0, 1),
    "epidemic size": (lambda X, rng: simulate_epidemics(X, rng)["final_size"].to_numpy(float), 0, 5000),
}
CURVES = {
    "drug": simulate_drug,
    "wave": simulate_sir,
    "herd": lambda X, rng: simulate_herd(X, rng, 200),
}


def make_design(row_count, seed):
    return design(dict.fromkeys("abc", (0.0, 1.0)), row_count, seed=seed).to_numpy()


def time_call(function, *args):
    start = time.process_time()
    result = function(*args)
    return result, time.process_time() - start


def compute_crps(quantiles, runs):
    """From quantiles at LEVELS, of shape (levels, rows), and runs of shape (replicates, rows)."""
    residuals = runs[:, None] - quantiles
    p = LEVELS[:, None]
    return 2 * np.maximum(p * residuals, (p - 1) * residuals).mean()


def compute_oracle_crps(runs):
    """The CRPS of the true distribution: half the mean absolute difference between two runs."""
    n = len(runs)
    return ((2 * np.arange(n) - n + 1) @ np.sort(runs, 0)).mean() / (n * (n - 1))


def predict_quantile_forest(X, y, site_indices, queries):
    """Extremely randomised trees, with the size of a leaf chosen by cross-validated CRPS."""
    from quantile_forest import ExtraTreesQuantileRegressor

    def predict_quantiles(leaf_size, rows, X_test):
        forest = ExtraTreesQuantileRegressor(
            min_samples_leaf=leaf_size, max_samples_leaf=None, random_state=0
        )
        return forest.fit(X[rows], y[rows]).predict(X_test, list(LEVELS)).T

    def score_leaf_size(leaf_size):
        folds = GroupKFold(3).split(X, y, site_indices)
        return sum(
            compute_crps(predict_quantiles(leaf_size, train, X[test]), y[None, test]) for train, test in folds
        )

    return predict_quantiles(min((2, 5, 12), key=score_leaf_size), slice(None), queries)


def measure_distributions(seed):
    rows = []
    queries = make_design(128, 1000)
    for name, (simulator, minimum, maximum) in OUTPUTS.items():
        rng = np.random.default_rng(seed)
        runs = simulator(np.tile(queries, (100, 1)), rng).reshape(100, -1)
        for site_count, replicate_count in DESIGNS:
            site_indices = np.repeat(np.arange(site_count), replicate_count)
            X = make_design(site_count, seed)[site_indices]
            y = simulator(X, rng)
            model, seconds = time_call(GP(distribution="auto").fit, X, y)
            symmetric_model, symmetric_seconds = time_call(GP(distribution="symmetric").fit, X, y)
            (forecast,) = model.forecast(queries)
            oracle_crps = compute_oracle_crps(runs)
            cdf_left = np.array([forecast.probability(below=run) for run in runs])
            cdf_right = 1 - np.array([forecast.probability(above=run) for run in runs])
            # The randomized probability integral transform, which breaks ties uniformly.
            off_center = np.abs(cdf_left + rng.random(runs.shape) * (cdf_right - cdf_left) - 0.5)
            thirds = np.array_split(off_center[:, np.argsort(queries[:, 0])], 3, axis=1)
            row = {"output": name, "sites": site_count, "replicates": replicate_count}
            quantiles = {
                "auto": forecast.quantile(LEVELS),
                "symmetric": symmetric_model.forecast(queries)[0].quantile(LEVELS),
                "forest": predict_quantile_forest(X, y, site_indices, queries),
            }
            row |= {method: compute_crps(values, runs) / oracle_crps for method, values in quantiles.items()}
            for level in (0.5, 0.9):
                row[f"off {level}"] = max(100 * abs((part < level / 2).mean() - level) for part in thirds)
            row["impossible %"] = (
                100 * (forecast.probability(below=minimum) + forecast.probability(above=maximum)).mean()
            )
            rows.append(row | {"seconds": seconds, "times as long": seconds / symmetric_seconds})
        print(pd.DataFrame(rows[-len(DESIGNS) :]).round(2).to_string(index=False), flush=True)
    print(pd.DataFrame(rows).groupby(["sites", "replicates"]).median(numeric_only=True).round(2).to_string())


def measure_tails(seed):
    """P(peak > capacity) when R0 is uncertain, from 1,000 runs, relative to that of 40,000 more."""
    rng = np.random.default_rng(seed)
    X = make_design(1000, seed)
    model = GP().fit(X, simulate_epidemics(X, rng)["peak"])
    queries = np.column_stack(
        [stats.truncnorm(-3, 3, 0.4, 0.12).rvs(40_000, rng), rng.triangular(0, 0.5, 1, (40_000, 2))]
    )
    peaks = simulate_epidemics(queries, rng)["peak"]
    (forecast,) = model.forecast(queries)
    for p in (0.5, 0.05, 0.005):
        capacity = peaks.quantile(1 - p)
        print(f"{p}: {forecast.probability(above=capacity).mean() / (peaks > capacity).mean():.2f}")


def measure_unimodal(seed, tables):
    for table in tables or ["piston:300", "friedman:1500", "borehole:3000", "fertility"]:
        train, test = load_split(table, seed)
        results = {}
        for kind in ("symmetric", "auto"):
            model, seconds = time_call(ClusteredGP(distribution=kind).fit, train[:, :-1], train[:, -1])
            density = metrics.log_density(test[:, -1], *model.predict(test[:, :-1], return_std=True))
            results[kind] = f"{kind} {seconds:.2f} s, log density {density:.3f}"
        print(f"{table}: {'; '.join(results.values())}", flush=True)


def predict_autoemulate(X, Y, queries):
    """The better of its two GPs on 8 or 16 principal components, with their default settings."""
    import torch
    from autoemulate import AutoEmulate
    from autoemulate.transforms import PCATransform, StandardizeTransform

    logging.disable(logging.WARNING)
    x, y, x_test = (torch.tensor(part, dtype=torch.float32) for part in (X, Y, queries))
    search = AutoEmulate(
        x,
        y,
        models=["GaussianProcessRBF", "GaussianProcessMatern32"],
        y_transforms_list=[[PCATransform(k), StandardizeTransform()] for k in (8, 16)],
        model_params={},
        n_bootstraps=None,
        random_seed=0,
        show_progress_bar=False,
    )
    mean, variance = (
        part.detach().numpy()
        for part in search.fit_from_reinitialized(x, y).predict_mean_and_variance(x_test)
    )
    return mean, mean - 1.96 * variance**0.5, mean + 1.96 * variance**0.5


def measure_curves(seed):
    """Errors are against the mean of many runs, in sds of all values. A GP per step gets every fifth step."""
    rows = []
    queries = np.random.default_rng(1000).random((200, 3))
    for name, simulator in CURVES.items():
        rng = np.random.default_rng(seed)
        X = make_design(150, seed)
        Y = simulator(X, rng)
        runs = simulator(np.tile(queries, (50, 1)), rng).reshape(50, len(queries), -1)[..., 2::5]

        def fit_and_predict(model, Y, X=X):
            return model.fit(X, Y).predict(queries), *model.predict_interval(queries)

        model = Curves()
        results = {
            "Curves()": time_call(fit_and_predict, model, Y),
            "GP per step": time_call(fit_and_predict, GP(distribution="symmetric"), Y[:, 2::5]),
            "AutoEmulate": time_call(predict_autoemulate, X, Y, queries),
        }
        for method, (parts, seconds) in results.items():
            mean, low, high = parts if method == "GP per step" else (part[:, 2::5] for part in parts)
            row = {
                "curve": name,
                "method": method,
                "seconds": seconds * (5 if method == "GP per step" else 1),
            }
            row["error"] = metrics.rmse(runs.mean(0), mean) / runs.std()
            rows.append(
                row | {"held": ((low <= runs) & (runs <= high)).mean(), "negative": (mean < 0).mean()}
            )
        print(
            pd.DataFrame(rows[-3:]).round(5).to_string(index=False),
            f"\n{len(model.components_)} components",
            flush=True,
        )


def measure_large_curves(seed, names):
    rng = np.random.default_rng(seed)
    queries = make_design(200, 1000)
    simulators = {"wave": lambda X: simulate_sir(X, rng, 1000), "herd": lambda X: simulate_herd(X, rng, 1000)}
    for name in names or simulators:
        X = make_design(10_000, seed)
        Y = simulators[name](X)
        runs = simulators[name](queries)
        model, seconds = time_call(Curves().fit, X, Y)
        coverage = metrics.coverage(runs, *model.predict_interval(queries))
        error = metrics.rmse(runs, model.predict(queries))
        print(
            f"{name}: {seconds:.0f} s, {get_peak_mib():.0f} MiB, {len(model.components_)} components, "
            f"error {error / runs.std():.2g} sd, held {coverage:.3f}",
            flush=True,
        )


def main():
    parts = {
        "distributions": measure_distributions,
        "tails": measure_tails,
        "one-mode": measure_unimodal,
        "curves": measure_curves,
        "large": measure_large_curves,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument(
        "tables", nargs="*", help="for one-mode, as run.py takes them; for large, wave or herd"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    show_progress(False)
    warnings.simplefilter("ignore")
    if options.part in ("one-mode", "large"):
        parts[options.part](options.seed, options.tables)
    else:
        parts[options.part](options.seed)


if __name__ == "__main__":
    main()
