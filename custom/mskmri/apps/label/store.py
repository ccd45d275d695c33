"""Where labels are kept: a folder for each exam, with its notes, and a file and a `.info` for each label.

The server and its jobs are separate processes. Each change holds one lock, and replaces a file whole.
"""

from __future__ import annotations

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from mskmri.apps.label.labels import Findings, Given, new_in_table
from mskmri.apps.label.sources import Exam
from mskmri.errors import UserError
from mskmri.files import read_json, replacing, write_json

FINAL = "final"
_NOTES = "notes.json"
_REMOVED = "removed.history"  # of a final label that was deleted
_MAX_LABEL_BYTES = 2**20
_OUR_KEYS = ("class", "findings", "history", "suffix", "side")  # of a label's info, which no request may set


def checked_tag(tag: Any) -> str:
    name = str(getattr(tag, "value", tag))
    if not re.fullmatch(r"\w[\w-]{0,49}", name) or name.lower() == "notes":
        raise UserError(f"the tag {name!r} is not a short, plain word, or is taken.")
    return name.lower()


class LabelStore:
    def __init__(self, folder: Path, findings: Findings) -> None:
        self.folder, self.findings = folder, findings
        self._lock = FileLock(folder.with_suffix(".lock"))

    def _path(self, exam: Exam, name: str) -> Path:
        return self.folder / exam.key / name

    def _read(self, exam: Exam, name: str) -> dict[str, Any]:
        path = self._path(exam, name)
        return read_json(path) if path.exists() else {}

    def notes(self, exam: Exam) -> dict[str, Any]:
        return self._read(exam, _NOTES)

    def add_notes(self, exam: Exam, notes: dict[str, Any]) -> None:
        with self._lock:
            write_json(self._path(exam, _NOTES), self.notes(exam) | notes)

    def tags(self, exam: Exam) -> list[str]:
        return [path.stem for path in self._path(exam, "").glob("*.info")]

    def has(self, exam: Exam, tag: str) -> bool:
        return self._path(exam, f"{tag}.info").exists()

    def info(self, exam: Exam, tag: str = FINAL) -> dict[str, Any]:
        return self._read(exam, f"{tag}.info")

    def past(self, exam: Exam) -> dict[str, Any]:
        """The final label's info or, if that label was deleted, its history alone."""
        return self.info(exam) or self._read(exam, _REMOVED)

    def file(self, exam: Exam, tag: str) -> Path | None:
        info = self.info(exam, tag)
        return self._path(exam, tag + info["suffix"]) if info else None

    def save(self, exam: Exam, tag: str, file: Path, info: dict[str, Any]) -> None:
        suffix = ".json" if tag == FINAL else "".join(file.suffixes[-2:])
        with self._lock:
            if tag == FINAL:
                info = info | self._as_final(exam, file, info)
            with replacing(self._path(exam, tag + suffix)) as scratch:
                shutil.copyfile(file, scratch)
            self._write_info(exam, tag, info, suffix)

    def _write_info(self, exam: Exam, tag: str, info: dict[str, Any], suffix: str) -> None:
        stamp = {"ts": int(time.time()), "side": exam.side, "suffix": suffix}
        write_json(self._path(exam, f"{tag}.info"), info | stamp)

    def _as_final(self, exam: Exam, file: Path, info: dict[str, Any]) -> dict[str, Any]:
        content, past = None, self.past(exam)
        with suppress(ValueError):
            content = read_json(file) if file.stat().st_size < _MAX_LABEL_BYTES else None
        said = info | (content if isinstance(content, dict) else {})
        kept = {key: value for key, value in (past | said).items() if key in ("patient_id", "series")}
        reader, saw_model = str(said.get("reader", "")), bool(said.get("saw_model"))
        return kept | self.findings.updated(past, self.findings.given_in(content), reader, saw_model=saw_model)

    def import_row(self, exam: Exam, in_table: Given, table: str) -> None:
        with self._lock:
            past = self.past(exam)
            if given := new_in_table(past, self.findings.stored_in(past), in_table):
                info = past | self.findings.updated(past, given, f"imported from {table}", imported=True)
                write_json(self._path(exam, f"{FINAL}.json"), {"findings": info["findings"]})
                self._write_info(exam, FINAL, info, ".json")

    def add_info(self, exam: Exam, tag: str, info: dict[str, Any]) -> None:
        with self._lock:
            if not (stored := self.info(exam, tag)):
                raise UserError(f"{exam.record.exam} has no {tag} label.")
            ours = {key: stored[key] for key in _OUR_KEYS if key in stored}
            write_json(self._path(exam, f"{tag}.info"), stored | info | ours)

    def remove(self, exam: Exam, tag: str) -> None:
        with self._lock:
            if not (file := self.file(exam, tag)):
                return
            if tag == FINAL:
                write_json(self._path(exam, _REMOVED), {"history": self.findings.history_of(self.info(exam))})
            self._path(exam, f"{tag}.info").unlink()
            file.unlink(missing_ok=True)
