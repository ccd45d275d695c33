"""The exceptions that mean "change the input", and how they reach the terminal."""

from __future__ import annotations

import errno
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from enum import StrEnum
from types import TracebackType
from typing import NamedTuple

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(ValueError):
    """Bad input or settings. The message says which, and what to do."""


class Cause(StrEnum):
    """Why a model refuses an exam that could be read. `--accept` takes these names."""

    UNFAMILIAR = "unfamiliar"
    CONTRAST = "contrast"
    BODY_PART = "body_part"
    INCOMPLETE = "incomplete"
    NO_ORIENTATION = "no_orientation"
    UNPROVEN = "unproven"

    @classmethod
    def named(cls, value: object) -> tuple[str, ...]:
        """From names, or text with commas between them."""
        names = set(
            re.findall(
                r"\w+", (",".join(value) if isinstance(value, list | tuple) else str(value)).lower().replace("-", "_")
            )
        )
        if names - {"all", *cls}:
            raise UserError(f"--accept needs all, or some of {', '.join(cls)}, and was given {value!r}.")
        return tuple(cause.value for cause in cls if cause in names or "all" in names)


class Objection(NamedTuple):
    cause: Cause
    text: str


class NotAccepted(UserError):
    """An exam that was read, and that the model will not score unless the user accepts every cause."""

    def __init__(self, objections: Iterable[Objection]) -> None:
        objections = list(objections)
        self.causes = list(dict.fromkeys(objection.cause for objection in objections))
        reasons = "; ".join(objection.text for objection in objections)
        super().__init__(f"{reasons}. To use it all the same, give --accept {','.join(self.causes)}.")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def user_error_behind(error: BaseException | None) -> UserError | None:
    """The `UserError` that caused `error`, if any. MONAI wraps whatever a component or transform raises."""
    for link in _chain(error):
        if isinstance(link, UserError):
            return link
        for failure in (link, link.__context__):  # torch reports a failed write as a RuntimeError
            if isinstance(failure, OSError) and failure.errno in _NO_ROOM:
                place = f" for {failure.filename}" if failure.filename else ""
                return UserError(f"the disk has no room{place}. Nothing was lost: free some space, and try again.")
    return None


def bullets(title: str, items: Iterable[str]) -> str:
    return "\n  - ".join([title, *items])


def install_excepthook() -> None:
    """Make an uncaught `UserError` or Ctrl-C end the program with one message instead of a traceback."""

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if cause := user_error_behind(error):
            print(f"\nerror: {cause}", file=sys.stderr)
        elif isinstance(error, KeyboardInterrupt):
            print("\nInterrupted. Finished epochs and rows are kept.", file=sys.stderr)
        else:
            sys.__excepthook__(kind, error, traceback)

    def thread_hook(failure: threading.ExceptHookArgs) -> None:
        if not user_error_behind(failure.exc_value):  # TensorBoard's writer passes a full disk on to the main thread
            threading.__excepthook__(failure)

    sys.excepthook, threading.excepthook = hook, thread_hook
