"""Comparing and ordering names as people type them."""

from __future__ import annotations

import re
from typing import Any

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def canonical(value: object) -> str:
    """One spelling for what a spreadsheet may have saved as `007`, `7` or `7.0`, or in another case."""
    text = " ".join(str(value).split()).casefold()
    whole = re.fullmatch(r"\+?0*(\d+)(?:[.,]0{1,2})?", text)
    return whole[1] if whole else text


def natural_key(name: object) -> list[Any]:
    """Text and numbers in turn, which sorts `2.png` before `10.png`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name).lower()))]
