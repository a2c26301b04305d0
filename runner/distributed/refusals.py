"""The reasons why a strategy cannot train a task faithfully."""

import inspect
from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from runner.config.document import Problems
from runner.config.schema import TrainSection
from runner.config.strategies import traits_of
from runner.distributed.model.aliases import aliased_parameters
from runner.distributed.model.fp8 import why_no_fp8
from runner.optim.elementwise import has_modes, is_elementwise, steps_each_alone
from runner.optim.optimizers import sparse_parameters
from runner.runtime.torch_internals import BatchNorm
from runner.tasks.task import RENAME_GLOBAL_LOSS, members_of


def refusals(
    task: nn.Module,
    optimizers: Mapping[str, Optimizer | None],
    train: TrainSection,
    processes: int,
    device: torch.device,
) -> Problems:
    """Yield all that `train.strategy` refuses. Ahead of a launch, an optimizer that cannot be built yet is None."""
    traits = traits_of(train.strategy)
    if train.sync_batchnorm and processes > 1 and device.type != "cuda":
        yield (
            ("train", "sync_batchnorm"),
            "train.sync_batchnorm needs GPUs: torch's SyncBatchNorm does not run on a CPU.",
        )
    replicas = processes // train.parallel.tensor
    if train.shard_size and replicas > train.shard_size and replicas % train.shard_size:
        yield (
            ("train", "shard_size"),
            f"train.shard_size is {train.shard_size}, and {replicas} processes do not form groups of that many. "
            "Give a number that divides them, such as the GPUs of one node.",
        )
    no_fp8 = why_no_fp8(device) if train.precision == "fp8" else None
    if no_fp8:
        yield ("train", "precision"), no_fp8
    if train.parallel.least_processes > 1:
        for reason in _against_parallel(task, optimizers, train):
            yield ("train", "parallel"), f"train.parallel cannot be used {reason}"
    if train.exact:
        for reason in _against_exact(task, train):
            yield ("train", "exact"), f"train.exact cannot be used {reason}"
    if not optimizers and not traits.shards_weights:
        return

    if optimizers and members_of(task).optimizes_manually:
        for reason in _against_manual(task, train, processes):
            yield ("task",), f"Manual optimization cannot be used {reason}"
    if optimizers and members_of(task).global_loss:
        for reason in _against_global_loss(task, optimizers, train):
            yield ("task",), f"A task with global_loss {reason} {RENAME_GLOBAL_LOSS}"
    if optimizers and (traits.uses_deepspeed or device.type == "cuda"):
        for first, second, *_ in aliased_parameters(task):
            place = f"under {train.strategy}" if traits.uses_deepspeed else "on a GPU"
            yield (
                ("task",),
                f"{first} and {second} are two parameters in the same memory, which would come apart {place}. "
                "Use one parameter in both places, as in b.weight = a.weight, or give one a clone.",
            )
    if sparse_parameters(task) and processes > 1 and device.type == "cuda":
        yield ("task",), "NCCL cannot reduce sparse gradients. Build the embedding with sparse=False, or use one GPU."
    if train.strategy == "zero3" and train.compile:
        yield ("train", "compile"), "train.compile does not work under zero3. Use fsdp, or turn it off."
    if traits.shards_optimizer:
        reasons = "; ".join(_against_sharding(task, optimizers, traits.uses_deepspeed, processes))
        if reasons:
            yield (
                ("train", "strategy"),
                f"train.strategy={train.strategy} cannot be used: {reasons}. Use train.strategy=ddp.",
            )


def needs_closure(optimizer: Optimizer) -> bool:
    """Return whether an optimizer evaluates the batch several times in a step, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _against_parallel(
    task: nn.Module, optimizers: Mapping[str, Optimizer | None], train: TrainSection
) -> Iterator[str]:
    members = members_of(task)
    if not members.parallelize:
        yield "with a task that does not say how to split it. Give it a method parallelize(mesh), or use fsdp alone."
    if members.global_loss:
        yield "with a global_loss. Use train.strategy=fsdp alone."
    if train.sync_batchnorm or (
        train.parallel.context > 1 and any(isinstance(layer, BatchNorm) for layer in task.modules())
    ):
        yield "with a BatchNorm whose statistics would follow the layout. Use another norm."
    if sparse_parameters(task):
        yield "with sparse gradients. Build the embedding with sparse=False."
    for optimizer in filter(None, optimizers.values()):
        if (train.parallel.tensor > 1 or train.parallel.expert > 1) and not is_elementwise(optimizer, True):
            yield f"with {type(optimizer).__name__}, which is not element-wise, and would see only pieces. Use AdamW."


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
    strided = [name for name, parameter in task.named_parameters() if not parameter.is_contiguous()]
    if strided and train.strategy != "ddp":
        yield f"under {train.strategy}, which would change how {strided[0]} lies in memory. Use train.strategy=ddp."


def _against_manual(task: nn.Module, train: TrainSection, processes: int) -> Iterator[str]:
    if train.strategy != "ddp":
        yield f"under {train.strategy}, since the module works on whole gradients. Use train.strategy=ddp."
    if train.exact:
        yield "with train.exact, which adds up whole updates. A batch in one micro-batch differs only by round-off."
    if train.precision == "fp16":
        yield "with fp16, whose loss scale the module would see. Use train.precision=bf16."
    if processes > 1 and sparse_parameters(task):
        yield "with sparse gradients on several processes. Build the embedding with sparse=False."


def _against_global_loss(
    task: nn.Module, optimizers: Mapping[str, Optimizer | None], train: TrainSection
) -> Iterator[str]:
    if train.strategy == "zero3":
        yield "cannot use zero3, where all micro-batches must use the same parameters. Use train.strategy=fsdp."
    if members_of(task).update:
        yield "cannot have an update of its own. Remove one of the two."
    if any(optimizer and needs_closure(optimizer) for optimizer in optimizers.values()):
        yield "cannot use an optimizer with a line search, such as LBFGS. Choose another."


def _against_sharding(
    task: nn.Module, optimizers: Mapping[str, Optimizer | None], uses_deepspeed: bool, processes: int
) -> Iterator[str]:
    if members_of(task).update:
        yield "the task has an update of its own"
    if uses_deepspeed and len(optimizers) > 1:
        yield "there are several optimizers"
    if sparse_parameters(task):
        yield "the task has sparse gradients"
    if uses_deepspeed and any(parameter.dtype != torch.float32 for parameter in task.parameters()):
        yield "not all of the task's weights are fp32"
    for optimizer in filter(None, optimizers.values()):
        name = type(optimizer).__name__
        if uses_deepspeed and has_modes(optimizer):
            yield f"{name}.eval() would change DeepSpeed's copy of the weights, and not the task's"
        elif not is_elementwise(optimizer, processes > 1):
            reason = f"{name} is not element-wise, so on slices of the weights it would be another algorithm"
            if has_modes(optimizer) or not steps_each_alone(optimizer):
                yield reason
            elif uses_deepspeed:
                yield f"{reason} (fsdp gives it whole matrices)"
