import os
import shutil
import time

import numpy as np
import pytest
import torch

from mskmri.cli import main
from mskmri.config.workflows import open_workflow
from mskmri.datasets.cache import ExamCache
from mskmri.datasets.records import Record
from mskmri.datasets.upkeep import size_of
from mskmri.model.trained import Model
from mskmri.training.embeddings import EmbeddingCache
from tests.helpers import KNEE, OVERLAYS, TINY, refusal, stack, train, write_arrays

FROZEN = {"backbone": "test_vit", "image_size": 64}


@pytest.fixture
def data(tmp_path):
    return write_arrays(tmp_path / "data", [0, 1] * 10)


def aged(*paths, days=1):
    for path in paths:
        os.utime(path, (time.time() - days * 86400,) * 2)


def test_embeddings_outlive_a_chmod_and_a_move_but_not_a_change(data, tmp_path, monkeypatch):
    embedded, original = [], EmbeddingCache._embed
    monkeypatch.setattr(EmbeddingCache, "_embed", lambda self, e: embedded.append(e.record.exam) or original(self, e))

    def run(folder):
        embedded.clear()
        train(KNEE, folder, tmp_path / "model", "patches", cache_dir=tmp_path, **FROZEN)
        return len(embedded), len(list(tmp_path.glob("mskmri-cache/*/embedding-*")))

    count, _ = run(data)
    assert count > 10 and len(list(tmp_path.glob("mskmri-cache/*/pixels.npz"))) < 10
    for file in data.iterdir():
        file.chmod(0o600)
    assert run(data) == (0, count)
    moved = data.rename(tmp_path / "moved")
    assert run(moved) == (0, count)
    for file in moved.glob("*.npy"):
        np.save(file, np.load(file)[:, ::-1])
    assert run(moved) == (count, count)
    runs = sorted((tmp_path / "model/runs").iterdir())
    assert [bool(list(folder.glob("*.pt"))) for folder in runs] == [False, False, False, True]


def test_stored_embeddings_are_within_half_a_step_of_the_backbones(data, tmp_path):
    settings = TINY[KNEE] | FROZEN | {"pretrained": False, "cache_dir": tmp_path}
    parser = open_workflow(KNEE, "train", [OVERLAYS / "patches.json"], dataset_dir=data, **settings).parser
    network, job = parser.get_parsed_content("network"), parser.get_parsed_content("job")
    entry = job.audit.entries[0]
    with torch.no_grad():
        exact = network.features(job.audit.cache.pixels(entry).transpose(0, 1).float(), None)
    spread = exact.amax(dim=(0, 2, 3), keepdim=True) - exact.amin(dim=(0, 2, 3), keepdim=True)
    assert ((job.embeddings.maps(entry) - exact).abs() <= spread / 500).all()


def test_a_run_that_will_not_fit_stops_after_a_few_exams(data, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage: usage(".")._replace(free=50_000))
    assert "--cache_dir" in refusal(train, KNEE, data, tmp_path / "model", cache_dir=tmp_path)
    assert len(list(tmp_path.glob("mskmri-cache/*.json"))) <= 8


def test_what_is_outdated_goes_and_nothing_that_is_not_ours(data, tmp_path, capsys):
    train(KNEE, data, tmp_path / "model", cache_dir=tmp_path)
    cache = tmp_path / "mskmri-cache"
    (run,) = (tmp_path / "model/runs").iterdir()
    left = [cache / ".0123abcd-x.json", next(cache.glob("*/")) / ".0123abcd-pixels.npz", run / ".0123abcd-last.pt"]
    for path in (*left, mine := cache / "notes.txt", fresh := cache / ".89abcdef-y.json"):
        path.write_text("x")
    aged(*left, mine)
    train(KNEE, data, tmp_path / "model", cache_dir=tmp_path, image_size=48)
    assert not any(path.exists() for path in left) and fresh.exists()

    words = ["cache", "--cache_dir", str(cache)]  # as the log names it
    (data / "0000.npy").unlink()
    assert main(words) == 0 and "for 38 prepared exams" in capsys.readouterr().out and len(list(cache.glob("*/"))) == 38
    aged(*list(cache.glob("[!.]*.json"))[:8], days=31)
    assert main(words) == 0 and len(list(cache.glob("*/"))) == 30
    assert main([*words, "--clear"]) == 0 and size_of(cache) < 200 and mine.exists()


def test_a_change_in_a_detached_data_file_renews_the_entry(tmp_path):
    (header := tmp_path / "a[1].nhdr").write_text(
        "NRRD0004\ntype: ushort\ndimension: 3\nsizes: 20 24 5\nendian: little\nencoding: raw\ndata file: b.raw\n"
    )
    cache, names = ExamCache(Model.in_bundle(KNEE).preprocessing(), "settings", tmp_path), set()
    for seed in (0, 1):
        (tmp_path / "b.raw").write_bytes(stack(seed).tobytes())
        names.add(cache.fill([Record("a", header)])[0].name)
    assert len(names) == 2
