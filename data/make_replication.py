"""Score De Mulder et al.'s methods over many k-means seeds.

Usage: ``python data/make_replication.py OUTPUT_DIRECTORY``. It uses the shipped fertility runs.
Notebook 5 shows the table, and recomputes one seed.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from surrogates import GP, load_fertility, papers
from surrogates.metrics import ard

SCALES = {"scaled": "range", "raw": None}

train, test = load_fertility()
X = train.iloc[:, :5].to_numpy()
X_test = test.iloc[:, :5].to_numpy()
y = train["cohort_fertility"].to_numpy()
y_test = test["cohort_fertility"].to_numpy()


def predict_separate_gps(centers: np.ndarray, scale: str | None) -> dict[str, np.ndarray]:
    """Both GP methods from a plain `GP` per cluster, each fitted and scaled on its own runs only."""
    input_scale = np.ptp(X, axis=0) if scale else 1
    labels = cdist(X / input_scale, centers / input_scale).argmin(axis=1)
    masks = [labels == j for j in range(len(centers))]
    experts = [GP(**papers.DE_MULDER_EMULATOR).fit(X[mask], y[mask]) for mask in masks]
    predictions = np.column_stack([expert.predict(X_test) for expert in experts])
    distances = cdist(X_test / input_scale, centers / input_scale)
    return {
        "GP-closest, separate fits": predictions[np.arange(len(X_test)), distances.argmin(axis=1)],
        "GP-average, separate fits": np.average(predictions, axis=1, weights=1 / distances),
    }


def score_methods(scale: str | None, seed: int) -> dict[str, float]:
    """The ARD of the paper's eight methods, of IDW with a tuned power, and of the separately fitted GPs."""
    models = papers.de_mulder_models(power="auto", random_state=seed, scale=scale)
    table = papers.run_de_mulder_protocol(
        X, y, X_test, y_test, {"IDW, tuned power": models["IDW"]}, n_seeds=1, random_state=seed, scale=scale
    )
    separate = predict_separate_gps(models["GP-closest"].fit(X, y).centers_, scale)
    return table["ard"].to_dict() | {name: ard(y_test, predicted) for name, predicted in separate.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument(
        "--seeds", type=int, default=10, help="the number of seeds, starting at 0 (default: 10)"
    )
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    path = options.output_directory / "de_mulder_replication.csv"
    rows = []
    for seed in range(options.seeds):
        for inputs, scale in SCALES.items():
            rows.append({"inputs": inputs, "seed": seed} | score_methods(scale, seed))
        pd.DataFrame(rows).round(4).to_csv(path, index=False)
