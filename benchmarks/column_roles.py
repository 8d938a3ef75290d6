"""Does `compare` find the inputs of a plain table? Draws tables of many layouts and counts the outcomes.

    python benchmarks/column_roles.py [--tables 100] [--seed 1000] [--csv FILE ...] [DESIGN ...]

A table is "right" if exactly its inputs are selected, and "asked" if `compare` raises the error that asks for
`inputs=`. Any other selection is wrong: "cautioned" if a caution questions it, and otherwise "silent".
No model is fitted. In a file given with --csv, the last column is the target and all others are inputs.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd
from scipy import special, stats
from scipy.stats import qmc

from surrogates.study.compare.dataset import Dataset

ROW_COUNTS = [20, 30, 50, 100, 200, 500, 2000]
OUTCOMES = ["right", "asked", "cautioned", "silent"]


def draw_scattered(rng, row_count, input_count):
    return rng.random((row_count, input_count))


def draw_latin_hypercube(rng, row_count, input_count):
    return qmc.LatinHypercube(input_count, rng=rng).random(row_count)


def draw_sobol(rng, row_count, input_count):
    return qmc.Sobol(input_count, rng=rng).random_base2(int(np.ceil(np.log2(row_count))))[:row_count]


def draw_space_filling(rng, row_count, input_count):
    draw = rng.choice([draw_scattered, draw_latin_hypercube, draw_sobol])
    return draw(rng, row_count, input_count)


def draw_grid(rng, row_count, input_count):
    factor_count = min(input_count, 4)
    level_counts = max(round(row_count ** (1 / factor_count)), 2) + rng.integers(0, 2, factor_count)
    return np.array(list(product(*(np.linspace(0, 1, count) for count in level_counts))))


def draw_uneven_grid(rng, row_count, input_count):
    grid = draw_grid(rng, row_count, input_count)
    return grid ** rng.uniform(1.5, 3, grid.shape[1])


def draw_one_at_a_time(rng, row_count, input_count):
    level_count = max(row_count // input_count, 3)
    points = np.tile(rng.choice([0.2, 0.5], input_count), (input_count, level_count, 1))
    for index in range(input_count):
        points[index, :, index] = np.linspace(0, 1, level_count)
    return points.reshape(-1, input_count)


def draw_replicated(rng, row_count, input_count):
    replicate_count = rng.choice([2, 3, 5, 10])
    draw = rng.choice([draw_space_filling, draw_space_filling, draw_grid, draw_one_at_a_time])
    return draw(rng, max(row_count // replicate_count, 12), input_count).repeat(replicate_count, axis=0)


def draw_constrained(rng, row_count, input_count):
    points = rng.random((20 * row_count, input_count))
    indices = rng.permutation(input_count)[:3]
    first, second = points.T[indices[:2]]
    kind = rng.choice(["sum", "order", "budget", "conditional"])
    if kind == "conditional":
        points[:, indices[1]] = second * (1 - first)
        return points[:row_count]
    feasible = {
        "sum": first + second < 1,
        "order": first < second,
        "budget": points[:, indices].mean(1) < 0.5,
    }
    return points[feasible[kind]][:row_count]


def draw_correlated(rng, row_count, input_count):
    scores = rng.normal(size=(row_count, input_count))
    first, second = rng.permutation(input_count)[:2]
    correlation = rng.choice([0.5, 0.7, 0.9])
    innovation = np.sqrt(1 - correlation**2) * scores[:, second]
    scores[:, second] = correlation * scores[:, first] + innovation
    points = special.ndtr(scores)
    kind = rng.choice(["copula", "normal", "additive"])
    if kind == "additive":
        points[:, second] = points[:, first] + 0.3 * innovation
    return 0.5 + scores / 5 if kind == "normal" else points


def draw_log_spaced(rng, row_count, input_count):
    points = rng.choice([draw_space_filling, draw_grid])(rng, row_count, input_count)
    return np.where(rng.random(points.shape[1]) < 0.6, 1000 ** (points - 1), points)


def draw_categorical(rng, row_count, input_count):
    """Some columns get 2 to 4 levels, which `draw_table` may write as text."""
    points = draw_space_filling(rng, row_count, input_count)
    for index in rng.permutation(input_count)[: rng.integers(1, min(input_count, 4))]:
        level_count = rng.integers(2, 5)
        points[:, index] = np.floor(points[:, index] * level_count) / (level_count - 1)
    return points


DESIGNS = {
    "scattered": draw_scattered,
    "latin-hypercube": draw_latin_hypercube,
    "sobol": draw_sobol,
    "grid": draw_grid,
    "uneven-grid": draw_uneven_grid,
    "one-at-a-time": draw_one_at_a_time,
    "replicated": draw_replicated,
    "constrained": draw_constrained,
    "correlated": draw_correlated,
    "log-spaced": draw_log_spaced,
    "categorical": draw_categorical,
}


def draw_signal(rng, points):
    """A standardized random function of about two thirds of the inputs, with one interaction."""
    input_count = points.shape[1]
    weights = rng.normal(size=input_count) * (rng.random(input_count) < 0.67)
    weights[rng.integers(input_count)] = 1
    shapes = [points, points**2, np.sin(3 * points), np.sin(6 * points) / 2]
    signal = sum(weight * shapes[rng.integers(4)][:, index] for index, weight in enumerate(weights))
    signal = signal + rng.normal() * points[:, rng.permutation(input_count)[:2]].prod(axis=1)
    return stats.zscore(signal)


def draw_output(rng, points, shared_noise, kind):
    noise = rng.normal(size=len(points))
    if rng.random() < 0.3:
        noise = 0.9 * shared_noise + 0.4 * noise
    if kind == "noise":
        return rng.choice([noise, noise, np.exp(noise), rng.poisson(5, len(points))])
    latent = draw_signal(rng, points) + rng.choice([0, 0.1, 0.3, 1]) * noise
    if kind == "count":
        return rng.poisson(rng.choice([2, 20, 200]) * np.exp(latent.clip(-4, 4) / 2))
    transforms = {"linear": latent, "skewed": np.exp(latent), "share": special.expit(latent)}
    return transforms.get(kind, (latent > np.quantile(latent, rng.uniform(0.2, 0.8))).astype(int))


def draw_table(rng, design):
    """A table with the target `y`, and the names of its inputs."""
    points = DESIGNS[design](rng, rng.choice(ROW_COUNTS), rng.choice([2, 3, 4, 5, 6, 8, 12]))
    row_count, input_count = points.shape
    inputs = pd.DataFrame(points * 10.0 ** rng.integers(-2, 3, input_count)).add_prefix("p")
    for name in inputs:
        if design == "categorical" and inputs[name].nunique() <= 4 and rng.random() < 0.7:
            inputs[name] = inputs[name].map("level {:g}".format)

    shared_noise = rng.normal(size=row_count)
    output_count = rng.choice([1, 2, 3, 5, 10, 20, 40])
    kinds = rng.choice(["linear", "linear", "skewed", "share", "count", "binary", "noise"], output_count)
    target_index = rng.integers(output_count)
    kinds[target_index] = rng.choice(["linear", "skewed", "count"])
    outputs = pd.DataFrame(np.column_stack([draw_output(rng, points, shared_noise, kind) for kind in kinds]))
    outputs = outputs.add_prefix("q").rename(columns={f"q{target_index}": "y"})

    blocks = [inputs, outputs] if rng.random() < 0.85 else [outputs, inputs]
    if rng.random() < 0.4:
        seeds = rng.choice([np.arange(row_count), rng.integers(2**31, size=row_count)])
        blocks.insert(rng.integers(3), pd.Series(seeds, name=rng.choice(["seed", "random_seed"])))
    if rng.random() < 0.4:
        blocks.insert(0, pd.Series(np.arange(1, row_count + 1), name=rng.choice(["run", "id", "case"])))
    table = pd.concat(blocks, axis=1)
    if rng.random() < 0.2:
        table = table.sample(frac=rng.choice([0.95, 1]), random_state=rng)  # shuffled, and some runs lost
    return table, list(inputs)


def classify_outcome(table, target, expected_inputs):
    try:
        data = Dataset(table, target, None, (), None, None)
    except ValueError as error:
        if "inputs=" not in str(error):
            raise
        return "asked"
    if list(data.X) == expected_inputs:
        return "right"
    return "cautioned" if any("inputs=" in caution for caution in data.cautions) else "silent"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("designs", nargs="*", metavar="DESIGN", help=", ".join(DESIGNS))
    parser.add_argument("--tables", type=int, default=100, help="of each design")
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--csv", nargs="+", default=[], metavar="FILE")
    args = parser.parse_args()
    for path in args.csv:
        table = pd.read_csv(path)
        print(f"{path}: {classify_outcome(table, table.columns[-1], list(table)[:-1])}")
    records = []
    for design, index in product(args.designs or DESIGNS, range(args.tables)):
        table, inputs = draw_table(
            np.random.default_rng([args.seed, index, list(DESIGNS).index(design)]), design
        )
        records.append((design, len(table), classify_outcome(table, "y", inputs)))
    if not records:
        return
    results = pd.DataFrame(records, columns=["design", "rows", "outcome"])
    sizes = pd.cut(results["rows"], [0, 40, 150, np.inf], labels=["to 40", "41 to 150", "over 150"])
    for key in (results["design"], sizes):
        counts = pd.crosstab(key, results["outcome"], margins=True)
        print(counts.reindex(columns=[*OUTCOMES, "All"], fill_value=0), end="\n\n")


if __name__ == "__main__":
    main()
