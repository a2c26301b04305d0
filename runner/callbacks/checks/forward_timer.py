"""How long this process's own micro-batches take, apart from any waiting for the others."""

from collections import deque
from time import perf_counter

import torch
from torch import Tensor

from runner.data.batch import MicroBatch
from runner.distributed.objective import Forward
from runner.distributed.observer import Observer


class ForwardTimer(Observer):
    """Times each micro-batch, on a GPU with events that are read only once they have passed.

    Args:
        device: This process's.
        with_backward: Whether to time the backward pass too. One that waits for the other processes tells nothing.
    """

    def __init__(self, device: torch.device, with_backward: bool) -> None:
        self._on_gpu = device.type == "cuda"
        self._with_backward = with_backward
        self._started: float | torch.cuda.Event = 0.0
        self._unread: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque(maxlen=256)
        self._seconds = 0.0
        self._timed = 0
        self._begun = 0

    def wrap_forward(self, micro: MicroBatch, function: Forward) -> Forward:
        self._begun += 1
        self._started = _recorded_event() if self._on_gpu else perf_counter()
        return function

    def forward_done(self, loss: Tensor) -> None:
        if not self._with_backward:
            self._stop()

    def backward_done(self, micro: MicroBatch, loss: Tensor, factor: float, loss_scale: Tensor | None) -> None:
        if self._with_backward:
            self._stop()

    def take_mean(self) -> tuple[float | None, int]:
        """Return the seconds per micro-batch since the last call, and how many were begun. It never waits for a GPU."""
        while self._unread and self._unread[0][1].query():
            start, end = self._unread.popleft()
            self._seconds += start.elapsed_time(end) / 1000
            self._timed += 1
        mean = self._seconds / self._timed if self._timed else None
        begun = self._begun
        self._seconds = 0.0
        self._timed = 0
        self._begun = 0
        return mean, begun

    def _stop(self) -> None:
        if isinstance(self._started, float):
            self._seconds += perf_counter() - self._started
            self._timed += 1
        else:
            self._unread.append((self._started, _recorded_event()))


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
