"""How often a heatmap's peak lies in the lesion or within 8 pixels of it on that slice, for correctly found positives.

Usage: python -m benchmarks.heatmaps BUNDLE DATA [BUNDLE DATA ...], where DATA is phantoms or brain-halves.
"""

import sys
from pathlib import Path

import nibabel
import numpy as np
import torch
from scipy.ndimage import distance_transform_edt

import mskmri
from benchmarks.common import header, row
from mskmri.inference.explain.explainer import Explainer
from mskmri.inference.selection import list_for_evaluation
from mskmri.model.building import build
from mskmri.model.trained import Model
from mskmri.reports.grid import on_own_grid

PIXELS = 8
COLUMNS = ("Found positives", "Heatmap", "Centre guess", "Randomised weights", "Median peak, with and without a lesion")


def mask_of(record, data):
    """On the exam's own grid, with the axis that its slices are stacked along."""
    if "mask" in record.columns:
        return np.asarray(nibabel.load(data / record.columns["mask"]).dataobj) > 0, 2
    return np.load(data / "masks.npz")[record.image.stem] > 0, 0


def is_hit(mask, axis, place):
    own = mask.take(place[axis], axis)
    return bool(own.any() and distance_transform_edt(~own)[tuple(np.delete(place, axis))] <= PIXELS)


def randomised(model):
    """The same architecture, with no layer left at zero, where no gradient would pass."""
    torch.manual_seed(0)
    network = build(model.description.network).eval()
    for parameter in network.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    return network


def measure(bundle, data):
    model, hits, peaks = Model.in_bundle(bundle), [], ([], [])
    loaded, control = mskmri.load(bundle, accept="all"), Explainer(model, randomised(model))
    for record in list_for_evaluation(model, data).records:
        (result,) = loaded.score(record, explain=True)
        ((name, answer),) = result.details.answers.items()
        peaks[record.label == 0].append(answer.explanations[0].peak)
        if record.label and answer.predicted == record.label:
            mask, axis = mask_of(record, data)
            maps = answer.explanations[0], control(result.exam, [name])[1][name][0]
            own, random = (np.unravel_index(on_own_grid(heat).argmax(), mask.shape) for heat in maps)
            hits.append([is_hit(mask, axis, place) for place in (own, np.array(mask.shape) // 2, random)])
    shares = dict(zip(("heatmap", "centre", "random"), np.mean(hits, axis=0), strict=True))
    return shares | {"found": len(hits), "peaks": list(map(np.median, peaks))}


def cells(measured):
    shares = (f"{measured[key]:.0%}" for key in ("heatmap", "centre", "random"))
    return measured["found"], *shares, "{:.2f}, {:.2f}".format(*measured["peaks"])


def main():
    header("Model", *COLUMNS)
    for bundle, data in zip(map(Path, sys.argv[1::2]), map(Path, sys.argv[2::2]), strict=True):
        row(f"{bundle.name} on {data.name}", *cells(measure(bundle, data)))


if __name__ == "__main__":
    main()
