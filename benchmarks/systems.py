"""The comparisons in docs/results.md, each one `mskmri compare`.

Usage: python -m benchmarks.systems OUTPUT [ablation] [architectures] [recipes] [weightsSEED] [precisionSEED]
"""

import sys
from pathlib import Path

from benchmarks.common import real_data
from mskmri.cli import main as mskmri
from mskmri.datasets.phantoms import write_phantoms
from mskmri.io.geometry import PLANES

SMALL = ["--epochs", "10", "--image_size", "128"]
SCRATCH = "pretrained=false+epochs=10"  # for backbones whose weights may not be at hand
ARCHITECTURES = [
    "mrnet+pretrained=false+epochs=30+optimizer#weight_decay=0",
    f"mrpyrnet_mrnet+{SCRATCH}",
    f"mrpyrnet_slice_weight+{SCRATCH}+learning_rate=3e-5",
    "elnet+pretrained=false+epochs=30+plane=sagittal",
    "mrpyrnet_elnet+pretrained=false+epochs=30+plane=sagittal",
    "resnet_space",
    "vgg_weighted+backbone=resnet18+epochs=10",
    "gated_attention",
    "slice_transformer+epochs=10",
    "recommended+learning_rate=1e-3+image_size=84",
    "classical",
    "three_planes+fusion=logistic",
    "three_planes+fusion=slices+epochs=6",
    "three_planes+fusion=features+epochs=6",
]
RECIPES = ["recommended", "recommended+encoder#halfway=false", "fast", "cached"]
WEIGHTS = ["backbone=resnet18+learning_rate=3e-5+start_rate=null", "default"]


def arguments(name, output):
    if name == "ablation":
        return [real_data("brain-halves"), "--set", "knee_ablation", "--seed", "1", *SMALL]
    if name.startswith("precision"):
        return [real_data("brain-halves"), "--rows", "precision=float32", "default", "--seed", name[-1], *SMALL]
    if name.startswith("weights"):
        return [real_data("brain-halves"), "--folds", "3", "--seed", name[-1], "--rows", *WEIGHTS, *SMALL]
    if name == "recipes":
        return [real_data("brain-halves"), "--folds", "3", "--rows", *RECIPES]
    data = write_phantoms(output / "planes", "knee", [50, 50], size=64, planes=PLANES)
    return [data, "--rows", *ARCHITECTURES, "--image_size", "64", "--epochs", "3", "--learning_rate", "1e-4"]


def main():
    output = Path(sys.argv[1])
    seeded = [f"{name}{seed}" for name in ("weights", "precision") for seed in (1, 2, 3)]
    for name in sys.argv[2:] or ["ablation", "architectures", "recipes", *seeded]:
        mskmri(["compare", *map(str, arguments(name, output)), "--bundle", "knee_acl_tslice", "-o", str(output / name)])


if __name__ == "__main__":
    main()
