"""The options of the `sensitivity` and `calibrate` commands, as the arguments of those functions."""

from copy import copy
from dataclasses import replace
from typing import Any

from surrogates.io.columns import find_columns
from surrogates.io.reader.cells import normalize_text
from surrogates.models.curves import Curves
from surrogates.models.multi_output import MultiOutput, combine_models
from surrogates.study.domain import Domain
from surrogates.study.parameter_space import Bounds

BOOLEANS = {"true": True, "false": False}


def select_outputs(model: Any, names: list[str] | None) -> Any:
    """The part of `model` that predicts the outputs `names`, by default all. A curve must be the only one."""
    if isinstance(model, Curves):
        find_columns(names or [], [model.name_], "output")
        return model
    known = list(model.models_) if isinstance(model, MultiOutput) else model.output_names_
    names = find_columns(names or known, known, "output")
    if not isinstance(model, MultiOutput):
        model = copy(model)
        outputs = [output for output in model.fitted_.outputs if output.name in names]
        model.fitted_ = replace(model.fitted_, outputs=outputs)
        return model
    members = {name: model.models_[name] for name in names}
    curves = [member for member in members.values() if isinstance(member, Curves)]
    if curves and len(members) > 1:
        raise ValueError(
            f"A curve is analyzed without other outputs. Name only some of {names} in --target or --observed."
        )
    return curves[0] if curves else combine_models(members)


def parse_bounds(items: list[str], model: Any) -> Bounds | None:
    """`name=low:high[:log][:integer]` or `name=level,level`. Other inputs keep their training ranges."""
    if not items:
        return None
    bounds: dict[str, Any] = {}
    for item in items:
        key, _, text = item.partition("=")
        if not text:
            raise ValueError(f"--bounds takes NAME=LOW:HIGH or NAME=LEVEL,LEVEL, not {item!r}.")
        (name,) = find_columns([key], model.inputs_.names, "input")
        levels = [normalize_text(level) for level in text.split(",")]
        if name in model.inputs_.categories:
            bounds[name] = {"choices": find_columns(levels, model.inputs_.categories[name], "category")}
        elif ":" in text:
            bounds[name] = _parse_range(item, text)
        else:
            bounds[name] = {"choices": [_parse_number(level, f"--bounds {item!r}") for level in levels]}
    return Domain(model, None).space.bounds | bounds


def _parse_range(item: str, text: str) -> Any:
    low, high, *flags = map(str.strip, text.lower().split(":"))
    if not set(flags) <= {"log", "integer"}:
        raise ValueError(f"In --bounds {item!r}, only :log and :integer may follow LOW:HIGH.")
    limits = [_parse_number(limit, f"--bounds {item!r}") for limit in (low, high)]
    return {"choices": limits[:1]} if limits[0] == limits[1] else (*limits, *flags)


def parse_values(items: list[str], option: str) -> dict[str, float]:
    """`name=number`, where the name may contain "=", as a NetLogo reporter does."""
    values = {}
    for item in items:
        name, _, text = item.rpartition("=")
        if not name or name in values:
            raise ValueError(
                f"{option} takes one NAME=VALUE per output, not {item!r}. Quote a name with spaces."
            )
        values[name] = _parse_number(text, f"{option} {item!r}")
    return values


def parse_sds(items: list[str], option: str, outputs: list[str]) -> float | dict[str, float]:
    """One number for all outputs, or `name=number` for some of them."""
    if not items:
        return 0.0
    if len(items) == 1 and "=" not in items[0]:
        return _parse_number(items[0], option)
    values = parse_values(items, option)
    return dict(zip(find_columns(values, outputs, "observed output"), values.values(), strict=True))


def _parse_number(text: str, context: str) -> float:
    if text.strip().lower() in BOOLEANS:
        return BOOLEANS[text.strip().lower()]
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        raise ValueError(f"In {context}, {text!r} is not a number like 1234.5.") from None
