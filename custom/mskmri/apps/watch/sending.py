"""Having Orthanc send results on. It forgets its jobs in a crash and does not repeat a failed one, so we ask again."""

from __future__ import annotations

import time
from collections import deque

from mskmri.apps.watch.audit import Audit, Event, Kind
from mskmri.apps.watch.orthanc import Gone, Orthanc

_AT_ONCE = 4
_LONGEST_PAUSE = 60


class Sender:
    def __init__(self, orthanc: Orthanc, audit: Audit, modality: str | None) -> None:
        self.orthanc, self.audit, self.modality = orthanc, audit, modality
        self.unsent = deque(audit.unsent(modality) if modality else ())
        self.jobs: dict[str, Event] = {}
        self.trouble, self._pause, self._not_before = "", 0, 0.0

    def add(self, stored: Event) -> None:
        if self.modality:
            self.unsent.append(stored)

    def attend(self) -> None:
        for job in list(self.jobs):
            try:
                state = self.orthanc.get(f"/jobs/{job}")
            except Gone:
                state = {"State": "Forgotten"}
            if state["State"] == "Success":
                self._record(self.jobs.pop(job), arrived=True)
                self.trouble, self._pause, self._not_before = "", 0, 0
            elif state["State"] in ("Failure", "Forgotten"):
                self.unsent.append(self.jobs.pop(job))
                if state["State"] == "Failure":
                    self._hold_back(state["ErrorDescription"])
        while self.modality and self.unsent and len(self.jobs) < _AT_ONCE and time.monotonic() >= self._not_before:
            if resources := [id for uid in self.unsent[0]["series_uids"] for id in self.orthanc.find(uid)]:
                self.jobs[self.orthanc.send(self.modality, resources)] = self.unsent[0]
            else:  # someone has deleted it
                self._record(self.unsent[0], arrived=False)
            self.unsent.popleft()

    def _record(self, stored: Event, arrived: bool) -> None:
        names = {key: stored[key] for key in ("study", "bundle", "study_uid", "report_uid")}
        self.audit.add(Kind.SENT, **names, send_to=self.modality, arrived=arrived)

    def _hold_back(self, reason: str) -> None:
        if time.monotonic() >= self._not_before:
            self._pause = min(_LONGEST_PAUSE, 2 * self._pause or 1)
            self._not_before = time.monotonic() + self._pause
        self.trouble = f"Results cannot be sent to {self.modality} ({reason}). Is it running, and does it accept them?"
