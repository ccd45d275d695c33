"""Reading a `model.json` of format 1. The stored file stays as it is."""

from __future__ import annotations

import copy
from typing import Any

from mskmri.model.building import loader_of
from mskmri.model.naming import finding_name


def description_from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """It gains a name for its finding. It has no proof and no `Familiarity`, so only its headers' rules refuse."""
    content = copy.deepcopy(stored)
    content["finding"] = finding_name(content["name"], content["classes"], content["settings"]["task"])
    loader = loader_of(content["preprocessing"])
    if str(loader.get("_target_")).startswith("mskmri.LoadImage"):
        loader["trust_placeholder"] = True
    content["input_size"] = [content["settings"]["image_size"]] * 2
    return content | {"format_version": 2, "shares": None}
