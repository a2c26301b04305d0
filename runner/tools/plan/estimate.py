"""Estimates the memory and the traffic of one layout.

What does not depend on the data is arithmetic. For the rest, an engine makes one micro-batch's forward and backward
passes on fake tensors, as rank zero of a fake process group.
"""

import copy
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, closing, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from runner.config.schema import Config, TrainSection
from runner.config.strategies import traits_of
from runner.data.batch import Batch, SyncedBatch
from runner.data.nested import tensors_in
from runner.distributed.build import build_engine
from runner.distributed.engine import Engine
from runner.distributed.objective import ALL, Objective
from runner.distributed.observer import Observer
from runner.distributed.sharding.zero_settings import engine_settings
from runner.distributed.world import Axis, World
from runner.optim.optimizers import Optimizers, parameters_of
from runner.optim.stepping import GradGuard
from runner.runtime.errors import InputError
from runner.setup.loaders import Loaders
from runner.setup.objects import UserObjects
from runner.tasks.task import forbid_global_loss_calls, members_of
from runner.tools.plan.as_on_gpu import as_on_gpu
from runner.tools.plan.layouts import OneOfMany, splits_of
from runner.tools.plan.ledger import Kind, Ledger
from runner.trainer.stages import Stages

_BATCHES_SEEN = 8  # of which the largest micro-batch is traced
_CPU = torch.device("cpu")


class Sizes(NamedTuple):
    """The sizes of the whole model, in bytes."""

    weights: int
    trainable: int
    saved: int  # of the weights and buffers, in a checkpoint
    state: int  # of the optimizers


class Share(NamedTuple):
    """Some of the weights, as one process has them before a strategy shards them."""

    sizes: Sizes
    replicas: int  # the processes that have the same
    shard_size: int  # those of them that share one copy, if it is sharded


class Estimate(NamedTuple):
    """What each process needs."""

    memory: Counter[Kind]  # bytes on its device, at the peak of a step
    sent: float  # bytes, in a step
    rounds: int  # its micro-batches in a step
    untraced: str | None  # why there is only the arithmetic, which knows no activations


class _BackwardDone(Exception):
    """Ends a trace, since the rest of the update would need the gradients' values."""


class _StopAfterBackward(Observer):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def gradients_ready(self, loss_scale: Tensor | None) -> None:
        self._ledger.end_backward()
        raise _BackwardDone


def _build_optimizers(task: nn.Module, config: Config) -> dict[str, Optimizer]:
    """Build the task's optimizers, and freeze what is frozen for good.

    What is frozen only for a while is trained at the run's peak, so it counts as trainable.
    """
    optimizers = Optimizers(task, config.optimizer, config.optimizers, None).by_name
    Stages(task, config.train.freeze, can_join=False)
    return optimizers


def sizes_of(task: nn.Module, config: Config) -> Sizes:
    """Return the sizes of a task that was built `without_weights`."""
    ledger = Ledger()
    task = ledger.fake_copy(task)
    with ledger:
        optimizers = _build_optimizers(task, config)
        state = sum(_state_bytes(optimizer) for optimizer in optimizers.values())
    weights = _bytes_of(task.parameters())
    trainable = _bytes_of(parameter for parameter in task.parameters() if parameter.requires_grad)
    saved_weights = weights if members_of(task).save_frozen else trainable
    return Sizes(weights, trainable, saved_weights + _bytes_of(task.buffers()), state)


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _state_bytes(optimizer: Optimizer) -> int:
    """Step an optimizer on its fake weights, and return the bytes of the state that it keeps."""
    parameters = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    with suppress(Exception):  # one that reads a value stops there, as a rule after it has made its state
        optimizer.step()

    state_bytes = 0
    covered_bytes = 0  # of the parameters that have got state
    for parameter in parameters:
        size = _bytes_of(tensors_in(optimizer.state.get(parameter, {})))
        if size:
            state_bytes += size
            covered_bytes += parameter.nbytes
    # If the step stopped early, the other parameters would get state in the same proportion.
    return state_bytes * _bytes_of(parameters) // max(covered_bytes, 1)


