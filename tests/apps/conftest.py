import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(words, url, log, **options):
    """A server on loopback, once it answers at `url`."""
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, words)), stdout=output, stderr=subprocess.STDOUT, **options)
    try:
        for _ in range(600):
            assert process.poll() is None, log.read_text()
            try:
                requests.get(url, timeout=120).raise_for_status()
                break
            except requests.ConnectionError:
                time.sleep(0.3)
        yield
    finally:
        process.kill()
        process.wait()


def program(name):
    if not (path := shutil.which(name) or shutil.which(name, path="/usr/sbin")):
        pytest.skip(f"{name} is not installed")
    return path


@pytest.fixture
def orthanc(tmp_path_factory):
    """The URL of an empty Orthanc with DICOMweb, which answers a search with a few results at most."""
    plugins = list(Path("/usr/share/orthanc/plugins").glob("libOrthancDicomWeb.so"))
    if not plugins:
        pytest.skip("Orthanc's DICOMweb plugin is not installed")
    folder, port = tmp_path_factory.mktemp("orthanc"), free_port()
    config = {
        "HttpPort": port,
        "DicomServerEnabled": False,
        "RemoteAccessAllowed": False,
        "LimitFindResults": 3,
        "Plugins": list(map(str, plugins)),
    }
    config |= {"StorageDirectory": str(folder), "IndexDirectory": str(folder), "DicomWeb": {"Enable": True}}
    (folder / "orthanc.json").write_text(json.dumps(config))
    url = f"http://127.0.0.1:{port}"
    with running([program("Orthanc"), folder / "orthanc.json"], f"{url}/system", folder / "log"):
        yield url


def send(orthanc, paths):
    """Orthanc's own id of each file's study."""
    return [
        requests.post(f"{orthanc}/instances", path.read_bytes(), timeout=30).json()["ParentStudy"] for path in paths
    ]
