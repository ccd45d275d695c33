"""Wheels made without a build tool or a network. The package is on no index, so exports carry its wheel."""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from wheel.wheelfile import WheelFile

from mskmri import __version__
from mskmri.config.workflows import BUNDLES
from mskmri.files import shipped
from mskmri.tools.export.privacy import shareable

_TAG = "py3-none-any"
_SOURCES = ("**/*.py", "py.typed", "**/templates/*", "config/format_1/*.json", "tools/compare/sets.json")
_BUNDLE_FILES = (
    "LICENSE", "docs/README.md", "configs/train.json", "configs/evaluate.json", "configs/inference.json",
    "configs/metadata.json", "configs/logging.conf",
)  # fmt: skip
OVERLAYS = (
    "cached", "classical", "convnext", "cross_entropy", "densenet", "dinov2", "efficientnet", "elnet",
    "fast", "flips", "gated_attention", "googlenet", "late_stages", "literal", "mobilenet", "mrnet", "mrpyrnet_elnet",
    "mrpyrnet_mrnet", "mrpyrnet_slice_weight", "multi_gpu", "patches", "no_attention", "pavit_literal", "recommended",
    "resnet_space", "slice_transformer", "squared_penalty", "three_planes", "vgg", "vgg_weighted", "whole_study",
)  # fmt: skip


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


def _shipped_configs() -> dict[str, bytes]:
    """Named one by one, because a checkout's folders may also hold its user's files, and its user's paths."""
    files = {f"mskmri/configs/{name}.json": shipped("configs") / f"{name}.json" for name in OVERLAYS}
    for bundle in BUNDLES.values():
        files |= {f"mskmri/bundles/{bundle}/{name}": shipped("bundles") / bundle / name for name in _BUNDLE_FILES}
    contents = {member: path.read_bytes() for member, path in files.items() if path.exists()}
    for member, content in contents.items():
        if member.endswith(".json") and (config := shareable(json.loads(content))) != json.loads(content):
            contents[member] = json.dumps(config, indent=4).encode()
    return contents


def own_wheel(folder: Path) -> Path:
    """The running code as a wheel, with the shipped bundles and overlays."""
    package = Path(__file__).parents[1]
    paths = [path for pattern in _SOURCES for path in package.glob(pattern) if path.is_file()]
    files = {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in sorted(paths)}
    files |= _shipped_configs()
    installed = metadata.distribution("mskmri")
    info = {
        name: text
        for name in ("METADATA", "entry_points.txt", "licenses/LICENSE")
        if (text := installed.read_text(name))
    }
    return write_wheel(folder, "mskmri", __version__, files, info)


def requirements(extra: str = "") -> list[str]:
    """What the package depends on here, or what one of its extras adds."""
    found = []
    for line in metadata.requires("mskmri") or []:
        marker = Requirement(line).marker
        is_basic, is_needed = (not marker or marker.evaluate({"extra": own}) for own in ("", extra))
        if is_needed and not (extra and is_basic):
            found.append(line.partition(";")[0].strip())
    return found
