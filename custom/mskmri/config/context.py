"""What MONAI does not tell an expression: which parser, bundle and command line it belongs to.

This is the only module that reads other libraries' stack frames. pyproject.toml bounds their versions, and
tests/config/test_context.py fails if a name here changes. `sys.argv` would be wrong under pytest, Label and export.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow
from monai.utils import ensure_tuple


@dataclass
class Call:
    """What is known of the call that is reading a config. A host that makes its own parser gives only that."""

    parser: Any = None
    bundle: Path | None = None
    files: tuple[str, ...] = ()
    overrides: dict[str, Any] = field(default_factory=dict)
    words: list[str] | None = None  # of the command line, before python-fire guessed their types


def current_call() -> Call:
    call, frame = Call(), inspect.currentframe()
    while frame is not None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, function) == (ConfigParser.__module__, "get_parsed_content") and call.parser is None:
            call.parser = frame.f_locals["self"]
        elif module == ConfigWorkflow.__module__ and call.bundle is None:
            call.bundle = getattr(frame.f_locals.get("self"), "config_root_path", Path("configs")).resolve().parent
        elif (module, function) == ("monai.bundle.scripts", "create_workflow") and not call.files:
            own = inspect.signature(ConfigWorkflow).parameters
            call.files = ensure_tuple(frame.f_locals["config_file"])
            call.overrides = {key: value for key, value in frame.f_locals["_args"].items() if key not in own}
        elif module == "monai.bundle.scripts" and call.bundle is None and frame.f_locals.get("config_file_"):
            call.bundle = Path(ensure_tuple(frame.f_locals["config_file_"])[0]).resolve().parents[1]  # as ckpt_export
        elif (module, function) == ("fire.core", "_Fire"):
            call.words = frame.f_locals["args"]
        frame = frame.f_back
    return call


def bundle_root() -> str:
    """The folder of the bundle whose config is being read, or "." if that cannot be known."""
    return str(current_call().bundle or ".")
