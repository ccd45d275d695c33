"""Synthetic knees and shoulders, as DICOM studies with a table and lesion masks. They show the workflow only.

A joint is a list of capsules in millimetres (x lateral, y anterior, z superior), painted one over another. Size,
pose, side, shading, gain, noise and slice count vary, and healthy joints also hold bright fluid, so that brightness
alone does not give the label away.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
from nibabel.affines import apply_affine, from_matvec
from pydicom.uid import generate_uid
from scipy.spatial.transform import Rotation

from mskmri.datasets.records import SPLITS
from mskmri.datasets.splits import stratified_split
from mskmri.files import write_csv
from mskmri.io.dicom.writer import write_series
from mskmri.io.geometry import DISPLAY, PLANES
from mskmri.io.volume_files import nifti_image

CLASSES = {"knee": ("intact", "torn"), "shoulder": ("normal", "partial", "full")}
MAIN_PLANE = {"knee": "sagittal", "shoulder": "coronal"}
# Signal on a fluid-sensitive series and on T1.
_SIGNAL = {"fat": (0.8, 0.95), "muscle": (0.3, 0.4), "bone": (0.2, 0.85), "fibre": (0.04, 0.05), "fluid": (0.95, 0.25)}
_FIELD_OF_VIEW = 130.0
_SLAB = 32.0
# A knee's further findings, each with its lesion's centre and radius. The menisci differ only in their side, and lie
# outside the sagittal series. Only the axial series reaches the cyst.
KNEE_FINDINGS = {"Medial meniscus": ((-27, 0, -4), 6), "Lateral meniscus": ((27, 0, -4), 6), "Cyst": ((-26, -33, 0), 8)}


class Capsule(NamedTuple):
    """Every point within `radius` of the line from `start` to `end`."""

    tissue: str
    start: Sequence[float] | np.ndarray
    end: Sequence[float] | np.ndarray
    radius: float

    def coverage(self, points: np.ndarray) -> np.ndarray:
        start = np.asarray(self.start, dtype=np.float32)
        axis, offset = np.asarray(self.end, dtype=np.float32) - start, points - start
        along = (offset @ axis / max(float(axis @ axis), 1e-6)).clip(0, 1)
        offset -= along[..., None] * axis
        return (self.radius + 0.5 - np.sqrt(np.einsum("...i,...i", offset, offset))).clip(0, 1)


def _bone(start: Sequence[float], end: Sequence[float], radius: float) -> list[Capsule]:
    return [Capsule("fibre", start, end, radius + 1.5), Capsule("bone", start, end, radius)]


def _pockets(random: np.random.Generator, places: Sequence[Sequence[float]]) -> list[Capsule]:
    """Harmless fluid, at some of `places`."""
    centres = [np.add(place, random.uniform(-1, 1, 3) * [10, 4, 4]) for place in places if random.random() < 0.5]
    return [Capsule("fluid", centre, centre + random.uniform(-4, 4, 3), random.uniform(2, 4.5)) for centre in centres]


def _further(random: np.random.Generator, names: Sequence[str]) -> list[Capsule]:
    places = [
        (np.add(centre, random.uniform(-2, 2, 3)), radius) for centre, radius in map(KNEE_FINDINGS.__getitem__, names)
    ]
    return [Capsule("fluid", centre, centre, radius * random.uniform(0.85, 1.15)) for centre, radius in places]


def _knee(random: np.random.Generator, label: int) -> tuple[list[Capsule], Capsule | None]:
    femoral, tibial = (
        np.array([2, -13, 16]) + random.uniform(-2, 2, 3),
        np.array([-1, 12, -16]) + random.uniform(-2, 2, 3),
    )
    centre = femoral + random.uniform(0.3, 0.7) * (tibial - femoral)
    lesion = Capsule("fluid", centre - [3, 0, 0], centre + [3, 0, 0], random.uniform(4, 7))  # noqa: RUF005
    parts = [
        Capsule("fat", (0, -4, -90), (0, -4, 90), 54),
        Capsule("muscle", (0, -4, -90), (0, -4, 90), 48),
        *_bone((0, 4, 40), (0, 8, 90), 17),
        *_bone((-22, 4, 28), (22, 4, 28), 17),
        *_bone((0, 0, -40), (0, -2, -90), 17),
        *_bone((-22, 2, -34), (22, 2, -34), 16),
        *_bone((-6, 37, 28), (6, 37, 32), 8),
        Capsule("fibre", (0, 38, 18), (0, 24, -40), 3),
        Capsule("fibre", (-7, 0, 10), (-6, -20, -20), 3.5),
        Capsule("fibre", femoral, tibial, random.uniform(4, 5.5)),
        *_pockets(random, [(0, 30, 50), (0, -42, 0), (0, 4, -42), (0, -36, 40)]),
    ]
    return parts, lesion if label else None


def _shoulder(random: np.random.Generator, label: int) -> tuple[list[Capsule], Capsule | None]:
    centre = np.array([random.uniform(4, 16), random.uniform(-2, 2), 0])
    centre[2] = 22 - centre[0] / 4 - (2 if label == 1 else 0)
    reach = np.array([0, 8, 0])
    lesion = Capsule(
        "fluid", centre - reach, centre + reach, random.uniform(3.5, 4.8) if label == 1 else random.uniform(7.5, 10)
    )
    parts = [
        Capsule("fat", (-70, 0, -8), (6, 0, -8), 54),
        Capsule("muscle", (-70, 0, -12), (6, 0, -12), 46),
        *_bone((14, 0, -30), (18, 0, -90), 12),
        *_bone((8, 0, -10), (8, 0, -10), 24),
        *_bone((-30, 0, -20), (-30, 0, 2), 8),
        *_bone((-40, 0, 38), (12, 0, 36), 4),
        *(Capsule("fibre", (-34, y, 24), (6, y, 21), 4.5) for y in (-12, -6, 0, 6, 12)),
        *(Capsule("fibre", (6, y, 21), (28, y, 12), 4.5) for y in (-12, -6, 0, 6, 12)),
        *_pockets(random, [(-14, 0, -42), (-48, 0, -20), (36, 0, -40)]),
    ]
    return parts, lesion if label else None


def _scan(pose: np.ndarray, frame: np.ndarray, plane: str, side: int, slices: int) -> tuple[np.ndarray, np.ndarray]:
    """The affine of a (column, row, slice) stack in `plane` of the scanner's `frame`, and its points in the joint."""
    steps = DISPLAY[plane][::-1].T * [_FIELD_OF_VIEW / side, _FIELD_OF_VIEW / side, _SLAB / slices]
    steps[:, 2] *= np.sign(np.linalg.det(steps))  # along the slices' normal, the order in which DICOM is read
    affine = np.eye(4)
    affine[:3] = np.column_stack([steps, -steps @ (np.array([side, side, slices]) - 1) / 2])
    affine = frame @ affine
    points = apply_affine(np.linalg.inv(pose) @ affine, np.moveaxis(np.indices((side, side, slices)), 0, -1))
    return affine, points.astype(np.float32)


