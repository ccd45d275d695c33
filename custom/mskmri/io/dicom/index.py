"""What was read from files' headers, kept until the files change. It holds patients' ids, so it lies in the cache."""

from __future__ import annotations

import json
import os
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mskmri import __version__
from mskmri.errors import UserError
from mskmri.files import state_of
from mskmri.io.dicom import files
from mskmri.io.dicom.files import Instance

_ROWS_AT_ONCE = 2000


class HeaderIndex:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.database, self._new = database, list[tuple[bytes, str, str]]()
        database.execute("create table if not exists facts (name blob primary key, state text, value text)")

    def recall(self, path: Path, question: str, learn: Callable[[], Any]) -> Any:
        """What `learn` gives, as JSON, or what it gave when the file was last as it is now."""
        try:
            state = str((__version__, *state_of(path)))
        except OSError:
            return learn()
        name = os.fsencode(f"{question} {path.absolute()}")
        if row := self.database.execute("select value from facts where name=? and state=?", (name, state)).fetchone():
            return json.loads(row[0])
        self._new.append((name, state, json.dumps(value := learn())))
        if len(self._new) >= _ROWS_AT_ONCE:
            self.save()
        return value

    def sort_out(self, path: Path) -> Instance | bool:
        """As `files.sort_out`. A series' files share their strings, so that a large folder takes little memory."""
        found = self.recall(path, "instance", lambda: files.sort_out(path))
        if isinstance(found, bool):
            return found
        return Instance._make(sys.intern(value) if isinstance(value, str) else value for value in found)

    def save(self) -> None:
        with self.database:
            self.database.executemany("insert or replace into facts values (?, ?, ?)", self._new)
        self._new = []


@contextmanager
def open_index(folder: Path) -> Iterator[HeaderIndex]:
    (path := folder / "headers.sqlite").touch(mode=0o600)
    try:
        with closing(sqlite3.connect(path, timeout=120)) as database:
            yield (index := HeaderIndex(database))
            index.save()
    except sqlite3.Error as error:
        raise UserError(f"{path} cannot be used ({error}). Delete it, or give another --cache_dir.") from None
