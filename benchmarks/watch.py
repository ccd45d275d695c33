"""`mskmri watch` beside two real Orthanc servers, which it starts on loopback. It needs Orthanc, DCMTK and dicom3tools.

Usage: python -m benchmarks.watch OUTPUT [soak] [latency] [memory]
"""

import datetime
import json
import random
import re
import shutil
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pydicom
import requests

import mskmri
from benchmarks.common import SHAPES, fastest, header, row, silence, write_png_exams, write_study
from benchmarks.speed import train
from mskmri.datasets.phantoms import write_phantoms
from tests.apps.conftest import assert_valid
from tests.apps.watch.site import LOGIN, Site, wait_until

STABLE_AGE = 5


def small_model(output):
    if not (output / "small/bundle").exists():
        train(
            "knee",
            ["cached"],
            write_phantoms(output / "small/data", "knee", [60, 60], size=64, shares=(0.6, 0.4, 0)),
            output / "small",
        )
    return output / "small/bundle"


def spoil(study, kind):
    for path in list(study.rglob("*.dcm")):
        image = pydicom.dcmread(path)
        if kind == "brain":
            image.BodyPartExamined, image.StudyDescription = "BRAIN", "MRI brain"
        elif kind == "ct":
            image.Modality = "CT"
        elif kind == "short pixels":
            image.PixelData = image.PixelData[:500]
        image.save_as(path)
        if kind == "gap" and image.InstanceNumber in (4, 5):
            path.unlink()


def soak(output):
    """200 studies, while the watcher is killed five times and Orthanc twice."""
    bundle, draw = small_model(output), random.Random(0)
    studies = sorted((write_phantoms(output / "soak/data", "knee", [100, 100], size=64, seed=5) / "exams").iterdir())
    kinds = dict(zip(studies, ["brain", "ct", "short pixels", "gap", *["sound"] * 6] * 20, strict=True))
    for study, kind in kinds.items():
        spoil(study, kind)
    uids = {study: pydicom.dcmread(next(study.rglob("*.dcm"))).StudyInstanceUID for study in studies}
    due = {uids[study] for study, kind in kinds.items() if kind not in ("brain", "ct")}
    with Site(output / "soak", bundle, stable_age=STABLE_AGE) as site:

        def send():
            for study in studies:
                wait_until(lambda study=study: site.store(study))  # as a PACS tries again
                time.sleep(0.4)

        site.watch()
        (sender := threading.Thread(target=send, daemon=True)).start()
        for victim in ("watcher", "watcher", "orthanc", "watcher", "watcher", "orthanc", "watcher"):
            before = len(site.events("stored"))
            wait_until(lambda before=before: len(site.events("stored")) >= before + 8, 300)
            time.sleep(draw.random())
            print(
                f"Killing the {victim}, at {len(site.events('stored'))} results; sending: {sender.is_alive()}.",
                flush=True,
            )
            site.kill() if victim == "watcher" else site.node.kill()
            site.watch() if victim == "watcher" else site.node.start()
        sender.join()
        wait_until(lambda: len({event["study_uid"] for event in site.events("sent")}) >= len(due), 900)
        time.sleep(3 * STABLE_AGE + 10)  # for any result too many
        reports = site.received()
    for report in reports:
        report.save_as(output / "report.dcm")
        assert_valid(output / "report.dcm")
    counts, refused = (
        Counter(own.StudyInstanceUID for own in reports),
        sum("NOT" in own.SeriesDescription for own in reports),
    )
    print(f"{len(due)} studies were due a report. The PACS has {len(reports)}, all valid; {refused} are refusals.")
    print(f"Exactly one for each: {counts == dict.fromkeys(due, 1)}.")


def latency(output):
    """The knee bundle at the paper's size, on studies of five series. The first study also pays for warming up."""
    data = write_png_exams(output / "latency/data", (4, 64, 64), ["train"] * 2 + ["val"] * 2)
    bundle = train("knee", [], data, output / "latency", epochs=1).bundle
    studies = [write_study(output / f"latency/{i}", SHAPES["knee"], seed=i) for i in range(5)]
    header("Heatmaps", "The model's own time (s)", "From stable to stored, median and worst (s)", "Limit (s)")
    for explain in (False, True):
        model = mskmri.load(bundle, accept="all")
        (own,), delays = fastest(lambda model=model, explain=explain: model.predict(studies[0], explain=explain)), []
        (folder := output / f"latency/{explain}").mkdir()
        with Site(folder, bundle, "--accept", "all", "--explain", explain) as site:
            site.watch()
            wait_until(lambda: site.events("model"))
            for count, study in enumerate(studies, 1):
                site.store(study)
                uid = pydicom.dcmread(next(study.rglob("*.dcm"))).StudyInstanceUID
                id = requests.post(f"{site.node.url}/tools/lookup", uid, auth=LOGIN, timeout=9).json()[0]["ID"]
                while not requests.get(f"{site.node.url}/studies/{id}", auth=LOGIN, timeout=9).json()["IsStable"]:
                    time.sleep(0.02)
                stable = time.time()
                stored = wait_until(lambda count=count: site.events("stored")[count - 1 :])[0]["time"]
                delays.append(datetime.datetime.fromisoformat(stored).timestamp() - stable)
                wait_until(lambda count=count: len(site.events("sent")) == count)
        row(explain, f"{own:.2f}", f"{np.median(delays[1:]):.2f}, {max(delays[1:]):.2f}", f"{1.5 * own + 1:.2f}")


def memory(output):
    """Resident memory over 1,000 small studies, with heatmaps."""
    bundle, folder, sizes = small_model(output), output / "memory", {}
    folder.mkdir()
    with Site(folder, bundle, "--accept", "all") as site:
        site.watch()
        for hundreds in range(1, 11):
            for i in range(100 * hundreds - 100, 100 * hundreds):
                write_study(folder / f"studies/{i}", (3 + i % 4, 64, 64), seed=i, series=1)
            site.store(folder / "studies")
            shutil.rmtree(folder / "studies")
            wait_until(lambda hundreds=hundreds: len(site.events("stored")) == 100 * hundreds, 600)
            sizes[100 * hundreds] = (
                int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{site.watcher.pid}/status").read_text())[1]) // 1000
            )
    print("Megabytes after each hundred studies:", json.dumps(sizes))


def main():
    silence()
    for name in sys.argv[2:] or ["soak", "latency", "memory"]:
        {"soak": soak, "latency": latency, "memory": memory}[name](Path(sys.argv[1]).resolve())


if __name__ == "__main__":
    main()
