"""The two papers' published tables, the parameters of their models, and De Mulder et al.'s protocol."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from surrogates.checks import check_count
from surrogates.metrics import ard, rmse
from surrogates.models.gp.clustered import ClusteredGP
from surrogates.models.idw import IDW
from surrogates.models.rbfn import RBFN
from surrogates.models.sg import SGRBF
from surrogates.preprocessing.validation import read_outputs
from surrogates.progress import track_progress

# Shin, Sargent and Goel, Table 1.
SHIN_TABLE_1 = pd.DataFrame(
    {
        "width": [0.50, 0.40, 0.30, 0.20, 0.15, 0.10, 0.05],
        "parameters": [7, 9, 11, 15, 17, 25, 41],
        "fitting MSE": [2.72, 1.96, 1.45, 0.76, 0.65, 0.15, 0.00],
        "test MSE": [2.66, 1.87, 1.43, 0.96, 0.90, 0.61, 0.70],
    },
    index=list("ABCDEFG"),
)
SHIN_TRAINING_RATES = np.linspace(1.1, 10, 20)
# Inferred: the printed test set includes the rate 1.0, at which the queue has no steady state.
SHIN_TEST_RATES = np.r_[1.1, np.arange(1.25, 10, 0.5), 10]

# De Mulder et al., Table I (the width and the exponent) and Table II.
DE_MULDER_TABLE_I = {
    "RBFN-1": (1, 2),
    "RBFN-2": (1, 1),
    "RBFN-3": (1, 0.5),
    "RBFN-4": (2, 2),
    "RBFN-5": (4, 2),
}
DE_MULDER_TABLE_II = pd.Series(
    [0.212, 0.293, 0.165, 0.197, 0.235, 0.190, 0.227, 0.146],
    index=["GP-closest", "GP-average", *DE_MULDER_TABLE_I, "IDW"],
    name="ARD",
)
DE_MULDER_RUN_COUNT = 10_732
DE_MULDER_CLUSTER_COUNT = 34
# The parameters of GP for their emulator, and the additional ones of ClusteredGP.
DE_MULDER_EMULATOR: dict[str, Any] = {"kernel": "rbf", "trend": "linear", "noise": 0}
DE_MULDER_CLUSTERS: dict[str, Any] = {"overlap": 0, "length_scales": "local", "scale": "range"}


def shin_models() -> dict[str, SGRBF]:
    """Metamodels A to G, unfitted."""
    return {name: SGRBF(width, fit_intercept=False) for name, width in SHIN_TABLE_1["width"].items()}


def de_mulder_models(
    n_clusters: int = DE_MULDER_CLUSTER_COUNT,
    power: float | str = 1,
    random_state: int = 0,
    scale: str | None = "range",
) -> dict[str, Any]:
    """The eight methods of Table II, unfitted.

    The networks' centres are those of the GPs' clusters, unless the cap of 500 rows splits one.
    The paper states neither its IDW's `power` nor a `scale`: "range" maps each input to [0, 1], and
    None measures distances in the raw inputs. The default `n_clusters` suits about 10,000 runs;
    `run_de_mulder_protocol` chooses it from the size of the table.
    """
    shared: dict[str, Any] = {"scale": scale, "distribution": "symmetric"}
    seeded: dict[str, Any] = shared | {"random_state": random_state}
    gp_parameters = DE_MULDER_EMULATOR | DE_MULDER_CLUSTERS | seeded
    gps = {
        f"GP-{combine}": ClusteredGP(n_clusters=n_clusters, combine=combine, **gp_parameters)
        for combine in ("closest", "average")
    }
    networks = {
        name: RBFN(n_clusters, width=width, exponent=exponent, **seeded)
        for name, (width, exponent) in DE_MULDER_TABLE_I.items()
    }
    return {**gps, **networks, "IDW": IDW(power, n_neighbors=None, **shared)}


def run_de_mulder_protocol(
    X: Any,
    y: Any,
    X_test: Any,
    y_test: Any,
    models: Mapping[str, Any] | None = None,
    *,
    n_clusters: int | None = None,
    n_seeds: int = 5,
    random_state: int = 0,
    power: float | str = 1,
    scale: str | None = "range",
) -> pd.DataFrame:
    """De Mulder et al.'s Table II on any runs: fit each method to (X, y), and score it on (X_test, y_test).

    The result has a row for each of the paper's eight methods, and then for each of `models`. `ard` is the
    median over the k-means seeds of the average relative difference, `ard_min` and `ard_max` are its
    extremes, and `rmse` is the median root mean squared error. `attrs` has `n_clusters` and `n_centers`.

    Parameters
    ----------
    models : dict
        Further estimators by name, each with `fit(X, y)` and `predict(X)`. A copy of each is fitted once,
        with its own parameters, to X and y as they are given.
    n_clusters : int or None
        The number of the GPs' clusters and of the networks' centres. By default the clusters have the
        paper's mean size of 316 distinct rows, and there are at least two. A network with so few centres
        would predict little more than the mean, so by default it keeps at least the paper's 34, or one
        for every four distinct rows if that is fewer.
    n_seeds, random_state : int
        The number of k-means seeds, and the first of them.
    power, scale
        As for `de_mulder_models`.
    """
    check_count("n_seeds", n_seeds)
    check_count("random_state", random_state, minimum=0)
    models = {} if models is None else models
    _check_models(models)
    X_test = _align_test_inputs(X, X_test)
    actual = np.concatenate([_read_output(X, y, "y"), _read_output(X_test, y_test, "y_test")])
    if actual.min() < 0 < actual.max():
        warnings.warn(
            "y and y_test have values of both signs, so the ARD divides by numbers near zero. "
            "Compare the methods by the rmse column.",
            stacklevel=2,
        )
    n_clusters, n_centers = _choose_cluster_counts(len(pd.DataFrame(X).drop_duplicates()), n_clusters)

    # The caller's models come first, so that a fault in one is reported before the slow fits.
    jobs = list(models.items())
    jobs.append(("IDW", de_mulder_models(power=power, scale=scale)["IDW"]))
    for seed in range(random_state, random_state + n_seeds):
        gps = de_mulder_models(n_clusters, random_state=seed, scale=scale)
        networks = de_mulder_models(n_centers, random_state=seed, scale=scale)
        jobs += [(name, gps[name]) for name in ("GP-closest", "GP-average")]
        jobs += [(name, networks[name]) for name in DE_MULDER_TABLE_I]
    rows = []
    for name, model in track_progress(jobs, "De Mulder's protocol"):
        try:
            fitted = clone(model, safe=False)  # leaves the caller's model as it is, and frees each fit
            fitted.fit(X, y)
            predicted = fitted.predict(X_test)
            rows.append({"method": name, "ard": ard(y_test, predicted), "rmse": rmse(y_test, predicted)})
        except Exception as error:
            error.add_note(f"Raised by the method {name!r} in run_de_mulder_protocol.")
            raise

    by_method = pd.DataFrame(rows).groupby("method", sort=False)
    table = by_method.agg(
        ard=("ard", "median"), ard_min=("ard", "min"), ard_max=("ard", "max"), rmse=("rmse", "median")
    )
    table = table.loc[[*DE_MULDER_TABLE_II.index, *models]]
    table.attrs = {"n_clusters": n_clusters, "n_centers": n_centers}
    return table


def _check_models(models: Any) -> None:
    if not isinstance(models, Mapping):
        raise TypeError(f"models must be a dict of estimators by name, not a {type(models).__name__}.")
    for name, model in models.items():
        if name in DE_MULDER_TABLE_II.index:
            raise ValueError(f"models has the name {name!r}, which is one of the paper's methods. Rename it.")
        if isinstance(model, type) or not (hasattr(model, "fit") and hasattr(model, "predict")):
            raise TypeError(f"models[{name!r}] must be an instance with fit and predict, not {model!r}.")


def _align_test_inputs(X: Any, X_test: Any) -> Any:
    """X_test with the columns of X, in their order: a caller's model may read them by position."""
    for name, table in {"X": X, "X_test": X_test}.items():
        if np.ndim(table) != 2:
            raise ValueError(
                f"{name} must have a row per run and a column per input, not shape {np.shape(table)}."
            )
    if isinstance(X, pd.DataFrame) and isinstance(X_test, pd.DataFrame):
        missing = [name for name in X if name not in X_test]
        if missing:
            raise ValueError(f"X_test lacks the columns {missing} of X.")
        return X_test[X.columns]
    if np.shape(X)[1] != np.shape(X_test)[1]:
        raise ValueError(f"X has {np.shape(X)[1]} columns, but X_test has {np.shape(X_test)[1]}.")
    return X_test


def _read_output(X: Any, y: Any, name: str) -> np.ndarray:
    """The values of a single output, with one for each row of X."""
    if np.shape(y) not in [(len(X),), (len(X), 1)]:
        raise ValueError(f"{name} must have one value for each of {len(X)} runs, not shape {np.shape(y)}.")
    try:
        return read_outputs(y, len(X), positive=False)[0][:, 0]
    except ValueError as error:
        raise ValueError(f"{name} is invalid: {error}") from None


def _choose_cluster_counts(setting_count: int, n_clusters: int | None) -> tuple[int, int]:
    """The number of the GPs' clusters and of the networks' centres, for `setting_count` distinct rows."""
    if n_clusters is not None:
        check_count("n_clusters", n_clusters, maximum=setting_count)
        return n_clusters, n_clusters
    cluster_count = max(2, round(setting_count * DE_MULDER_CLUSTER_COUNT / DE_MULDER_RUN_COUNT))
    return cluster_count, max(cluster_count, min(DE_MULDER_CLUSTER_COUNT, setting_count // 4))
