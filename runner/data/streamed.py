"""The order of a stream, which is its own, and how to find a place in it again."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runner.data.batch import Batch, MicroBatch
from runner.data.nested import count_samples
from runner.data.order import Order
from runner.errors import InputError
from runner.iterators import drain
from runner.progress import Cursor
from runner.seeds import Purpose, derive, mix, seed_host

_END = object()


@dataclass(kw_only=True)
class StreamedOrder(Order):
    """For anything that can only be iterated. Every process reads all of it, and keeps its own part."""

    stream: Iterable[Any]
    replay: bool | None = None

    @cached_property
    def stateful(self) -> bool:
        replay = _shuffles_in_a_buffer(self.stream) if self.replay is None else self.replay
        return not replay and hasattr(self.stream, "state_dict") and hasattr(self.stream, "load_state_dict")

    @property
    def _set_epoch(self) -> Callable[[int], object] | None:
        holders = self.stream, getattr(self.stream, "sampler", None)  # a BatchSampler hides its sampler's
        return next((method for each in holders if (method := getattr(each, "set_epoch", None))), None)

    def start(self) -> Cursor:
        return Cursor(state=self._state())

    def _state(self, ran_out: bool = False) -> Any:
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
                micro_batches = self.dealer.cut(items, start)
            yield Batch(micro_batches, samples, rounds, after.pass_index, after, ends_pass)

    def groups(self, cursor: Cursor, once: bool = False) -> Iterator[tuple[list[Any], Cursor, bool]]:
        """Each batch's items, the cursor after them, and whether they end a pass."""
        cursor = cursor if self.stateful else cursor._replace(state=None)
        if cursor.state is None and not self._set_epoch:
            for earlier in range(cursor.pass_index):  # the stream may count its passes, or have its own generator
                drain(self._groups_of_pass(Cursor(earlier)))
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
            yield group, Cursor(cursor.pass_index, offset, self._state(ran_out=len(group) < wanted))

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
        drain(itertools.islice(items, 0 if restored else cursor.offset))
        return items


def _shuffles_in_a_buffer(stream: Any) -> bool:
    """Whether it is a shuffled `datasets` stream, whose state leaves out the samples in its buffer."""
    if not type(stream).__module__.startswith("datasets.iterable"):
        return False
    parts = [part for value in vars(stream).values() for part in (value if isinstance(value, list) else [value])]
    return "BufferShuffled" in type(stream).__name__ or any(map(_shuffles_in_a_buffer, parts))
