"""What one update minimises."""

from collections.abc import Callable
from typing import Any, NamedTuple

from runner.data.batch import MicroBatch
from runner.optim.stepping import GradGuard

Forward = Callable[[Any], Any]  # a task, or a function like its `forward`
ALL = ""  # in place of an optimizer's name: all of them at once


class Objective(NamedTuple):
    """A loss, and how an update is to be made on it.

    Args:
        function: Called with each micro-batch.
        optimizer: The name of the one to step, or `ALL`.
        guard: Scales the loss, clips the gradient, and decides whether to skip the update.
        seed: Each micro-batch's seed is derived from it.
        to_loss: Makes a loss of the function's output, if that is not one. For a dummy, the micro-batch is None.
    """

    function: Forward
    optimizer: str
    guard: GradGuard
    seed: int
    to_loss: Callable[[MicroBatch | None, Any], Any] | None = None
