"""Errors that are shown as one message, and the exit codes that go with them."""

import difflib
import importlib
from collections.abc import Iterable
from enum import IntEnum
from types import ModuleType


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


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or all of them when none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    if nearest:
        return f"Did you mean {by_lower[nearest[0]]}?"
    names = sorted(by_lower.values())
    return f"Choose from: {', '.join(names[:30]) or 'nothing'}{', ...' if len(names) > 30 else '.'}"


def require(module: str, feature: str, install: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise
        raise InputError(f"{feature} needs {module}, which is not installed. Run: pip install {install}") from None
