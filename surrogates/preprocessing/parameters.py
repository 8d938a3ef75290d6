"""Checks of a model's parameters."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch


def check_parameter(model: Any, name: str, *options: str | bool | None, number: str | None = None) -> None:
    """Raise unless the parameter is one of `options`, or a number of the kind that `number` describes."""
    value = getattr(model, name)
    if (value is None or isinstance(value, str | bool | np.bool_)) and value in options:
        return
    if number and isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        size = float(value)
        is_integer = isinstance(value, Integral)
        kinds = {
            "a positive number": size > 0,
            "a number, zero or more": size >= 0,
            "a number above 0 and at most 1": 0 < size <= 1,
            "a positive integer": is_integer and size > 0,
            "an integer, zero or more": is_integer and size >= 0,
        }
        if kinds[number]:
            return
    allowed = " or ".join([*map(repr, options), *filter(None, [number])])
    raise ValueError(f"{type(model).__name__}'s {name} must be {allowed}, not {value!r}.")


def check_device(name: Any) -> torch.device:
    """The torch device, if this machine has it."""
    if str(name).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {name!r}.")
    device = torch.device(name)
    if device.type == "cuda":
        gpu_count = torch.cuda.device_count()
        if (device.index or 0) >= gpu_count:
            raise ValueError(
                f"device={name!r} needs an NVIDIA GPU and a CUDA build of torch, but "
                f"torch {torch.__version__} finds {gpu_count} GPUs here. Use device='cpu'."
            )
        # torch loads its linear algebra on first use, and fails if two of our threads ask at once.
        # The result's device also has the index of the caller's current GPU, which those threads lack.
        return torch.linalg.cholesky(torch.ones(1, 1, device=device)).device
    return device
