"""Messages for the user, printed once however many processes there are."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from runner.runtime import environment


def say(message: str) -> None:
    """Print a message, on rank zero."""
    _print(message, sys.stdout)


def warn(message: str) -> None:
    """Print a warning, on rank zero."""
    _print(f"warning: {message}", sys.stderr)


def _print(message: str, stream: TextIO) -> None:
    if environment.rank() == 0:
        encoding = getattr(stream, "encoding", None) or "utf-8"  # on some clusters it is ASCII
        with suppress(OSError):  # a log on a full disk must not end a run
            print(message.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def duration(seconds: float) -> str:
    """Seconds as hours:minutes:seconds."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def counted(number: int, noun: str) -> str:
    """For nouns such as process and batch, whose plural ends in -es."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}es"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Cells in aligned columns. One with a control character is quoted, so that it stays text."""
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
