"""A model stores its network and preprocessing as MONAI configs that stand alone. These make and run such configs."""

from __future__ import annotations

import copy
import json
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from monai.bundle import ComponentLocator, ConfigParser
from monai.transforms import Compose, RandomizableTrait, Transposed

from mskmri.errors import UserError

_shared_locator = cache(ComponentLocator)  # each new one scans all of MONAI


def build(config: Any) -> Any:
    """Instantiate a config that stands alone."""
    parser = ConfigParser({"item": copy.deepcopy(config)})
    parser.locator = _shared_locator()
    return parser.get_parsed_content("item")


def without_downloads(config: Any) -> Any:
    if isinstance(config, dict):
        return {key: False if key == "pretrained" else without_downloads(value) for key, value in config.items()}
    return [without_downloads(item) for item in config] if isinstance(config, list) else config


def plain(value: Any) -> Any:
    """A config's value as JSON."""
    return json.loads(json.dumps(value, default=lambda item: dict(item) if isinstance(item, Mapping) else str(item)))


def standalone(id: str, parser: ConfigParser) -> Any:
    """The config under `id` as JSON that stands alone: references are followed and expressions evaluated."""
    value = parser[id]
    if isinstance(value, dict):
        return {key: standalone(f"{id}::{key}", parser) for key in value if key not in ("_desc_", "_requires_")}
    if isinstance(value, list):
        return [standalone(f"{id}::{i}", parser) for i in range(len(value))]
    if isinstance(value, str) and value.startswith("@"):
        return standalone(value[1:], parser)
    if isinstance(value, str) and value.startswith("$"):
        value = parser.get_parsed_content(id)
        if not isinstance(value, str | int | float | list | tuple | Mapping | Path | None):
            raise UserError(f"{id} is stored with the model, so it must be plain JSON or declared with _target_.")
    return plain(value)


def component_name(config: Any) -> str:
    """`Adam` for {"_target_": "torch.optim.Adam"}. Text stays as it is."""
    return config["_target_"].rpartition(".")[2] if isinstance(config, dict) else str(config)


def add_scripts_to_path(bundle: Path) -> None:
    """A bundle's own code is in `scripts/`, which MONAI finds only while it runs a workflow."""
    if (bundle / "scripts").is_dir() and str(bundle.resolve()) not in sys.path:
        sys.path.insert(1, str(bundle.resolve()))


def steps_of(transform: Any) -> list[Any]:
    """A `Compose` at any depth, as one list."""
    if not isinstance(transform, Compose):
        return [transform]
    return [step for own in transform.transforms for step in steps_of(own)]


def require_repeatable(preprocessing: Any) -> Any:
    if random := [type(step).__name__ for step in steps_of(preprocessing) if isinstance(step, RandomizableTrait)]:
        raise UserError(
            f"preprocessing has {random[0]}, which is random. Preprocessing is cached, and stored with the model, so "
            "predictions would be random too. Move it to augmentation."
        )
    if any(isinstance(step, Transposed) for step in steps_of(preprocessing)):
        raise UserError("preprocessing has Transposed, which moves axes without the affine. OrientSlicesd orders them.")
    return preprocessing


def loader_of(preprocessing: dict[str, Any]) -> dict[str, Any]:
    """The config of the transform that reads an exam."""
    return preprocessing.get("transforms", [preprocessing])[0]


def reads_whole_study(preprocessing: dict[str, Any]) -> bool:
    return loader_of(preprocessing).get("_target_") == "mskmri.LoadImageStudyd"
