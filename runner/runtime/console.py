"""Messages for the user. Only rank zero prints, so each appears once however many processes there are."""

import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic
from typing import TextIO

from runner.runtime import environment

_QUIET_SECONDS = 2.0  # work that ends sooner shows no progress
_REDRAW_SECONDS = 0.2  # between updates on a terminal
_LOG_SECONDS = 15.0  # between lines in a log file
_BAR_CHARACTERS = 30
_ERASE_REST_OF_LINE = "\x1b[K"


def say(message: str) -> None:
    """Print a message, on rank zero."""
    _print(message, sys.stdout)


def warn(message: str) -> None:
    """Print a warning, on rank zero."""
    _print(f"warning: {message}", sys.stderr)


def _print(message: str, stream: TextIO, end: str = "\n") -> None:
    if environment.rank() != 0:
        return
    # A log on a full disk must not end a run, and neither must a user's stream that cannot encode the message.
    with suppress(OSError, UnicodeEncodeError):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # on some clusters the encoding is ASCII
        print(message, end=end, file=stream, flush=True)


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show the progress of long work on stderr, on rank zero. Yield a function to call with the count that is done."""
    bar = _ProgressBar(label, total)
    try:
        yield bar.update
    finally:
        bar.erase()


class _ProgressBar:
    """A line that is redrawn on a terminal, and printed now and then in a log file."""

    def __init__(self, label: str, total: int | None) -> None:
        self._label = label
        self._total = total
        self._is_terminal = sys.stderr.isatty()
        self._began = monotonic()
        self._next_update = self._began + _QUIET_SECONDS
        self._done_at_start: int | None = None  # not 0 if the work goes on from an earlier launch
        self._is_drawn = False

    def update(self, done: int) -> None:
        if self._done_at_start is None:
            self._done_at_start = done
        now = monotonic()
        if now < self._next_update or done <= self._done_at_start:
            return

        line = self._line(done, done - self._done_at_start, now - self._began)
        if self._is_terminal:
            self._next_update = now + _REDRAW_SECONDS
            self._is_drawn = True
            _print(f"\r{line}{_ERASE_REST_OF_LINE}", sys.stderr, end="")
        else:
            self._next_update = now + _LOG_SECONDS
            _print(line, sys.stderr)

    def erase(self) -> None:
        if self._is_drawn:
            _print(f"\r{_ERASE_REST_OF_LINE}", sys.stderr, end="")

    def _line(self, done: int, newly_done: int, elapsed: float) -> str:
        if not self._total:
            return f"{self._label}: {done:,}"
        seconds_left = elapsed * (self._total - done) / newly_done
        status = f"{done / self._total:.0%}, {duration(seconds_left)} left"
        if not self._is_terminal:
            return f"{self._label}: {status}"
        filled = "#" * (_BAR_CHARACTERS * done // self._total)
        return f"{self._label}: [{filled.ljust(_BAR_CHARACTERS)}] {status}"


def duration(seconds: float) -> str:
    """Format seconds as hours:minutes:seconds."""
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{whole_seconds:02}"


def counted(number: int, noun: str) -> str:
    """Return a text such as "1 process" or "2 processes". The noun's plural must end in -es."""
    if number == 1:
        return f"{number} {noun}"
    return f"{number} {noun}es"


def table(rows: Sequence[Sequence[str]]) -> str:
    """Format rows of cells in aligned columns."""
    printable_rows = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(len(cell) for cell in column) for column in zip(*printable_rows, strict=True)]
    lines = []
    for row in printable_rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def _printable(cell: str) -> str:
    """Quote a cell that has a control character, so that the terminal does not act on it."""
    return cell if cell.isprintable() else repr(cell)
