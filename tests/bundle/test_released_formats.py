"""Bundles as earlier releases stored them. Never edit these files: add a migration, and a folder for the new format.

Each holds a tiny model's `model.json`, the shapes of its weights, and its probabilities with the weights drawn here.
`configs/` holds that release's workflows, which a trained bundle keeps.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from mskmri.bundle.workflows import copy_bundle
from mskmri.files import file_sha256
from tests.helpers import ROOT, evaluate, infer, oblique_study, probabilities, write_rows


def restore(stored, bundle):
    copy_bundle(ROOT / "bundles" / stored["model"]["name"], bundle)
    random = np.random.RandomState(0)  # the generator whose stream never changes
    weights = {
        key: torch.tensor(random.normal(0, 0.1, shape), dtype=torch.float32) for key, shape in stored["shapes"].items()
    }
    weights |= {
        key: value.abs() + 0.5 for key, value in weights.items() if key.endswith(("running_var", "std", "scale"))
    }
    weights |= {key: value + 1 for key, value in weights.items() if key.endswith("weight") and value.dim() == 1}
    weights["calibration.floor"] = torch.tensor(0.02)
    weights |= {key: value.long() for key, value in weights.items() if key.endswith("num_batches_tracked")}
    (bundle / "models").mkdir()
    torch.save(weights, bundle / "models/model.pt")
    description = stored["model"] | {"weights_sha256": file_sha256(bundle / "models/model.pt")}
    (bundle / "models/model.json").write_text(json.dumps(description))
    return bundle


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("format_*/*.json")), ids=lambda path: path.stem)
def test_a_stored_bundle_predicts_as_it_did(path, tmp_path):
    stored = json.loads(path.read_text())
    study = oblique_study(tmp_path / "study", stored["model"]["settings"]["plane"])
    bundle = restore(stored, tmp_path / "bundle")
    shutil.copytree(path.with_name("configs"), bundle / "configs", dirs_exist_ok=True)
    write_rows(tmp_path / "labels.csv", [{"image": "study", "label": 0}])
    rows = infer(bundle, study, tmp_path / "out") + evaluate(bundle, tmp_path, tmp_path / "out")
    np.testing.assert_allclose(probabilities(rows), [stored["probabilities"]] * 2, atol=1e-4)
