"""Checks the errors and intervals that `compare` reports against new runs, on clean and irregular tables.

    python benchmarks/trust.py [--tables 4] [--seed 1000] [KIND ...]

Each kind is a function of a random generator. It returns a table with the output `y`, and test runs that
are uniform over the input bounds, with new seeds. Their column `mean`, if present, is the noise-free output.
"""

import argparse
import time
from itertools import product

import numpy as np
import pandas as pd
from sklearn.base import clone

from surrogates import compare, design, metrics, simulate
from surrogates.study.compare.candidates import collect_models

ROW_COUNT = 80
TEST_ROW_COUNT = 1000
INPUT_NAMES = "abcdefghijkl"
FUNCTIONS = {  # each function's input count and formula
    "smooth": (3, lambda x: np.sin(3 * x.a) + 2 * x.b**2 + x.a * x.c),
    "plane": (3, lambda x: 3 * x.a - x.b),
    "tipping": (4, lambda x: np.tanh(8 * (x.a * x.b - 0.3)) + x.c),
    "friedman": (6, lambda x: 2 * np.sin(np.pi * x.a * x.b) + 4 * (x.c - 0.5) ** 2 + 2 * x.d + x.e),
}
evaluate_smooth = FUNCTIONS["smooth"][1]


def make_frame(x):
    return pd.DataFrame(x, columns=list(INPUT_NAMES[: np.shape(x)[1]]))


def draw_uniform(rng, row_count=ROW_COUNT, input_count=3):
    return make_frame(rng.random((row_count, input_count)))


def draw_design(rng, row_count=ROW_COUNT, input_count=3, **options):
    bounds = dict.fromkeys(INPUT_NAMES[:input_count], (0, 1))
    return design(bounds, row_count, seed=int(rng.integers(10**6)), **options)


def add_output(X, rng, noise=0.1, function=evaluate_smooth):
    return X.assign(y=function(X) + rng.normal(0, noise, len(X)))


def draw_train_and_test(X, rng, noise=0.1, function=evaluate_smooth):
    test_runs = add_output(draw_uniform(rng, TEST_ROW_COUNT, X.shape[1]), rng, noise, function)
    return add_output(X, rng, noise, function), test_runs.assign(mean=function(test_runs))


def make_clean_sampler(function_name, noise):
    """A default or random design, with a noise sd of `noise` times the signal's sd."""

    def draw_tables(rng):
        input_count, function = FUNCTIONS[function_name]
        row_count = int(rng.choice([60, 100, 150]))
        X = draw_design(rng, row_count, input_count, method=rng.choice(["auto", "random"]))
        signal_sd = function(draw_uniform(rng, TEST_ROW_COUNT, input_count)).std()
        return draw_train_and_test(X, rng, noise * signal_sd, function)

    return draw_tables


def add_counts(X, rng):
    sick = rng.binomial(50, evaluate_smooth(X) / 4)
    return X.assign(sick=sick, y=sick / 50)


def draw_simulate_table(rng):
    def simulate_run(a, b, c, seed):
        noise = np.random.default_rng(seed).normal(0, 0.3)
        return {"luck": noise, "y": np.sin(3 * a) + 2 * b**2 + a * c + noise}

    table = simulate(simulate_run, draw_design(rng))
    table.attrs = {}  # as after a round trip through a CSV file
    return table, add_output(draw_uniform(rng, TEST_ROW_COUNT), rng, 0.3)


