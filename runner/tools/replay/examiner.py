"""Measures a replay's updates, and each micro-batch and parameter of one step."""

import gc
import math
import pdb
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.callbacks.completions import noting_completions
from runner.data.batch import MicroBatch
from runner.distributed.engine import Engine
from runner.distributed.model.freezing import trainable
from runner.distributed.objective import Forward
from runner.distributed.observer import Observer
from runner.hf.post_training import Completion
from runner.optim.stepping import StepDecision
from runner.runtime.progress import Progress


class Quit(BaseException):
    """The user has left the debugger."""


class MicroBatchFacts(NamedTuple):
    """What a replay has measured of one micro-batch."""

    number: int
    weight: float
    loss: float
    norm: float  # of the gradient of its own mean loss


class GradientFacts(NamedTuple):
    """What a replay has measured of one parameter's gradient."""

    parameter: str
    norm: float
    largest_element: float


class ReplayedUpdate(NamedTuple):
    """One update, with this process's micro-batches. Only the examined step's have norms and gradients."""

    step: int
    optimizer: str
    norm: float
    skipped: bool
    micro_batches: list[MicroBatchFacts]
    gradients: list[GradientFacts]


class Examiner(Observer):
    """Notes each update of a replay, and measures the gradients of one step.

    Args:
        step: The step to measure.
        stop_in: The number of a micro-batch of that step, whose forward pass is to run in the debugger.
    """

    def __init__(self, engine: Engine, progress: Progress, step: int, stop_in: int | None) -> None:
        self._engine = engine
        self._progress = progress
        self._step = step
        self._stop_in = stop_in
        self.updates: list[ReplayedUpdate] = []
        self.completions: dict[int, list[Completion]] = {}  # of the examined step, by the micro-batch's number
        self.has_stopped = False  # in the debugger
        # Of the update that is under way:
        self._micro_batches: dict[int, MicroBatchFacts] = {}
        self._gradients: list[GradientFacts] = []
        # Of the micro-batch that is under way:
        self._norms: list[Tensor] = []
        self._hooks = ExitStack()

    @property
    def _is_examining(self) -> bool:
        return self._progress.step + 1 == self._step

    def wrap_forward(self, micro: MicroBatch, function: Forward) -> Forward:
        if not self._is_examining:
            return function
        self._hook_gradients()
        function = noting_completions(function, partial(self.completions.setdefault, micro.index))
        if micro.index != self._stop_in or self.has_stopped:
            return function
        self.has_stopped = True
        return partial(_run_in_debugger, function)

    def _hook_gradients(self) -> None:
        """Note the norm of each gradient that the next backward pass makes, before it is added to the others."""
        joined = self._engine.model.freezing.joined
        receivers = [tensor for name, tensor in self._engine.sharding.gradient_receivers().items() if name in joined]
        with trainable(receivers):  # a frozen tensor takes no hook
            for receiver in receivers:
                hook = receiver.register_hook(self._note_gradient)
                self._hooks.callback(hook.remove)

    def _note_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._norms.append(torch.linalg.vector_norm(_values_of(gradient)))

    def backward_done(self, micro: MicroBatch, loss: Tensor, factor: float, loss_scale: Tensor | None) -> None:
        self._hooks.close()
        norm = math.hypot(*map(float, self._norms)) / factor
        if loss_scale is not None:
            norm /= float(loss_scale)
        self._norms.clear()
        facts = MicroBatchFacts(micro.index, micro.weight, loss.item(), norm)
        self._micro_batches.setdefault(micro.index, facts)  # a line search runs the batch again

    def gradients_ready(self, loss_scale: Tensor | None) -> None:
        """Measure each parameter's whole gradient, in the examined step. Collective."""
        self._gradients = []
        if not self._is_examining:
            return
        for name, _, gradient in self._engine.gradients.gather_gradients():
            values = _values_of(gradient)
            if loss_scale is not None:
                values = values / loss_scale
            if values.numel() > 0:
                norm = float(torch.linalg.vector_norm(values))
                self._gradients.append(GradientFacts(name, norm, float(values.abs().max())))

    def update_done(self, optimizer: str, decision: StepDecision) -> None:
        update = ReplayedUpdate(
            step=self._progress.step + 1,
            optimizer=optimizer,
            norm=float(decision.norm),
            skipped=bool(decision.skipped),
            micro_batches=list(self._micro_batches.values()),
            gradients=self._gradients,
        )
        self.updates.append(update)
        self._micro_batches = {}


def _values_of(gradient: Tensor) -> Tensor:
    """Return a gradient's elements in float64. Of a sparse one, these are only those that it stores."""
    if gradient.is_sparse:
        gradient = gradient.coalesce().values()
    return gradient.detach().double()


def _run_in_debugger(function: Forward, data: Any) -> Any:
    debugger = pdb.Pdb(skip=["torch.*", "runner.distributed.*", "runner.callbacks.*"])
    gc.disable()  # else the debugger may stop in a finalizer, where not even quitting works
    try:
        with torch.compiler.set_stance("force_eager"):
            output = debugger.runcall(function, data)
    finally:
        gc.enable()
    if output is None:  # which is how pdb tells that the user has quit
        raise Quit
    return output
