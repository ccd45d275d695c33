"""The exams of a source by their ids. Requests get the latest list, and never wait for it to be renewed."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mskmri.apps.label.dicomweb import DicomWebSource
from mskmri.apps.label.sources import Exam, FolderSource, Memory
from mskmri.errors import UserError
from mskmri.io.formats import stem_of

_FRESH_SECONDS = 30


class Catalogue:
    """`on_change` is called with each new list, before any request sees it."""

    def __init__(
        self, source: FolderSource | DicomWebSource, memory: Path, on_change: Callable[[dict[str, Exam]], None]
    ) -> None:
        self.source, self._memory, self._on_change = source, Memory(memory), on_change
        self._renewing = threading.Lock()
        self.refresh()

    def refresh(self, anew: bool = True) -> None:
        with self._renewing:
            self._listed = time.monotonic()
            exams = self.source.exams(self._memory, anew)
            self._memory.save()
            self._on_change(exams)
            self.exams = exams

    def ids(self) -> list[str]:
        def renew() -> None:
            with suppress(UserError):  # the list stays as it was, and a request for a new exam will give the reason
                self.refresh()

        if time.monotonic() - self._listed > _FRESH_SECONDS and not self._renewing.locked():
            self._listed = time.monotonic()
            threading.Thread(target=renew, daemon=True).start()
        return list(self.exams)

    def known_as(self, name: str) -> list[str]:
        """The ids that a name stands for: itself, or those of its path or study UID."""
        if name in self.exams:
            return [name]
        names = {id: (e.record.exam, stem_of(e.record.exam), e.record.study_uid) for id, e in self.exams.items()}
        return [id for id, own in names.items() if name in own]

    def study(self, name: str) -> list[str]:
        """The ids of one study: two, if it is of both sides. An unknown name may be that of a file that is new."""
        if not (ids := self.known_as(name) or self.known_as(self.source.study_of_series(name) or "")):
            self.refresh()
            ids = self.known_as(name) or self.known_as(self.source.study_of_series(name) or "")
        if not ids:
            raise UserError(f"there is no exam called {name}.")
        if len({self.exams[id].study for id in ids}) > 1:
            raise UserError(f"{name} could mean {' or '.join(ids)}.")
        return ids

    def one(self, name: str) -> str:
        ids = self.study(name)
        if len({self.exams[id].key for id in ids}) > 1:
            raise UserError(f"{name} is a study of both sides. Give {' or '.join(ids)}.")
        return ids[0]

    def fetch(self, name: str) -> None:
        """Only an archived study's images show whether it is of both sides, and so whether it is two exams."""
        if self.source.fetch(self.exams[self.study(name)[0]], self._memory):
            self.refresh(anew=False)
