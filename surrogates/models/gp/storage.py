"""A `Committee` as the state in a model file. docs/file-formats.md has the names."""

from typing import Any

import numpy as np
from torch import Tensor

from surrogates.models.gp.committee import Committee
from surrogates.models.gp.data import GPData
from surrogates.models.gp.expert import Expert, Posterior
from surrogates.models.gp.hyperparameters import GPHyperparameters, Regressors
from surrogates.models.gp.kernel_spec import KernelSpec, get_parameters
from surrogates.models.gp.partition import Partition
from surrogates.serialization import State, UnknownNameError, register_type

DATA_FIELDS = "x", "y", "count", "scatter", "relative_noise", "group"
SHARED_FIELDS = "level", "unit", "known_noise"  # of the hyperparameters
EXPERT_FIELDS = "nugget", "group_nugget", "offset_share"
COMMITTEE_FIELDS = "cluster_centers", "cluster_sizes", "nearest_scale"


def _get_fields(instance: Any, names: tuple[str, ...]) -> State:
    return {name: getattr(instance, name) for name in names}


def dump_committee(committee: Committee) -> State:
    hyper, partition = committee.hyper, committee.partition
    if not hyper.spec or callable(hyper.regressors.trend):
        raise TypeError("This model holds your own kernel or trend, which is code and not arrays.")
    specs: dict[Any, Any] = {partition.metric: partition.metric_spec}
    specs |= {expert.hyper.kernel: expert.hyper.spec for expert in committee.experts}
    indices = {kernel: index for index, kernel in enumerate(specs)}
    experts = [
        {"kernel": indices[expert.hyper.kernel], "rows": expert.rows, "posterior": expert.posterior._asdict()}
        | _get_fields(expert.hyper, EXPERT_FIELDS)
        for expert in committee.experts
    ]
    return {
        **_get_fields(committee.experts[0].table, DATA_FIELDS),
        **_get_fields(hyper, SHARED_FIELDS),
        **_get_fields(committee, COMMITTEE_FIELDS),
        "inputs": hyper.regressors.inputs,
        "trend": hyper.regressors.trend,
        "kernels": [
            {"name": spec.name, "parameters": get_parameters(kernel)} for kernel, spec in specs.items()
        ],
        "experts": experts,
        "partition": {
            "metric": 0,
            "centers": partition.centers,
            "reach": partition.squared_radii,
            "combine": partition.combine,
        },
        "noise_function": committee.relative_noise,
    }


def load_committee(state: State) -> Committee:
    x = state["x"]
    regressors = Regressors(state["trend"], state["inputs"])
    columns = {name: state[name] for name in DATA_FIELDS}
    table = GPData(**columns, inputs=state["inputs"], spacing=np.zeros(0), source=None, h=regressors(x))
    specs: list[Any] = [KernelSpec.parse(kernel["name"]) for kernel in state["kernels"]]
    if None in specs:
        name = state["kernels"][specs.index(None)]["name"]
        raise UnknownNameError(f"the kernel {name!r}")
    kernels = [
        spec.build(x, kernel["parameters"]) for spec, kernel in zip(specs, state["kernels"], strict=True)
    ]
    shared = {name: state[name] for name in SHARED_FIELDS}

    def load_expert(kernel: int, rows: Tensor, posterior: State, **own: Any) -> Expert:
        hyper = GPHyperparameters(kernels[kernel], specs[kernel], regressors=regressors, **own, **shared)
        return Expert(hyper, table, rows, Posterior(*(posterior[name] for name in Posterior._fields)))

    stored = state["partition"]
    metric = stored["metric"]
    return Committee(
        experts=[load_expert(**expert) for expert in state["experts"]],
        partition=Partition(
            kernels[metric], specs[metric], stored["centers"], stored["reach"], stored["combine"]
        ),
        cluster_centers=state["cluster_centers"],
        cluster_sizes=state["cluster_sizes"],
        relative_noise=state["noise_function"],
        nearest_scale=state.get("nearest_scale"),
    )


register_type("committee", Committee, dump_committee, load_committee)
