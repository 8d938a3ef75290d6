"""Argument validation that several modules share."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any


def check_count(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        allowed = f"from {minimum:,} to {maximum:,}" if maximum < math.inf else f"at least {minimum:,}"
        raise ValueError(f"{name} must be a whole number, {allowed}, not {value!r}.")


def check_known(names: Iterable[Any], known: list[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"There is no {kind} {name!r}. The {kind}s are {known}.")
