"""The watcher's loop."""

from __future__ import annotations

import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from mskmri.apps.watch import audit, health
from mskmri.apps.watch.audit import Audit, Kind
from mskmri.apps.watch.feed import Feed, is_mr
from mskmri.apps.watch.orthanc import Gone, LoginRefused, Orthanc, Outage
from mskmri.apps.watch.sending import Sender
from mskmri.console import log
from mskmri.errors import UserError
from mskmri.outputs import OutputFolder

_POLL_SECONDS, _OUTAGE_SECONDS, _BEAT_SECONDS = 0.1, 1, 2


def watch(
    bundles: Sequence[Path],
    url: str,
    state_dir: Path,
    *,
    send_to: str | None = None,
    accept: Sequence[str] = (),
    explain: bool = True,
    backlog: bool = False,
) -> None:
    """Runs until it is stopped."""
    orthanc, folder = Orthanc(url), OutputFolder(state_dir)
    for name in (audit.NAME, health.LOCK, health.HEARTBEAT, "scratch"):
        folder.claim(name)
    try:
        lock = FileLock(state_dir / health.LOCK).acquire(timeout=2)  # a health check holds it for a moment
    except Timeout:
        raise UserError(f"another watcher is running in {state_dir}. Stop it, or give another --state_dir.") from None
    with lock:
        watcher = Watcher(orthanc, state_dir, send_to)
        watcher.connect(backlog)  # before the models load, so that no study that comes meanwhile counts as past
        watcher.load(bundles, accept, explain)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        watcher.serve()


class Watcher:
    def __init__(self, orthanc: Orthanc, folder: Path, send_to: str | None) -> None:
        self.orthanc, self.folder, self.audit = orthanc, folder, Audit(folder)
        self.sender = Sender(orthanc, self.audit, send_to)
        self.outage, self.failed, self.past = "", dict[str, str](), set[str]()
        self._troubles, self._beaten = list[str](), 0.0

    def connect(self, backlog: bool) -> None:
        """Waits for Orthanc, but not for a wrong login or name to become right."""
        while True:
            try:
                modalities = self.orthanc.get("/modalities")
                if self.sender.modality not in (None, *modalities):
                    known = ", ".join(modalities) or "none"
                    raise UserError(
                        f"--send_to must be one of the DicomModalities in Orthanc's configuration: {known}."
                    )
                self.feed = Feed(self.orthanc, self.audit)
                if backlog:
                    self.feed.backlog = self.orthanc.get("/studies")
                self.past = set(self.feed.backlog)
                health.beat(self.folder, ["It is loading its models."])
                return
            except LoginRefused:
                raise
            except Outage as error:
                self._report([str(error)])
                time.sleep(_OUTAGE_SECONDS)

    def load(self, bundles: Sequence[Path], accept: Sequence[str], explain: bool) -> None:
        from mskmri.apps.watch.models import Slot  # MONAI takes seconds to import
        from mskmri.apps.watch.results import Results

        shutil.rmtree(self.folder / "scratch", ignore_errors=True)
        (self.folder / "scratch").mkdir(mode=0o700)
        self.slots = [Slot(path, accept, self.audit) for path in dict.fromkeys(bundles)]
        self.results = Results(self.orthanc, self.audit, self.sender, self.folder / "scratch", explain)

    def serve(self) -> None:
        log.info(f"Watching {self.orthanc.url}. Ctrl-C stops it.")
        while True:
            try:
                is_busy = self.turn()
            except UserError as error:
                is_busy, self.outage = False, str(error)
                self.feed.after_outage()
            troubles = [self.outage, self.sender.trouble, *(slot.trouble for slot in self.slots), *self.failed.values()]
            self._report(list(filter(None, troubles)), len(self.feed.waiting) + len(self.feed.backlog))
            time.sleep(0 if is_busy else _OUTAGE_SECONDS if self.outage else _POLL_SECONDS)

    def turn(self) -> bool:
        """At most one study. Returns whether there was one."""
        self.feed.catch_up()
        self.outage = ""
        for slot in self.slots:
            slot.renew()
        if id := self.feed.due():
            self._attend(id)
        self.sender.attend()
        return bool(id)

    def _attend(self, id: str) -> None:
        self.failed.pop(id, None)
        try:
            if not self.orthanc.get(f"/studies/{id}")["IsStable"]:
                self.feed.not_yet(id)
                return
            if series := list(filter(is_mr, self.orthanc.get(f"/studies/{id}/series"))):
                self.results.give(id, series, self.slots, rescore=id in self.past)
        except Gone:
            self.audit.add(Kind.TROUBLE, study=id, message="It was deleted from Orthanc before it had a result.")
        except Outage:
            raise
        except Exception as error:  # one study must not stop the rest
            self.failed[id] = f"Study {id} has no result yet: {type(error).__name__}: {error}"
            self.feed.try_later(id)
            return
        self.past.discard(id)
        self.feed.done(id)

    def _report(self, troubles: list[str], waiting: int = 0) -> None:
        """Each trouble is logged when it begins."""
        for trouble in troubles:
            if trouble not in self._troubles:
                self.audit.add(Kind.TROUBLE, message=trouble)
                log.info(trouble)
        if troubles != self._troubles or time.monotonic() - self._beaten > _BEAT_SECONDS:
            health.beat(self.folder, troubles, waiting, len(self.sender.unsent) + len(self.sender.jobs))
            self._beaten = time.monotonic()
        self._troubles = troubles
