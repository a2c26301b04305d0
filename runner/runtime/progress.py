"""How far a run has come. Every counter counts what is complete."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Cursor(NamedTuple):
    """A place in the training data."""

    data_epoch: int = 0
    offset: int = 0  # items read in this data epoch
    state: Any = None  # a stream's own state at that place


@dataclass
class Progress:
    """The counters of a run. The fields' names are part of the checkpoint format."""

    step: int = 0
    epoch: int = 0  # from 0; it moves on when the next epoch's first step begins
    step_in_epoch: int = 0
    samples: int = 0
    weight: float = 0.0  # samples or tokens, as the task counts them
    cursor: Cursor = field(default_factory=Cursor)
    epoch_done: bool = False
    announced: bool = True  # whether the step's training line and its `after_step` have been done
    settled: bool = True  # whether all that follows a step (validation, the epoch's end, schedulers) has been done
    stopped_early: bool = False

    @property
    def between_epochs(self) -> bool:
        """Whether the next step begins an epoch."""
        return self.epoch_done or self.step_in_epoch == 0

    def begin_epoch(self) -> None:
        """Move on to the next epoch, if the current one is done."""
        if self.epoch_done:
            self.epoch += 1
            self.step_in_epoch = 0
            self.epoch_done = False

    def advance(self, samples: int, weight: float, cursor: Cursor, ends_epoch: bool) -> None:
        """Count one step, whose batch had these `samples` and this `weight`, and ended at `cursor`."""
        self.step += 1
        self.step_in_epoch += 1
        self.samples += samples
        self.weight += weight
        self.cursor = cursor
        self.epoch_done = ends_epoch
        self.announced = False
        self.settled = False

    def end_epoch(self, cursor: Cursor) -> None:
        """End the epoch without another step, and go on from `cursor` in the next."""
        self.cursor = cursor
        self.epoch_done = True
        self.settled = False

    def state_dict(self) -> dict[str, Any]:
        """Return the counters as plain values, for a checkpoint."""
        state = dict(vars(self))
        state["cursor"] = tuple(self.cursor)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the counters to those that `state_dict` returned."""
        vars(self).update(state)
        self.cursor = Cursor(*state["cursor"])
