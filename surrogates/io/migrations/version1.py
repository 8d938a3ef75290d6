"""Turns the state in a model file of version 1 into that of version 2.

Version 1 held a tree of the library's own classes, each as {"record": its name, "fields": {...}}.
"""

from typing import Any

import torch

from surrogates.preprocessing.encoding import Column, Inputs
from surrogates.preprocessing.region import Region
from surrogates.serialization import Arrays, State, from_arrays, to_arrays


def upgrade(arrays: Arrays) -> Arrays:
    models = _unwrap_records(from_arrays(arrays | {"state": arrays["layout"]}, torch.device("cpu")))
    for model in models:
        columns = [Column(**column) for column in model["inputs"]["columns"]]
        inputs = Inputs(columns, model["inputs"]["named"])
        model["region"] = Region.from_settings(inputs, model["x"].numpy())
    outputs = [_convert_output(output, model) for model in models for output in model["outputs"]]
    return to_arrays({"outputs": outputs, "vector": models[0]["flat"]})


def _unwrap_records(node: Any) -> Any:
    if isinstance(node, dict):
        return {name: _unwrap_records(value) for name, value in node["fields"].items()}
    return list(map(_unwrap_records, node)) if isinstance(node, list) else node


def _convert_output(output: State, model: State) -> State:
    surface, errors = output["surface"], output["calibration"]
    if errors:
        errors["factor"], errors["output_variance"] = errors.pop("spread"), errors.pop("variance")
    return {
        "name": output["name"],
        "inputs": model["inputs"],
        "sites": model["x"],
        "log": model["log"],
        "replicate_variance": output["replicate_variance"],
        "region": model["region"],
        "surface": _convert_committee(surface) if "experts" in surface else surface,
        "errors": errors,
    }


def _convert_committee(old: State) -> State:
    """Version 1 standardised the output, and gave each expert a copy of what they share."""
    level, unit, partition = old["level"], old["unit"], old["partition"]
    table, prior = old["experts"][0]["table"], old["experts"][0]["prior"]
    kernels = [partition.pop("space"), *(expert["prior"]["kernel"] for expert in old["experts"])]
    experts = [
        {
            "kernel": index,
            "nugget": expert["prior"]["nugget"],
            "rows": expert["rows"],
            "posterior": {
                "beta": unit * expert["beta"],
                "alpha": unit * expert["alpha"],
                "variance": unit**2 * expert["variance"],
                "dof": expert["dof"],
            },
        }
        for index, expert in enumerate(old["experts"], start=1)
    ]
    return {
        "x": table["x"],
        "y": level + unit * table["y"],
        "count": table["count"],
        "scatter": unit**2 * table["scatter"],
        "relative_noise": table["loudness"],
        "group": None,
        "level": level,
        "unit": unit,
        "known_noise": prior["noise"] and unit**2 * prior["noise"],
        "trend": prior["trend"],
        "kernels": list(map(_convert_kernel, kernels)),
        "experts": experts,
        "partition": partition | {"metric": 0},
        "cluster_centers": old["cluster_centers"],
        "cluster_sizes": old["cluster_sizes"],
        "noise_function": old["loudness"],
    }


def _convert_kernel(old: State) -> State:
    name, parameters = old["family"], {"raw_lengthscale": -old["log_scales"][None]}
    if len(old["bends"]):
        name, parameters["warp"] = f"warped_{name}", old["bends"]
    if len(old["turns"]):
        name, parameters["rotation"] = f"rotated_{name}", old["turns"]
    return {"name": name, "parameters": parameters}
