"""torch's FSDP2: weights, gradients and the optimizer's state are sharded, and gathered block by block."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from runner.backends.base import Backend, Forward, placed
from runner.errors import InputError
from runner.optim.elementwise import is_elementwise_state
from runner.optim.gate import Gate, Verdict
from runner.task import plain_name


class Fsdp(Backend):
    """The optimizers step each parameter's local shard as a plain tensor, just as they do on one device."""

    shards_weights = True
    needs_equal_passes = True
    communicates_in_backward = True

    def _wrap(self) -> None:
        if scalars := [name for name, parameter in self.parameters.items() if parameter.ndim == 0]:
            raise InputError(f"fsdp cannot shard the scalar parameter {scalars[0]}. Give it shape (1,), or use zero3.")
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        mesh = init_device_mesh(self.world.device.type, (self.world.size,))
        for unit in (*_blocks(self.task), self.passes):
            unsharded = [parameter for parameter in unit.parameters() if not isinstance(parameter, DTensor)]
            for parameter in unsharded:
                parameter.data = self.world.from_rank_zero(parameter)
            sharded = fully_shard(unit, mesh=mesh, reshard_after_forward=True)
            for parameter in unsharded:
                parameter.data = parameter.new_empty(0)  # the optimizers still refer to it
        if hasattr(sharded, "set_reduce_scatter_unused_params"):  # newer than torch 2.11
            sharded.set_reduce_scatter_unused_params(True)

        self.parameters = {plain_name(name): parameter for name, parameter in self.task.named_parameters()}
        self._shards = {name: nn.Parameter(self.local(parameter)) for name, parameter in self.parameters.items()}
        for optimizer in self.optimizers.by_name.values():
            for group in optimizer.param_groups:
                held = [names[id(parameter)] for parameter in group["params"]]
                states = [optimizer.state.pop(parameter, None) for parameter in group["params"]]
                group["params"] = [self._shards[name] for name in held]
                for name, state in zip(held, states, strict=True):
                    if state:  # Adagrad makes its state at once
                        self._write_state(optimizer, name, state)

    def forward(self, function: Forward, data: Any, last: bool = False) -> Any:
        return self.passes(function, data)

    def step(self, optimizers: Sequence[Optimizer], gate: Gate) -> Verdict:
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                shard = self._shards[name]
                shard.data, shard.grad = self.local(parameter), cast(DTensor, parameter.grad).to_local()
                parameter.grad = None
        return super().step(optimizers, gate)

    def _norm(self, parameters: Sequence[Tensor]) -> Tensor:
        square = super()._norm(parameters).square()
        dist.all_reduce(square)
        return square.sqrt()

    def read(self, parameter: nn.Parameter) -> Tensor:
        return cast(DTensor, parameter.detach()).full_tensor()

    def write(self, parameter: nn.Parameter, whole: Tensor) -> None:
        self.local(parameter).copy_(self._own_part(whole))

    def read_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        return None if parameter.grad is None else cast(DTensor, parameter.grad).full_tensor()

    def local(self, parameter: nn.Parameter) -> Tensor:
        return cast(DTensor, parameter.detach()).to_local()

    def weights_changed(self) -> None:
        for module in self.passes.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def read_optimizer(self, optimizer_name: str, name: str) -> Iterator[tuple[str, Any]]:
        like, shard = cast(DTensor, self.parameters[name]), self._shards[name]
        for key, value in self.optimizers.by_name[optimizer_name].state.get(shard, {}).items():
            if is_elementwise_state(key, value, shard.shape):
                spread = DTensor.from_local(
                    value, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
                )
                yield key, spread.full_tensor()
            else:
                yield key, value

    def write_optimizer(self, optimizer_name: str, name: str, state: Mapping[str, Any]) -> None:
        self._write_state(self.optimizers.by_name[optimizer_name], name, state)

    def _write_state(self, optimizer: Optimizer, name: str, state: Mapping[str, Any]) -> None:
        shard, shape = self._shards[name], self.parameters[name].shape
        own = {key: self._own_part(value) for key, value in state.items() if is_elementwise_state(key, value, shape)}
        optimizer.state[shard] = placed({**state, **own}, shard, optimizer)

    def _own_part(self, whole: Tensor) -> Tensor:
        parts = torch.chunk(whole, self.world.size)
        return parts[self.world.rank] if self.world.rank < len(parts) else whole[:0]


def _blocks(task: nn.Module) -> list[nn.Module]:
    """What is gathered one at a time: the members of the outermost lists of layers, unless their weights are tied."""
    uses = Counter(id(parameter) for _, parameter in task.named_parameters(remove_duplicate=False))

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            own = Counter(id(parameter) for _, parameter in child.named_parameters(remove_duplicate=False))
            is_layer = (
                isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
            )
            if is_layer and own and all(uses[key] == count for key, count in own.items()):
                yield child
            else:
                yield from within(child)

    return list(within(task))
