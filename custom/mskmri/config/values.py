"""The type of each setting. A parser that cannot take a value raises `ValueError` with what it needs instead."""

from __future__ import annotations

import math
import os
import re
from collections import Counter, UserDict, UserString
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mskmri.datasets.records import parse_split
from mskmri.errors import Cause
from mskmri.io.geometry import check_plane
from mskmri.model.trained import PATH_SETTINGS
from mskmri.spelling import canonical

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def boolean(value: Any) -> bool:
    if str(value).lower() not in _BOOLEANS:
        raise ValueError("true or false")
    return _BOOLEANS[str(value).lower()]


def _number(kind: type, expected: str, fits: Callable[[float], bool]) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        with suppress(ValueError, OverflowError):
            if (number := kind(float(str(value)))) == float(value) and fits(number):
                return number
        raise ValueError(expected)

    return parse


def _text(value: Any) -> Any:
    """MONAI turns `#` into `::` in every string, so text that has one travels as another type."""
    if isinstance(value, bool):
        raise ValueError("a value")
    if isinstance(value, os.PathLike | UserString):
        return value
    text = str(value).replace("::", "#")
    return UserString(text) if "#" in text else text


def _path(value: Any) -> Any:
    path = os.path.expanduser(str(_text(value)))  # noqa: PTH111 - a string, as MONAI users' expressions expect
    return Path(path) if "#" in path or isinstance(value, os.PathLike) else path


def _name(value: Any) -> str:
    return str(value).replace("::", "#").strip(" '\"")


def _names(value: Any) -> tuple[str, ...]:
    """A tuple, because MONAI would rewrite the strings in a list."""
    items = value if isinstance(value, list | tuple) else str(value).strip("[]()").split(",")
    return tuple(filter(None, map(_name, items)))


def _classes(value: Any) -> tuple[str, ...]:
    names = _names(value)
    if len(names) < 2 or len(set(map(canonical, names))) < len(names):
        raise ValueError("two or more different names, such as intact,torn")
    if any(name.startswith(("$", "@", "%")) for name in names):  # in metadata.json, MONAI would run them
        raise ValueError("names that do not start with $, @ or %")
    return names


def causes(value: Any) -> tuple[str, ...]:
    names = [name.lower().replace("-", "_") for name in _names(value)]
    if set(names) - {"all", *Cause}:
        raise ValueError(f"all, or some of {', '.join(Cause)}")
    return tuple(cause.value for cause in Cause if cause in names or "all" in names)


def _precision(value: Any) -> str | None:
    if value not in ("bfloat16", "float16", "float32"):
        raise ValueError("bfloat16, float16 or float32")
    return None if value == "float32" else f"$torch.{value}"


def _pairs(value: Any) -> UserDict:
    if not isinstance(value, Mapping):
        items = value if isinstance(value, list | tuple) else str(value).strip("{}").split(",")
        pairs = [re.split("=" if "=" in str(item) else "(?<!:):(?!:)", str(item)) for item in items]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError("pairs such as a=b,c=d")
        if repeated := [key for key, count in Counter(_name(key) for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"each name once, not {repeated[0]} twice")
        value = dict(pairs)
    return UserDict({_name(key): _name(target) for key, target in value.items()})


_WHOLE = _number(int, "a whole number from 1 up", lambda number: number >= 1)
PARSERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(PATH_SETTINGS, _path),
    **dict.fromkeys(("series", "operating_class", "finding"), _text),
    **dict.fromkeys(("epochs", "batch_size", "val_interval", "slices_per_pass"), _WHOLE),
    **dict.fromkeys(("label_map", "columns"), _pairs),
    **dict.fromkeys(("seed", "num_workers"), _number(int, "a whole number from 0 up", lambda number: number < 2**32)),
    "image_size": _number(int, "a whole number from 16 to 2048", lambda number: 16 <= number <= 2048),
    **dict.fromkeys(
        ("learning_rate", "stop_below"), _number(float, "a number above 0", lambda number: 0 < number < math.inf)
    ),
    "target_sensitivity": _number(float, "a number above 0 and up to 1", lambda number: 0 < number <= 1),
    "pretrained": lambda value: _BOOLEANS[str(value).lower()] if str(value).lower() in _BOOLEANS else _path(value),
    "plane": lambda value: check_plane(str(value).lower()),
    "precision": _precision,
    "split": lambda value: value if value == "all" else parse_split(str(value)),
    "classes": _classes,
    "group_by": _names,
    "findings": _names,
    "accept": causes,
}
