"""Where the app's exams come from: a folder, or a DICOMweb server."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
import requests
from dicomweb_client import DICOMwebClient
from pydicom import Dataset

from mskmri.datasets.layouts import find_table, list_unlabelled
from mskmri.datasets.records import Record
from mskmri.errors import UserError
from mskmri.files import digest
from mskmri.io.discovery import find_exams
from mskmri.io.formats import READERS

SUFFIXES = (*READERS, ".zip", ".dcm")


def suffix_of(name: str) -> str:
    return next((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), "")


class FolderSource:
    """An exam's id is its path less the suffix. A `labels.csv` in the folder supplies patient ids and series."""

    def __init__(self, folder: Path, plane: str | None) -> None:
        self.folder, self.plane, self.name, self.labels_dir = folder, plane, folder.name, folder / "labels"
        self.records: dict[str, Record] = {}

    def refresh(self) -> list[str]:
        found: list[Record] = []
        with suppress(UserError):  # an empty folder, to which exams will be uploaded
            found = find_exams(self.folder, self.plane)
        table = find_table(self.folder, None)
        rows = {row.image.resolve(): row for row in list_unlabelled(table, ()).records} if table else {}
        by_stem = defaultdict(list)
        for record in found:
            if row := rows.get(record.image.resolve()):
                record.patient, record.series = row.patient, row.series
            by_stem[record.exam[: len(record.exam) - len(suffix_of(record.exam))]].append(record)
        self.records = {stem if len(same) == 1 else r.exam: r for stem, same in by_stem.items() for r in same}
        return list(self.records)

    def id_of(self, name: str) -> str | None:
        return name if name in self.records else next((id for id, r in self.records.items() if r.exam == name), None)

    def record(self, id: str) -> Record:
        return self.records[id]

    def add(self, id: str, file: Path) -> None:
        if not suffix_of(file.name) or Path(id).name != id or id.startswith("."):
            raise UserError(f"an upload needs a plain name and one of the suffixes {', '.join(SUFFIXES)}.")
        if id in self.refresh():
            raise UserError(f"an exam called {id} is already here. Choose another name.")
        shutil.copyfile(file, self.folder / f"{id}{suffix_of(file.name)}")


class DicomWebSource:
    """An exam is a study with MR series, and its id is the StudyInstanceUID. The server is only ever read."""

    def __init__(self, url: str) -> None:
        session = requests.Session()
        if user := os.environ.get("MONAI_LABEL_DICOMWEB_USERNAME"):
            session.auth = user, os.environ.get("MONAI_LABEL_DICOMWEB_PASSWORD", "")
        self.name = url.rstrip("/")
        self.client = DICOMwebClient(self.name, session=session, timeout=120)
        self.client.set_http_retry_params(max_attempts=2)
        self.labels_dir = platformdirs.user_data_path("mskmri") / "labels" / digest(self.name)
        self.downloads = platformdirs.user_cache_path("mskmri") / "dicomweb"
        self.series: dict[str, dict[str, str]] = {}  # study -> series -> its number of instances

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # requests, its retry helper and the JSON parser each have their own kinds
            raise UserError(f"the DICOMweb server at {self.name} did not answer as expected ({error}).") from error

    def refresh(self) -> list[str]:
        series: dict[str, dict[str, str]] = defaultdict(dict)
        with self._reaching():
            found = self.client.search_for_series(
                search_filters={"Modality": "MR"}, fields=["StudyInstanceUID"], get_remaining=True
            )
            for row in map(Dataset.from_json, found):
                series[row.StudyInstanceUID][row.SeriesInstanceUID] = str(row.get("NumberOfSeriesRelatedInstances"))
        self.series = dict(series)
        return sorted(series)

    def id_of(self, name: str) -> str | None:
        """A series' UID, which viewers send, stands for its study."""
        return next((study for study, series in self.series.items() if name == study or name in series), None)

    def record(self, id: str) -> Record:
        folder = self.downloads / digest(self.name, id, self.series[id])  # a study that has grown is fetched again
        if not folder.exists():
            self.downloads.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.downloads) as scratch, self._reaching():
                (study := Path(scratch, "study")).mkdir()
                for number, series in enumerate(self.series[id]):
                    for index, instance in enumerate(self.client.iter_series(id, series)):
                        instance.save_as(study / f"{number}-{index}.dcm")
                with suppress(OSError):  # another process was first
                    study.rename(folder)
        return Record(id, folder)

    def add(self, id: str, file: Path) -> None:
        raise UserError("send new studies to the DICOMweb server itself.")
