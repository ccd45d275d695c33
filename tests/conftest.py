import os
import shutil

import hypothesis
import pytest

from mskmri.cli import main
from mskmri.datasets.phantoms import write_phantoms
from tests.helpers import KNEE, SHOULDER, train, write_arrays

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Keep the tests out of the user's own cache and data folders."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(XDG_CACHE_HOME=str(home / "cache"), XDG_DATA_HOME=str(home / "data"))


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="session")
def binary_data(tmp_path_factory):
    splits = ["train"] * 16 + ["val"] * 8 + ["test"] * 8 + ["val"] * 8
    return write_arrays(tmp_path_factory.mktemp("binary"), [0, 1] * 20, splits)


@pytest.fixture(scope="session")
def graded_data(tmp_path_factory):
    splits = ["train"] * 18 + ["val"] * 9 + ["test"] * 9 + ["val"] * 9
    return write_arrays(tmp_path_factory.mktemp("graded"), [0, 1, 2] * 15, splits, seed=1)


@pytest.fixture(scope="session")
def knee(tmp_path_factory, binary_data, private_folders):
    """A trained and exported bundle. Tests that change it take `own_knee`."""
    bundle = train(KNEE, binary_data, tmp_path_factory.mktemp("trained") / "knee_acl_tslice", epochs=6)
    assert main(["export", str(bundle)]) == 0
    return bundle


@pytest.fixture(scope="session")
def shoulder(tmp_path_factory, graded_data, private_folders):
    bundle = train(SHOULDER, graded_data, tmp_path_factory.mktemp("trained") / "shoulder_rct_pavit", epochs=8)
    assert main(["export", str(bundle)]) == 0
    return bundle


@pytest.fixture(params=["knee", "shoulder"])
def bundle(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def own_knee(knee, tmp_path):
    return shutil.copytree(knee, tmp_path / knee.name)


@pytest.fixture(scope="session")
def studies(tmp_path_factory):
    """Knee phantoms in three planes, with four findings."""
    return write_phantoms(tmp_path_factory.mktemp("studies"), "knee", (20, 20), size=32, findings=True)


@pytest.fixture(scope="session")
def reader(tmp_path_factory, studies, private_folders):
    """An exported bundle that reads whole studies for three findings, with the knee paper's attention and loss."""
    folder = tmp_path_factory.mktemp("trained") / "reader"
    bundle = train(KNEE, studies, folder, "whole_study", findings="ACL,Medial meniscus,Cyst", batch_size=4)
    assert main(["export", str(bundle)]) == 0
    return bundle
