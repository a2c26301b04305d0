"""The sampler for data that can only be iterated, and that every process reads."""

import bisect
import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from runner.data.agreement import ALLOW_DIFFERENCES, Reading
from runner.data.batch import Batch, MicroBatch, ceil_div
from runner.data.epochs import epoch_setters
from runner.data.generators import UserGenerators
from runner.data.nested import count_samples
from runner.data.samplers import Sampler
from runner.data.sketch import Sketch, digest_of, sketch_of
from runner.runtime.errors import InputError
from runner.runtime.progress import Cursor
from runner.runtime.seeds import Purpose, derive, mix, seed_host

_END = object()
# How many of a batch's samples the processes compare. Two are the first and the last.
_COMPARED_IN_FIRST_BATCH = 16  # of each data epoch, and after a resume
_COMPARED_IN_OTHER_BATCHES = 2


class ItemGroup(NamedTuple):
    """The items of a stream that make one batch."""

    items: list[Any]
    cursor: Cursor  # just after them
    ends_data_epoch: bool


class _NoItemsError(InputError):
    """A stream has nothing to give in a data epoch."""


@dataclass(kw_only=True)
class StreamSampler(Sampler):
    """The sampler of anything that can only be iterated. Every process reads all of it, and keeps its own part.

    A resume finds its place in one of two ways. A stateful stream loads its `state_dict`, and the state of its cursor
    is `{"stream": that state_dict, "ran_out": bool}`. Any other stream is replayed, which is to read it again up to the
    cursor. That cursor's state is `{"last": the digest of the last item}`, by which the replay is checked.
    """

    stream: Iterable[Any]
    replay: bool | None = None  # the config's `data.replay`
    may_differ: bool = False  # the config's `data.allow_differences`
    advice: str | None = None  # what to do about it, if the stream is known to shuffle without a seed

    def __post_init__(self) -> None:
        # The generators of a user's batch sampler decide the order of the samples, so they are left alone.
        to_seed = None if self.yields == "index lists" else self.stream
        self.generators = UserGenerators(to_seed, self.name, is_stream=True)
        self._last_replayed: int | None = None  # the digest of the last item that a replay has passed over

    @cached_property
    def stateful(self) -> bool:
        """Whether a resume loads the stream's own state, and does not replay it."""
        replay = self.replay
        if replay is None:
            replay = _shuffles_in_a_buffer(self.stream)
        return not replay and hasattr(self.stream, "state_dict") and hasattr(self.stream, "load_state_dict")

    @property
    def replays_earlier_epochs(self) -> bool:
        """Whether the stream can get to a data epoch only by reading those before it."""
        return not self.stateful and self._epoch_setter() is None

    def start(self) -> Cursor:
        return Cursor(state=self.state())

    def state(self, ran_out: bool = False) -> Any:
        """Return a cursor's state for where the stream stands, or None if the stream is not stateful.

        A stream that `ran_out` may already be in its next data epoch, which its own state then describes.
        """
        if not self.stateful:
            return None
        stream: Any = self.stream
        return {"stream": copy.deepcopy(stream.state_dict()), "ran_out": ran_out}

    def batches(self, cursor: Cursor, once: bool = False) -> Iterator[Batch]:
        try:
            yield from self._batches(cursor, once)
        except _NoItemsError as error:
            if self.splitter.processes == 1:
                raise InputError(str(error)) from None
            # The other processes may have a batch, and wait for this one in its collective.
            reading = Reading(self.name, "has no more samples", advice=self.advice, error=str(error))
            yield Batch([], samples=0, rounds=0, data_epoch=cursor.data_epoch, cursor=cursor, reading=reading)

    def _batches(self, cursor: Cursor, once: bool) -> Iterator[Batch]:
        is_first = True
        compared = _COMPARED_IN_FIRST_BATCH
        for group in self.groups(cursor, once):
            if self.yields == "batches":
                batch = self._batch_of_ready_made(group, compared)
            else:
                batch = self._batch_of_samples(group, compared)

            if not once:
                batch.cursor = self.marked(group.cursor, group.items[-1])
            if is_first:
                self.check_replay(cursor)
                is_first = False
            compared = _COMPARED_IN_FIRST_BATCH if group.ends_data_epoch else _COMPARED_IN_OTHER_BATCHES
            yield batch

    def _batch_of_samples(self, group: ItemGroup, compared: int) -> Batch:
        """Return the batch of a group of samples, or of a group whose one item is a list of indices."""
        samples = group.items
        position = group.cursor.offset - len(group.items)
        if self.yields == "index lists":
            samples = list(group.items[0])
            position <<= 32  # the lists have any length, so each gets a range of positions to itself

        batch = Batch(
            micro_batches=self.splitter.cut(samples, position),
            samples=len(samples),
            rounds=self.splitter.rounds(len(samples)),
            data_epoch=group.cursor.data_epoch,
            cursor=group.cursor,
            ends_data_epoch=group.ends_data_epoch,
            pick=lambda places: [samples[place] for place in places],
        )
        if self.splitter.processes > 1:
            sketches = [sketch_of(samples[index]) for index in _spread(len(samples), compared)]
            batch.reading = self._reading_of(batch, sketches)
        return batch

    def _batch_of_ready_made(self, group: ItemGroup, compared: int) -> Batch:
        """Return the batch of a group of ready-made batches, each of which is one micro-batch."""
        items = group.items
        sizes = [count_samples(item) for item in items]
        position = group.cursor.offset - len(items)
        processes = self.splitter.processes

        micro_batches = []
        for index in range(self.splitter.rank, len(items), processes):
            micro = MicroBatch(index, position + index, items[index], weight=sizes[index], round=index // processes)
            micro_batches.append(micro)

        batch = Batch(
            micro_batches=micro_batches,
            samples=sum(sizes),
            rounds=ceil_div(len(items), processes),
            data_epoch=group.cursor.data_epoch,
            cursor=group.cursor,
            ends_data_epoch=group.ends_data_epoch,
        )
        if processes > 1:
            batch.reading = self._reading_of(batch, _sketches_of_rows(items, sizes, compared))
        return batch

    def _reading_of(self, batch: Batch, sketches: list[Sketch]) -> Reading:
        verb = "ends" if batch.ends_data_epoch else "goes on"
        extent = f"{verb} after item {batch.cursor.offset}"
        if self.length is not None:
            extent += f" of {self.length}"
        extent += f", with a batch of {batch.samples}"
        return Reading(self.name, extent, sketches, self.advice, has_no_noise=self.yields == "index lists")

    def marked(self, cursor: Cursor, last_item: Any) -> Cursor:
        """Return the cursor after an item, with what `check_replay` needs if the stream has no state of its own."""
        if self.stateful:
            return cursor
        return cursor._replace(state={"last": _digest_of_item(last_item)})

    def check_replay(self, cursor: Cursor) -> None:
        """Raise if the replay up to a cursor, which has just been made, did not end with the item that it did then."""
        if not cursor.state or not cursor.offset or "last" not in cursor.state or self.may_differ:
            return
        if self._last_replayed == cursor.state["last"]:
            return
        advice = self.advice or "Give each shuffle and generator in it a fixed seed, or give it a state_dict."
        raise InputError(
            f"{self.name} gave other samples when it was read again up to the checkpoint's place, so this run would "
            f"repeat or miss some. {advice} {ALLOW_DIFFERENCES}"
        )

    def groups(self, cursor: Cursor, once: bool = False) -> Iterator[ItemGroup]:
        """Yield the items of each batch after a cursor: without end or, if `once`, to the data epoch's end."""
        cursor = self._prepare_to_read_from(cursor)
        while True:
            groups = self._groups_of_epoch(cursor)
            current = next(groups, None)
            if current is None and cursor.offset == 0:
                if cursor.state:  # the stream had run out, and had not moved on to its next data epoch by itself
                    cursor = Cursor(cursor.data_epoch)
                    continue
                raise self._no_items_error(cursor.data_epoch)

            if current is not None:
                yield current
                yield from groups
            if once:
                return
            cursor = Cursor(cursor.data_epoch + 1)

    def _prepare_to_read_from(self, cursor: Cursor) -> Cursor:
        """Replay the earlier data epochs if the stream needs that, and return the cursor to read from.

        The returned cursor has a state only if the stream is to load it.
        """
        if self.stateful and cursor.state and "stream" in cursor.state:
            if cursor.state["ran_out"]:
                return Cursor(cursor.data_epoch + 1, 0, cursor.state)
            return cursor

        if self._epoch_setter() is None:  # the stream may count its data epochs, or have its own generator
            for data_epoch in range(cursor.data_epoch):
                for _ in self._groups_of_epoch(Cursor(data_epoch)):
                    pass
        return cursor._replace(state=None)

    def _no_items_error(self, data_epoch: int) -> _NoItemsError:
        if data_epoch == 0:
            return _NoItemsError(str(self.no_batch_error()))
        return _NoItemsError(f"{self.name} can be read only once. Give an iterable that starts again, not a generator.")

    def _groups_of_epoch(self, cursor: Cursor) -> Iterator[ItemGroup]:
        """Yield the items of each batch in the rest of the cursor's data epoch."""
        items = self.items(cursor)
        offset = cursor.offset
        ahead: list[Any] = []

        def room(count: int) -> int:
            return count if self.limit is None else max(0, min(count, self.limit - offset))

        while True:
            wanted = room(self.batch_size)
            group = ahead + list(itertools.islice(items, wanted - len(ahead)))
            if not group or (self.drop_last and len(group) < self.batch_size):
                return
            offset += len(group)
            after = Cursor(cursor.data_epoch, offset, self.state(ran_out=len(group) < wanted))
            # Only reading ahead tells which batch is the last. That takes no more than the next will hold.
            least = self.batch_size if self.drop_last else 1
            ahead = list(itertools.islice(items, room(least)))
            yield ItemGroup(group, after, ends_data_epoch=len(ahead) < least)
            if len(ahead) < least:
                return

    def items(self, cursor: Cursor) -> Iterator[Any]:
        """Bring the stream to a cursor, and return the items in the rest of that data epoch."""
        epoch_seed = derive(self.seed, Purpose.STREAM, cursor.data_epoch)
        seed_host(epoch_seed)
        self.generators.seed(epoch_seed)
        self._set_epoch(cursor.data_epoch)

        if cursor.state is not None:
            stream: Any = self.stream
            stream.load_state_dict(copy.deepcopy(cursor.state["stream"]))
            return self._seeded_items(iter(stream), epoch_seed, first_position=cursor.offset)

        items = self._seeded_items(iter(self.stream), epoch_seed, first_position=0)
        last_replayed = deque(itertools.islice(items, cursor.offset), maxlen=1)
        if last_replayed:
            self._last_replayed = _digest_of_item(last_replayed[0])
        return items

    def _seeded_items(self, iterator: Iterator[Any], epoch_seed: int, first_position: int) -> Iterator[Any]:
        """Yield an iterator's items, each read under a seed that follows from its position."""
        for position in itertools.count(first_position):
            seed = mix(epoch_seed, position)
            seed_host(seed)
            self.generators.seed(seed)
            item = next(iterator, _END)
            if item is _END:
                return
            yield item

    def _set_epoch(self, data_epoch: int) -> None:
        """Call each `set_epoch` of the stream, its sampler and the datasets in it, once."""
        setters = [self._epoch_setter(), *epoch_setters(self.stream)]
        for setter in dict.fromkeys(setters):
            if setter is not None:
                setter(data_epoch)

    def _epoch_setter(self) -> Callable[[int], object] | None:
        """Return the `set_epoch` of the stream or else of its sampler, since a BatchSampler hides its sampler's."""
        for owner in (self.stream, getattr(self.stream, "sampler", None)):
            setter: Callable[[int], object] | None = getattr(owner, "set_epoch", None)
            if setter:
                return setter
        return None


def _digest_of_item(item: Any) -> int:
    return digest_of([sketch_of(item)])


def _sketches_of_rows(batches: list[Any], sizes: list[int], most: int) -> list[Sketch]:
    """Return sketches of up to `most` samples, spread from the first to the last of these ready-made batches."""
    starts = [0, *itertools.accumulate(sizes)]
    sketches = []
    for sample in _spread(starts[-1], most):
        index = bisect.bisect(starts, sample) - 1
        sketches.append(sketch_of(batches[index], row=sample - starts[index], rows=sizes[index]))
    return sketches


def _spread(length: int, most: int) -> Iterable[int]:
    """Return up to `most` evenly spaced indices below `length`, with the first and the last among them."""
    if length <= most:
        return range(length)
    return [number * (length - 1) // (most - 1) for number in range(most)]


def _shuffles_in_a_buffer(stream: Any) -> bool:
    """Return whether `stream` is a shuffled `datasets` stream, whose state leaves out the samples in its buffer."""
    if not type(stream).__module__.startswith("datasets.iterable"):
        return False
    if "BufferShuffled" in type(stream).__name__:
        return True
    for value in vars(stream).values():
        parts = value if isinstance(value, list) else [value]
        if any(_shuffles_in_a_buffer(part) for part in parts):
            return True
    return False
