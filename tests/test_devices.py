import shutil

import pytest
import torch

from mskmri import devices
from mskmri.datasets import loading
from tests.helpers import shell


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), "cpu"), ((7, 5), "cuda"), ((12, 1), "cuda")])
def test_a_card_older_than_the_build_is_not_used(monkeypatch, capability, expected):
    answers = {"is_available": True, "get_arch_list": ["sm_75", "sm_90a", "compute_120"], "get_device_name": "card"}
    for name, answer in (answers | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    devices._has_kernels.cache_clear()
    assert devices.process_device().type == expected


def test_tf32_is_off_for_products_and_convolutions_and_then_as_it_was(request):
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    with devices.exact_float32():
        assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


def test_dockers_shared_memory_gets_no_workers(monkeypatch):
    monkeypatch.setattr(loading, "spare_workers", lambda _: 8)
    for free, workers in ((64 * 2**20, 0), (2**30, 4)):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: type("Usage", (), {"free": free}))
        assert loading.exam_loader([0] * 500, device="cuda").num_workers == workers


def test_a_processor_with_only_avx2_trains_in_float32(monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    assert shell("-c", "import mskmri; print(mskmri.mixed_precision('cpu'))").stdout == "None\n"
