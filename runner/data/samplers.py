"""Samplers, which say which samples each batch holds: the base class, and the one for a map-style dataset."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from runner.data.agreement import Reading
from runner.data.batch import Batch, BatchSplitter, MicroBatch
from runner.runtime.errors import InputError
from runner.runtime.progress import Cursor
from runner.runtime.seeds import Purpose, derive, mix

# What a sampler's items are: a map-style dataset's indices, the lists of indices that a user's batch sampler gives,
# a stream's samples, or ready-made batches.
ItemKind = Literal["indices", "index lists", "samples", "batches"]

# A block is the batches whose indices are worked out together. It is large enough to hide NumPy's cost per call.
_MOST_INDICES_IN_BLOCK = 2**15
_MOST_BATCHES_IN_BLOCK = 512

_FEISTEL_ROUNDS = 8
_FEISTEL_LEAST_BITS = 6  # narrower halves shuffle a tiny dataset unevenly


@dataclass(kw_only=True)
class Sampler:
    """Says which samples each batch holds, and which of its micro-batches are this process's."""

    name: str  # the config key, for messages
    seed: int
    splitter: BatchSplitter
    batch_size: int  # items per batch. It may grow between two batches
    length: int | None = None  # items per data epoch, where known
    drop_last: bool = False
    limit: int | None = None  # most items per data epoch
    yields: ItemKind = "samples"
    group_size: int = 1  # of held-out data: how many of the user's batches make one here, each as one micro-batch

    def batches(self, cursor: Cursor, once: bool = False) -> Iterator[Batch]:
        """Yield the batches after a cursor, not yet fetched: without end or, if `once`, to the data epoch's end."""
        raise NotImplementedError

    def start(self) -> Cursor:
        """Return the cursor at the beginning of the first data epoch, for the data as it is at this moment."""
        return Cursor()

    def steps_left(self, offset: int = 0, size: int | None = None) -> int | None:
        """Return the number of batches in a data epoch after `offset` items, or None if the data has no length.

        They are of this `size`, or else of the current one.
        """
        if self.length is None:
            return None
        full_batches, left_over = divmod(max(0, self._end - offset), size or self.batch_size)
        if left_over and not self.drop_last:
            return full_batches + 1
        return full_batches

    def items_in(self, steps: int, size: int) -> int:
        """Return the number of items in a data epoch's first batches of this size."""
        return min(steps * size, self._end)

    @property
    def _end(self) -> int:
        """The items in a data epoch, if the data has a length."""
        assert self.length is not None
        return self.length if self.limit is None else min(self.length, self.limit)

    def no_batch_error(self) -> InputError:
        """Return the error for data that does not give a single batch."""
        if self.drop_last and self.length != 0:
            return InputError(
                f"{self.name} has fewer samples than one batch. Lower data.batch_size, or unset data.drop_last."
            )
        return InputError(f"{self.name} is empty. Check the paths and filters that it was built with.")


