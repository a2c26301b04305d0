"""Gradients of a task that makes its backward passes, and steps its optimizers, within its forward call."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.data.batch import MicroBatch, SyncedBatch
from runner.distributed.gradients.base import GradientSum
from runner.distributed.objective import Forward, Objective
from runner.optim.optimizers import parameters_of
from runner.optim.stepping import GradGuard, StepDecision, divide_gradients
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import foreach_copy_, version_of


class ManualSum(GradientSum):
    """Each process has one micro-batch, and the gradients are averaged after each of the task's backward passes.

    An idle process makes the same calls with a borrowed micro-batch of weight zero. The task clears the gradients.
    """

    is_manual = True
    needs_dummies = True
    waits_in_backward = True
    is_live = False  # whether a forward call of an update is under way. In any other, the task must change nothing

    def begin(
        self, batch: SyncedBatch, objective: Objective, wanted: Sequence[nn.Parameter], with_dummies: bool
    ) -> list[MicroBatch | None]:
        if batch.local.rounds > 1:
            raise InputError(
                "Manual optimization steps within each call, so a process can take only one micro-batch of a batch, "
                f"and here one has {batch.local.rounds}. Use more processes, or set "
                f"data.micro_batch_size={batch.local.samples}, which keeps each batch whole."
            )
        own_weight = sum(micro.weight for micro in batch.local.micro_batches)
        self._factor = own_weight / batch.weight * self._world.size
        self._guard = objective.guard
        self._decisions: list[StepDecision] = []
        return super().begin(batch, objective, wanted, with_dummies)

    def forward(self, function: Forward, data: Any) -> Any:
        self.is_live = True
        try:
            return super().forward(function, data)
        finally:
            self.is_live = False

    def backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        """Do nothing: the loss that the task returns is only logged."""

    def clip_and_step(self, optimizers: Sequence[Optimizer], guard: GradGuard) -> StepDecision:
        """Return what became of the task's own steps: their gradients' norm, and whether any was skipped."""
        zero = torch.zeros((), device=self._world.device)
        norms = torch.stack([zero, *(decision.norm for decision in self._decisions)])
        skipped = torch.stack([zero, *(decision.skipped for decision in self._decisions)])
        return StepDecision(torch.linalg.vector_norm(norms), None, skipped.max())

    # What the task calls

    def run_backward(self, loss: Tensor, *arguments: Any, **options: Any) -> None:
        """Add the gradient of the whole batch's weighted mean of `loss`. Collective."""
        if self._world.size == 1:
            loss.backward(*arguments, **options)
            return
        parameters = list(self._model.parameters.values())
        before = [_stamp(parameter.grad) for parameter in parameters]
        (loss * self._factor).backward(*arguments, **options)
        is_changed = [
            float(_stamp(parameter.grad) != stamp) for parameter, stamp in zip(parameters, before, strict=True)
        ]
        anywhere = self._world.sum(is_changed)
        self._average([parameter for parameter, count in zip(parameters, anywhere, strict=True) if count])

    def run_step(self, optimizer: Optimizer, step: Callable[[], Any], has_gradients: bool) -> Any:
        """Call `step`, unless the guard rules out the gradients. A closure's come too late for that."""
        if has_gradients:
            parameters = parameters_of(optimizer)
            decision = self._guard.decide(self.norm(parameters))
            self._decisions.append(decision)
            if decision.skipped.item():
                return None
            divide_gradients(parameters, decision.divisor)
        result = step()
        torch.clear_autocast_cache()  # it has the weights from before the step
        return result

    def _average(self, parameters: Sequence[nn.Parameter]) -> None:
        """Average these gradients. What they had from earlier passes is the same everywhere, and so stays."""
        by_type: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            by_type[parameter.grad.dtype].append(parameter.grad.detach())
        for gradients in by_type.values():
            flat = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(self._world.size)
            self._world.data.all_reduce(flat)
            parts = flat.split([gradient.numel() for gradient in gradients])
            foreach_copy_(gradients, [part.view(each.shape) for part, each in zip(parts, gradients, strict=True)])

    # The task may be accumulating them over several steps

    def state_dict(self) -> dict[str, Any]:
        parameters = self._model.parameters.items()
        return {"gradients": {name: each.grad.detach() for name, each in parameters if each.grad is not None}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        gradients = state.get("gradients", {})
        for name, parameter in self._model.parameters.items():
            parameter.grad = gradients[name].to(parameter.device) if name in gradients else None


def _stamp(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (gradient.data_ptr(), version_of(gradient))
