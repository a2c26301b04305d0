"""What kind of data the user gave, and so in which order and by what means it is read."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils import data as torch_data

from runner.config.schema import Config
from runner.data.batch import Dealer
from runner.data.computed import ComputedOrder
from runner.data.fetch import Collate, Fetcher, fetcher_for, uncollated
from runner.data.order import Order, Yield
from runner.data.shards import ShardedOrder, Shards
from runner.data.streamed import StreamedOrder
from runner.errors import InputError
from runner.seeds import Purpose, derive


@dataclass
class Source:
    order: Order
    fetcher: Fetcher
    workers: int
    init_worker: Callable[[int], None] | None = None


def batch_size_of(data: Any, config: Config) -> int | None:
    """The samples in a training batch, where it is fixed."""
    if not isinstance(data, torch_data.DataLoader):
        return config.data.batch_size
    size = data.batch_size or getattr(data.batch_sampler, "batch_size", None)
    if config.data.batch_size not in (None, size):
        raise InputError(
            f"data.batch_size is {config.data.batch_size}, but the DataLoader's is {size}. "
            "A DataLoader's batch is the global batch: remove data.batch_size."
        )
    return size


class SourceMaker:
    """For one set: `name` is `data.train`, or the key of a validation or test set."""

    def __init__(self, name: str, config: Config, dealer: Dealer) -> None:
        self._name, self._dealer, self._data, self._train = name, dealer, config.data, config.train
        self._split = name.split(".")[1]
        self._is_training = self._split == "train"
        self._seed = config.seed if self._is_training else derive(config.seed, Purpose.EVALUATION)
        self._workers = config.data.workers

    def make(self, data: Any, batch_size: int | None, collate: Collate | None) -> Source:
        source = self._by_kind(data, batch_size, collate)
        self._apply_limit(source.order)
        if source.order.steps_left() == 0:
            raise source.order.empty()
        return source

    def _by_kind(self, data: Any, batch_size: int | None, collate: Collate | None) -> Source:
        name, settings, is_training = self._name, self._data, self._is_training
        if isinstance(data, torch_data.DataLoader):
            if is_training and (collate or settings.drop_last):
                raise InputError(
                    f"{name} is a DataLoader. Set collate and drop_last on it, and remove them from the config."
                )
            return self._from_loader(data)
        if self._is_ready_made(data, batch_size):
            if is_training and (batch_size or settings.micro_batch_size or collate):
                raise InputError(
                    f"{name} is a {type(data).__name__}, so it yields ready-made batches. Remove data.batch_size, "
                    "data.micro_batch_size and data.collate; or, if it yields samples, make it an IterableDataset."
                )
            return self._from_batches(data, None)
        if batch_size is None:
            raise InputError(f"{name} yields samples, and data.batch_size is not set. Set it.")
        shuffle, drop_last = is_training and settings.shuffle, is_training and settings.drop_last
        return self._from_samples(data, batch_size, collate or torch_data.default_collate, shuffle, drop_last)

    def _is_ready_made(self, data: Any, batch_size: int | None) -> bool:
        if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")) or isinstance(data, str):
            raise InputError(
                f"{self._name} is a {type(data).__name__}. Give a dataset, a stream, a DataLoader or batches."
            )
        if self._data.batches_per_step:
            return True
        if isinstance(data, torch_data.Dataset):
            return False
        return not hasattr(data, "__getitem__") or (batch_size is None and isinstance(data, list | tuple))

    def _from_batches(self, batches: Any, collate: Collate | None) -> Source:
        count = (self._data.batches_per_step or 1) if self._is_training else self._dealer.processes
        return self._in_one_reader(self._streamed(batches, "batches", count), collate)

    def _from_samples(self, data: Any, batch_size: int, collate: Collate, shuffle: bool, drop_last: bool) -> Source:
        if isinstance(data, Shards) and self._is_training:
            if not (self._train.steps or self._train.steps_per_epoch) or self._data.limit_train:
                raise InputError(
                    "Shards never end. Set train.steps or train.steps_per_epoch, and not data.limit_train."
                )
            sharded = self._order(ShardedOrder, batch_size=batch_size, shards=data, replay=self._data.replay)
            return self._in_one_reader(sharded, collate)
        if isinstance(data, torch_data.IterableDataset):
            return self._in_one_reader(self._streamed(data, "samples", batch_size, drop_last), collate)
        if (length := _length(data)) is None:
            raise InputError(f"{self._name} has no length. Give it a __len__, or make it an IterableDataset.")
        order = self._order(ComputedOrder, batch_size=batch_size, drop_last=drop_last, length=length, shuffle=shuffle)
        return Source(order, fetcher_for(data, self._seed, collate), self._workers)

    def _from_loader(self, loader: torch_data.DataLoader[Any]) -> Source:
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if isinstance(sampler, torch_data.DistributedSampler):
            raise InputError(
                f"{self._name} has a DistributedSampler. Lockstep deals each batch to the processes itself: "
                "remove the sampler, and give the DataLoader the global batch size."
            )
        self._workers = self._workers or loader.num_workers
        dataset, collate = loader.dataset, loader.collate_fn
        is_stream = isinstance(dataset, torch_data.IterableDataset)
        if loader.batch_sampler is None:
            # A copy without workers, which would otherwise be started inside a worker.
            batches = (
                dataset if is_stream else torch_data.DataLoader(dataset, None, sampler=sampler, collate_fn=uncollated)
            )
            source = self._from_batches(batches, collate)
        elif loader.batch_size and (is_stream or _is_plain(sampler, dataset)):
            shuffle = isinstance(sampler, torch_data.RandomSampler)
            source = self._from_samples(dataset, loader.batch_size, collate, shuffle, loader.drop_last)
        else:
            order = self._streamed(loader.batch_sampler, "index lists", 1)
            source = Source(order, fetcher_for(dataset, self._seed, collate), self._workers)
        source.init_worker = loader.worker_init_fn
        return source

    def _streamed(self, stream: Any, yields: Yield, batch_size: int, drop_last: bool = False) -> Order:
        own = {"stream": stream, "length": _length(stream), "yields": yields, "replay": self._data.replay}
        return self._order(StreamedOrder, batch_size=batch_size, drop_last=drop_last, **own)

    def _order(self, kind: type[Order], **fields: Any) -> Order:
        return kind(name=self._name, seed=self._seed, dealer=self._dealer, **fields)

    def _in_one_reader(self, order: Order, collate: Collate | None) -> Source:
        # Several workers would each read their own part, in an order that follows their number.
        return Source(order, Fetcher(self._seed, collate), min(1, self._workers))

    def _apply_limit(self, order: Order) -> None:
        key = f"limit_{self._split}"
        limit = getattr(self._data, key)
        # Held-out ready-made batches are grouped by the process count, which must not decide how many are used.
        one_by_one = order.yields == "batches" and not self._is_training
        if isinstance(limit, float):
            if (count := order.length if one_by_one else order.steps_left()) is None:
                raise InputError(f"data.{key} is a fraction, but {self._name} has no length. Give a count.")
            limit = max(1, math.floor(limit * count + 1e-9))
        order.limit = limit and limit * (1 if one_by_one else order.batch_size)


def _is_plain(sampler: Any, dataset: Any) -> bool:
    """Whether a sampler is what `shuffle=True` or `shuffle=False` makes, which the computed order can stand in for."""
    if type(sampler) is torch_data.RandomSampler and (sampler.replacement or sampler.generator is not None):
        return False
    return type(sampler) in (torch_data.RandomSampler, torch_data.SequentialSampler) and len(sampler) == len(dataset)


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None
