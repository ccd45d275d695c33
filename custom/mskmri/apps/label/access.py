"""What the server refuses, where MONAI Label itself would answer."""

from __future__ import annotations

import ipaddress
import json
import os
import re
from typing import Any
from urllib.parse import urlsplit


def objection(request: Any, host: str, has_archive: bool) -> tuple[int, str] | None:
    """The HTTP status and the reason, for a server that listens on `host`."""
    if is_foreign(request.headers.get("host", ""), request.headers.get("origin"), loopback=_is_loopback(host)):
        return 403, "Requests from other web sites are refused."
    path, output = request.url.path, request.query_params.get("output")
    lacks_output = output == "dicom_seg" or (output == "image" and not path.endswith("_heatmap"))
    if path.startswith("/infer/") and lacks_output:
        return 400, f"This model has no {output} output."
    if path.startswith(("/proxy/", "/model/")) and request.method not in ("GET", "HEAD"):
        return 405, "The archive and the models' files are only read from here."
    if path.startswith("/proxy/") and not (has_archive and _is_dicomweb_path(request.scope["path"])):
        return 404, "Only the archive's studies, series and instances are passed on."
    return None


def _is_dicomweb_path(path: str) -> bool:
    """Anything else could climb out of the DICOMweb root, to the archive's own interface."""
    pattern = r"/proxy/dicom/((wado|qido)/)?(studies|series|instances)(/[\w,][\w.,-]*)*/?"
    return re.fullmatch(pattern, path) is not None


def _is_loopback(name: str | None) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name or "").is_loopback
    except ValueError:
        return False


def is_foreign(host: str, origin: str | None, *, loopback: bool) -> bool:
    """Whether another site's page made this request. MONAI Label would let any page in a browser read the exams."""
    if loopback and not _is_loopback(urlsplit(f"//{host}").hostname):
        return True
    allowed = json.loads(os.environ.get("MONAI_LABEL_CORS_ORIGINS", "[]"))
    return origin is not None and urlsplit(origin).netloc != host and origin not in allowed
