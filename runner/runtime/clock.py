"""A clock that records where a process's time goes, and when the process last showed a sign of life."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class Clock:
    """Adds every second to one phase: startup, steps, validation or saving.

    Args:
        started_ago: The seconds that this launch has already spent on starting.
        before: The seconds that the process spent before that, on a launch that went back to its checkpoint.
    """

    def __init__(self, started_ago: float = 0.0, before: float = 0.0) -> None:
        self.phase = "startup"
        self.before = before
        self.last_beat = perf_counter()
        self.is_reading_data = False  # it stays true if the reading raises
        self.waited_for_data = 0.0  # a part of the steps' time
        self._phase_began = self.last_beat - started_ago
        self._seconds: dict[str, float] = defaultdict(float)

    def beat(self) -> None:
        """Note that the process is making progress. The watchdog looks for these beats."""
        self.last_beat = perf_counter()

    def switch(self, phase: str) -> None:
        """End the current phase and begin `phase`."""
        self.beat()
        self._seconds[self.phase] += self.last_beat - self._phase_began
        self.phase = phase
        self._phase_began = self.last_beat

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """Add the time of the `with` block to `phase`, and then go back to the phase before it."""
        outer_phase = self.phase
        self.switch(phase)
        try:
            yield
        finally:
            self.switch(outer_phase)

    def seconds(self, phase: str) -> float:
        """Return the seconds spent in `phase` so far."""
        seconds = self._seconds[phase]
        if phase == self.phase:
            seconds += perf_counter() - self._phase_began
        return seconds
