"""What the user sees in the terminal. Under `torchrun`, the first process speaks for all."""

from __future__ import annotations

import logging
import os
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def _speaks(_: object = None) -> bool:
    return os.environ.get("RANK", "0") == "0"


log = logging.getLogger("mskmri")
log.addFilter(_speaks)


def progress(items: Iterable | None, title: str, **options: Any) -> tqdm:
    """A bar with the time left, on a terminal only."""
    return tqdm(items, title, **{"unit": "exam", "leave": False, "disable": None if _speaks() else True} | options)


def command(*words: object) -> str:
    """A line that can be pasted into a shell."""
    return shlex.join(map(str, words))


def workflow_command(bundle: object, name: str, *arguments: object) -> str:
    run = ["run", "training"] if name == "train" else ["run"]
    return command("python", "-m", "monai.bundle", *run, "--config_file", f"{bundle}/configs/{name}.json", *arguments)


def some(names: Sequence[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def aligned(rows: Sequence[Sequence[object]]) -> str:
    """A table with its first column to the left and the others to the right."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = (
        [
            str(row[0]).ljust(widths[0]),
            *(str(cell).rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True)),
        ]
        for row in rows
    )
    return "\n".join("  " + "  ".join(line) for line in lines)