def shares_of(task: nn.Module, sizes: Sizes, train: TrainSection, processes: int) -> list[Share]:
    """Return what one process has of a task that was built `without_weights`: its experts, and all the rest."""
    world = OneOfMany(processes, train.parallel)
    splits = splits_of(task, world)
    shard_size = min(train.shard_size or processes, world.replicas.size)
    if not splits:
        return [Share(sizes, world.replicas.size, shard_size)]

    weights = Counter[bool]()  # by whether they are experts
    trainable = Counter[bool]()
    for name, parameter in task.named_parameters():
        split = splits.get(name)
        are_experts = split is not None and split.axis is world.expert
        size = parameter.nbytes // (split.pieces.number if split else 1)
        weights[are_experts] += size
        trainable[are_experts] += size if parameter.requires_grad else 0
    to_trainable = sizes.trainable / max(1, _bytes_of(weight for weight in task.parameters() if weight.requires_grad))
    shares = []
    for are_experts, size in weights.items():
        trained = int(trainable[are_experts] * to_trainable)  # less what the config freezes
        own = Sizes(size, trained, saved=0, state=sizes.state * trained // max(1, sizes.trainable))
        spread = world.expert.size if are_experts else 1
        shares.append(Share(own, world.replicas.size // spread, shard_size // spread))
    return shares


def arithmetic(shares: list[Share], train: TrainSection) -> Counter[Kind]:
    """Return the memory that does not depend on the data."""
    return sum((_memory_of(share, train) for share in shares), Counter[Kind]())


def _memory_of(share: Share, train: TrainSection) -> Counter[Kind]:
    sizes, processes, shard_size = share
    traits = traits_of(train.strategy)
    group = shard_size if traits.shards_optimizer else 1
    weights_group = group if traits.shards_weights else 1
    memory = Counter[Kind]()
    if train.offload != "all":
        memory[Kind.WEIGHTS] = sizes.weights // weights_group
    if train.exact:  # the sums are in fp64. A sharded optimizer gets its share of them apart, in the weights' type
        sums = 2 * sizes.trainable // (processes if traits.shards_gradients else 1)
        memory[Kind.GRADIENTS] = sums + (sizes.trainable // group if traits.shards_optimizer else 0)
    elif not traits.shards_gradients:
        memory[Kind.GRADIENTS] = sizes.trainable
    elif _is_zero_1_or_2(train):  # which keeps a second copy of its share
        memory[Kind.GRADIENTS] = 2 * sizes.trainable // group
    else:
        memory[Kind.GRADIENTS] = sizes.trainable // group
    if train.offload == "none":
        stepped_copy = sizes.trainable if _is_zero_1_or_2(train) else 0
        memory[Kind.OPTIMIZER] = (sizes.state + stepped_copy) // group
    if train.ema_decay:
        memory[Kind.AVERAGE] = sizes.trainable // weights_group
    return memory


def _bytes_sent(share: Share, train: TrainSection, rounds: int) -> float:
    """Return the weights and gradients that a process sends in a step. A gather or a scatter sends (N - 1) / N."""
    sizes, processes, group = share
    traits = traits_of(train.strategy)
    scatter = sizes.trainable * (1 - 1 / processes)  # of all gradients. An all-reduce is twice that
    if traits.shards_weights:
        within_group = 1 - 1 / group
        is_halved = train.precision in ("bf16", "fp16", "fp8") and not train.exact
        gathered = sizes.weights / 2 if is_halved else sizes.weights
        weights = 2 * rounds * within_group * gathered  # for each forward and each backward pass
        gradients = sizes.trainable * (rounds * within_group + 2 * (1 - group / processes) / group)
    else:
        weights = scatter if traits.shards_optimizer else 0
        gradients = 2 * scatter * (rounds if traits.shards_gradients else 1)
    if train.exact:  # each round's gradients or else their fp64 sum, and then the gathered result
        sent_copies = rounds if traits.shards_gradients else min(rounds, 2)
        gradients = (sent_copies + 1) * scatter
    return weights + gradients


def _is_zero_1_or_2(train: TrainSection) -> bool:
    """Return whether DeepSpeed holds the gradients beside whole weights, so that a trace cannot see them."""
    traits = traits_of(train.strategy)
    return traits.uses_deepspeed and not traits.shards_weights


def _reduces_in_each_pass(train: TrainSection) -> bool:
    """Return whether DeepSpeed shards gradients as they come, beside whole weights."""
    return _is_zero_1_or_2(train) and traits_of(train.strategy).shards_gradients


def estimate(objects: UserObjects, sizes: Sizes, config: Config, processes: int) -> Estimate:
    """Return what each process needs for a config. The task must have been built `without_weights`."""
    train = config.train
    world = OneOfMany(processes, train.parallel, train.exact)
    batch = _largest_micro_batch(objects, config, world)
    shares = shares_of(objects.task, sizes, train, processes)
    memory = arithmetic(shares, train)
    sent = sum(_bytes_sent(share, train, batch.rounds) for share in shares)
    try:
        weights, traced, activations_sent = _trace(objects.task, batch, config, world)
    except InputError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return Estimate(memory, sent, batch.rounds, untraced=f"{type(error).__name__}: {first_line}")

    # Both the arithmetic and the trace have counted the gradients.
    if _is_zero_1_or_2(train):
        del traced[Kind.GRADIENTS]
    else:
        del memory[Kind.GRADIENTS]
    if _reduces_in_each_pass(train) or (train.exact and _is_zero_1_or_2(train)):
        # The optimizer's copy of the gradients grows only as the activations are freed.
        traced[Kind.ACTIVATIONS] -= min(traced[Kind.ACTIVATIONS], sizes.trainable // processes)
    memory[Kind.WEIGHTS] = 0 if train.offload == "all" else weights
    return Estimate(memory + traced, sent + batch.rounds * activations_sent, batch.rounds, untraced=None)


def _deepspeed_buffers(task: nn.Module, train: TrainSection) -> int:
    """Return the bytes of two buckets of gradients, and of the small weights that stage 3 keeps gathered."""
    traits = traits_of(train.strategy)
    if train.exact or not traits.uses_deepspeed:
        return 0
    zero = engine_settings(train, _CPU, task)["zero_optimization"]
    most_kept = zero.get("stage3_param_persistence_threshold", 0) if traits.shards_weights else 0
    kept = _bytes_of(parameter for parameter in task.parameters() if parameter.numel() <= most_kept)
    return kept + 2 * int(zero["reduce_bucket_size"]) * torch.float32.itemsize


def _largest_micro_batch(objects: UserObjects, config: Config, world: World) -> Batch:
    """Return the largest micro-batch at the start of the data, in a copy of its batch that holds no other."""
    data_config = config.data.model_copy(update={"workers": 0})
    loader = Loaders(data_config, config.seed, objects, world).training()
    seen = []
    with closing(loader.one_epoch()) as batches:
        for batch in itertools.islice(batches, _BATCHES_SEEN):
            for micro in batch.micro_batches:
                seen.append((batch, micro))
    if not seen:
        raise InputError("data.train begins with no micro-batch that has any weight, so there is nothing to trace.")
    batch, micro = max(seen, key=lambda pair: _bytes_of(tensors_in(pair[1].data)))
    return dataclasses.replace(batch, micro_batches=[dataclasses.replace(micro, round=0)])


def _trace(task: nn.Module, batch: Batch, config: Config, world: World) -> tuple[int, Counter[Kind], float]:
    """Return the bytes of rank zero's weights, the peak of what a step adds, and the activations that a pass sends."""
    if members_of(task).update:
        raise NotImplementedError("the task has an update of its own")
    train = config.train
    micro = batch.micro_batches[0]
    ledger = Ledger()
    task = ledger.fake_copy(task).train()
    _hold_deepspeed_buffers(ledger, task, train)

    with ledger, ExitStack() as undo:
        engine = _stand_in_engine(task, config, world, undo)
        engine.observers.append(_StopAfterBackward(ledger))
        weights = _bytes_of(_local_part(tensor) for tensor in (*task.parameters(), *task.buffers()))
        one_round = SyncedBatch(dataclasses.replace(batch, rounds=1), micro.weight, any_idle=False, main_is_busy=True)
        objective = _objective(task, config)
        device_rules = nullcontext() if train.device == "cpu" else as_on_gpu()
        with ledger.recording(), device_rules, suppress(_BackwardDone):
            engine.update(one_round, objective)

    keeps_buckets = world.replicas.size > 1 and not traits_of(train.strategy).shards_weights
    peak = ledger.peak(accumulates=batch.rounds > 1 or keeps_buckets)
    peak[Kind.ACTIVATIONS] += _bytes_of(tensors_in(micro.data))
    parallel = train.parallel
    summed = 2 * ledger.bytes_summed * (1 - 1 / parallel.tensor)
    return weights, peak, summed + ledger.bytes_exchanged * (1 - 1 / max(parallel.context, parallel.expert))


def _hold_deepspeed_buffers(ledger: Ledger, task: nn.Module, train: TrainSection) -> None:
    """Add DeepSpeed's buffers to the ledger, from the point in the step at which it would allocate them."""
    size = _deepspeed_buffers(task, train)
    if _reduces_in_each_pass(train):  # it has its buckets only from the first gradient of each pass on
        trainable = [parameter for parameter in task.parameters() if parameter.requires_grad]
        torch.autograd.graph.register_multi_grad_hook(trainable, lambda _: ledger.hold(size), mode="any")
    else:
        ledger.hold(size)


def _local_part(tensor: Tensor) -> Tensor:
    """Return this process's shard of a tensor, or all of one that is not sharded."""
    if isinstance(tensor, DTensor):
        return tensor.to_local()
    return tensor.detach()


def _objective(task: nn.Module, config: Config) -> Objective:
    """Return the objective of a traced step."""
    guard = GradGuard(config.train, config.guard, _CPU)
    global_loss = members_of(task).global_loss
    if global_loss:  # of this micro-batch alone, so its own memory is left out

        def forward(data: Any) -> Any:
            with forbid_global_loss_calls(task):
                return task(data)

        return Objective(forward, ALL, guard, seed=0, to_loss=lambda _, outputs: global_loss(outputs))
    return Objective(task, ALL, guard, seed=0)


def _stand_in_engine(task: nn.Module, config: Config, world: World, undo: ExitStack) -> Engine:
    """Return an engine that runs on fake tensors, as DDP's reducer and DeepSpeed do not.

    FSDP stands in for any strategy that shards weights, and one process for the others.
    """
    shards_weights = traits_of(config.train.strategy).shards_weights
    changes = {
        "strategy": "fsdp" if shards_weights else "ddp",
        "compile": False,
        "offload": "none",
        "sync_batchnorm": False,
    }
    train = config.train.model_copy(update=changes)
    if not shards_weights and not train.exact:
        world = copy.copy(world)
        world.replicas = Axis(0, 1)
    return build_engine(task, _build_optimizers(task, config), train, world, undo)
