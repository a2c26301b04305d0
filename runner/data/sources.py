"""What kind of data the user gave, and so in which order and by what means it is read."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch.utils import data as torch_data

from runner.config.schema import DataSection
from runner.data.batch import BatchSplitter
from runner.data.contents import wrapped
from runner.data.fetch import Collate, Fetcher, fetcher_for, uncollated
from runner.data.libraries import shuffles_without_seed, splits_by_rank
from runner.data.mixture import Mixture, MixtureSampler
from runner.data.samplers import IndexSampler, Sampler, Yield
from runner.data.shards import ENDLESS_SHARDS, Shards, ShardSampler
from runner.data.streams import StreamSampler
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.seeds import Purpose, derive


@dataclass
class Source:
    """One set of data: what picks each batch's samples, what fetches them, and how many workers share that."""

    sampler: Sampler
    fetcher: Fetcher
    workers: int
    dataset: Any = None  # if it is map-style, and the fetcher reads it
    init_worker: Callable[[int], None] | None = None


def batch_size_of(data: Any, settings: DataSection) -> int | None:
    """The samples in a training batch, where it is fixed."""
    if not isinstance(data, torch_data.DataLoader):
        return settings.batch_size
    size = data.batch_size or getattr(data.batch_sampler, "batch_size", None)
    if settings.batch_size not in (None, size):
        raise InputError(
            f"data.batch_size is {settings.batch_size}, but the DataLoader's is {size}. "
            "A DataLoader's batch is the global batch: remove data.batch_size."
        )
    return size


class SourceBuilder:
    """Makes the source of one set. `name` is its config key: `data.train`, or that of a validation or test set.

    `as_at_first` is for a run that began when only the global generators were seeded, and `__getitems__` not used.
    """

    def __init__(self, name: str, settings: DataSection, seed: int, splitter: BatchSplitter, as_at_first: bool) -> None:
        self._as_at_first = as_at_first
        self._name, self._splitter, self._data = name, splitter, settings
        self._split = name.split(".")[1]
        self._is_training = self._split == "train"
        self._seed = seed if self._is_training else derive(seed, Purpose.EVALUATION)
        self._workers = settings.workers

    def build(self, data: Any, batch_size: int | None, collate: Collate | None) -> Source:
        source = self._by_kind(data, batch_size, collate)
        if not isinstance(source.sampler, MixtureSampler) and any(isinstance(each, Mixture) for each in wrapped(data)):
            mend = "Give it as data.train itself." if self._is_training else "Give its sources as sets, by name."
            raise InputError(f"{self._name} would read a Mixture's sources without their weights. {mend}")
        self._apply_limit(source.sampler)
        if source.sampler.steps_left() == 0:
            raise source.sampler.empty()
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
        count = (self._data.batches_per_step or 1) if self._is_training else self._splitter.processes
        return self._in_one_reader(self._streamed(batches, "batches", count), collate)

    def _from_samples(self, data: Any, batch_size: int, collate: Collate, shuffle: bool, drop_last: bool) -> Source:
        if isinstance(data, Shards) and self._is_training:
            if self._data.limit_train:
                raise InputError(ENDLESS_SHARDS)
            self._check_order(data, is_shared=False)
            own = {"shards": data, "replay": self._data.replay, "seeds_own": not self._as_at_first}
            sharded = self._sampler(ShardSampler, batch_size=batch_size, **own)
            return replace(self._in_one_reader(sharded, collate), workers=self._workers)  # each gets some lanes
        if isinstance(data, torch_data.IterableDataset):
            return self._in_one_reader(self._streamed(data, "samples", batch_size, drop_last), collate)
        if (length := _length(data)) is None:
            raise InputError(f"{self._name} has no length. Give it a __len__, or make it an IterableDataset.")
        order = {"batch_size": batch_size, "drop_last": drop_last, "length": length, "shuffle": shuffle}
        if isinstance(data, Mixture) and self._is_training:
            return self._indexed(self._sampler(MixtureSampler, mixture=data, **order), data, collate)
        return self._indexed(self._sampler(IndexSampler, **order), data, collate)

    def _from_loader(self, loader: torch_data.DataLoader[Any]) -> Source:
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if isinstance(sampler, torch_data.DistributedSampler):
            raise InputError(
                f"{self._name} has a DistributedSampler. Lockstep splits each batch among the processes itself: "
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
            is_whole = self._split == "predict"  # each sample has its row, in the dataset's order
            shuffle = isinstance(sampler, torch_data.RandomSampler) and not is_whole
            source = self._from_samples(dataset, loader.batch_size, collate, shuffle, loader.drop_last and not is_whole)
        else:
            sampler = self._streamed(loader.batch_sampler, "index lists", 1)
            source = self._indexed(sampler, dataset, collate)
        source.init_worker = loader.worker_init_fn
        return source

    def _streamed(self, stream: Any, yields: Yield, batch_size: int, drop_last: bool = False) -> Sampler:
        own = {"stream": stream, "length": _length(stream), "yields": yields, "replay": self._data.replay}
        own |= {"mend": self._check_order(stream), "seeds_own": yields != "index lists" and not self._as_at_first}
        return self._sampler(StreamSampler, batch_size=batch_size, drop_last=drop_last, **own)

    def _check_order(self, stream: Any, is_shared: bool = True) -> str | None:
        """Refuse a stream that is known to split itself. Return what mends its shuffle, if that has no seed."""
        several = self._splitter.processes > 1
        if several and (mend := splits_by_rank(stream)):
            raise InputError(f"{self._name} is set up to be split by rank, which Lockstep does itself. {mend}")
        # Where several processes read it, they compare what they get.
        if (mend := shuffles_without_seed(stream)) and self._is_training and not (several and is_shared):
            console.warn(f"{self._name} shuffles without a seed, so a resume will repeat and miss samples. {mend}")
        return mend

    def _indexed(self, sampler: Sampler, dataset: Any, collate: Collate) -> Source:
        fetcher = fetcher_for(dataset, self._seed, collate, self._name, self._as_at_first)
        return Source(sampler, fetcher, self._workers, dataset)

    def _sampler(self, kind: type[Sampler], **fields: Any) -> Sampler:
        return kind(name=self._name, seed=self._seed, splitter=self._splitter, **fields)

    def _in_one_reader(self, sampler: Sampler, collate: Collate | None) -> Source:
        # Several workers would each read their own part, in an order that follows their number.
        return Source(sampler, Fetcher(self._seed, collate, self._name, not self._as_at_first), min(1, self._workers))

    def _apply_limit(self, sampler: Sampler) -> None:
        key = f"limit_{self._split}"
        limit = getattr(self._data, key, None)
        # Held-out ready-made batches are grouped by the process count, which must not decide how many are used.
        one_by_one = sampler.yields == "batches" and not self._is_training
        if isinstance(limit, float):
            if (count := sampler.length if one_by_one else sampler.steps_left()) is None:
                raise InputError(f"data.{key} is a fraction, but {self._name} has no length. Give a count.")
            limit = max(1, math.floor(limit * count + 1e-9))
        sampler.limit = limit and limit * (1 if one_by_one else sampler.batch_size)


def _is_plain(sampler: Any, dataset: Any) -> bool:
    """Whether a sampler is what `shuffle=True` or `shuffle=False` makes, which `IndexSampler` can stand in for."""
    if type(sampler) is torch_data.RandomSampler and (sampler.replacement or sampler.generator is not None):
        return False
    return type(sampler) in (torch_data.RandomSampler, torch_data.SequentialSampler) and len(sampler) == len(dataset)


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None
