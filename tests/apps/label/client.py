import importlib.util
import json
import sys
import time
from contextlib import contextmanager

import pytest
import requests

from tests.apps.conftest import free_port, running

needs_label = pytest.mark.skipif(
    not importlib.util.find_spec("monailabel"), reason="MONAI Label is not installed: run `make label-env`"
)


class Client:
    def __init__(self, url):
        self.url = url

    def __call__(self, method, path, status=200, **options):
        response = requests.request(method, self.url + path, timeout=300, **options)
        assert response.status_code == status, response.text
        return response.json() if "json" in response.headers["content-type"] else response.content

    def scores(self, model, image="", **options):
        return [
            row["score"] for row in self("POST", f"/infer/{model}", params={"image": image}, **options)["prediction"]
        ]

    def label(self, image, content, status=200):
        return self(
            "PUT", "/datastore/label", status, params={"image": image}, files={"label": ("a.json", json.dumps(content))}
        )

    def training_reaches(self, done):
        for _ in range(600):
            if done(task := self("GET", "/train/")):
                return task
            time.sleep(0.2)
        raise TimeoutError(task)


@contextmanager
def server(folder, *words, **options):
    port = free_port()
    client = Client(f"http://127.0.0.1:{port}")
    with running(
        [sys.executable, *words, "--port", port], f"{client.url}/info/", folder / f"{port}.log", cwd=folder, **options
    ):
        yield client


def ours(folder, studies, *words, **options):
    return server(folder, "-m", "mskmri", "label", *words, "--studies", studies, **options)
