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

from mskmri.model.building import standalone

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


def normalised(value: Any) -> Any:
    """A file's value as the parser holds it."""
    return json.loads(json.dumps(value).replace("#", "::"))


def declared(id: str) -> Any:
    """The calling config's entry `id`, as JSON that stands alone."""
    return standalone(id, calling_parser())
