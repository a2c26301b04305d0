"""Validation and test, in which every sample counts once, by its weight, on any process count."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from runner.backends.base import Backend
from runner.clock import Clock
from runner.data.feed import Feed
from runner.data.nested import copied
from runner.errors import InputError
from runner.metrics.means import Means, read_terms
from runner.metrics.outputs import read_output, terms_of
from runner.metrics.whole_set import WholeSetMetrics
from runner.seeds import Purpose, derive, seed_pass
from runner.training.agreement import Agreement
from runner.training.modes import Modes

_PENDING_TERMS = 4096


class Evaluator:
    def __init__(self, backend: Backend, modes: Modes, agreement: Agreement, clock: Clock) -> None:
        self._backend, self._modes, self._agreement, self._clock = backend, modes, agreement, clock
        self._whole_set = WholeSetMetrics(backend.task, backend.world)

    @contextmanager
    def inference(self) -> Iterator[None]:
        self._modes.eval()
        try:
            with torch.no_grad(), self._backend.buffers.preserved():
                yield
        finally:
            self._modes.train()

    def measure(self, split: str, feeds: dict[str, Feed]) -> dict[str, float]:
        """Metrics as `val/loss`. Named sets give `val/<set>/loss` each, and `val/loss` over all their samples."""
        metrics, overall = dict[str, float](), Means()
        with self._clock.during("validation"), self.inference():
            for name, feed in feeds.items():
                means, whole_set = self._measure(feed)
                overall.merge(means)
                prefix = f"{split}/{name}/" if name else f"{split}/"
                metrics |= {prefix + key: value for key, value in (means.values() | whole_set).items()}
        return {f"{split}/{key}": value for key, value in overall.values().items()} | metrics

    def _measure(self, feed: Feed) -> tuple[Means, dict[str, float]]:
        backend, local, pending = self._backend, Means(), []
        self._whole_set.reset()
        with closing(feed.one_pass()) as batches:
            for batch in batches:
                self._clock.beat()
                self._agreement.reach(batch)
                for micro, data in zip(batch.micro_batches, batch.inputs(backend.transfer), strict=True):
                    seed_pass(derive(backend.config.seed, Purpose.EVALUATION, micro.position), backend.world.device)
                    outputs = read_output(backend.forward(backend.task, data))
                    self._whole_set.update(outputs)
                    pending += terms_of(outputs, micro.weight)
                if backend.shards_weights and batch.weight:
                    for _ in range(batch.rounds - len(batch.micro_batches)):
                        backend.forward(backend.task, copied(batch.filler))
                if len(pending) > _PENDING_TERMS:
                    local.add(read_terms(pending))
                    pending = []
        local.add(read_terms(pending))
        means = local.over(backend.world)
        if "loss" not in means.values():
            raise InputError(f"The task's weight() is 0 for all of {feed.source.order.name}. Give it some labels.")
        return means, self._whole_set.compute()
