"""The one way to look into an update. Users' callbacks see only whole steps."""

from torch import Tensor

from runner.data.batch import MicroBatch, SyncedBatch
from runner.distributed.objective import Forward, Objective
from runner.optim.stepping import StepDecision
from runner.tasks.outputs import Term


class Observer:
    """Is told of each of this process's training micro-batches, dummies aside, and of each update.

    Override the methods of interest, and append the object to `Engine.observers`.
    """

    def update_begins(self, batch: SyncedBatch, objective: Objective) -> None:
        """An update is about to begin. All processes are here together."""

    def wrap_forward(self, micro: MicroBatch, function: Forward) -> Forward:
        """Return the function to call with this micro-batch, which is about to run."""
        return function

    def forward_done(self, loss: Tensor) -> None:
        """The micro-batch has given this loss, whose graph is still whole."""

    def backward_done(self, micro: MicroBatch, loss: Tensor, factor: float, loss_scale: Tensor | None) -> None:
        """The gradient of `loss * factor * loss_scale` has been added."""

    def gradients_ready(self, loss_scale: Tensor | None) -> None:
        """The batch's gradients are whole, and not yet clipped. All processes are here together."""

    def optimizers_begin(self, terms: list[Term]) -> None:
        """The optimizers are about to step, on a batch of which this process has these values to log.

        All processes are here together. Nothing of the update has changed a weight yet.
        """

    def update_done(self, optimizer: str, decision: StepDecision) -> None:
        """The optimizer of this name, or `ALL`, has been stepped or skipped."""

    def parameters_added(self) -> None:
        """Parameters that began frozen are trained from now on."""
