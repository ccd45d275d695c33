"""Running the configs of format 1, which trained bundles and `mskmri init` copies keep. The files stay as they are.

`format_1/` has those configs as they were released. Whatever a user has changed in them is carried over into today's.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mskmri.files import read_json, shipped

_ABSENT = object()


def _merged(released: Any, theirs: Any, current: Any) -> Any:
    if theirs == released:
        return current
    if all(isinstance(part, dict) for part in (released, theirs, current)):
        if theirs.get("_target_") != released.get("_target_"):
            return theirs
        keys = dict.fromkeys([*current, *theirs])
        merged = {key: _merged(*(part.get(key, _ABSENT) for part in (released, theirs, current))) for key in keys}
        return {key: value for key, value in merged.items() if value is not _ABSENT}
    if all(isinstance(part, list) for part in (released, theirs, current)) and released != current:
        return current + [item for item in theirs if item not in released]
    return theirs


def _as_parsed(config: dict[str, Any]) -> dict[str, Any]:
    """As MONAI's parser holds a config: with `::` for `#`, and with its one macro filled in."""
    config = json.loads(json.dumps(config).replace("#", "::"))
    return config | {"run": config["training"]} if config.get("run") == "%training" else config


def migrated(config: dict[str, Any], bundle_name: str, explicit: Collection[str] = ()) -> dict[str, Any]:
    """`config` in today's format.

    Args:
        explicit: settings that the user gave outside the file. They stay even if they repeat a released default.
    """
    if "format" in config:
        return config
    name = "train" if "training" in config else "evaluate" if "allow_overlap" in config else "inference"
    bundle = bundle_name if (shipped("bundles") / bundle_name / "configs").is_dir() else "knee_acl_tslice"
    released = read_json(Path(__file__).with_name("format_1") / f"{bundle if name == 'train' else name}.json")
    current = read_json(shipped("bundles") / bundle / f"configs/{name}.json")
    if config.get("run") != "%training":
        released, current = _as_parsed(released), _as_parsed(current)
    kept = {key: config[key] for key in explicit if key in config and not isinstance(config[key], dict | list)}
    return _merged(released, config, current) | kept


def training_config(bundle: Path) -> dict[str, Any]:
    """The bundle's own train.json, in today's format."""
    if not (path := bundle / "configs/train.json").exists():
        return {}
    return migrated(read_json(path), read_json(path.with_name("metadata.json"))["name"])
