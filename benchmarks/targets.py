"""Measurements that are not a fit on a split: ``python benchmarks/targets.py PART``.

latency      single and bulk predictions on the fertility runs, and IDW beside SMT's
scaling      MODEL on 100,000 and 1,000,000 rows of a noisy function of five inputs
devices      ClusteredGP on a GPU and on the CPU, on such tables of ROWS [ROWS ...]
memory       MODEL's peak memory on the fertility runs and QUERIES queries
meuse FILE   IDW beside gstat's published values, on the Meuse table of R's package sp
"""

import sys
import time

import numpy as np
import pandas as pd
from run import get_peak_mib, load_split

import surrogates
from surrogates import IDW, ClusteredGP
from surrogates.metrics import coverage, rmse


def time_call(function, repeats=1):
    """The median wall time of `function`, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return np.median(times)


def load_fertility_problem(n_queries):
    train = load_split("fertility", 0)[0]
    X = train[:, :-1].copy()
    y = train[:, -1].copy()
    return X, y, np.random.default_rng(0).uniform(X.min(0), X.max(0), (n_queries, 5))


def measure_latency():
    from smt.surrogate_models import IDW as SmtIDW

    X, y, queries = load_fertility_problem(100_000)
    model = ClusteredGP().fit(X, y)
    elapsed = time_call(lambda: model.predict(queries[:1]), 200)
    print(f"ClusteredGP, one mean: {1e3 * elapsed:.2f} ms")
    elapsed = time_call(lambda: model.predict(queries[:1], return_std=True), 200)
    print(f"ClusteredGP, one mean and sd: {1e3 * elapsed:.2f} ms")
    elapsed = time_call(lambda: model.predict(queries), 3)
    print(f"ClusteredGP, 100,000 means: {elapsed:.2f} s")
    elapsed = time_call(lambda: model.predict(queries, return_std=True))
    print(f"ClusteredGP, 100,000 means and sds: {elapsed:.2f} s")

    idw = IDW(2.5, scale=None, n_neighbors=None).fit(X, y)
    smt_idw = SmtIDW(p=2.5, print_global=False)
    smt_idw.set_training_values(X, y)
    smt_idw.train()
    np.testing.assert_allclose(idw.predict(queries[:100]), smt_idw.predict_values(queries[:100])[:, 0])
    elapsed = time_call(lambda: idw.predict(queries[:20_000]), 3)
    smt_elapsed = time_call(lambda: smt_idw.predict_values(queries[:20_000]))
    ratio = smt_elapsed / elapsed
    print(f"IDW, 20,000 queries at power 2.5: {elapsed:.2f} s; SMT {smt_elapsed:.2f} s; ratio {ratio:.1f}")


def compute_true_mean(X):
    return np.sin(9 * X[:, 0] * X[:, 1]) + np.abs(X[:, 2] - X[:, 3]) + np.exp(-20 * (X[:, 4] - X[:, 0]) ** 2)


def measure_scaling(name="ClusteredGP"):
    rng = np.random.default_rng(0)
    queries = rng.random((2000, 5))
    for row_count in (100_000, 1_000_000):
        X = rng.random((row_count, 5))
        model = getattr(surrogates, name)()
        y = compute_true_mean(X) + 0.02 * rng.normal(size=row_count)
        actual = compute_true_mean(queries) + 0.02 * rng.normal(size=len(queries))
        fit_seconds = time_call(lambda: model.fit(X, y))  # noqa: B023
        predict_seconds = time_call(lambda: model.predict(queries))  # noqa: B023
        error = rmse(compute_true_mean(queries), model.predict(queries))
        covered = coverage(actual[:500], *model.predict_interval(queries[:500]))
        print(
            f"{name}, {row_count:,} rows: fit {fit_seconds:.1f} s, 2,000 means {predict_seconds:.2f} s, "
            f"RMSE against the truth {error:.4f}, coverage {covered:.3f}, peak {get_peak_mib():.0f} MiB"
        )


def compare_devices(*row_counts):
    rng = np.random.default_rng(0)
    queries = rng.random((2000, 5))
    for row_count in map(int, ["5000", *row_counts]):  # the first loads CUDA's libraries
        X = rng.random((row_count, 5))
        y = compute_true_mean(X) + 0.02 * rng.normal(size=row_count)
        means = []
        for device in "cuda", "cpu":
            start = time.perf_counter()
            means.append(ClusteredGP(device=device).fit(X, y).predict(queries, return_std=True)[0])
            elapsed = time.perf_counter() - start
            error = rmse(compute_true_mean(queries), means[-1])
            print(f"{row_count:,} rows, {device}: {elapsed:.1f} s, RMSE against the truth {error:.5f}")
        print(f"{row_count:,} rows: RMS difference between the devices {rmse(*means):.2g}")


def measure_memory(name="ClusteredGP", n_queries="1000000"):
    X, y, queries = load_fertility_problem(int(n_queries))
    model = getattr(surrogates, name)()
    fit_seconds = time_call(lambda: model.fit(X, y))
    mean_seconds = time_call(lambda: model.predict(queries))
    sd_seconds = time_call(lambda: model.predict(queries[: len(queries) // 10], return_std=True))
    print(
        f"{name}: fit {fit_seconds:.1f} s, {len(queries):,} means {mean_seconds:.1f} s, "
        f"a tenth with sds {sd_seconds:.1f} s"
    )
    print(f"{name}: peak {get_peak_mib():.0f} MiB")


def compare_with_gstat(path):
    table = pd.read_csv(path)
    gstat = pd.DataFrame(
        [
            (181180, 333740, 633.6864), (181140, 333700, 712.5450), (181180, 333700, 654.1617),
            (181220, 333700, 604.4422), (181100, 333660, 857.2558), (181140, 333660, 755.5061),
        ],
        columns=["x", "y", "gstat"],
    )  # fmt: skip
    gstat["ours"] = IDW(2, scale=None, n_neighbors=None).fit(table[["x", "y"]], table["zinc"]).predict(gstat)
    print(gstat.round(4))
    np.testing.assert_allclose(gstat["ours"], gstat["gstat"], rtol=0, atol=5e-5)


if __name__ == "__main__":
    parts = {
        "latency": measure_latency,
        "scaling": measure_scaling,
        "devices": compare_devices,
        "memory": measure_memory,
        "meuse": compare_with_gstat,
    }
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    surrogates.show_progress(False)
    parts[sys.argv[1]](*sys.argv[2:])
