import numpy as np
import pytest
import torch

from mskmri.model.trained import Model
from tests.helpers import KNEE, SHOULDER, infer, probabilities, train
from tests.training.test_step import one_step, trainer_for

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
    pytest.mark.parametrize("source", [KNEE, SHOULDER], ids=["knee", "shoulder"]),
]


@pytest.mark.parametrize(
    "options", [{}, {"precision": "$torch.float16"}, {"freeze_backbone": True}, {"num_workers": 2}]
)
def test_a_model_trained_on_the_gpu_predicts_alike_on_both_devices(source, options, binary_data, tmp_path):
    bundle = train(source, binary_data, tmp_path / "bundle", classes="a,b", epochs=3, **options)
    assert np.isfinite([row["train_loss"] for row in Model.in_bundle(bundle).description.training.history]).all()
    on_gpu = probabilities(infer(bundle, binary_data, tmp_path / "gpu", explain=True))
    np.testing.assert_allclose(
        on_gpu, probabilities(infer(bundle, binary_data, tmp_path / "cpu", device="cpu")), atol=1e-4
    )


def test_a_step_never_waits_for_the_gpu(source, binary_data):
    trainer, _ = trainer_for(source, binary_data, classes="a,b", batch_size=4)
    batch = next(iter(trainer.data_loader))
    one_step(trainer, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert one_step(trainer, batch)[0]["loss"].is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")
