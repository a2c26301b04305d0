"""The strategy that a config names, or the reason why it cannot train this task faithfully."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from runner.config.document import Problems
from runner.config.schema import TrainSection
from runner.distributed.gradients.ddp import Ddp
from runner.distributed.gradients.exact.strategy import ExactDdp
from runner.distributed.gradients.exact.zero import ExactZero
from runner.distributed.sharding.zero import Zero, Zero3
from runner.distributed.strategy import Strategy, needs_closure
from runner.distributed.world import World
from runner.optim.elementwise import has_modes, is_elementwise, steps_each_alone
from runner.optim.optimizers import sparse_parameters
from runner.runtime.errors import InputError
from runner.tasks.task import RENAME_GLOBAL_LOSS, members_of

_WHOLE_WEIGHTS = ("ddp", "zero1", "zero2")  # they differ only in how they update


def build_strategy(task: nn.Module, optimizers: Mapping[str, Optimizer], train: TrainSection, world: World) -> Strategy:
    """Wrap the task and its optimizers in `train.strategy`. With no optimizers, it is only for inference."""
    if refused := list(refusals(task, optimizers, train, world.size, world.device)):
        raise InputError("\n".join(message for _, message in refused))
    if train.sync_batchnorm and world.size > 1:
        nn.SyncBatchNorm.convert_sync_batchnorm(task)
    kind = _exact_class if train.exact else _usual_class
    if not optimizers and train.strategy in _WHOLE_WEIGHTS:
        return kind("ddp", 1)(task, optimizers, train, world)
    return kind(train.strategy, world.size)(task, optimizers, train, world)


def _usual_class(strategy: str, processes: int) -> type[Strategy]:
    if strategy == "ddp":
        return Ddp if processes > 1 else Strategy
    if strategy == "fsdp":
        from runner.distributed.sharding.fsdp import Fsdp

        return Fsdp
    return Zero3 if strategy == "zero3" else Zero


def _exact_class(strategy: str, _processes: int) -> type[Strategy]:
    if strategy == "fsdp":
        from runner.distributed.gradients.exact.fsdp import ExactFsdp

        return ExactFsdp
    return ExactDdp if strategy == "ddp" else ExactZero


def refusals(
    task: nn.Module,
    optimizers: Mapping[str, Optimizer | None],
    train: TrainSection,
    processes: int,
    device: torch.device,
) -> Problems:
    """All that `train.strategy` refuses. Ahead of a launch, an optimizer that cannot be built yet is None."""
    if train.sync_batchnorm and processes > 1 and device.type != "cuda":
        yield (
            ("train", "sync_batchnorm"),
            "train.sync_batchnorm needs GPUs: torch's SyncBatchNorm does not run on a CPU.",
        )
    if train.shard_size and processes > train.shard_size and processes % train.shard_size:
        yield (
            ("train", "shard_size"),
            f"train.shard_size is {train.shard_size}, and {processes} processes do not form groups of that many. "
            "Give a number that divides them, such as the GPUs of one node.",
        )
    if train.exact:
        yield from ((("train", "exact"), f"train.exact cannot be used {each}") for each in _against_exact(task, train))
    if not optimizers and train.strategy in _WHOLE_WEIGHTS:
        return
    if optimizers and members_of(task).global_loss:
        yield from (
            (("task",), f"A task with global_loss {each} {RENAME_GLOBAL_LOSS}")
            for each in _against_global(task, optimizers, train)
        )
    if sparse_parameters(task) and processes > 1 and device.type == "cuda":
        yield ("task",), "NCCL cannot reduce sparse gradients. Build the embedding with sparse=False, or use one GPU."
    if train.strategy == "zero3" and train.compile:
        yield ("train", "compile"), "train.compile does not work under zero3. Use fsdp, or turn it off."
    if train.strategy != "ddp" and (
        reasons := "; ".join(_against_sharding(task, optimizers, train.strategy, processes))
    ):
        yield (
            ("train", "strategy"),
            f"train.strategy={train.strategy} cannot be used: {reasons}. Use train.strategy=ddp.",
        )


def _against_exact(task: nn.Module, train: TrainSection) -> Iterator[str]:
    if train.strategy == "zero3":
        yield "under zero3, which reduces inside its own hooks. Use train.strategy=fsdp, which shards as much."
    if train.offload != "none":
        yield "with train.offload: a CPU rounds the optimizer's step differently. Use train.strategy=fsdp without it."
    if train.sync_batchnorm or any(isinstance(module, nn.SyncBatchNorm) for module in task.modules()):
        yield "with SyncBatchNorm, which pools as many micro-batches as there are processes. Use plain BatchNorm."
    if str(train.compile).startswith("max-autotune"):
        yield f"with train.compile={train.compile}, which picks kernels by timing them. Use train.compile=true."
    if sparse_parameters(task):
        yield "with sparse gradients. Build the embedding with sparse=False."
    strided = [name for name, each in task.named_parameters() if not each.is_contiguous()]
    if strided and train.strategy != "ddp":
        yield f"under {train.strategy}, which would change how {strided[0]} lies in memory. Use train.strategy=ddp."


def _against_global(task: nn.Module, optimizers: Mapping[str, Optimizer | None], train: TrainSection) -> Iterator[str]:
    if train.strategy == "zero3":
        yield "cannot use zero3, where all micro-batches must use the same parameters. Use train.strategy=fsdp."
    if members_of(task).update:
        yield "cannot have an update of its own. Remove one of the two."
    if any(each and needs_closure(each) for each in optimizers.values()):
        yield "cannot use an optimizer with a line search, such as LBFGS. Choose another."


def _against_sharding(
    task: nn.Module, optimizers: Mapping[str, Optimizer | None], strategy: str, processes: int
) -> Iterator[str]:
    if members_of(task).update:
        yield "the task has an update of its own"
    if len(optimizers) > 1 and strategy != "fsdp":
        yield "there are several optimizers"
    if sparse_parameters(task):
        yield "the task has sparse gradients"
    if strategy != "fsdp" and any(parameter.dtype != torch.float32 for parameter in task.parameters()):
        yield "not all of the task's weights are fp32"
    for optimizer in optimizers.values():
        if optimizer and has_modes(optimizer) and strategy != "fsdp":
            yield f"{type(optimizer).__name__}.eval() would change DeepSpeed's copy of the weights, and not the task's"
        elif optimizer and not is_elementwise(optimizer, processes > 1):
            name, is_separable = type(optimizer).__name__, steps_each_alone(optimizer) and not has_modes(optimizer)
            if not (is_separable and strategy == "fsdp"):
                hint = " (fsdp gives it whole matrices)" * is_separable
                yield f"{name} is not element-wise, so on slices of the weights it would be another algorithm{hint}"
