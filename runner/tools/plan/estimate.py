"""One layout's needs. The run's own strategy makes one micro-batch's passes, as rank zero of a fake process group."""

import dataclasses
import itertools
from collections import Counter
from contextlib import closing, nullcontext, suppress
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.config.schema import Config, TrainSection
from runner.data.batch import Batch, SyncedBatch
from runner.data.nested import tensors_in
from runner.distributed.build import build_strategy
from runner.distributed.sharding.zero import engine_settings
from runner.distributed.strategy import ALL, Objective, Strategy
from runner.distributed.world import World
from runner.optim.optimizers import Optimizers, parameters_of
from runner.optim.stepping import GradGuard
from runner.runtime.errors import InputError
from runner.setup.loaders import Loaders
from runner.setup.objects import UserObjects
from runner.tasks.task import members_of
from runner.tools.plan.as_on_gpu import as_on_gpu
from runner.tools.plan.ledger import Kind, Ledger
from runner.trainer.stages import Stages

T = TypeVar("T")
_BATCHES_SEEN = 8  # of which the largest micro-batch is traced
_CPU = torch.device("cpu")
# The copies of the gradients under DeepSpeed: those that every process holds, and those that they share out.
_ZERO_GRADIENTS = {"zero1": (1, 0), "zero2": (0, 2)}


class OneOfMany(World):
    """Rank zero of processes that all do just as it does."""

    def sum(self, values: list[float]) -> list[float]:
        return [float(each) * self.size for each in values]

    def gather(self, value: T) -> list[T]:
        return [value] * self.size

    def broadcast(self, value: T, source: int = 0) -> T:
        return value

    def from_rank_zero(self, tensor: Tensor) -> Tensor:
        return tensor.detach()


class Sizes(NamedTuple):
    """The whole model's, in bytes."""

    weights: int
    trainable: int
    saved: int  # of the weights and buffers, in a checkpoint
    state: int  # of the optimizers


class Estimate(NamedTuple):
    """What each process needs."""

    memory: Counter[Kind]  # bytes on its device, at the peak of a step
    rounds: int  # its micro-batches in a step
    untraced: str | None  # why there is only the arithmetic, which knows no activations


class _BackwardDone(Exception):
    """The rest of the update would need the gradients' values."""


def _optimizers(task: nn.Module, config: Config) -> dict[str, Optimizer]:
    """It freezes what is frozen for good. What is frozen only for a while is trained at the run's peak."""
    optimizers = Optimizers(task, config.optimizer, config.optimizers, None).by_name
    Stages(task, config.train.freeze, can_join=False)
    return optimizers


def sizes_of(task: nn.Module, config: Config) -> Sizes:
    """It steps the optimizers on fake weights, to see what they keep."""
    ledger = Ledger()
    task = ledger.fake_copy(task)
    with ledger:
        optimizers = _optimizers(task, config).values()
        state = sum(map(_state_bytes, optimizers))
    weights = sum(each.nbytes for each in task.parameters())
    trainable = sum(each.nbytes for each in task.parameters() if each.requires_grad)
    saved = (weights if members_of(task).save_frozen else trainable) + sum(each.nbytes for each in task.buffers())
    return Sizes(weights, trainable, saved, state)


def _state_bytes(optimizer: Optimizer) -> int:
    held = [each for each in parameters_of(optimizer) if each.requires_grad]
    for parameter in held:
        parameter.grad = torch.empty_like(parameter)
    with suppress(Exception):  # one that reads a value stops there, as a rule after it has made its state
        optimizer.step()
    kept = [sum(each.nbytes for each in tensors_in(optimizer.state.get(parameter, {}))) for parameter in held]
    covered = sum(parameter.nbytes for parameter, size in zip(held, kept, strict=True) if size)
    return sum(kept) * sum(each.nbytes for each in held) // max(covered, 1)


def arithmetic(sizes: Sizes, train: TrainSection, processes: int) -> Counter[Kind]:
    """The memory that does not depend on the data."""
    group = 1 if train.strategy == "ddp" else min(train.shard_size or processes, processes)
    of_weights = group if train.strategy in ("zero3", "fsdp") else 1
    whole, shared = _ZERO_GRADIENTS.get(
        "zero2" if train.exact and train.strategy == "zero1" else train.strategy, (0, 1)
    )
    master = sizes.trainable if train.strategy in _ZERO_GRADIENTS else 0  # these stages step a copy of the weights
    return Counter(
        {
            Kind.WEIGHTS: sizes.weights // of_weights * (train.offload != "all"),
            Kind.GRADIENTS: whole * sizes.trainable + shared * sizes.trainable // group,
            Kind.OPTIMIZER: (sizes.state + master) // group * (train.offload == "none"),
            Kind.AVERAGE: sizes.trainable // of_weights * bool(train.ema_decay),
        }
    )


def bytes_sent(sizes: Sizes, train: TrainSection, processes: int, rounds: int) -> float:
    """By each process in a step. Gathering or scattering a tensor sends (N - 1) / N of it, and an all-reduce twice."""
    group = min(train.shard_size or processes, processes)
    gradients, within = sizes.trainable * (1 - 1 / processes), 1 - 1 / group
    if train.strategy in ("zero3", "fsdp"):
        is_halved = train.precision in ("bf16", "fp16") and not train.exact
        weights = 2 * rounds * within * sizes.weights / (1 + is_halved)
        usual = sizes.trainable * (rounds * within + 2 * (1 - group / processes) / group)
    else:
        weights = gradients * (train.strategy != "ddp")
        usual = 2 * gradients * (rounds if train.strategy == "zero2" else 1)
    return weights + ((rounds + 1) * gradients if train.exact else usual)


