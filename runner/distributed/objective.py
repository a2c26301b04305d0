"""What one update minimises."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from runner.data.batch import MicroBatch
from runner.optim.stepping import GradGuard

Forward = Callable[[Any], Any]  # a task, or a function like its `forward`
# Steps some optimizers. Its second argument is a closure, which gives them their gradients and returns the loss.
Stepper = Callable[[Sequence[Optimizer], Callable[[], Tensor]], None]
ALL = ""  # in place of an optimizer's name: all of them at once


class Objective(NamedTuple):
    """A loss, and how an update is to be made on it.

    Args:
        function: Called with each micro-batch.
        optimizer: The name of the one to step, or `ALL`.
        guard: Scales the loss, clips the gradient, and decides whether to skip the update.
        seed: Each micro-batch's seed is derived from it.
        to_loss: Makes a loss of the function's output, if that is not one. For a dummy, the micro-batch is None.
        stepper: Steps the optimizers in the engine's place. Their gradients must be whole on every process.
    """

    function: Forward
    optimizer: str
    guard: GradGuard
    seed: int
    to_loss: Callable[[MicroBatch | None, Any], Any] | None = None
    stepper: Stepper | None = None
