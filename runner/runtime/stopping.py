"""Requests to stop cleanly: signals, stop files and the wall-clock limit.

None of them interrupts anything. The training loop asks between steps whether one has come.
"""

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
_POLL_SECONDS = 0.25  # between looks at the stop files

_received_signals: list[int] = []


def signal_when_parent_dies(number: signal.Signals) -> None:
    """Have the kernel send this process a signal when the process that started it ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))


def _on_signal(number: int, frame: FrameType | None) -> None:
    # A second SIGTERM is normal under SLURM and elastic. A second Ctrl-C means that the user will not wait.
    is_second_ctrl_c = number == signal.SIGINT and number in _received_signals
    if is_second_ctrl_c and not LauncherFolder.inherited():
        raise KeyboardInterrupt
    _received_signals.append(number)


def has_been_signalled() -> bool:
    """Return whether this process, or the launcher that started it, has got a stop signal."""
    launcher = LauncherFolder.inherited()
    return bool(_received_signals) or (launcher is not None and launcher.stop.exists())


@contextmanager
def catching_signals() -> Iterator[None]:
    """Only note a stop signal, for `StopRequests` to find, within a `with` block. It may be nested."""
    is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread may set handlers
    is_catching_already = signal.getsignal(signal.SIGTERM) is _on_signal
    if not is_main_thread or is_catching_already:
        yield
        return

    _received_signals.clear()
    previous_handlers = {}
    for number in STOP_SIGNALS:
        previous_handlers[number] = signal.signal(number, _on_signal)
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        _received_signals.clear()


class StopRequests:
    """Tells whether this process has been asked to stop.

    Args:
        folder: The run folder in which `lockstep stop` leaves its request.
        tokens: A request in that folder counts only if it names one of these.
        seconds_left: The time until the wall-clock limit, if there is one.
    """

    def __init__(
        self, folder: RunFolder | None = None, tokens: Sequence[str] = (), seconds_left: float | None = None
    ) -> None:
        self._folder = folder
        self._tokens = tokens
        self._launcher = LauncherFolder.inherited()
        self._deadline = math.inf
        if seconds_left is not None:
            self._deadline = time.monotonic() + seconds_left
        self._next_poll = 0.0

    def pending(self) -> Literal["signal", "request"] | None:
        """Return "signal" after a stop signal, "request" after `lockstep stop` or at the time limit, and else None."""
        if _received_signals:
            return "signal"
        now = time.monotonic()
        if now < self._next_poll:
            return None
        self._next_poll = now + _POLL_SECONDS

        if self._launcher and self._launcher.stop.exists():  # the launcher got a signal
            return "signal"
        if self._folder is not None and self._folder.stop_request() in self._tokens:
            return "request"
        if now >= self._deadline:
            return "request"
        return None
