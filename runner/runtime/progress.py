"""How far a run has come. Counters count what is complete."""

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
    settled: bool = True  # whether what follows a step (validation, the epoch's end, schedulers) has been done
    stopped_early: bool = False

    @property
    def between_epochs(self) -> bool:
        """Whether the next step begins an epoch."""
        return self.epoch_done or not self.step_in_epoch

    def begin_epoch(self) -> None:
        if self.epoch_done:
            self.epoch, self.step_in_epoch, self.epoch_done = self.epoch + 1, 0, False

    def advance(self, samples: int, weight: float, cursor: Cursor, ends_epoch: bool) -> None:
        self.step += 1
        self.step_in_epoch += 1
        self.samples += samples
        self.weight += weight
        self.cursor, self.epoch_done, self.settled = cursor, ends_epoch, False

    def state_dict(self) -> dict[str, Any]:
        return {**vars(self), "cursor": tuple(self.cursor)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, cursor=Cursor(*state["cursor"]))