def estimate(objects: UserObjects, sizes: Sizes, config: Config, processes: int) -> Estimate:
    """Trace a config whose task was built `without_weights`."""
    train, world = config.train, OneOfMany(_CPU, 0, processes, config.train.exact)
    batch, memory = _largest_micro_batch(objects, config, world), arithmetic(sizes, train, processes)
    try:
        weights, passing = _trace(objects.task, batch, config, world)
    except InputError:
        raise
    except Exception as error:
        return Estimate(memory, batch.rounds, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
    if train.strategy in _ZERO_GRADIENTS:
        del passing[Kind.GRADIENTS]
    else:
        del memory[Kind.GRADIENTS]
    if train.strategy == "zero2":  # its second copy of the gradients grows only as the activations are freed
        passing[Kind.ACTIVATIONS] -= min(passing[Kind.ACTIVATIONS], sizes.trainable // processes)
    memory[Kind.WEIGHTS] = weights * (train.offload != "all")
    return Estimate(memory + passing, batch.rounds, None)


def _deepspeed_buffers(task: nn.Module, train: TrainSection) -> int:
    """Return the bytes of two buckets of gradients, and of the small weights that stage 3 keeps gathered."""
    if train.exact or not train.strategy.startswith("zero"):
        return 0
    zero = engine_settings(train, _CPU, task)["zero_optimization"]
    most_kept = zero.get("stage3_param_persistence_threshold", 0) if train.strategy == "zero3" else 0
    kept = sum(parameter.nbytes for parameter in task.parameters() if parameter.numel() <= most_kept)
    return kept + 2 * int(zero["reduce_bucket_size"]) * torch.float32.itemsize


def _largest_micro_batch(objects: UserObjects, config: Config, world: World) -> Batch:
    loader = Loaders(config.data.model_copy(update={"workers": 0}), config.seed, objects, world).training()
    with closing(loader.one_epoch()) as batches:
        seen = [(batch, micro) for batch in itertools.islice(batches, _BATCHES_SEEN) for micro in batch.micro_batches]
    if not seen:
        raise InputError("data.train begins with no micro-batch that has any weight, so there is nothing to trace.")
    batch, micro = max(seen, key=lambda pair: sum(each.nbytes for each in tensors_in(pair[1].data)))
    return dataclasses.replace(batch, micro_batches=[dataclasses.replace(micro, round=0)])


def _trace(task: nn.Module, batch: Batch, config: Config, world: World) -> tuple[int, Counter[Kind]]:
    """The bytes of the weights that rank zero holds, and the peak of what a step adds to them."""
    if members_of(task).update:
        raise NotImplementedError("the task has an update of its own")
    train, ledger = config.train, Ledger()
    task = ledger.fake_copy(task).train()
    buffers = _deepspeed_buffers(task, train)
    if train.strategy == "zero2":  # it has its buckets only from the first gradient of each pass on
        trainable = [parameter for parameter in task.parameters() if parameter.requires_grad]
        torch.autograd.graph.register_multi_grad_hook(trainable, lambda _: ledger.hold(buffers), mode="any")
    else:
        ledger.hold(buffers)

    def stop() -> None:
        ledger.end_backward()
        raise _BackwardDone

    with ledger, closing(_stand_in(task, config, world)) as strategy:
        local = (getattr(each, "to_local", each.detach)() for each in (*task.parameters(), *task.buffers()))
        weights = sum(each.nbytes for each in local)
        one = SyncedBatch(dataclasses.replace(batch, rounds=1), batch.micro_batches[0].weight, False, True)
        objective = Objective(task, ALL, GradGuard(train, config.guard, _CPU), 0)
        if global_loss := members_of(task).global_loss:  # of this micro-batch alone, so its own memory is left out
            objective = objective._replace(to_loss=lambda _, outputs: global_loss(outputs))
        with ledger.recording(), nullcontext() if train.device == "cpu" else as_on_gpu(), suppress(_BackwardDone):
            strategy.update(one, objective, stop)
    keeps_buckets = world.size > 1 and train.strategy not in ("zero3", "fsdp")
    passing = ledger.peak(accumulates=batch.rounds > 1 or keeps_buckets)
    passing[Kind.ACTIVATIONS] += sum(each.nbytes for each in tensors_in(batch.micro_batches[0].data))
    return weights, passing


def _stand_in(task: nn.Module, config: Config, world: World) -> Strategy:
    """DDP's reducer and DeepSpeed need real tensors. So one process stands in for whole weights, and FSDP for zero3."""
    name = "fsdp" if config.train.strategy in ("zero3", "fsdp") else "ddp"
    changes = {"strategy": name, "compile": False, "offload": "none", "sync_batchnorm": False}
    train = config.train.model_copy(update=changes)
    return build_strategy(
        task, _optimizers(task, config), train, world if name == "fsdp" or train.exact else World(_CPU)
    )
