"""Write the model files that guard the format, and their predictions. Run it once for each version."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from surrogates import ClusteredGP, Curves, save
from surrogates.io.model_files import CLASSES, VERSION
from surrogates.models.multi_output import MultiOutput

if __name__ == "__main__":
    output_directory = Path(__file__).parent / f"version{VERSION}"
    output_directory.mkdir()  # fails if the version has files. Those of version 1 are beside this script.
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"rate": rng.random(24), "policy": ["low", "high"] * 12})
    y = (np.sin(4 * X["rate"]) + (X["policy"] == "low") + rng.normal(0, 0.1, 24)).rename("cost")
    models = {name: cls().fit(X, y) for name, cls in CLASSES.items()}
    models["ClusteredGP"] = ClusteredGP(n_clusters=2, overlap=16).fit(X, y)
    # Named after the metadata key `per_output`, as in the earlier versions.
    models["PerOutput"] = MultiOutput({"a": models["Linear"], "b": models["IDW"]}).fit(X, np.c_[y, -y])
    walks = rng.poisson(5 * X[["rate"]], (24, 4)).cumsum(1)
    for method in "components", "transitions":
        models[f"Curves_{method}"] = Curves(models["Linear"], method=method).fit(X, walks)
    queries = {"rate": [0.1, 0.55, 1.5], "policy": ["low", "high", "low"]}
    expected = {}
    for name, model in models.items():
        save(model, output_directory / f"{name}.npz")
        expected[name] = np.array(model.predict(pd.DataFrame(queries), return_std=True)).tolist()
    (output_directory / "expected.json").write_text(
        json.dumps({"inputs": queries, "mean_and_sd": expected}) + "\n"
    )
