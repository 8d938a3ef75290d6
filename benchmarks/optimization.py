"""`suggest` as an optimiser: ``python benchmarks/optimization.py [--seeds 10] [--steps 20] [PART ...]``."""

import argparse
import shelve
import time
import warnings
from collections import defaultdict
from contextlib import nullcontext

import numpy as np
import pandas as pd
import torch
from scipy import stats
from scipy.optimize import NonlinearConstraint, differential_evolution

from surrogates import GP, design, show_progress, simulate, suggest
from surrogates.simulators import mm1_queue, sojourn_time
from surrogates.simulators.functions import branin

MIN_REGRET = 1e-6  # a floor, so that one near-zero regret does not dominate a geometric mean


def generate_problems():
    """BoTorch's own test functions, on the unit cube, each with its first known optimum."""
    from botorch import test_functions

    for function in (
        test_functions.Branin(),
        test_functions.SixHumpCamel(),
        test_functions.Hartmann(3),
        test_functions.Rosenbrock(3),
        test_functions.Ackley(4),
        test_functions.Hartmann(6),
    ):
        low, high = function.bounds.numpy()

        def evaluate_objective(points, function=function, low=low, high=high):
            return function(
                torch.as_tensor(low + (high - low) * np.clip(points, 0, 1)).clamp(*function.bounds)
            ).numpy()

        yield (
            f"{type(function).__name__} {function.dim}",
            evaluate_objective,
            (function.optimizers[0].numpy() - low) / (high - low),
        )


def compute_cost(points):
    return points.mean(axis=-1) + 0.1 * np.sin(5 * points[..., 0])


def suggest_with_surrogates(X, y, limit, seed):
    bounds = dict.fromkeys(X, (0, 1))
    outputs = pd.DataFrame({"y": y})
    if limit is not None:
        outputs["cost"] = compute_cost(X.to_numpy())
    constraints = None if limit is None else {"cost": (None, limit)}
    model = GP().fit(X, outputs)
    return suggest(model, bounds, 1, goal="minimize", output="y", constraints=constraints, seed=seed)


def suggest_with_botorch(X, y, limit, seed):
    """The loop of BoTorch's introduction: its default GP, and the log of the expected improvement."""
    from botorch.acquisition import analytic
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    torch.manual_seed(seed + len(X))
    x = X.to_numpy()
    outputs = -y[:, None] if limit is None else np.c_[-y, compute_cost(x)]
    model = SingleTaskGP(torch.tensor(x), torch.tensor(outputs))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    if limit is None:
        acquisition = analytic.LogExpectedImprovement(model, -y.min())
    else:
        best = np.min(y[compute_cost(x) <= limit], initial=y.max())
        acquisition = analytic.LogConstrainedExpectedImprovement(model, -best, 0, {1: (None, limit)})
    unit_bounds = torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, x.shape[1])
    candidate, _ = optimize_acqf(acquisition, unit_bounds, 1, num_restarts=10, raw_samples=512)
    return pd.DataFrame(candidate, columns=X.columns)


def run_optimization(method, function, n_inputs, limit, seed, steps):
    """The best feasible value after 2d + 2 random runs and `steps` chosen ones, and CPU seconds a step."""
    X = design({f"x{j}": (0, 1) for j in range(n_inputs)}, 2 * n_inputs + 2, "random", seed=seed)
    start = time.process_time()
    for _ in range(steps):
        X = pd.concat([X, method(X, function(X.to_numpy()), limit, seed)], ignore_index=True)
    y = function(X.to_numpy())
    is_feasible = limit is None or compute_cost(X.to_numpy()) <= limit
    return np.where(is_feasible, y, y.max()).min(), (time.process_time() - start) / steps


def measure_regret(options):
    """Geometric mean regret, the seeds on which ours is lower, and CPU seconds a step.

    The constraint is a second output, with a limit that the optimum exceeds by 0.1.
    """
    seeds = range(options.first, options.first + options.seeds)
    with shelve.open(options.cache) if options.cache else nullcontext({}) as botorch_cache:
        for name, function, optimum in generate_problems():
            for limit in (None, compute_cost(optimum) - 0.1):
                minimum = (
                    function(optimum)
                    if limit is None
                    else find_constrained_minimum(function, len(optimum), limit)
                )
                results = []
                for seed in seeds:
                    arguments = function, len(optimum), limit, seed, options.steps
                    key = f"{name} {limit is not None} {seed} {options.steps}"
                    if key not in botorch_cache:
                        botorch_cache[key] = run_optimization(suggest_with_botorch, *arguments)
                    results.append(
                        [run_optimization(suggest_with_surrogates, *arguments), botorch_cache[key]]
                    )
                best, seconds = np.transpose(results, (2, 1, 0))
                regrets = np.maximum(best - minimum, MIN_REGRET)
                yield (
                    {"function": name, "constraint": limit is not None}
                    | dict(zip(["ours", "botorch"], stats.gmean(regrets, axis=1), strict=True))
                    | {"wins": int(np.sum(regrets[0] < regrets[1]))}
                    | dict(zip(["ours s", "botorch s"], seconds.mean(axis=1), strict=True))
                )


