"""BatchNorm's running statistics on several processes, as one process would have kept them."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.distributed.world import World
from runner.runtime.torch_internals import BatchNorm, foreach_copy_


class State(NamedTuple):
    """All layers' statistics and counts after one micro-batch."""

    place: int  # of the micro-batch in the batch
    statistics: Tensor
    counts: Tensor


Change = tuple[State, State]


class RunningStatistics:
    """Combines what the processes' micro-batches did to the statistics, in the order of those micro-batches.

    A micro-batch that calls a layer k times turns its statistic r into (1 - momentum)^k r + b. Each process works out
    its own micro-batches' b. Once all know every k, the result is a weighted sum of those, in two small all-reduces.
    """

    def __init__(self, task: nn.Module, world: World) -> None:
        self._world = world
        norms = {
            name: each
            for name, each in task.named_modules()
            if isinstance(each, BatchNorm) and each.running_mean is not None and each.num_batches_tracked is not None
        }
        keys = ("running_mean", "running_var", "num_batches_tracked")
        self.names = {f"{name}.{key}".lstrip(".") for name in norms for key in keys}
        # SyncBatchNorm pools the processes' micro-batches itself.
        self._norms: list[Any] = [each for each in norms.values() if not isinstance(each, nn.SyncBatchNorm)]
        self._norms = self._norms if world.data.size > 1 or world.exact else []
        self._states: list[State] = []
        sizes = torch.tensor([len(each.running_mean) for each in self._norms] * 2, dtype=torch.int64)
        self._layer_of = torch.arange(len(self._norms)).repeat(2).repeat_interleave(sizes).to(world.device)
        self._momenta: tuple[list[float | None], Tensor] = [], torch.empty(0)

    def begin(self) -> None:
        self._states = []
        self.note(-1)

    def note(self, index: int) -> None:
        if self._norms:
            counts = torch.stack([each.num_batches_tracked for each in self._norms])
            self._states.append(State(index, torch.cat(self._statistics()).double(), counts))

    def combine(self, micro_batches: int, leader: int) -> None:
        """`micro_batches` is more than any one's index, and `leader` is the rank whose writes count. Collective."""
        if not self._norms:
            return
        layer, (_, start, first_counts) = self._layer_of, self._states[0]
        own = self._changes()
        calls = first_counts.new_zeros(micro_batches, len(first_counts))
        for (_, _, earlier), (index, _, counts) in own:
            calls[index] = counts - earlier
        self._world.data.all_reduce(calls)
        total = calls.sum(0)
        later, kept = total - calls.cumsum(0), self._kept_shares()
        is_plain_mean, final_counts = kept.isnan(), first_counts + total  # with no momentum, every call counts alike

        def weight(calls_after: Tensor, count_then: Tensor) -> Tensor:
            """How much of a statistic, as it was at some point, is left at the end."""
            return torch.where(is_plain_mean, count_then / final_counts.clamp(min=1).double(), kept**calls_after)[layer]

        is_called, terms = (total > 0)[layer], {}
        for (_, earlier, earlier_counts), (index, after, counts) in own:
            term = weight(later[index], counts) * after - weight(later[index] + calls[index], earlier_counts) * earlier
            terms[index] = torch.where(is_called, term, 0)
        # A layer that was never called may still have been written to, as a teacher's is.
        if self._world.data.rank == leader:
            index, written, _ = self._written()
            terms[index] = torch.where(is_called, terms.get(index, 0), written)
        added = self._total(terms, start, micro_batches)
        final = torch.where(is_called, added + weight(total, first_counts) * start, added)
        statistics = [each.data for each in self._statistics()]
        foreach_copy_(statistics, list(final.to(statistics[0].dtype).split([len(each) for each in statistics])))
        foreach_copy_([each.num_batches_tracked.data for each in self._norms], list(final_counts))

    def _changes(self) -> list[Change]:
        """The states before and after each of this process's micro-batches."""
        return list(itertools.pairwise(self._states))

    def _written(self) -> State:
        """The state that holds for layers that no micro-batch called."""
        return self._states[-1]

    def _total(self, terms: dict[int, Tensor], like: Tensor, micro_batches: int) -> Tensor:
        """The sum of all processes' terms, which are given by their micro-batches' indices."""
        total = sum(terms.values(), torch.zeros_like(like))
        self._world.data.all_reduce(total)
        return total

    def _statistics(self) -> list[Tensor]:
        return [*(each.running_mean for each in self._norms), *(each.running_var for each in self._norms)]

    def _kept_shares(self) -> Tensor:
        """For each layer, the share of a statistic that one call keeps, or NaN if it has no momentum."""
        momenta = [each.momentum for each in self._norms]
        if momenta != self._momenta[0]:
            shares = [math.nan if each is None else 1 - each for each in momenta]
            self._momenta = momenta, torch.tensor(shares, dtype=torch.float64).to(self._world.device)
        return self._momenta[1]
