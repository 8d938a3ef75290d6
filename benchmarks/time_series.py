"""Stochastic curves against brute force: ``python benchmarks/time_series.py PART [SIMULATOR ...]``.

draws      the CRPS of drawn steps, peaks and totals, over that of the simulator's own runs
posterior  how often 90% intervals hold the truth, with the first third of the steps observed as noisy counts
precise    the same, with every step observed exactly
large      the time and memory for 10,000 runs of 1,000 steps
sbi        the posterior beside neural posterior estimation, on the same runs

Brute force is importance sampling from the prior, with BANK_SIZE runs.
"""

import argparse
import resource
import time
import warnings

import numpy as np
import pandas as pd
from curve_simulators import POPULATION, SIMULATORS
from scipy import special, stats

from surrogates import Curves, calibrate, design, show_progress

RUN_COUNT = 300
BANK_SIZE = 200_000
MIN_BANK_DRAWS = 30  # effective; with fewer, brute force gives no interval
DISPERSION = 20
NORMAL_ERROR = 0.3  # of the continuous simulator's observations
LEVELS = [0.05, 0.95]


class InversionGenerator:
    """Uses one uniform number for each draw, so that two scenarios with one seed share their noise."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.normal = self.rng.normal
        self.integers = self.rng.integers

    def binomial(self, count, probability):
        return stats.binom.ppf(self.rng.random(len(count)), count, probability).astype(int)

    def poisson(self, mean):
        return stats.poisson.ppf(self.rng.random(len(mean)), mean).astype(int)


def fit_model(name, seed, **options):
    """The runs, the model and the seconds that its fit took."""
    simulator, bounds = SIMULATORS[name]
    X = design(bounds, options.pop("run_count", RUN_COUNT), seed=seed)
    curves = simulator(X, np.random.default_rng(seed), **options)
    start = time.process_time()
    model = Curves().fit(X, curves)
    return X, curves, model, time.process_time() - start


def compute_spread(draws):
    """Half the mean absolute difference between draws, which are on the second axis."""
    count = draws.shape[1]
    return np.moveaxis(np.sort(draws, 1), 1, -1) @ ((2 * np.arange(count) - count + 1) / count / (count - 1))


def compute_crps_ratio(draws, runs):
    errors = np.mean([np.abs(draws - run[:, None]).mean() for run in runs.swapaxes(0, 1)])
    return (errors - compute_spread(draws).mean()) / compute_spread(runs).mean()


def measure_draws(name, options, model=None, **settings):
    simulator, bounds = SIMULATORS[name]
    row = {}
    if model is None:
        *_, model, row["fit seconds"] = fit_model(name, options.seed)
    queries = design(bounds, 60, "random", seed=options.seed + 1)
    replicates = queries.loc[queries.index.repeat(40)]
    runs = simulator(replicates, np.random.default_rng(options.seed + 1), **settings).reshape(60, 40, -1)
    draws = model.forecast(queries)[0].sample(200).swapaxes(0, 1)
    row["method"] = model.method_
    row["steps"] = compute_crps_ratio(draws, runs)
    row["peak"] = compute_crps_ratio(draws.max(2), runs.max(2))
    row["total"] = compute_crps_ratio(draws.sum(2), runs.sum(2))
    if name == "epidemic":
        row["exceed the town"] = np.mean(draws.sum(2) > POPULATION)
    return row


def observe_curves(name, curves, rng):
    """Noisy observations, `calibrate`'s arguments for them, and their log likelihood."""
    if name == "double_well":
        observed = rng.normal(curves, NORMAL_ERROR)
        return (
            observed,
            {"observation_error": NORMAL_ERROR},
            lambda y, x: -(((y - x) / NORMAL_ERROR) ** 2) / 2,
        )
    observed = rng.negative_binomial(DISPERSION, DISPERSION / (DISPERSION + curves)).astype(float)
    arguments = {"likelihood": "negative_binomial", "dispersion": DISPERSION}
    return observed, arguments, lambda y, x: special.xlogy(y, x) - (y + DISPERSION) * np.log(x + DISPERSION)


def simulate_scenarios(name, X, create_rng):
    """The curves without the policy, and a table of the inputs, the remaining total and the effect."""
    simulator, bounds = SIMULATORS[name]
    without, with_policy = (simulator(X.assign(policy=value), create_rng()) for value in bounds["policy"])
    return without, summarize_scenarios(X, without, with_policy)


