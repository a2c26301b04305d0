"""Validation and test, in which every sample counts once, by its weight, on any process count."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from runner.data.batch import Batch, MicroBatch, SyncedBatch
from runner.data.loader import Loader
from runner.distributed.engine import Engine
from runner.distributed.global_loss import GlobalLoss
from runner.distributed.objective import Forward
from runner.distributed.world import World
from runner.runtime.clock import Clock
from runner.runtime.seeds import Purpose, derive, mix, seed_host_and_device
from runner.tasks.cross_entropy import as_means_over_labels, call_counting_labels
from runner.tasks.outputs import Term, read_output, terms_of
from runner.tasks.task import forbid_global_loss_calls, members_of
from runner.trainer.metrics.means import Means, ReadTerm, pooled, read_terms
from runner.trainer.metrics.whole_set import WholeSetMetrics
from runner.trainer.sync import AgreedError, StepSync
from runner.trainer.task_hooks import TaskHooks
from runner.trainer.task_settings import TrainEvalModes

_MOST_PENDING_TERMS = 4096  # that stay on the device before they are read


class Evaluator:
    """Runs the task in eval mode: over validation and test sets, or in a function of the user's."""

    def __init__(
        self,
        engine: Engine,
        modes: TrainEvalModes,
        sync: StepSync,
        world: World,
        clock: Clock,
        seed: int,
        hooks: TaskHooks,
    ) -> None:
        self._engine = engine
        self._task = engine.model.task
        self._modes = modes
        self._sync = sync
        self._world = world
        self._clock = clock
        self._seed = derive(seed, Purpose.EVALUATION)
        self._hooks = hooks
        self._whole_set_metrics = WholeSetMetrics(self._task, world)
        members = members_of(self._task)
        self._global_loss = members.global_loss
        self._counts_labels = not (members.states_denominator or members.global_loss)

    def measure(self, split: str, loaders: dict[str, Loader]) -> dict[str, float]:
        """Return metrics such as `val/loss`. Collective, and it raises `Interrupted` if a stop request comes in.

        Named sets give `val/<set>/loss` each, and `val/loss` over all their samples.
        """
        if not loaders:
            return {}
        overall = Means()
        by_set: dict[str, float] = {}
        with self._clock.during("validation"), self.stage(split) as metrics:
            for number, (name, loader) in enumerate(loaders.items()):
                means, whole_set_values = self._measure_set(loader, number if len(loaders) > 1 else None)
                overall.merge(means)
                prefix = f"{split}/{name}/" if name else f"{split}/"
                for key, value in (means.values() | whole_set_values).items():
                    by_set[prefix + key] = value
            metrics.update({f"{split}/{key}": value for key, value in overall.values().items()})
            metrics.update(by_set)
        return metrics

    def infer(self, function: Forward, data: Any) -> Any:
        """Return `function(data)`, with the task set up as for validation."""
        with self._modes.evaluating(), self._engine.inference():
            return self._engine.infer(function, data)

    def try_test(self, batch: Batch) -> None:
        """Raise if the task gives no loss for the first micro-batch. Every process must have the same one."""
        errors = []

        def attempt(data: Any) -> None:
            try:
                read_output(self._loss_of(data))
            except Exception as error:  # sharded weights must be put back first
                errors.append(error)

        one_round = SyncedBatch(replace(batch, rounds=1), weight=1, any_idle=False, main_is_busy=True)
        with self._modes.evaluating(), self._hooks.trying("test"):
            self._engine.dry_run(one_round, attempt)
        if errors:
            raise errors[0]

    # The pieces of an evaluation, which a prediction uses too

    @contextmanager
    def stage(self, split: str) -> Iterator[dict[str, float]]:
        """Put the task in eval mode, without gradients, for a `with` block. Gives the dict for the split's metrics."""
        metrics: dict[str, float] = {}
        with self._modes.evaluating(), self._hooks.during(split, metrics), self._engine.inference():
            yield metrics

    def synced(
        self, batches: Iterator[Batch], set_number: int | None = None, group_size: int = 1
    ) -> Iterator[SyncedBatch]:
        """Yield the batches, ready to run. Collective, and it raises `Interrupted` if a stop request comes in."""
        for number, local in enumerate(batches):
            self._clock.beat()
            batch = self._sync.sync_batch(local)
            if self._hooks.is_state_whole:
                self._sync.raise_if_interrupted()
            with self._hooks.batch(set_number, number, group_size):
                yield batch

    def run(self, batch: SyncedBatch, function: Forward) -> Iterator[tuple[MicroBatch, Any]]:
        """Yield each of this process's micro-batches, with what `function` gives for it. Call it within `stage`."""
        return self._engine.evaluate(batch, function, lambda micro: mix(self._seed, micro.position))

    def _measure_set(self, loader: Loader, set_number: int | None) -> tuple[Means, dict[str, float]]:
        """Return the means of what the task gives for one set, and the values of its torchmetrics."""
        on_host: list[ReadTerm] = []
        on_device: list[Term] = []
        self._whole_set_metrics.reset()
        with closing(loader.one_epoch()) as batches:
            for batch in self.synced(batches, set_number, loader.sampler.group_size):
                for micro, outputs in self._outputs(batch, loader):
                    self._whole_set_metrics.update(micro.index, outputs)
                    on_device += terms_of(outputs, micro.weight)
                self._whole_set_metrics.end_batch()
                if len(on_device) > _MOST_PENDING_TERMS:
                    on_host += read_terms(on_device)
                    on_device = []
        on_host += read_terms(on_device)

        means = Means()
        if self._world.exact:
            means.add(*pooled([on_host], self._world))
        else:
            means.add(on_host)
            means = means.over(self._world)
        if "loss" not in means.values():
            raise AgreedError(f"The task's weight() is 0 for all of {loader.sampler.name}. Give it some labels.")
        return means, self._whole_set_metrics.compute()

    def _outputs(self, batch: SyncedBatch, loader: Loader) -> Iterator[tuple[MicroBatch, dict[str, Any]]]:
        """Yield the loss and metrics of each micro-batch, or under a global loss those of the batch, on rank zero."""
        if self._counts_labels:
            yield from self.run(batch, self._loss_over_labels)
        # How ready-made batches are grouped follows the process count, so a global loss sees each of those alone.
        elif not self._global_loss or loader.sampler.yields == "batches":
            for micro, output in self.run(batch, self._loss_of):
                yield micro, read_output(output)
        elif batch.weight:
            global_loss = GlobalLoss(self._task, self._global_loss, self._engine, self._world)
            with forbid_global_loss_calls(self._task):
                joined = global_loss.join(list(self.run(batch, self._task)))
            seed_host_and_device(mix(self._seed, batch.local.cursor.offset), self._world.device)
            outputs = read_output(self._engine.infer(self._global_loss, joined.outputs))
            if self._world.is_main:
                yield MicroBatch(index=0, position=0, data=None, weight=batch.weight, round=0), outputs

    def _loss_over_labels(self, data: Any) -> dict[str, Any]:
        """Return the task's outputs for one micro-batch, so that a cross-entropy becomes a mean over the whole set."""
        micro = self._engine.current
        samples = micro.weight if micro else 1
        output, counts = call_counting_labels(self._task, data, samples)
        return as_means_over_labels(read_output(output), counts, samples)

    def _loss_of(self, data: Any) -> Any:
        """Return the task's loss and metrics for one micro-batch on its own."""
        if not self._global_loss:
            return self._task(data)
        with forbid_global_loss_calls(self._task):
            outputs = self._task(data)
        return self._global_loss(outputs)
