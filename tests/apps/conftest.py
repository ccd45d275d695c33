import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def started(words, url, log, **options):
    """A server on loopback, once it answers at `url`."""
    with log.open("a") as output:
        process = subprocess.Popen(list(map(str, words)), stdout=output, stderr=subprocess.STDOUT, **options)
    for _ in range(1800):
        assert process.poll() is None, log.read_text()
        with suppress(requests.ConnectionError):
            requests.get(url, timeout=120)
            return process
        time.sleep(0.1)
    process.kill()
    raise TimeoutError(log.read_text())


@contextmanager
def running(words, url, log, **options):
    process = started(words, url, log, **options)
    try:
        yield
        process.terminate()
        process.wait(60)
    finally:
        process.kill()
        process.wait()


def program(name):
    if not (path := shutil.which(name) or shutil.which(name, path="/usr/sbin")):
        pytest.skip(f"{name} is not installed")
    return path


class Orthanc:
    """A real one on loopback, which can be killed and started again."""

    def __init__(self, folder, **config):
        self.folder, self.port, self.dicom_port, self.process = folder, free_port(), free_port(), None
        self.url = f"http://127.0.0.1:{self.port}"
        config |= {"HttpPort": self.port, "DicomPort": self.dicom_port, "RemoteAccessAllowed": False}
        config |= {"StorageDirectory": str(folder), "IndexDirectory": str(folder), "SyncStorageArea": False}
        folder.mkdir(exist_ok=True)
        (folder / "orthanc.json").write_text(json.dumps(config))

    def __enter__(self):
        words = [program("Orthanc"), self.folder / "orthanc.json"]
        self.process = started(words, f"{self.url}/system", self.folder / "log")
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    start, kill = __enter__, __exit__


@pytest.fixture
def orthanc(tmp_path_factory):
    """The URL of an empty Orthanc with DICOMweb, which answers a search with a few results at most."""
    plugins = list(map(str, Path("/usr/share/orthanc/plugins").glob("libOrthancDicomWeb.so")))
    if not plugins:
        pytest.skip("Orthanc's DICOMweb plugin is not installed")
    config = {"DicomServerEnabled": False, "LimitFindResults": 3, "Plugins": plugins, "DicomWeb": {"Enable": True}}
    with Orthanc(tmp_path_factory.mktemp("orthanc"), **config) as server:
        yield server.url


def send(orthanc, paths):
    """Orthanc's own id of each file's study."""
    return [
        requests.post(f"{orthanc}/instances", path.read_bytes(), timeout=30).json()["ParentStudy"] for path in paths
    ]


def assert_valid(path):
    result = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True, errors="replace")
    assert not [line for line in result.stderr.splitlines() if line.startswith("Error")], path.name
