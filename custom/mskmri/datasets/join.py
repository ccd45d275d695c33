"""Finding the study that a table's row means, by its accession number or study UID."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mskmri.console import log, some
from mskmri.datasets.records import Record
from mskmri.errors import UserError, user_error_behind
from mskmri.io.dicom import files
from mskmri.io.dicom.index import HeaderIndex
from mskmri.io.discovery import Found, find_exams
from mskmri.io.exam import sides_of_exam
from mskmri.io.walk import files_in, opened


def _without_zeros(accession: str) -> str:
    """As a spreadsheet leaves a number."""
    number = re.fullmatch(r"0*(\d+)(\.0+)?", accession)
    return number[1] if number else accession


def _identity_in_zip(path: Path) -> tuple[str, list[str]]:
    """Its study, if it holds just one, and that study's accession numbers."""
    try:
        with opened(path) as folder:
            found = [own for own in map(files.sort_out, files_in(folder)) if isinstance(own, files.Instance)]
        (study,) = {instance.study for instance in found}
    except Exception as error:  # zipfile has several kinds. Such a zip matches no row
        if isinstance(error, OSError) and user_error_behind(error):  # but a full disk must not be remembered
            raise
        return "", []
    return study, sorted({instance.accession for instance in found} - {""})


class Studies:
    """The DICOM studies under a folder."""

    def __init__(self, root: Path, index: HeaderIndex) -> None:
        self.root, self.index, self.used = root, index, set[str]()
        self.found = [self._with_identity(exam) for exam in find_exams(root, sort_out=index.sort_out)]
        self._by_key: dict[tuple[str, str], list[Found]] = defaultdict(list)
        for exam in self.found:
            keys = {("uid", exam.study.partition("/")[0])} | {("exact", own.casefold()) for own in exam.accessions}
            for key in keys | {("number", _without_zeros(own)) for own in exam.accessions}:
                self._by_key[key].append(exam)

    def _with_identity(self, exam: Found) -> Found:
        if exam.path.suffix.lower() != ".zip" or exam.path.is_dir():
            return exam
        study, accessions = self.index.recall(exam.path, "zip", lambda: _identity_in_zip(exam.path))
        return exam._replace(study=study, accessions=frozenset(accessions))

    def _sides(self, exam: Found) -> list[str]:
        with suppress(UserError):  # reading it will give the reason
            own = exam.files or files_in(exam.path)
            return self.index.recall(own[0], f"sides {len(own)}", lambda: sorted(sides_of_exam(exam.path, exam.files)))
        return []

    def _candidates(self, uid: str, accession: str) -> list[Found]:
        if uid:
            return self._by_key["uid", uid]
        if accession.startswith("0") and (exact := self._by_key["exact", accession.casefold()]):
            return exact  # the sheet has kept its zeros
        return self._by_key["number", _without_zeros(accession)] or self._by_key["exact", accession.casefold()]

    def place(self, record: Record, uid: str, accession: str) -> str | None:
        """Point `record` at its study, or return why it has none."""
        what = f"the study UID {uid}" if uid else f"the accession number {accession}"
        if not (found := self._candidates(uid, accession)):
            return f"no study in {self.root.resolve().name} has {what}; export it, or correct or remove the row"
        self.used.update(exam.name for exam in found)
        if len(found) > 1 and record.side:
            found = [exam for exam in found if record.side in (self._sides(exam) or [record.side])] or found
        if len({exam.study for exam in found}) > 1:
            names = some([exam.name for exam in found], 3)
            return f"{what} is ambiguous, as {len(found)} studies have it ({names}); give the row's side or study_uid"
        exam = found[0] if len(found) == 1 else max(found, key=lambda copy: len(copy.files or files_in(copy.path)))
        record.image, record.files, record.study_uid = exam.path, exam.files, exam.study.partition("/")[0]
        return None

    @property
    def unused(self) -> list[str]:
        return [exam.name for exam in self.found if exam.name not in self.used]


def join(rows: Sequence[tuple[Record, str, str]], root: Path, index: HeaderIndex) -> list[str]:
    """Give each (record, study UID, accession number) its study or its `fault`. Returns the studies with no row."""
    log.info(f"Finding the rows' studies in {root}. Each header is read once, and then remembered.")
    studies = Studies(root, index)
    for record, uid, accession in rows:
        record.fault = studies.place(record, uid, accession)
    return studies.unused


def narrow(rows: Sequence[tuple[Record, str, str]], index: HeaderIndex) -> None:
    """Rows that name a folder of several studies each get the one that their UID or accession number names."""
    by_folder = defaultdict(list)
    for row in rows:
        by_folder[row[0].image].append(row)
    for folder, own in by_folder.items():
        try:
            studies = Studies(folder, index)
        except UserError:  # reading it will say that the folder holds no exam
            continue
        if len(studies.found) > 1:
            for record, uid, accession in own:
                record.fault = studies.place(record, uid, accession)
                record.exam += f" ({uid or accession})"
