"""Streams that the processes and their workers share out, so that each sample is read once."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from runner.data.batch import Batch, BatchSplitter, ceil_div
from runner.data.generators import UserGenerators
from runner.data.samplers import Sampler, permute
from runner.data.streams import StreamSampler
from runner.runtime.errors import InputError
from runner.runtime.progress import Cursor
from runner.runtime.seeds import Purpose, derive

ENDLESS_SHARDS = "Shards never end. Set train.steps, train.tokens or train.steps_per_epoch, and not data.limit_train."

_KNOWN_AT = "known at"  # in a cursor's state: the earlier offset at which the lanes were where it has them

_LaneReader = Iterator[tuple[list[Any], Cursor]]  # yields a lane's samples of each batch, and its place after them


class Shards(IterableDataset[Any]):
    """Streams of samples, dealt to lanes that each fill an equal part of every training batch, and never end.

    A lane is read by one worker of one process, and the batches are the same on any count of either.

    Args:
        streams: Iterables of samples, or a stream of `datasets`, which stands for its shards.
        lanes: How many are read at once. Each lane then reads its streams one after another, in a new order at each
            pass. Default: one for each stream. `data.batch_size` must be a multiple of it.
    """

    def __init__(self, streams: Iterable[Iterable[Any]], lanes: int | None = None) -> None:
        self.streams: Sequence[Iterable[Any]]
        if isinstance(streams, IterableDataset) and hasattr(streams, "num_shards") and hasattr(streams, "shard"):
            self.streams = _ShardsOf(streams)
        else:
            self.streams = list(streams)
        if lanes is not None and not (type(lanes) is int and 1 <= lanes <= len(self.streams)):
            raise InputError(f"Shards has lanes={lanes}. Give a count from 1 up to its {len(self.streams)} streams.")
        self.lanes = lanes

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.streams)


@dataclass
class _ShardsOf(Sequence[Any]):
    """The shards of a `datasets` stream. Each is made when it is asked for, since that copies the list of all files."""

    stream: Any

    def __len__(self) -> int:
        return int(self.stream.num_shards)

    def __getitem__(self, index: Any) -> Any:
        shard = range(len(self))[index]  # raises the IndexError that ends an iteration
        return self.stream.shard(len(self), shard)


@dataclass(kw_only=True)
class ShardSampler(Sampler):
    """The sampler of `Shards`. It reads only the lanes of this process, or of one of its workers.

    The state of its cursor is a dict of cursors by lane, of which each process knows only its own.
    """

    shards: Shards
    replay: bool | None  # the config's `data.replay`
    may_differ: bool = False  # the config's `data.allow_differences`
    worker: int = 0
    workers: int = 1

    def __post_init__(self) -> None:
        self.lanes = self.shards.lanes or len(self.shards.streams)
        if self.lanes == 0:
            raise self.no_batch_error()
        self.check_batch_size(self.batch_size, "data.batch_size")

        lanes_of_process = range(self.splitter.rank, self.lanes, self.splitter.processes)
        self._local_lanes = lanes_of_process[self.worker :: self.workers]
        self._shard_samplers: dict[int, StreamSampler] = {}
        if not self.shards.lanes:  # each shard is a lane
            self._shard_samplers = {shard: self._sampler_of(shard) for shard in self._local_lanes}

    def check_batch_size(self, size: int, key: str) -> None:
        """Raise unless each lane can give an equal share of a batch of this size, which the config has under `key`."""
        if size % self.lanes != 0:
            what = "lanes" if self.shards.lanes else "shards"
            raise InputError(
                f"{self.name} has {self.lanes} {what}. Make {key} a multiple of that, or give it a number "
                "of lanes that divides the batch."
            )

    def split_among_workers(self, workers: int) -> list["ShardSampler"]:
        """Return samplers that share out this process's lanes. `merge_worker_batches` makes one batch of theirs."""
        count = max(1, min(workers, len(self._local_lanes)))
        return [replace(self, worker=worker, workers=count) for worker in range(count)]

    def batches(self, cursor: Cursor, once: bool = False) -> Iterator[Batch]:
        readers = {lane: self._read_lane(lane, cursor) for lane in self._local_lanes}
        # A lane's samples all stay on its process, so they are cut as for a single one.
        lane_splitter = BatchSplitter(self.splitter.micro_batch_size)
        most_lanes_per_process = ceil_div(self.lanes, self.splitter.processes)

        offset = cursor.offset
        while True:
            samples_per_lane = self._samples_per_lane()
            micro_batches_per_lane = lane_splitter.count(samples_per_lane)
            rounds = micro_batches_per_lane * most_lanes_per_process
            micro_batches = []
            lane_cursors = {}
            for lane, reader in readers.items():
                samples, lane_cursor = next(reader)
                lane_cursors[lane] = tuple(lane_cursor)
                position = offset + lane * samples_per_lane
                for micro in lane_splitter.cut(samples, position, first_index=lane * micro_batches_per_lane):
                    micro.round = micro.round * most_lanes_per_process + lane // self.splitter.processes
                    micro_batches.append(micro)
            offset += self.batch_size
            after = Cursor(data_epoch=0, offset=offset, state=lane_cursors)
            yield Batch(micro_batches, self.batch_size, rounds, data_epoch=0, cursor=after)

    def _samples_per_lane(self) -> int:
        return self.batch_size // self.lanes

    def _read_lane(self, lane: int, cursor: Cursor) -> _LaneReader:
        """Yield a lane's samples from where `cursor` has it, its share of a batch at a time."""
        lane_cursor = Cursor()
        if cursor.state and lane in cursor.state:
            lane_cursor = Cursor(*cursor.state[lane])
        read = self._read_shards_in_turn if self.shards.lanes else self._read_one_shard
        if cursor.state and cursor.state.get(_KNOWN_AT, cursor.offset) < cursor.offset:
            behind = (cursor.offset - cursor.state[_KNOWN_AT]) // self.lanes
            stride = math.gcd(behind, self._samples_per_lane())
            passed_over = read(lane, lane_cursor, lambda: stride)
            for _ in range(behind // stride):
                _, lane_cursor = next(passed_over)
        return read(lane, lane_cursor, self._samples_per_lane)

    def _read_one_shard(self, shard: int, cursor: Cursor, count: Callable[[], int]) -> _LaneReader:
        """Read a lane that is a single shard, which starts again whenever it ends."""
        sampler = self._shard_samplers[shard]
        groups = sampler.groups(cursor)  # of one sample each
        taken = list(itertools.islice(groups, count()))
        sampler.check_replay(cursor)
        while True:
            samples = [group.items[0] for group in taken]
            yield samples, sampler.marked(taken[-1].cursor, samples[-1])
            taken = list(itertools.islice(groups, count()))

    def _read_shards_in_turn(self, lane: int, cursor: Cursor, count: Callable[[], int]) -> _LaneReader:
        """Read a lane's shards one after another, in a new order at each pass.

        The lane's cursor counts the shards that it has finished in place of data epochs, so a resume replays only part
        of one shard.
        """
        shards = range(lane, len(self.shards.streams), self.lanes)
        finished_shards, offset, state = cursor
        samples = []
        empty_in_a_row = 0
        while empty_in_a_row < 2 * len(shards):  # that many take in a whole pass, wherever they start
            passes, place = divmod(finished_shards, len(shards))
            key = derive(self.seed, Purpose.SHUFFLE, lane, passes)
            shuffled_place = permute(np.array([place]), len(shards), key)[0]
            sampler = self._sampler_of(shards[shuffled_place])
            # Else its generators would be where its earlier passes left them, which a resume does not repeat.
            generators = UserGenerators(sampler.stream, sampler.name)
            generators.seed(derive(sampler.seed, Purpose.STREAM, passes))

            has_own_state = sampler.stateful and state and "stream" in state
            items = sampler.items(Cursor(passes, offset, state if has_own_state else None))
            sampler.check_replay(Cursor(passes, offset, state))
            for sample in items:
                samples.append(sample)
                offset += 1
                if len(samples) == count():
                    yield samples, sampler.marked(Cursor(finished_shards, offset, sampler.state()), sample)
                    samples = []

            if offset == 0:
                empty_in_a_row += 1
            else:
                empty_in_a_row = 0
            finished_shards += 1
            offset = 0
            state = None
        raise InputError(
            f"The streams of lane {lane} of {self.name} are empty, or can be read only once. Give fewer lanes, and "
            "iterables that start again."
        )

    def _sampler_of(self, shard: int) -> StreamSampler:
        """Return a sampler that reads all of one shard, a sample at a time."""
        return StreamSampler(
            name=f"shard {shard} of {self.name}",
            seed=derive(self.seed, shard),
            splitter=replace(self.splitter, rank=0, processes=1),
            batch_size=1,
            stream=self.shards.streams[shard],
            replay=self.replay,
            may_differ=self.may_differ,
        )


def as_of_earlier(cursor: Sequence[Any], earlier: Cursor) -> tuple[Any, ...]:
    """Return a cursor whose lanes are to be read on to its offset, from where the `earlier` cursor has them."""
    state = {_KNOWN_AT: earlier.offset} | (earlier.state or {})
    return tuple(Cursor(*cursor)._replace(state=state))


def merge_worker_batches(parts: Sequence[Batch]) -> Batch:
    """Return one process's batch, made of the parts that its workers have read."""
    micro_batches = []
    lane_cursors = {}
    for part in parts:
        micro_batches.extend(part.micro_batches)
        lane_cursors.update(part.cursor.state)
    micro_batches.sort(key=lambda micro: micro.index)

    first = parts[0]
    return replace(first, micro_batches=micro_batches, cursor=first.cursor._replace(state=lane_cursors))
