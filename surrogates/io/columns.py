"""Resolving user-supplied column names and ranges."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from pandas.api.types import is_list_like

from surrogates.io.reader.cells import normalize_text


def as_list(value: Any) -> list:
    return list(value) if is_list_like(value) else [value]


def find_columns(requested: Iterable[str], names: Iterable[str], kind: str = "column") -> list[str]:
    """Match `requested` to `names`, ignoring case where that is unambiguous. The error suggests a name."""
    names = list(names)
    found = []
    folded = [_fold_name(name) for name in names]
    for name in requested:
        key = _fold_name(name)
        if name not in names and folded.count(key) != 1:
            matches = get_close_matches(key, folded, n=1)
            listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
            hint = f"Did you mean {names[folded.index(matches[0])]!r}?" if matches else f"There are {listed}."
            raise ValueError(f"There is no {kind} {name!r}. {hint}")
        found.append(name if name in names else names[folded.index(key)])
    return found


def expand_columns(selection: Any, names: Iterable[str]) -> tuple[list[str], list[str]]:
    """The columns that `selection` names or spans, and the subset that it spans without naming.

    `selection` is a name, a range or a list of these. A range is `slice(first, last)` or "first:last".
    """
    names = list(names)
    selected: list[str] = []
    explicit: list[str] = []
    for item in as_list(selection):
        item = _parse_range(item, names)
        if not isinstance(item, slice):
            item = slice(str(item), str(item))
        start = names[0] if item.start is None else item.start
        stop = names[-1] if item.stop is None else item.stop
        first, last = find_columns([start, stop], names)
        if item.step is not None:
            raise ValueError(f"A range of columns takes no step, but {item} has one.")
        if names.index(first) > names.index(last):
            raise ValueError(f"The range of columns is empty: {first!r} comes after {last!r}.")
        selected += names[names.index(first) : names.index(last) + 1]
        explicit += find_columns([end for end in (item.start, item.stop) if end is not None], names)
    return selected, [name for name in selected if name not in explicit]


def _parse_range(item: Any, names: list[str]) -> Any:
    """Convert "first:last" to a slice, unless a column has that name. An end may contain a colon."""
    folded = {_fold_name(name) for name in names}
    if not isinstance(item, str) or ":" not in item or _fold_name(item) in folded:
        return item
    splits = [(item[:index], item[index + 1 :]) for index, character in enumerate(item) if character == ":"]
    first, last = max(splits, key=lambda ends: sum(_fold_name(end) in folded for end in ends))
    return slice(first or None, last or None)


def _fold_name(name: Any) -> str:
    return normalize_text(str(name)).casefold()
