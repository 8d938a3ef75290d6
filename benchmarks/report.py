"""Rewrites the tables of docs/benchmarks.md, and the README's plot, from benchmarks/results.csv."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

from surrogates.plots import style

BENCHMARK_DIRECTORY = Path(__file__).parent
DOCS_DIRECTORY = BENCHMARK_DIRECTORY.parent / "docs"
LARGE_PEERS = ["GPBoost", "k-means + scikit-learn GPs"]
SMALL_PEERS = ["libKriging", "scikit-learn GP", "GPyTorch", "BoTorch", "SMT kriging"]
MARKERS = {"ClusteredGP": "*", "GPBoost": "o", "k-means + scikit-learn GPs": "s"}


def format_cell(value: object) -> str:
    return f"{value:.3g}".replace("nan", "") if isinstance(value, float) else str(value)


def format_markdown(rows: list[dict]) -> str:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join("| " + " | ".join(map(format_cell, line)) + " |" for line in lines)


def format_peer_comparison(means: pd.DataFrame, our_model: str, peers: list[str]) -> str:
    """Seconds and RMSE, and the time of the fastest and of the most accurate peer relative to ours."""
    rows = []
    for table, table_means in means.groupby("table", sort=False):
        table_means = table_means.set_index("model")
        peer_results = table_means[table_means.index.isin(peers)].dropna(subset="rmse")
        if our_model in table_means.index and len(peer_results):
            row_count = table_means.rows.iloc[0]
            split_count = table_means.splits.iloc[0]
            row = {"Table (rows, splits)": f"{table} ({row_count:,.0f}, {split_count})"}
            for name in (our_model, *peers):
                has_result = name in table_means.index and table_means.rmse[name] > 0
                row[name] = (
                    f"{table_means.seconds[name]:.3g} s, {table_means.rmse[name]:.3g}"
                    if has_result
                    else "not run"
                )
            row["Fastest peer / ours"] = peer_results.seconds.min() / table_means.seconds[our_model]
            row["Best peer / ours"] = (
                peer_results.seconds[peer_results.rmse.idxmin()] / table_means.seconds[our_model]
            )
            rows.append(row)
    ratios = pd.DataFrame(rows).iloc[:, -2:]
    geometric_means = ratios.prod() ** (1 / len(ratios))
    return format_markdown(
        [*rows, dict.fromkeys(rows[0], "") | {"Table (rows, splits)": "geometric mean", **geometric_means}]
    )


def format_by_model(means: pd.DataFrame, columns: list[str], models: list[str]) -> str:
    rows = []
    for table, table_means in means.groupby("table", sort=False):
        table_means = table_means.set_index("model").reindex(models)[columns]
        cells = {
            m: ", ".join(f"{v:.3g}" if v < 1000 else f"{v:.0f}" for v in table_means.loc[m].dropna())
            for m in models
        }
        if sum(map(bool, cells.values())) > 1:  # omit a table that has results of fewer than two models
            rows.append({"Table": table, **cells})
    return format_markdown(rows)


def plot_headline(means: pd.DataFrame) -> None:
    """The README's figure: time and error on the large tables, beside both GP peers."""
    style.use_style()
    wide = means.pivot(index="table", columns="model").dropna(subset=[("rmse", "ClusteredGP")])
    wide = wide.sort_values(("rows", "ClusteredGP"), ascending=False)
    labels = [f"{t.partition(':')[0]} ({n:,.0f} rows)" for t, n in wide["rows", "ClusteredGP"].items()]
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 2.9), sharey=True)
    for name, size in zip(["ClusteredGP", *LARGE_PEERS], (12, 6, 6), strict=True):
        left.semilogx(wide["seconds", name], labels, MARKERS[name], ms=size, label=name)
        right.semilogx(wide["rmse", name] / wide["rmse", "ClusteredGP"], labels, MARKERS[name], ms=size)
    left.set(xlabel="seconds to fit and predict, on one core", ymargin=0.1)
    right.set(xlabel="RMSE, as a multiple of ClusteredGP's")
    for ax in (left, right):
        ax.xaxis.set_major_formatter("{x:g}")
        ax.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig(DOCS_DIRECTORY / "headline.png")


if __name__ == "__main__":
    results = (
        pd.read_csv(BENCHMARK_DIRECTORY / "results.csv")
        .drop(columns="failure")
        .eval("seconds = fit_s + predict_s")
    )
    groups = results.groupby(["table", "model"], sort=False)
    means = groups.mean().assign(splits=groups.size()).reset_index().sort_values("rows", kind="stable")
    merged_means = means.replace({"model": {"ClusteredGP": "Our GP", "GP": "Our GP"}})
    other_models = ["IDW", "RBFN", "SGRBF", "SMT IDW", "RBFInterpolator", "gradient boosting"]
    tables = {
        "large": format_peer_comparison(means, "ClusteredGP", LARGE_PEERS),
        "small": format_peer_comparison(means, "GP", SMALL_PEERS),
        "simple": format_by_model(merged_means, ["seconds", "rmse"], ["Our GP", *other_models]),
        "intervals": format_by_model(
            merged_means, ["coverage", "log_density"], ["Our GP", *LARGE_PEERS, *SMALL_PEERS]
        ),
        "memory": format_by_model(merged_means, ["peak_mib"], ["Our GP", *LARGE_PEERS, *SMALL_PEERS]),
    }
    page = (DOCS_DIRECTORY / "benchmarks.md").read_text(encoding="utf-8")
    for name, table in tables.items():
        page = re.sub(f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\1{table}\n\2", page)
    (DOCS_DIRECTORY / "benchmarks.md").write_text(page, encoding="utf-8")
    plot_headline(means)
