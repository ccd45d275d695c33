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

import nibabel
import platformdirs
from monailabel.interfaces.datastore import Datastore

from mskmri.apps.label.dicomweb import DicomWebSource
from mskmri.apps.label.migration import migrate
from mskmri.apps.label.sources import FolderSource, Memory, stem_of
from mskmri.datasets.findings import Labels
from mskmri.datasets.records import Record
from mskmri.errors import UserError
from mskmri.files import digest, read_json, replacing, write_json
from mskmri.io.exam import read_exam
from mskmri.io.volume_files import nifti_image
from mskmri.io.walk import files_in
from mskmri.model.trained import Model
from mskmri.outputs import OutputFolder

FINAL = "final"
_NOTES = "notes.json"
_VIEWABLE = (".nii", ".nii.gz", ".nrrd")
_LISTING_SECONDS = 30  # for which the list of exams is trusted; a name that is not in it always renews it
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
    def __init__(self, source: FolderSource | DicomWebSource, folder: Path, models: Sequence[Model]) -> None:
        self.source, self.models = source, models
        self.folder = OutputFolder(folder).claim("mskmri")
        self.folder.mkdir(exist_ok=True)
        self._memory = Memory(self.folder / "headers.json")
        self.refresh()
        migrate(folder, self.folder / "exams", self._exams)
        self._follow_sides()
        if (folder / ".about.json").exists():
            (folder / ".about.json").replace(self.folder / "about.json")

    # Exams

    def refresh(self) -> None:
        self._exams, self._listed = self.source.exams(self._memory), time.monotonic()
        self._memory.save()
        self._follow_sides()

    def _follow_sides(self) -> None:
        """When a study gains its second side, what was stored for it goes to the side that it was stored for."""
        for exam in self._exams.values():
            before, after = self.folder / "exams" / exam.study, self.folder / "exams" / exam.key
            if not after.exists() and (before / f"{FINAL}.info").exists():
                label = read_json(before / f"{FINAL}.info")
                with suppress(UserError, OSError):
                    side = label.get("side")
                    if not side and label.get("series"):
                        image = read_exam(exam.record.image, series=label["series"], files=exam.record.files)
                        side = image.meta["exam"].identity.side
                    if side == exam.side:
                        before.rename(after)

    def list_images(self) -> list[str]:
        if time.monotonic() - self._listed > _LISTING_SECONDS:
            self.refresh()
        return list(self._exams)

    def _known_as(self, name: str) -> list[str]:
        """The ids that a name stands for: itself, or those of its path or study UID."""
        if name in self._exams:
            return [name]
        names = {id: (e.record.exam, stem_of(e.record.exam), e.record.study_uid) for id, e in self._exams.items()}
        return [id for id, own in names.items() if name in own]

    def _ids(self, name: str) -> list[str]:
        """Those of one study: two, if it is of both sides."""
        if not (ids := self._known_as(name)):
            self.refresh()
            ids = self._known_as(name) or self._known_as(self.source.study_of_series(name) or "")
        if not ids:
            raise UserError(f"there is no exam called {name}.")
        if len({self._exams[id].study for id in ids}) > 1:
            raise UserError(f"{name} could mean {' or '.join(ids)}.")
        return ids

    def _id(self, name: str) -> str:
        ids = self._ids(name)
        if len({self._exams[id].key for id in ids}) > 1:
            raise UserError(f"{name} is a study of both sides. Give {' or '.join(ids)}.")
        return ids[0]

    def _fetched(self, name: str) -> Record:
        """Only an archived study's images show whether it is of both sides, and so whether it is two exams."""
        self.source.fetch(self._exams[self._ids(name)[0]], self._memory)
        if self._memory.has_news:
            self._exams = self.source.exams(self._memory, anew=False)
            self._memory.save()
        return self._exams[self._ids(name)[0]].record

    def record(self, name: str) -> Record:
        """The exam, with any patient id or series that its notes, its label or a viewer give."""
        record, ids = self._fetched(name), self._ids(name)
        if len(ids) > 1 and record.side:
            record, notes = replace(record, side=None), {}
        else:
            record, notes = (
                replace(record, exam=ids[0]),
                self._read(ids[0], _NOTES) | self.get_label_info(ids[0], FINAL),
            )
        patient, series = notes.get("patient_id", record.patient), notes.get("series", record.series)
        series = series if self._known_as(name) else name
        return replace(record, patient=patient and str(patient), series=series and str(series))

    def get_image_uri(self, image_id: str) -> str:
        """A file that a viewer can open: the exam's own, or its chosen series as NIfTI."""
        record = self.record(image_id)
        if record.image.name.endswith(_VIEWABLE):
            return str(record.image)
        states = [(file, file.stat().st_ctime_ns) for file in record.files or files_in(record.image)]
        loaders = [model.preprocessing().transforms[0] for model in self.models]
        folder = platformdirs.user_cache_path("mskmri") / "viewer"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = (
            folder
            / f"{digest(states, record.series, record.side, [m.description.preprocessing for m in self.models])}.nii.gz"
        )
        for loader in [] if path.exists() else loaders:
            with suppress(UserError), replacing(path, durable=False) as scratch:
                loaded = loader(record.as_item())
                item = loaded[0] if isinstance(loaded, list) else loaded  # a whole study's first series
                image = next(value for value in item.values() if hasattr(value, "affine"))
                nibabel.save(nifti_image(image[0].numpy(), image.affine.numpy()), scratch)
                break
        return str(path if path.exists() else record.image)

    def get_image(self, image_id: str, params: Any = None) -> io.BytesIO:
        return io.BytesIO(Path(self.get_image_uri(image_id)).read_bytes())

    def get_image_info(self, image_id: str) -> dict[str, Any]:
        id = self._id(image_id)
        own = self._exams[id].record.image.name
        return {"name": own if own.endswith(_VIEWABLE) else f"{Path(id).name}.nii.gz"} | self._read(id, _NOTES)

    def update_image_info(self, image_id: str, info: dict[str, Any]) -> None:
        id = self._id(image_id)
        write_json(self._path(id, _NOTES), self._read(id, _NOTES) | info)

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        self.refresh()
        if self._known_as(image_id):
            raise UserError(f"an exam called {image_id} is already here. Choose another name.")
        self.source.add(image_id, Path(image_filename))
        self.update_image_info(image_id, image_info)
        return image_id

    def remove_image(self, image_id: str) -> None:
        raise UserError("exams are never deleted from here. Remove it where it is stored.")

    # Labels

    def _path(self, id: str, name: str) -> Path:
        return self.folder / "exams" / self._exams[id].key / name

    def _read(self, id: str, name: str) -> dict[str, Any]:
        return read_json(path) if (path := self._path(id, name)).exists() else {}

    def _class_in(self, content: Any) -> str:
        """The class that a label names: as {"label": name or number}, as just that value, or as infer's answer."""
        value, models = content, [model for model in self.models if len(model.findings) == 1]
        if not models:
            self._findings_in({"findings": None})
        if isinstance(content, dict):
            value = next((content[key] for key in ("label", "class", "predicted") if key in content), None)
            if value is None and isinstance(scores := content.get("prediction"), list) and scores:
                value = max(scores, key=lambda row: row.get("score", 1)).get("label")
        names = {model.classes[n] for model in models if (n := Labels(model.classes).get(value)) is not None}
        if len(names) != 1:
            known = " or ".join(dict.fromkeys(name for model in models for name in model.classes))
            raise UserError(f'a label is a JSON file such as {{"label": "{models[0].classes[-1]}"}}, naming {known}.')
        return names.pop()

    def _findings_in(self, content: dict[str, Any]) -> dict[str, str | float]:
        """From {"findings": {name: class}}, where "?" or null is unknown, or from infer's answer."""
        columns = {str(own.column): own for model in self.models for own in model.label_columns if own.column}
        given = content["findings"] if isinstance(content["findings"], dict) else {}
        if not given or given.keys() - columns.keys():
            known = ", ".join(columns) or "none"
            raise UserError(f'a label is such as {{"findings": {{"NAME": "CLASS"}}}}. The findings are: {known}.')
        given = {name: own.get("predicted") if isinstance(own, dict) else own for name, own in given.items()}
        return {name: columns[name].written(columns[name]("" if own is None else own)) for name, own in given.items()}

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        self._fetched(image_id)
        id, tag, file = self._id(image_id), _tag(label_tag), Path(label_filename)
        info: dict[str, Any] = label_info | {
            "ts": int(time.time()),
            "side": self._exams[id].side,
            "suffix": "".join(file.suffixes[-2:]) if tag != FINAL else ".json",
        }
        if tag == FINAL:
            content = None
            with suppress(ValueError):
                content = read_json(file) if file.stat().st_size < _MAX_LABEL_BYTES else None
            given = self.get_label_info(id, FINAL) | label_info | (content if isinstance(content, dict) else {})
            info |= {key: given[key] for key in ("patient_id", "series") if key in given}  # a correction keeps them
            stored = self.get_label_info(id, FINAL)
            info |= {"class": stored.get("class"), "findings": stored.get("findings", {})}
            if isinstance(content, dict) and "findings" in content:
                info["findings"] |= self._findings_in(content)
            else:
                info["class"] = self._class_in(content)
        with replacing(self._path(id, tag + info["suffix"])) as scratch:
            shutil.copyfile(file, scratch)
        write_json(self._path(id, f"{tag}.info"), info)
        return id

    def get_label_info(self, label_id: str, label_tag: str) -> dict[str, Any]:
        return self._read(self._id(label_id), f"{_tag(label_tag)}.info")

    def update_label_info(self, label_id: str, label_tag: str, info: dict[str, Any]) -> None:
        if not (stored := self.get_label_info(label_id, label_tag)):
            raise UserError(f"{label_id} has no {_tag(label_tag)} label.")
        own = {key: stored[key] for key in ("class", "findings", "suffix", "side") if key in stored}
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

    def datalist(self) -> list[dict[str, Any]]:
        """The labelled exams, as a datalist that the bundles train on."""
        self.refresh()
        labels = {id: self.get_label_info(id, FINAL) for id in self.get_labeled_images()}
        return [
            info.get("findings", {}) | self.record(id).as_row() | {"label": info["class"]}
            for id, info in labels.items()
        ]

    def get_dataset_archive(self, limit_cases: int | None) -> str:
        rows = self.datalist()[:limit_cases]
        with tempfile.NamedTemporaryFile(suffix=".zip", delete=False) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("datalist.json", json.dumps(rows))
        return file.name

    def status(self) -> dict[str, Any]:
        tags = Counter(tag for id in self.list_images() for tag in self.get_labels_by_image_id(id))
        return {"total": len(self.list_images()), "completed": tags[FINAL], "label_tags": dict(tags)}

    def json(self) -> dict[str, Any]:
        objects = {
            id: {
                "image": {"info": self.get_image_info(id)},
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
