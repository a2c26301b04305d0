"""How long this process's own micro-batches take, apart from any waiting for the others."""

from collections import deque
from time import perf_counter

import torch


class ForwardTimer:
    """Times each micro-batch, on a GPU with events that are read only once they have passed."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._started: float | torch.cuda.Event | None = None
        self._unread: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque(maxlen=256)
        self._seconds, self._timed, self._begun = 0.0, 0, 0

    def start(self) -> None:
        self._begun += 1
        self._started = _recorded() if self._on_gpu else perf_counter()

    def stop(self) -> None:
        started, self._started = self._started, None
        if isinstance(started, float):
            self._seconds += perf_counter() - started
            self._timed += 1
        elif started is not None:
            self._unread.append((started, _recorded()))

    def take_mean(self) -> tuple[float | None, int]:
        """Seconds per micro-batch since the last call, and how many were begun. It does not wait for the GPU."""
        while self._unread and self._unread[0][1].query():
            start, end = self._unread.popleft()
            self._seconds += start.elapsed_time(end) / 1000
            self._timed += 1
        mean = self._seconds / self._timed if self._timed else None
        begun, self._seconds, self._timed, self._begun = self._begun, 0.0, 0, 0
        return mean, begun


def _recorded() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
