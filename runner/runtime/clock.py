"""Where a process's time goes, and when it last showed a sign of life."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class Clock:
    """Charges every second to one phase: startup, steps, validation or saving.

    Args:
        started_ago: The seconds that this launch has already spent on starting.
        before: The seconds that the process spent before that, on a launch that went back to its checkpoint.
    """

    def __init__(self, started_ago: float = 0.0, before: float = 0.0) -> None:
        self.phase, self.before = "startup", before
        self.last_beat = perf_counter()
        self.waited_for_data = 0.0  # a part of the steps' time
        self._since = self.last_beat - started_ago
        self._seconds: dict[str, float] = defaultdict(float)

    def beat(self) -> None:
        self.last_beat = perf_counter()

    def switch(self, phase: str) -> None:
        self.beat()
        self._seconds[self.phase] += self.last_beat - self._since
        self.phase, self._since = phase, self.last_beat

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        outer = self.phase
        self.switch(phase)
        try:
            yield
        finally:
            self.switch(outer)

    def seconds(self, phase: str) -> float:
        return self._seconds[phase] + (perf_counter() - self._since if phase == self.phase else 0.0)
