"""The types of settings. Each takes text or a JSON value, and raises `ValueError` with what it needs instead."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from mskmri.datasets.records import parse_split
from mskmri.io.geometry import check_plane
from mskmri.spelling import BOOLEANS, canonical

_PRECISIONS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def anything(value: Any) -> Any:
    """Text is JSON if it can be."""
    with suppress(ValueError, TypeError):
        return json.loads(value)
    return value


def boolean(value: Any) -> bool:
    if str(value).lower() not in BOOLEANS:
        raise ValueError("true or false")
    return BOOLEANS[str(value).lower()]


def _number(kind: type, expected: str, fits: Callable[[float], bool]) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        with suppress(ValueError, OverflowError):
            number = float(str(value))
            if kind(number) == number and fits(number):
                return kind(number)
        raise ValueError(expected)

    return parse


count = _number(int, "a whole number from 1 up", lambda number: number >= 1)
whole = _number(int, "a whole number from 0 up", lambda number: 0 <= number < 2**32)
pixels = _number(int, "a whole number from 16 to 2048", lambda number: 16 <= number <= 2048)
positive = _number(float, "a number above 0", lambda number: 0 < number < math.inf)
share = _number(float, "a number above 0 and up to 1", lambda number: 0 < number <= 1)


def text(value: Any) -> str:
    """MONAI turns `#` into `::` in every string."""
    if isinstance(value, bool):
        raise ValueError("a value")
    return str(value).replace("::", "#")


def path(value: Any) -> str:
    return str(Path(text(value)).expanduser())


def name(value: Any) -> str:
    cleaned = text(str(value)).strip(" '\"")
    if cleaned.startswith(("$", "@", "%")):  # once it is stored in a config, MONAI would run it
        raise ValueError("names that do not start with $, @ or %")
    return cleaned


def _items(value: Any, brackets: str) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else str(value).strip(brackets).split(",")


def names(value: Any) -> tuple[str, ...]:
    return tuple(filter(None, map(name, _items(value, "[]()"))))


def classes(value: Any) -> tuple[str, ...]:
    found = names(value)
    if len(found) < 2 or len(set(map(canonical, found))) < len(found):
        raise ValueError("two or more different names, such as intact,torn")
    return found


def pairs(value: Any) -> dict[str, str]:
    if isinstance(value, Mapping):
        found = [list(pair) for pair in value.items()]
    else:
        found = [re.split("=" if "=" in str(item) else "(?<!:):(?!:)", str(item)) for item in _items(value, "{}")]
    if any(len(pair) != 2 for pair in found):
        raise ValueError("pairs such as a=b,c=d")
    found = [[text(str(part)).strip(" '\"") for part in pair] for pair in found]
    if repeated := [key for key, times in Counter(key for key, _ in found).items() if times > 1]:
        raise ValueError(f"each name once, not {repeated[0]} twice")
    return {pair[0]: pair[1] for pair in found}


def shares(value: Any) -> dict[str, float]:
    with suppress(ValueError):
        return {key: float(number) for key, number in pairs(value).items()}
    raise ValueError("shares such as train=0.8,val=0.2,test=0")


def device(value: Any) -> Any:
    try:
        named = torch.device(anything(value))
        if named.type != "cuda":
            torch.empty(0, device=named)
        elif (named.index or 0) >= torch.cuda.device_count():
            raise RuntimeError("no such card")
    except Exception:  # each backend that is absent has its own kind
        raise ValueError("cpu, or a card that PyTorch finds on this machine, such as cuda or cuda:1") from None
    return anything(value)


def plane(value: Any) -> str:
    return check_plane(str(value).lower())


def split(value: Any) -> str:
    return value if value == "all" else parse_split(str(value))


def weights(value: Any) -> bool | str:
    return BOOLEANS[str(value).lower()] if str(value).lower() in BOOLEANS else path(value)


def precision(value: Any) -> torch.dtype:
    if str(value).removeprefix("torch.") not in _PRECISIONS:
        raise ValueError("bfloat16, float16 or float32")
    return _PRECISIONS[str(value).removeprefix("torch.")]


TEXTUAL = (text, path, name, names, classes, pairs, weights)  # these want a command line's word as it was typed
