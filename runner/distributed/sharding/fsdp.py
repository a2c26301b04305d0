"""torch's FSDP2: weights, gradients and the optimizers' state are sharded, and gathered block by block."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from runner.checkpoint.shards import Cut, fill
from runner.config.schema import TrainSection
from runner.distributed.model.aliases import aliased_parameters, take_from_rank_zero
from runner.distributed.model.blocks import blocks_of
from runner.distributed.model.half_weights import Fp32Views, gatherable_in_half, is_small
from runner.distributed.model.prepared import PreparedModel
from runner.distributed.objective import Forward
from runner.distributed.sharding.base import Sharding
from runner.distributed.sharding.handlers import WholeWhereNeeded
from runner.distributed.sharding.itinerary import Itinerary
from runner.distributed.sharding.padded_step import Place, step_shards
from runner.distributed.sharding.whole_matrices import WholeMatrices
from runner.distributed.world import Axis, World
from runner.optim.elementwise import is_elementwise
from runner.optim.stepping import StepDecision
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import FsdpGroup, plain_name, share_gradient_hooks


class Fsdp(Sharding):
    """The optimizers step each parameter's local shard as a plain tensor, just as they do on one device.

    FSDP gathers a whole block in one type. So under bf16 and fp16, the small parameters that autocast leaves in fp32,
    such as a norm's, are replicated and not sharded. At any precision, so is what FSDP cannot take: scalars, empty
    parameters, those of scripted modules, and those that are tied by way of their `data`.

    With `train.shard_size`, each group of that many processes has a copy of everything.

    A process that does not run a block when others do still sends its shards: the itinerary sees to that.

    Attributes:
        groups: FSDP's groups of parameters, each of which is gathered and reduced as one.
        gathered: For each group, its parameters' whole copies by name. They have memory only while they are in use.
        replicated: The parameters that every process holds whole.
        shards: What the optimizers hold, by name: a parameter's local part, or itself if it is replicated.
        stand_ins: For each kind of collective in the itinerary, what takes part in it for the other processes' sake.
        before_reduce: Called with a group's index when FSDP is about to reduce its gradients.
    """

    shards_weights = True
    shards_optimizer = True

    def __init__(self, model: PreparedModel, train: TrainSection, world: World, undo: ExitStack) -> None:
        super().__init__(model, world, train.shard_size)
        self._train = train
        unsharded = dict(model.parameters)
        mesh = _mesh(world, self.shard_size, world.replicas)
        self._shard_axis = Axis.of(mesh.get_group(mesh.ndim - 1))

        halved = gatherable_in_half(model.task) if model.root.dtype and not train.exact else set()
        self._aliased: set[nn.Parameter] = set()
        for group in aliased_parameters(model.task):
            take_from_rank_zero(group, world)
            self._aliased.update(group.values())
        halved -= self._aliased
        self.replicated = self._choose_replicated(halved)
        undo.callback(Fp32Views(model.task, halved, world.device).close)
        self._units = self._shard_modules(mesh, halved)
        self.root_unit = self._units[-1]
        self._names_by_id.clear()
        model.parameters.update((plain_name(name), parameter) for name, parameter in model.task.named_parameters())

        self.shards = {name: self._new_shard(parameter) for name, parameter in model.parameters.items()}
        self._places: dict[Tensor, Place] = {
            self.shards[name]: Place(self.start(parameter), parameter.numel())
            for name, parameter in model.parameters.items()
        }
        self._whole_steps = {
            optimizer: WholeMatrices(world, self._shard_axis)
            for optimizer in model.optimizers.values()
            if self.shard_size > 1 and not is_elementwise(optimizer)
        }
        self._hand_shards_to_optimizers()
        self._carry_over_state(unsharded)

        self.groups = self._find_groups()
        names = {parameter: name for name, parameter in model.parameters.items()}
        self.gathered = [{names[sharded]: whole for sharded, whole in group.parameters()} for group in self.groups]
        self._wholes = {name: whole for gathered in self.gathered for name, whole in gathered.items()}
        self.buffer_views = {whole: whole.data for whole in self._wholes.values()}  # of FSDP's own memory
        self._outside_blocks = [pair for group in FsdpGroup.of(self.root_unit) for pair in group.parameters()]
        self._carry_over_attributes(unsharded)

        self.stand_ins: dict[str, Callable[[int], None]] = {"gather": lambda index: self.groups[index].send_shards()}
        self.before_reduce: Callable[[int], None] = lambda index: None
        self.itinerary = Itinerary(world, lambda key: self.stand_ins[key[0]](key[1]))
        for index in range(len(self.groups)):
            self._watch_group(index)
        sharded = [parameter for parameter in model.parameters.values() if self.cut(parameter)]
        self.around_handler: WholeWhereNeeded = WholeWhereNeeded(self, sharded)

    # Setting up

    def _choose_replicated(self, halved: set[nn.Parameter]) -> set[nn.Parameter]:
        candidates = set(self._aliased)
        for module in self._model.task.modules():
            if isinstance(module, torch.jit.ScriptModule):
                candidates.update(module.parameters())
        for parameter in self._parameters.values():
            is_kept_whole = is_small(parameter) if self._model.root.dtype else parameter.ndim == 0
            if is_kept_whole and parameter not in halved:
                candidates.add(parameter)
        candidates -= {self._parameters[name] for name in self._model.splits if self._model.is_expert(name)}
        replicated = {parameter for parameter in candidates if parameter.dtype == torch.float32}
        replicated.update(parameter for parameter in self._parameters.values() if not parameter.numel())
        for name, parameter in self._parameters.items():
            if parameter.ndim == 0 and parameter not in replicated:
                raise InputError(f"fsdp cannot shard the scalar parameter {name}. Give it shape (1,), or use fp32.")
        return replicated

    def _shard_modules(self, mesh: DeviceMesh, halved: set[nn.Parameter]) -> list[FSDPModule]:
        """Shard rank zero's weights one block at a time, so that no device ever holds them all. The root comes last."""
        root = self._model.root
        for parameter in self._parameters.values():
            if parameter in self.replicated and parameter not in self._aliased:
                parameter.data = self._model.first_copy(self.name_of(parameter))
        # Experts have other replicas than the rest of their block, and so a mesh of their own.
        meshes = dict.fromkeys((*blocks_of(self._model.task), root), mesh)
        experts = [module for module in self._model.task.modules() if self._holds_experts(module)]
        if experts:
            expert_mesh = _mesh(self._world, self.shard_size // self._world.expert.size, self._world.expert_replicas)
            meshes = dict.fromkeys(experts, expert_mesh) | {key: mesh for key in meshes if key not in experts}
        units = []
        for module in meshes:
            parameters = [
                parameter
                for parameter in module.parameters()
                if not isinstance(parameter, DTensor) and parameter not in self.replicated
            ]
            if not parameters and module is not root:
                continue
            for parameter in parameters:
                parameter.data = self._model.first_copy(self.name_of(parameter))
            unit = fully_shard(
                module,
                mesh=meshes[module],
                ignored_params=self.replicated,
                # The backward pass begins with what is outside the blocks, so freeing that would gather it twice.
                reshard_after_forward=module is not root,
                mp_policy=self._precision_policy(parameters, halved),
            )
            units.append(unit)
            for parameter in parameters:
                parameter.data = parameter.new_empty(0)  # the optimizers still refer to it
        return units

    def _holds_experts(self, module: nn.Module) -> bool:
        return any(self._model.is_expert(self.name_of(parameter)) for parameter in module.parameters(recurse=False))

    def _precision_policy(self, parameters: list[nn.Parameter], halved: set[nn.Parameter]) -> MixedPrecisionPolicy:
        """Return the type in which one block's parameters are gathered. Gradients are always summed in their own."""
        root = self._model.root
        is_compiled = self._model.compiler.enabled
        if self._train.exact:
            root.saves_no_casts = not is_compiled
            return MixedPrecisionPolicy()
        if root.dtype is None:
            return MixedPrecisionPolicy()

        in_fp32 = {parameter for parameter in parameters if parameter not in halved and parameter.dtype != root.dtype}
        if halved.intersection(parameters) and not in_fp32:
            return MixedPrecisionPolicy(root.dtype, torch.float32, cast_forward_inputs=False)
        if in_fp32 and not root.saves_no_casts:
            if is_compiled and not self._train.activation_checkpointing:
                name = next(name for name, parameter in self._parameters.items() if parameter in in_fp32)
                console.warn(
                    f"{name} is not the weight of a layer that is known to run in 16 bits, so its block is gathered "
                    "in fp32, and compiled code keeps a 16-bit copy of the block until the backward pass. To spare "
                    "that memory, make it an nn.Linear, or name the block in train.activation_checkpointing."
                )
            root.saves_no_casts = not is_compiled
        return MixedPrecisionPolicy()

    def _new_shard(self, parameter: nn.Parameter) -> nn.Parameter:
        if not isinstance(parameter, DTensor):
            return parameter
        return nn.Parameter(self.local(parameter), parameter.is_floating_point() or parameter.is_complex())

    def _hand_shards_to_optimizers(self) -> None:
        freezing = self._model.freezing
        freezing.fill_groups(self.shards)
        for optimizer_name, optimizer in self._model.optimizers.items():
            if optimizer in self._whole_steps:
                names = [name for name in freezing.held_by(optimizer_name) if self.cut(self._parameters[name])]
                shards = {name: self._as_shard(self.shards[name], self._parameters[name]) for name in names}
                self._whole_steps[optimizer].add(shards)

    def _carry_over_state(self, unsharded: Mapping[str, nn.Parameter]) -> None:
        """Shard the state that an optimizer such as Adagrad has made at once."""
        for optimizer in self._model.optimizers.values():
            for name, parameter in unsharded.items():
                state = optimizer.state.pop(parameter, None)
                if state:
                    self._load_optimizer_states(optimizer, {name: state})

    def _find_groups(self) -> list[FsdpGroup]:
        # FSDP sets itself up in its first call, and a block's parameters in their first gather.
        with torch.no_grad():
            self._model.root(lambda _: None, None)
        for unit in self._units:
            unit.unshard()
            unit.reshard()
        return [group for unit in self._units for group in FsdpGroup.of(unit)]

    def _carry_over_attributes(self, unsharded: Mapping[str, nn.Parameter]) -> None:
        """Give FSDP's new parameters the attributes and gradient hooks that the task gave the old ones."""
        for name, whole in self._wholes.items():
            for parameter in (self._parameters[name], whole):
                vars(parameter).update(vars(unsharded[name]) | vars(parameter))
            share_gradient_hooks(unsharded[name], self._parameters[name])
            share_gradient_hooks(unsharded[name], whole, after_accumulation=True)

    def _watch_group(self, index: int) -> None:
        def before_gather() -> None:
            self.itinerary.wait_for(("gather", index))

        def before_free() -> None:
            self._note_lost_changes(self.gathered[index])

        self.groups[index].watch(before_gather, before_free, lambda: self.before_reduce(index))

    # Where a parameter lives

    def local(self, parameter: Tensor) -> Tensor:
        tensor = parameter.detach()
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def cut(self, parameter: Tensor) -> Cut | None:
        if not isinstance(parameter, DTensor):
            return None
        return Cut(self._rows_per_shard(parameter) * parameter.shape[1:].numel())

    def gather(self, parameter: nn.Parameter) -> Tensor:
        return self._gather_like(self.local(parameter), parameter)

    def drop_gathered(self) -> None:
        for unit in self._units:
            unit.reshard()

    def _rows_per_shard(self, parameter: Tensor) -> int:
        return math.ceil(len(parameter) / self.sharers_of(parameter))

    def _gather_like(self, part: Tensor, parameter: Tensor) -> Tensor:
        """Return the tensor of which each process has a `part`, cut as the parameter is. Collective."""
        if not isinstance(parameter, DTensor):
            return part
        padded = part.new_empty(self._rows_per_shard(parameter), *parameter.shape[1:])
        padded[: len(part)] = part
        mesh = parameter.device_mesh
        return Axis.of(mesh.get_group(mesh.ndim - 1)).concatenate(padded)[: len(parameter)]

    # Calling the task, and stepping it

    def forward(self, function: Forward, data: Any) -> Any:
        for name, whole in self._wholes.items():
            whole.data = self.buffer_views[whole]  # a forward call that assigned it has cut it off from later gathers
            share_gradient_hooks(self._parameters[name], whole)  # a handler sees only the sharded one
        output = self._model.root(function, data)
        # The task has seen only the gathered ones, and may have frozen some.
        for sharded, whole in self._outside_blocks:
            sharded.requires_grad = whole.requires_grad
        return output

    def infer(self, function: Forward, data: Any) -> Any:
        self.around_handler.write_back()
        self.itinerary.begin("infer")
        output = self.forward(function, data)
        self.itinerary.end()
        self.drop_gathered()  # no backward pass will
        return output

    def gradient_receivers(self) -> Mapping[str, Tensor]:
        return self._parameters | self._wholes

    def set_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            parameter = self._parameters[name]
            self.set_local_gradient(
                name, fill(torch.empty_like(self.local(parameter)), gradient, self.start(parameter))
            )

    def set_local_gradient(self, name: str, gradient: Tensor) -> None:
        """Give the optimizer this process's part of a parameter's gradient. Not collective."""
        shard = self.shards[name]
        shard.data = self.local(self._parameters[name])
        shard.grad = gradient

    def gather_gradient(self, name: str) -> Tensor | None:
        gradient = self.shards[name].grad
        return None if gradient is None else self._gather_like(gradient, self._parameters[name])

    def _step_optimizer(self, optimizer: Optimizer, decision: StepDecision) -> None:
        if optimizer in self._whole_steps:
            self._whole_steps[optimizer].step(optimizer, decision)
        elif self._train.exact:
            step_shards(optimizer, decision, self._places)
        else:
            super()._step_optimizer(optimizer, decision)

    def _fill_optimizers(self, added: list[str]) -> None:
        self._hand_shards_to_optimizers()
        for group in self.groups:
            group.note_trainable()

    # Where an optimizer's state lives

    def _optimizer_states(self, optimizer: Optimizer, names: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        with_owners = self._whole_steps[optimizer].states(optimizer) if optimizer in self._whole_steps else {}
        for name in names:
            if name in with_owners:
                yield name, with_owners[name]
            else:
                yield name, self._state_as_shards(name, optimizer.state.get(self.shards[name], {}))

    def _load_optimizer_states(self, optimizer: Optimizer, states: Mapping[str, Mapping[str, Any]]) -> None:
        whole_step = self._whole_steps.get(optimizer)
        for name, state in states.items():
            if whole_step and name in whole_step.owners:
                whole_step.load_state(optimizer, name, state)
            else:
                self._set_local_state(optimizer, self.shards[name], name, state)

    def why_saves_together(self) -> str | None:
        return "under fsdp this optimizer's state can only be saved by all processes" if self._whole_steps else None

    def history(self) -> dict[str, Any]:
        # The plan decides which gradients are added first.
        return {"fsdp_plan": list(self.itinerary.plans.get("train", []))}

    def load_history(self, history: Mapping[str, Any]) -> None:
        plan = history.get("fsdp_plan", [])
        self.itinerary.plans["train"] = [(kind, index) for kind, index in plan if index < len(self.groups)]


def _mesh(world: World, shard_size: int, replicas: Axis) -> DeviceMesh:
    """Return FSDP's mesh over these replicas."""
    if shard_size == replicas.size:
        return DeviceMesh.from_group(replicas.group or cast(dist.ProcessGroup, dist.group.WORLD), world.device.type)
    return world.device_mesh(replicate=-1, shard=shard_size, others=replicas.stride)["replicate", "shard"]
