import datetime
import itertools
import json
import sqlite3

import highdicom
import numpy as np
import pytest
import requests

from mskmri.apps.watch.audit import Audit, Kind
from mskmri.apps.watch.studies import assess
from mskmri.cli import main
from mskmri.model.trained import Model
from tests.apps.conftest import assert_valid
from tests.apps.watch.site import LOGIN, Site, wait_until
from tests.helpers import infer, make_series, probabilities, read_rows, save_series, stack

ACCEPT = "--accept", "unfamiliar,unproven"


def study(folder, number, part="KNEE", plane="sagittal", series=1, **tags):
    tags = {"StudyInstanceUID": f"1.2.{number}", "PatientID": f"p{number}", "PatientName": "Secret^Name"} | tags
    tags = {
        "SeriesDescription": "PD FS",
        "SeriesNumber": series,
        "BodyPartExamined": part,
        "Manufacturer": "<b>Acme",
    } | tags
    return save_series(folder / f"{number}-{series}", make_series(stack(number + series), plane, **tags)[0])


def said(report):
    return " ".join(str(element.value) for element in report.iterall() if element.keyword == "TextValue")


def of(reports, number):
    return [report for report in reports if report.StudyInstanceUID == f"1.2.{number}"]


def test_a_day_at_a_hospital(own_knee, shoulder, tmp_path):
    with Site(tmp_path, own_knee, shoulder, *ACCEPT) as site:
        assert site.store(study(tmp_path, 1))  # the past
        site.watch()
        for number, dataset in enumerate(
            make_series(stack(), StudyInstanceUID="1.2.6", PatientID="p6", BodyPartExamined="KNEE")[0]
        ):
            dataset.Rows += 9
            save_series(damaged := tmp_path / "damaged", [dataset], f"{number}.dcm")
        knee = study(tmp_path, 2, Laterality="L")
        others = [
            study(tmp_path, 3, "SHOULDER", "coronal"),
            study(tmp_path, 4, "BRAIN"),
            study(tmp_path, 5, plane="axial"),
        ]
        both = [study(tmp_path, 7, series=i, Laterality=side) for i, side in enumerate("LR", 1)]
        assert site.store(damaged, knee, *others, *both, study(tmp_path, 8, Modality="CT"))
        wait_until(lambda: len(site.events("sent")) == 6)
        reports = site.received()
        assert sorted(report.StudyInstanceUID[-1] for report in reports) == list("235677")
        (group,) = highdicom.sr.Comprehensive3DSR.from_dataset(of(reports, 2)[0]).content.get_image_measurement_groups()
        expected = probabilities(infer(own_knee, knee, tmp_path / "out"))[0]
        np.testing.assert_allclose([own.value for own in group.get_measurements()], expected, atol=1e-4)
        assert "Rotator cuff tear" in said(of(reports, 3)[0]) and len(of(site.received("OT"), 2)) == 5
        assert "NOT ASSESSED" in said(of(reports, 6)[0]) and "no sagittal series" in said(of(reports, 5)[0])
        assert main(["health", str(site.state)]) == 0

        assert (
            main(["threshold", str(own_knee), "--operating_point", "sensitivity", "--target_sensitivity", "0.1"]) == 0
        )
        site.pacs.kill()
        assert site.store(study(tmp_path, 5, series=2), study(tmp_path, 7, plane="axial", series=3, Laterality="R"))
        wait_until(lambda: len(site.events("stored")) == 8 and main(["health", str(site.state)]) == 1)
        site.kill()
        site.node.kill()
        site.pacs.start()
        site.node.start()
        assert site.store(study(tmp_path, 9))
        site.node.kill()  # before it has called that study stable, which it now never will
        site.watch()
        site.node.start()
        wait_until(lambda: len(site.events("sent")) == 9)
        reports = site.received()
        assert sorted(report.StudyInstanceUID[-1] for report in reports) == list("235567779")
        for number in (5, 7):
            (new,) = [report for report in of(reports, number) if "PredecessorDocumentsSequence" in report]
            named = new.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence[0]
            (old,) = [report for report in reports if report.SOPInstanceUID == named.ReferencedSOPInstanceUID]
            assert ("NOT ASSESSED" if number == 5 else "right knee") in said(old) and "This replaces" in said(new)
            assert new.DeviceSerialNumber == Model.in_bundle(own_knee).identity != old.DeviceSerialNumber
        for report in reports:
            report.save_as(tmp_path / "report.dcm")
            assert_valid(tmp_path / "report.dcm")
        assert len(requests.get(f"{site.node.url}/studies", auth=LOGIN, timeout=9).json()) == 9
    assert main(["health", str(site.state)]) == 1
    assert not any(b"Secret" in path.read_bytes() for path in [*site.state.glob("*.*"), tmp_path / "watcher.log"])
    with pytest.raises(sqlite3.IntegrityError, match="only grows"):
        sqlite3.connect(site.state / "audit.sqlite").execute("delete from events")
    assert main(["drift", str(site.state), "-o", str(tmp_path / "drift")]) == 0
    totals = [row for row in read_rows(tmp_path / "drift/drift.csv") if row["week"] == row["scanner"] == "all"]
    assert [sum(int(row[key]) for row in totals) for key in ("exams", "refused")] == [7, 1]
    assert "&lt;b&gt;Acme" in (tmp_path / "drift/drift.html").read_text()


