"""Buffers under `train.exact`. Every micro-batch finds them as the update began, wherever it runs."""

from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.distributed.model.batch_norm import Change, RunningStatistics, StatisticsSnapshot
from runner.distributed.model.buffers import BufferSnapshot, SharedBuffers
from runner.distributed.world import World

_MOST_MICRO_BATCHES = 2**16  # of a batch


class _OrderedStatistics(RunningStatistics):
    """Adds up the micro-batches' changes to BatchNorm's statistics, to the same bits on any number of processes.

    A micro-batch's index is here its place in the batch: its round's number times the process count, plus the rank.
    """

    def _changes(self) -> list[Change]:
        start, *later = self._snapshots
        return [(start, after) for after in later]

    def _total(self, terms: dict[int, Tensor], like: Tensor) -> Tensor:
        # Adding and taking away a number that is far larger rounds each term to a grid, on which all sums are exact.
        own = torch.stack([torch.zeros_like(like), *terms.values()])
        large = own.abs().amax(0)
        self._world.data.all_reduce(large, dist.ReduceOp.MAX)
        large *= 2 * _MOST_MICRO_BATCHES
        total = (own + large - large).sum(0)
        self._world.data.all_reduce(total)
        return total

    def _written(self) -> StatisticsSnapshot:
        return self._snapshots[1]  # after the first micro-batch


class ExactBuffers(SharedBuffers):
    """Gives the buffers values that do not depend on the number of processes.

    BatchNorm's statistics count every micro-batch, in order. Any other buffer keeps what the first did to it.
    """

    _statistics_class = _OrderedStatistics

    def __init__(self, task: nn.Module, world: World) -> None:
        super().__init__(task, world)
        self._before: BufferSnapshot | None = None  # the update
        self._after_first: BufferSnapshot | None = None  # of this process's micro-batches
        self._place = 0  # of the current micro-batch, in the batch

    def begin_update(self) -> BufferSnapshot | None:
        self._before = super().begin_update()
        self._after_first = None
        return self._before

    def begin_micro_batch(self, round_number: int) -> None:
        self._place = round_number * self._world.data.size + self._world.data.rank

    def end_micro_batch(self, index: int, counts: bool) -> None:
        super().end_micro_batch(self._place, counts)
        if counts and self._after_first is None:
            self._after_first = self.snapshot()
        if self._before:
            self._before.restore()

    def around_evaluation(self) -> AbstractContextManager[None]:
        return self.preserved()

    def combine(self, rounds: int) -> None:
        if self._after_first:
            self._after_first.restore()
        self._before = None
        self._after_first = None
        super().combine(rounds)
