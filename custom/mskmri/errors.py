"""The one exception that means "change the input", and how it reaches the terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import TracebackType


class UserError(ValueError):
    """Bad input or settings. The message says which, and what to do."""


def user_error_behind(error: BaseException | None) -> UserError | None:
    """The `UserError` that caused `error`, if any. MONAI wraps whatever a component or transform raises."""
    while error is not None and not isinstance(error, UserError):
        error = error.__cause__
    return error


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

    sys.excepthook = hook
