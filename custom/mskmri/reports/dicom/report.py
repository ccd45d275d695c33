"""A prediction, or the reason why there is none, as a TID 1500 structured report."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import highdicom as hd
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import Comprehensive3DSRStorage

from mskmri.files import digest
from mskmri.inference.predict import Answer, Prediction
from mskmri.model.trained import Model
from mskmri.reports.dicom.sources import (
    RESEARCH_USE,
    Sources,
    model_key,
    naming_the_algorithm,
    series_tags,
    short,
    subject_of,
    uid_of,
)

_SCHEME = "99MSKMRI"  # a private coding scheme: findings and classes are the user's own
_SITES = {"knee": ("72696002", "SCT", "Knee"), "shoulder": ("16982005", "SCT", "Shoulder")}
_LATERALITY = {"left": codes.SCT.Left, "right": codes.SCT.Right}
_SERIES_NUMBER = 9901
_ADVICE = re.compile(r" (To use it all the same|Name one by number)[^.]*\.")  # for whoever gives the command


def _code(kind: str, name: str, meaning: str | None = None) -> hd.sr.CodedConcept:
    """One name has one code in every model."""
    return hd.sr.CodedConcept(f"{kind}-{digest(name)[:8].upper()}", _SCHEME, short(meaning or name))


def conclusion(answer: Answer, model: Model, sources: Sources) -> str:
    """Says the predicted class first, and no other as if it were the result."""
    finding, decision = answer.finding, answer.finding.decision
    text = f"{subject_of(finding.name, model, sources)}: {answer.prediction}."
    if decision.positive is None:
        return f"{text} This is {finding.rule}."
    place = "reaches" if answer.predicted == decision.positive else "is below"
    probability = f"probability of {finding.classes[decision.positive]}, {answer.probabilities[decision.positive]:.3f}"
    return f"{text} The {probability}, {place} the threshold of {decision.threshold:.3f}."


def _group(name: str, comments: list[str], model: Model, sources: Sources, **content: Any) -> Any:
    sites = []
    if part := model.description.rules["body_part"]:
        site = hd.sr.CodedConcept(*_SITES[part]) if part in _SITES else _code("S", part)
        sites.append(hd.sr.FindingSite(site, _LATERALITY.get(sources.side)))
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        tracking_identifier=hd.sr.TrackingIdentifier(uid_of(name, sources.key), subject_of(name, model, sources)),
        finding_sites=sites,
        source_images=sources.references(),
        algorithm_id=hd.sr.AlgorithmIdentification(model.description.title, model.version),
        **content,
    )
    if sources.side and not sources.side_is_stated:
        comments.insert(1, "No header names the side. It is taken from how the joint lay in the scanner.")
    items = (hd.sr.TextContentItem(codes.DCM.Comment, text, "CONTAINS") for text in [*comments, RESEARCH_USE])
    group[0].ContentSequence.extend(items)
    return group


def _answered(answer: Answer, notes: Sequence[str], model: Model, sources: Sources) -> Any:
    name = answer.finding.name
    measurements = [
        hd.sr.Measurement(_code("P", f"{name}/{own}", f"{name[:36]}: probability of {own}"), p, codes.UCUM.NoUnits)
        for own, p in zip(answer.finding.classes, answer.probabilities.tolist(), strict=True)
    ]
    # Not the group's "Finding", which a reader would take to be present.
    predicted = hd.sr.QualitativeEvaluation(
        _code("F", name, f"{name[:46]}: predicted class"), _code("C", answer.prediction)
    )
    comments = [conclusion(answer, model, sources), *notes]
    return _group(name, comments, model, sources, measurements=measurements, qualitative_evaluations=[predicted])


def _refused(name: str, reason: str, notes: Sequence[str], model: Model, sources: Sources) -> Any:
    status = hd.sr.QualitativeEvaluation(_code("R", "status", "Status of the assessment"), _code("R", "Not assessed"))
    text = f"{subject_of(name, model, sources)}: NOT ASSESSED, which is not the same as normal."
    comments = [text, f"Reason: {_ADVICE.sub('', reason)}", *notes]
    return _group(name, comments, model, sources, qualitative_evaluations=[status])


def structured_report(
    prediction: Prediction, model: Model, sources: Sources, replaces: Mapping[str, str] | None = None
) -> Dataset:
    """`replaces` has the series UID of each earlier report of this exam, by its SOP instance UID."""
    names = list(prediction.answers) or [finding.name for finding in model.findings]
    subject = names[0] if len(names) == 1 else f"{len(names)} findings"
    notes = [f"This replaces the earlier report {uid}." for uid in replaces or ()]
    groups = [_answered(own, [*prediction.notes, *notes], model, sources) for own in prediction.answers.values()]
    device = hd.sr.DeviceObserverIdentifyingAttributes(uid_of(model_key(model)), name=model.description.title)
    content = hd.sr.MeasurementReport(
        observation_context=hd.sr.ObservationContext(
            observer_device_context=hd.sr.ObserverContext(codes.DCM.Device, device)
        ),
        procedure_reported=hd.sr.CodedConcept("25056-3", "LN", "MRI unspecified body region"),
        imaging_measurements=groups or [_refused(subject, prediction.message, notes, model, sources)],
    )
    with warnings.catch_warnings(action="ignore"):
        report = hd.sr.Comprehensive3DSR(
            evidence=sources.evidence(),
            content=content,
            instance_number=1,
            is_complete=True,
            coding_schemes=[hd.coding_schemes.CodingSchemeIdentificationItem(_SCHEME, name="mskmri")],
            previous_versions=[_earlier(sources.study, *uids) for uids in replaces.items()] if replaces else None,
            **series_tags("report" if groups else "report, NOT ASSESSED", _SERIES_NUMBER, model, sources, (subject,)),
        )
    return sources.adopt(naming_the_algorithm(report, model))


def _earlier(study: str, instance: str, series: str) -> Dataset:
    report = Dataset()
    report.StudyInstanceUID, report.SeriesInstanceUID = study, series
    report.SOPClassUID, report.SOPInstanceUID = Comprehensive3DSRStorage, instance
    return report
