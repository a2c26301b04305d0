"""The engine of the strategy that a config names."""

from collections.abc import Mapping
from contextlib import ExitStack

from torch import nn
from torch.optim import Optimizer

from runner.config.schema import TrainSection
from runner.config.strategies import traits_of
from runner.distributed.engine import Engine
from runner.distributed.gradients.base import GradientSum
from runner.distributed.gradients.ddp import DdpSum
from runner.distributed.gradients.exact.exact_sum import ExactSum
from runner.distributed.gradients.manual import ManualSum
from runner.distributed.gradients.zero import Zero3Sum, ZeroSum
from runner.distributed.model.prepared import PreparedModel
from runner.distributed.refusals import refusals
from runner.distributed.sharding.base import Sharding
from runner.distributed.sharding.replicated import Replicated
from runner.distributed.sharding.zero import Zero, Zero3
from runner.distributed.world import World
from runner.runtime.errors import InputError
from runner.tasks.task import members_of, metric_modules

Strategy = tuple[Sharding, GradientSum]


def build_engine(
    task: nn.Module, optimizers: Mapping[str, Optimizer], train: TrainSection, world: World, undo: ExitStack
) -> Engine:
    """Put a task on the device under `train.strategy`, and return the engine that runs it. Collective.

    Args:
        task: It is sharded in place, where the strategy shards weights.
        optimizers: By name. Without any, the engine can only evaluate and infer.
        train: The config's `train`.
        world: The processes.
        undo: The clean-ups, such as removing hooks from the task, are pushed onto this stack.
    """
    refused = [message for _, message in refusals(task, optimizers, train, world.size, world.device)]
    if refused:
        raise InputError("\n".join(refused))
    if train.sync_batchnorm and world.data.size > 1:
        nn.SyncBatchNorm.convert_sync_batchnorm(task)

    model = PreparedModel(task, optimizers, train, world, undo)
    name = train.strategy
    if not optimizers and not traits_of(name).shards_weights:
        name = "ddp"  # the others differ from it only in how they update
    sharding, gradients = _STRATEGIES[name](model, train, world, undo)
    for metric in metric_modules(task):
        metric.to(world.device)
    return Engine(model, sharding, gradients, train, world)


def _ddp(model: PreparedModel, train: TrainSection, world: World, undo: ExitStack) -> Strategy:
    sharding = Replicated(model, world)
    if model.optimizers and members_of(model.task).optimizes_manually:
        return sharding, ManualSum(model, sharding, world)
    if train.exact:
        return sharding, ExactSum(model, sharding, world, undo, traits_of(train.strategy).shards_gradients)
    if world.replicas.size == 1 or not model.optimizers:
        return sharding, GradientSum(model, sharding, world)
    return sharding, DdpSum(model, sharding, world, undo)


def _zero(model: PreparedModel, train: TrainSection, world: World, undo: ExitStack) -> Strategy:
    sharding = Zero(model, train, world, undo)
    if train.exact:
        return sharding, ExactSum(model, sharding, world, undo, traits_of(train.strategy).shards_gradients)
    return sharding, ZeroSum(model, sharding, world, undo)


def _zero3(model: PreparedModel, train: TrainSection, world: World, undo: ExitStack) -> Strategy:
    sharding = Zero3(model, train, world, undo)
    return sharding, Zero3Sum(model, sharding, world, undo)


def _fsdp(model: PreparedModel, train: TrainSection, world: World, undo: ExitStack) -> Strategy:
    # Importing FSDP takes time, which the other strategies need not spend.
    from runner.distributed.gradients.exact.fsdp import ExactFsdpSum
    from runner.distributed.gradients.fsdp import FsdpSum
    from runner.distributed.sharding.fsdp import Fsdp

    sharding = Fsdp(model, train, world, undo)
    if train.exact:
        return sharding, ExactFsdpSum(model, sharding, world, undo)
    return sharding, FsdpSum(model, sharding, world)


_STRATEGIES = {"ddp": _ddp, "zero1": _zero, "zero2": _zero, "zero3": _zero3, "fsdp": _fsdp}
