"""What MONAI does not tell an expression: which parser, files and command line it belongs to.

This is the only module that looks up the call stack. `sys.argv` would be wrong under pytest, Label and export.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow
from monai.utils import ensure_tuple

from mskmri.errors import UserError

SCRIPTS = "monai.bundle.scripts"


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def variables_of(module: str, function: str) -> Mapping[str, Any] | None:
    """The local variables of the nearest call to `module.function`, if this code runs inside one."""
    calls = (f for f in _frames() if f.f_code.co_name == function and f.f_globals.get("__name__") == module)
    return next((frame.f_locals for frame in calls), None)


def calling_parser() -> ConfigParser:
    if (call := variables_of(ConfigParser.__module__, "get_parsed_content")) is None:
        raise RuntimeError("This function is for `$` expressions in a bundle's config.")
    return call["self"]


def bundle_root() -> str:
    """The folder of the bundle whose config is being read, or "." if that cannot be known."""
    for frame in _frames():
        module = frame.f_globals.get("__name__")
        if module == ConfigWorkflow.__module__ and isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return str(workflow.config_root_path.resolve().parent)
        if module == SCRIPTS and (files := frame.f_locals.get("config_file_")):
            return str(Path(ensure_tuple(files)[0]).resolve().parents[1])
    return "."


def plain(value: Any) -> Any:
    """A config's value as JSON."""
    return json.loads(json.dumps(value, default=lambda item: dict(item) if isinstance(item, Mapping) else str(item)))


def normalised(value: Any) -> Any:
    """A file's value as the parser holds it."""
    return json.loads(json.dumps(value).replace("#", "::"))


def declared(id: str, parser: ConfigParser | None = None) -> Any:
    """The config under `id` as JSON that stands alone: references are followed and expressions evaluated."""
    parser = calling_parser() if parser is None else parser
    value = parser[id]
    if isinstance(value, dict):
        return {key: declared(f"{id}::{key}", parser) for key in value if key not in ("_desc_", "_requires_")}
    if isinstance(value, list):
        return [declared(f"{id}::{i}", parser) for i in range(len(value))]
    if isinstance(value, str) and value.startswith("@"):
        return declared(value[1:], parser)
    if isinstance(value, str) and value.startswith("$"):
        value = parser.get_parsed_content(id)
        if not isinstance(value, str | int | float | list | tuple | Mapping | Path | None):
            raise UserError(f"{id} is stored with the model, so it must be plain JSON or declared with _target_.")
    return plain(value)
