"""`mskmri install`: add a host to this environment with pip. It needs no index that has mskmri itself."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from mskmri.errors import UserError
from mskmri.tools.wheels import requirements, write_wheel

MONAI_LABEL = "monailabel==0.8.5"
_STAND_IN = (
    '"""An empty stand-in. MONAI Label imports pydicom-seg, which needs pydicom 2, only to convert DICOM SEG."""\n'
)


def _pip(*arguments: object) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "install", *map(str, arguments)], check=False).returncode:
        raise UserError("pip failed; its own message is above.")


def install(extra: str) -> None:
    _pip(*requirements(extra))
    if extra == "label":  # its own pins cannot be met beside pydicom 3 and NumPy 2
        _pip("--no-deps", MONAI_LABEL)
        if importlib.util.find_spec("pydicom_seg") is None:
            name = "mskmri_pydicom_seg_stand_in"
            info = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n"}
            with tempfile.TemporaryDirectory() as scratch:
                _pip(write_wheel(Path(scratch), name, "1", {"pydicom_seg.py": _STAND_IN.encode()}, info))
