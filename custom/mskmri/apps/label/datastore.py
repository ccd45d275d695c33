"""A datastore whose images are whole exams and whose labels are classes.

MONAI Label's own datastores list no DICOM folders, and can send a DICOMweb server nothing but segmentations.
"""

from __future__ import annotations

import io
import json
import re
import tempfile
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from monailabel.interfaces.datastore import Datastore

from mskmri.apps.label import tables
from mskmri.apps.label.catalogue import Catalogue
from mskmri.apps.label.dicomweb import DicomWebSource
from mskmri.apps.label.labels import Findings
from mskmri.apps.label.migration import follow_sides, migrate
from mskmri.apps.label.pictures import VIEWABLE, Pictures, chosen_series
from mskmri.apps.label.sources import Exam, FolderSource
from mskmri.apps.label.store import FINAL, LabelStore, checked_tag
from mskmri.datasets.records import Record
from mskmri.errors import UserError
from mskmri.files import csv_text, read_json, write_json
from mskmri.model.trained import Model
from mskmri.outputs import OutputFolder
from mskmri.spelling import canonical

# An id, then the number of one of its series, or nothing for their list.
_SERIES = re.compile(r"(.*)\|(\d*)", re.DOTALL)


class ExamDatastore(Datastore):
    """`reading` has the `columns` and `label_map` of the source's table."""

    def __init__(
        self, source: FolderSource | DicomWebSource, folder: Path, models: Sequence[Model], **reading: Any
    ) -> None:
        self.source, self.models, self.findings = source, models, Findings(models, reading.get("label_map"))
        self.label_column = (reading.get("columns") or {}).get("label", "label")
        self.folder = OutputFolder(folder).claim("mskmri")
        self.folder.mkdir(exist_ok=True)
        self.pictures = Pictures(Path(tempfile.gettempdir()))
        self.store = LabelStore(self.folder / "exams", self.findings)
        self._is_migrated = False
        self.catalogue = Catalogue(source, self.folder / "headers.json", self._adopt)

    def _adopt(self, exams: Mapping[str, Exam]) -> None:
        """Give a new list of exams what format 1, their other side or the table has for them."""
        if not self._is_migrated:
            migrate(self.folder.parent, self.folder, exams)
            self._is_migrated = True
        follow_sides(self.store.folder, exams)
        for exam in exams.values():
            if exam.row and (in_table := self.findings.in_row(exam.row, self.label_column)):
                self.store.import_row(exam, in_table, Path(str(self.source.table)).name)

    # Exams

    def refresh(self) -> None:
        self.catalogue.refresh()

    def list_images(self) -> list[str]:
        return self.catalogue.ids()

    def _exam(self, name: str) -> Exam:
        return self.catalogue.exams[self.catalogue.one(name)]

    def record(self, name: str) -> Record:
        """The exam, with any patient id or series that its notes, its label or a viewer give."""
        self.catalogue.fetch(name)
        ids = self.catalogue.study(name)
        exam = self.catalogue.exams[ids[0]]
        if len(ids) > 1 and exam.record.side:
            record, notes = replace(exam.record, side=None), {}
        else:
            record, notes = replace(exam.record, exam=ids[0]), self.store.notes(exam) | self.store.info(exam)
        patient, series = notes.get("patient_id", record.patient), notes.get("series", record.series)
        series = series if self.catalogue.known_as(name) else name
        return replace(record, patient=patient and str(patient), series=series and str(series))

    def _series_in(self, name: str) -> re.Match | None:
        return None if name in self.catalogue.exams else _SERIES.fullmatch(name)

    def get_image_uri(self, image_id: str) -> str:
        """A file that a viewer can open."""
        if series := self._series_in(image_id):
            return str(self.pictures.file(self.record(series[1]), series[2]))
        return str(chosen_series(self.record(image_id), self.models))

    def get_image(self, image_id: str, params: Any = None) -> io.BytesIO:
        return io.BytesIO(Path(self.get_image_uri(image_id)).read_bytes())

    def get_image_info(self, image_id: str) -> dict[str, Any]:
        if series := self._series_in(image_id):
            record = self.record(series[1])
            return {"series": self.pictures.describe(record), "ids": self.catalogue.study(series[1])}
        id = self.catalogue.one(image_id)
        own = self._exam(id).record.image.name
        return {"name": own if own.endswith(VIEWABLE) else f"{Path(id).name}.nii.gz"} | self.store.notes(self._exam(id))

    def update_image_info(self, image_id: str, info: dict[str, Any]) -> None:
        self.store.add_notes(self._exam(image_id), info)

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        self.refresh()
        if self.catalogue.known_as(image_id):
            raise UserError(f"an exam called {image_id} is already here. Choose another name.")
        self.source.add(image_id, Path(image_filename))
        self.update_image_info(image_id, image_info)
        return image_id

    def remove_image(self, image_id: str) -> None:
        raise UserError("exams are never deleted from here. Remove it where it is stored.")

    # Labels

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        self.catalogue.fetch(image_id)
        self.store.save(self._exam(image_id), checked_tag(label_tag), Path(label_filename), label_info)
        return self.catalogue.one(image_id)

    def get_label_info(self, label_id: str, label_tag: str) -> dict[str, Any]:
        return self.store.info(self._exam(label_id), checked_tag(label_tag))

    def update_label_info(self, label_id: str, label_tag: str, info: dict[str, Any]) -> None:
        self.store.add_info(self._exam(label_id), checked_tag(label_tag), info)

    def get_label_uri(self, label_id: str, label_tag: str) -> str:
        return str(self.store.file(self._exam(label_id), checked_tag(label_tag)) or "")

    def get_label(self, label_id: str, label_tag: str, params: Any = None) -> io.BytesIO | None:
        return io.BytesIO(Path(uri).read_bytes()) if (uri := self.get_label_uri(label_id, label_tag)) else None

    def remove_label(self, label_id: str, label_tag: str) -> None:
        self.store.remove(self._exam(label_id), checked_tag(label_tag))

    def get_labels_by_image_id(self, image_id: str) -> dict[str, str]:
        return dict.fromkeys(self.store.tags(self._exam(image_id)), self.catalogue.one(image_id))

    def get_label_by_image_id(self, image_id: str, tag: str) -> str:
        return self.get_labels_by_image_id(image_id).get(checked_tag(tag), "")

    def get_labeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        tag = checked_tag(label_tag or FINAL)
        return [id for id in self.list_images() if self.store.has(self._exam(id), tag)]

    def get_unlabeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        labelled = set(self.get_labeled_images(label_tag))
        return [id for id in self.list_images() if id not in labelled]

    # The whole

    def labelled(self) -> list[tables.Labelled]:
        infos = {id: self.get_label_info(id, FINAL) for id in self.get_labeled_images()}
        return [tables.Labelled(self.record(id), self.findings.stored_in(own), own) for id, own in infos.items()]

    def without_test_patients(self) -> list[tables.Labelled]:
        """The labelled exams, less the others of each patient who has a test exam, whether or not that has a label."""

        def patient(record: Record, exam: Exam) -> str:
            return canonical(record.patient or exam.patient)

        exams = self.catalogue.exams
        tested = {patient(exam.record, exam) for exam in exams.values() if exam.record.split == "test"} - {""}
        return [
            own
            for own in self.labelled()
            if own.record.split == "test" or patient(own.record, exams[own.record.exam]) not in tested
        ]

    def history(self) -> list[dict[str, Any]]:
        """Every label that was ever given, also those that were corrected or deleted."""
        return [
            {"exam": id} | entry | {"label": entry["label"] or "unsure"}
            for id, exam in self.catalogue.exams.items()
            for entry in self.findings.history_of(self.store.past(exam))
        ]

    def unserved_findings(self) -> list[str]:
        """Those that have labels here, and that none of the models has."""
        stored = {name for exam in self.catalogue.exams.values() for name in self.store.info(exam).get("findings", {})}
        return sorted(stored - self.findings.labels.keys())

    def datalist(self) -> list[dict[str, Any]]:
        return tables.datalist(self.labelled())

    def get_dataset_archive(self, limit_cases: int | None) -> str:
        labelled = self.labelled()[:limit_cases]
        with tempfile.NamedTemporaryFile(suffix=".zip", delete=False) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("datalist.json", json.dumps(tables.datalist(labelled)))
            archive.writestr("history.csv", csv_text(self.history()))
            for number, model in enumerate(self.models):
                name = "labels.csv" if number == 0 else f"labels-{number + 1}.csv"
                archive.writestr(name, csv_text(tables.for_training(labelled, model)))
        return file.name

    def status(self) -> dict[str, Any]:
        tags = Counter(tag for id in self.list_images() for tag in self.get_labels_by_image_id(id))
        return {"total": len(self.list_images()), "completed": tags[FINAL], "label_tags": dict(tags)}

    def json(self) -> dict[str, Any]:
        objects = {
            id: {
                "image": {"info": self.get_image_info(id)},
                "findings": self.findings.stored_in(self.get_label_info(id, FINAL)),
                "labels": {tag: {"info": self.get_label_info(id, tag)} for tag in self.get_labels_by_image_id(id)},
            }
            for id in self.list_images()
        }
        return {"name": self.name(), "description": self.description(), "objects": objects}

    def _about(self) -> dict[str, str]:
        return read_json(path) if (path := self.folder / "about.json").exists() else {}

    def name(self) -> str:
        return self._about().get("name", self.source.name)

    def description(self) -> str:
        return self._about().get("description", "")

    def set_name(self, name: str) -> None:
        write_json(self.folder / "about.json", {"name": name, "description": self.description()})

    def set_description(self, description: str) -> None:
        write_json(self.folder / "about.json", {"name": self.name(), "description": description})
