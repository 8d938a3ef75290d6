"""Fitted state, which is a tree of dataclasses, dicts, lists, numbers and tensors, as named arrays.

docs/file-formats.md gives the meaning of each name in the tree.
"""

import json
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch

Arrays = dict[str, np.ndarray]
State = dict[str, Any]
T = TypeVar("T", bound=type)

_DUMPERS: dict[type, tuple[str, Callable[[Any], State]]] = {}
_LOADERS: dict[str, Callable[[State], Any]] = {}


def register_type(name: str, cls: type, dump: Callable[[Any], State], load: Callable[[State], Any]) -> None:
    """Let instances of `cls` be stored under this type `name`, and loaded."""
    _DUMPERS[cls] = name, dump
    _LOADERS[name] = load


class UnknownNameError(ValueError):
    """A valid file names a kernel that this installation lacks."""


def serializable(name: str) -> Callable[[T], T]:
    """A decorator that registers a dataclass, to be stored as its fields. They are the file format."""

    def register(cls: T) -> T:
        register_type(name, cls, get_fields, lambda state: cls(**state))
        return cls

    return register


def get_fields(instance: Any) -> State:
    """A dataclass's fields, without what it has cached."""
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def select_prefixed(arrays: Arrays, prefix: str) -> Arrays:
    """The arrays whose names start with `prefix`, under the rest of their names."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def to_arrays(state: State) -> Arrays:
    """Each tensor under a number, once however often it is used, and the tree as JSON under "state".

    The arrays are read-only views.
    """
    arrays: Arrays = {}
    names: dict[torch.Tensor, str] = {}

    def encode(value: Any) -> State:
        if isinstance(value, torch.Tensor):
            name = names.setdefault(value, f"array{len(names)}")
            arrays[name] = np.broadcast_to(value.numpy(force=True), value.shape)
            return {"array": name}
        if type(value) not in _DUMPERS:
            raise TypeError(f"This model holds a {type(value).__name__}, which is code and not arrays.")
        type_name, dump = _DUMPERS[type(value)]
        return {"type": type_name} | dump(value)

    tree = json.dumps(state, default=encode)
    return arrays | {"state": np.frombuffer(tree.encode(), dtype=np.uint8)}


def from_arrays(arrays: Arrays, device: torch.device) -> Any:
    """The inverse of `to_arrays`."""

    @cache
    def load_tensor(name: str) -> torch.Tensor:
        return torch.as_tensor(np.require(arrays[name], requirements="W"), device=device)  # copies a view

    def decode(node: State) -> Any:
        if "array" in node:
            return load_tensor(node["array"])
        return _LOADERS[node.pop("type")](node) if "type" in node else node

    return json.loads(arrays["state"].tobytes(), object_hook=decode)
