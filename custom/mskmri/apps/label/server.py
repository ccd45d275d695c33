"""Starting MONAI Label's server on this app."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mskmri.apps.label.access import objection
from mskmri.errors import UserError, user_error_behind


def serve(
    bundles: Sequence[Path],
    studies: str,
    host: str,
    port: int,
    labels_dir: Path | None,
    overrides: Mapping[str, Any],
    accept: Sequence[str],
) -> None:
    """MONAI Label takes its settings from the environment, which its training and scoring processes inherit."""
    is_remote = studies.startswith(("http://", "https://"))
    if not is_remote and not Path(studies).is_dir():
        raise UserError(f"{studies}: no such folder. --studies is a folder of exams or a DICOMweb URL.")
    private = tempfile.TemporaryDirectory(prefix="mskmri-")  # MONAI Label writes uploads for anyone to read
    tempfile.tempdir = uploads = os.path.realpath(private.name)
    conf = {
        "uploads": uploads,
        "accept": list(accept),
        "bundles": [str(path.resolve()) for path in bundles],
        "labels_dir": labels_dir and str(labels_dir.resolve()),
        "overrides": dict(overrides),
    }
    os.environ.update(
        MONAI_LABEL_APP_DIR=str(Path(__file__).parent),
        MONAI_LABEL_STUDIES=studies if is_remote else str(Path(studies).resolve()),
        MONAI_LABEL_APP_CONF=json.dumps(conf),
        MONAI_LABEL_SESSION_PATH=str(Path(uploads, "sessions")),
        PYTHONSAFEPATH="1",  # or a folder in the working directory could stand in for a module in its jobs
        MONAI_LABEL_SERVER_PORT=str(port),
        MONAI_LABEL_AUTO_UPDATE_SCORING="false",  # it would start a new process after every request for a sample
    )
    os.environ.setdefault("PYTHONPATH", "")  # it starts no job without one
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"the server cannot listen on {host}:{port} ({error}). Give another --port.") from None

    import uvicorn
    from fastapi.responses import JSONResponse
    from monailabel.interfaces.exception import MONAILabelException
    from monailabel.interfaces.utils.app import app_instance

    with contextlib.redirect_stdout(None):  # it says that it allows every origin, which is undone below
        from monailabel.app import app

    _describe(app_instance().datastore(), is_remote)  # a bad bundle or dataset is reported here, before the server runs
    app.add_exception_handler(MONAILabelException, lambda _, error: JSONResponse({"detail": error.msg}, 400))
    app.add_exception_handler(
        json.JSONDecodeError, lambda _, error: JSONResponse({"detail": f"Bad JSON: {error}"}, 400)
    )

    _add_pages(app, app_instance())

    @app.middleware("http")
    async def guard(request: Any, answer: Callable) -> Any:
        if refused := objection(request, host, is_remote):
            return JSONResponse({"detail": refused[1]}, refused[0])
        try:
            return await answer(request)
        except Exception as error:
            if (cause := user_error_behind(error)) is None:
                raise
            return JSONResponse({"detail": str(cause)}, 400)

    logging.getLogger("timeloop").addFilter(lambda _: False)
    print(f"MONAI Label and its review page are at http://{host}:{port}. Ctrl-C stops it.", flush=True)
    config = uvicorn.Config(_Tidy(app, Path(uploads)), host=host, port=port, log_level="warning")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again, which would leave `private` full
    with private:
        uvicorn.Server(config).run([listener])


def _describe(datastore: Any, is_remote: bool) -> None:
    status = datastore.status()
    print(f"{status['completed']} of {status['total']} exams have a label.")
    if not (status["completed"] or is_remote):
        print("To import labels from a table outside the folder, give --labels.")
    if names := datastore.unserved_findings():
        print(f"Labels for {', '.join(names)} are kept, and not used: no bundle here has a finding of that name.")


def _add_pages(app: Any, instance: Any) -> None:
    """The review page takes the place of MONAI Label's front page, which loads from the internet."""
    from fastapi.responses import HTMLResponse, Response

    from mskmri.apps.label.tables import for_training
    from mskmri.files import csv_text
    from mskmri.reports.pages import render

    def review() -> Any:
        return HTMLResponse(render("review.html"), headers={"X-Frame-Options": "DENY"})

    def table(model: str = "") -> Any:
        if (bundle := instance.bundles.get(model or next(iter(instance.bundles)))) is None:
            raise UserError(f"there is no model called {model}. The models are {', '.join(instance.bundles)}.")
        text = csv_text(for_training(instance.datastore().labelled(), bundle.model))
        return Response(text, media_type="text/csv", headers={"Content-Disposition": "attachment; filename=labels.csv"})

    app.router.routes[:] = [route for route in app.router.routes if getattr(route, "path", None) not in ("/", "/docs")]
    app.add_api_route("/", review)
    app.add_api_route("/labels.csv", table)


class _Tidy:
    """Deletes the uploads whenever no request is running. MONAI Label does so only after a request that succeeds."""

    def __init__(self, app: Callable, uploads: Path) -> None:
        self.app, self.uploads, self.running = app, uploads, 0

    async def __call__(self, scope: dict[str, Any], receive: Callable, send: Callable) -> None:
        is_request = scope["type"] == "http"
        self.running += is_request
        try:
            await self.app(scope, receive, send)
        finally:
            self.running -= is_request
            if not self.running:
                self._delete_uploads()

    def _delete_uploads(self) -> None:
        for path in self.uploads.glob("tmp*"):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
