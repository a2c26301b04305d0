"""BatchNorm's running statistics on several processes, as one process would have kept them."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.distributed.world import World
from runner.runtime.torch_internals import BatchNorm, foreach_copy_

_BUFFER_KEYS = ("running_mean", "running_var", "num_batches_tracked")


class StatisticsSnapshot(NamedTuple):
    """All BatchNorm layers' statistics and counts after one micro-batch."""

    place: int  # of the micro-batch in the batch, or -1 at the start of the update
    statistics: Tensor  # all layers' means and then all layers' variances, as one vector
    counts: Tensor  # each layer's `num_batches_tracked`


Change = tuple[StatisticsSnapshot, StatisticsSnapshot]  # before and after a micro-batch


class RunningStatistics:
    """Combines what the processes' micro-batches did to the statistics, in the order of those micro-batches.

    A micro-batch that calls a layer k times turns its statistic r into (1 - momentum)^k r + b. Each process works out
    its own micro-batches' b. Once all know every k, the result is a weighted sum of those, in two small all-reduces.
    """

    def __init__(self, task: nn.Module, world: World) -> None:
        self.names: set[str] = set()  # of all BatchNorm layers' buffers
        self._world = world
        self._layers: list[Any] = []  # those whose statistics are combined here
        needs_combining = world.data.size > 1 or world.exact
        for name, module in task.named_modules():
            if not _keeps_statistics(module):
                continue
            for key in _BUFFER_KEYS:
                self.names.add(f"{name}.{key}".lstrip("."))
            # SyncBatchNorm pools the processes' micro-batches itself.
            if needs_combining and not isinstance(module, nn.SyncBatchNorm):
                self._layers.append(module)

        # For each element of the vector of statistics, the number of its layer.
        widths = [len(layer.running_mean) for layer in self._layers]
        sizes = torch.tensor(widths + widths, dtype=torch.int64)
        self._layer_of = torch.arange(len(self._layers)).repeat(2).repeat_interleave(sizes).to(world.device)

        self._snapshots: list[StatisticsSnapshot] = []  # of this update
        self._momenta: list[float | None] = []  # that `_shares` was worked out from
        self._shares = torch.empty(0)

    def begin(self) -> None:
        """Note the statistics that an update begins with."""
        self._snapshots = []
        self.note(-1)

    def note(self, index: int) -> None:
        """Note the statistics after the micro-batch at `index` in the global batch."""
        if self._layers:
            counts = torch.stack([layer.num_batches_tracked for layer in self._layers])
            statistics = torch.cat(self._statistics()).double()
            self._snapshots.append(StatisticsSnapshot(index, statistics, counts))

    def combine(self, micro_batches: int, leader: int) -> None:
        """Give the layers the statistics that all processes' micro-batches lead to. Collective.

        Args:
            micro_batches: A number that is more than any micro-batch's index.
            leader: The rank whose statistics are kept for a layer that no micro-batch called.
        """
        if not self._layers:
            return
        start = self._snapshots[0]
        changes = self._changes()

        # How often each micro-batch called each layer.
        calls = start.counts.new_zeros(micro_batches, len(start.counts))
        for before, after in changes:
            calls[after.place] = after.counts - before.counts
        self._world.data.all_reduce(calls)
        total_calls = calls.sum(0)
        later_calls = total_calls - calls.cumsum(0)
        final_counts = start.counts + total_calls
        is_called = (total_calls > 0)[self._layer_of]

        kept_per_call = self._kept_shares()
        is_plain_mean = kept_per_call.isnan()  # with no momentum, every call counts alike

        def left_at_end(snapshot: StatisticsSnapshot, calls_after: Tensor) -> Tensor:
            """Return what is left of a snapshot's statistics after so many more calls of each layer."""
            share_in_plain_mean = snapshot.counts / final_counts.clamp(min=1).double()
            share = torch.where(is_plain_mean, share_in_plain_mean, kept_per_call**calls_after)
            return share[self._layer_of] * snapshot.statistics

        # What each of this process's micro-batches adds to the final statistics.
        terms: dict[int, Tensor] = {}
        for before, after in changes:
            place = after.place
            term = left_at_end(after, later_calls[place]) - left_at_end(before, later_calls[place] + calls[place])
            terms[place] = torch.where(is_called, term, 0)
        # A layer that was never called may still have been written to, as a teacher's is.
        if self._world.data.rank == leader:
            written = self._written()
            terms[written.place] = torch.where(is_called, terms.get(written.place, 0), written.statistics)

        added = self._total(terms, start.statistics)
        final = torch.where(is_called, added + left_at_end(start, total_calls), added)
        self._write(final, final_counts)

    def _changes(self) -> list[Change]:
        """Return the snapshots before and after each of this process's micro-batches."""
        return list(itertools.pairwise(self._snapshots))

    def _written(self) -> StatisticsSnapshot:
        """Return the snapshot that holds for the layers that no micro-batch called."""
        return self._snapshots[-1]

    def _total(self, terms: dict[int, Tensor], like: Tensor) -> Tensor:
        """Return the sum of all processes' terms, which are given by their micro-batches' indices. Collective."""
        total = sum(terms.values(), torch.zeros_like(like))
        self._world.data.all_reduce(total)
        return total

    def _statistics(self) -> list[Tensor]:
        means = [layer.running_mean for layer in self._layers]
        variances = [layer.running_var for layer in self._layers]
        return means + variances

    def _write(self, statistics: Tensor, counts: Tensor) -> None:
        """Copy a vector of statistics and one of counts into the layers' buffers."""
        buffers = [buffer.data for buffer in self._statistics()]
        sizes = [len(buffer) for buffer in buffers]
        foreach_copy_(buffers, list(statistics.to(buffers[0].dtype).split(sizes)))
        foreach_copy_([layer.num_batches_tracked.data for layer in self._layers], list(counts))

    def _kept_shares(self) -> Tensor:
        """Return, for each layer, the share of a statistic that one call keeps, or NaN if it has no momentum."""
        momenta = [layer.momentum for layer in self._layers]
        if momenta != self._momenta:
            shares = [math.nan if momentum is None else 1 - momentum for momentum in momenta]
            self._shares = torch.tensor(shares, dtype=torch.float64).to(self._world.device)
            self._momenta = momenta
        return self._shares


def _keeps_statistics(module: nn.Module) -> bool:
    if not isinstance(module, BatchNorm):
        return False
    return module.running_mean is not None and module.num_batches_tracked is not None
