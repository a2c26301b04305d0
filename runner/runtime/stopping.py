"""Requests to stop cleanly: signals, stop files and the wall-clock limit. None of them does more than set a flag."""

import ctypes
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Literal

from runner.runtime.launcher_folder import LauncherFolder
from runner.runtime.run_folder import RunFolder

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_PR_SET_PDEATHSIG = 1


def signal_when_parent_dies(number: signal.Signals) -> None:
    """Have the kernel send this process a signal when the one that started it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))


_POLL_SECONDS = 0.25
_received: list[int] = []


def _on_signal(number: int, frame: FrameType | None) -> None:
    # A second SIGTERM is normal under SLURM and elastic. A second Ctrl-C means now.
    if number == signal.SIGINT and number in _received and not LauncherFolder.inherited():
        raise KeyboardInterrupt
    _received.append(number)


@contextmanager
def catching_signals() -> Iterator[None]:
    """Within it, a stop signal is only noted, for `StopRequests` to find."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) is _on_signal:
        yield
        return
    _received.clear()
    previous = {number: signal.signal(number, _on_signal) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _received.clear()


class StopRequests:
    """What this process has been asked."""

    def __init__(
        self, folder: RunFolder | None = None, tokens: Sequence[str] = (), seconds_left: float | None = None
    ) -> None:
        self._folder, self._tokens, self._launcher = folder, tokens, LauncherFolder.inherited()
        self._deadline = time.monotonic() + (math.inf if seconds_left is None else seconds_left)
        self._next_poll = 0.0

    def pending(self) -> Literal["signal", "request"] | None:
        if _received:
            return "signal"
        now = time.monotonic()
        if now < self._next_poll:
            return None
        self._next_poll = now + _POLL_SECONDS
        if self._launcher and self._launcher.stop.exists():  # the launcher got one
            return "signal"
        by_folder = self._folder is not None and self._folder.stop_request() in self._tokens
        return "request" if by_folder or now >= self._deadline else None
