"""What kind of data the user gave, and so in which order and by what means it is read."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils import data as torch_data

from runner.config.schema import Config
from runner.data.batch import Dealer
from runner.data.fetch import Collate, Fetcher, fetcher_for
from runner.data.orders import ComputedOrder, Order, StreamedOrder
from runner.data.shards import ShardedOrder, Shards
from runner.errors import InputError
from runner.seeds import Purpose, derive


@dataclass
class Source:
    order: Order
    fetcher: Fetcher
    workers: int
    init_worker: Callable[[int], None] | None = None

    @property
    def indexed(self) -> bool:
        """Whether the order yields indices, so that several workers can fetch the samples."""
        return isinstance(self.order, ComputedOrder) or getattr(self.order, "yields", None) == "index lists"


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


def make_source(
    data: Any, name: str, config: Config, dealer: Dealer, batch_size: int | None, collate: Collate | None
) -> Source:
    """`name` is `data.train`, or the key of a validation or test set."""
    split = name.split(".")[1]
    seed = config.seed if split == "train" else derive(config.seed, Purpose.EVALUATION)
    common: dict[str, Any] = {"name": name, "seed": seed, "dealer": dealer}
    if isinstance(data, torch_data.DataLoader):
        if split == "train" and (collate or config.data.drop_last):
            raise InputError(
                f"{name} is a DataLoader. Set collate and drop_last on it, and remove them from the config."
            )
        source = _from_loader(data, config, common)
    elif _is_ready_made(data, config, batch_size):
        if split == "train" and (batch_size or config.data.micro_batch_size or collate):
            raise InputError(
                f"{name} is a {type(data).__name__}, so it yields ready-made batches. Remove data.batch_size, "
                "data.micro_batch_size and data.collate; or, if it yields samples, make it an IterableDataset."
            )
        source = _ready_made(data, config, common, None)
    elif batch_size is None:
        raise InputError(f"{name} yields samples, and data.batch_size is not set. Set it.")
    else:
        common |= {"batch_size": batch_size, "drop_last": split == "train" and config.data.drop_last}
        shuffle = split == "train" and config.data.shuffle
        source = _from_samples(data, config, common, collate or torch_data.default_collate, shuffle)
    _apply_limit(source.order, getattr(config.data, f"limit_{split}"), f"data.limit_{split}")
    if source.order.steps_left() == 0:
        raise source.order.empty()
    return source


def _is_ready_made(data: Any, config: Config, batch_size: int | None) -> bool:
    if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")) or isinstance(data, str):
        raise InputError(f"A {type(data).__name__} is not data. Give a dataset, a stream, a DataLoader or batches.")
    if config.data.batches_per_step:
        return True
    if isinstance(data, torch_data.Dataset):
        return False
    return not hasattr(data, "__getitem__") or (batch_size is None and isinstance(data, list | tuple))


def _ready_made(data: Any, config: Config, common: dict[str, Any], collate: Any) -> Source:
    size = (config.data.batches_per_step or 1) if common["name"] == "data.train" else common["dealer"].processes
    order = StreamedOrder(
        **common, batch_size=size, length=_length(data), stream=data, yields="batches", replay=config.data.replay
    )
    return Source(order, Fetcher(order.seed, collate), min(1, config.data.workers))


def _from_samples(data: Any, config: Config, common: dict[str, Any], collate: Collate, shuffle: bool) -> Source:
    order: Order
    workers, replay = config.data.workers, config.data.replay
    if isinstance(data, Shards) and common["name"] == "data.train":
        if not (config.train.steps or config.train.steps_per_epoch) or config.data.limit_train:
            raise InputError("Shards never end. Set train.steps or train.steps_per_epoch, and not data.limit_train.")
        order = ShardedOrder(**common, shards=data, replay=replay)
    elif isinstance(data, torch_data.IterableDataset):
        order = StreamedOrder(**common, length=_length(data), stream=data, yields="samples", replay=replay)
    elif (length := _length(data)) is None:
        raise InputError(f"{common['name']} has no length. Give it a __len__, or make it an IterableDataset.")
    else:
        order = ComputedOrder(**common, length=length, shuffle=shuffle)
        return Source(order, fetcher_for(data, order.seed, collate), workers)
    # Several workers would each read their own part, in an order that follows their number.
    return Source(order, Fetcher(order.seed, collate), min(1, workers))


def _from_loader(loader: torch_data.DataLoader[Any], config: Config, common: dict[str, Any]) -> Source:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, torch_data.DistributedSampler):
        raise InputError(
            f"{common['name']} has a DistributedSampler. Lockstep deals each batch to the processes itself: "
            "remove the sampler, and give the DataLoader the global batch size."
        )
    config = config.model_copy(deep=True)
    config.data.workers = config.data.workers or loader.num_workers
    dataset, collate = loader.dataset, loader.collate_fn
    is_stream = isinstance(dataset, torch_data.IterableDataset)
    if loader.batch_sampler is None:
        # A copy without workers, which would otherwise be started inside a worker.
        items = dataset if is_stream else torch_data.DataLoader(dataset, None, sampler=sampler, collate_fn=_same)
        source = _ready_made(items, config, common, collate)
    elif loader.batch_size and (is_stream or _is_plain(sampler, dataset)):
        common |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        source = _from_samples(dataset, config, common, collate, isinstance(sampler, torch_data.RandomSampler))
    else:
        lists = loader.batch_sampler
        order = StreamedOrder(
            **common, batch_size=1, length=_length(lists), stream=lists, yields="index lists", replay=config.data.replay
        )
        source = Source(order, fetcher_for(dataset, order.seed, collate), config.data.workers)
    source.init_worker = loader.worker_init_fn
    return source


def _is_plain(sampler: Any, dataset: Any) -> bool:
    """Whether a sampler is what `shuffle=True` or `shuffle=False` makes, which the computed order can stand in for."""
    if type(sampler) is torch_data.RandomSampler and (sampler.replacement or sampler.generator is not None):
        return False
    return type(sampler) in (torch_data.RandomSampler, torch_data.SequentialSampler) and len(sampler) == len(dataset)


def _apply_limit(order: Order, limit: int | float | None, key: str) -> None:
    # Held-out ready-made batches are grouped by the process count, which must not decide how many are used.
    one_by_one = getattr(order, "yields", None) == "batches" and order.name != "data.train"
    if isinstance(limit, float):
        if (count := order.length if one_by_one else order.steps_left()) is None:
            raise InputError(f"{key} is a fraction, but {order.name} has no length. Give a count.")
        limit = max(1, math.floor(limit * count + 1e-9))
    order.limit = limit and limit * (1 if one_by_one else order.batch_size)


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def _same(item: Any) -> Any:
    return item
