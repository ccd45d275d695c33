"""The few calls that the watcher makes to Orthanc's REST interface. None of them deletes or changes an image."""

from __future__ import annotations

import os
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry

from mskmri.errors import UserError

USERNAME, PASSWORD = "ORTHANC_USERNAME", "ORTHANC_PASSWORD"
_SECONDS = 5, 120  # to connect, and to answer


class Outage(UserError):
    """Orthanc does not answer at all, so there is nothing to do but wait."""


class LoginRefused(Outage):
    pass


class Rejected(UserError):
    """Orthanc answers, but not this request."""


class Gone(Rejected):
    pass


class Orthanc:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise UserError(
                f"--orthanc needs a URL such as http://127.0.0.1:8042. A login goes in {USERNAME} and {PASSWORD}."
            )
        self.url, self.session = url.rstrip("/"), requests.Session()
        self.session.trust_env = False  # or a proxy's setting would carry images elsewhere
        self.session.headers["Accept-Encoding"] = "identity"  # packing an image takes longer than sending it
        self.session.verify = os.environ.get("REQUESTS_CA_BUNDLE", True)
        self.session.mount(self.url, HTTPAdapter(max_retries=Retry(1, allowed_methods=None)))  # an idle line is closed
        if USERNAME in os.environ:
            self.session.auth = os.environ[USERNAME].encode(), os.environ.get(PASSWORD, "").encode()  # type: ignore[assignment]

    def _call(self, method: str, path: str, **options: Any) -> requests.Response:
        try:
            answer = self.session.request(method, self.url + path, timeout=_SECONDS, allow_redirects=False, **options)
        except requests.RequestException as error:
            raise Outage(f"Orthanc at {self.url} does not answer ({type(error).__name__}).") from None
        if answer.status_code == 200:
            return answer
        if answer.status_code == 401:
            raise LoginRefused(f"Orthanc at {self.url} refuses the login. Set {USERNAME} and {PASSWORD}.")
        kind = {404: Gone, 502: Outage, 503: Outage, 504: Outage}.get(answer.status_code, Rejected)
        raise kind(f"Orthanc at {self.url} answers {method} {path} with HTTP {answer.status_code}.")

    def get(self, path: str, **query: Any) -> Any:
        try:
            return self._call("GET", path, params=query).json()
        except requests.JSONDecodeError:
            raise Rejected(f"{self.url} is not Orthanc's REST interface. Check --orthanc.") from None

    def file(self, instance: str) -> bytes:
        return self._call("GET", f"/instances/{instance}/file").content

    def store(self, content: bytes) -> None:
        if self._call("POST", "/instances", data=content).json().get("Status") not in ("Success", "AlreadyStored"):
            raise Rejected(
                "Orthanc has filtered out a result. Let it accept structured reports and secondary captures."
            )

    def find(self, uid: str) -> list[str]:
        """Orthanc's own ids of whatever has this UID."""
        return [found["ID"] for found in self._call("POST", "/tools/lookup", data=uid).json()]

    def send(self, modality: str, resources: list[str]) -> str:
        """Returns the job's id."""
        request = {"Resources": resources, "Synchronous": False}
        return self._call("POST", f"/modalities/{modality}/store", json=request).json()["ID"]
