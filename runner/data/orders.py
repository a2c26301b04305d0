"""Which samples each batch holds. An order yields batches, pass after pass, from any cursor on."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from runner.data.batch import Batch, Dealer, MicroBatch, count_samples
from runner.data.permutation import permute
from runner.errors import InputError
from runner.progress import Cursor
from runner.seeds import Purpose, derive, mix, seed_host

_BLOCK = 2**15  # positions shuffled at a time: enough to hide NumPy's cost per call
_END = object()


@dataclass(kw_only=True)
class Order:
    name: str  # the config key, for messages
    seed: int
    dealer: Dealer
    batch_size: int  # items per batch
    length: int | None = None  # items per pass, where known
    drop_last: bool = False
    limit: int | None = None  # most items per pass

    def steps_left(self, offset: int = 0) -> int | None:
        """The batches that remain in a pass after `offset` items."""
        if self.length is None:
            return None
        end = self.length if self.limit is None else min(self.length, self.limit)
        whole, rest = divmod(max(0, end - offset), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def batches(self, cursor: Cursor, once: bool = False) -> Iterator[Batch]:
        raise NotImplementedError

    def empty(self) -> InputError:
        if self.drop_last and self.length != 0:
            return InputError(
                f"{self.name} has fewer samples than one batch. Lower data.batch_size, or unset data.drop_last."
            )
        return InputError(f"{self.name} is empty. Check the paths and filters that it was built with.")


@dataclass(kw_only=True)
class ComputedOrder(Order):
    """For a map-style dataset. A process works out only its own indices, and a resume reads no earlier one."""

    shuffle: bool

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


@dataclass(kw_only=True)
class StreamedOrder(Order):
    """For anything that can only be iterated. Every process reads all of it, and keeps its own part."""

    stream: Iterable[Any]
    yields: Literal["samples", "batches", "index lists"]
    replay: bool | None = None

    @cached_property
    def stateful(self) -> bool:
        replay = _shuffles_in_a_buffer(self.stream) if self.replay is None else self.replay
        return not replay and hasattr(self.stream, "state_dict") and hasattr(self.stream, "load_state_dict")

    @property
    def _set_epoch(self) -> Callable[[int], object] | None:
        holders = self.stream, getattr(self.stream, "sampler", None)  # a BatchSampler hides its sampler's
        return next((method for each in holders if (method := getattr(each, "set_epoch", None))), None)

    def state(self, ran_out: bool = False) -> Any:
        """A stream that has run out may already have moved on to its next pass, which its state then describes."""
        stream: Any = self.stream
        return {"stream": copy.deepcopy(stream.state_dict()), "ran_out": ran_out} if self.stateful else None

    def batches(self, cursor: Cursor, once: bool = False) -> Iterator[Batch]:
        for items, after, ends_pass in self.groups(cursor, once):
            start = after.offset - len(items)
            if self.yields == "batches":
                sizes = [count_samples(item) for item in items]
                samples, rounds = sum(sizes), -(-len(items) // self.dealer.processes)
                own = range(self.dealer.rank, len(items), self.dealer.processes)
                micro_batches = [MicroBatch(index, start + index, items[index], sizes[index]) for index in own]
            else:
                if self.yields == "index lists":
                    items, start = list(items[0]), start << 32
                samples, rounds = len(items), self.dealer.rounds(len(items))
                micro_batches = cut(items, start, self.dealer)
            yield Batch(micro_batches, samples, rounds, after.pass_index, after, ends_pass)

    def groups(self, cursor: Cursor, once: bool = False) -> Iterator[tuple[list[Any], Cursor, bool]]:
        """Each batch's items, the cursor after them, and whether they end a pass."""
        cursor = cursor if self.stateful else cursor._replace(state=None)
        if cursor.state is None and not self._set_epoch:
            for earlier in range(cursor.pass_index):  # the stream may count its passes, or have its own generator
                deque(self._groups_of_pass(Cursor(earlier)), maxlen=0)
        if cursor.state and cursor.state["ran_out"]:
            cursor = Cursor(cursor.pass_index + 1, 0, cursor.state)
        while True:
            groups = self._groups_of_pass(cursor)
            group = next(groups, None)
            if group is None and not cursor.offset and cursor.state:  # it had not moved on
                cursor = Cursor(cursor.pass_index)
                continue
            if group is None and not cursor.offset:
                if cursor.pass_index:
                    raise InputError(
                        f"{self.name} can be read only once. Give an iterable that starts again, not a generator."
                    )
                raise self.empty()
            while group is not None:
                following = next(groups, None)
                yield *group, following is None
                group = following
            if once:
                return
            cursor = Cursor(cursor.pass_index + 1)

    def _groups_of_pass(self, cursor: Cursor) -> Iterator[tuple[list[Any], Cursor]]:
        items, offset = self._items(cursor), cursor.offset
        while self.limit is None or offset < self.limit:
            wanted = self.batch_size if self.limit is None else min(self.batch_size, self.limit - offset)
            group = list(itertools.islice(items, wanted))
            if not group or (self.drop_last and len(group) < self.batch_size):
                return
            offset += len(group)
            yield group, Cursor(cursor.pass_index, offset, self.state(ran_out=len(group) < wanted))

    def _items(self, cursor: Cursor) -> Iterator[Any]:
        key = derive(self.seed, Purpose.STREAM, cursor.pass_index)
        seed_host(key)
        if self._set_epoch:
            self._set_epoch(cursor.pass_index)
        restored = cursor.state is not None
        if restored:
            self.stream.load_state_dict(copy.deepcopy(cursor.state["stream"]))  # type: ignore[attr-defined]
        iterator = iter(self.stream)

        def seeded(first: int) -> Iterator[Any]:
            for position in itertools.count(first):
                seed_host(mix(key, position))
                if (item := next(iterator, _END)) is _END:
                    return
                yield item

        items = seeded(cursor.offset if restored else 0)
        deque(itertools.islice(items, 0 if restored else cursor.offset), maxlen=0)
        return items


def _shuffles_in_a_buffer(stream: Any) -> bool:
    """Whether it is a shuffled `datasets` stream, whose state leaves out the samples in its buffer."""
    if not type(stream).__module__.startswith("datasets.iterable"):
        return False
    parts = [part for value in vars(stream).values() for part in (value if isinstance(value, list) else [value])]
    return "BufferShuffled" in type(stream).__name__ or any(map(_shuffles_in_a_buffer, parts))


def cut(items: Sequence[Any], position: int, dealer: Dealer, first_index: int = 0) -> list[MicroBatch]:
    return [
        MicroBatch(first_index + index, position + start, items[start:end], end - start)
        for index, start, end in dealer.own(len(items))
    ]
