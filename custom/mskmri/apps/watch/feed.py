"""Following Orthanc's change feed to the studies that have new MR images and have become stable."""

from __future__ import annotations

import datetime
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mskmri.apps.watch.audit import Audit, Kind
from mskmri.apps.watch.orthanc import Gone, Orthanc

_PAGE = 500
_STABLE_AGE = 60  # Orthanc's default, until the feed has shown the real one
_MARGIN = 10  # seconds beyond it, for a sender to try again


@dataclass
class Waiting:
    """A study with new images."""

    since: int  # the feed's position before the first of them
    date: str = ""  # of the last, by Orthanc's clock
    is_announced: bool = False  # as stable
    touched: float = field(default_factory=time.monotonic)
    not_before: float = 0
    failures: int = 0


def is_mr(series: dict[str, Any]) -> bool:
    return series["MainDicomTags"].get("Modality", "") in ("MR", "")


class Feed:
    """Nothing is queued. The log keeps a position before which all is done, and a restart reads on from there."""

    def __init__(self, orthanc: Orthanc, audit: Audit) -> None:
        self.orthanc, self.audit, self.stable_age = orthanc, audit, _STABLE_AGE
        if audit.latest(Kind.POSITION) is None:
            audit.add(Kind.POSITION, seq=orthanc.get("/changes", last="")["Last"], stable_age=self.stable_age)
        position = audit.latest(Kind.POSITION) or {}
        self.read = self.saved = position["seq"]
        self.stable_age, self._saved_at = position["stable_age"], _date(position["time"])
        self.waiting, self._past_until = dict[str, Waiting](), _date("19700101T000000")
        self.backlog: list[str] = []

    def after_outage(self) -> None:
        """Orthanc calls every study stable after a restart, also one that is only half there."""
        for study in self.waiting.values():
            study.touched = time.monotonic()

    def catch_up(self) -> None:
        while True:
            page, series_of = self.orthanc.get("/changes", since=self.read, limit=_PAGE), dict[str, Any]()
            for change in page["Changes"]:
                with suppress(Gone):
                    self._notice(change, series_of)
                self.read = change["Seq"]
            if page["Last"] < self.read:  # its database was replaced or restored, so only dates tell what is new
                self.read, self._past_until = 0, self._saved_at - datetime.timedelta(seconds=self.stable_age + _MARGIN)
            elif page["Done"]:
                return

    def _notice(self, change: dict[str, Any], series_of: dict[str, Any]) -> None:
        if change["ChangeType"] == "NewInstance" and _date(change["Date"]) >= self._past_until:
            if change["ID"] not in series_of:
                series = self.orthanc.get(f"/instances/{change['ID']}/series")
                series_of |= dict.fromkeys([change["ID"], *series["Instances"]], series)
            if is_mr(series := series_of[change["ID"]]):
                earlier = self.waiting.get(series["ParentStudy"])
                self.waiting[series["ParentStudy"]] = Waiting(earlier.since if earlier else self.read, change["Date"])
        elif change["ChangeType"] == "StableStudy" and (study := self.waiting.get(change["ID"])):
            if study.date and not study.is_announced:
                self.stable_age = min(3600, (_date(change["Date"]) - _date(study.date)).seconds)
            study.is_announced, study.date = True, ""

    def due(self) -> str | None:
        """A new study before any of the backlog. Orthanc's crash loses its announcements, so long quiet counts too."""
        now = time.monotonic()
        for id, study in self.waiting.items():
            if now >= study.not_before and (study.is_announced or now - study.touched > self.stable_age + _MARGIN):
                return id
        while self.backlog:
            if (id := self.backlog.pop()) not in self.waiting:
                self.waiting[id] = Waiting(self.read, is_announced=True)
                return id
        return None

    def not_yet(self, study: str) -> None:
        self.waiting[study] = Waiting(self.waiting[study].since)

    def try_later(self, id: str) -> None:
        study = self.waiting[id]
        study.failures += 1
        study.not_before = time.monotonic() + min(3600, 2**study.failures)

    def done(self, study: str) -> None:
        del self.waiting[study]
        if (position := min((own.since for own in self.waiting.values()), default=self.read)) != self.saved:
            self.audit.add(Kind.POSITION, seq=position, stable_age=self.stable_age)
            self.saved, self._saved_at = position, datetime.datetime.now(datetime.UTC)


def _date(text: str) -> datetime.datetime:
    return datetime.datetime.fromisoformat(text).replace(tzinfo=datetime.UTC)
