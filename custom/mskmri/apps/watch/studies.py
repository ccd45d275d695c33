"""One study of Orthanc's: fetching it, telling which joint it shows, and making each side's result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydicom import Dataset

from mskmri.apps.watch.orthanc import Orthanc, Rejected
from mskmri.datasets.prepared import PreparedExam, Refusal
from mskmri.datasets.records import Record
from mskmri.errors import UserError
from mskmri.files import digest
from mskmri.inference.predict import Prediction
from mskmri.interface import LoadedModel
from mskmri.io.dicom.files import read_header
from mskmri.io.dicom.headers import Frame, Stack
from mskmri.io.dicom.stacks import find_stacks
from mskmri.io.series import anatomy
from mskmri.io.series.choice import SeriesRules, describe
from mskmri.io.volume import MAX_FILES, ExamInfo
from mskmri.model.trained import Model
from mskmri.reports.dicom.captures import heatmap_series
from mskmri.reports.dicom.report import structured_report
from mskmri.reports.dicom.sources import Sources


class Study:
    """One image of each MR series is fetched at first, which is enough to leave another body part alone."""

    def __init__(self, orthanc: Orthanc, series: Sequence[Mapping[str, Any]], folder: Path) -> None:
        self.orthanc, self.folder, self.fault = orthanc, folder, ""
        self.instances = sorted(instance for own in series for instance in own["Instances"])
        self.header = cache(read_header)
        self.samples: list[Stack] = []
        for own in series:
            for instance in sorted(own["Instances"])[:3]:
                with suppress(_Damaged, Rejected):
                    self.samples.append(self._sample(instance))
                    break
        if not self.samples:
            raise Rejected("none of the study's images can be fetched and read.")
        self.first = self.samples[0].first

    def _sample(self, instance: str) -> Stack:
        path = self._fetch(instance)
        try:
            return Stack([Frame(path, self.header(path))])
        except Exception as error:  # pydicom raises many kinds on a damaged header
            raise _Damaged from error

    def _path(self, instance: str) -> Path:
        return self.folder / f"{digest(instance)[:16]}.dcm"

    def _fetch(self, instance: str) -> Path:
        if not (path := self._path(instance)).exists():
            path.write_bytes(self.orthanc.file(instance))
        return path

    def fetch(self) -> None:
        if len(self.instances) > MAX_FILES:
            self.fault = f"it has {len(self.instances)} images, past the limit of {MAX_FILES}"
            return
        for instance in self.instances:
            self._fetch(instance)

    def shows(self, joint: str | None) -> bool | None:
        """None if its headers name no body part."""
        if not joint or any(anatomy.names_part(own, self.samples, joint) for own in self.samples):
            return True
        return False if any(anatomy.other_part(own, self.samples, joint) for own in self.samples) else None

    def edition(self, model: Model, side: str | None) -> str:
        """Changes when the study gains or loses images, except of the other side."""
        others: set[Path] = set()
        if side:
            with suppress(UserError):
                study = describe(find_stacks(sorted(self.folder.iterdir())), SeriesRules(**model.description.rules))
                others = {frame.path for own in study if own.side not in (side, None) for frame in own.stack.series}
        return digest(sorted(path.stem for path in set(map(self._path, self.instances)) - others))


class _Damaged(Exception):
    pass


@dataclass
class Outcome:
    """For one side."""

    prediction: Prediction
    sources: Sources
    edition: str

    def objects(self, model: Model, replaces: Mapping[str, str]) -> Iterator[Dataset]:
        """The report comes last, so that a result whose report is stored is whole."""
        for answer in self.prediction.answers.values():
            is_wanted = answer.predicted or len(model.findings) == 1  # all of them could be two thousand images
            if answer.explanations and is_wanted:
                yield from heatmap_series(answer.explanations[answer.strongest], answer, model, self.sources)
        yield structured_report(self.prediction, model, self.sources, replaces)


def assess(study: Study, served: LoadedModel, explain: bool) -> list[Outcome]:
    record = Record("the study", study.folder, series=served.predictor.settings.series, fault=study.fault or None)
    return [_outcome(study, served.model, result.details, result.exam) for result in served.score(record, explain)]


def _outcome(study: Study, model: Model, prediction: Prediction, exam: PreparedExam | Refusal) -> Outcome:
    if isinstance(exam, PreparedExam):
        info = exam.info
    else:
        side = prediction.record.side or prediction.identity.side
        is_stated = any(side in anatomy.sides_named(own) for own in study.samples)
        info = ExamInfo(identity=prediction.identity._replace(side=side), side_is_stated=is_stated)
        info.sources = [(study.first.path, None)]
    edition = study.edition(model, prediction.record.side)
    return Outcome(prediction, Sources(info, study.header, edition), edition)
