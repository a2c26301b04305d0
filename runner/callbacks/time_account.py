"""Where a run's time went, over all its launches."""

from typing import Any

from runner.clock import Clock


class TimeAccount:
    """Steps after the last checkpoint of a killed launch count as lost."""

    def __init__(self, clock: Clock, last_summary: dict[str, Any]) -> None:
        self.clock, self._earlier = clock, last_summary.get("seconds", {})
        self._kept_before = 0.0

    def seconds(self) -> dict[str, float]:
        earlier = self._earlier
        others = {
            phase: earlier.get(phase, 0) + self.clock.seconds(phase) for phase in ("validation", "saving", "startup")
        }
        lost = earlier.get("lost", 0) + max(0, earlier.get("steps", 0) - self._kept_before)
        return {"steps": self._kept_before + self.clock.seconds("steps"), "lost": lost, **others}

    def goodput(self) -> float:
        seconds = self.seconds()
        return seconds["steps"] / sum(seconds.values())

    def state_dict(self) -> dict[str, float]:
        return {"steps": self.seconds()["steps"]}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._kept_before = state["steps"]
