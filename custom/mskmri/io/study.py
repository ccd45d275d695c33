"""`read_study`: every usable series of a study, each in its own plane."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from monai.data import MetaTensor

from mskmri.errors import UserError
from mskmri.io import exam, formats, geometry
from mskmri.io.discovery import without_masks
from mskmri.io.series.choice import Series, SeriesRules, usable_series
from mskmri.io.volume import MAX_VOXELS, Identity, Volume
from mskmri.io.walk import files_in

MAX_SERIES = 32
_MASK_LEVELS = 16  # a volume with no more grey values than this was drawn, not scanned

Readers = list[tuple[str, Callable[[], Volume]]]  # each series' name, and how to read it


def paths_of(path: Path) -> list[Path]:
    """The study itself or, as in MRNet, its files of one name in sibling folders that are named after planes."""
    siblings = [
        path.parent.with_name(own) / path.name for own in geometry.PLANES if path.parent.name in geometry.PLANES
    ]
    return [sibling for sibling in siblings if sibling.exists()] or [path]


def read_study(
    path: str | os.PathLike,
    plane: str,
    *,
    rules: SeriesRules,
    series: str | None = None,
    side: str | None = None,
    files: Sequence[Path] | None = None,
) -> list[MetaTensor]:
    """Each series as `read_exam` would give it. Those that cannot be used are named in each one's `left_out`.

    Args:
        plane: in which to slice a near-isotropic volume that has no DICOM headers.
        series: the names of those to read, separated by `|`.
    """
    path, side = Path(path), geometry.check_side(side)
    with exam.reading(path) as source:
        files = files or [file for own in paths_of(source) for file in files_in(own)]
        if dicoms := exam.dicom_files(files):
            with exam.described(dicoms, rules, side) as (study, identity):
                usable = usable_series(study, rules, series, side)
                volumes = _read_all([(s.stack.label, partial(_dicom, s, identity, rules, side)) for s in usable])
        else:
            volumes = _read_all(_other_readers(source, files, series, plane, rules))
            for volume in volumes:
                volume.info.identity = Identity(side=side or "")
        return [exam.as_image(volume, volume.info.plane, rules) for volume in volumes]


def _dicom(series: Series, identity: Identity, rules: SeriesRules, side: str | None) -> Volume:
    volume = exam.read_series(series, identity, rules, side)
    nearest = geometry.plane_of(geometry.normal_of(volume.affine, 2), oblique=False)
    volume.info.plane, volume.info.slice_axis = nearest if series.plane == geometry.OBLIQUE else series.plane, 2
    return volume


def _other_readers(root: Path, files: Sequence[Path], names: str | None, plane: str, rules: SeriesRules) -> Readers:
    """A series is a volume's file, or a folder of slice images."""
    files = without_masks(root, files)
    sources: dict[Path, list[Path]] = {file: [file] for file in files if formats.reader_for(file)}
    if not sources:
        for file in files:
            if file.suffix.lower() in formats.IMAGE_SUFFIXES:
                sources.setdefault(file.parent, []).append(file)
    readers: Readers = []
    for source, own in (sources or {root: list(files)}).items():
        is_sibling = source.parent.name in geometry.PLANES and source.name == root.name
        name = source.parent.name if is_sibling else formats.stem_of(source.name)
        if not names or name.lower() in names.lower().split("|"):
            readers.append((name, partial(_other, own, name, plane, rules)))
    if not readers:
        raise UserError(f"no series is called {names!r}. Name its files without their suffix, separated by |")
    return readers


def _other(files: Sequence[Path], name: str, plane: str, rules: SeriesRules) -> Volume:
    volume = exam.as_stack(exam.read_other(files, trust_placeholder=False))
    info, affine, shape = volume.info, volume.affine, volume.voxels.shape
    info.series, info.plane = name, exam.plane_named(Path(name))
    if info.has_geometry and geometry.can_reslice(affine, shape):
        info.plane = info.plane or plane
    elif info.has_geometry:
        info.slice_axis, side = geometry.stack_axis(affine, shape), geometry.side_from_position(affine, shape)
        normal = geometry.normal_of(affine, info.slice_axis)
        info.plane = geometry.plane_of(normal, oblique=rules.oblique and bool(side), side=side, named=info.plane)
    return volume


def _read_all(readers: Readers) -> list[Volume]:
    """One that is objected to is left out too, unless that would leave none. Copies count once."""
    if len(readers) > MAX_SERIES:
        raise UserError(f"it has {len(readers)} series, past the limit of {MAX_SERIES}. Name some with --series")
    volumes: list[Volume] = []
    left_out = []
    for name, read in readers:
        if isinstance(volume := _attempt(read), str):
            left_out.append(f"series {name} was left out: {volume}")
            continue
        if not any(_are_equal(volume.voxels, own.voxels) for own in volumes):
            volumes.append(volume)
        if sum(own.voxels.size for own in volumes) > MAX_VOXELS:
            raise UserError(f"its series have more than {MAX_VOXELS:,} voxels in all. Name some with --series")
    if not volumes:
        raise UserError(f"none of its series can be used ({'; '.join(left_out)})")
    scanned, drawn = list[Volume](), list[Volume]()
    for volume in volumes:
        (drawn if _is_drawn(volume.voxels) else scanned).append(volume)
    if scanned:
        left_out += [f"series {own.info.series} was left out: it has as few grey values as a mask" for own in drawn]
        volumes = scanned
    kept = [volume for volume in volumes if not volume.info.objections]
    for volume in volumes:
        if kept and (texts := [own.text for own in volume.info.objections]):
            left_out.append(f"series {volume.info.series} was left out: {' and '.join(texts)}")
        volume.info.left_out = left_out
    return kept or volumes


def _is_drawn(voxels: np.ndarray) -> bool:
    """A mask can have any name, and would give the label away. A few voxels settle it for a scan."""
    return all(len(np.unique(part)) <= _MASK_LEVELS for part in (voxels[::4, ::4, ::4], voxels))


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """A few voxels settle it for nearly all series that differ."""
    return np.array_equal(first[::8, ::8], second[::8, ::8]) and np.array_equal(first, second)


def every_series(
    path: Path, side: str | None = None, files: Sequence[Path] | None = None
) -> list[tuple[str, Volume | str]]:
    """For a person to look at: each series of one side by its name, or why it cannot be read. Localisers come last."""
    with exam.reading(path) as source:
        files, rules = files or [file for own in paths_of(source) for file in files_in(own)], SeriesRules()
        if not (dicoms := exam.dicom_files(files)):
            return _read_each(_other_readers(source, files, None, "axial", rules))
        with exam.described(dicoms, rules, side) as (study, identity):
            shown = sorted(
                (s for s in study if not side or s.side in (side, None)), key=lambda s: rules.excludes(s.role)
            )
            return _read_each([(s.stack.label, partial(_dicom, s, identity, rules, side)) for s in shown])


def _read_each(readers: Readers) -> list[tuple[str, Volume | str]]:
    found, voxels = list[tuple[str, Volume | str]](), 0
    for name, read in readers:
        volume = _attempt(read) if voxels <= MAX_VOXELS else f"the series before it have over {MAX_VOXELS:,} voxels"
        voxels += volume.voxels.size if isinstance(volume, Volume) else 0
        found.append((name, volume))
    return found


def _attempt(read: Callable[[], Volume]) -> Volume | str:
    try:
        return read()
    except UserError as error:
        return str(error).removesuffix(".")
    except Exception as error:  # a parser can raise anything on a damaged file
        return f"it cannot be read ({type(error).__name__})"
