"""The systems that the papers compare against, written from their descriptions. Overlays in `configs/` use them."""

from mskmri.baselines.backbones import AlexNet, ELNet, ResNetSpace
from mskmri.baselines.classical import ClassicalHead, CollectStep
from mskmri.baselines.planes import fuse_planes
from mskmri.baselines.pyramid import Pyramid, PyramidClassifier
from mskmri.baselines.weighted import WeightedSumHead

__all__ = [
    "AlexNet",
    "ClassicalHead",
    "CollectStep",
    "ELNet",
    "Pyramid",
    "PyramidClassifier",
    "ResNetSpace",
    "WeightedSumHead",
    "fuse_planes",
]
