"""The sampler for data that can only be iterated, and that every process reads."""

import bisect
import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runner.data.agreement import Reading
from runner.data.batch import Batch, MicroBatch
from runner.data.epochs import epoch_setters
from runner.data.generators import OwnGenerators
from runner.data.nested import count_samples
from runner.data.samplers import Sampler
from runner.data.sketch import Sketch, digest_of, sketch_of
from runner.runtime.errors import InputError
from runner.runtime.progress import Cursor
from runner.runtime.seeds import Purpose, derive, mix, seed_host

_END = object()
_MOST_COMPARED = 16  # samples of a data epoch's first batch. Of the others, the first and the last are compared


@dataclass(kw_only=True)
class StreamSampler(Sampler):
    """For anything that can only be iterated. Every process reads all of it, and keeps its own part."""

    stream: Iterable[Any]
    replay: bool | None = None
    seeds_own: bool = False  # whether to seed the generators that it holds
    mend: str | None = None  # if it is known to shuffle without a seed, what to do about that

    def __post_init__(self) -> None:
        self.generators = OwnGenerators(self.stream if self.seeds_own else None, self.name, is_stream=True)
        self._replayed: int | None = None  # the digest of the last item that a replay has passed over

    @property
    def replays_earlier_epochs(self) -> bool:
        """Whether it can get to a data epoch only by reading those before it."""
        return not (self.stateful or self._set_epoch)

    @cached_property
    def stateful(self) -> bool:
        replay = _shuffles_in_a_buffer(self.stream) if self.replay is None else self.replay
        return not replay and hasattr(self.stream, "state_dict") and hasattr(self.stream, "load_state_dict")

    @property
    def _set_epoch(self) -> Callable[[int], object] | None:
        holders = self.stream, getattr(self.stream, "sampler", None)  # a BatchSampler hides its sampler's
        return next((method for each in holders if (method := getattr(each, "set_epoch", None))), None)

    def start(self) -> Cursor:
        return Cursor(state=self.state())

    def state(self, ran_out: bool = False) -> Any:
        """A stream that has run out may already be in its next data epoch, which its state then describes."""
        stream: Any = self.stream
        return {"stream": copy.deepcopy(stream.state_dict()), "ran_out": ran_out} if self.stateful else None

    def batches(self, cursor: Cursor, once: bool = False) -> Iterator[Batch]:
        try:
            yield from self._batches(cursor, once)
        except _Empty as error:
            if self.splitter.processes == 1:
                raise InputError(str(error)) from None
            # The other processes may have a batch, and wait for this one in its collective.
            reading = Reading(self.name, "has no more samples", mend=self.mend, error=str(error))
            yield Batch([], 0, 0, cursor.data_epoch, cursor, reading=reading)

    def _batches(self, cursor: Cursor, once: bool) -> Iterator[Batch]:
        expected, is_first = (cursor.state or {}).get("last"), True
        for items, after, ends_data_epoch in self.groups(cursor, once):
            start, last = after.offset - len(items), items[-1]
            sizes = [count_samples(item) for item in items] if self.yields == "batches" else None
            if sizes:
                samples, rounds = sum(sizes), -(-len(items) // self.splitter.processes)
                own = range(self.splitter.rank, len(items), self.splitter.processes)
                micro_batches = [
                    MicroBatch(each, start + each, items[each], sizes[each], turn) for turn, each in enumerate(own)
                ]
            else:
                if self.yields == "index lists":
                    items, start = list(items[0]), start << 32
                samples, rounds = len(items), self.splitter.rounds(len(items))
                micro_batches = self.splitter.cut(items, start)
            batch = Batch(micro_batches, samples, rounds, after.data_epoch, after, ends_data_epoch)
            if self.splitter.processes > 1:
                sketches = _some_sketches(items, sizes, _MOST_COMPARED if is_first else 2)
                extent = f"{'ends' if ends_data_epoch else 'goes on'} after item {after.offset}"
                extent += f"{'' if self.length is None else f' of {self.length}'}, with a batch of {samples}"
                batch.reading = Reading(self.name, extent, sketches, self.mend, self.yields == "index lists")
            if not (once or self.stateful):
                batch.cursor = after._replace(state={"last": digest_of([sketch_of(last)])})
            if expected is not None and cursor.offset:
                batch.warning, expected = self._fault_in_replay(expected), None
            is_first = ends_data_epoch
            yield batch

    def _fault_in_replay(self, expected: int) -> str | None:
        if self._replayed == expected:
            return None
        mend = self.mend or "Give each shuffle and generator in it a fixed seed, or give it a state_dict."
        return (
            f"{self.name} gave other samples when it was read again up to the checkpoint's place, so this run "
            f"differs from an unbroken one, and may repeat or miss samples in this data epoch. {mend}"
        )

    def groups(self, cursor: Cursor, once: bool = False) -> Iterator[tuple[list[Any], Cursor, bool]]:
        """Each batch's items, the cursor after them, and whether they end a data epoch."""
        cursor = cursor if self.stateful and "stream" in (cursor.state or ()) else cursor._replace(state=None)
        if cursor.state is None and not self._set_epoch:
            for earlier in range(cursor.data_epoch):  # the stream may count its data epochs, or have its own generator
                deque(self._groups_of_epoch(Cursor(earlier)), maxlen=0)
        if cursor.state and cursor.state["ran_out"]:
            cursor = Cursor(cursor.data_epoch + 1, 0, cursor.state)
        while True:
            groups = self._groups_of_epoch(cursor)
            group = next(groups, None)
            if group is None and not cursor.offset and cursor.state:  # it had not moved on
                cursor = Cursor(cursor.data_epoch)
                continue
            if group is None and not cursor.offset:
                if cursor.data_epoch:
                    raise _Empty(
                        f"{self.name} can be read only once. Give an iterable that starts again, not a generator."
                    )
                raise _Empty(str(self.empty()))
            while group is not None:
                following = next(groups, None)
                yield *group, following is None
                group = following
            if once:
                return
            cursor = Cursor(cursor.data_epoch + 1)

    def _groups_of_epoch(self, cursor: Cursor) -> Iterator[tuple[list[Any], Cursor]]:
        items, offset = self.items(cursor), cursor.offset
        while self.limit is None or offset < self.limit:
            wanted = self.batch_size if self.limit is None else min(self.batch_size, self.limit - offset)
            group = list(itertools.islice(items, wanted))
            if not group or (self.drop_last and len(group) < self.batch_size):
                return
            offset += len(group)
            yield group, Cursor(cursor.data_epoch, offset, self.state(ran_out=len(group) < wanted))

    def items(self, cursor: Cursor) -> Iterator[Any]:
        """The rest of the cursor's data epoch."""
        key = derive(self.seed, Purpose.STREAM, cursor.data_epoch)
        seed_host(key)
        self.generators.seed(key)
        for set_epoch in dict.fromkeys(filter(None, [self._set_epoch, *epoch_setters(self.stream)])):
            set_epoch(cursor.data_epoch)
        restored = cursor.state is not None
        if restored:
            self.stream.load_state_dict(copy.deepcopy(cursor.state["stream"]))  # type: ignore[attr-defined]
        iterator = iter(self.stream)

        def seeded(first: int) -> Iterator[Any]:
            for position in itertools.count(first):
                seed_host(seed := mix(key, position))
                self.generators.seed(seed)
                if (item := next(iterator, _END)) is _END:
                    return
                yield item

        items = seeded(cursor.offset if restored else 0)
        for last in deque(itertools.islice(items, 0 if restored else cursor.offset), maxlen=1):
            self._replayed = digest_of([sketch_of(last)])
        return items


class _Empty(InputError):
    """A stream has nothing to give in a data epoch."""


def _some_sketches(items: list[Any], sizes: list[int] | None, most: int) -> list[Sketch]:
    """Those of samples from the first to the last. With `sizes`, the items are ready-made batches."""
    if sizes is None:
        return [sketch_of(items[index]) for index in _spread(len(items), most)]
    starts = [0, *itertools.accumulate(sizes)]
    places = [(bisect.bisect(starts, sample) - 1, sample) for sample in _spread(starts[-1], most)]
    return [sketch_of(items[index], sample - starts[index], sizes[index]) for index, sample in places]


def _spread(length: int, most: int) -> Iterable[int]:
    return range(length) if length <= most else (number * (length - 1) // (most - 1) for number in range(most))


def _shuffles_in_a_buffer(stream: Any) -> bool:
    """Whether it is a shuffled `datasets` stream, whose state leaves out the samples in its buffer."""
    if not type(stream).__module__.startswith("datasets.iterable"):
        return False
    parts = [part for value in vars(stream).values() for part in (value if isinstance(value, list) else [value])]
    return "BufferShuffled" in type(stream).__name__ or any(map(_shuffles_in_a_buffer, parts))
