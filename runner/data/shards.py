"""Streams that the processes and their workers share out, so that each sample is read once."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from runner.data.batch import Batch, BatchSplitter
from runner.data.generators import OwnGenerators
from runner.data.samplers import Sampler, permute
from runner.data.streams import StreamSampler
from runner.runtime.errors import InputError
from runner.runtime.progress import Cursor
from runner.runtime.seeds import Purpose, derive

ENDLESS_SHARDS = "Shards never end. Set train.steps, train.tokens or train.steps_per_epoch, and not data.limit_train."
Groups = Iterator[tuple[list[Any], Cursor]]  # a lane's samples of each batch, and its place after them


class Shards(IterableDataset[Any]):
    """Streams of samples, dealt to lanes that each fill an equal part of every training batch, and never end.

    A lane is read by one worker of one process, and the batches are the same on any count of either.

    Args:
        streams: Iterables of samples, or a stream of `datasets`, which stands for its shards.
        lanes: How many are read at once. Each lane then reads its streams one after another, in a new order at each
            pass. Default: one for each stream. `data.batch_size` must be a multiple of it.
    """

    def __init__(self, streams: Iterable[Iterable[Any]], lanes: int | None = None) -> None:
        is_one = isinstance(streams, IterableDataset) and hasattr(streams, "num_shards") and hasattr(streams, "shard")
        self.streams: Sequence[Iterable[Any]] = _ShardsOf(streams) if is_one else list(streams)
        if lanes is not None and not (type(lanes) is int and 1 <= lanes <= len(self.streams)):
            raise InputError(f"Shards has lanes={lanes}. Give a count from 1 up to its {len(self.streams)} streams.")
        self.lanes = lanes

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.streams)


@dataclass
class _ShardsOf(Sequence[Any]):
    """Each is made when it is asked for, since that copies the whole stream's list of files."""

    stream: Any

    def __len__(self) -> int:
        return int(self.stream.num_shards)

    def __getitem__(self, index: Any) -> Any:
        return self.stream.shard(len(self), range(len(self))[index])


@dataclass(kw_only=True)
class ShardSampler(Sampler):
    """For `Shards`. Its cursor's state is a dict of cursors by lane, of which each process knows only its own."""

    shards: Shards
    replay: bool | None
    seeds_own: bool
    worker: int = 0
    workers: int = 1

    def __post_init__(self) -> None:
        self.lanes = self.shards.lanes or len(self.shards.streams)
        if not self.lanes:
            raise self.empty()
        if self.batch_size % self.lanes:
            what = "lanes" if self.shards.lanes else "shards"
            raise InputError(
                f"{self.name} has {self.lanes} {what}. Make data.batch_size a multiple of that, or give it a number "
                "of lanes that divides the batch."
            )
        self._own = range(self.splitter.rank, self.lanes, self.splitter.processes)[self.worker :: self.workers]
        self._readers = {} if self.shards.lanes else {shard: self._reader(shard) for shard in self._own}

    def parts(self, workers: int) -> list["ShardSampler"]:
        """Samplers that share this process's lanes out. `merged` makes one batch of theirs."""
        count = max(1, min(workers, len(self._own)))
        return [replace(self, worker=worker, workers=count) for worker in range(count)]

    def batches(self, cursor: Cursor, once: bool = False) -> Iterator[Batch]:
        share, cutter = self.batch_size // self.lanes, BatchSplitter(self.splitter.micro_batch_size)
        read = self._in_turn if self.shards.lanes else self._again_and_again
        lanes = {lane: read(lane, Cursor(*(cursor.state or {}).get(lane, ())), share) for lane in self._own}
        most_lanes = -(-self.lanes // self.splitter.processes)
        rounds = cutter.count(share) * most_lanes
        for offset in itertools.count(cursor.offset, self.batch_size):
            micro_batches, state = [], {}
            for lane, groups in lanes.items():
                samples, after = next(groups)
                state[lane] = tuple(after)
                for micro in cutter.cut(samples, offset + lane * share, lane * cutter.count(share)):
                    micro.round = micro.round * most_lanes + lane // self.splitter.processes
                    micro_batches.append(micro)
            yield Batch(micro_batches, self.batch_size, rounds, 0, Cursor(0, offset + self.batch_size, state))

    def _again_and_again(self, shard: int, cursor: Cursor, share: int) -> Groups:
        one_by_one = self._readers[shard].groups(cursor)
        while groups := list(itertools.islice(one_by_one, share)):
            yield [items[0] for items, _, _ in groups], groups[-1][1]

    def _in_turn(self, lane: int, cursor: Cursor, share: int) -> Groups:
        """Its cursor counts the streams that the lane has finished, so a resume replays only part of one."""
        own, samples, empty = range(lane, len(self.shards.streams), self.lanes), [], 0
        turn, offset, state = cursor
        while empty < 2 * len(own):
            passes, place = divmod(turn, len(own))
            key = derive(self.seed, Purpose.SHUFFLE, lane, passes)
            reader = self._reader(own[permute(np.array([place]), len(own), key)[0]])
            # Else its generators would be where its earlier passes left them, which a resume does not repeat.
            OwnGenerators(reader.stream, reader.name).seed(derive(reader.seed, Purpose.STREAM, passes))
            for sample in reader.items(Cursor(passes, offset, state if reader.stateful else None)):
                samples.append(sample)
                offset += 1
                if len(samples) == share:
                    yield samples, Cursor(turn, offset, reader.state())
                    samples = []
            turn, offset, state, empty = turn + 1, 0, None, 0 if offset else empty + 1
        raise InputError(
            f"The streams of lane {lane} of {self.name} are empty, or can be read only once. Give fewer lanes, and "
            "iterables that start again."
        )

    def _reader(self, shard: int) -> StreamSampler:
        return StreamSampler(
            name=f"shard {shard} of {self.name}",
            seed=derive(self.seed, shard),
            splitter=replace(self.splitter, rank=0, processes=1),
            batch_size=1,
            stream=self.shards.streams[shard],
            replay=self.replay,
            seeds_own=self.seeds_own,
        )


def merged(parts: Sequence[Batch]) -> Batch:
    """One process's batch, from those of its workers."""
    micro_batches = sorted((micro for part in parts for micro in part.micro_batches), key=lambda micro: micro.index)
    state = {lane: place for part in parts for lane, place in part.cursor.state.items()}
    return replace(parts[0], micro_batches=micro_batches, cursor=parts[0].cursor._replace(state=state))
