"""A large stream that is read only once across the processes."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import IterableDataset

from runner.data.batch import Batch, Dealer
from runner.data.order import Order
from runner.data.streamed import StreamedOrder
from runner.errors import InputError
from runner.progress import Cursor
from runner.seeds import derive


class Shards(IterableDataset[Any]):
    """Streams of samples that each fill an equal part of every training batch, and each start again when they end.

    A shard is read by one process only, and the batches are the same on any process count.
    """

    def __init__(self, streams: Iterable[Iterable[Any]]) -> None:
        self.streams = list(streams)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.streams)


@dataclass(kw_only=True)
class ShardedOrder(Order):
    """Its cursor's state is a dict of cursors by shard, of which each process knows only its own."""

    shards: Shards
    replay: bool | None

    def __post_init__(self) -> None:
        count = len(self.shards.streams)
        if not count:
            raise self.empty()
        if self.batch_size % count:
            raise InputError(f"{self.name} has {count} shards. Make data.batch_size a multiple of that.")

    def batches(self, cursor: Cursor, once: bool = False) -> Iterator[Batch]:
        count = len(self.shards.streams)
        share, cutter = self.batch_size // count, Dealer(self.dealer.micro_batch_size)
        own = range(self.dealer.rank, count, self.dealer.processes)
        cursors = {shard: Cursor(*(cursor.state or {}).get(shard, ())) for shard in own}
        readers = {shard: self._reader(shard).groups(cursors[shard]) for shard in own}
        rounds = cutter.count(share) * -(-count // self.dealer.processes)
        for offset in itertools.count(cursor.offset, self.batch_size):
            micro_batches = []
            for shard, reader in readers.items():
                groups = list(itertools.islice(reader, share))
                cursors[shard] = groups[-1][1]
                samples = [items[0] for items, _, _ in groups]
                micro_batches += cutter.cut(samples, offset + shard * share, shard * cutter.count(share))
            state = {shard: tuple(each) for shard, each in cursors.items()}
            yield Batch(micro_batches, self.batch_size, rounds, 0, Cursor(0, offset + self.batch_size, state))

    def _reader(self, shard: int) -> StreamedOrder:
        return StreamedOrder(
            name=f"shard {shard} of {self.name}",
            seed=derive(self.seed, shard),
            dealer=replace(self.dealer, rank=0, processes=1),
            batch_size=1,
            stream=self.shards.streams[shard],
            replay=self.replay,
        )
