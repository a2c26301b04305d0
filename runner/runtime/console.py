"""Messages for the user, printed once however many processes there are."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic
from typing import TextIO

from runner.runtime import environment

_QUIET_SECONDS, _REDRAW_SECONDS, _LOG_SECONDS = 2.0, 0.2, 15.0
_BAR = 30  # characters


def say(message: str) -> None:
    """Print a message, on rank zero."""
    _print(message, sys.stdout)


def warn(message: str) -> None:
    """Print a warning, on rank zero."""
    _print(f"warning: {message}", sys.stderr)


def _print(message: str, stream: TextIO, end: str = "\n") -> None:
    if environment.rank() == 0:
        encoding = getattr(stream, "encoding", None) or "utf-8"  # on some clusters it is ASCII
        with suppress(OSError):  # a log on a full disk must not end a run
            print(message.encode(encoding, "backslashreplace").decode(encoding), end=end, file=stream, flush=True)


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with how much is done. Work that takes a while is shown on stderr, on rank zero."""
    is_live, began = sys.stderr.isatty(), monotonic()
    due, first = began + _QUIET_SECONDS, list[int]()
    shown = False

    def show(done: int) -> None:
        nonlocal due, shown
        first[:] = first or [done]  # it may go on from earlier work
        if (now := monotonic()) >= due and done > first[0]:
            due, shown = now + (_REDRAW_SECONDS if is_live else _LOG_SECONDS), True
            line = f"{label}: {done:,}"
            if total:
                left = duration((now - began) * (total - done) / (done - first[0]))
                bar = f"[{'#' * (_BAR * done // total):<{_BAR}}] " * is_live
                line = f"{label}: {bar}{done / total:.0%}, {left} left"
            _print(f"\r{line}\x1b[K" if is_live else line, sys.stderr, end="" if is_live else "\n")

    try:
        yield show
    finally:
        if shown and is_live:
            _print("\r\x1b[K", sys.stderr, end="")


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
