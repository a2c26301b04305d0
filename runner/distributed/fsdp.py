"""torch's FSDP2: weights, gradients and the optimizer's state are sharded, and gathered block by block."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from runner.distributed.blocks import blocks_of
from runner.distributed.half_weights import Fp32Views, gatherable_in_half, is_small
from runner.distributed.itinerary import Itinerary
from runner.distributed.strategy import Forward, Strategy
from runner.optim.elementwise import is_elementwise_state, placed
from runner.optim.stepping import GradGuard, StepDecision
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import FsdpGroup, plain_name


class Fsdp(Strategy):
    """The optimizers step each parameter's local shard as a plain tensor, just as they do on one device.

    FSDP gathers a whole block in one type. So under bf16 and fp16, the small parameters that autocast leaves in fp32,
    such as a norm's, are replicated and not sharded. So are scalars, at any precision.

    A process that does not run a block when others do still sends its shards, and zeros for the gradients.
    """

    shards_weights = True
    _communicates_per_micro_batch = True
    _training_pass = "train"  # its kind, in the itinerary

    def _wrap(self) -> None:
        earlier = dict(self._parameters)
        self._shard_modules()
        self._parameters |= {plain_name(name): parameter for name, parameter in self._task.named_parameters()}
        self._shards = {
            name: nn.Parameter(self._local(parameter)) if isinstance(parameter, DTensor) else parameter
            for name, parameter in self._parameters.items()
        }
        self.freezing.fill_groups(self._shards)
        for optimizer in self._optimizers.values():
            for name, parameter in earlier.items():
                if state := optimizer.state.pop(parameter, None):  # Adagrad makes its state at once
                    self._load_state(optimizer, name, state)
        self._watch_collectives()

    def _watch_collectives(self) -> None:
        with torch.no_grad():  # FSDP sets itself up in its first call, and a block's parameters in their first gather
            self._root(lambda _: None, None)
        for unit in self._units:
            unit.unshard()
            unit.reshard()
        names = {parameter: name for name, parameter in self._parameters.items()}
        self._groups = [group for unit in self._units for group in FsdpGroup.of(unit)]
        self._gathered = [{names[sharded]: whole for sharded, whole in group.parameters()} for group in self._groups]
        self._outside_blocks = [pair for group in FsdpGroup.of(self._units[-1]) for pair in group.parameters()]
        self._itinerary = Itinerary(self._world, self._stand_in)
        self._used: set[str] = set()  # by this process in this update
        self._any_used_all = False
        for index, group in enumerate(self._groups):
            group.watch(partial(self._itinerary.wait_for, ("gather", index)), partial(self._before_reduce, index))

    def _take_in(self, names: list[str]) -> None:
        self.freezing.fill_groups(self._shards)
        for group in self._groups:
            group.note_trainable()

    def receivers(self) -> Mapping[str, Tensor]:
        return self._parameters | {name: whole for group in self._gathered for name, whole in group.items()}

    def gather_history(self) -> dict[str, Any]:
        # The plan decides which gradients are added first.
        return super().gather_history() | {"fsdp_plan": list(self._itinerary.plans.get("train", []))}

    def load_history(self, history: Mapping[str, Any]) -> None:
        super().load_history(history)
        plan = [(kind, index) for kind, index in history.get("fsdp_plan", []) if index < len(self._groups)]
        self._itinerary.plans["train"] = plan

    def _shard_modules(self) -> None:
        dtype, world = self._root.dtype, self._world
        halved = gatherable_in_half(self._task) if dtype and self._rounds_weights_early else set()
        self._replicated = {
            each
            for each in self._parameters.values()
            if each.dtype == torch.float32 and each not in halved and (is_small(each) if dtype else not each.ndim)
        }
        if scalars := [name for name, each in self._parameters.items() if not (each.ndim or each in self._replicated)]:
            raise InputError(f"fsdp cannot shard the scalar parameter {scalars[0]}. Give it shape (1,), or use fp32.")
        self._undo.callback(Fp32Views(self._task, halved, world.device).close)
        for parameter in self._parameters.values():
            if parameter in self._replicated:
                parameter.data = world.from_rank_zero(parameter)

        mesh = DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), world.device.type)
        self._units: list[FSDPModule] = []
        for unit in (*blocks_of(self._task), self._root):
            own = [each for each in unit.parameters() if not isinstance(each, DTensor) and each not in self._replicated]
            if not own and unit is not self._root:
                continue
            for parameter in own:
                parameter.data = world.from_rank_zero(parameter)
            # The backward pass begins with what is outside the blocks, so freeing that would only gather it twice.
            options = {"reshard_after_forward": unit is not self._root, "mp_policy": self._policy(own, halved)}
            self._units.append(fully_shard(unit, mesh=mesh, ignored_params=self._replicated, **options))  # type: ignore[call-overload]
            for parameter in own:
                parameter.data = parameter.new_empty(0)  # the optimizers still refer to it

    def _policy(self, parameters: list[nn.Parameter], halved: set[nn.Parameter]) -> MixedPrecisionPolicy:
        """The type in which one block's `parameters` are gathered. Gradients are always summed in their own."""
        dtype = self._root.dtype
        others = {each for each in parameters if each not in halved and each.dtype != dtype}
        if dtype and halved.intersection(parameters) and not others:
            return MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        if dtype and others and not self._root.saves_no_casts:
            if self._compiler.enabled and not self._train.activation_checkpointing:
                in_fp32 = next(name for name, each in self._parameters.items() if each in others)
                console.warn(
                    f"{in_fp32} is not the weight of a layer that is known to run in 16 bits, so its block is gathered "
                    "in fp32, and compiled code keeps a 16-bit copy of the block until the backward pass. To spare "
                    "that memory, make it an nn.Linear, or name the block in train.activation_checkpointing."
                )
            self._root.saves_no_casts = not self._compiler.enabled
        return MixedPrecisionPolicy()

    def _forward(self, function: Forward, data: Any, last: bool = False) -> Any:
        self._itinerary.begin(self._training_pass if torch.is_grad_enabled() else "infer")
        output = self._root(function, data)
        # The task has seen only the gathered ones, and may have frozen some.
        for sharded, whole in self._outside_blocks:
            sharded.requires_grad = whole.requires_grad
        if not torch.is_grad_enabled():  # no backward pass will free what is gathered
            self._itinerary.end()
            self._drop_gathered()
        return output

    def _backward(self, loss: Tensor, only: Sequence[nn.Parameter] | None) -> None:
        super()._backward(loss, only)
        for group in self._groups:
            group.finish_backward()
        self._any_used_all = self._itinerary.end(not self._unused())

    def _unused(self) -> set[str]:
        return {
            name for name in self.freezing.joined.keys() - self._used if self._parameters[name] not in self._replicated
        }

    def _before_reduce(self, index: int) -> None:
        if any(whole.grad is not None for whole in self._gathered[index].values()):
            self._itinerary.wait_for(("reduce", index))
            self._complete_gradients(index)

    def _complete_gradients(self, index: int) -> None:
        """FSDP reduces only the gradients that there are, so every process must have the same ones."""
        for name, whole in self._gathered[index].items():
            if name not in self.freezing.joined:
                whole.grad = None
            elif whole.grad is None:
                whole.grad = torch.zeros_like(whole)
            elif not self._is_dummy:
                self._used.add(name)

    def _stand_in(self, key: tuple[str, int]) -> None:
        kind, index = key
        if kind == "gather":
            self._groups[index].send_shards()
        else:
            self._complete_gradients(index)
            self._groups[index].reduce_now()

    def _reduce(self, parameters: Sequence[nn.Parameter]) -> None:
        """Average the replicated parameters' gradients. Any that no process used keeps none, as in plain torch."""
        for name in self._unused_everywhere(self._unused(), self._any_used_all):
            self._parameters[name].grad = None
        self._used.clear()
        held = [each for each in parameters if each in self._replicated]
        if not held or self._world.size == 1:
            return
        used = [each.grad is not None for each in held]
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in held]
        usage = torch.ones(len(held), device=self._world.device) if all(used) else gradients[0].new_tensor(used)
        flat = torch.cat([*(each.flatten() for each in gradients), usage])
        dist.all_reduce(flat.div_(self._world.size))
        *pieces, usage = flat.split([*(each.numel() for each in held), len(held)])
        for parameter, piece, is_used in zip(held, pieces, used if all(used) else usage.tolist(), strict=True):
            parameter.grad = piece.view_as(parameter) if is_used else None

    def _step(self, optimizers: Sequence[Optimizer], guard: GradGuard) -> StepDecision:
        for name, parameter in self._parameters.items():
            if isinstance(parameter.grad, DTensor):
                shard = self._shards[name]
                shard.data, shard.grad = self._local(parameter), parameter.grad.to_local()
                parameter.grad = None
        return super()._step(optimizers, guard)

    def _norm(self, parameters: Sequence[Tensor]) -> Tensor:
        counted = [each for each in parameters if self._world.is_main or each not in self._replicated]
        square = super()._norm(counted).square()
        dist.all_reduce(square)
        return square.sqrt()

    def _gather(self, parameter: nn.Parameter) -> Tensor:
        return self._whole(self._local(parameter), parameter)

    def _load(self, parameter: nn.Parameter, whole: Tensor) -> None:
        self._local(parameter).copy_(self._own_part(whole, parameter))

    def _gather_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        return None if parameter.grad is None else self._whole(self._local(parameter.grad), parameter)

    def _local(self, parameter: Tensor) -> Tensor:
        tensor = parameter.detach()
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def _start(self, parameter: nn.Parameter) -> int | None:
        if not isinstance(parameter, DTensor):
            return None
        return self._world.rank * -(-len(parameter) // self._world.size) * parameter.shape[1:].numel()

    def _drop_gathered(self) -> None:
        for unit in self._units:
            unit.reshard()

    def _gather_state(self, optimizer: Optimizer, name: str) -> Iterator[tuple[str, Any]]:
        shard = self._shards[name]
        for key, value in optimizer.state.get(shard, {}).items():
            is_sharded = is_elementwise_state(key, value, shard.shape)
            yield key, self._whole(value, self._parameters[name]) if is_sharded else value

    def _load_state(self, optimizer: Optimizer, name: str, state: Mapping[str, Any]) -> None:
        shard, like = self._shards[name], self._parameters[name]
        sharded = [key for key, value in state.items() if is_elementwise_state(key, value, like.shape)]
        own = {key: self._own_part(state[key], like) for key in sharded}
        optimizer.state[shard] = placed({**state, **own}, shard, optimizer)

    def _own_part(self, whole: Tensor, like: Tensor) -> Tensor:
        if not isinstance(like, DTensor):
            return whole
        parts = torch.chunk(whole, self._world.size)
        return parts[self._world.rank] if self._world.rank < len(parts) else whole[:0]

    def _whole(self, part: Tensor, like: Tensor) -> Tensor:
        """The tensor of which each process has a `part`, cut as the parameter `like` is. Collective."""
        if not isinstance(like, DTensor):
            return part
        padded = part.new_empty(-(-len(like) // self._world.size), *like.shape[1:])
        padded[: len(part)] = part
        return self._world.concatenated(padded)[: len(like)]
