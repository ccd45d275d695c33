import ast
import json
from graphlib import TopologicalSorter

import monai.bundle
import pytest
import torch

import mskmri
from mskmri.model.trained import Model
from tests.helpers import KNEE, ROOT, SHOULDER

REQUIRED_METADATA = {
    "version", "monai_version", "pytorch_version", "numpy_version", "required_packages_version", "task", "description",
    "authors", "copyright", "network_data_format",
}  # fmt: skip
TENSOR_KEYS = {
    "type",
    "format",
    "num_channels",
    "spatial_shape",
    "dtype",
    "value_range",
    "is_patch_data",
    "channel_def",
}


@pytest.mark.parametrize("root", [KNEE, SHOULDER], ids=lambda path: path.name)
class TestShippedBundle:
    @pytest.mark.parametrize(("name", "kind"), [("train", "train"), ("evaluate", "infer"), ("inference", "infer")])
    def test_check_properties(self, root, name, kind):
        workflow = monai.bundle.ConfigWorkflow(str(root / f"configs/{name}.json"), workflow_type=kind)
        workflow.initialize()
        assert workflow.check_properties() == []
        assert {path.name for path in root.iterdir()} >= {"configs", "docs", "LICENSE"}

    @pytest.mark.parametrize("name", ["train", "inference"])
    def test_verify_net_in_out(self, root, name, caplog):
        files = {"meta_file": str(root / "configs/metadata.json"), "config_file": str(root / f"configs/{name}.json")}
        assert monai.bundle.verify_net_in_out("network_def", device="cpu", any=2, **files) is None

    def test_metadata_has_the_specifications_keys(self, root):
        metadata = json.loads((root / "configs/metadata.json").read_text())
        assert metadata.keys() >= REQUIRED_METADATA
        assert all(
            entry.keys() >= TENSOR_KEYS for side in metadata["network_data_format"].values() for entry in side.values()
        )


@pytest.mark.parametrize("name", ["evaluate.json", "inference.json", "logging.conf"])
def test_the_bundles_differ_only_in_training(name):
    assert (KNEE / "configs" / name).read_text() == (SHOULDER / "configs" / name).read_text()


def test_monais_own_export_and_load(bundle, tmp_path):
    expected = Model.in_bundle(bundle).network()(image := torch.rand(1, 1, 5, 32, 32))
    torch.testing.assert_close(
        monai.bundle.load(bundle.name, bundle_dir=bundle.parent, device="cpu").eval()(image), expected
    )
    config = str(bundle / "configs/inference.json")
    monai.bundle.ckpt_export(
        "network_def", str(tmp_path / "model.ts"), str(bundle / "models/model.pt"), config_file=config
    )
    torch.testing.assert_close(torch.jit.load(tmp_path / "model.ts")(image), expected)


def test_every_public_name_loads():
    assert all(getattr(mskmri, name).__name__ == name for name in mskmri.__all__)


def test_imports_between_the_parts_have_no_cycle_and_the_core_knows_no_app():
    needs = {}
    for path in (ROOT / "custom/mskmri").rglob("*.py"):
        part = path.relative_to(ROOT / "custom/mskmri").parts[0].removesuffix(".py")
        modules = [node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        needs.setdefault(part, set()).update({m.split(".")[1] for m in modules if m.startswith("mskmri.")} - {part})
    assert list(TopologicalSorter(needs).static_order())
    assert {part for part, used in needs.items() if used & {"apps", "baselines"}} == {"cli"}
