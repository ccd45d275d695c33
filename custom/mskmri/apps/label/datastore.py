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
import time
import zipfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nibabel
import platformdirs
from monailabel.interfaces.datastore import Datastore

from mskmri.apps.label.sources import DicomWebSource, FolderSource
from mskmri.datasets.records import Labels, Record
from mskmri.errors import UserError
from mskmri.files import OUTPUT_MARKER, digest, read_json, replacing, write_json
from mskmri.io.exam import files_in
from mskmri.model.trained import Model

FINAL = "final"
_VIEWABLE = (".nii", ".nii.gz", ".nrrd")
_LISTING_SECONDS = 30  # for which the list of exams is trusted; a name that is not in it always renews it
_MAX_LABEL_BYTES = 2**20


def _tag(tag: Any) -> str:
    if not re.fullmatch(r"\w[\w-]*", name := str(getattr(tag, "value", tag))):
        raise UserError(f"the tag {name!r} is not a plain word.")
    return name.lower()


class ExamDatastore(Datastore):
    def __init__(self, source: FolderSource | DicomWebSource, folder: Path, models: Sequence[Model]) -> None:
        self.source, self.folder, self.models = source, folder, models
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / OUTPUT_MARKER).touch()
        except OSError as error:
            raise UserError(f"labels cannot be kept in {folder} ({error.strerror}). Give --labels_dir.") from None
        self.refresh()

    # Exams

    def refresh(self) -> None:
        self._ids, self._listed = self.source.refresh(), time.monotonic()

    def list_images(self) -> list[str]:
        if time.monotonic() - self._listed > _LISTING_SECONDS:
            self.refresh()
        return self._ids

    def _id(self, name: str) -> str:
        if self.source.id_of(name) is None:
            self.refresh()
        if (id := self.source.id_of(name)) is None:
            raise UserError(f"there is no exam called {name}.")
        return id

    def record(self, name: str, or_upload: bool = False) -> Record:
        """The exam, with any patient id or series that its notes or its label give."""
        if or_upload and Path(name).is_absolute() and Path(name).exists():
            return Record("the upload", Path(name))
        id = self._id(name)
        record, notes = self.source.record(id), self._read("info", id) | self.get_label_info(id, FINAL)
        patient, series = notes.get("patient_id", record.patient), notes.get("series", record.series)
        return replace(record, exam=id, patient=patient and str(patient), series=series and str(series))

    def get_image_uri(self, image_id: str) -> str:
        """A file that a viewer can open: the exam's own, or its chosen series as NIfTI."""
        record = self.record(image_id)
        if record.image.name.endswith(_VIEWABLE):
            return str(record.image)
        states = [(file, file.stat().st_ctime_ns) for file in record.files or files_in(record.image)]
        loaders = [model.preprocessing().transforms[0] for model in self.models]
        folder = platformdirs.user_cache_path("mskmri") / "viewer"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = folder / f"{digest(states, record.series, [m.description['preprocessing'] for m in self.models])}.nii.gz"
        for loader in [] if path.exists() else loaders:
            with suppress(UserError), replacing(path, durable=False) as scratch:
                image = next(value for value in loader(record.as_item()).values() if hasattr(value, "affine"))
                nibabel.save(nibabel.Nifti1Image(image[0].numpy(), image.affine.numpy()), scratch)
                break
        return str(path if path.exists() else record.image)

    def get_image(self, image_id: str, params: Any = None) -> io.BytesIO:
        return io.BytesIO(Path(self.get_image_uri(image_id)).read_bytes())

    def get_image_info(self, image_id: str) -> dict[str, Any]:
        id = self._id(image_id)
        own = self.source.record(id).image.name if isinstance(self.source, FolderSource) else ""
        return {"name": own if own.endswith(_VIEWABLE) else f"{Path(id).name}.nii.gz"} | self._read("info", id)

    def update_image_info(self, image_id: str, info: dict[str, Any]) -> None:
        id = self._id(image_id)
        write_json(self._path("info", id), self._read("info", id) | info)

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        self.source.add(image_id, Path(image_filename))
        self.update_image_info(image_id, image_info)
        return image_id

    def remove_image(self, image_id: str) -> None:
        raise UserError("exams are never deleted from here. Remove it where it is stored.")

    # Labels

    def _path(self, kind: str, id: str, suffix: str = ".json") -> Path:
        return self.folder / kind / f"{quote(id, safe='')}{suffix}"

    def _read(self, kind: str, id: str) -> dict[str, Any]:
        return read_json(path) if (path := self._path(kind, id)).exists() else {}

    def _class_in(self, content: Any) -> str:
        """The class that a label names: as {"label": name or number}, as just that value, or as infer's answer."""
        value, models = content, self.models
        if isinstance(content, dict):
            value = next((content[key] for key in ("label", "class", "predicted") if key in content), None)
            if value is None and isinstance(scores := content.get("prediction"), list) and scores:
                value = max(scores, key=lambda row: row.get("score", 1)).get("label")
        names = {model.classes[n] for model in models if (n := Labels(model.classes).get(value)) is not None}
        if len(names) != 1:
            known = " or ".join(dict.fromkeys(name for model in models for name in model.classes))
            raise UserError(f'a label is a JSON file such as {{"label": "{models[0].classes[-1]}"}}, naming {known}.')
        return names.pop()

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        id, tag, file = self._id(image_id), _tag(label_tag), Path(label_filename)
        info: dict[str, Any] = label_info | {
            "ts": int(time.time()),
            "suffix": "".join(file.suffixes[-2:]) if tag != FINAL else ".json",
        }
        if tag == FINAL:
            content = None
            with suppress(ValueError):
                content = read_json(file) if file.stat().st_size < _MAX_LABEL_BYTES else None
            given = self.get_label_info(id, FINAL) | label_info | (content if isinstance(content, dict) else {})
            info |= {key: given[key] for key in ("patient_id", "series") if key in given}  # a correction keeps them
            info["class"] = self._class_in(content)
        with replacing(self._path(tag, id, info["suffix"])) as scratch:
            shutil.copyfile(file, scratch)
        write_json(self._path(f"{tag}.info", id), info)
        return id

    def get_label_info(self, label_id: str, label_tag: str) -> dict[str, Any]:
        return self._read(f"{_tag(label_tag)}.info", self._id(label_id))

    def update_label_info(self, label_id: str, label_tag: str, info: dict[str, Any]) -> None:
        if not (stored := self.get_label_info(label_id, label_tag)):
            raise UserError(f"{label_id} has no {_tag(label_tag)} label.")
        own = {key: stored[key] for key in ("class", "suffix") if key in stored}
        write_json(self._path(f"{_tag(label_tag)}.info", self._id(label_id)), stored | info | own)

    def get_label_uri(self, label_id: str, label_tag: str) -> str:
        info = self.get_label_info(label_id, label_tag)
        return str(self._path(_tag(label_tag), self._id(label_id), info["suffix"])) if info else ""

    def get_label(self, label_id: str, label_tag: str, params: Any = None) -> io.BytesIO | None:
        return io.BytesIO(Path(uri).read_bytes()) if (uri := self.get_label_uri(label_id, label_tag)) else None

    def remove_label(self, label_id: str, label_tag: str) -> None:
        if uri := self.get_label_uri(label_id, label_tag):
            self._path(f"{_tag(label_tag)}.info", self._id(label_id)).unlink()
            Path(uri).unlink(missing_ok=True)

    def get_labels_by_image_id(self, image_id: str) -> dict[str, str]:
        id = self._id(image_id)
        return {folder.stem: id for folder in self.folder.glob("*.info") if self._path(folder.name, id).exists()}

    def get_label_by_image_id(self, image_id: str, tag: str) -> str:
        return self.get_labels_by_image_id(image_id).get(_tag(tag), "")

    def get_labeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        return [id for id in self.list_images() if self._path(f"{_tag(label_tag or FINAL)}.info", id).exists()]

    def get_unlabeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        labelled = set(self.get_labeled_images(label_tag))
        return [id for id in self.list_images() if id not in labelled]

    # The whole

    def datalist(self) -> list[dict[str, Any]]:
        """The labelled exams, as a datalist that the bundles train on."""
        self.refresh()
        records = [self.record(id) for id in self.get_labeled_images()]
        if shared := [record.exam for record in records if record.files]:
            raise UserError(
                f"{shared[0]} shares a folder with other studies. To train on it, give it a folder of its own."
            )
        return [
            {
                "image": str(r.image),
                "label": self.get_label_info(r.exam, FINAL)["class"],
                "patient_id": r.patient,
                "series": r.series,
            }
            for r in records
        ]

    def get_dataset_archive(self, limit_cases: int | None) -> str:
        with tempfile.NamedTemporaryFile(suffix=".zip", delete=False) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("datalist.json", json.dumps(self.datalist()[:limit_cases]))
        return file.name

    def status(self) -> dict[str, Any]:
        tags = Counter(
            {folder.stem: len(self.get_labeled_images(folder.stem)) for folder in self.folder.glob("*.info")}
        )
        return {"total": len(self.list_images()), "completed": tags[FINAL], "label_tags": dict(+tags)}

    def json(self) -> dict[str, Any]:
        objects = {
            id: {
                "image": {"info": self.get_image_info(id)},
                "labels": {tag: {"info": self.get_label_info(id, tag)} for tag in self.get_labels_by_image_id(id)},
            }
            for id in self.list_images()
        }
        return {"name": self.name(), "description": self.description(), "objects": objects}

    def name(self) -> str:
        return self._read(".", ".about").get("name", self.source.name)

    def description(self) -> str:
        return self._read(".", ".about").get("description", "")

    def set_name(self, name: str) -> None:
        write_json(self._path(".", ".about"), {"name": name, "description": self.description()})

    def set_description(self, description: str) -> None:
        write_json(self._path(".", ".about"), {"name": self.name(), "description": description})
