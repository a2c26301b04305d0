"""The strategy that a config names, or the reason why it cannot train this task faithfully."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from runner.config.schema import TrainSection
from runner.distributed.ddp import Ddp
from runner.distributed.strategy import Strategy
from runner.distributed.world import World
from runner.distributed.zero import Zero, Zero3
from runner.optim.elementwise import is_elementwise
from runner.optim.optimizers import sparse_parameters
from runner.runtime.errors import InputError
from runner.tasks.task import members_of


def build_strategy(task: nn.Module, optimizers: Mapping[str, Optimizer], train: TrainSection, world: World) -> Strategy:
    """Wrap the task and its optimizers in `train.strategy`. With no optimizers, it is only for inference."""
    if train.sync_batchnorm and world.size > 1:
        if world.device.type != "cuda":
            raise InputError("train.sync_batchnorm needs GPUs: torch's SyncBatchNorm does not run on a CPU.")
        nn.SyncBatchNorm.convert_sync_batchnorm(task)

    if not optimizers and train.strategy in ("ddp", "zero1", "zero2"):  # they differ only in how they update
        return Strategy(task, optimizers, train, world)
    if sparse_parameters(task) and world.size > 1 and world.device.type == "cuda":
        raise InputError("NCCL cannot reduce sparse gradients. Build the embedding with sparse=False, or use one GPU.")
    if train.strategy != "ddp":
        _check_shardable(task, optimizers, train.strategy)
    return _strategy_class(train.strategy, world)(task, optimizers, train, world)


def _strategy_class(strategy: str, world: World) -> type[Strategy]:
    if strategy == "ddp":
        return Ddp if world.size > 1 else Strategy
    if strategy == "fsdp":
        from runner.distributed.fsdp import Fsdp

        return Fsdp
    return Zero3 if strategy == "zero3" else Zero


def _check_shardable(task: nn.Module, optimizers: Mapping[str, Optimizer], strategy: str) -> None:
    reasons = []
    if members_of(task).update:
        reasons.append("the task has an update of its own")
    if len(optimizers) > 1 and strategy != "fsdp":
        reasons.append("there are several optimizers")
    if sparse_parameters(task):
        reasons.append("the task has sparse gradients")
    if strategy != "fsdp" and any(parameter.dtype != torch.float32 for parameter in task.parameters()):
        reasons.append("not all of the task's weights are fp32")
    reasons += [
        f"{type(optimizer).__name__} is not element-wise, so on slices of the weights it would be another algorithm"
        for optimizer in optimizers.values()
        if not is_elementwise(optimizer)
    ]
    if reasons:
        raise InputError(f"train.strategy={strategy} cannot be used: {'; '.join(reasons)}. Use train.strategy=ddp.")
