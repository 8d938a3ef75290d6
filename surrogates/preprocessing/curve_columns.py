"""A curve in a table: a column per step, named like `infected[0]`, `infected[1]`, ..."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

STEP_COLUMN = re.compile(r"(.+)\[(-?\d+(?:\.\d+)?)\]")


def format_step_column(curve: str, step: float) -> str:
    return f"{curve}[{f'{step:.9f}'.rstrip('0').rstrip('.')}]"


def find_curves(names: Iterable) -> dict[str, dict[float, str]]:
    """For each curve among these column names, its columns by step, in the order of the steps."""
    curves: dict[str, dict[float, str]] = defaultdict(dict)
    for match in filter(None, map(STEP_COLUMN.fullmatch, map(str, names))):
        curves[match[1]][float(match[2])] = match[0]
    return {curve: dict(sorted(columns.items())) for curve, columns in curves.items()}


def get_curve_columns(names: Iterable) -> dict[str, Any]:
    """For each curve among these column names, its columns in the order of the steps."""
    return {curve: list(columns.values()) for curve, columns in find_curves(names).items()}


def group_curve_columns(names: Iterable[str]) -> list[str]:
    """The names in their order, with each curve's columns moved next to its first one."""
    first_index: dict[str, int] = {}
    return sorted(
        names, key=lambda name: first_index.setdefault(STEP_COLUMN.sub(r"\1", name), len(first_index))
    )
