"""A datastore whose images are whole exams and whose labels are classes.

MONAI Label's own datastores list no DICOM folders, and can send a DICOMweb server nothing but segmentations. Here each
label and each exam's notes is a file of its own, replaced whole, so the server and its jobs never undo each other.
"""

from __future__ import annotations

import io
import json
import re
import shutil
import tempfile
import threading
import time
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from monailabel.interfaces.datastore import Datastore

from mskmri.apps.label import tables
from mskmri.apps.label.catalogue import Catalogue
from mskmri.apps.label.dicomweb import DicomWebSource
from mskmri.apps.label.labels import IMPORTED, Findings, new_in_table
from mskmri.apps.label.migration import follow_sides, migrate
from mskmri.apps.label.pictures import VIEWABLE, Pictures, chosen_series
from mskmri.apps.label.sources import Exam, FolderSource
from mskmri.datasets.records import Record
from mskmri.errors import UserError
from mskmri.files import csv_text, read_json, replacing, write_json
from mskmri.model.trained import Model
from mskmri.outputs import OutputFolder

FINAL = "final"
_NOTES = "notes.json"
_SERIES = re.compile(
    r"(.*)\|(\d*)", re.DOTALL
)  # an id, then the number of one of its series, or nothing for their list
_MAX_LABEL_BYTES = 2**20


def _tag(tag: Any) -> str:
    if (
        not re.fullmatch(r"\w[\w-]*", name := str(getattr(tag, "value", tag)))
        or name.lower() == "notes"
        or len(name) > 50
    ):
        raise UserError(f"the tag {name!r} is not a short, plain word, or is taken.")
    return name.lower()