class Killed(BaseException):
    pass


def failing(assess, times):
    tries = itertools.count()

    def unreliable(study, *more):
        if not study.fault and next(tries) < times:
            raise MemoryError
        return assess(study, *more)

    return unreliable


def test_a_kill_at_each_step_leaves_one_standing_result(own_knee, tmp_path, monkeypatch):
    """Each study is cut short one write later than the last. Every other one then gains a series."""
    from mskmri.apps.watch.orthanc import Orthanc
    from mskmri.apps.watch.watcher import Watcher

    steps = [0]

    def counted(original):
        def step(*arguments, **keywords):
            steps[0] -= 1
            if not steps[0]:
                raise Killed
            return original(*arguments, **keywords)

        return step

    monkeypatch.setattr(Audit, "add", counted(Audit.add))
    monkeypatch.setattr(Orthanc, "store", counted(Orthanc.store))
    monkeypatch.setenv("ORTHANC_USERNAME", LOGIN[0])
    monkeypatch.setenv("ORTHANC_PASSWORD", LOGIN[1])
    with Site(tmp_path) as site:
        site.state.mkdir()

        def restarted():
            watcher = Watcher(Orthanc(site.node.url), site.state, "pacs")
            watcher.connect(backlog=False)
            watcher.load([own_knee], ["unfamiliar", "unproven"], explain=False)
            return watcher

        def settle(watcher):
            wait_until(
                lambda: not (watcher.turn() or watcher.feed.waiting or watcher.sender.jobs or watcher.sender.unsent)
            )

        watcher = restarted()
        for number in range(1, 8):
            assert site.store(study(tmp_path, number))
            steps[0] = number
            with pytest.raises(Killed):
                settle(watcher)
            if number % 2 == 0:
                assert site.store(study(tmp_path, number, series=2, plane="axial"))
            watcher = restarted()
        settle(watcher)
        reports = site.received()
        for number in range(1, 8):
            replacing = [report for report in of(reports, number) if "PredecessorDocumentsSequence" in report]
            assert len(of(reports, number)) - len(replacing) == 1 and (number % 2 == 0 or not replacing)

        for number, failures in ((10, 2), (11, 99)):  # a fault that passes, and one that stays
            with monkeypatch.context() as patch:
                patch.setattr("mskmri.apps.watch.results.assess", failing(assess, failures))
                patch.setattr(watcher.feed, "try_later", lambda _: None)
                assert site.store(study(tmp_path, number))
                settle(watcher)
            (report,) = of(site.received(), number)
            assert ("in 8 tries" in said(report)) == ("NOT ASSESSED" in said(report)) == (failures == 99)

        (own_knee / "models/model.pt").write_bytes(b"half a copy")
        assert site.store(study(tmp_path, 9))
        settle(watcher)
        assert "is not used" in watcher.slots[0].trouble and len(of(site.received(), 9)) == 1


def test_the_past_is_scored_when_asked_and_wrong_settings_are_named(knee, tmp_path, capsys, monkeypatch):
    with Site(tmp_path, knee / "models/model.onnx", *ACCEPT) as site:
        words = ["watch", str(knee), "--orthanc", site.node.url, "--state_dir", str(tmp_path / "other")]
        assert main(words) == 1 and "refuses the login" in capsys.readouterr().err
        monkeypatch.setenv("ORTHANC_USERNAME", LOGIN[0])
        monkeypatch.setenv("ORTHANC_PASSWORD", LOGIN[1])
        assert main([*words, "--send_to", "absent"]) == 1 and "configuration: pacs" in capsys.readouterr().err
        assert site.store(study(tmp_path, 1))
        site.watch("--backlog")
        assert main([*words[:-1], str(site.state)]) == 1 and "another watcher" in capsys.readouterr().err
        assert len(wait_until(site.received)) == 1


def test_the_drift_page_marks_the_scanner_and_week_that_changed(tmp_path):
    audit, usual = Audit(tmp_path), {"exams": 100, "auc": 0.9, "called": 0.2}
    audit.add(Kind.MODEL, model="m", findings={"tear": usual}, unfamiliarity=0.4)
    for i in range(80):
        is_odd, day = i >= 40 and i % 2, datetime.date(2026, 3, 4 + 7 * (i // 40))
        detail = {
            "causes": [],
            "unfamiliarity": 0.9 if is_odd else 0.4,
            "findings": {"tear": {"called": is_odd or i % 5 == 0}},
        }
        with audit.database:
            audit.database.execute(
                "insert into events (time, kind, model, study, side, scanner, detail) "
                "values (?, 'scored', 'm', ?, '', ?, ?)",
                (day.isoformat(), i, "AB"[i % 2], json.dumps(detail)),
            )
    assert main(["drift", str(tmp_path), "-o", str(tmp_path / "out")]) == 0
    rows = {(row["week"], row["scanner"]): row for row in read_rows(tmp_path / "out/drift.csv")}
    assert rows["2026-03-09", "B"]["marked"] == "unfamiliarity, predicted: tear"
    assert not any(rows[key]["marked"] for key in [("2026-03-09", "A"), ("2026-03-02", "B"), ("2026-03-02", "all")])
    assert (rows["2026-03-02", "all"]["exams"], float(rows["2026-03-02", "all"]["predicted: tear"])) == ("40", 0.2)
