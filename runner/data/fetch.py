"""Fetchers, which turn a batch's indices or samples into what the task is called with."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from runner.data.batch import Batch, MicroBatch
from runner.data.contents import wrapped
from runner.data.generators import UserGenerators
from runner.data.sketch import digest_of, sketch_of
from runner.runtime.attributes import attributes_of
from runner.runtime.seeds import GENERATORS, HostGenerator, Purpose, derive, mix, seed_host

Collate = Callable[[list[Any]], Any]
_CANARY_SEED = 0x5DEECE66D_2545F49  # any seed would do: the draw that follows it shows whether a generator was used
_NOT_FETCHED = object()  # None will not do, since a collate function may return it


class Fetcher(Dataset[Batch]):
    """Collates samples that the sampler has already read, as from a stream.

    A fetcher is a dataset that is indexed by a batch, so that a DataLoader's workers can run it.

    Args:
        seed: The seed of this set of data.
        collate: The collate function, or None for ready-made batches that are to be left as they are.
        name: The set's config key.
    """

    def __init__(self, seed: int, collate: Collate | None, name: str = "data") -> None:
        self.collate = collate
        self._seed = seed
        self._name = name
        self._collate_generators = UserGenerators(collate, f"{name}.collate")

    def refresh(self) -> None:
        """Catch up with changes to the user's objects, such as a new transform with a generator in it."""
        self._collate_generators.search()

    def __getitem__(self, batch: Batch) -> Batch:
        """Fetch each of the batch's micro-batches in place, and return the batch."""
        if batch.probe or batch.trial:
            self._fetch_extras(batch)
        for micro in batch.micro_batches:
            micro.data = self._fetch(micro, batch.data_epoch)
        return batch

    def _fetch_extras(self, batch: Batch) -> None:
        """Fetch the batch's probe and its trial. They are left out if the user's code cannot give them."""
        probe = batch.probe
        trial = batch.trial
        batch.probe = ()
        batch.trial = ()
        if batch.reading and probe:
            with suppress(Exception), self._counters_restored():
                sketches = [sketch_of(self._fetch(micro, batch.data_epoch)) for micro in probe]
                batch.reading = batch.reading._replace(samples=sketches)
        with suppress(Exception), self._counters_restored():
            batch.trial = [replace(micro, data=self._fetch(micro, batch.data_epoch)) for micro in trial]

    @contextmanager
    def _counters_restored(self) -> Iterator[None]:
        """Put the integer attributes of the user's objects back after a `with` block, since they may count reads."""
        counters = []
        for owner in self._users_objects():
            attributes = attributes_of(owner)
            counters.append((attributes, {name: value for name, value in attributes.items() if type(value) is int}))
        try:
            yield
        finally:
            for attributes, integers in counters:
                attributes.update(integers)

    def _users_objects(self) -> list[Any]:
        return [self.collate]

    def _fetch(self, micro: MicroBatch, data_epoch: int) -> Any:
        if self.collate is None:
            return micro.data
        samples = self._samples(micro, data_epoch)
        return self._collate_seeded(samples, micro, data_epoch)

    def _samples(self, micro: MicroBatch, data_epoch: int) -> list[Any]:
        samples: list[Any] = micro.data
        return samples

    def _collate_seeded(self, samples: Any, micro: MicroBatch, data_epoch: int) -> Any:
        """Collate the samples, under a seed that follows from the micro-batch's position."""
        assert self.collate is not None
        if self.collate is not default_collate:  # which draws no random numbers
            seed = derive(self._seed, Purpose.COLLATE, data_epoch, micro.position)
            seed_host(seed)
            self._collate_generators.seed(seed)
        return self.collate(samples)