def find_constrained_minimum(function, n_inputs, limit):
    constraint = NonlinearConstraint(lambda x: compute_cost(x.T)[None], -np.inf, limit)
    solver_options = {
        "constraints": constraint,
        "vectorized": True,
        "updating": "deferred",
        "tol": 1e-9,
        "polish": False,
    }
    return min(
        differential_evolution(lambda x: function(x.T), [(0, 1)] * n_inputs, rng=seed, **solver_options).fun
        for seed in range(3)
    )


def simulate_failing_corner(x1, x2):
    """Branin's function. The failure region contains one of its three minima."""
    if x1 > 5 and x2 < 7.5:
        raise RuntimeError("diverged")
    return {"y": branin([[x1, x2]])[0]}


def simulate_failing_slab(**x):
    """The output decreases up to the boundary of the failure region."""
    if x["x0"] > 5 / 6:
        raise RuntimeError("diverged")
    return {"y": sum((value - 0.3) ** 2 for value in x.values()) - 2 * x["x0"]}


def measure_failure_rate(simulator, bounds, goal, pass_tried, seed):
    runs = simulate(simulator, design(bounds, 16, seed=seed))
    for _ in range(8):
        successful = runs.dropna(subset="y")
        model = GP().fit(successful[list(bounds)], successful["y"])
        batch = suggest(model, bounds, 4, goal=goal, tried=runs if pass_tried else None, seed=seed)
        runs = simulate(simulator, pd.concat([runs[list(bounds)], batch], ignore_index=True))
    return runs["y"][16:].isna().mean()


def measure_failures(options):
    """The share of suggested runs that fail, in 8 batches of 4 after 16 runs, if a sixth of the box fails."""

    cases = {
        "corner": (simulate_failing_corner, branin.bounds),
        "slab": (simulate_failing_slab, {f"x{j}": (0, 1) for j in range(5)}),
    }
    seeds = range(options.first, options.first + options.seeds)
    for name, (simulator, bounds) in cases.items():
        for goal in ("explore", "minimize"):
            row = {"simulator": name, "goal": goal}
            for label, pass_tried in {"with tried": True, "without": False}.items():
                rates = [measure_failure_rate(simulator, bounds, goal, pass_tried, seed) for seed in seeds]
                row[label] = np.mean(rates)
            yield row


def measure_constraints(options):
    """The share of suggested runs whose true mean meets two-sided limits, on 64 noisy runs of a queue."""
    bounds = {"service_rate": (1.3, 3)}
    low, high = 0.9, 1.1
    limits = {"sojourn_time": (low, high)}
    is_met = defaultdict(list)
    for seed in range(options.first, options.first + options.seeds):
        runs = simulate(mm1_queue, design(bounds, 64, seed=seed), seed=seed)
        for transform in (None, "log"):
            model = GP(output_transform=transform).fit(runs[list(bounds)], runs[["sojourn_time"]])
            for feasibility in (0.5, 0.9, 0.99):
                batch = suggest(
                    model, bounds, 1, goal="minimize", constraints=limits, feasibility=feasibility
                )
                is_met[transform, feasibility].append(low <= sojourn_time(batch["service_rate"])[0] <= high)
    for (transform, feasibility), values in is_met.items():
        yield {
            "transform": transform,
            "feasibility": feasibility,
            "first run meets the limits": np.mean(values),
        }


PARTS = {"regret": measure_regret, "failures": measure_failures, "constraints": measure_constraints}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cache", help="a file that caches BoTorch's results")
    options = parser.parse_args()
    show_progress(False)
    warnings.simplefilter("ignore")
    for part in [PARTS[name] for name in options.parts or PARTS]:
        print(f"\n{part.__doc__}")
        for row in part(options):  # printed one at a time, since each takes minutes
            print(
                *(
                    f"{key}: {value:.3g}" if isinstance(value, float) else f"{key}: {value}"
                    for key, value in row.items()
                ),
                sep=", ",
                flush=True,
            )
