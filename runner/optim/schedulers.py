"""Schedulers with a state, such as torch's, which are stepped."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import lr_scheduler

from runner.config.arguments import check_arguments
from runner.errors import InputError
from runner.progress import Progress

Monitored = Callable[[str | None], float | None]  # a metric's latest value; by default that of eval.monitor


@dataclass
class Schedule:
    """A ready-made scheduler, which is any object with `step` and `state_dict`, and when to step it."""

    scheduler: Any
    interval: str | None = None  # step, batch (the same) or epoch. Default: epoch with a monitor, else step
    frequency: int = 1
    monitor: str | None = None  # the metric that `step` is called with

    def __post_init__(self) -> None:
        if not (hasattr(self.scheduler, "step") and hasattr(self.scheduler, "state_dict")):
            raise InputError(f"The scheduler {type(self.scheduler).__name__} needs the methods step and state_dict.")
        if self.interval not in (None, "step", "batch", "epoch") or self.frequency < 1:
            raise InputError(
                f"A schedule has interval={self.interval!r} and frequency={self.frequency!r}. "
                "Give step, batch or epoch, and a count from 1 up."
            )


class Stepped:
    """A scheduler, and when to step it."""

    def __init__(self, schedule: Schedule) -> None:
        self.scheduler, self._frequency, self._monitor = schedule.scheduler, schedule.frequency, schedule.monitor
        self.watches = bool(self._monitor) or isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
        self._by_epoch = schedule.interval == "epoch" or (schedule.interval is None and self.watches)

    def advance(self, progress: Progress, monitored: Monitored) -> None:
        count = progress.epoch + 1 if self._by_epoch else progress.step
        if count % self._frequency or (self._by_epoch and not progress.epoch_done):
            return
        if not self.watches:
            self.scheduler.step()
        elif (value := monitored(self._monitor)) is not None:
            self.scheduler.step(value)

    def catch_up(self, progress: Progress) -> None:
        """Bring a new scheduler to where it would be, had it been there from the start."""
        steps = progress.step if progress.settled else progress.step - 1
        epochs = progress.epoch + 1 if progress.epoch_done and progress.settled else progress.epoch
        with warnings.catch_warnings(action="ignore"):  # of a step before the optimizer's
            for _ in range(0 if self.watches else (epochs if self._by_epoch else steps) // self._frequency):
                self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        # Functions among a scheduler's attributes are code, which the config builds again.
        return {key: value for key, value in self.scheduler.state_dict().items() if not callable(value)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load = getattr(self.scheduler, "load_state_dict", None) or vars(self.scheduler).update
        load(state)


def as_schedules(given: Any) -> list[Schedule]:
    """What was handed to `fit` as its scheduler."""
    return [] if given is None else [*map(_as_schedule, given if isinstance(given, Sequence) else [given])]


def _as_schedule(given: Any) -> Schedule:
    if isinstance(given, Mapping):
        if wrong := list(check_arguments(Schedule, given, ("scheduler",))):
            raise InputError(wrong[0][1])
        return Schedule(**given)
    return given if isinstance(given, Schedule) else Schedule(given)