class IndexFetcher(Fetcher):
    """Reads a map-style dataset, each sample as if all generators had been seeded for it.

    Seeding them takes longer than reading a sample from memory, so only those that the dataset draws from are
    seeded. The first micro-batch shows which they are. The others are called idle. If the dataset later draws from
    an idle one, that micro-batch is read again.
    """

    def __init__(self, seed: int, collate: Collate, dataset: Any, name: str) -> None:
        super().__init__(seed, collate, name)
        self._dataset = dataset
        self._dataset_generators = UserGenerators(dataset, name)
        self._generators = [*GENERATORS, *self._dataset_generators.found]
        # For each idle generator, by its index in `_generators`: its first draw after the canary seed.
        self._idle: dict[int, float] = {}
        self._knows_idle = False

    def refresh(self) -> None:
        super().refresh()
        self._dataset_generators.search()
        self._generators = [*GENERATORS, *self._dataset_generators.found]

    def __getitem__(self, batch: Batch) -> Batch:
        if not batch.fetch_twice or not batch.micro_batches:
            return super().__getitem__(batch)

        unfetched = copy.copy(batch.micro_batches[-1])
        batch = super().__getitem__(batch)
        if not self._comes_out_the_same(unfetched, batch.micro_batches[-1].data, batch.data_epoch):
            innermost = wrapped(self._dataset)[-1]
            batch.warning = (
                f"{self._name} ({type(innermost).__name__}) gave other values when the same samples were read and "
                "collated again under the same seed, so the run will not repeat exactly. It has state, or a "
                "generator that Lockstep cannot reach. Draw from the global generators of torch, NumPy or random, "
                "or from one that is made in __init__."
            )
        return batch

    def _comes_out_the_same(self, micro: MicroBatch, fetched: Any, data_epoch: int) -> bool:
        """Fetch the latest micro-batch again, and return whether it equals `fetched`.

        Fetching the latest one opens no file and fills no cache that the first time did not.
        """
        first = digest_of([sketch_of(fetched)])
        with self._counters_restored():
            second = digest_of([sketch_of(self._fetch(micro, data_epoch))])
        return first == second

    def _users_objects(self) -> list[Any]:
        return [self.collate, *wrapped(self._dataset)]

    def _samples(self, micro: MicroBatch, data_epoch: int) -> list[Any]:
        indices = _indices_of(micro)
        epoch_seed = derive(self._seed, Purpose.SAMPLE, data_epoch)
        if not self._knows_idle:
            return self._read_and_find_idle(indices, epoch_seed, micro.position)

        while True:
            for number in self._idle:
                self._generators[number].seed(_CANARY_SEED)
            samples = self._read(indices, epoch_seed, micro.position)

            still_idle = {}
            for number, canary_draw in self._idle.items():
                if self._generators[number].draw() == canary_draw:
                    still_idle[number] = canary_draw
            if len(still_idle) == len(self._idle):
                return samples
            self._idle = still_idle

    def _read(self, indices: Sequence[int], epoch_seed: int, first_position: int) -> list[Any]:
        """Read samples one by one, and seed each generator that is not idle before each of them."""
        dataset = self._dataset
        seeders = [generator.seed for number, generator in enumerate(self._generators) if number not in self._idle]
        if not seeders:
            return [dataset[index] for index in indices]

        samples = []
        for position, index in enumerate(indices, first_position):
            seed = mix(epoch_seed, position)
            for seeder in seeders:
                seeder(seed)
            samples.append(dataset[index])
        return samples

    def _read_and_find_idle(self, indices: Sequence[int], epoch_seed: int, first_position: int) -> list[Any]:
        """Read samples with all generators seeded, and note those that no sample drew from."""
        unused = dict(enumerate(self._generators))
        samples = []
        for position, index in enumerate(indices, first_position):
            samples += self._read([index], epoch_seed, position)
            seed = mix(epoch_seed, position)
            unused = {number: generator for number, generator in unused.items() if not _has_drawn(generator, seed)}

        self._idle = {number: _first_draw(generator, _CANARY_SEED) for number, generator in unused.items()}
        self._knows_idle = True
        return samples


