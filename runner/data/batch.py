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

    index: int  # among the micro-batches of the global batch
    position: int  # of its first sample, in the data epoch
    data: Any  # at first indices or samples; after fetching, what the task is called with
    weight: float  # at first the number of its samples; after weighing, what the task's `weight` says
    round: int  # sorted by round and then by rank, the micro-batches are in one order on any number of processes


@dataclass(slots=True)
class Batch:
    """One process's part of a global batch."""

    micro_batches: list[MicroBatch]  # this process's
    samples: int  # in the global batch
    rounds: int  # the most micro-batches that any process has
    data_epoch: int  # the pass over the data that the batch belongs to
    cursor: Cursor  # the place in the data just after the batch
    ends_data_epoch: bool = False
    on_device: bool = False  # whether all micro-batches have been moved. Else each is copied when its turn comes
    reading: Reading | None = None  # for the processes to compare
    fetch_twice: bool = False  # whether to check that a micro-batch comes out the same again
    warning: str | None = None  # from whichever process or worker read it
    # Gives the indices or samples at some places of the global batch. It does not outlast the sampler's plan.
    pick: Callable[[list[int]], Any] | None = None
    probe: Sequence[MicroBatch] = ()  # single samples that all processes read, and compare
    trial: Sequence[MicroBatch] = ()  # some samples together and in two parts, to try the loss on

    def pin_memory(self) -> "Batch":
        """Put the micro-batches in page-locked memory. A DataLoader's pinning thread calls this."""
        for micro in self.micro_batches:
            micro.data = pinned(micro.data)
        return self

    def inputs(self, transfer: Transfer, annotate: Callable[[Any], Any] | None = None) -> Iterator[Any]:
        """Return what the task is called with for each micro-batch, on the device.

        Args:
            transfer: Copies each micro-batch to the device when it is asked for.
            annotate: Applied to each micro-batch before its copy. It is not called if the batch is on the device.
        """
        items = [micro.data for micro in self.micro_batches]
        if self.on_device:
            return iter(items)
        if annotate is not None:
            items = [annotate(item) for item in items]
        return transfer.one_by_one(items)

    def keep_on_device(self, transfer: Transfer) -> None:
        """Move all micro-batches to the device, for code that may change them or that reads them more than once."""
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
    micro_batch_count: int = 1  # of all processes
    has_trial: bool = False  # whether rank zero's part has a `trial`


@dataclass(frozen=True)
class BatchSplitter:
    """Cuts a batch into consecutive micro-batches of near-equal size, and gives them to the processes in turn."""

    micro_batch_size: int
    rank: int = 0
    processes: int = 1
    is_even: bool = True  # else all but the last have the full size

    def count(self, samples: int) -> int:
        """Return the number of micro-batches in a batch of this many samples, on all processes together."""
        return ceil_div(samples, self.micro_batch_size)

    def rounds(self, samples: int) -> int:
        """Return the most micro-batches that any process gets of a batch of this many samples."""
        return ceil_div(self.count(samples), self.processes)

    def local_spans(self, samples: int) -> Iterator[tuple[int, int, int]]:
        """Yield the index of each of this process's micro-batches, and where in the batch it starts and ends."""
        count = self.count(samples)
        size, left_over = divmod(samples, count) if self.is_even else (self.micro_batch_size, 0)
        for index in range(self.rank, count, self.processes):
            start = index * size + min(index, left_over)
            end = min(start + size, samples)
            if index < left_over:  # the first micro-batches take one more sample each
                end += 1
            yield index, start, end

    def cut(self, samples: Sequence[Any], position: int, first_index: int = 0) -> list[MicroBatch]:
        """Return this process's micro-batches of `samples`.

        Args:
            samples: The samples or indices of a batch, or of one lane's part of it.
            position: That of the first sample, in the data epoch.
            first_index: The number of micro-batches in the batch that come before these samples.
        """
        micro_batches = []
        for index, start, end in self.local_spans(len(samples)):
            micro = MicroBatch(
                index=first_index + index,
                position=position + start,
                data=samples[start:end],
                weight=end - start,
                round=index // self.processes,
            )
            micro_batches.append(micro)
        return micro_batches


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up. Unlike `math.ceil(dividend / divisor)`, this is exact for numbers of any size."""
    return -(-dividend // divisor)
