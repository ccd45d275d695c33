"""Opening a bundle or an exported file, ready to predict."""

from __future__ import annotations

import json
import os
import warnings
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from mskmri.errors import UserError
from mskmri.files import state_of
from mskmri.model.description import Description
from mskmri.model.trained import Model, check_bundle
from mskmri.networks.onnx_runtime import OnnxNetwork
from mskmri.networks.speed import Speed

DESCRIPTION = "model.json"  # its name inside an exported file


@lru_cache(maxsize=1)  # the description is read first, and the network is wanted right after it
def _opened(path: Path, _state: tuple) -> OnnxNetwork:
    return OnnxNetwork(path)


def _onnx(path: Path) -> OnnxNetwork:
    return _opened(path.resolve(), state_of(path))


def _find(file: str | os.PathLike, bundle: str | os.PathLike | None) -> Path:
    places = [Path(file), *([Path(bundle, file), Path(bundle, "models", file)] if bundle else [])]
    if (path := next((place for place in places if place.is_file()), None)) is None:
        export = "mskmri export --int8" if "int8" in Path(file).name else "mskmri export"
        raise UserError(f"{file}: no such file. `{export}` writes it, and it must be run again after training.")
    if path.suffix not in (".ts", ".onnx"):
        raise UserError(f"{file} is not an exported .ts or .onnx file. Give one, or use a bundle's folder, unzipped.")
    return path


def embedded_description(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".ts":
            with zipfile.ZipFile(path) as archive:
                return json.loads(
                    archive.read(next(n for n in archive.namelist() if n.endswith(f"/extra/{DESCRIPTION}")))
                )
        return json.loads(_onnx(path).metadata[DESCRIPTION])
    except Exception as error:  # zipfile, protobuf and json each have their own kinds
        raise UserError(
            f"{path} is damaged, or was not written by `mskmri export`. Export the bundle again."
        ) from error


def open_model(bundle: str | os.PathLike | None, file: str | os.PathLike | None = None) -> Model:
    """The bundle's model or, where the bundle has none, the one that an exported `file` describes.

    Raises:
        UserError: `file` was exported from other weights, or with another threshold, than the bundle has now.
    """
    if file is None:
        return Model.in_bundle(bundle or ".")
    path = _find(file, bundle)
    exported = Model(Description.from_json(embedded_description(path), path))
    if not bundle or not (current := Model.in_bundle(bundle)).is_trained:
        return exported
    if current.identity != exported.identity:
        raise UserError(
            f"{path} is stale: it was exported from other weights, or with another threshold, than {bundle} has now. "
            "Run `mskmri export` again."
        )
    current.description.int8 = exported.description.int8
    return current


def bundle_and_file(path: Path) -> tuple[Path | None, Path | None]:
    """What `path` is: a bundle, an exported file, or a file in its bundle's `models/`."""
    if not path.is_file():
        return check_bundle(path), None
    folder = path.resolve().parent
    return folder.parent if folder.name == "models" and (folder / DESCRIPTION).exists() else None, path


def _load_torchscript(path: Path, device: torch.device | str) -> Any:
    with zipfile.ZipFile(path) as archive:  # torch does not look at the checksums
        if archive.testzip():
            raise UserError(f"{path} is damaged. Copy or export it again.")
    with warnings.catch_warnings(action="ignore"):  # about TorchScript being deprecated
        return torch.jit.load(path, map_location=device).eval()


def runnable(model: Model, file: str | os.PathLike | None = None, device: torch.device | str = "cpu") -> Any:
    """The network in its fastest exact form, or the exported `file`."""
    if file is not None:
        path = _find(file, model.bundle)
        return _onnx(path) if path.suffix == ".onnx" else _load_torchscript(path, device)
    return Speed(fixed=True).applied_to(model.network().requires_grad_(False).to(device))