class BatchedFetcher(IndexFetcher):
    """Reads a micro-batch with one call of the dataset's `__getitems__`, as a DataLoader does.

    Random samples are read one by one where that works, so that their draws do not follow the micro-batch size.
    """

    def __init__(self, seed: int, collate: Collate, dataset: Any, name: str) -> None:
        super().__init__(seed, collate, dataset, name)
        self._tries_one_by_one_first = False  # it decides only the speed, not the result

    def _fetch(self, micro: MicroBatch, data_epoch: int) -> Any:
        epoch_seed = derive(self._seed, Purpose.SAMPLE, data_epoch)
        if self._tries_one_by_one_first:
            fetched = self._fetch_one_by_one(micro, data_epoch, epoch_seed)
            if fetched is not _NOT_FETCHED:
                return fetched

        seed = mix(epoch_seed, micro.position)
        samples, is_random = self._read_seeded(seed, self._dataset.__getitems__, _indices_of(micro))
        is_uncollated = isinstance(samples, list) and len(samples) == len(micro.data)
        if is_random and is_uncollated and not self._tries_one_by_one_first:
            fetched = self._fetch_one_by_one(micro, data_epoch, epoch_seed)
            if fetched is not _NOT_FETCHED:
                self._tries_one_by_one_first = True
                return fetched
        return self._collate_seeded(samples, micro, data_epoch)

    def _fetch_one_by_one(self, micro: MicroBatch, data_epoch: int, epoch_seed: int) -> Any:
        """Fetch a micro-batch through `__getitem__`, with a seed for each sample.

        Return `_NOT_FETCHED` if no sample is random, or if the dataset cannot be read so, as when it pads each batch.
        """
        with suppress(Exception):  # a real fault comes up again in `__getitems__`
            indices = _indices_of(micro)
            samples = []
            for position, index in enumerate(indices, micro.position):
                sample, is_random = self._read_seeded(mix(epoch_seed, position), self._dataset.__getitem__, index)
                samples.append(sample)
                if is_random:
                    samples += self._read(indices[len(samples) :], epoch_seed, position + 1)
                    return self._collate_seeded(samples, micro, data_epoch)
        return _NOT_FETCHED

    def _read_seeded(self, seed: int, read: Callable[[Any], Any], index: Any) -> tuple[Any, bool]:
        """Return `read(index)` with all generators seeded, and whether it drew a random number."""
        for generator in self._generators:
            generator.seed(seed)
        result = read(index)
        is_random = any(_has_drawn(generator, seed) for generator in self._generators)
        return result, is_random


class GatherFetcher(Fetcher):
    """Reads a `TensorDataset`, or a `Subset` of one, with one gather for each tensor and no call for each sample."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(seed=0, collate=None)
        self._dataset = dataset
        self.refresh()

    def refresh(self) -> None:
        dataset = self._dataset
        rows = None  # of the tensors, for each index of the outermost subset
        while type(dataset) is Subset:
            inner: Any = dataset.dataset
            # The remainder turns a negative index into the row that it stands for.
            indices = torch.as_tensor(dataset.indices, dtype=torch.int64) % max(1, len(inner))
            rows = indices if rows is None else indices[rows]
            dataset = inner
        self._tensors = dataset.tensors
        self._rows = rows

    def _fetch(self, micro: MicroBatch, data_epoch: int) -> Any:
        rows = torch.from_numpy(np.asarray(micro.data))
        if self._rows is not None:
            rows = self._rows[rows]

        gathered = []
        for tensor in self._tensors:
            index = rows if tensor.is_cpu else rows.to(tensor.device)
            gathered.append(tensor.index_select(0, index))
        return gathered


def fetcher_for(dataset: Any, seed: int, collate: Collate, name: str = "data") -> Fetcher:
    """Return the quickest fetcher that gives this map-style dataset's micro-batches."""
    innermost = dataset
    while type(innermost) is Subset:
        innermost = innermost.dataset

    if callable(getattr(innermost, "__getitems__", None)):
        return BatchedFetcher(seed, collate, dataset, name)
    reads_plain_tensors = getattr(type(innermost), "__getitem__", None) is TensorDataset.__getitem__
    if reads_plain_tensors and collate is default_collate:
        return GatherFetcher(dataset)
    return IndexFetcher(seed, collate, dataset, name)


def uncollated(item: Any) -> Any:
    """Return the item as it is. This is the collate function of a DataLoader that is only to hand on what it gets."""
    return item


def _indices_of(micro: MicroBatch) -> list[Any]:
    if isinstance(micro.data, np.ndarray):
        indices: list[Any] = micro.data.tolist()
        return indices
    return list(micro.data)


def _has_drawn(generator: HostGenerator, seed: int) -> bool:
    """Return whether a generator has been used since it was given this seed. It is moved by the test."""
    next_draw = generator.draw()
    return next_draw != _first_draw(generator, seed)


def _first_draw(generator: HostGenerator, seed: int) -> float:
    generator.seed(seed)
    return generator.draw()
