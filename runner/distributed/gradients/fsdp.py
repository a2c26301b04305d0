"""Gradients that FSDP averages and shards, block by block, in every backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from runner.distributed.gradients.base import GradientSum
from runner.distributed.model.prepared import PreparedModel
from runner.distributed.objective import Forward
from runner.distributed.sharding.fsdp import Fsdp
from runner.distributed.world import Axis, World
from runner.optim.stepping import gradient_norm


class FsdpSum(GradientSum):
    """A process that does not run a block when others do sends zeros for its gradients.

    With `train.shard_size`, the groups of processes add their gradients once a step, in its last round.
    """

    needs_dummies = True
    waits_in_backward = True

    def __init__(self, model: PreparedModel, fsdp: Fsdp, world: World) -> None:
        super().__init__(model, fsdp, world)
        self._fsdp = fsdp
        self._used: set[str] = set()  # by this process in this update
        self._any_used_all = False
        self._counted = {shard for name, shard in fsdp.shards.items() if fsdp.is_first_holder(name, among=world.size)}
        fsdp.before_reduce = self._before_reduce
        fsdp.stand_ins["reduce"] = self._reduce_group

    def forward(self, function: Forward, data: Any) -> Any:
        self._fsdp.itinerary.begin("train")
        if self._fsdp.shard_size < self._world.replicas.size:
            self._fsdp.root_unit.set_requires_all_reduce(self._is_last_round)
        return super().forward(function, data)

    def backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        super().backward(loss, only)
        for group in self._fsdp.groups:
            group.finish_backward()
        self._any_used_all = self._fsdp.itinerary.end(not self._unused_here())
        if self._is_last_round:
            for index, group in enumerate(self._fsdp.groups):
                if group.awaits_all_reduce():  # only the earlier micro-batches ran it
                    self._reduce_group(index)

    def finish(self) -> None:
        for name in self._unused_everywhere(self._unused_here(), self._any_used_all):
            self._model.parameters[name].grad = None
        self._used.clear()
        self._average_replicated()
        experts = []
        for name, parameter in self._model.parameters.items():
            if isinstance(parameter.grad, DTensor):
                gradient = parameter.grad.to_local()
                self._fsdp.set_local_gradient(name, gradient)
                parameter.grad = None
                if self._model.is_expert(name):
                    experts.append(gradient)
        self._average_experts(experts)

    def norm(self, parameters: Sequence[Tensor]) -> Tensor:
        # Each element is counted once, by the first process that has it.
        world = self._world
        counted = [parameter for parameter in parameters if parameter in self._counted]
        square = gradient_norm(counted, world.device).square()
        Axis(world.rank, world.size).all_reduce(square)
        return square.sqrt()

    def _unused_here(self) -> set[str]:
        """Return the sharded parameters that this process has not used so far in this update."""
        unused = self._model.freezing.joined.keys() - self._used
        return {name for name in unused if self._model.parameters[name] not in self._fsdp.replicated}

    def _before_reduce(self, index: int) -> None:
        if any(whole.grad is not None for whole in self._fsdp.gathered[index].values()):
            self._fsdp.itinerary.wait_for(("reduce", index))
            self._complete_gradients(index)

    def _reduce_group(self, index: int) -> None:
        self._complete_gradients(index)
        self._fsdp.groups[index].reduce_now()

    def _complete_gradients(self, index: int) -> None:
        """Give a group the same gradients, of one type, on every process. FSDP reduces only those that there are."""
        for name, whole in self._fsdp.gathered[index].items():
            view = self._fsdp.buffer_views[whole]
            if whole.dtype != view.dtype:  # the forward call has cast its module
                gradient = whole.grad
                whole.grad = None
                whole.data = view
                if gradient is not None:
                    whole.grad = gradient.to(view.dtype)
            if name not in self._model.freezing.joined:
                whole.grad = None
            elif whole.grad is None:
                whole.grad = torch.zeros_like(whole)
            elif not self._is_idle_round:
                self._used.add(name)

    def _average_replicated(self) -> None:
        """Average the gradients that FSDP leaves alone, in one collective that also tells which of them were used."""
        parameters = [parameter for parameter in self._wanted if parameter in self._fsdp.replicated]
        if not parameters or self._world.replicas.size == 1:
            return
        used = [parameter.grad is not None for parameter in parameters]
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters
        ]
        usage = torch.ones(len(parameters), device=self._world.device) if all(used) else gradients[0].new_tensor(used)
        flat = torch.cat([*(gradient.flatten() for gradient in gradients), usage])
        self._world.replicas.all_reduce(flat.div_(self._world.replicas.size))

        *averages, usage = flat.split([*(parameter.numel() for parameter in parameters), len(parameters)])
        used_anywhere = used if all(used) else usage.tolist()  # reading it waits for the device
        for parameter, average, is_used in zip(parameters, averages, used_anywhere, strict=True):
            parameter.grad = average.view_as(parameter) if is_used else None
