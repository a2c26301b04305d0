"""One global batch as one process sees it, and the rule that splits it among the processes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from runner.data.agreement import Reading
from runner.data.transfer import Transfer, pinned
from runner.runtime.progress import Cursor


@dataclass(slots=True)
class MicroBatch:
    """The samples of one call of the task's `forward`."""

    index: int  # in the global batch
    position: int  # of its first sample, in the data epoch
    data: Any  # at first indices or samples; after fetching, what the task is called with
    weight: float  # at first its samples; then what the task says
    round: int  # by round and then by rank, the micro-batches are in one order on any number of processes


@dataclass(slots=True)
class Batch:
    """One process's part of a global batch."""

    micro_batches: list[MicroBatch]  # this process's
    samples: int  # of all processes
    rounds: int  # the most micro-batches that any process has
    data_epoch: int
    cursor: Cursor  # just after it
    ends_data_epoch: bool = False
    on_device: bool = False  # whether all micro-batches have been moved. Else each is copied when its turn comes
    reading: Reading | None = None  # for the processes to compare
    fetch_twice: bool = False  # whether to check that a micro-batch comes out the same again
    warning: str | None = None  # from whichever process or worker read it

    def pin_memory(self) -> "Batch":
        """Called by a DataLoader's pinning thread."""
        for micro in self.micro_batches:
            micro.data = pinned(micro.data)
        return self

    def inputs(self, transfer: Transfer, annotate: Callable[[Any], Any] | None = None) -> Iterator[Any]:
        """What the task is called with for each micro-batch, on the device. `annotate` sees those on the host."""
        items = [micro.data for micro in self.micro_batches]
        if self.on_device:
            return iter(items)
        return transfer.one_by_one(list(map(annotate, items)) if annotate else items)

    def keep_on_device(self, transfer: Transfer) -> None:
        """For code that may change the micro-batches, or that reads them more than once."""
        if self.on_device:
            return
        moved = transfer.all_at_once([micro.data for micro in self.micro_batches])
        for micro, data in zip(self.micro_batches, moved, strict=True):
            micro.data = data
        self.on_device = True


class SyncedBatch(NamedTuple):
    """A batch, with what the processes have told each other about it. Only such a batch can be run."""

    local: Batch
    weight: float  # of all processes' micro-batches
    any_idle: bool  # whether some process has no micro-batch
    main_is_busy: bool  # whether rank zero has one


@dataclass(frozen=True)
class BatchSplitter:
    """Cuts a batch into consecutive micro-batches of near-equal size, and gives them to the processes in turn."""

    micro_batch_size: int
    rank: int = 0
    processes: int = 1

    def count(self, samples: int) -> int:
        return -(-samples // self.micro_batch_size)

    def rounds(self, samples: int) -> int:
        return -(-self.count(samples) // self.processes)

    def own(self, samples: int) -> Iterator[tuple[int, int, int]]:
        """The index, start and end of each of this process's micro-batches."""
        count = self.count(samples)
        size, larger = divmod(samples, count)
        for index in range(self.rank, count, self.processes):
            start = index * size + min(index, larger)
            yield index, start, start + size + (index < larger)

    def cut(self, samples: Sequence[Any], position: int, first_index: int = 0) -> list[MicroBatch]:
        """This process's micro-batches of `samples`, the first of which is at `position` in the data epoch."""
        return [
            MicroBatch(first_index + index, position + start, samples[start:end], end - start, index // self.processes)
            for index, start, end in self.own(len(samples))
        ]
