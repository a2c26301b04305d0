"""Validation and test, in which every sample counts once, by its weight, on any process count."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from torch import nn

from runner.data.loader import Loader
from runner.distributed.strategy import Forward, Strategy
from runner.distributed.world import World
from runner.runtime.clock import Clock
from runner.runtime.seeds import Purpose, derive
from runner.tasks.outputs import terms_of
from runner.trainer.metrics.means import Means, pooled, read_terms
from runner.trainer.metrics.whole_set import WholeSetMetrics
from runner.trainer.sync import AgreedError, StepSync
from runner.trainer.task_settings import TrainEvalModes

_PENDING_TERMS = 4096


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
    ) -> None:
        self._strategy, self._modes, self._sync, self._world, self._clock = strategy, modes, sync, world, clock
        self._whole_set, self._seed = WholeSetMetrics(task, world), derive(seed, Purpose.EVALUATION)

    def infer(self, function: Forward, data: Any) -> Any:
        """`function(data)`, with the task set up as for validation."""
        with self._inference():
            return self._strategy.infer(function, data)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with self._modes.evaluating(), self._strategy.inference():
            yield

    def measure(self, split: str, loaders: dict[str, Loader]) -> dict[str, float]:
        """Metrics such as `val/loss`. Collective, and it raises `Interrupted` if a stop request comes in.

        Named sets give `val/<set>/loss` each, and `val/loss` over all their samples.
        """
        metrics, overall = dict[str, float](), Means()
        with self._clock.during("validation"), self._inference():
            for name, loader in loaders.items():
                means, whole_set = self._measure(loader)
                overall.merge(means)
                prefix = f"{split}/{name}/" if name else f"{split}/"
                metrics |= {prefix + key: value for key, value in (means.values() | whole_set).items()}
        return {f"{split}/{key}": value for key, value in overall.values().items()} | metrics

    def _measure(self, loader: Loader) -> tuple[Means, dict[str, float]]:
        means, read, pending = Means(), [], []
        self._whole_set.reset()
        with closing(loader.one_epoch()) as batches:
            for own in batches:
                self._clock.beat()
                batch = self._sync.sync_batch(own)
                self._sync.raise_if_interrupted()
                for micro, outputs in self._strategy.evaluate(batch, self._seed):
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
