"""Fast surrogate models of slow simulators."""

from importlib import import_module
from typing import Any

from surrogates import process  # noqa: F401  (it must be imported before any fork)

__version__ = "0.2.0"  # pyproject.toml reads it from here

# Public names are imported lazily, so that `--help` and simulation workers do not import torch.
_MODULE_BY_NAME = {
    "IDW": "models.idw",
    "RBFN": "models.rbfn",
    "SGRBF": "models.sg",
    "GP": "models.gp.exact",
    "ClusteredGP": "models.gp.clustered",
    "Calibrated": "models.calibrated",
    "Curves": "models.curves",
    "load_fertility": "io.shipped",
    "read_runs": "io.reader.table",
    "save": "io.model_files",
    "load": "io.model_files",
    "compare": "study.compare.comparison",
    "design": "study.design",
    "simulate": "study.simulate",
    "sensitivity": "study.sensitivity",
    "calibrate": "study.calibrate",
    "suggest": "study.suggest",
    "show_progress": "progress",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'surrogates' has no attribute {name!r}")
    module = import_module(f"surrogates.{_MODULE_BY_NAME[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
