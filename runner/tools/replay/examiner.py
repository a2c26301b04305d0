"""Measuring a replay's updates, and each micro-batch and parameter of one step."""

import math
import pdb
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.data.batch import MicroBatch
from runner.distributed.engine import Engine
from runner.distributed.model.freezing import trainable
from runner.distributed.objective import Forward
from runner.distributed.observer import Observer
from runner.optim.stepping import StepDecision
from runner.runtime.progress import Progress


class Quit(BaseException):
    """The user has left the debugger."""


class MicroBatchFacts(NamedTuple):
    """`norm` is that of the gradient of its own mean loss."""

    number: int
    weight: float
    loss: float
    norm: float


class Update(NamedTuple):
    """One update, with this process's micro-batches. Only the examined step's have norms and gradients."""

    step: int
    optimizer: str
    norm: float
    skipped: bool
    micro_batches: list[MicroBatchFacts]
    gradients: list[tuple[str, float, float]]  # a parameter's name, and its gradient's norm and largest element


class Examiner(Observer):
    """Looks into `step`. If `stop_in` is the number of a micro-batch, its forward pass is run in the debugger."""

    def __init__(self, engine: Engine, progress: Progress, step: int, stop_in: int | None) -> None:
        self._engine, self._progress, self._step, self._stop_in = engine, progress, step, stop_in
        self.updates: list[Update] = []
        self.has_stopped = False
        self._micro_batches: dict[int, MicroBatchFacts] = {}
        self._gradients: list[tuple[str, float, float]] = []
        self._norms: list[Tensor] = []
        self._hooks = ExitStack()

    @property
    def _is_examining(self) -> bool:
        return self._progress.step + 1 == self._step

    def wrap_forward(self, micro: MicroBatch, function: Forward) -> Forward:
        if not self._is_examining:
            return function
        receivers = [
            each
            for name, each in self._engine.sharding.gradient_receivers().items()
            if name in self._engine.model.freezing.joined
        ]
        with trainable(receivers):
            for each in receivers:
                self._hooks.callback(each.register_hook(self._note_gradient).remove)
        if micro.index != self._stop_in or self.has_stopped:
            return function
        self.has_stopped = True
        return partial(_in_debugger, function)

    def _note_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._norms.append(torch.linalg.vector_norm(_values(gradient)))

    def backward_done(self, micro: MicroBatch, loss: Tensor, factor: float, loss_scale: Tensor | None) -> None:
        self._hooks.close()
        norm = math.hypot(*map(float, self._norms)) / factor / (1 if loss_scale is None else float(loss_scale))
        self._norms.clear()
        # A line search runs the batch again.
        self._micro_batches.setdefault(micro.index, MicroBatchFacts(micro.index, micro.weight, loss.item(), norm))

    def gradients_ready(self, loss_scale: Tensor | None) -> None:
        """Collective."""
        self._gradients = list(self._whole_gradients(loss_scale)) if self._is_examining else []

    def _whole_gradients(self, loss_scale: Tensor | None) -> Iterator[tuple[str, float, float]]:
        for name, _, gradient in self._engine.gradients.gather_gradients():
            if (values := _values(gradient) / (1 if loss_scale is None else loss_scale)).numel():
                yield name, float(torch.linalg.vector_norm(values)), float(values.abs().max())

    def update_done(self, optimizer: str, decision: StepDecision) -> None:
        outcome = float(decision.norm), bool(decision.skipped)
        own, self._micro_batches = list(self._micro_batches.values()), {}
        self.updates.append(Update(self._progress.step + 1, optimizer, *outcome, own, self._gradients))


def _values(gradient: Tensor) -> Tensor:
    return (gradient.coalesce().values() if gradient.is_sparse else gradient).detach().double()


def _in_debugger(function: Forward, data: Any) -> Any:
    with torch.compiler.set_stance("force_eager"):
        output = pdb.Pdb(skip=["torch.*", "runner.distributed.*"]).runcall(function, data)
    if output is None:
        raise Quit
    return output