def _paint(parts: Sequence[Capsule], points: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    """The fluid-sensitive image and the T1."""
    images = np.zeros((2, *points.shape[:3]), dtype=np.float32)
    for part in parts:
        signal = np.array(_SIGNAL[part.tissue], dtype=np.float32) * np.float32(random.uniform(0.85, 1.1))
        images += (signal[:, None, None, None] - images) * part.coverage(points)
    images *= 1 + points @ random.uniform(-0.002, 0.002, 3)
    noise = random.normal(0, random.uniform(0.015, 0.04), (2, *images.shape))
    return list((np.hypot(images + noise[0], noise[1]) * random.uniform(300, 3000)).astype(np.uint16))


def _write_study(
    root: Path,
    name: str,
    joint: str,
    label: int,
    seed: list[int],
    size: int,
    planes: Sequence[str],
    further: Sequence[str],
) -> None:
    random = np.random.default_rng(seed)
    parts, lesion = (_knee if joint == "knee" else _shoulder)(random, label)
    parts += ([lesion] if lesion else []) + _further(random, further)
    side = random.choice([-1, 1])  # left or right
    frame = np.eye(4)
    turn = side * random.uniform(*((20, 45) if joint == "shoulder" else (-10, 10)))
    frame[:3] = np.column_stack([Rotation.from_euler("z", turn, degrees=True).as_matrix(), [side * 90, 0, 0]])
    pose = np.eye(4)
    tilt = Rotation.from_rotvec(DISPLAY[MAIN_PLANE[joint]][0] * random.uniform(-12, 12), degrees=True).as_matrix()
    shift = random.uniform(-1, 1, 3) * np.where(DISPLAY[MAIN_PLANE[joint]][0], 3, 12)
    if joint == "knee":  # up or down, so that the middle of the picture misses the ligament
        shift[1:] = shift[1] / 3, random.choice([-1, 1]) * random.uniform(20, 28)
    pose[:3] = np.column_stack([tilt @ np.diag([side, 1, 1]) * random.uniform(0.85, 1.12), shift])
    pose = frame @ pose

    study = {
        "StudyInstanceUID": generate_uid(entropy_srcs=["mskmri phantom", joint, str([seed, label, size, planes])]),
        "PatientID": f"{joint}-{seed[0]}-{name}",
        "PatientName": f"Phantom^{name}",
        "BodyPartExamined": joint.upper(),
        "Laterality": "R" if side > 0 else "L",
    }
    affine, points = _scan(pose, frame, "axial", 32, 2)
    localiser = {"SeriesNumber": 1, "SeriesDescription": "Localiser", "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}
    write_series(root / name / "1", _paint(parts, points, random)[1], affine, **study, **localiser)
    for plane in planes:
        level = frame @ from_matvec(np.eye(3), [0, 0, shift[2] * (plane == "axial")])  # through the joint line
        affine, points = _scan(pose, level, plane, size, int(random.integers(6, 10)))
        fluid, t1 = _paint(parts, points, random)
        series = {3 + PLANES.index(plane): (fluid, "T2", 3500, 70)}
        if plane == MAIN_PLANE[joint]:
            series[2] = t1, "T1", 550, 12
            mask = lesion.coverage(points) > 0.5 if lesion else np.zeros(fluid.shape)
            nibabel.save(nifti_image(mask.astype(np.uint8), affine), root.with_name("masks") / f"{name}.nii.gz")
        for number, (voxels, contrast, repetition, echo) in series.items():
            tags = {"SeriesNumber": number, "SeriesDescription": f"{plane[:3].upper()} {contrast}"}
            write_series(
                root / name / str(number), voxels, affine, RepetitionTime=repetition, EchoTime=echo, **study, **tags
            )


def write_phantoms(
    folder: Path,
    joint: str,
    counts: Sequence[int],
    *,
    size: int = 96,
    seed: int = 0,
    shares: Sequence[float] = (0.55, 0.15, 0.3),
    planes: Sequence[str] | None = None,
    findings: bool = False,
) -> Path:
    """Write `exams/`, `masks/` and `labels.csv` into `folder`.

    Args:
        joint: "knee" or "shoulder".
        counts: the exams of each class.
        shares: of train, val and test.
        planes: those with a fluid-sensitive series. By default, the one that the joint's bundle reads.
        findings: also give knees all three planes and `KNEE_FINDINGS`, each with a column.
    """
    (folder / "masks").mkdir(parents=True, exist_ok=True)
    labels = np.random.default_rng(seed).permutation(np.repeat(range(len(counts)), counts)).tolist()
    planes, names = planes or (PLANES if findings else [MAIN_PLANE[joint]]), list(KNEE_FINDINGS) * findings
    further = (np.random.default_rng([seed, 1]).random((len(labels), len(names))) < 0.4).astype(int).tolist()
    classes = [list(enumerate([label, *own])) for label, own in zip(labels, further, strict=True)]
    splits = stratified_split(classes, range(len(labels)), dict(zip(SPLITS, shares, strict=True)), seed)
    rows = []
    for index, (label, split) in enumerate(zip(labels, splits, strict=True)):
        name, has = f"{index:04d}", dict(zip(names, further[index], strict=True))
        _write_study(folder / "exams", name, joint, label, [seed, index], size, planes, [n for n in has if has[n]])
        row: dict[str, object] = {
            "image": f"exams/{name}",
            "label": CLASSES[joint][label],
            "patient_id": f"{joint}-{seed}-{name}",
        }
        row |= {"ACL": row["label"], **has} if findings else {}
        rows.append(row | {"split": split, "mask": f"masks/{name}.nii.gz", "synthetic": "yes"})
    write_csv(folder / "labels.csv", list(rows[0]), rows)
    return folder