def draw_behaviorspace(rng):
    table = add_counts(draw_uniform(rng).assign(**{"[step]": 100}), rng)
    table.insert(0, "[run number]", np.arange(ROW_COUNT) % (ROW_COUNT // 2) + 1)  # two experiments, stacked
    return table, add_counts(draw_uniform(rng, TEST_ROW_COUNT), rng)


def draw_responses(rng):
    table, test_runs = draw_train_and_test(draw_design(rng), rng)
    table.insert(0, "%eval_id", range(1, ROW_COUNT + 1))
    table.insert(4, "response_fn_1", np.exp(table.y) + table.b)
    return table, test_runs


def make_step_sampler(run_column):
    def draw_tables(rng, run_count=30):
        starts = draw_uniform(rng, run_count).assign(
            offset=rng.normal(0, 0.5, run_count), **{run_column: range(run_count)}
        )
        table = starts.merge(pd.DataFrame({"tick": range(6)}), how="cross")
        table = add_output(table, rng, 0.05, lambda x: evaluate_smooth(x) + 0.2 * x.tick + x.offset)
        return table[[run_column, "a", "b", "c", "tick", "y"]]

    return lambda rng: (draw_tables(rng).drop(columns="none", errors="ignore"), draw_tables(rng, 200))


def draw_near_duplicates(rng):
    table, test_runs = draw_train_and_test(draw_uniform(rng, 40), rng, 0.3)
    return pd.concat([table, table.round(6)], ignore_index=True), test_runs


def draw_row_counter(rng):
    table, test_runs = draw_train_and_test(draw_uniform(rng), rng)
    table.insert(0, "input record", range(ROW_COUNT))
    return table, test_runs


def draw_one_at_a_time(rng):
    x = np.full((45, 3), 0.5)
    for j in range(3):
        x[15 * j : 15 * j + 15, j] = np.linspace(0, 1, 15)
    return draw_train_and_test(make_frame(x), rng, 0.02)


def draw_random_walk(rng):
    x = 0.5 + np.cumsum(rng.normal(0, 0.03, (ROW_COUNT, 3)), axis=0)
    return draw_train_and_test(make_frame(1 - np.abs(1 - np.abs(x))), rng, 0.02)


def draw_clusters(rng):
    centers = rng.uniform(0.15, 0.85, (4, 3))
    x = centers[rng.integers(4, size=ROW_COUNT)] + rng.normal(0, 0.04, (ROW_COUNT, 3))
    return draw_train_and_test(make_frame(x), rng, 0.02)


def draw_ishigami(rng):
    def evaluate_ishigami(x):
        a, b, c = (np.pi * (2 * x[name] - 1) for name in "abc")
        return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)

    return draw_train_and_test(draw_design(rng, 200, 12), rng, 0.1, evaluate_ishigami)


def draw_log_inputs(rng):
    tables = draw_train_and_test(draw_uniform(rng), rng, 0.02)
    return tuple(table.assign(a=10 ** (6 * table.a), b=10 ** (6 * table.b)) for table in tables)


def draw_log_output(rng):
    tables = draw_train_and_test(draw_uniform(rng), rng, 0.03)
    return tuple(table[["a", "b", "c"]].assign(y=np.exp(6 * table.y)) for table in tables)


def draw_few_settings(rng):
    x = np.vstack([rng.uniform(0, 0.3, (15, 3)), rng.uniform(0.7, 1, (3, 3))])
    return draw_train_and_test(
        make_frame(x.repeat(30, axis=0)), rng, 0.3, lambda x: evaluate_smooth(x) + 3 * np.sin(12 * x.a * x.b)
    )


def make_seed_sampler(seed_count, site_count, replicate_count):
    def draw_tables(rng):
        X = make_frame(rng.random((site_count, 3)).repeat(replicate_count, axis=0))
        X["seed"] = np.arange(len(X)) % seed_count
        seed_offsets = rng.normal(0, 0.4, seed_count)
        table = add_output(X, rng, 0.1, lambda x: evaluate_smooth(x) + seed_offsets[x.seed])
        return table, add_output(draw_uniform(rng, TEST_ROW_COUNT), rng, np.hypot(0.4, 0.1))

    return draw_tables


def make_failure_sampler(code, share):
    def draw_tables(rng):
        table, test_runs = draw_train_and_test(draw_uniform(rng, 150), rng)
        table.loc[rng.permutation(150)[: round(150 * share)], "y"] = code
        return table, test_runs

    return draw_tables


CLEAN_KINDS = {
    f"{function}-{noise:g}": make_clean_sampler(function, noise)
    for function, noise in product(FUNCTIONS, (0.1, 0.5, 1))
}
DESIGN_KINDS = {
    "grid-3^4": lambda rng: draw_train_and_test(draw_design(rng, 81, 4, method="grid"), rng, 0.01),
    "grid-2^5": lambda rng: draw_train_and_test(draw_design(rng, 32, 5, method="grid"), rng, 0.01),
    "one-at-a-time": draw_one_at_a_time,
    "shares": lambda rng: draw_train_and_test(make_frame(rng.dirichlet([1, 1, 1], ROW_COUNT)), rng, 0.02),
    "clusters": draw_clusters,
    "chain": draw_random_walk,
    "near-copies": draw_near_duplicates,
    "few-settings": draw_few_settings,
    "log-inputs": draw_log_inputs,
    "12-inputs": draw_ishigami,
}
OTHER_KINDS = {
    "own-file": draw_simulate_table,
    "behaviorspace": draw_behaviorspace,
    "count-and-share": lambda rng: (
        add_counts(draw_design(rng), rng),
        add_counts(draw_uniform(rng, TEST_ROW_COUNT), rng),
    ),
    "responses": draw_responses,
    "steps": make_step_sampler("run"),
    "steps-unlabelled": make_step_sampler("none"),
    "counter": draw_row_counter,
    "log-output": draw_log_output,
    "one-seed": make_seed_sampler(1, ROW_COUNT, 1),
    "3-seeds": make_seed_sampler(3, 40, 3),
    "20-seeds": make_seed_sampler(20, 100, 1),
    "one-code": make_failure_sampler(-999, 1 / 150),
    "many-codes": make_failure_sampler(-1, 0.29),
}
KINDS = CLEAN_KINDS | DESIGN_KINDS | OTHER_KINDS


def measure_table(kind, rng):
    table, test_runs = KINDS[kind](rng)
    try:
        # With only a target name, these designs raise the error that asks for `inputs=`.
        result = compare(table.drop(columns="y"), table.y) if kind in DESIGN_KINDS else compare(table, "y")
    except ValueError as error:
        if "inputs=" not in str(error):
            raise
        return {"holds": True, "caution": True}  # compare asked for `inputs=` and reported no error estimate
    X = table[result.inputs]
    X_test = test_runs[result.inputs]
    choice = result.table.set_index("model").query("best").iloc[0]
    # For an output that spans orders of magnitude, the verdict reports the RMSE of its logarithm.
    transform, reported_rmse = (
        (np.log, choice.log_rmse) if choice.log_rmse >= 0 else (np.asarray, choice.rmse)
    )
    ratio = metrics.rmse(transform(test_runs.y), transform(result.best.predict(X_test))) / reported_rmse
    caution = bool(result.cautions)
    row = {"ratio": ratio, "caution": caution, "holds": caution or 1 / 1.5 < ratio < 1.5}
    if kind not in OTHER_KINDS:
        errors = {}
        for name, model in collect_models(None, ()).items():
            (forecast,) = clone(model).fit(X, table.y).forecast(X_test)
            errors[name] = metrics.rmse(test_runs["mean"], forecast.mean)
            row[name] = metrics.coverage(test_runs.y, *forecast.interval(0.95))
        row["regret"] = errors[choice.name] / min(errors.values())
    return row


def compute_geometric_mean(x):
    return np.exp(np.log(x).mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--tables", type=int, default=4, help="of each kind")
    parser.add_argument("--seed", type=int, default=1000)
    args = parser.parse_args()
    models = list(collect_models(None, ()))
    rows = [
        {
            "kind": kind,
            **measure_table(kind, np.random.default_rng([args.seed, index, list(KINDS).index(kind)])),
        }
        for kind, index in product(args.kinds or KINDS, range(args.tables))
    ]
    results = pd.DataFrame(rows, columns=["kind", "holds", "caution", "ratio", "regret", *models])
    aggregations = dict.fromkeys(["holds", "caution"], "mean") | dict.fromkeys(
        ["ratio", "regret"], compute_geometric_mean
    )
    by_kind = results.groupby("kind", sort=False).agg(aggregations | dict.fromkeys(models, "mean"))
    print("ratio: new runs' RMSE over the reported one. Under each model: the share inside its 95% interval.")
    print(by_kind.to_string(float_format="{:.2f}".format, na_rep=""), end="\n\n")
    clean_results = results[results.kind.isin(CLEAN_KINDS)]
    coverages = by_kind[models].stack().dropna()
    pass_rate = results.holds.mean()
    print(f"RMSE within a factor of 1.5, or a caution: {pass_rate:.1%} of {len(results)} tables")
    if len(coverages):
        pass_count = (coverages >= 0.9).sum()
        print(
            f"Intervals that hold 90%: {pass_count} of {len(coverages)} pairs of kind and model; "
            f"the lowest is {coverages.min():.0%}, {coverages.idxmin()}"
        )
    if len(clean_results):
        regret = compute_geometric_mean(clean_results.regret)
        print(f"Choice's error over the best entrant's, on clean tables: {regret:.3f}")
        print(f"Cautions on clean tables: {clean_results.caution.sum()} of {len(clean_results)}")
    print(f"{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
