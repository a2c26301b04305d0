"""Validation and test, in which every sample counts once, by its weight, on any process count."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import nn

from runner.data.batch import Batch, MicroBatch, SyncedBatch
from runner.data.loader import Loader
from runner.distributed.global_loss import GlobalLoss
from runner.distributed.strategy import Forward, Strategy
from runner.distributed.world import World
from runner.runtime.clock import Clock
from runner.runtime.seeds import Purpose, derive, mix, seed_host_and_device
from runner.tasks.outputs import read_output, terms_of
from runner.tasks.task import forbid_global_loss_calls, members_of
from runner.trainer.metrics.means import Means, pooled, read_terms
from runner.trainer.metrics.whole_set import WholeSetMetrics
from runner.trainer.sync import AgreedError, StepSync
from runner.trainer.task_settings import TrainEvalModes, attributes_restored

_PENDING_TERMS = 4096


class EvaluationHooks:
    """Told of each validation, test and prediction. These do nothing."""

    def during(self, split: str, metrics: dict[str, float]) -> AbstractContextManager[None]:
        """Around all sets of a split. At its end `metrics` is whole, and more may be added."""
        return nullcontext()

    def trying(self, split: str) -> AbstractContextManager[None]:
        """Around a call that only tries that split's data."""
        return nullcontext()

    def batch(self, set_number: int | None, number: int) -> AbstractContextManager[None]:
        """Around each batch. A single set has no number."""
        return nullcontext()

    def close(self) -> None:
        """Let go of the task."""


class Evaluator:
    """Runs the task in eval mode: over validation and test sets, or in a function of the user's."""

    def __init__(
        self,
        task: nn.Module,
        strategy: Strategy,
        modes: TrainEvalModes,
        sync: StepSync,
        world: World,
        clock: Clock,
        seed: int,
        hooks: EvaluationHooks,
    ) -> None:
        self._hooks = hooks
        self._strategy, self._modes, self._sync, self._world, self._clock = strategy, modes, sync, world, clock
        self._whole_set, self._seed = WholeSetMetrics(task, world), derive(seed, Purpose.EVALUATION)
        self._task, self._global_loss = task, members_of(task).global_loss

    def infer(self, function: Forward, data: Any) -> Any:
        """`function(data)`, with the task set up as for validation."""
        with self._modes.evaluating(), self._strategy.inference():
            return self._strategy.infer(function, data)

    @contextmanager
    def stage(self, split: str) -> Iterator[dict[str, float]]:
        """Within it, the task is in eval mode with no gradients. It gives the dict for the split's metrics."""
        metrics: dict[str, float] = {}
        with self._modes.evaluating(), self._hooks.during(split, metrics), self._strategy.inference():
            yield metrics

    def synced(self, batches: Iterator[Batch], set_number: int | None = None) -> Iterator[SyncedBatch]:
        """Collective, and it raises `Interrupted` if a stop request comes in."""
        for number, own in enumerate(batches):
            self._clock.beat()
            batch = self._sync.sync_batch(own)
            self._sync.raise_if_interrupted()
            with self._hooks.batch(set_number, number):
                yield batch

    def try_test(self, batch: Batch) -> None:
        """Raise if the task gives no loss for the first micro-batch. Every process must have the same one."""
        errors = []

        def attempt(data: Any) -> None:
            try:
                with attributes_restored(self._task):
                    read_output(self._loss_of(data))
            except Exception as error:  # sharded weights must be put back first
                errors.append(error)

        with self._modes.evaluating(), self._hooks.trying("test"):
            self._strategy.dry_run(SyncedBatch(replace(batch, rounds=1), 1, False, True), attempt)
        if errors:
            raise errors[0]

    def measure(self, split: str, loaders: dict[str, Loader]) -> dict[str, float]:
        """Metrics such as `val/loss`. Collective, and it raises `Interrupted` if a stop request comes in.

        Named sets give `val/<set>/loss` each, and `val/loss` over all their samples.
        """
        if not loaders:
            return {}
        by_set, overall = dict[str, float](), Means()
        with self._clock.during("validation"), self.stage(split) as metrics:
            for number, (name, loader) in enumerate(loaders.items()):
                means, whole_set = self._measure(loader, number if len(loaders) > 1 else None)
                overall.merge(means)
                prefix = f"{split}/{name}/" if name else f"{split}/"
                by_set |= {prefix + key: value for key, value in (means.values() | whole_set).items()}
            metrics |= {f"{split}/{key}": value for key, value in overall.values().items()} | by_set
        return metrics

    def _loss_of(self, data: Any) -> Any:
        """The task's loss and metrics for one micro-batch on its own."""
        if not self._global_loss:
            return self._task(data)
        with forbid_global_loss_calls(self._task):
            outputs = self._task(data)
        return self._global_loss(outputs)

    def _outputs(self, batch: SyncedBatch, loader: Loader) -> Iterator[tuple[MicroBatch, dict[str, Any]]]:
        """Ready-made batches are grouped by the process count, so a global loss sees each of those alone."""
        if not self._global_loss or loader.sampler.yields == "batches":
            yield from ((micro, read_output(each)) for micro, each in self.run(batch, self._loss_of))
        elif batch.weight:
            joiner = GlobalLoss(self._task, self._global_loss, self._strategy, self._world)
            with forbid_global_loss_calls(self._task):
                joined = joiner.join(list(self.run(batch, self._task)))
            seed_host_and_device(mix(self._seed, batch.local.cursor.offset), self._world.device)
            outputs = read_output(self._strategy.infer(self._global_loss, joined.outputs))
            if self._world.is_main:
                yield MicroBatch(0, 0, None, batch.weight, 0), outputs

    def run(self, batch: SyncedBatch, function: Forward) -> Iterator[tuple[MicroBatch, Any]]:
        """Each of this process's micro-batches, with what `function` gives for it. Within `stage` only."""
        return self._strategy.evaluate(batch, function, lambda micro: mix(self._seed, micro.position))

    def _measure(self, loader: Loader, set_number: int | None) -> tuple[Means, dict[str, float]]:
        means, read, pending = Means(), [], []
        self._whole_set.reset()
        with closing(loader.one_epoch()) as batches:
            for batch in self.synced(batches, set_number):
                for micro, outputs in self._outputs(batch, loader):
                    self._whole_set.update(micro.index, outputs)
                    pending += terms_of(outputs, micro.weight)
                self._whole_set.end_batch()
                if len(pending) > _PENDING_TERMS:
                    read += read_terms(pending)
                    pending = []
        read += read_terms(pending)
        if self._world.exact:
            means.add(*pooled([read], self._world))
        else:
            means.add(read)
            means = means.over(self._world)
        if "loss" not in means.values():
            raise AgreedError(f"The task's weight() is 0 for all of {loader.sampler.name}. Give it some labels.")
        return means, self._whole_set.compute()
