"""A prediction as DICOM objects in its own study: a TID 1500 structured report, and heatmaps as secondary captures.

Every UID follows from the model and the source images, so an archive that gets a result twice keeps it once.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.codedict import codes

from mskmri import __version__
from mskmri.errors import UserError
from mskmri.files import digest
from mskmri.inference.explain.explainer import Explanation
from mskmri.inference.predict import Answer, Prediction
from mskmri.io.dicom.files import read_header, sop_class, sop_instance
from mskmri.io.dicom.headers import LPS_TO_RAS
from mskmri.io.dicom.writer import TYPE_2
from mskmri.io.geometry import spacings
from mskmri.io.volume import ExamInfo
from mskmri.model.trained import Model
from mskmri.reports.pages import overlay, to_bytes

RESEARCH_USE = "For research use only. Not a medical device, and not for diagnosis."
_SCHEME = "99MSKMRI"  # a private coding scheme: findings and classes are the user's own
_IDENTIFIERS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
_SITES = {"knee": ("72696002", "SCT", "Knee"), "shoulder": ("16982005", "SCT", "Shoulder")}
_LATERALITY = {"left": codes.SCT.Left, "right": codes.SCT.Right}
_REPORT_SERIES, _HEATMAP_SERIES = 9901, 9902


def _uid(*parts: Any) -> hd.UID:
    return hd.UID(f"2.25.{int(digest(*parts), 16)}")


def _short(text: str) -> str:
    """As a long string of DICOM may hold it."""
    return " ".join(text.replace("\\", "/").split()).encode()[:64].decode(errors="ignore").strip()


class Sources:
    """The headers of the images that were scored."""

    def __init__(self, info: ExamInfo, read: Callable[[Path], Dataset] = read_header) -> None:
        if not info.sources:
            raise UserError("it is not DICOM, so there is no study to report in. Use the bundle's inference.json.")
        self.side, self.side_is_stated = info.identity.side, info.side_is_stated
        self.frames: dict[Path, list[int]] = {}
        for path, frame in (source for plane in (info, *info.others) for source in plane.sources):
            self.frames.setdefault(path, []).extend([] if frame is None else [frame + 1])
        self.headers = [read(path) for path in self.frames]
        for header in self.headers:
            header.SOPClassUID, header.SOPInstanceUID = sop_class(header), sop_instance(header)
        if lacking := [key for key in _IDENTIFIERS if not all(header.get(key) for header in self.headers)]:
            raise UserError(f"its images have no {lacking[0]}, so no report can refer to them. Export the study again.")
        self.study = self.headers[0].StudyInstanceUID
        images = [(header.SOPInstanceUID, own) for header, own in zip(self.headers, self.frames.values(), strict=True)]
        self.key = digest(self.study, sorted(images))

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


def _code(kind: str, name: str, meaning: str | None = None) -> hd.sr.CodedConcept:
    """One name has one code in every model."""
    return hd.sr.CodedConcept(f"{kind}-{digest(name)[:8].upper()}", _SCHEME, _short(meaning or name))


def _subject(finding: str, model: Model, sources: Sources) -> str:
    """Such as `ACL tear, left knee`."""
    part = model.description.rules["body_part"] or "joint"
    return f"{finding}, {sources.side} {part}" if sources.side else f"{finding}, {part} of unknown side"


def _series(kind: str, number: int, model: Model, sources: Sources, of: tuple, instance: object = "") -> dict[str, Any]:
    """`of` is the finding's name, and whatever else tells this series from the exam's others of its `kind`."""
    return {
        "series_instance_uid": _uid(kind, model_key(model), sources.key, of),
        "series_number": number,
        "sop_instance_uid": _uid(kind, model_key(model), sources.key, of, instance),
        "series_description": _short(f"Research {kind}: {_subject(of[0], model, sources)}"),
        "manufacturer": "mskmri",
        "manufacturer_model_name": _short(model.description.title),
        "device_serial_number": model.identity,
        "software_versions": __version__,
    }


def _naming_the_algorithm(dataset: Dataset, model: Model) -> Dataset:
    """As the IHE AI Results profile asks."""
    algorithm = Dataset()
    algorithm.PurposeOfReferenceCodeSequence = [hd.sr.CodedConcept("Newcode1", "99IHE", "Processing Algorithm")]
    algorithm.Manufacturer, algorithm.ManufacturerModelName = "mskmri", _short(model.description.title)
    algorithm.SoftwareVersions, algorithm.DeviceUID = model.version.rpartition(" ")[2], _uid(model_key(model))
    dataset.ContributingEquipmentSequence = [algorithm]
    return dataset


def _conclusion(answer: Answer, model: Model, sources: Sources) -> str:
    """Says the predicted class first, and no other as if it were the result."""
    finding, decision = answer.finding, answer.finding.decision
    text = f"{_subject(finding.name, model, sources)}: {answer.prediction}."
    if decision.positive is None:
        return f"{text} This is {finding.rule}."
    place = "reaches" if answer.predicted == decision.positive else "is below"
    probability = f"probability of {finding.classes[decision.positive]}, {answer.probabilities[decision.positive]:.3f}"
    return f"{text} The {probability}, {place} the threshold of {decision.threshold:.3f}."


def _measurement_group(answer: Answer, notes: Sequence[str], model: Model, sources: Sources) -> Any:
    name, part = answer.finding.name, model.description.rules["body_part"]
    sites = []
    if part:
        site = hd.sr.CodedConcept(*_SITES[part]) if part in _SITES else _code("S", part)
        sites.append(hd.sr.FindingSite(site, _LATERALITY.get(sources.side)))
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=hd.sr.TrackingIdentifier(_uid(name, sources.key), _subject(name, model, sources)),
        finding_sites=sites,
        source_images=sources.references(),
        algorithm_id=hd.sr.AlgorithmIdentification(model.description.title, model.version),
        measurements=[
            hd.sr.Measurement(_code("P", f"{name}/{own}", f"{name[:36]}: probability of {own}"), p, codes.UCUM.NoUnits)
            for own, p in zip(answer.finding.classes, answer.probabilities.tolist(), strict=True)
        ],
        # Not the group's "Finding", which a reader would take to be present.
        qualitative_evaluations=[
            hd.sr.QualitativeEvaluation(
                _code("F", name, f"{name[:46]}: predicted class"), _code("C", answer.prediction)
            )
        ],
    )
    comments = [_conclusion(answer, model, sources), *notes, RESEARCH_USE]
    if sources.side and not sources.side_is_stated:
        comments.insert(1, "No header names the side. It is taken from how the joint lay in the scanner.")
    group[0].ContentSequence.extend(hd.sr.TextContentItem(codes.DCM.Comment, text, "CONTAINS") for text in comments)
    return group


def structured_report(prediction: Prediction, model: Model, sources: Sources) -> Dataset:
    answers = list(prediction.answers.values())
    subject = answers[0].finding.name if len(answers) == 1 else f"{len(answers)} findings"
    device = hd.sr.DeviceObserverIdentifyingAttributes(_uid(model_key(model)), name=model.description.title)
    content = hd.sr.MeasurementReport(
        observation_context=hd.sr.ObservationContext(
            observer_device_context=hd.sr.ObserverContext(codes.DCM.Device, device)
        ),
        procedure_reported=hd.sr.CodedConcept("25056-3", "LN", "MRI unspecified body region"),
        imaging_measurements=[_measurement_group(own, prediction.notes, model, sources) for own in answers],
    )
    with warnings.catch_warnings(action="ignore"):
        report = hd.sr.Comprehensive3DSR(
            evidence=sources.evidence(),
            content=content,
            instance_number=1,
            is_complete=True,
            coding_schemes=[hd.coding_schemes.CodingSchemeIdentificationItem(_SCHEME, name="mskmri")],
            **_series("report", _REPORT_SERIES, model, sources, (subject,)),
        )
    return sources.adopt(_naming_the_algorithm(report, model))


def heatmap_series(explanation: Explanation, finding: str, model: Model, sources: Sources) -> Sequence[Dataset]:
    """The slices as the network saw them, each with its map on top."""
    affine = LPS_TO_RAS @ explanation.exam.affine
    directions = (affine[:3, :3] / spacings(affine)).T[[2, 1]]
    orientation = [("LPH" if axis.max() > -axis.min() else "RAF")[np.abs(axis).argmax()] for axis in directions]
    images = []
    for number, (grey, heat) in enumerate(zip(to_bytes(explanation.slices), to_bytes(explanation.maps), strict=True)):
        with warnings.catch_warnings(action="ignore"):
            image = hd.sc.SCImage(
                pixel_array=np.asarray(overlay(grey, heat)),
                photometric_interpretation="RGB",
                bits_allocated=8,
                coordinate_system="PATIENT",
                patient_orientation=orientation,
                study_instance_uid=sources.study,
                instance_number=number + 1,
                **_series(
                    "heatmap", _HEATMAP_SERIES, model, sources, (finding, explanation.exam.facts.fingerprint), number
                ),
            )
        image.DerivationDescription = f"Heatmap: {explanation.method}. {RESEARCH_USE}"
        image.Laterality = sources.side[:1].upper() or None
        images.append(sources.adopt(_naming_the_algorithm(image, model), "BodyPartExamined"))
    return images
