"""Turns the state in a model file of version 2 into that of version 3, whose nodes name their types."""

import json

import numpy as np

from surrogates.io.migrations import version2_models  # noqa: F401  (registers the types named below)
from surrogates.serialization import Arrays, State


def upgrade(arrays: Arrays) -> Arrays:
    """A model with a curve among several outputs has a state for each: `0/state`, `1/state`, ..."""
    upgraded = dict(arrays)
    for name in arrays:
        if name.rpartition("/")[2] == "state":
            state = json.loads(arrays[name].tobytes())
            state["outputs"] = [_convert_output(output) for output in state["outputs"]]
            upgraded[name] = np.frombuffer(json.dumps(state).encode(), dtype=np.uint8)
    return upgraded


def _tag_inputs(inputs: State) -> State:
    return inputs | {"type": "inputs", "columns": [_tag("column", column) for column in inputs["columns"]]}


def _tag(type_name: str, node: State | None) -> State | None:
    return node and node | {"type": type_name}


def _convert_output(output: State) -> State:
    low, high, whole = output.get("bounds") or (-np.inf, np.inf, False)
    support = {"type": "support", "low": low, "high": high, "whole": whole, "log": output["log"]}
    extrapolation = output.get("extrapolation") or {"low": -np.inf, "high": np.inf}
    return {
        "type": "version2_output",
        "name": output["name"],
        "region": _convert_region(output),
        "settings": output["sites"],
        "replicate_variance": output["replicate_variance"],
        "run_range": [extrapolation["low"], extrapolation["high"]],
        "regression": _convert_regression(output),
        "mixture": output.get("humps") and _convert_mixture(output["humps"]),
        "support": support,
        "formula_range": support,
    }


def _convert_region(output: State) -> State:
    return {"type": "region", "values": []} | output["region"] | {"inputs": _tag_inputs(output["inputs"])}


def _convert_regression(output: State) -> State:
    regression = {
        "type": "regression",
        "predictor": _convert_predictor(output["surface"], output["inputs"]),
        "calibrator": None,
        "held_out": output.get("held_out") or {},
    }
    errors = output["errors"]
    if not errors:
        return regression
    calibrator = errors | {
        "type": "version2_calibrator",
        "factor": _tag("variance_function", errors["factor"]),
        "region": _convert_region(output),
        "extrapolation": output.get("extrapolation"),
    }
    return regression | {"type": "version2_regression", "calibrator": calibrator, "skew": output.get("skew")}


def _convert_mixture(mixture: State) -> State:
    def convert_component(component: State | float) -> State | float:
        if not isinstance(component, dict):
            return component
        if not component.get("humps"):
            return _convert_regression(component)
        return _convert_mixture(component["humps"]) | {"extrapolation": component["extrapolation"]}

    components = {name: convert_component(mixture[name]) for name in ("gate", "lower", "upper")}
    return mixture | components | {"type": "version2_mixture"}


def _convert_predictor(surface: State, inputs: State) -> State:
    if "experts" in surface:
        noise_function = _tag("variance_function", surface["noise_function"])
        return surface | {
            "type": "committee",
            "inputs": _tag_inputs(inputs),
            "noise_function": noise_function,
        }
    if "basis" in surface:
        basis = dict(surface["basis"])
        basis["type"] = "powered_exponentials" if "exponent" in basis else "gaussians"
        basis["regularized"] = basis.pop("restrained", False)
        return surface | {"type": "network", "basis": basis}
    return surface | {"type": "plane" if "slopes" in surface else "shepard"}
