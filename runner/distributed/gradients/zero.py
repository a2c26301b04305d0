"""Gradients that DeepSpeed averages and shards. It keeps them to itself, so it also has to make the step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.distributed import deepspeed_internals
from runner.distributed.gradients.base import GradientSum
from runner.distributed.gradients.gradient_queue import GradientQueue, backward_order
from runner.distributed.model.freezing import trainable
from runner.distributed.model.prepared import PreparedModel
from runner.distributed.objective import Forward
from runner.distributed.sharding.zero import Zero, Zero3
from runner.distributed.world import World
from runner.optim.stepping import GradGuard, StepDecision, step_optimizer


class _DeepSpeedSum(GradientSum):
    """What all three stages share."""

    needs_dummies = True
    waits_in_backward = True

    def __init__(self, model: PreparedModel, zero: Zero, world: World, undo: ExitStack) -> None:
        super().__init__(model, zero, world)
        self._zero = zero
        self._used: set[str] = set()  # by this process in this update
        self._unused: set[str] = set()  # by every process in the latest update
        self._any_used_all = False
        for parameter, name in zero.trained.items():
            undo.callback(parameter.register_hook(partial(self._note_gradient, name)).remove)

    def _note_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and not self._is_idle_round:
            self._used.add(name)

    def _has_used_all(self) -> bool:
        return len(self._used) == len(self._zero.trained)

    def begin_round(self, is_last: bool, is_idle: bool) -> None:
        super().begin_round(is_last, is_idle)
        self._zero.engine.set_gradient_accumulation_boundary(is_last)

    def backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        self._zero.engine.backward(loss, scale_wrt_gas=False)

    def finish(self) -> None:
        self._unused = self._unused_everywhere(self._model.freezing.joined.keys() - self._used, self._any_used_all)
        self._used.clear()

    def clip_and_step(self, optimizers: Sequence[Optimizer], guard: GradGuard) -> StepDecision:
        """Have DeepSpeed step. The norm is only known once it has begun to, so the guard decides inside its step."""
        zero = self._zero
        zero.refresh_stepped_copies()
        if self._unused:
            zero.pieces.split()
        plain_step = zero.optimizer.step
        decision: StepDecision | None = None

        def guarded_step() -> None:  # DeepSpeed calls it once for each flat slice
            nonlocal decision
            if decision is None:
                decision = guard.decide(deepspeed_internals.gradient_norm(zero.engine).to(self._world.device))
            with zero.pieces.in_place_of_flats(self._unused) if zero.pieces.apart else nullcontext():
                step_optimizer(zero.optimizer, decision, plain_step)

        with _step_replaced(zero.optimizer, guarded_step):
            zero.engine.step()
        assert (decision is not None) == zero.engine.was_step_applied(), "DeepSpeed stepped an optimizer of its own"
        if decision is None:  # DeepSpeed found a gradient that is not finite
            return guard.decide(torch.full((), torch.inf, device=self._world.device))
        return decision

    def _gather_gradient(self, name: str) -> Tensor | None:
        if name in self._unused:
            return None
        parameter = self._model.parameters[name]
        with trainable([parameter]):  # DeepSpeed has nothing for a frozen one
            return self._zero.deepspeed.utils.safe_get_full_grad(parameter)  # type: ignore[no-any-return]


class ZeroSum(_DeepSpeedSum):
    """Stages 1 and 2. A queue gives DeepSpeed the gradients in one order, whichever of them a process has."""

    def __init__(self, model: PreparedModel, zero: Zero, world: World, undo: ExitStack) -> None:
        super().__init__(model, zero, world, undo)
        hand_on = deepspeed_internals.take_over_gradients(zero.engine, lambda: self._queue.flush())
        order = backward_order(model.task, list(zero.trained))
        self._queue: GradientQueue = undo.enter_context(closing(GradientQueue(order, hand_on)))

    def forward(self, function: Forward, data: Any) -> Any:
        return self._zero.engine(function, data)

    def backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        super().backward(loss, only)
        if self._is_last_round:
            any_used_all, any_late = self._world.sum([self._has_used_all(), bool(self._queue.late)])
            self._any_used_all = bool(any_used_all)
            if any_late:
                deepspeed_internals.reduce_again(self._zero.engine)


class Zero3Sum(_DeepSpeedSum):
    """Stage 3. All processes must use the same parameters, and are stopped if they do not."""

    def __init__(self, model: PreparedModel, zero: Zero3, world: World, undo: ExitStack) -> None:
        super().__init__(model, zero, world, undo)
        self._same_collectives = zero.same_collectives
        self._is_first_round = True

    def _note_gradient(self, name: str, gradient: Tensor | None) -> None:
        super()._note_gradient(name, gradient)
        # A reentrant checkpoint brings more of a gradient, and a bucket takes each parameter once.
        if self._model.parameters[name].grad is not None:
            deepspeed_internals.reduce_bucket(self._zero.engine)

    def forward(self, function: Forward, data: Any) -> Any:
        # An update's first pass finds other weights gathered than the later ones do.
        self._same_collectives.begin("first" if self._is_first_round else "later")
        return super().forward(function, data)

    def backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        super().backward(loss, only)
        self._is_first_round = self._is_last_round
        self._any_used_all = self._same_collectives.end(self._has_used_all())


@contextmanager
def _step_replaced(optimizer: Optimizer, step: Callable[[], None]) -> Iterator[None]:
    """Give one optimizer another `step` for the time of a `with` block."""
    attributes = vars(optimizer)
    schedulers_wrapper = attributes.get("step")
    attributes["step"] = step
    try:
        yield
    finally:
        del attributes["step"]
        if schedulers_wrapper is not None:
            attributes["step"] = schedulers_wrapper
