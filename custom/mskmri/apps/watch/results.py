"""Giving a study exactly one result for each side and bundle, wherever an earlier try was cut short."""

from __future__ import annotations

import io
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mskmri.apps.watch.audit import Audit, Event, Kind
from mskmri.apps.watch.models import Slot
from mskmri.apps.watch.orthanc import Orthanc
from mskmri.apps.watch.sending import Sender
from mskmri.apps.watch.studies import Outcome, Study, assess
from mskmri.console import log
from mskmri.files import digest

_MOST_TRIES = 8  # a study that the watcher has failed or died on so often in a row is refused unread
_RESULTS = (Kind.SCORED, Kind.REFUSED)


@dataclass
class Results:
    """A result is logged, then stored, then logged as stored. Its UIDs are the same on every try."""

    orthanc: Orthanc
    audit: Audit
    sender: Sender
    scratch: Path
    explain: bool

    def give(self, id: str, series: Sequence[dict[str, Any]], slots: Sequence[Slot], rescore: bool) -> None:
        """With `rescore`, a finished study is due again if the bundle has another model by now."""
        inputs, began = digest(sorted(instance for own in series for instance in own["Instances"])), time.monotonic()
        if not (slots := [slot for slot in slots if not self._is_finished(id, slot, inputs, rescore)]):
            return
        with TemporaryDirectory(dir=self.scratch) as folder:
            study = Study(self.orthanc, series, Path(folder))
            uid, accession = study.first.text("StudyInstanceUID"), study.first.text("AccessionNumber")
            for slot in slots:
                names = {"study": id, "bundle": slot.name, "model": slot.served.model.version, "inputs": inputs}
                names |= {"study_uid": uid, "accession": accession, "scanner": study.first.origin.scanner}
                self._give(study, slot, names, rescore)
                self.audit.add(Kind.FINISHED, **names, seconds=round(time.monotonic() - began, 3))

    def _is_finished(self, id: str, slot: Slot, inputs: str, rescore: bool) -> bool:
        finished = [e for e in self.audit.about(id, slot.name) if e["kind"] == Kind.FINISHED and e["inputs"] == inputs]
        return any(not rescore or event["model"] == slot.served.model.version for event in finished)

    def _give(self, study: Study, slot: Slot, names: dict[str, Any], rescore: bool) -> None:
        shows = study.shows(slot.served.model.description.rules["body_part"])
        if shows is False:
            self.audit.add(Kind.LEFT_ALONE, **names, message="its headers name another body part")
            return
        kinds = [event["kind"] for event in self.audit.about(names["study"], slot.name)]
        self.audit.add(Kind.BEGUN, **names)
        study.fault = ""
        if kinds[-_MOST_TRIES:] == [Kind.BEGUN] * _MOST_TRIES:
            study.fault = f"it could not be fetched and scored in {_MOST_TRIES} tries"
        else:
            study.fetch()
        for outcome in assess(study, slot.served, self.explain):
            standing = self._standing(slot, names, outcome.sources.side)
            current = [event for event in standing if not rescore or event["model"] == names["model"]]
            if any(event["edition"] == outcome.edition for event in current):
                continue
            if outcome.prediction.causes and not (shows or standing):
                message = f"its headers name no body part, and {outcome.prediction.message}"
                self.audit.add(Kind.LEFT_ALONE, **names, message=message)
            else:
                self._store(outcome, slot, names | {"side": outcome.sources.side}, standing)

    def _standing(self, slot: Slot, names: dict[str, Any], side: str) -> list[Event]:
        """The stored results for this side that nothing has replaced. One of no known side is for either."""
        events = self.audit.about(names["study"], slot.name)
        stored = {event["report_uid"] for event in events if event["kind"] == Kind.STORED}
        results = {event["report_uid"]: event for event in events if event["kind"] in _RESULTS}
        for uid, event in results.items():
            if uid not in stored and self.orthanc.find(uid):  # we were stopped before we could say so
                self._note_stored(event)
                stored.add(uid)
        own = [
            event
            for uid, event in results.items()
            if uid in stored and (side == event["side"] or not (side and event["side"]))
        ]
        replaced = {uid for event in own for uid in event["replaces"]}
        return [event for event in own if event["report_uid"] not in replaced]

    def _store(self, outcome: Outcome, slot: Slot, names: dict[str, Any], standing: Sequence[Event]) -> None:
        prediction = outcome.prediction
        replaces = {event["report_uid"]: event["series_uids"][-1] for event in standing}
        objects = list(outcome.objects(slot.served.model, replaces))
        event = names | {
            "report_uid": objects[-1].SOPInstanceUID,
            "series_uids": list(dict.fromkeys(own.SeriesInstanceUID for own in objects)),
            "edition": outcome.edition,
            "replaces": list(replaces),
            "series": prediction.facts.series,
            "causes": list(prediction.causes),
            "message": prediction.message,
            "unfamiliarity": prediction.unfamiliarity,
            "findings": {
                name: {
                    "prediction": own.prediction,
                    "called": own.predicted > 0,
                    "probabilities": own.probabilities.tolist(),
                }
                for name, own in prediction.answers.items()
            },
        }
        self.audit.add(Kind.REFUSED if prediction.causes else Kind.SCORED, **event)
        for dataset in objects:
            dataset.save_as(content := io.BytesIO(), enforce_file_format=True)
            self.orthanc.store(content.getvalue())
        self._note_stored(event)
        verdict = f"refused ({', '.join(prediction.causes)})" if prediction.causes else "scored"
        log.info(f"Study {names['study_uid']}, {slot.path.name}, {names['side'] or 'no side'}: {verdict}.")

    def _note_stored(self, result: Event) -> None:
        stored = {
            key: result[key] for key in ("study", "bundle", "model", "study_uid", "side", "report_uid", "series_uids")
        }
        self.audit.add(Kind.STORED, **stored, send_to=self.sender.modality)
        self.sender.add(stored)
