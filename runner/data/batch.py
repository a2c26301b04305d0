"""One global batch as one process sees it, and the rule that cuts and deals it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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
