"""Buffers under `train.exact`. Every micro-batch finds them as the update began, wherever it runs."""

from contextlib import AbstractContextManager

from torch import Tensor, nn

from runner.distributed.model.batch_norm import Change, RunningStatistics, State
from runner.distributed.model.buffers import SharedBuffers, Snapshot
from runner.distributed.ordered_sum import OrderedSum
from runner.distributed.world import World


class _OrderedStatistics(RunningStatistics):
    """Its indices are places in the order of addition: a round's number times the process count, plus the rank."""

    def _changes(self) -> list[Change]:
        start, *later = self._states
        return [(start, each) for each in later]

    def _total(self, terms: dict[int, Tensor], like: Tensor, micro_batches: int) -> Tensor:
        total = OrderedSum(len(like), like.dtype, self._world)
        for place in range(self._world.data.rank, micro_batches, self._world.data.size):
            term = total.new_term()
            if place in terms:
                term[: len(like)] = terms[place]
            total.add(term)()
        whole, wait = total.gather()
        wait()
        return whole[: len(like)]

    def _written(self) -> State:
        return self._states[1]


class ExactBuffers(SharedBuffers):
    """BatchNorm's statistics count every micro-batch, in order. Any other buffer keeps what the first did to it."""

    _statistics_class = _OrderedStatistics

    def __init__(self, task: nn.Module, world: World) -> None:
        super().__init__(task, world)
        self._before: Snapshot | None = None
        self._after_first: Snapshot | None = None  # of this process's micro-batches
        self._place = 0

    def begin_update(self) -> Snapshot | None:
        self._before, self._after_first = super().begin_update(), None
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

    def end_update(self, before: Snapshot | None, skipped: Tensor, rounds: int) -> None:
        if self._after_first:
            self._after_first.restore()
        self._before = self._after_first = None
        super().end_update(before, skipped, rounds)