@dataclass(kw_only=True)
class IndexSampler(Sampler):
    """The sampler of a map-style dataset. It computes each index from the seed and the sample's position.

    So a process works out only its own indices, and a resume reads no earlier one.
    """

    shuffle: bool
    yields: ItemKind = "indices"

    def batches(self, cursor: Cursor, once: bool = False) -> Iterator[Batch]:
        data_epochs = [0] if once else itertools.count(cursor.data_epoch)
        for data_epoch in data_epochs:
            cursor = cursor._replace(data_epoch=data_epoch)
            steps_left = self.steps_left(cursor.offset)
            while steps_left:
                for batch in self._next_block(cursor, steps_left):
                    cursor = batch.cursor
                    yield batch
                steps_left = self.steps_left(cursor.offset)
            cursor = cursor._replace(offset=0)

    def _next_block(self, cursor: Cursor, steps_left: int) -> Iterator[Batch]:
        """Yield one or more batches of equal size after the cursor, whose indices are worked out together."""
        size = self._batch_size_at(cursor.offset)
        spans = list(self.splitter.local_spans(size))
        places = _places_in(spans)

        full_batches_left = (self._end - cursor.offset) // size
        most_batches = min(_MOST_INDICES_IN_BLOCK // max(1, len(places)), _MOST_BATCHES_IN_BLOCK)
        batch_count = max(1, min(steps_left, full_batches_left, most_batches))
        batch_starts = size * np.arange(batch_count)
        distances = (batch_starts[:, None] + places).ravel()
        indices = self._indices_at(distances, cursor)

        processes = self.splitter.processes
        rounds = self.splitter.rounds(size)
        reading = None
        if processes > 1:
            reading = Reading(self.name, f"has {self.length} samples")

        taken = 0
        for number in range(batch_count):
            micro_batches = []
            for index, start, end in spans:
                samples = end - start
                data = indices[taken : taken + samples]
                taken += samples
                micro_batches.append(MicroBatch(index, cursor.offset + start, data, samples, index // processes))
            pick = partial(self._pick, cursor)
            cursor = self._advanced(cursor, size)
            ends_data_epoch = number == steps_left - 1
            yield Batch(
                micro_batches, size, rounds, cursor.data_epoch, cursor, ends_data_epoch, reading=reading, pick=pick
            )

    def _pick(self, cursor: Cursor, places: list[int]) -> NDArray[np.int64]:
        return self._indices_at(np.array(places, dtype=np.int64), cursor)

    def _batch_size_at(self, offset: int) -> int:
        """Return the size of the batch that starts at this offset. A data epoch's last may be short."""
        return min(self.batch_size, self._end - offset)

    def _indices_at(self, distances: NDArray[np.int64], cursor: Cursor) -> NDArray[np.int64]:
        """Return the dataset's indices of the samples that come this far after the cursor."""
        assert self.length is not None
        positions = cursor.offset + distances
        if not self.shuffle:
            return positions
        key = derive(self.seed, Purpose.SHUFFLE, cursor.data_epoch)
        return permute(positions, self.length, key)

    def _advanced(self, cursor: Cursor, samples: int) -> Cursor:
        """Return the cursor that is this many samples further on."""
        return Cursor(cursor.data_epoch, cursor.offset + samples)


def _places_in(spans: list[tuple[int, int, int]]) -> NDArray[np.int64]:
    """Return the places in a batch that these micro-batches cover."""
    if not spans:
        return np.arange(0)
    return np.concatenate([np.arange(start, end) for _, start, end in spans])


def permute(positions: NDArray[np.int64], length: int, key: int) -> NDArray[np.int64]:
    """Return where `positions` land in the permutation of `range(length)` that `key` picks.

    A Feistel network permutes the numbers below the next power of two. One that lands beyond `length` goes through
    it again, until it is back in range.
    """
    bits = max((length - 1).bit_length(), _FEISTEL_LEAST_BITS)
    round_keys = [np.uint64(mix(key, number)) for number in range(_FEISTEL_ROUNDS)]
    values = _feistel(positions.astype(np.uint64), bits, round_keys)
    outside = np.flatnonzero(values >= length)
    while outside.size:
        values[outside] = _feistel(values[outside], bits, round_keys)
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)


def _feistel(values: NDArray[np.uint64], bits: int, round_keys: list[np.uint64]) -> NDArray[np.uint64]:
    """Permute numbers of this many bits. Each round changes one half by a hash of the other, and swaps the halves."""
    left_bits = bits // 2
    right_bits = bits - left_bits
    left = values >> np.uint64(right_bits)
    right = values & np.uint64(2**right_bits - 1)
    for key in round_keys:
        hashed = (right ^ key) * np.uint64(0xBF58476D1CE4E5B9)
        hashed ^= hashed >> np.uint64(29)
        hashed *= np.uint64(0x94D049BB133111EB)
        changed_left = left ^ (hashed >> np.uint64(64 - left_bits))
        left, right = right, changed_left
        left_bits, right_bits = right_bits, left_bits
    return np.asarray((left << np.uint64(right_bits)) | right)
