"""The order of a map-style dataset, which is a function of the seed and the position."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from runner.data.batch import Batch, MicroBatch
from runner.data.order import Order, Yield
from runner.data.permutation import permute
from runner.progress import Cursor
from runner.seeds import Purpose, derive

_BLOCK = 2**15  # positions shuffled at a time: enough to hide NumPy's cost per call


@dataclass(kw_only=True)
class ComputedOrder(Order):
    """For a map-style dataset. A process works out only its own indices, and a resume reads no earlier one."""

    shuffle: bool
    yields: Yield = "indices"

    def batches(self, cursor: Cursor, once: bool = False) -> Iterator[Batch]:
        offset = cursor.offset
        for pass_index in [0] if once else itertools.count(cursor.pass_index):
            while left := self.steps_left(offset):
                for batch in self._block(pass_index, offset, left):
                    offset = batch.cursor.offset
                    yield batch
            offset = 0

    def _block(self, pass_index: int, offset: int, left: int) -> Iterator[Batch]:
        assert self.length is not None
        size = min(self.batch_size, self.length - offset)
        spans = list(self.dealer.own(size))
        own = np.concatenate([np.arange(start, end) for _, start, end in spans] or [np.arange(0)])
        count = max(1, min(left, (self.length - offset) // size, _BLOCK // max(1, len(own)), 512))
        indices = (offset + size * np.arange(count)[:, None] + own).ravel()
        if self.shuffle:
            indices = permute(indices, self.length, derive(self.seed, Purpose.SHUFFLE, pass_index))
        rounds, taken = self.dealer.rounds(size), 0
        for number in range(count):
            micro_batches = []
            for index, start, end in spans:
                micro_batches.append(
                    MicroBatch(index, offset + start, indices[taken : taken + end - start], end - start)
                )
                taken += end - start
            offset += size
            yield Batch(micro_batches, size, rounds, pass_index, Cursor(pass_index, offset), number == left - 1)
