"""Finds a loss that depends on how a batch is cut, where the cut has been left to the process count."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.data.batch import MicroBatch, SyncedBatch
from runner.data.nested import copied, moved
from runner.distributed.engine import Engine
from runner.distributed.objective import Objective
from runner.distributed.observer import Observer
from runner.distributed.world import World
from runner.runtime.errors import InputError
from runner.runtime.events import Callback
from runner.runtime.seeds import mix, seed_host_and_device
from runner.runtime.torch_internals import BatchNorm, DispatchMode
from runner.tasks.cross_entropy import call_counting_labels
from runner.tasks.outputs import read_output
from runner.trainer.run import Run

# How far the whole and its parts may be apart, as a share of the loss.
_FP32_TOLERANCE = 2e-5
_TF32_TOLERANCE = 2e-3
_HALF_TOLERANCE = 1e-2
_LEAST_GAP = 1e-6
_SUM_TOLERANCE = 1e-2
# A loss that is still random is tried with several seeds, and its mean gap must be this many times the gaps' spread.
_SEEDS = 6
_SPREADS = 4


class _Way(NamedTuple):
    """How the task is called. Not every task runs without gradients, or without autocast."""

    autocast: bool
    gradients: bool


class _Comparison(NamedTuple):
    """The loss of some samples together, and the weighted mean of the losses of their two parts."""

    whole: float
    parts: float
    allowed_gap: float


class LossCheck(Callback, Observer):
    """Refuses BatchNorm, and tries the loss on the few samples that the loader adds to some batches.

    It changes no result. Attach it only where the micro-batch size is the default.

    Args:
        engine: Runs the task.
        world: The processes.
        precision: The run's.
    """

    def __init__(self, engine: Engine, world: World, precision: str) -> None:
        self._engine = engine
        self._world = world
        self._precision = precision
        self._has_looked = False
        self._micro_batch_size: int | None = None

    def before_run(self, run: Run) -> None:
        self._micro_batch_size = run.config.data.fixed_micro_batch_size
        self._engine.observers.append(self)

    def update_begins(self, batch: SyncedBatch, objective: Objective) -> None:
        is_first = batch.micro_batch_count > 1 and not self._has_looked  # its trial may not have been readable
        if not (batch.has_trial or is_first):
            return
        self._has_looked = True
        task = self._engine.model.task
        layers = {name: module for name, module in task.named_modules() if _uses_batch_statistics(module)}
        for name, layer in layers.items():
            if not isinstance(layer, nn.SyncBatchNorm):
                raise InputError(
                    f"The BatchNorm {name} sees one micro-batch at a time, whose size is left to the process count. "
                    f"{self._size_advice(batch)} On GPUs, train.sync_batchnorm=true lets it see the whole batch."
                )
        if (
            batch.has_trial and not layers and objective.to_loss is None
        ):  # else the loss has been made to see the whole batch
            self._try_loss(batch, objective)

    def _size_advice(self, batch: SyncedBatch) -> str:
        return (
            f"Set data.micro_batch_size={self._micro_batch_size} for this cut on any number of processes, or "
            f"{batch.local.samples} to keep each batch whole."
        )

    def _try_loss(self, batch: SyncedBatch, objective: Objective) -> None:
        """Raise if the loss of rank zero's trial samples is not the weighted mean of their parts'. Collective."""
        trial = self._world.broadcast(batch.local.trial)
        ways = [_Way(autocast=True, gradients=False)]
        if not self._engine.sharding.shards_weights:
            ways = [_Way(autocast=False, gradients=False), *ways, _Way(autocast=True, gradients=True)]
        for way in ways:
            first = self._compare(trial, objective, way, seed=0)
            if first is not None:
                break
        if first is None or abs(first.whole - first.parts) <= first.allowed_gap:
            return

        others = [self._compare(trial, objective, way, seed) for seed in range(1, _SEEDS)]
        gaps = [each.whole - each.parts for each in (first, *others) if each is not None]
        if abs(statistics.mean(gaps)) <= first.allowed_gap + _SPREADS * statistics.pstdev(gaps):
            return
        found = (
            f"The task's loss is not a mean over samples: it is {first.whole:.6g} for some together, and "
            f"{first.parts:.6g} for them in two micro-batches. So the model would follow the process count."
        )
        if math.isclose(first.whole, 2 * first.parts, rel_tol=_SUM_TOLERANCE):
            advice = "It looks like a sum, and micro-batches are averaged. Divide it by their number of samples."
        else:
            advice = (
                "If it is a mean over something else, such as tokens, return their count from weight(batch). If it "
                "compares samples, use global_loss. If it counts padding, leave that out."
            )
        raise InputError(f"{found} {advice} Else: {self._size_advice(batch)}")

    def _compare(self, trial: Sequence[MicroBatch], objective: Objective, way: _Way, seed: int) -> _Comparison | None:
        """Return rank zero's comparison, or None if the task gives no finite loss for these samples. Collective."""
        losses: list[Tensor] = []
        weights: list[float] = []

        def measure(micro: MicroBatch, _: None) -> None:
            with suppress(Exception), self._called(way):  # not every task takes a batch of any size
                loss, weight = self._loss_and_weight(micro, objective, seed)
                losses.append(loss)
                weights.append(weight)

        for micro in trial:
            self._engine.try_out(partial(measure, micro), None)
        comparison = None
        values = [float(loss) for loss in losses]
        if len(values) == len(trial) and all(weights) and all(map(math.isfinite, values)):
            parts = statistics.fmean(values[1:], weights[1:])
            allowed_gap = self._tolerance(way, losses[0].dtype) * max(map(abs, values)) + _LEAST_GAP
            comparison = _Comparison(values[0], parts, allowed_gap)
        return self._world.broadcast(comparison)

    @contextmanager
    def _called(self, way: _Way) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(way.gradients))
            if not way.autocast:
                stack.enter_context(torch.autocast(self._world.device.type, enabled=False))
            stack.enter_context(_NoRandomness())  # type: ignore[no-untyped-call]
            yield

    def _loss_and_weight(self, micro: MicroBatch, objective: Objective, seed: int) -> tuple[Tensor, float]:
        """Return a micro-batch's loss, and the weight that training would give it."""
        data = moved(copied(micro.data), self._world.device)
        seed_host_and_device(mix(objective.seed, seed), self._world.device)
        if self._engine.counts_labels(objective):
            output, counts = call_counting_labels(objective.function, data, micro.weight)
        else:
            output = objective.function(data)
            counts = None
        return read_output(output)["loss"].detach(), float(counts.denominator) if counts else micro.weight

    def _tolerance(self, way: _Way, dtype: torch.dtype) -> float:
        if dtype.itemsize == 2 or (way.autocast and self._engine.model.root.dtype):
            return _HALF_TOLERANCE
        return _FP32_TOLERANCE if self._precision != "tf32" else _TF32_TOLERANCE


