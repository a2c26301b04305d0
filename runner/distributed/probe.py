"""A view into a strategy's updates."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from runner.data.batch import MicroBatch
from runner.optim.stepping import StepDecision


class Probe:
    """It is told of each of this process's training micro-batches, and of each update. This one does nothing."""

    def before_forward(self, micro: MicroBatch, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Returns what is to be called with the micro-batch."""
        return function

    def after_backward(self, micro: MicroBatch, loss: Tensor, factor: float, loss_scale: Tensor | None) -> None:
        """The gradient was that of the `loss` times the other two."""

    def after_update(self, optimizer: str, decision: StepDecision) -> None:
        """`optimizer` is its name, or empty for all of them."""
