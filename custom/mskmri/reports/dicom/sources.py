"""What every result takes from its source images and its model.

Every UID follows from those two, so an archive that gets a result twice keeps it once.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import highdicom as hd
from pydicom import Dataset

from mskmri import __version__
from mskmri.errors import UserError
from mskmri.files import digest
from mskmri.io.dicom.files import read_header, sop_class, sop_instance
from mskmri.io.dicom.writer import TYPE_2
from mskmri.io.volume import ExamInfo
from mskmri.model.trained import Model

RESEARCH_USE = "For research use only. Not a medical device, and not for diagnosis."
_IDENTIFIERS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")


def uid_of(*parts: Any) -> hd.UID:
    return hd.UID(f"2.25.{int(digest(*parts), 16)}")


def short(text: str) -> str:
    """As a long string of DICOM may hold it."""
    return " ".join(text.replace("\\", "/").split()).encode()[:64].decode(errors="ignore").strip()


class Sources:
    """The headers of the images that were scored.

    Args:
        edition: tells apart results from the same images, as when their study has gained others.
    """

    def __init__(self, info: ExamInfo, read: Callable[[Path], Dataset] = read_header, edition: str = "") -> None:
        if not info.sources:
            raise UserError("it is not DICOM, so there is no study to report in. Use the bundle's inference.json.")
        self.side, self.side_is_stated = info.identity.side, info.side_is_stated
        self.frames: dict[Path, list[int]] = {}
        for path, frame in (source for plane in (info, *info.others) for source in plane.sources):
            self.frames.setdefault(path, []).extend([] if frame is None else [frame + 1])
        self.headers = [read(path) for path in self.frames]
        self.header_of = dict(zip(self.frames, self.headers, strict=True))
        for header in self.headers:
            header.SOPClassUID, header.SOPInstanceUID = sop_class(header), sop_instance(header)
        if lacking := [key for key in _IDENTIFIERS if not all(header.get(key) for header in self.headers)]:
            raise UserError(f"its images have no {lacking[0]}, so no report can refer to them. Export the study again.")
        self.study = self.headers[0].StudyInstanceUID
        images = [(header.SOPInstanceUID, own) for header, own in zip(self.headers, self.frames.values(), strict=True)]
        self.key = digest(self.study, sorted(images), *filter(None, [edition]))

    def evidence(self) -> list[Dataset]:
        """With empty patient and study attributes, which highdicom accepts whatever the source holds."""
        datasets: list[Any] = [Dataset() for _ in self.headers]
        for dataset, header in zip(datasets, self.headers, strict=True):
            dataset.update(dict.fromkeys(TYPE_2) | {key: header.get(key) for key in _IDENTIFIERS})
        return datasets

    def references(self) -> list[hd.sr.SourceImageForMeasurementGroup]:
        return [
            hd.sr.SourceImageForMeasurementGroup(header.SOPClassUID, header.SOPInstanceUID, sorted(set(frames)) or None)
            for header, frames in zip(self.headers, self.frames.values(), strict=True)
        ]

    def adopt(self, dataset: Dataset, *more: str) -> Dataset:
        """Give `dataset` the source's patient and study, exactly as they are."""
        dataset.SpecificCharacterSet = "ISO_IR 192"
        for key in (*TYPE_2, "IssuerOfPatientID", "StudyDescription", *more):
            if key in self.headers[0]:
                dataset[key] = copy.deepcopy(self.headers[0][key])
        if name := dataset.get("PatientName"):  # a name keeps its first encoding unless it is made again
            dataset.PatientName = str(name)
        dataset.ReferringPhysicianName = str(dataset.get("ReferringPhysicianName") or "")
        return dataset


def model_key(model: Model) -> str:
    """Differs between any two models that could report differently."""
    return digest(
        model.identity,
        *(part for own in model.findings for part in (own.name, own.classes)),
        bool(model.description.int8),
    )


def subject_of(finding: str, model: Model, sources: Sources) -> str:
    """Such as `ACL tear, left knee`."""
    part = model.description.rules["body_part"] or "joint"
    return f"{finding}, {sources.side} {part}" if sources.side else f"{finding}, {part} of unknown side"


def series_tags(
    kind: str, number: int, model: Model, sources: Sources, of: tuple, instance: object = ""
) -> dict[str, Any]:
    """`of` is the finding's name, and whatever else tells this series from the exam's others of its `kind`."""
    return {
        "series_instance_uid": uid_of(kind, model_key(model), sources.key, of),
        "series_number": number,
        "sop_instance_uid": uid_of(kind, model_key(model), sources.key, of, instance),
        "series_description": short(f"Research {kind}: {subject_of(of[0], model, sources)}"),
        "manufacturer": "mskmri",
        "manufacturer_model_name": short(model.description.title),
        "device_serial_number": model.identity,
        "software_versions": __version__,
    }


def naming_the_algorithm(dataset: Dataset, model: Model) -> Dataset:
    """As the IHE AI Results profile asks."""
    algorithm = Dataset()
    algorithm.PurposeOfReferenceCodeSequence = [hd.sr.CodedConcept("Newcode1", "99IHE", "Processing Algorithm")]
    algorithm.Manufacturer, algorithm.ManufacturerModelName = "mskmri", short(model.description.title)
    algorithm.SoftwareVersions, algorithm.DeviceUID = model.version.rpartition(" ")[2], uid_of(model_key(model))
    dataset.ContributingEquipmentSequence = [algorithm]
    return dataset
