"""A task with what the config asks for on any layout: precision, recomputed activations and compiling."""

from collections.abc import Mapping
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.config.schema import TrainSection
from runner.config.strategies import traits_of
from runner.distributed.cuda_operators import grouped_products_in_bf16
from runner.distributed.model.blocks import ReplacedForwards, checkpoint_activations
from runner.distributed.model.buffers import SharedBuffers
from runner.distributed.model.compiler import Compiler
from runner.distributed.model.exact_buffers import ExactBuffers
from runner.distributed.model.fp8 import linear_layers_in_fp8
from runner.distributed.model.freezing import Freezing
from runner.distributed.model.half_weights import HalvedFrozenWeights, casts_not_saved
from runner.distributed.model.splits import split_task
from runner.distributed.objective import Forward
from runner.distributed.world import Axis, World
from runner.runtime.torch_internals import plain_name
from runner.tasks.task import members_of, plain_attributes

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


class Root(nn.Module):
    """The module that DDP, FSDP or DeepSpeed wraps. It calls any function of the task at the run's precision."""

    def __init__(self, task: nn.Module, train: TrainSection, device: torch.device) -> None:
        super().__init__()
        self.task = task
        self.dtype = _AUTOCAST_TYPES.get(train.precision)
        self.saves_no_casts = False  # a sharding sets it, if its gathered weights reach autocast in fp32
        self._device_type = device.type
        self._exact = train.exact
        # Autocast's cache would hold a copy of every gathered weight until the call ends. It also sums the gradient
        # of a weight that is used twice in 16 bits, so an exact run does without it on every layout.
        self._caches_casts = not (traits_of(train.strategy).shards_weights or train.exact)

    def forward(self, function: Forward, data: Any) -> Any:
        if self.dtype is None:
            output = function(data)
        else:
            sparing = casts_not_saved(self._exact) if self.saves_no_casts else nullcontext()
            with torch.autocast(self._device_type, self.dtype, cache_enabled=self._caches_casts), sparing:
                output = function(data)
        # FSDP and DeepSpeed hook the tensors that they find in the output, and do not look into objects.
        if torch.is_grad_enabled() and hasattr(output, "loss"):
            return {"loss": output.loss}
        return output


class PreparedModel:
    """A task that is ready to be sharded. Building it is collective.

    Args:
        task: The user's module.
        optimizers: By name. Their frozen parameters are taken out of them until they are unfrozen.
        train: The config's `train`.
        world: The processes.
        undo: Gets whatever gives the task back as it came.
    """

    def __init__(
        self, task: nn.Module, optimizers: Mapping[str, Optimizer], train: TrainSection, world: World, undo: ExitStack
    ) -> None:
        self.task = task
        self.optimizers = optimizers
        self.parameter_count = sum(parameter.numel() for parameter in task.parameters())
        self.trainable_count = sum(parameter.numel() for parameter in task.parameters() if parameter.requires_grad)
        if train.precision == "fp8":
            undo.enter_context(linear_layers_in_fp8(task, world.device))
        self.splits = split_task(task, optimizers, world)  # by name. Such a parameter is this process's piece
        # By their names in the plain task. A sharding that replaces the parameters updates this dict.
        self.parameters = {plain_name(name): parameter for name, parameter in task.named_parameters()}
        trainable = [parameter for parameter in task.parameters() if parameter.requires_grad]
        self.freezing = undo.enter_context(closing(Freezing(self.parameters, optimizers)))
        self.root = Root(task, train, world.device)
        if self.root.dtype is torch.bfloat16:
            undo.enter_context(grouped_products_in_bf16(world.device))
        self.buffers = ExactBuffers(task, world) if train.exact else SharedBuffers(task, world)
        _equalise_buffers(task, world)
        self.attributes = plain_attributes(task)

        self._forwards = undo.enter_context(closing(ReplacedForwards()))
        self.compiler = undo.enter_context(closing(Compiler(task, train, self._forwards)))
        checkpoint_activations(task, train.activation_checkpointing, self._forwards)
        self.compiler.attach(trainable, self._forwards)

        self._train = train
        self._world = world
        self._device = world.device
        self._halving = undo.enter_context(ExitStack())
        self.halve_frozen_weights()

    def held_by(self, optimizer: str) -> list[nn.Parameter]:
        """Return the task's parameters that the optimizer of this name trains."""
        return [self.parameters[name] for name in self.freezing.held_by(optimizer)]

    def is_expert(self, name: str) -> bool:
        """Return whether a parameter is split over the `expert` axis."""
        return name in self.splits and self.splits[name].axis is self._world.expert

    def replicas_of(self, name: str) -> Axis:
        """Return the processes that hold the same piece of a parameter, and add up its gradient."""
        return self._world.expert_replicas if self.is_expert(name) else self._world.replicas

    def first_copy(self, name: str) -> Tensor:
        """Return a parameter as the first of all processes that hold the same piece has it. Collective."""
        axes = [self.replicas_of(name)]
        if name not in self.splits or self.is_expert(name):
            axes.append(self._world.tensor)
        return self._world.from_first(self.parameters[name], *axes)

    def compile_for(self, names: list[str]) -> None:
        """Have the blocks of these parameters, which began frozen, compiled as well."""
        self.compiler.attach([self.parameters[name] for name in names], self._forwards)

    def halve_frozen_weights(self) -> None:
        """Hold in 16 bits the weights that are frozen now and never saved, where autocast would round them anyway."""
        self._halving.close()
        train = self._train
        is_saved = members_of(self.task).save_frozen or train.init_from
        if self.root.dtype and not (is_saved or train.exact or traits_of(train.strategy).shards_weights):
            self._halving.callback(HalvedFrozenWeights(self.task, self.root.dtype, self._device).close)


def _equalise_buffers(task: nn.Module, world: World) -> None:
    """Give every process rank zero's buffers, in memory that can be written to."""
    for buffer in task.buffers():
        if buffer.layout != torch.strided:
            continue
        if world.size > 1:
            buffer.data = world.from_rank_zero(buffer)
        elif 0 in buffer.stride():  # it is expanded
            buffer.data = buffer.contiguous()
