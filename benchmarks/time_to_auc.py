"""Time to the peer's best validation AUC on brain-halves, with both fine-tuning ConvNeXt-T at 128 pixels.

The peer's exams are prepared, and its time is that of its epochs alone. Ours is from the start of the workflow, with an
empty cache, and with `convnext` and `late_stages`. One peer has the usual head, and one is given ours.

Usage: python -m benchmarks.time_to_auc [SEED]
"""

import sys
import tempfile
import time
from itertools import accumulate, islice
from pathlib import Path

import timm
import torch
from ignite.engine import Events

import mskmri
from benchmarks import peers
from benchmarks.common import BUNDLES, header, real_data, row, silence, verdict
from mskmri.config.workflows import find_overlay, open_workflow
from mskmri.training.findings import auc_of

EPOCHS = 5


class Peer(torch.nn.Module):
    update_size = 2

    def __init__(self, patches):
        super().__init__()
        self.backbone = timm.create_model("convnext_tiny.fb_in22k_ft_in1k", pretrained=True, num_classes=0)
        self.patches, self.head = patches, mskmri.LogSumExpHead(768, 2) if patches else torch.nn.Linear(768, 2)

    def forward(self, slices):
        if self.patches:
            return self.head(self.backbone.forward_features(slices).permute(0, 2, 3, 1).reshape(1, -1, 768))
        return self.head(self.backbone(slices).amax(dim=0, keepdim=True))

    def recipe(self, _):
        groups = [{"params": self.backbone.parameters(), "lr": 2e-5}, {"params": self.head.parameters()}]
        return torch.nn.CrossEntropyLoss(), torch.optim.AdamW(groups, 1e-3, weight_decay=0.05, fused=True)


def ours(data, folder, seed):
    """Each epoch's seconds from the start and validation AUC, and the exams as the network saw them."""
    began, curve = time.perf_counter(), []
    options = {
        "dataset_dir": data,
        "output_dir": folder / "out",
        "cache_dir": folder,
        "image_size": 128,
        "epochs": EPOCHS,
        "seed": seed,
    }
    overlays = [find_overlay(name, BUNDLES["knee"]) for name in ("convnext", "late_stages")]
    workflow = open_workflow(BUNDLES["knee"], "train", overlays, **options)
    workflow.trainer.add_event_handler(
        Events.EPOCH_COMPLETED,
        lambda engine: curve.append((time.perf_counter() - began, engine.state.metrics["val_auc"])),
    )
    workflow.run()
    encoder = workflow.parser.get_parsed_content("network").encoder
    sets = (workflow.parser.get_parsed_content(f"{name}#dataset") for name in ("train", "validate"))
    pairs = [
        [((item["image"].transpose(0, 1) - encoder.mean) / encoder.std, item["label"]) for item in own] for own in sets
    ]
    return curve, list(map(peers.in_memory, pairs))


def shown(curve):
    return ", ".join(f"{auc:.3f} at {seconds:.0f} s" for seconds, auc in curve)


def main():
    silence()
    seed = int(sys.argv[1]) if sys.argv[1:] else 1  # `late_stages` was chosen with 42
    with tempfile.TemporaryDirectory() as scratch:
        curve, (train, val) = ours(real_data("brain-halves"), Path(scratch), seed)
    print("Ours:", shown(curve))
    header("Peer's head", "Its best AUC", "Peer (s)", "Ours (s)", "Ratio", "Its epochs")
    for name, patches in (("Maximum over slices", False), ("Ours", True)):
        torch.manual_seed(seed)
        seconds, logits = zip(*islice(peers.epochs(Peer(patches), train, val), EPOCHS), strict=True)
        theirs = list(
            zip(accumulate(seconds), (auc_of(own, torch.cat([y for _, y in val])) for own in logits), strict=True)
        )
        took, best = max(theirs, key=lambda point: point[1])
        reached = next((seconds for seconds, auc in curve if auc >= best), float("inf"))
        row(name, f"{best:.3f}", f"{took:.0f}", f"{reached:.0f}", verdict(took / reached, 2, 1, "x"), shown(theirs))


if __name__ == "__main__":
    main()