def _uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and (module.training or module.running_mean is None)


class _NoRandomness(DispatchMode):
    """Gives every sample the same draws, so that dropout and noise do not hide or mimic a gap. Nothing is dropped."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = str(operator).split(".")[1].rstrip("_").removesuffix("_like")
        if name == "native_dropout":
            return args[0].clone(), torch.ones_like(result[1])
        if name in ("bernoulli", "exponential"):
            return result.fill_(1)
        if name in ("rand", "randn"):
            return result.fill_(0.5)
        if name == "uniform":
            low, high = _with_defaults(args[1:], (0, 1))
            return result.fill_(low + 0.6 * (high - low))
        if name == "normal":
            mean, spread = _with_defaults(args[1:] if result is args[0] else args, (0, 1))
            return result.zero_().add_(mean + 0.5 * spread)
        if name == "randint":
            bounds = [bound for bound in args if isinstance(bound, int)]
            return result.fill_((sum(bounds) - 1) // 2) if bounds else result
        if name == "multinomial":
            return args[0].topk(result.shape[-1]).indices
        if name == "randperm":
            return result.sort().values
        return result


def _with_defaults(arguments: Sequence[Any], defaults: Sequence[Any]) -> list[Any]:
    return [*arguments[: len(defaults)], *defaults[len(arguments) :]]
