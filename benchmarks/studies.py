"""Whole studies and several findings, through the real commands.

Usage: python -m benchmarks.studies OUTPUT [recommended] [convnext] [sides] [join]
"""

import sys
import time
from contextlib import suppress
from pathlib import Path
from subprocess import CalledProcessError

import numpy as np
from pydicom.uid import generate_uid
from sklearn.metrics import roc_auc_score

from benchmarks.common import BUNDLES, command, header, real_data, row, texture, verdict, workflow
from mskmri.datasets.phantoms import KNEE_FINDINGS, write_phantoms
from mskmri.files import read_csv, read_json, write_csv
from mskmri.io.dicom.writer import write_series
from mskmri.reports.metrics import with_interval

FINDINGS = "lesion,size=none|small|large,anterior,left"
RECIPES = {"recommended": {}, "convnext": {"image_size": 128, "epochs": 8}}
JOIN = """
import sys, time
from mskmri.datasets.findings import findings_of
from mskmri.datasets.layouts import list_dataset
from mskmri.io.dicom import files
read, identify, began = [], files.identify, time.perf_counter()
files.identify = lambda path: read.append(1) or identify(path)
records = list_dataset(sys.argv[1], findings_of((), ["ACL=no|yes"]), cache_dir=sys.argv[2]).records
assert not any(record.fault for record in records)
open(sys.argv[3], "w").write(f"{time.perf_counter() - began:.1f} {len(read)}")
"""


def brain(output, recipe):
    data, bundle, results = real_data("brain-studies"), output / recipe, output / f"{recipe}_eval"
    options = {"labels": "findings.csv", "findings": FINDINGS, "cache_dir": output / "cache"} | RECIPES[recipe]
    began = time.perf_counter()
    workflow(BUNDLES["knee"], "train", recipe, "whole_study", dataset_dir=data, output_dir=bundle, **options)
    with suppress(CalledProcessError):  # some studies were refused
        workflow(bundle, "evaluate", dataset_dir=data, output_dir=results)
    metrics, rows = read_json(results / "metrics.json"), read_csv(results / "predictions.csv")
    header("Recipe", "Mean AUC", *metrics["findings"], "Scored without FLAIR", "Refused", "Minutes")
    row(
        recipe,
        verdict(metrics["auc"], 0.85, 3),
        *(
            f"{with_interval(own, 'auc')}; no anatomy {own['no_anatomy']['auc']:.3f}"
            for own in metrics["findings"].values()
        ),
        sum(line["status"] == "ok" and "flair" not in line["series"] for line in rows),
        f"{metrics['n_refused']} of {len(rows)}",
        f"{(time.perf_counter() - began) / 60:.1f}",
    )


def sides(output):
    """Among knees with just one of the two, a model that sees a tear but not its side has an AUC of 0.5."""
    data = write_phantoms(output / "phantoms", "knee", (120, 120), findings=True, seed=3, shares=(0.45, 0.15, 0.4))
    options = {"dataset_dir": data, "findings": ",".join(["ACL", *KNEE_FINDINGS]), "cache_dir": output / "cache"}
    workflow(BUNDLES["knee"], "train", "cached", "whole_study", output_dir=output / "sides", **options)
    workflow(output / "sides", "evaluate", dataset_dir=data, output_dir=output / "sides_eval", accept="unfamiliar")
    names, rows = ("Medial meniscus", "Lateral meniscus"), read_csv(output / "sides_eval/predictions.csv")
    header("Side", "Knees with one of the two", *names)
    for side in ("left", "right"):
        own = [line for line in rows if line["side"] == side and len({line[f"label_{name}"] for name in names}) == 2]
        columns = [([r[f"label_{n}"] == "yes" for r in own], [float(r[f"p_{n}_yes"]) for r in own]) for n in names]
        row(side, len(own), *(verdict(roc_auc_score(*pair), 0.9, 3) for pair in columns))


def join(output):
    """A flat folder with eight files for each study."""
    header("Studies", "Run", "Seconds", "Headers read", "Peak memory (GB)")
    for count in (200, 2000):
        folder, voxels = output / f"flat{count}", texture((8, 16, 16), 0).T.astype(np.uint16)
        for i in range(count):
            tags = {"StudyInstanceUID": generate_uid(), "PatientID": str(i), "AccessionNumber": f"{i:08d}"}
            write_series(output / "one", voxels, np.diag([1.0, 1, 4, 1]), SeriesNumber=1, **tags)
            folder.mkdir(exist_ok=True)
            for file in (output / "one").iterdir():
                file.rename(folder / f"{i}-{file.name}")
        write_csv(folder / "labels.csv", ["Acc No", "ACL"], ({"Acc No": i, "ACL": i % 2} for i in range(count)))
        for run in ("first", "second"):
            _, memory = command("-c", JOIN, folder, output / f"index{count}", output / "join.txt")
            row(count, run, *(output / "join.txt").read_text().split(), f"{memory:.2f}")


def main():
    (output := Path(sys.argv[1]).resolve()).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or [*RECIPES, "sides", "join"]:
        if name in RECIPES:
            brain(output, name)
        else:
            {"sides": sides, "join": join}[name](output)


if __name__ == "__main__":
    main()
