"""Moving labels to their exam's key: from format 1, which went by ids, and when a study gains its second side."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from mskmri.apps.label.sources import Exam
from mskmri.console import log, some
from mskmri.errors import UserError
from mskmri.files import read_json
from mskmri.io.exam import read_exam
from mskmri.io.formats import stem_of
from mskmri.io.walk import files_in


def _files(exam: Exam) -> list[Path]:
    with suppress(OSError, UserError):
        return exam.record.files or files_in(exam.record.image)
    return []


def _owner(id: str, written: float, exams: Mapping[str, Exam]) -> Exam | None:
    """The exam that had this id at the time. Exams that came later shifted ids, and their files' times show which."""
    numbered = re.fullmatch(r"(.*) \(study (\d+)\)", id)
    place = numbered[1] if numbered else id
    places = {
        exam.study: (exam.record.exam.removesuffix(f" ({exam.record.study_uid})"), exam) for exam in exams.values()
    }
    there = [exam for name, exam in places.values() if place in (name, stem_of(name))]
    there = there or [exam for name, exam in places.values() if name.startswith(f"{place}/")]
    if len(there) > 1:
        older = [exam for exam in there if any(file.stat().st_mtime <= written + 1 for file in _files(exam))]
        there = sorted(older or there, key=lambda exam: min(map(str, _files(exam)), default=""))
    if numbered:
        return there[int(numbered[2]) - 1] if len(there) >= max(2, int(numbered[2])) else None
    return there[0] if len(there) == 1 else None


def follow_sides(folder: Path, exams: Mapping[str, Exam]) -> None:
    """What was stored for a study goes to the side that it was stored for."""
    for exam in exams.values():
        before, after = folder / exam.study, folder / exam.key
        if not after.exists() and (before / "final.info").exists():
            label = read_json(before / "final.info")
            with suppress(UserError, OSError):
                side = label.get("side")
                if not side and label.get("series"):
                    image = read_exam(exam.record.image, series=label["series"], files=exam.record.files)
                    side = image.meta["exam"].identity.side
                if side == exam.side:
                    before.rename(after)


def migrate(folder: Path, ours: Path, exams: Mapping[str, Exam]) -> None:
    """From `folder`/TAG/ID to `ours`/exams/KEY/TAG. A label whose exam is not certain stays where it is."""
    orphans, target = [], ours / "exams"
    if (folder / ".about.json").exists():
        (folder / ".about.json").replace(ours / "about.json")
    for info in sorted([*folder.glob("*.info/*.json"), *folder.glob("info/*.json")]):
        with suppress(OSError, ValueError, KeyError, AttributeError):  # not ours, or a job has just moved it
            content, tag = read_json(info), info.parent.stem
            exam = _owner(unquote(info.stem), content.get("ts", info.stat().st_mtime), exams)
            moves = {info: "notes.json"}
            if info.parent.name != "info":
                moves = {folder / tag / f"{info.stem}{content['suffix']}": f"{tag}{content['suffix']}"}
                moves[info] = f"{tag}.info"
            if exam is None or (target / exam.study / moves[info]).exists():
                orphans += [unquote(info.stem)] if tag == "final" else []
                continue
            (target / exam.study).mkdir(parents=True, exist_ok=True)
            for source, name in moves.items():
                if source.exists():
                    source.rename(target / exam.study / name)
    if orphans:
        log.info(
            f"Note: no exam is certain to be that of these earlier labels, which stay in {folder}: {some(orphans)}."
        )
