"""Coverage of 95% prediction intervals on small tables: ``python benchmarks/small_tables.py [SEED]``.

Each of 600 tables has a test function or a random one, smooth, steep, kinked or skewed, of 1 to 10 inputs.
Half are noise-free, and the others have noise of 5% or 30% of the function's sd.
"""

import sys

import numpy as np
import pandas as pd
from scipy.stats import qmc

import surrogates
from surrogates.metrics import coverage
from surrogates.simulators import functions

FUNCTION_NAMES = ["ishigami", "borehole", "branin", "hartmann6", "friedman", "piston"]


def draw_named_function(rng):
    function = getattr(functions, rng.choice(FUNCTION_NAMES))
    low, high = np.array(list(function.bounds.values())).T
    return len(low), lambda X: function(low + X * (high - low))


def draw_random_function(rng):
    """An input count, and a function of that many inputs: a network with one hidden layer of 8 units."""
    input_count = int(rng.choice([1, 2, 3, 4, 6, 10]))
    kind = rng.integers(4)
    input_scales = rng.lognormal(0, 1, input_count)
    weights = rng.normal(size=(input_count, 8)) * input_scales[:, None] / np.linalg.norm(input_scales)
    biases = rng.uniform(0, 6, 8)
    amplitudes = rng.normal(size=8)
    center = rng.random(input_count)
    candidates = [
        lambda X: np.sin(4 * X @ weights + biases) @ amplitudes,
        lambda X: np.tanh(6 * (X - center) @ weights + biases / 3 - 1) @ amplitudes,
        lambda X: np.maximum((X - center) @ weights + biases / 12 - 0.25, 0) @ amplitudes,
        lambda X: np.exp(0.7 * np.sin(2 * X @ weights + biases) @ amplitudes),
    ]
    return input_count, candidates[kind]


def main(seed="3"):
    surrogates.show_progress(False)
    rows = []
    for index in range(600):
        rng = np.random.default_rng([int(seed), index])
        draw_function = draw_random_function if index % 3 else draw_named_function
        input_count, function = draw_function(rng)
        row_count = int(rng.choice([10, 20, 40, 80, 160, 320, 640]))
        relative_noise = rng.choice([0, 0, 0.05, 0.3])
        if rng.random() < 0.5:
            X = rng.random((row_count, input_count))
        else:
            X = qmc.LatinHypercube(input_count, rng=rng).random(row_count)
        queries = rng.random((1000, input_count))
        signal_sd = function(queries).std()
        if min(function(X).std(), signal_sd) < 1e-9:
            continue
        noise_sd = relative_noise * signal_sd
        y = function(X) + noise_sd * rng.normal(size=row_count)
        actual = function(queries) + noise_sd * rng.normal(size=len(queries))
        for name in ("GP", "IDW", "RBFN", "SGRBF"):
            model = getattr(surrogates, name)().fit(X, y)
            rows.append((name, row_count, coverage(actual, *model.predict_interval(queries))))
    results = pd.DataFrame(rows, columns=["model", "runs", "coverage"])
    coverages = results.groupby(["model", "runs"])["coverage"]
    print("Mean share held", coverages.mean().unstack().round(2), sep="\n")
    print("On the worst tenth of tables, at most", coverages.quantile(0.1).unstack().round(2), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
