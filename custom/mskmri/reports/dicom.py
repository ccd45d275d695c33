"""A prediction as DICOM objects in its own study: a TID 1500 structured report, and heatmaps as secondary captures."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.sr.codedict import codes

from mskmri import __version__
from mskmri.errors import UserError
from mskmri.files import digest
from mskmri.inference.predict import Explanation, Prediction
from mskmri.io.dicom.headers import LPS_TO_RAS
from mskmri.io.dicom.writer import TYPE_2
from mskmri.io.geometry import spacings
from mskmri.io.volume import ExamInfo
from mskmri.model.trained import Model
from mskmri.reports.pages import overlay, to_bytes

RESEARCH_USE = "For research use only. Not a medical device, and not for diagnosis."
_SCHEME = "99MSKMRI"  # a private coding scheme: class names are the user's own
_IDENTIFIERS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
_DEVICE_UID = "2.25.190418725394210837465019283746550192837"
_REPORT_SERIES, _HEATMAP_SERIES = 9901, 9902


class Sources:
    """The headers of the images that were scored, less everything but their identity and their study's."""

    def __init__(self, info: ExamInfo) -> None:
        if not info.sources:
            raise UserError("it is not DICOM, so there is no study to report in. Use the bundle's inference.json.")
        self.frames: dict[Path, list[int]] = {}
        for path, frame in info.sources + info.other_sources:
            self.frames.setdefault(path, []).extend([] if frame is None else [frame + 1])
        wanted: Any = [
            *_IDENTIFIERS,
            *TYPE_2,
            "IssuerOfPatientID",
            "StudyDescription",
            "Laterality",
            "BodyPartExamined",
        ]
        self.headers = [
            pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=wanted) for path in self.frames
        ]
        if lacking := [key for key in _IDENTIFIERS if not all(header.get(key) for header in self.headers)]:
            raise UserError(f"its images have no {lacking[0]}, so no report can refer to them. Export the study again.")
        self.study = self.headers[0].StudyInstanceUID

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


def _code(value: str, meaning: str) -> hd.sr.CodedConcept:
    return hd.sr.CodedConcept(value, _SCHEME, meaning.replace("\\", "/").encode()[:64].decode(errors="ignore"))


def _equipment(description: str, series_number: int, series_uid: str) -> dict[str, Any]:
    return {
        "series_instance_uid": series_uid,
        "series_number": series_number,
        "sop_instance_uid": hd.UID(),
        "series_description": description,
        "manufacturer": "mskmri",
        "software_versions": __version__,
    }


def structured_report(prediction: Prediction, model: Model, sources: Sources) -> Dataset:
    assert prediction.probabilities is not None and prediction.predicted is not None
    keys = [digest(name)[:8].upper() for name in model.classes]  # one class name has one code in every model
    algorithm = hd.sr.AlgorithmIdentification(model.description["name"], model.version)
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=hd.sr.TrackingIdentifier(hd.UID(), "Whole exam"),
        source_images=sources.references(),
        algorithm_id=algorithm,
        measurements=[
            hd.sr.Measurement(_code(f"P-{key}", f"Probability of {name}"), p, codes.UCUM.NoUnits)
            for key, name, p in zip(keys, model.classes, prediction.probabilities.tolist(), strict=True)
        ],
        qualitative_evaluations=[
            hd.sr.QualitativeEvaluation(
                _code("PREDICTION", "Predicted finding"),
                _code(f"C-{keys[prediction.predicted]}", model.classes[prediction.predicted]),
            )
        ],
    )
    comments = [RESEARCH_USE, f"The model predicts {model.decision.describe(model.classes)}.", *prediction.notes]
    group[0].ContentSequence.extend(hd.sr.TextContentItem(codes.DCM.Comment, text, "CONTAINS") for text in comments)
    device = hd.sr.DeviceObserverIdentifyingAttributes(_DEVICE_UID, name="mskmri")
    content = hd.sr.MeasurementReport(
        observation_context=hd.sr.ObservationContext(
            observer_device_context=hd.sr.ObserverContext(codes.DCM.Device, device)
        ),
        procedure_reported=hd.sr.CodedConcept("25056-3", "LN", "MRI unspecified body region"),
        imaging_measurements=[group],
    )
    with warnings.catch_warnings(action="ignore"):
        report = hd.sr.ComprehensiveSR(
            evidence=sources.evidence(),
            content=content,
            instance_number=1,
            is_complete=True,
            coding_schemes=[hd.coding_schemes.CodingSchemeIdentificationItem(_SCHEME, name="mskmri")],
            **_equipment("mskmri report, research use only", _REPORT_SERIES, hd.UID()),
        )
    return sources.adopt(report)


def heatmap_series(explanation: Explanation, sources: Sources) -> Sequence[Dataset]:
    """The slices as the network saw them, each with its map on top."""
    affine, series_uid = LPS_TO_RAS @ explanation.exam.affine, hd.UID()
    spacing = spacings(affine)
    directions = [*affine[:3, 2] / spacing[2], *affine[:3, 1] / spacing[1]]
    orientation = [
        "LPH"[i] if axis[i] > 0 else "RAF"[i]
        for axis in (directions[:3], directions[3:])
        for i in [np.abs(axis).argmax()]
    ]
    images = []
    for number, (grey, heat) in enumerate(
        zip(to_bytes(explanation.slices), to_bytes(explanation.maps), strict=True), 1
    ):
        with warnings.catch_warnings(action="ignore"):
            image = hd.sc.SCImage(
                pixel_array=np.asarray(overlay(grey, heat)),
                photometric_interpretation="RGB",
                bits_allocated=8,
                coordinate_system="PATIENT",
                patient_orientation=orientation,
                study_instance_uid=sources.study,
                instance_number=number,
                **_equipment("mskmri heatmap, research use only", _HEATMAP_SERIES, series_uid),
            )
        image.DerivationDescription, image.Laterality = f"Heatmap: {explanation.method}. {RESEARCH_USE}", None
        images.append(sources.adopt(image, "Laterality", "BodyPartExamined"))
    return images
