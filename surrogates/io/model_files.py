"""Fitted models as .npz files: arrays of numbers and one JSON text, so that loading runs no code."""

import json
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import torch
from sklearn.utils.validation import check_is_fitted

from surrogates import __version__
from surrogates.io.atomic import atomic_write
from surrogates.io.migrations import version1, version2, version3
from surrogates.models.baselines import Constant, Linear
from surrogates.models.curves import Curves
from surrogates.models.gp.clustered import ClusteredGP
from surrogates.models.gp.exact import GP
from surrogates.models.idw import IDW
from surrogates.models.multi_output import MultiOutput
from surrogates.models.rbfn import RBFN
from surrogates.models.sg import SGRBF
from surrogates.serialization import UnknownNameError

FORMAT = "surrogates model"
VERSION = 4
CLASSES = {cls.__name__: cls for cls in (Constant, Linear, IDW, RBFN, SGRBF, GP, ClusteredGP)}
UPGRADES = version1.upgrade, version2.upgrade, version3.upgrade  # each to the next version
MAX_COMPRESSION_RATIO = 100  # `save` does not compress, so only another program's archive can exceed this


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return {"table": value.to_dict("list")}
    if isinstance(value, np.ndarray | np.generic | torch.Tensor | pd.Series):
        return value.tolist()
    raise TypeError(
        f"Cannot save a model that holds a {type(value).__name__}: that is your own code, and a model file "
        "holds only numbers and names. Use a built-in choice, or keep the script that fits the model."
    )


def _describe_member(model: Any) -> dict[str, Any]:
    if type(model) not in CLASSES.values():
        raise TypeError(
            f"Cannot save a {type(model).__name__}: loading it would need its code. "
            f"The models that can be saved are {', '.join(CLASSES)}, and Curves of any of them."
        )
    check_is_fitted(model)
    inputs = model.inputs_
    parameters = model.get_params(deep=False)
    return {
        "class": type(model).__name__,
        "parameters": {name: value for name, value in parameters.items() if name != "device"},
        "inputs": {"names": inputs.names, "ranges": inputs.ranges, "categories": inputs.categories},
        "outputs": model.output_names_,
    }


def _create_metadata(model: Any) -> dict[str, Any]:
    is_curves = type(model) is Curves
    is_multi_output = type(model) is MultiOutput
    if is_curves or is_multi_output:
        check_is_fitted(model)
    if is_multi_output and model.has_curves:
        return {"parts": {output: _create_metadata(part) for output, part in model.models_.items()}}
    scalar_model = model.model_ if is_curves else model
    members = scalar_model.models_.values() if type(scalar_model) is MultiOutput else [scalar_model]
    return {
        "per_output": is_multi_output,
        "models": [_describe_member(member) for member in members],
        "curves": {"method": model.method, "output_range": model.output_range} if is_curves else None,
    }


def save(model: Any, path: str | Path) -> None:
    """Write a fitted model. The file is replaced atomically, and is unchanged if the model is rejected."""
    header = {"format": FORMAT, "version": VERSION, "written_by": __version__}
    metadata = json.dumps(header | _create_metadata(model), default=_convert_to_json)
    with atomic_write(path) as file:
        np.savez(file, metadata=metadata, **model.to_arrays())


def _read_archive(file: BinaryIO) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    entries = zipfile.ZipFile(file).infolist()
    if sum(entry.file_size for entry in entries) > MAX_COMPRESSION_RATIO * file.seek(0, 2):
        raise ValueError(f"it would unpack to over {MAX_COMPRESSION_RATIO} times its size")
    file.seek(0)
    with np.load(file, allow_pickle=False) as archive:
        metadata = json.loads(archive["metadata"].item())
        if metadata["format"] != FORMAT:
            raise ValueError(f"its format is {metadata['format']!r}")
        return metadata, {name: archive[name] for name in archive if name != "metadata"}


def _create_member(entry: dict[str, Any]) -> Any:
    parameters = {
        name: pd.DataFrame(value["table"]) if isinstance(value, dict) else value
        for name, value in entry["parameters"].items()
    }
    return CLASSES[entry["class"]](**parameters)


def _create_model(metadata: dict[str, Any]) -> Any:
    """The unfitted model that `metadata` describes."""
    if "parts" in metadata:
        return MultiOutput({output: _create_model(part) for output, part in metadata["parts"].items()})
    models = {entry["outputs"][0]: _create_member(entry) for entry in metadata["models"]}
    model = MultiOutput(models) if metadata["per_output"] else next(iter(models.values()))
    return Curves(model, **metadata["curves"]) if metadata.get("curves") else model


def load(path: str | Path) -> Any:
    """The model that `save` wrote, ready to predict on the CPU."""
    with Path(path).expanduser().open("rb") as file:
        try:
            metadata, arrays = _read_archive(file)
            if metadata["version"] <= VERSION:
                for upgrade in UPGRADES[metadata["version"] - 1 :]:
                    arrays = upgrade(arrays)
                return _create_model(metadata).from_arrays(arrays)
        except UnknownNameError as error:
            raise ValueError(f"{path} uses {error}, which this installation of surrogates lacks.") from error
        except Exception as error:  # zipfile, NumPy and JSON raise many exception types on corrupt data
            raise ValueError(
                f"{path} is not a model file written by surrogates, or is truncated or damaged "
                f"({type(error).__name__}: {error})."
            ) from error
    raise ValueError(
        f"{path} has format version {metadata['version']}, newer than the version {VERSION} that this "
        "release reads. Upgrade the library."
    )
