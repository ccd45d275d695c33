"""A small hospital: an Orthanc that takes C-STORE, a second one as its PACS, and a watcher."""

import io
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import pydicom
import requests

from tests.apps.conftest import Orthanc, program

LOGIN = "watcher", "secret word"


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


class Site(ExitStack):
    def __init__(self, folder, *words, stable_age=1):
        super().__init__()
        self.folder, self.state, self.words, self.watcher = folder, folder / "state", words, None
        self.pacs = Orthanc(folder / "pacs")
        config = {"StableAge": stable_age, "DicomModalities": {"pacs": ["PACS", "127.0.0.1", self.pacs.dicom_port]}}
        self.node = Orthanc(folder / "node", AuthenticationEnabled=True, RegisteredUsers=dict([LOGIN]), **config)

    def __enter__(self):
        for server in (self.pacs, self.node):
            self.enter_context(server)
        self.callback(self.kill)
        return self

    def watch(self, *more):
        words = [
            "watch",
            *self.words,
            "--orthanc",
            self.node.url,
            "--state_dir",
            self.state,
            "--send_to",
            "pacs",
            *more,
        ]
        login = {"ORTHANC_USERNAME": LOGIN[0], "ORTHANC_PASSWORD": LOGIN[1]}
        with (self.folder / "watcher.log").open("a") as log:
            command = [sys.executable, "-m", "mskmri", *map(str, words)]
            self.watcher = subprocess.Popen(command, env=os.environ | login, stdout=log, stderr=log)
        wait_until(lambda: self.events("position"))

    def kill(self):
        if self.watcher:
            self.watcher.kill()
            self.watcher.wait()

    def store(self, *folders):
        """Whether all of it arrived."""
        words = [program("storescu"), "+sd", "+r", "127.0.0.1", self.node.dicom_port, *folders]
        return not subprocess.run(
            list(map(str, words)), capture_output=True, env={"TCP_NODELAY": "1"} | dict(os.environ)
        ).returncode

    def events(self, *kinds):
        assert self.watcher.poll() in (None, -9), (self.folder / "watcher.log").read_text()
        try:
            with closing(sqlite3.connect(f"file:{self.state / 'audit.sqlite'}?mode=ro", uri=True)) as database:
                database.row_factory = sqlite3.Row
                return [dict(row) for row in database.execute("select * from events") if row["kind"] in kinds]
        except sqlite3.OperationalError:
            return []

    def received(self, modality="SR"):
        """What the PACS has."""
        query = {"Level": "Instance", "Query": {"Modality": modality}}
        ids = requests.post(f"{self.pacs.url}/tools/find", json=query, timeout=60).json()
        files = (requests.get(f"{self.pacs.url}/instances/{id}/file", timeout=60).content for id in ids)
        return [pydicom.dcmread(io.BytesIO(content)) for content in files]
