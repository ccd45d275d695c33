"""The watcher's heartbeat, and `mskmri health`, which reads it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from mskmri.errors import UserError, bullets
from mskmri.files import read_json, write_json

LOCK, HEARTBEAT = "watch.lock", "health.json"
_STALE_SECONDS = 600


def beat(folder: Path, troubles: Sequence[str], waiting: int = 0, unsent: int = 0) -> None:
    content = {"time": time.time(), "troubles": list(troubles), "studies_waiting": waiting, "results_unsent": unsent}
    write_json(folder / HEARTBEAT, content, private=True)


def check_health(folder: Path) -> str:
    """A line about a watcher that is well. Raises `UserError` with what is wrong otherwise."""
    if not (folder / HEARTBEAT).exists():
        raise UserError(f"no watcher has run in {folder}. Give its --state_dir.")
    try:
        with FileLock(folder / LOCK, blocking=False):
            raise UserError(f"no watcher is running in {folder}.")
    except Timeout:
        state = read_json(folder / HEARTBEAT)
    if (silence := time.time() - state["time"]) > _STALE_SECONDS:
        state["troubles"].append(f"It has not been heard from for {silence / 60:.0f} minutes.")
    if state["troubles"]:
        raise UserError(bullets("the watcher is not well:", state["troubles"]))
    return f"Well. {state['studies_waiting']} studies are waiting, and {state['results_unsent']} results are unsent."
