"""The choice of a sampler and a fetcher, by the kind of data that the user gave."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch.utils import data as torch_data

from runner.config.schema import DataSection
from runner.data.agreement import ALLOW_DIFFERENCES
from runner.data.batch import BatchSplitter
from runner.data.fetch import Collate, Fetcher, fetcher_for, uncollated
from runner.data.libraries import advice_on_rank_split, advice_on_unseeded_shuffle
from runner.data.mixture import Mixture, MixtureSampler, holds_mixture
from runner.data.samplers import IndexSampler, ItemKind, Sampler
from runner.data.shards import ENDLESS_SHARDS, Shards, ShardSampler
from runner.data.streams import StreamSampler
from runner.runtime.errors import InputError
from runner.runtime.seeds import Purpose, derive


@dataclass
class Source:
    """One set of data: what picks each batch's samples, what fetches them, and how many workers share that."""

    sampler: Sampler
    fetcher: Fetcher
    workers: int
    dataset: Any = None  # if it is map-style, and the fetcher reads it
    init_worker: Callable[[int], None] | None = None  # the `worker_init_fn` of the user's DataLoader


def batch_size_of(data: Any, settings: DataSection) -> int | None:
    """Return the number of samples in a training batch, or None if that is not fixed."""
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
    """Makes the source of one set of data.

    Args:
        name: The set's config key: `data.train`, or that of a validation, test or prediction set.
        settings: The config's `data` section.
        seed: The run's seed.
        splitter: The rule that splits each batch among the processes.
    """

    def __init__(self, name: str, settings: DataSection, seed: int, splitter: BatchSplitter) -> None:
        self._name = name
        self._settings = settings
        self._splitter = splitter
        self._split = name.split(".")[1]  # train, val, test or predict
        self._is_training = self._split == "train"
        self._seed = seed if self._is_training else derive(seed, Purpose.EVALUATION)
        self._workers = settings.workers

    def build(self, data: Any, batch_size: int | None, collate: Collate | None, keeps_whole: bool = False) -> Source:
        """Return the source of a dataset, a stream, a DataLoader or ready-made batches.

        With `keeps_whole`, the processes take a held-out dataset's batches in turn, and none is cut.
        """
        source = self._from_any_kind(data, batch_size, collate)
        if not isinstance(source.sampler, MixtureSampler) and holds_mixture(data):
            advice = "Give it as data.train itself." if self._is_training else "Give its sources as sets, by name."
            raise InputError(f"{self._name} would read a Mixture's sources without their weights. {advice}")

        source.sampler.limit = self._limit_in_items(source.sampler)
        if source.sampler.steps_left() == 0:
            raise source.sampler.no_batch_error()
        if source.sampler.yields == "batches" and not self._is_training:
            source.sampler.group_size = self._splitter.processes
        elif keeps_whole and type(source.sampler) is IndexSampler:
            self._deal_out_batches(source.sampler)
        return source

    def _deal_out_batches(self, sampler: IndexSampler) -> None:
        sampler.limit = sampler.items_in(sampler.steps_left() or 0, sampler.batch_size)
        sampler.drop_last = False
        sampler.splitter = replace(self._splitter, micro_batch_size=sampler.batch_size, is_even=False)
        sampler.group_size = self._splitter.processes
        sampler.batch_size *= sampler.group_size

    def _from_any_kind(self, data: Any, batch_size: int | None, collate: Collate | None) -> Source:
        settings = self._settings
        if isinstance(data, torch_data.DataLoader):
            if self._is_training and (collate or settings.drop_last):
                raise InputError(
                    f"{self._name} is a DataLoader. Set collate and drop_last on it, and remove them from the config."
                )
            return self._from_data_loader(data)

        is_readable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
        if not is_readable or isinstance(data, str):
            raise InputError(
                f"{self._name} is a {type(data).__name__}. Give a dataset, a stream, a DataLoader or batches."
            )

        if self._yields_ready_made_batches(data, batch_size):
            if self._is_training and (batch_size or settings.micro_batch_size or collate):
                raise InputError(
                    f"{self._name} is a {type(data).__name__}, so it yields ready-made batches. Remove "
                    "data.batch_size, data.micro_batch_size and data.collate; or, if it yields samples, make it an "
                    "IterableDataset."
                )
            return self._from_batches(data, collate=None)

        if batch_size is None:
            raise InputError(f"{self._name} yields samples, and data.batch_size is not set. Set it.")
        return self._from_samples(
            data,
            batch_size,
            collate or torch_data.default_collate,
            shuffle=self._is_training and settings.shuffle,
            drop_last=self._is_training and settings.drop_last,
        )

    def _yields_ready_made_batches(self, data: Any, batch_size: int | None) -> bool:
        if self._settings.batches_per_step:
            return True
        if isinstance(data, torch_data.Dataset):
            return False
        if not hasattr(data, "__getitem__"):
            return True
        return batch_size is None and isinstance(data, list | tuple)

    def _from_data_loader(self, loader: torch_data.DataLoader[Any]) -> Source:
        """Return a source that reads what the user's DataLoader would. The DataLoader itself is never run."""
        users_sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if isinstance(users_sampler, torch_data.DistributedSampler):
            raise InputError(
                f"{self._name} has a DistributedSampler. Lockstep splits each batch among the processes itself: "
                "remove the sampler, and give the DataLoader the global batch size."
            )
        self._workers = self._workers or loader.num_workers
        dataset = loader.dataset
        collate = loader.collate_fn
        is_stream = isinstance(dataset, torch_data.IterableDataset)

        if loader.batch_sampler is None and is_stream:
            source = self._from_batches(dataset, collate)
        elif loader.batch_sampler is None:
            # A copy without workers, which would otherwise be started inside a worker.
            batches = torch_data.DataLoader(dataset, batch_size=None, sampler=users_sampler, collate_fn=uncollated)
            source = self._from_batches(batches, collate)
        elif loader.batch_size and (is_stream or _is_default_sampler(users_sampler, dataset)):
            shuffle = isinstance(users_sampler, torch_data.RandomSampler)
            drop_last = loader.drop_last
            if self._split == "predict":  # each sample has its row, in the dataset's order
                shuffle = False
                drop_last = False
            source = self._from_samples(dataset, loader.batch_size, collate, shuffle, drop_last)
        else:
            sampler = self._stream_sampler(loader.batch_sampler, "index lists", batch_size=1)
            source = self._map_style_source(sampler, dataset, collate)

        source.init_worker = loader.worker_init_fn
        return source

    def _from_batches(self, batches: Any, collate: Collate | None) -> Source:
        count = self._splitter.processes  # of held-out batches, each process takes one at a time
        if self._is_training:
            count = self._settings.batches_per_step or 1
        sampler = self._stream_sampler(batches, "batches", count)
        return self._stream_source(sampler, collate)

    def _from_samples(self, data: Any, batch_size: int, collate: Collate, shuffle: bool, drop_last: bool) -> Source:
        if isinstance(data, Shards) and self._is_training:
            return self._from_shards(data, batch_size, collate)
        if isinstance(data, torch_data.IterableDataset):
            sampler = self._stream_sampler(data, "samples", batch_size, drop_last)
            return self._stream_source(sampler, collate)

        length = _length_of(data)
        if length is None:
            raise InputError(f"{self._name} has no length. Give it a __len__, or make it an IterableDataset.")
        fields: dict[str, Any] = {
            "name": self._name,
            "seed": self._seed,
            "splitter": self._splitter,
            "batch_size": batch_size,
            "length": length,
            "drop_last": drop_last,
            "shuffle": shuffle,
        }
        if isinstance(data, Mixture) and self._is_training:
            return self._map_style_source(MixtureSampler(mixture=data, **fields), data, collate)
        return self._map_style_source(IndexSampler(**fields), data, collate)

    def _from_shards(self, shards: Shards, batch_size: int, collate: Collate) -> Source:
        if self._settings.limit_train:
            raise InputError(ENDLESS_SHARDS)
        self._check_order(shards, is_read_by_all=False)
        sampler = ShardSampler(
            name=self._name,
            seed=self._seed,
            splitter=self._splitter,
            batch_size=batch_size,
            shards=shards,
            replay=self._settings.replay,
            may_differ=self._settings.allow_differences,
        )
        # Unlike any other stream, it can use several workers: each gets some lanes.
        return Source(sampler, Fetcher(self._seed, collate, self._name), self._workers)

    def _stream_sampler(self, stream: Any, yields: ItemKind, batch_size: int, drop_last: bool = False) -> StreamSampler:
        length = _length_of(stream)
        advice = self._check_order(stream, is_read_by_all=True)
        return StreamSampler(
            name=self._name,
            seed=self._seed,
            splitter=self._splitter,
            batch_size=batch_size,
            length=length,
            drop_last=drop_last,
            yields=yields,
            stream=stream,
            replay=self._settings.replay,
            may_differ=self._settings.allow_differences,
            advice=advice,
        )

    def _check_order(self, stream: Any, is_read_by_all: bool) -> str | None:
        """Refuse a stream that is known to split itself by rank. Return the advice for a shuffle without a seed."""
        has_several_processes = self._splitter.processes > 1
        if has_several_processes:
            advice = advice_on_rank_split(stream)
            if advice:
                raise InputError(f"{self._name} is set up to be split by rank, which Lockstep does itself. {advice}")

        advice = advice_on_unseeded_shuffle(stream)
        # Where several processes read the stream, they compare what they get, and give the advice if it differs.
        is_compared = has_several_processes and is_read_by_all
        if advice and self._is_training and not is_compared and not self._settings.allow_differences:
            raise InputError(
                f"{self._name} shuffles without a seed, so a resume would repeat and miss samples. {advice} "
                f"{ALLOW_DIFFERENCES}"
            )
        return advice

    def _map_style_source(self, sampler: Sampler, dataset: Any, collate: Collate) -> Source:
        fetcher = fetcher_for(dataset, self._seed, collate, self._name)
        return Source(sampler, fetcher, self._workers, dataset)

    def _stream_source(self, sampler: Sampler, collate: Collate | None) -> Source:
        # Several workers would each read their own part, in an order that follows their number.
        workers = min(1, self._workers)
        return Source(sampler, Fetcher(self._seed, collate, self._name), workers)

    def _limit_in_items(self, sampler: Sampler) -> int | None:
        """Return the most items of a data epoch under this set's `data.limit_*`, a count or a fraction of batches."""
        key = f"limit_{self._split}"
        limit: int | float | None = getattr(self._settings, key, None)
        if limit is None:
            return None

        if sampler.yields == "batches" and not self._is_training:
            # Held-out ready-made batches are grouped by the process count, which must not decide how many are used.
            items_per_batch = 1
            batch_count = sampler.length
        else:
            items_per_batch = sampler.batch_size
            batch_count = sampler.steps_left()

        if isinstance(limit, float):
            if batch_count is None:
                raise InputError(f"data.{key} is a fraction, but {self._name} has no length. Give a count.")
            limit = max(1, math.floor(limit * batch_count + 1e-9))  # 0.29 * 100 is just below 29
        return limit * items_per_batch


def _is_default_sampler(sampler: Any, dataset: Any) -> bool:
    """Return whether a sampler is what `shuffle=True` or `shuffle=False` makes, which `IndexSampler` can replace."""
    if type(sampler) is torch_data.RandomSampler:
        if sampler.replacement or sampler.generator is not None:
            return False
    elif type(sampler) is not torch_data.SequentialSampler:
        return False
    return len(sampler) == len(dataset)


def _length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None
