"""Wheels made without a build tool or a network. The package is on no index, so exports carry its wheel."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from wheel.wheelfile import WheelFile

from mskmri import __version__
from mskmri.config.workflows import BUNDLE_PARTS, BUNDLES
from mskmri.files import shipped

_TAG = "py3-none-any"


def write_wheel(folder: Path, name: str, version: str, files: Mapping[str, bytes], info: Mapping[str, str]) -> Path:
    """`info` has the files of the .dist-info folder, METADATA among them."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-{_TAG}.whl"
    layout = f"Wheel-Version: 1.0\nGenerator: mskmri\nRoot-Is-Purelib: true\nTag: {_TAG}\n"
    with WheelFile(path, "w") as wheel:
        for member, content in files.items():
            wheel.writestr(member, content)
        for member, text in {**info, "WHEEL": layout}.items():
            wheel.writestr(f"{wheel.dist_info_path}/{member}", text)
    return path


def own_wheel(folder: Path) -> Path:
    """The running code as a wheel, with the shipped bundles and overlays."""
    roots = {"mskmri/configs": shipped("configs")}
    roots |= {f"mskmri/bundles/{b}/{p}": shipped("bundles") / b / p for b in BUNDLES.values() for p in BUNDLE_PARTS}
    package = Path(__file__).parents[1]
    roots |= {f"mskmri/{path.name}": path for path in package.iterdir() if path.name not in ("bundles", "configs")}
    files = {
        Path(name, path.relative_to(root)).as_posix(): path.read_bytes()
        for name, root in roots.items()
        for path in sorted([root, *root.rglob("*")])
        if path.is_file() and path.suffix != ".pyc"
    }
    installed = metadata.distribution("mskmri")
    info = {
        name: text
        for name in ("METADATA", "entry_points.txt", "licenses/LICENSE")
        if (text := installed.read_text(name))
    }
    return write_wheel(folder, "mskmri", __version__, files, info)


def requirements(extra: str | None = None) -> list[str]:
    """What the package depends on, or what one of its extras adds."""
    lines = (line.partition(";") for line in metadata.requires("mskmri") or [])
    return [name.strip() for name, _, marker in lines if (extra in marker if extra else not marker)]
