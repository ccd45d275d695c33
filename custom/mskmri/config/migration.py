"""Running the configs of format 1, which trained bundles and `mskmri init` copies keep. The files stay as they are.

Their settings and components still hold. Their wiring, which `format_1/` has as it was released, gives way to today's,
and what a user has changed in it is carried over.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import mskmri
from mskmri.config.settings import SETTINGS, WIRING, workflow_of
from mskmri.errors import UserError
from mskmri.files import read_json, shipped
from mskmri.model.naming import OWN_FINDINGS

_ABSENT = object()


def as_parsed(config: dict[str, Any]) -> dict[str, Any]:
    """A file's content as MONAI's parser holds it: with `::` for `#`, and with our one macro filled in."""
    config = json.loads(json.dumps(config).replace("#", "::"))
    return config | {"run": config["training"]} if config.get("run") == "%training" else config


def _merged(released: Any, theirs: Any, current: Any) -> Any:
    if theirs == released:
        return current
    if all(isinstance(part, dict) for part in (released, theirs, current)):
        if theirs.get("_target_") != released.get("_target_"):
            return theirs
        keys = dict.fromkeys([*theirs, *current])
        merged = {key: _merged(*(part.get(key, _ABSENT) for part in (released, theirs, current))) for key in keys}
        return {key: value for key, value in merged.items() if value is not _ABSENT}
    if all(isinstance(part, list) for part in (released, theirs, current)) and released != current:
        return current + [item for item in theirs if item not in released]
    return theirs


def migrated(config: dict[str, Any], bundle_name: str) -> dict[str, Any]:
    """A parser's `config` in today's format."""
    if "format" in config:
        return config
    name = f"{workflow_of(config).name}.json".lower()
    released = as_parsed(read_json(Path(__file__).with_name("format_1") / name))
    current = as_parsed(read_json(shipped("bundles") / "knee_acl_tslice/configs" / name))
    if "finding" in current:
        current |= {"finding": OWN_FINDINGS.get(bundle_name, ("", []))[0], "average_weights": None, "start_rate": None}
        if config.get("precision") == "$mskmri.mixed_precision(@device)":
            config = config | {"precision": current["precision"]}
    wanted = {*released, *WIRING, *SETTINGS.keys() - config.keys(), "job", "predictor"}
    config = _merged(released, config, {key: value for key, value in current.items() if key in wanted})
    for key, value in config.items():
        used = re.findall(r"mskmri\.(\w+)", json.dumps(value, default=str))
        if key != "_meta_" and (gone := set(used) - {*mskmri.__all__, "baselines"}):
            raise UserError(
                f"the entry {key} of {name} was changed, and uses mskmri.{min(gone)}, which this release has replaced. "
                "Make a new copy with `mskmri init`, and repeat the change there."
            )
    return config


def own_config(bundle: Path, workflow: str = "train") -> dict[str, Any]:
    """One of the bundle's configs alone, in today's format and as a parser holds it."""
    if not (path := bundle / f"configs/{workflow}.json").exists():
        return {}
    return migrated(as_parsed(read_json(path)), read_json(path.with_name("metadata.json"))["name"])
