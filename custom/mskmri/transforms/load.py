"""Loaders. They only load: MONAI Deploy's stock operator drops each transform whose name has "LoadImage"."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from monai.config import KeysCollection
from monai.transforms import MapTransform

from mskmri.errors import UserError
from mskmri.io.exam import read_exam
from mskmri.io.geometry import PLANES, check_plane
from mskmri.io.series.choice import SeriesRules
from mskmri.io.study import paths_of, read_study


class LoadImageExamd(MapTransform):
    """`read_exam` on each key. An item's own "series", "side" and "files" entries are passed on to it.

    Args:
        plane: picks the series of a study.
        rules: the fields of `SeriesRules`.
    """

    def __init__(
        self,
        keys: KeysCollection,
        *,
        plane: str | None = None,
        rules: Mapping[str, Any] | None = None,
        trust_placeholder: bool = False,
    ) -> None:
        super().__init__(keys)
        self.plane = plane and check_plane(plane)
        self.read = partial(read_exam, rules=SeriesRules(**(rules or {})), trust_placeholder=trust_placeholder)

    def paths(self, exam: Path) -> list[Path]:
        """What is read for this exam, so that a cache can watch it."""
        return [exam]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        for key in self.key_iterator(item):
            choice: dict[str, Any] = {name: item.get(name) for name in ("series", "side", "files")}
            item[key] = self.read(item[key], self.plane, **choice)
        return item


class LoadImageStudyd(MapTransform):
    """Load every usable series of a study. It returns an item for each, and `Compose` applies what follows to each.

    Args:
        plane: in which to slice a near-isotropic volume that has no DICOM headers.
    """

    paths = staticmethod(paths_of)

    def __init__(self, keys: KeysCollection, *, plane: str, rules: Mapping[str, Any] | None = None) -> None:
        super().__init__(keys)
        self.read = partial(read_study, plane=check_plane(plane), rules=SeriesRules(**(rules or {})))

    def __call__(self, data: Mapping[Hashable, Any]) -> list[dict[Hashable, Any]]:
        choice: dict[str, Any] = {name: data.get(name) for name in ("series", "side", "files")}
        return [{**data, self.keys[0]: image} for image in self.read(data[self.keys[0]], **choice)]


class LoadImagePlanesd(MapTransform):
    """Load several planes of one exam, each under its own name. An exam that lacks one is refused.

    The planes are the series of a study, the axes of a near-isotropic block, files or folders named after the planes
    inside the exam's folder, or files of one name in sibling folders named after the planes, as in MRNet.
    A "series" entry names one series for each plane, separated by `|`.
    """

    def __init__(
        self,
        keys: KeysCollection,
        *,
        planes: Sequence[str],
        rules: Mapping[str, Any] | None = None,
        trust_placeholder: bool = False,
    ) -> None:
        super().__init__(keys)
        self.planes = [check_plane(plane) for plane in planes]
        self.read = partial(read_exam, rules=SeriesRules(**(rules or {})), trust_placeholder=trust_placeholder)

    def paths(self, exam: Path) -> list[Path]:
        if exam.parent.name in PLANES:
            return [exam.parent.with_name(plane) / exam.name for plane in self.planes]
        inside = {path.name.partition(".")[0].lower(): path for path in exam.iterdir()} if exam.is_dir() else {}
        return [inside.get(plane, exam / plane) if inside.keys() & PLANES else exam for plane in self.planes]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        item = dict(data)
        exam = Path(item[self.keys[0]])
        names = str(item["series"]).split("|") if item.get("series") else [""] * len(self.planes)
        if len(names) != len(self.planes):
            raise UserError(f"{exam}: name one series for each plane, as in {'|'.join(self.planes)}.")
        for plane, path, name in zip(self.planes, self.paths(exam), names, strict=True):
            if path != exam and not path.exists():
                raise UserError(
                    f"{exam}: its {plane} plane is missing. The model needs it as {Path(*path.parts[-2:])}."
                )
            files = item.get("files") if path == exam else None
            item[plane] = self.read(path, plane, series=name or None, side=item.get("side"), files=files)
            if path == exam and exam.parent.name not in PLANES and not item[plane].meta["exam"].has_geometry:
                raise UserError(
                    f"{exam}: it is one stack, and the model needs {', '.join(self.planes)}. "
                    "Put each plane in a folder of that name."
                )
        return item