def summarize_scenarios(X, without, with_policy):
    remaining = without[:, without.shape[1] // 3 :].sum(1)
    return X.drop(columns="policy").assign(remaining=remaining, effect=(with_policy - without).sum(1))


def measure_posterior(name, options):
    bounds = SIMULATORS[name][1]
    seed = options.seed
    truths = design(bounds, options.truths, "random", seed=seed + 1)
    curves, true_values = simulate_scenarios(name, truths, lambda: InversionGenerator(seed + 1))
    observed, arguments, compute_log_likelihood = observe_curves(
        name, curves, np.random.default_rng(seed + 2)
    )
    seen = curves.shape[1] // 3
    observed[:, seen:] = np.nan
    bank_size = 0 if name == "mesa_virus" else BANK_SIZE  # that many of its runs take an hour
    if bank_size:
        prior = design(bounds, bank_size, "random", seed=seed + 3)
        bank, bank_values = simulate_scenarios(name, prior, lambda: np.random.default_rng(seed + 3))
    holds, widths, seconds = [], [], []
    for index, truth in true_values.iterrows():
        if index % options.per_fit == 0:
            model = fit_model(name, seed + 10 + index)[2]
        start = time.process_time()
        result = calibrate(model, observed[index], bounds=bounds, seed=index, **arguments)
        seconds.append(time.process_time() - start)
        if not result.share:
            holds.append(truth.isna())
            continue
        scenarios = [result.sample_curves(4000, {"policy": value}) for value in bounds["policy"]]
        low, high = summarize_scenarios(result.posterior, *scenarios).quantile(LEVELS).to_numpy()
        holds.append(truth.between(low, high))
        if bank_size:
            weights = special.softmax(compute_log_likelihood(observed[index, :seen], bank[:, :seen]).sum(1))
            if 1 / np.square(weights).sum() >= MIN_BANK_DRAWS:
                reference = bank_values.sample(4000, replace=True, weights=weights, random_state=0)
                widths.append([high - low, np.ptp(reference.quantile(LEVELS).to_numpy(), axis=0)])
    row = {"seconds": np.mean(seconds), "compared": len(widths)}
    row |= pd.DataFrame(holds).mean().add_prefix("holds ").to_dict()
    if widths:
        ours, reference = np.mean(widths, axis=0)
        row |= dict(zip("width " + true_values.columns, ours / reference, strict=True))
    return row


def measure_precise(name, options):
    simulator, bounds = SIMULATORS[name]
    truths = design(bounds, options.truths, "random", seed=options.seed + 1)
    rows = []
    for index, curve in enumerate(simulator(truths, np.random.default_rng(options.seed + 1))):
        if index % options.per_fit == 0:
            model = fit_model(name, options.seed + 10 + index)[2]
        start = time.process_time()
        result = calibrate(model, curve, bounds=bounds, seed=index)
        row = {
            "seconds": time.process_time() - start,
            "share": result.share,
            "cautions": bool(result.cautions),
        }
        row["kept"] = result.contains(truths[index : index + 1])[0]
        low, _, high = result.intervals().to_numpy().T
        rows.append(row | truths.loc[index].between(low, high).add_prefix("holds ").to_dict())
    return pd.DataFrame(rows).mean().to_dict()


def measure_large(name, options):
    X, curves, model, seconds = fit_model(name, options.seed, run_count=10_000, step_count=1000)
    simulator, bounds = SIMULATORS[name]
    truths = design(bounds, 1, "random", seed=options.seed + 2)
    rng = np.random.default_rng(options.seed + 2)
    observed, arguments, _ = observe_curves(name, simulator(truths, rng, step_count=1000), rng)
    start = time.process_time()
    result = calibrate(model, observed[0], bounds=bounds, **arguments)
    row = {"fit seconds": seconds, "calibrate seconds": time.process_time() - start}
    print(result.intervals().assign(truth=truths.loc[0]))
    row["GiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return row | measure_draws(name, options, model, step_count=1000)


def measure_sbi(name, options):
    """The posterior's CRPS over the prior's, averaged over the inputs that the observed steps inform."""
    import torch
    from sbi.inference import NPE
    from sbi.utils import BoxUniform

    simulator, bounds = SIMULATORS[name]
    rng = np.random.default_rng(options.seed + 1)
    X, curves, model, fit_seconds = fit_model(name, options.seed)
    seen = curves.shape[1] // 3
    truths = design(bounds, options.truths, "random", seed=options.seed + 1)
    observed, arguments, _ = observe_curves(name, simulator(truths, rng), rng)
    observed[:, seen:] = np.nan
    names = [name for name in bounds if name != "policy"]
    low, high = np.array([bounds[name] for name in names]).T

    def to_features(values):
        return torch.tensor(np.arcsinh(values[..., :seen])).float()

    torch.manual_seed(options.seed)
    start = time.process_time()
    inference = NPE(BoxUniform(*torch.tensor(np.array([low, high])).float()), show_progress_bars=False)
    parameters = torch.tensor(X[names].to_numpy()).float()
    inference.append_simulations(parameters, to_features(observe_curves(name, curves, rng)[0])).train()
    network = inference.build_posterior()
    row = {"ours fit seconds": fit_seconds, "sbi fit seconds": time.process_time() - start}
    samplers = {
        "ours": lambda y: calibrate(model, y, bounds=bounds, **arguments).posterior[names].to_numpy(),
        "sbi": lambda y: network.sample((4000,), x=to_features(y), show_progress_bars=False).numpy(),
    }
    for label, sample in samplers.items():
        start = time.process_time()
        draws = np.array([sample(y) for y in observed])
        row[f"{label} seconds"] = (time.process_time() - start) / len(draws)
        scores = np.abs(draws - truths[names].to_numpy()[:, None]).mean(1) - compute_spread(draws)
        row[f"{label} CRPS"] = np.mean(scores / ((high - low) / 6))
    return row


PARTS = {
    "draws": measure_draws,
    "posterior": measure_posterior,
    "precise": measure_precise,
    "large": measure_large,
    "sbi": measure_sbi,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("simulators", nargs="*", metavar="SIMULATOR", help=", ".join(SIMULATORS))
    parser.add_argument("--truths", type=int, default=100)
    parser.add_argument("--per-fit", type=int, default=50, help="truths for each fitted model")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    show_progress(False)
    warnings.simplefilter("ignore")
    for name in options.simulators or SIMULATORS:
        row = PARTS[options.part](name, options)
        cells = (
            f"{key}: {value if isinstance(value, str) else round(value, 3)}" for key, value in row.items()
        )
        print(name, *cells, sep=", ", flush=True)
