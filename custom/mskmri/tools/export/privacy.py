"""Taking local paths out of the configs that an export carries."""

from __future__ import annotations

import re
from typing import Any

from mskmri.config.settings import PATHS

_LOCAL_PATH = re.compile(r"""(?:^|(?<!\+ )["'])(?:/\w|~/|[A-Za-z]:\\)""")


def without_paths(config: Any) -> Any:
    """A config with null in place of each local path."""
    if isinstance(config, dict):
        return {key: without_paths(value) for key, value in config.items()}
    if isinstance(config, list):
        return [without_paths(item) for item in config]
    return None if isinstance(config, str) and _LOCAL_PATH.search(config) else config


def shareable(config: dict[str, Any]) -> dict[str, Any]:
    """A workflow's or an overlay's config, less what says where its user keeps things."""
    paths = {key: None for key in PATHS if isinstance(config.get(key), str) and config[key][:1] != "$"}
    paths |= {"output_dir": config["output_dir"]} if config.get("output_dir") in ("eval", "predictions") else {}
    weights = {"pretrained": True} if isinstance(config.get("pretrained"), str) else {}
    return without_paths(config | paths | weights)
