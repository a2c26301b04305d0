"""The backend for a strategy, or the reason why that strategy cannot train this task faithfully."""

import torch
from torch import nn

from runner.backends.base import Backend
from runner.backends.ddp import Ddp
from runner.backends.world import World
from runner.backends.zero import Zero
from runner.backends.zero3 import Zero3
from runner.config.schema import Config
from runner.errors import InputError
from runner.optim.elementwise import is_elementwise
from runner.optim.optimizers import Optimizers
from runner.task import own_update


def make_backend(task: nn.Module, optimizers: Optimizers, config: Config, world: World) -> Backend:
    train = config.train
    synchronised = train.sync_batchnorm and world.size > 1
    if synchronised:
        if world.device.type != "cuda":
            raise InputError("train.sync_batchnorm needs GPUs: torch's SyncBatchNorm does not run on a CPU.")
        nn.SyncBatchNorm.convert_sync_batchnorm(task)

    if optimizers.sparse and world.size > 1 and world.device.type == "cuda":
        raise InputError("NCCL cannot reduce sparse gradients. Build the embedding with sparse=False, or use one GPU.")

    if train.strategy != "ddp":
        _check_shardable(task, optimizers, train.strategy)
    backend = _backend_class(train.strategy, world)(task, optimizers, config, world)
    backend.needs_equal_passes |= synchronised
    return backend


def _backend_class(strategy: str, world: World) -> type[Backend]:
    if strategy == "ddp":
        return Ddp if world.size > 1 else Backend
    if strategy == "fsdp":
        from runner.backends.fsdp import Fsdp  # takes half a second

        return Fsdp
    return Zero3 if strategy == "zero3" else Zero


def _check_shardable(task: nn.Module, optimizers: Optimizers, strategy: str) -> None:
    reasons = []
    if own_update(task):
        reasons.append("the task has an update of its own")
    if len(optimizers.by_name) > 1 and strategy != "fsdp":
        reasons.append("there are several optimizers")
    if optimizers.sparse:
        reasons.append("the task has sparse gradients")
    if strategy != "fsdp" and any(parameter.dtype != torch.float32 for parameter in task.parameters()):
        reasons.append("not all of the task's weights are fp32")
    reasons += [
        f"{type(optimizer).__name__} is not element-wise, so on slices of the weights it would be another algorithm"
        for optimizer in optimizers.by_name.values()
        if not is_elementwise(optimizer)
    ]
    if reasons:
        raise InputError(f"train.strategy={strategy} cannot be used: {'; '.join(reasons)}. Use train.strategy=ddp.")
