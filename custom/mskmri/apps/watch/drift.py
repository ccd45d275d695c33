"""`mskmri drift`: the audit log by week and scanner, against what each model showed on validation."""

from __future__ import annotations

import datetime
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import fisher_exact

from mskmri.apps.watch.audit import Audit, Event, Kind
from mskmri.console import log
from mskmri.outputs import OutputFolder
from mskmri.reports import pages

ALL = "all"  # for a week. All scanners together are None, since one may have any name
_LEVEL = 0.01
_MANY_REFUSED = 0.1
_STRANGER = 1.5  # times the typical unfamiliarity
_FEWEST = 5  # exams, to mark a row


@dataclass
class Tally:
    exams: int = 0
    refused: int = 0
    causes: Counter[str] = field(default_factory=Counter)
    answered: Counter[str] = field(default_factory=Counter)  # by finding
    called: Counter[str] = field(default_factory=Counter)
    unfamiliarity: list[float] = field(default_factory=list)

    def add(self, event: Event) -> None:
        self.exams += 1
        self.refused += event["kind"] == Kind.REFUSED
        self.causes.update(event["causes"])
        self.answered.update(list(event["findings"]))
        self.called.update(name for name, own in event["findings"].items() if own["called"])
        self.unfamiliarity += filter(None, [event["unfamiliarity"]])

    def row(self, model: Event) -> dict[str, Any]:
        """With the keys that depart from validation under "marked"."""
        median = float(np.median(self.unfamiliarity)) if self.unfamiliarity else None
        row: dict[str, Any] = {"exams": self.exams, "refused": self.refused, "unfamiliarity": median}
        row["causes"] = self.causes.most_common()
        marks = {"refused": self.refused > _MANY_REFUSED * self.exams}
        marks["unfamiliarity"] = bool(median and model["unfamiliarity"] and median > _STRANGER * model["unfamiliarity"])
        for name, usual in model["findings"].items():
            called, answered, then = self.called[name], self.answered[name], round(usual["called"] * usual["exams"])
            row[f"predicted: {name}"] = called / answered if answered else None
            table = [[called, answered - called], [then, usual["exams"] - then]]
            marks[f"predicted: {name}"] = fisher_exact(table).pvalue < _LEVEL
        return row | {"marked": [key for key, is_marked in marks.items() if is_marked and self.exams >= _FEWEST]}


def _week(event: Event) -> str:
    """Its Monday."""
    day = datetime.datetime.fromisoformat(event["time"]).date()
    return (day - datetime.timedelta(day.weekday())).isoformat()


def drift_rows(audit: Audit) -> list[tuple[Event, list[dict[str, Any]]]]:
    """For each model, the latest first: a row for each week and scanner, and for all together."""
    tallies: dict[str, dict[tuple[str, str | None], Tally]] = defaultdict(lambda: defaultdict(Tally))
    for event in audit.latest_results():
        for week in (ALL, _week(event)):
            for scanner in (None, event["scanner"] or "not stated"):
                tallies[event["model"]][week, scanner].add(event)
    found = []
    for model in reversed({event["model"]: event for event in audit.all(Kind.MODEL)}.values()):
        own = sorted(tallies[model["model"]].items(), key=lambda item: (item[0][0], item[0][1] is None), reverse=True)
        found.append((model, [{"week": week, "scanner": name} | tally.row(model) for (week, name), tally in own]))
    return found


def write_drift(state_dir: Path, output_dir: Path) -> None:
    models, folder = drift_rows(Audit(state_dir, read_only=True)), OutputFolder(output_dir)
    folder.write_table("drift.csv", [_flat(model, row) for model, rows in models for row in rows])
    sections = [(model, rows, _series(rows)) for model, rows in models]
    pages.write_page(folder, "drift.html", "drift.html", sections=sections)
    log.info(f"Drift: {output_dir / 'drift.html'}")


def _flat(model: Event, row: dict[str, Any]) -> dict[str, Any]:
    usual = {f"on validation, predicted: {name}": own["called"] for name, own in model["findings"].items()}
    usual["on validation, unfamiliarity"] = model["unfamiliarity"]
    texts = {"scanner": row["scanner"] or ALL, "marked": ", ".join(row["marked"])}
    causes = {f"refused: {cause}": count for cause, count in row["causes"]}
    figures = {key: value for key, value in row.items() if key != "causes"}
    return {"model": model["model"]} | figures | texts | causes | usual


def _series(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in reversed(rows) if row["scanner"] is None and row["week"] != ALL]
