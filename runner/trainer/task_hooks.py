"""Where a task of another trainer's making has a say in the loop, beyond what events give it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from runner.checkpoint.format import Checkpoint
from runner.distributed.objective import Stepper
from runner.runtime.progress import Progress


class TaskHooks:
    """These do nothing; a LightningModule's call its hooks. The methods are collective."""

    stepper: Stepper | None = None  # it also clips the gradients
    is_validation_due: Callable[[Progress], bool] | None = None  # unless `eval.every_steps` is set
    reads_first_weights = False  # whether `before_resume` may do that
    is_state_whole = True  # false while an evaluation's hooks have put other weights in the task

    def before_resume(self, checkpoint: Checkpoint) -> None:
        """Do what comes before a launch's checkpoint is loaded, while the task has its first weights."""

    def monitored(self, name: str) -> float | None:
        """Return the value that a scheduler is to watch under this name, unless it is the run's own."""
        return None

    def ends_epoch_here(self) -> bool:
        """Return, after `before_step`, whether the epoch is to end without this batch."""
        return False

    def end_training(self) -> bool:
        """Do what comes between the last checkpoint and the final weights. Return whether that changed the weights."""
        return False

    def during(self, split: str, metrics: dict[str, float]) -> AbstractContextManager[None]:
        """Return the context around all sets of a split. At its end `metrics` is whole, and more may be added."""
        return nullcontext()

    def trying(self, split: str) -> AbstractContextManager[None]:
        """Return the context around a call that only tries that split's data."""
        return nullcontext()

    def batch(self, set_number: int | None, number: int, group_size: int) -> AbstractContextManager[None]:
        """Return the context around one batch of an evaluation. A split's only set has no number.

        With a `group_size` over 1, that batch has so many of the user's loader, each as one micro-batch.
        """
        return nullcontext()

    def close(self) -> None:
        """Let go of the task."""
