"""The app's exams on a DICOMweb server, which is only ever read."""

from __future__ import annotations

import datetime
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import platformdirs
import requests
from dicomweb_client import DICOMwebClient
from pydicom import Dataset

from mskmri.apps.label.sources import Exam, Memory, each_side, sides_in
from mskmri.datasets.records import Record
from mskmri.datasets.upkeep import DOWNLOADS
from mskmri.errors import UserError
from mskmri.files import digest
from mskmri.outputs import cache_folder

_FIELDS = ["StudyDate", "ModalitiesInStudy", "NumberOfStudyRelatedInstances"]
_SECONDS = 120

Studies = dict[str, Dataset]  # by UID


class DicomWebSource:
    """An exam is a study with MR series, and its id is the StudyInstanceUID."""

    def __init__(self, url: str) -> None:
        parts, self.session = urlsplit(url.rstrip("/")), requests.Session()
        self.name = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()  # messages must not show a login
        self.session.trust_env = parts.scheme == "https"  # a proxy could read a plain request's login and images
        if user := os.environ.get("MONAI_LABEL_DICOMWEB_USERNAME"):
            self.session.auth = user, os.environ.get("MONAI_LABEL_DICOMWEB_PASSWORD", "")
        elif parts.username:
            self.session.auth = unquote(parts.username), unquote(parts.password or "")
        self.client = DICOMwebClient(self.name, session=self.session, timeout=_SECONDS)
        self.client.set_http_retry_params(max_attempts=2)
        self.labels_dir = platformdirs.user_data_path("mskmri") / "labels" / digest(url.rstrip("/"))
        self.downloads = cache_folder(None) / DOWNLOADS
        self._studies: Studies = {}
        self.table = None

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # requests, its retry helper and the JSON parser each have their own kinds
            raise UserError(f"the DICOMweb server at {self.name} did not answer as expected ({error}).") from error

    def _search(self, **filters: str) -> Studies:
        """Page by page, until one brings nothing new: a server may ignore the offset."""
        studies: Studies = {}
        while True:
            page = self.client.search_for_studies(offset=len(studies) or None, fields=_FIELDS, search_filters=filters)
            rows = {str(row.StudyInstanceUID): row for row in map(Dataset.from_json, page)}
            if rows.keys() <= studies.keys():
                return studies
            studies |= rows

    def _all_studies(self) -> Studies:
        """A server may cap its answers without a word, and before it applies the offset."""
        studies = self._search()
        if (known := self._orthancs_own_list()) is not None:
            for uid in known - studies.keys():
                studies |= self._search(StudyInstanceUID=uid)
            return studies
        cap = len(studies)
        full_days = list(
            self._by_date(studies, dict(studies), cap, datetime.date(1900, 1, 1), datetime.date(2200, 1, 1))
        )
        if full_days and len(studies) > cap:
            raise UserError(
                f"the DICOMweb server at {self.name} answers with at most {cap} studies, and has that many of "
                f"{full_days[0]} alone, so some would be missed. Raise its limit on search results."
            )
        return studies

    def _orthancs_own_list(self) -> set[str] | None:
        """Orthanc serves one beside /dicom-web, and does not cap it."""
        if self.name.endswith("/dicom-web"):
            with suppress(requests.RequestException, ValueError, KeyError, TypeError):
                url = f"{self.name.removesuffix('/dicom-web')}/studies?expand"
                rows = self.session.get(url, timeout=_SECONDS, allow_redirects=False).json()
                return {row["MainDicomTags"]["StudyInstanceUID"] for row in rows}
        return None

    def _by_date(
        self, studies: Studies, answer: Studies, cap: int, first: datetime.date, last: datetime.date
    ) -> Iterator[datetime.date]:
        """Add to `studies` by dividing the dates of an `answer` that may be cut. Yields each day that fills one."""
        dates = sorted(
            str(row.StudyDate) for row in answer.values() if re.fullmatch(r"\d{8}", row.get("StudyDate") or "")
        )
        if len(answer) < cap or not dates:
            return
        if first == last:
            yield first
            return
        middle, day = min(last, max(first, datetime.date.fromisoformat(dates[len(dates) // 2]))), datetime.timedelta(1)
        for start, end in ((first, middle - day), (middle, middle), (middle + day, last)):
            if start <= end:
                studies |= (part := self._search(StudyDate=f"{start:%Y%m%d}-{end:%Y%m%d}"))
                yield from self._by_date(studies, part, cap, start, end)

    def exams(self, memory: Memory, anew: bool = True) -> dict[str, Exam]:
        """A study of both sides is listed as two once it has been fetched."""
        if anew:
            with self._reaching():
                self._studies = self._all_studies()
        exams: dict[str, Exam] = {}
        for uid, row in sorted(self._studies.items()):
            modalities = row.get("ModalitiesInStudy") or "MR"
            if "MR" in ([modalities] if isinstance(modalities, str) else modalities):
                folder = self.downloads / digest(self.name, uid, self._size(uid))  # one that grows is fetched again
                record = Record(uid, folder, study_uid=uid)
                exams |= each_side(uid, record, digest(uid), memory.facts.get(digest(uid), []))
        return exams

    def _size(self, uid: str) -> int:
        return int(self._studies[uid].get("NumberOfStudyRelatedInstances") or 0)

    def study_of_series(self, name: str) -> str | None:
        """Viewers send the UID of the series that they show."""
        if not re.fullmatch(r"[\d.]+", name):
            return None
        with self._reaching():
            rows = self.client.search_for_series(
                search_filters={"SeriesInstanceUID": name}, fields=["StudyInstanceUID"]
            )
            return next((str(Dataset.from_json(row).StudyInstanceUID) for row in rows), None)

    def fetch(self, exam: Exam, memory: Memory) -> bool:
        uid, folder = str(exam.record.study_uid), exam.record.image
        if not folder.exists():
            self.downloads.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.downloads) as scratch, self._reaching():
                (study := Path(scratch, "study")).mkdir()
                count = 0
                for count, instance in enumerate(self.client.iter_study(uid), 1):  # a search for series may be capped
                    instance.save_as(study / f"{count}.dcm")
                if count < self._size(uid):
                    raise UserError(f"the DICOMweb server sent {count} of the {self._size(uid)} images of {uid}.")
                with suppress(OSError):  # another process was first
                    study.rename(folder)
            memory.facts.pop(exam.study, None)
        sides = memory.recall(exam.study, lambda: sides_in(exam.record))
        exam.side = exam.record.side or (sides[0] if len(sides) == 1 else "")
        return (len(sides) > 1) != bool(exam.record.side)

    def add(self, id: str, file: Path) -> None:
        raise UserError("send new studies to the DICOMweb server itself.")
