"""The audit log: one SQLite table that only grows. It is also all that the watcher remembers."""

from __future__ import annotations

import datetime
import json
import sqlite3
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any

from mskmri.errors import UserError

NAME, FORMAT = "audit.sqlite", 2
_COLUMNS = ("kind", "bundle", "model", "study", "inputs", "study_uid", "accession", "side", "scanner", "report_uid")
_SCHEMA = f"""
    create table events (id integer primary key, time text, {" text, ".join(_COLUMNS)} text, detail text);
    create index by_kind on events (kind);
    create index by_study on events (study, bundle);
    create index by_report on events (report_uid, kind);
    create trigger no_update before update on events begin select raise(abort, 'the log only grows'); end;
    create trigger no_delete before delete on events begin select raise(abort, 'the log only grows'); end;
    pragma user_version = {FORMAT};
"""

Event = dict[str, Any]  # a row, with the keys of its detail


class Kind(StrEnum):
    POSITION = "position"  # in Orthanc's change feed, up to which all is dealt with
    MODEL = "model"
    BEGUN = "begun"
    SCORED = "scored"
    REFUSED = "refused"
    STORED = "stored"
    SENT = "sent"
    LEFT_ALONE = "left alone"
    FINISHED = "finished"
    TROUBLE = "trouble"


class Audit:
    def __init__(self, folder: Path, *, read_only: bool = False) -> None:
        path = folder / NAME
        if read_only and not path.exists():
            raise UserError(f"{folder} has no {NAME}. Give the --state_dir of `mskmri watch`.")
        if not read_only:
            path.touch(mode=0o600)
        try:
            self.database = sqlite3.connect(path, timeout=600)
            if not read_only and not self.database.execute("select 1 from sqlite_master").fetchone():
                self.database.executescript(f"pragma journal_mode = wal; begin; {_SCHEMA} commit;")
            (version,) = self.database.execute("pragma user_version").fetchone()
        except sqlite3.Error as error:
            raise UserError(f"{path} cannot be used ({error}). Restore it, or give another --state_dir.") from None
        if version != FORMAT:
            raise UserError(f"{path} is not a log of this release of mskmri. Upgrade, or give another --state_dir.")
        self.database.row_factory = sqlite3.Row

    def add(self, kind: Kind, **facts: Any) -> None:
        """Once this returns, the event is on the disk."""
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        columns = [facts.pop(name, None) for name in _COLUMNS[1:]]
        values = [time, kind.value, *columns, json.dumps(facts)]
        with self.database:
            self.database.execute(f"insert into events values (null{', ?' * len(values)})", values)

    def _select(self, condition: str, *values: Any) -> Iterator[Event]:
        for row in self.database.execute(f"select * from events as e where {condition}", values):
            yield dict(row) | json.loads(row["detail"])

    def latest(self, kind: Kind) -> Event | None:
        return next(self._select("kind = ? order by id desc limit 1", kind), None)

    def all(self, kind: Kind) -> Iterator[Event]:
        return self._select("kind = ? order by id", kind)

    def about(self, study: str, bundle: str) -> list[Event]:
        return list(self._select("study = ? and bundle = ? order by id", study, bundle))

    def unsent(self, modality: str) -> list[Event]:
        """The results that were stored to be sent there, and have not arrived."""
        sent = "select 1 from events indexed by by_report where report_uid = e.report_uid and kind = ?"
        events = self._select(f"kind = ? and not exists ({sent}) order by id", Kind.STORED, Kind.SENT)
        return [event for event in events if event["send_to"] == modality]

    def latest_results(self) -> Iterator[Event]:
        """Of each study, side and bundle: those that no later one has replaced."""
        later = "select 1 from events indexed by by_study where study = e.study and bundle = e.bundle and id > e.id"
        later += " and kind in (?, ?) and (side = e.side or (inputs != e.inputs and '' in (side, e.side)))"
        return self._select(f"kind in (?, ?) and not exists ({later}) order by id", *[Kind.SCORED, Kind.REFUSED] * 2)