class ExamDatastore(Datastore):
    """`reading` has the `columns` and `label_map` of the source's table."""

    def __init__(
        self, source: FolderSource | DicomWebSource, folder: Path, models: Sequence[Model], **reading: Any
    ) -> None:
        self.source, self.models, self.findings = source, models, Findings(models, reading.get("label_map"))
        self.label_column = (reading.get("columns") or {}).get("label", "label")
        self.folder = OutputFolder(folder).claim("mskmri")
        self.folder.mkdir(exist_ok=True)
        self.pictures, self._labelling = Pictures(Path(tempfile.gettempdir())), threading.Lock()
        self._is_migrated = False
        self.catalogue = Catalogue(source, self.folder / "headers.json", self._adopt)

    def _adopt(self, exams: Mapping[str, Exam]) -> None:
        """Give a new list of exams what format 1, their other side or the table has for them."""
        if not self._is_migrated:
            migrate(self.folder.parent, self.folder, exams)
            self._is_migrated = True
        follow_sides(self.folder / "exams", exams)
        for exam in exams.values():
            if exam.row and (in_table := self.findings.in_row(exam.row, self.label_column)):
                self._import(exam, in_table)

    def _import(self, exam: Exam, in_table: dict[str, Any]) -> None:
        folder = self.folder / "exams" / exam.key
        with self._labelling:
            info = read_json(folder / f"{FINAL}.info") if (folder / f"{FINAL}.info").exists() else {}
            if given := new_in_table(info, self.findings.stored_in(info), in_table):
                info |= self.findings.updated(info, given, f"{IMPORTED}{Path(str(self.source.table)).name}")
                write_json(folder / f"{FINAL}.json", {"findings": info["findings"]})
                write_json(
                    folder / f"{FINAL}.info", info | {"ts": int(time.time()), "side": exam.side, "suffix": ".json"}
                )

    # Exams

    def refresh(self) -> None:
        self.catalogue.refresh()

    def list_images(self) -> list[str]:
        return self.catalogue.ids()

    def _id(self, name: str) -> str:
        return self.catalogue.one(name)

    def record(self, name: str) -> Record:
        """The exam, with any patient id or series that its notes, its label or a viewer give."""
        self.catalogue.fetch(name)
        ids = self.catalogue.study(name)
        record, notes = self.catalogue.exams[ids[0]].record, {}
        if len(ids) > 1 and record.side:
            record = replace(record, side=None)
        else:
            record, notes = (
                replace(record, exam=ids[0]),
                self._read(ids[0], _NOTES) | self.get_label_info(ids[0], FINAL),
            )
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
        id = self._id(image_id)
        own = self.catalogue.exams[id].record.image.name
        return {"name": own if own.endswith(VIEWABLE) else f"{Path(id).name}.nii.gz"} | self._read(id, _NOTES)

    def update_image_info(self, image_id: str, info: dict[str, Any]) -> None:
        id = self._id(image_id)
        write_json(self._path(id, _NOTES), self._read(id, _NOTES) | info)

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

    def _path(self, id: str, name: str) -> Path:
        return self.folder / "exams" / self.catalogue.exams[id].key / name

    def _read(self, id: str, name: str) -> dict[str, Any]:
        return read_json(path) if (path := self._path(id, name)).exists() else {}

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        self.catalogue.fetch(image_id)
        id, tag, file = self._id(image_id), _tag(label_tag), Path(label_filename)
        info: dict[str, Any] = label_info | {
            "ts": int(time.time()),
            "side": self.catalogue.exams[id].side,
            "suffix": "".join(file.suffixes[-2:]) if tag != FINAL else ".json",
        }
        with self._labelling:
            if tag == FINAL:
                info |= self._final(id, file, label_info)
            with replacing(self._path(id, tag + info["suffix"])) as scratch:
                shutil.copyfile(file, scratch)
            write_json(self._path(id, f"{tag}.info"), info)
        return id

    def _final(self, id: str, file: Path, label_info: dict[str, Any]) -> dict[str, Any]:
        content, stored = None, self.get_label_info(id, FINAL)
        with suppress(ValueError):
            content = read_json(file) if file.stat().st_size < _MAX_LABEL_BYTES else None
        said = label_info | (content if isinstance(content, dict) else {})
        kept = {key: value for key, value in (stored | said).items() if key in ("patient_id", "series")}
        reader, saw_model = str(said.get("reader", "")), bool(said.get("saw_model"))
        return kept | self.findings.updated(stored, self.findings.given_in(content), reader, saw_model=saw_model)

    def get_label_info(self, label_id: str, label_tag: str) -> dict[str, Any]:
        return self._read(self._id(label_id), f"{_tag(label_tag)}.info")

    def update_label_info(self, label_id: str, label_tag: str, info: dict[str, Any]) -> None:
        if not (stored := self.get_label_info(label_id, label_tag)):
            raise UserError(f"{label_id} has no {_tag(label_tag)} label.")
        own = {key: stored[key] for key in ("class", "findings", "history", "suffix", "side") if key in stored}
        write_json(self._path(self._id(label_id), f"{_tag(label_tag)}.info"), stored | info | own)

    def get_label_uri(self, label_id: str, label_tag: str) -> str:
        info = self.get_label_info(label_id, label_tag)
        return str(self._path(self._id(label_id), _tag(label_tag) + info["suffix"])) if info else ""

    def get_label(self, label_id: str, label_tag: str, params: Any = None) -> io.BytesIO | None:
        return io.BytesIO(Path(uri).read_bytes()) if (uri := self.get_label_uri(label_id, label_tag)) else None

    def remove_label(self, label_id: str, label_tag: str) -> None:
        if uri := self.get_label_uri(label_id, label_tag):
            self._path(self._id(label_id), f"{_tag(label_tag)}.info").unlink()
            Path(uri).unlink(missing_ok=True)

    def get_labels_by_image_id(self, image_id: str) -> dict[str, str]:
        id = self._id(image_id)
        return {info.stem: id for info in self._path(id, "").glob("*.info")}

    def get_label_by_image_id(self, image_id: str, tag: str) -> str:
        return self.get_labels_by_image_id(image_id).get(_tag(tag), "")

    def get_labeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        return [id for id in self.list_images() if self._path(id, f"{_tag(label_tag or FINAL)}.info").exists()]

    def get_unlabeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        labelled = set(self.get_labeled_images(label_tag))
        return [id for id in self.list_images() if id not in labelled]

    # The whole

    def labelled(self) -> list[tables.Labelled]:
        infos = {id: self.get_label_info(id, FINAL) for id in self.get_labeled_images()}
        return [tables.Labelled(self.record(id), self.findings.stored_in(own), own) for id, own in infos.items()]

    def datalist(self) -> list[dict[str, Any]]:
        return [own.given | own.record.as_row() | {"label": own.info["class"]} for own in self.labelled()]

    def get_dataset_archive(self, limit_cases: int | None) -> str:
        rows, labelled = self.datalist()[:limit_cases], self.labelled()[:limit_cases]
        with tempfile.NamedTemporaryFile(suffix=".zip", delete=False) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("datalist.json", json.dumps(rows))
            archive.writestr("history.csv", csv_text(tables.history(labelled)))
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
