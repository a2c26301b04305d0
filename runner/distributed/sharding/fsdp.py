"""torch's FSDP2: weights, gradients and the optimizer's state are sharded, and gathered block by block."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from runner.checkpoint.shards import Cut
from runner.distributed.model.blocks import blocks_of
from runner.distributed.model.half_weights import Fp32Views, gatherable_in_half, is_small
from runner.distributed.sharding.itinerary import Itinerary
from runner.distributed.sharding.whole_matrices import WholeMatrices
from runner.distributed.strategy import Forward, Strategy
from runner.optim.elementwise import is_elementwise
from runner.optim.stepping import GradGuard, StepDecision
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import FsdpGroup, plain_name, share_gradient_hooks


class Fsdp(Strategy):
    """The optimizers step each parameter's local shard as a plain tensor, just as they do on one device.

    FSDP gathers a whole block in one type. So under bf16 and fp16, the small parameters that autocast leaves in fp32,
    such as a norm's, are replicated and not sharded. At any precision, so is what FSDP cannot take: scalars, empty
    parameters and those of scripted modules.

    With `train.shard_size`, each group of that many processes has a copy of everything. The groups add their gradients
    once a step.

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
            name: nn.Parameter(self._local(each), _differentiable(each)) if isinstance(each, DTensor) else each
            for name, each in self._parameters.items()
        }
        self.freezing.fill_groups(self._shards)
        self._whole_steps = {
            optimizer: WholeMatrices(self._world, self._shard_group)
            for optimizer in self._optimizers.values()
            if self.shard_size > 1 and not is_elementwise(optimizer)
        }
        self._share_out()
        for optimizer in self._optimizers.values():
            for name, parameter in earlier.items():
                if state := optimizer.state.pop(parameter, None):  # Adagrad makes its state at once
                    self._load_state(optimizer, name, state)
        self._watch_collectives()
        self._carry_over(earlier)

    def _carry_over(self, earlier: Mapping[str, nn.Parameter]) -> None:
        """FSDP has made new parameters, without the attributes and gradient hooks that the task gave the old ones."""
        for name, whole in self._wholes.items():
            for each in (self._parameters[name], whole):
                vars(each).update(vars(earlier[name]) | vars(each))
            share_gradient_hooks(earlier[name], self._parameters[name])
            share_gradient_hooks(earlier[name], whole, after_accumulation=True)

    def _refresh_gathered(self) -> None:
        for name, whole in self._wholes.items():
            whole.data = self._views[whole]  # a forward call that assigns it would cut it off from later gathers
            share_gradient_hooks(self._parameters[name], whole)  # a handler sees only the sharded one

    def _share_out(self) -> None:
        for key, optimizer in self._optimizers.items():
            if optimizer in self._whole_steps:
                held = {name: self._parameters[name] for name in self.freezing.held_by(key)}
                self._whole_steps[optimizer].add(
                    {name: self._shard(self._shards[name], each) for name, each in held.items() if self._cut(each)}
                )

    def _watch_collectives(self) -> None:
        with torch.no_grad():  # FSDP sets itself up in its first call, and a block's parameters in their first gather
            self._root(lambda _: None, None)
        for unit in self._units:
            unit.unshard()
            unit.reshard()
        names = {parameter: name for name, parameter in self._parameters.items()}
        self._groups = [group for unit in self._units for group in FsdpGroup.of(unit)]
        self._gathered = [{names[sharded]: whole for sharded, whole in group.parameters()} for group in self._groups]
        self._wholes = {name: whole for group in self._gathered for name, whole in group.items()}
        self._views = {whole: whole.data for whole in self._wholes.values()}  # of FSDP's buffers
        self._outside_blocks = [pair for group in FsdpGroup.of(self._units[-1]) for pair in group.parameters()]
        self._itinerary = Itinerary(self._world, self._stand_in)
        self._used: set[str] = set()  # by this process in this update
        self._any_used_all = False
        for index, group in enumerate(self._groups):
            before_gather = functools.partial(self._itinerary.wait_for, ("gather", index))
            before_free = functools.partial(self._compare_gathered, self._gathered[index], self._root.dtype)
            group.watch(before_gather, before_free, functools.partial(self._before_reduce, index))

    def _take_in(self, names: list[str]) -> None:
        self.freezing.fill_groups(self._shards)
        self._share_out()
        for group in self._groups:
            group.note_trainable()

    def receivers(self) -> Mapping[str, Tensor]:
        return self._parameters | self._wholes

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
        scripted = (each for each in self._task.modules() if isinstance(each, torch.jit.ScriptModule))
        kept = {each for module in scripted for each in module.parameters()}
        kept |= {each for each in self._parameters.values() if (is_small(each) if dtype else not each.ndim)} - halved
        self._replicated = {each for each in kept if each.dtype == torch.float32}
        self._replicated |= {each for each in self._parameters.values() if not each.numel()}
        if scalars := [name for name, each in self._parameters.items() if not (each.ndim or each in self._replicated)]:
            raise InputError(f"fsdp cannot shard the scalar parameter {scalars[0]}. Give it shape (1,), or use fp32.")
        self._undo.callback(Fp32Views(self._task, halved, world.device).close)
        for parameter in self._parameters.values():
            if parameter in self._replicated:
                parameter.data = world.from_rank_zero(parameter)

        mesh = _mesh(cast(dist.ProcessGroup, dist.group.WORLD), world.device.type, self.shard_size)
        self._shard_group = mesh.get_group(mesh.ndim - 1)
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
        self._is_last = last
        self._refresh_gathered()
        if self.shard_size < self._world.size:
            self._units[-1].set_requires_all_reduce(last)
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
        for index, group in enumerate(self._groups if self._is_last else ()):
            if group.awaits_all_reduce():  # only the earlier micro-batches ran it
                self._stand_in(("reduce", index))

    def _unused(self) -> set[str]:
        return {
            name for name in self.freezing.joined.keys() - self._used if self._parameters[name] not in self._replicated
        }

    def _before_reduce(self, index: int) -> None:
        if any(whole.grad is not None for whole in self._gathered[index].values()):
            self._itinerary.wait_for(("reduce", index))
            self._complete_gradients(index)

    def _complete_gradients(self, index: int) -> None:
        """FSDP reduces only the gradients that there are, so every process must have the same ones, of one type."""
        for name, whole in self._gathered[index].items():
            if whole.dtype != (view := self._views[whole]).dtype:  # the forward call has cast its module
                gradient, whole.grad, whole.data = whole.grad, None, view
                whole.grad = None if gradient is None else gradient.to(view.dtype)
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

    def _step_one(self, optimizer: Optimizer, decision: StepDecision) -> None:
        if optimizer in self._whole_steps:
            self._whole_steps[optimizer].step(optimizer, decision)
        else:
            super()._step_one(optimizer, decision)

    def _norm(self, parameters: Sequence[Tensor]) -> Tensor:
        rank = self._world.rank
        counted = [each for each in parameters if rank < (1 if each in self._replicated else self.shard_size)]
        square = super()._norm(counted).square()
        dist.all_reduce(square)
        return square.sqrt()

    def _gather(self, parameter: nn.Parameter) -> Tensor:
        return self._whole(self._local(parameter), parameter)

    def _gather_gradient(self, parameter: nn.Parameter) -> Tensor | None:
        return None if parameter.grad is None else self._whole(self._local(parameter.grad), parameter)

    def _local(self, parameter: Tensor) -> Tensor:
        tensor = parameter.detach()
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def _cut(self, parameter: Tensor) -> Cut | None:
        if not isinstance(parameter, DTensor):
            return None
        return Cut(-(-len(parameter) // self.shard_size) * parameter.shape[1:].numel())

    def _drop_gathered(self) -> None:
        for unit in self._units:
            unit.reshard()

    def _states(self, optimizer: Optimizer, names: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        whole = self._whole_steps[optimizer].states(optimizer) if optimizer in self._whole_steps else {}
        for name in names:
            yield (
                name,
                whole[name] if name in whole else self._sharded_like(name, optimizer.state.get(self._shards[name], {})),
            )

    def _load_state(self, optimizer: Optimizer, name: str, state: Mapping[str, Any]) -> None:
        if optimizer in self._whole_steps and name in self._whole_steps[optimizer].owners:
            self._whole_steps[optimizer].load_state(optimizer, name, state)
        else:
            optimizer.state[self._shards[name]] = self._own_state(optimizer, name, state)

    def _whole(self, part: Tensor, like: Tensor) -> Tensor:
        """The tensor of which each process has a `part`, cut as the parameter `like` is. Collective."""
        if not isinstance(like, DTensor):
            return part
        padded = part.new_empty(-(-len(like) // self.shard_size), *like.shape[1:])
        padded[: len(part)] = part
        return self._world.concatenated(padded, self._shard_group)[: len(like)]


def _differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@functools.cache
def _mesh(processes: dist.ProcessGroup, device_type: str, shard_size: int) -> DeviceMesh:
    """It is kept for the next run in this process, since each new group opens connections of its own."""
    if shard_size == processes.size():
        return DeviceMesh.from_group(processes, device_type)
    shape = processes.size() // shard_size, shard_size
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard"))
