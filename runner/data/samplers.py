"""Which samples each batch holds. For a map-style dataset, that is computed from the seed and the position."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from runner.data.agreement import Reading
from runner.data.batch import Batch, BatchSplitter, MicroBatch
from runner.runtime.errors import InputError
from runner.runtime.progress import Cursor
from runner.runtime.seeds import Purpose, derive, mix

Yield = Literal["indices", "index lists", "samples", "batches"]  # what a sampler's items are


@dataclass(kw_only=True)
class Sampler:
    """Says which samples each batch holds, and which of its micro-batches are this process's."""

    name: str  # the config key, for messages
    seed: int
    splitter: BatchSplitter
    batch_size: int  # items per batch
    length: int | None = None  # items per data epoch, where known
    drop_last: bool = False
    limit: int | None = None  # most items per data epoch
    yields: Yield = "samples"

    def steps_left(self, offset: int = 0) -> int | None:
        """The batches that remain in a data epoch after `offset` items."""
        if self.length is None:
            return None
        end = self.length if self.limit is None else min(self.length, self.limit)
        whole, rest = divmod(max(0, end - offset), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def batches(self, cursor: Cursor, once: bool = False) -> Iterator[Batch]:
        raise NotImplementedError

    def start(self) -> Cursor:
        """The beginning of the first data epoch, as the data is now."""
        return Cursor()

    def empty(self) -> InputError:
        if self.drop_last and self.length != 0:
            return InputError(
                f"{self.name} has fewer samples than one batch. Lower data.batch_size, or unset data.drop_last."
            )
        return InputError(f"{self.name} is empty. Check the paths and filters that it was built with.")


_BLOCK = 2**15  # positions shuffled at a time: enough to hide NumPy's cost per call


@dataclass(kw_only=True)
class IndexSampler(Sampler):
    """For a map-style dataset. A process works out only its own indices, and a resume reads no earlier one."""

    shuffle: bool
    yields: Yield = "indices"

    def batches(self, cursor: Cursor, once: bool = False) -> Iterator[Batch]:
        for data_epoch in [0] if once else itertools.count(cursor.data_epoch):
            cursor = cursor._replace(data_epoch=data_epoch)
            while left := self.steps_left(cursor.offset):
                for batch in self._block(cursor, left):
                    cursor = batch.cursor
                    yield batch
            cursor = cursor._replace(offset=0)

    def _block(self, cursor: Cursor, left: int) -> Iterator[Batch]:
        assert self.length is not None
        size = self._size_at(cursor.offset)
        spans = list(self.splitter.own(size))
        own = np.concatenate([np.arange(start, end) for _, start, end in spans] or [np.arange(0)])
        count = max(1, min(left, (self.length - cursor.offset) // size, _BLOCK // max(1, len(own)), 512))
        indices = self._indices((size * np.arange(count)[:, None] + own).ravel(), cursor)
        rounds, taken = self.splitter.rounds(size), 0
        reading = Reading(self.name, f"has {self.length} samples") if self.splitter.processes > 1 else None
        for number in range(count):
            micro_batches = []
            for index, start, end in spans:
                data, turn = indices[taken : taken + end - start], index // self.splitter.processes
                micro_batches.append(MicroBatch(index, cursor.offset + start, data, end - start, turn))
                taken += end - start
            cursor = self._after(cursor, size)
            yield Batch(micro_batches, size, rounds, cursor.data_epoch, cursor, number == left - 1, reading=reading)

    def _size_at(self, offset: int) -> int:
        assert self.length is not None
        return min(self.batch_size, self.length - offset)

    def _indices(self, ahead: NDArray[np.int64], cursor: Cursor) -> NDArray[np.int64]:
        """Those of the samples that come this far after the cursor."""
        assert self.length is not None
        key = derive(self.seed, Purpose.SHUFFLE, cursor.data_epoch)
        return permute(cursor.offset + ahead, self.length, key) if self.shuffle else cursor.offset + ahead

    def _after(self, cursor: Cursor, samples: int) -> Cursor:
        return Cursor(cursor.data_epoch, cursor.offset + samples)


_ROUNDS = 8
_LEAST_BITS = 6  # narrower halves shuffle a tiny dataset unevenly


def permute(positions: NDArray[np.int64], length: int, key: int) -> NDArray[np.int64]:
    """Where `positions` land in the permutation of `range(length)` that `key` picks.

    A Feistel network permutes the numbers below the next power of two. One that lands beyond `length` goes through
    it again, until it is back in range.
    """
    bits = max((length - 1).bit_length(), _LEAST_BITS)
    keys = [np.uint64(mix(key, index)) for index in range(_ROUNDS)]
    values = _feistel(positions.astype(np.uint64), bits, keys)
    outside = np.flatnonzero(values >= length)
    while outside.size:
        values[outside] = _feistel(values[outside], bits, keys)
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)


def _feistel(values: NDArray[np.uint64], bits: int, keys: list[np.uint64]) -> NDArray[np.uint64]:
    left_bits, right_bits = bits // 2, bits - bits // 2
    left, right = values >> np.uint64(right_bits), values & np.uint64(2**right_bits - 1)
    for key in keys:
        stirred = (right ^ key) * np.uint64(0xBF58476D1CE4E5B9)
        stirred ^= stirred >> np.uint64(29)
        stirred *= np.uint64(0x94D049BB133111EB)
        left, right = right, left ^ (stirred >> np.uint64(64 - left_bits))
        left_bits, right_bits = right_bits, left_bits
    return np.asarray((left << np.uint64(right_bits)) | right)
