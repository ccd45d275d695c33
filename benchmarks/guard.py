"""How many foreign exams a model refuses by their pixels alone, and how many exams of unseen patients.

Usage: python -m benchmarks.guard OUTPUT [knee] [recommended]
"""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

import mskmri
from benchmarks.common import BUNDLES, header, real_data, row, silence
from mskmri.config.workflows import run_workflow
from mskmri.datasets.phantoms import MAIN_PLANE, write_phantoms
from mskmri.files import read_csv, shipped, write_csv

RECIPES = {"knee": ([], {"epochs": 5, "image_size": 128}), "recommended": (["recommended"], {})}
SITE = "HT"
SEED = 8  # of the foreign exams and the 60; the limits were chosen with 7


def write_foreign(folder):
    """As arrays, so that no header gives them away."""
    folder.mkdir(parents=True, exist_ok=True)
    random, exams = np.random.default_rng(SEED), {}
    for i in range(3):
        exams[f"uniform{i}"] = random.random((9, 128, 128))
        exams[f"rayleigh{i}"] = random.rayleigh(1, (7, 256, 256))
        exams[f"clouds{i}"] = gaussian_filter(random.random((8, 128, 128)), 2 + 2 * i)
    for joint, counts in (("knee", [4, 4]), ("shoulder", [3, 3, 2])):
        for study in (write_phantoms(folder.with_name(joint), joint, counts, seed=SEED) / "exams").iterdir():
            exams[joint + study.name] = mskmri.read_exam(study, MAIN_PLANE[joint])[0].numpy().T
    for name in ("hitachi_oblique_shoulder", "ge", "philips", "siemens_enhanced", "non_square_pixels"):
        exams[name] = mskmri.read_exam(real_data("vendor-dicom") / name)[0].numpy().T
    for name, voxels in exams.items():
        np.save(folder / f"{name}.npy", voxels)
    return folder


def cohorts():
    """(name, the rows to train on, the rows of other patients)."""
    slabs, studies = real_data("brain-slabs"), real_data("brain-studies")
    rows = [line | {"image": slabs / line["image"]} for line in read_csv(slabs / "labels.csv")]
    yield "all", [line for line in rows if line["split"] != "test"], [line for line in rows if line["split"] == "test"]

    patients = np.random.default_rng(SEED).permutation(sorted({line["patient_id"] for line in rows})).tolist()
    few = sorted(rows, key=lambda line: patients.index(line["patient_id"]))[:60]
    known = {line["patient_id"] for line in few}
    yield (
        "60 exams",
        [line | {"split": None} for line in few],
        [line for line in rows if line["patient_id"] not in known],
    )

    flairs = [line | {"image": studies / line["image"] / "flair.npy"} for line in read_csv(studies / "findings.csv")]
    flairs = [line | {"label": line["lesion"], "split": None} for line in flairs if line["image"].exists()]
    inside = [line for line in flairs if line["site"] != SITE and line["label"]]
    yield f"without site {SITE}", inside, [line for line in flairs if line["site"] == SITE]


def refused(bundle, output, **exams):
    with suppress(RuntimeError):  # some were refused
        run_workflow(bundle, "inference", output_dir=output, accept="unproven,incomplete", **exams)
    rows = read_csv(output / "predictions.csv")
    return f"{sum(line['status'] == 'refused' for line in rows)} of {len(rows)}"


def main():
    silence()
    output = Path(sys.argv[1]).resolve()
    foreign = write_foreign(output / "foreign")
    header("Recipe", "Trained on", "Foreign exams refused", "Unseen patients' exams refused")
    for recipe in sys.argv[2:] or RECIPES:
        overlays, settings = RECIPES[recipe]
        for name, known, unseen in cohorts():
            folder = output / f"{recipe} {name}"
            columns = ["image", "label", "patient_id"] + ["split"] * bool(known[0]["split"])
            write_csv(folder / "known.csv", columns, known)
            write_csv(folder / "unseen.csv", ["image"], unseen)
            files = [shipped("configs") / f"{overlay}.json" for overlay in overlays]
            places = {"labels": folder / "known.csv", "output_dir": folder / "bundle", "accept": "unproven"}
            run_workflow(BUNDLES["knee"], "train", files, **places, **settings)
            exams = {"dataset_dir": foreign}, {"labels": folder / "unseen.csv"}
            row(recipe, name, *(refused(folder / "bundle", folder / "scored", **own) for own in exams))


if __name__ == "__main__":
    main()
