"""Finding and copying bundles, and running their workflows inside this process."""

from __future__ import annotations

import logging
import os
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mskmri.errors import UserError
from mskmri.files import shipped
from mskmri.model.store import BUNDLE_PARTS, copy_bundle

BUNDLES = {"knee": "knee_acl_tslice", "shoulder": "shoulder_rct_pavit"}


def find_bundle(name: str | os.PathLike) -> Path:
    """A bundle's folder, or the shipped bundle of that name."""
    for path in (Path(name), shipped("bundles") / Path(name)):
        if (path / "configs/train.json").is_file():
            return path
    raise UserError(f"{name} is neither a folder with configs/train.json nor one of {', '.join(BUNDLES.values())}.")


def find_overlay(name: str, bundle: Path) -> Path:
    """An overlay's file, or the overlay of that name in the bundle or the package."""
    for path in (Path(name), bundle / f"configs/{name}.json", shipped("configs") / f"{name}.json"):
        if path.is_file() and path.suffix in (".json", ".yaml", ".yml"):
            return path
    known = ", ".join(sorted(path.stem for path in shipped("configs").glob("*.json")))
    raise UserError(f"{name} is neither an overlay's file nor one of: {known}.")


def init_bundle(name: str, target: Path) -> None:
    if name not in BUNDLES.values():
        raise UserError(f"{name} is not one of the bundles: {', '.join(BUNDLES.values())}.")
    if target.is_file() or any((target / part).exists() for part in (*BUNDLE_PARTS, "models")):
        raise UserError(f"{target} already holds a bundle or files of the same names. Choose another folder.")
    copy_bundle(shipped("bundles") / name, target)
    shutil.copytree(shipped("configs"), target / "configs", copy_function=shutil.copyfile, dirs_exist_ok=True)


def open_workflow(bundle: Path, name: str, overlays: Sequence[Path] = (), **overrides: Any) -> Any:
    """The initialised `ConfigWorkflow` of "train", "evaluate" or "inference"."""
    from monai.bundle import create_workflow

    files = [str(bundle / f"configs/{name}.json"), *map(str, overlays)]
    for logger in ("monai.bundle.workflows", "monai.bundle.scripts"):  # they list every argument, and warn of overlays
        logging.getLogger(logger).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "parsing config_file")
        return create_workflow(config_file=files, workflow_type="train" if name == "train" else "infer", **overrides)


def run_workflow(bundle: Path, name: str, overlays: Sequence[Path] = (), **overrides: Any) -> None:
    """What `python -m monai.bundle run` does, without importing MONAI again."""
    workflow = open_workflow(bundle, name, overlays, **overrides)
    workflow.run()
    workflow.finalize()
