"""One global batch as one process sees it, and the rule that cuts and deals it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from runner.data.transfer import Transfer, pinned
from runner.progress import Cursor


@dataclass(slots=True)
class MicroBatch:
    index: int  # in the global batch
    position: int  # of its first sample, in the pass
    data: Any  # at first indices or samples; after fetching, what the task is called with
    weight: float  # at first its samples; then what the task says


@dataclass(slots=True)
class Batch:
    micro_batches: list[MicroBatch]  # this process's
    samples: int  # of all processes
    rounds: int  # the most micro-batches that any process has
    pass_index: int
    cursor: Cursor  # just after it
    ends_pass: bool = False
    weight: float = 0.0  # of all processes, once they have agreed on it
    filler: Any = None  # data with labels, for a process that has none but must run a pass
    on_device: bool = False  # whether all micro-batches have been moved. Else each is copied for its own pass

    def pin_memory(self) -> "Batch":
        """Called by a DataLoader's pinning thread."""
        for micro in self.micro_batches:
            micro.data = pinned(micro.data)
        return self

    def inputs(self, transfer: Transfer) -> Iterator[Any]:
        """What the task is called with for each micro-batch, on the device."""
        items = [micro.data for micro in self.micro_batches]
        return iter(items) if self.on_device else transfer.one_by_one(items)

    def keep_on_device(self, transfer: Transfer) -> None:
        """For code that may change the micro-batches, or that reads them more than once."""
        for micro in self.micro_batches if not self.on_device else ():
            micro.data = transfer.to_device(micro.data)
        self.on_device = True


@dataclass(frozen=True)
class Dealer:
    """Cuts a batch into consecutive micro-batches of near-equal size, and deals them out in turn."""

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
        """This process's micro-batches of `samples`, the first of which is at `position` in the pass."""
        return [
            MicroBatch(first_index + index, position + start, samples[start:end], end - start)
            for index, start, end in self.own(len(samples))
        ]
