"""Errors that are shown as one message with no traceback, and the exit codes that go with them."""

import difflib
import importlib
from collections.abc import Iterable
from enum import IntEnum
from types import ModuleType

_MOST_CHOICES_SHOWN = 30


class Exit(IntEnum):
    """The exit status of `lockstep` and of its processes."""

    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    INTERRUPTED = 75


class RunError(Exception):
    """A run cannot go on, for a reason that the message gives in full."""

    exit_code = Exit.FAILED


class InputError(RunError):
    """The config, the data or the task is wrong. Running it again unchanged will not help."""

    exit_code = Exit.BAD_INPUT


class BuildAgain(Exception):
    """The launch is to start over from the run's newest checkpoint. All processes raise it at the same place."""


class OtherProcessFailed(RunError):
    """Another process of the run has died, hung or raised. A restart may well succeed.

    Args:
        is_told_elsewhere: Whether that process reports its error itself, and in full.
    """

    def __init__(self, message: str, is_told_elsewhere: bool = False) -> None:
        super().__init__(message)
        self.is_told_elsewhere = is_told_elsewhere


def status_after(error: BaseException) -> str:
    """Return the status of a run that this error has ended: `pruned` for a search's `TrialPruned`, or else `failed`."""
    return "pruned" if any(kind.__name__ == "TrialPruned" for kind in type(error).__mro__) else "failed"


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice nearest to a mistyped word, or lists the choices if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]}?"

    names = sorted(by_lower_case.values())
    listing = ", ".join(names[:_MOST_CHOICES_SHOWN]) or "nothing"
    if len(names) > _MOST_CHOICES_SHOWN:
        return f"Choose from: {listing}, ..."
    return f"Choose from: {listing}."


def require(module: str, feature: str, install: str) -> ModuleType:
    """Import an optional dependency, or raise an error that says how to install it.

    Args:
        module: The module to import.
        feature: What needs the module, as the subject of the message.
        install: What to give to `pip install`.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing_package = (error.name or "").partition(".")[0]
        if missing_package != module.partition(".")[0]:  # it is installed, and one of its own imports failed
            raise
        raise InputError(f"{feature} needs {module}, which is not installed. Run: pip install {install}") from None
