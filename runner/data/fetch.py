"""From a batch's indices or samples to what the task is called with."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from runner.data.batch import Batch, MicroBatch
from runner.data.contents import wrapped
from runner.data.generators import OwnGenerators
from runner.data.sketch import digest_of, sketch_of
from runner.runtime.seeds import GENERATORS, HostGenerator, Purpose, derive, mix, seed_host

Collate = Callable[[list[Any]], Any]
_CANARY = 0x5DEECE66D_2545F49


class Fetcher(Dataset[Batch]):
    """Collates samples that are already there. Indexed by a batch, so that a DataLoader's workers can run it.

    Args:
        seed: The set's.
        collate: None for batches that are to be left as they are.
        name: The set's config key.
        seeds_own: Whether to seed the generators that the user's objects hold, and not only the global ones.
    """

    def __init__(self, seed: int, collate: Collate | None, name: str = "data", seeds_own: bool = True) -> None:
        self._seed, self.collate, self._name = seed, collate, name
        self._collates = OwnGenerators(collate if seeds_own else None, f"{name}.collate")

    def look_again(self) -> None:
        """Find the generators that the user's objects have been given since."""
        self._collates.search()

    def __getitem__(self, batch: Batch) -> Batch:
        for micro in batch.micro_batches:
            micro.data = self._fetch(micro, batch.data_epoch)
        return batch

    def _fetch(self, micro: MicroBatch, data_epoch: int) -> Any:
        if self.collate is None:
            return micro.data
        return self._collated(self._samples(micro, data_epoch), micro, data_epoch)

    def _collated(self, samples: Any, micro: MicroBatch, data_epoch: int) -> Any:
        assert self.collate
        if self.collate is not default_collate:
            seed_host(seed := derive(self._seed, Purpose.COLLATE, data_epoch, micro.position))
            self._collates.seed(seed)
        return self.collate(samples)

    def _samples(self, micro: MicroBatch, data_epoch: int) -> list[Any]:
        return micro.data  # type: ignore[no-any-return]


class IndexFetcher(Fetcher):
    """Reads each sample as if all generators had been seeded for it.

    Seeding them takes longer than reading a sample from memory, so only those that the dataset draws from are
    seeded. The first micro-batch shows which they are. If another one moves later, its micro-batch is read again.
    """

    def __init__(self, seed: int, collate: Collate, dataset: Any, name: str, seeds_own: bool) -> None:
        super().__init__(seed, collate, name, seeds_own)
        self._dataset, self._seeds_own = dataset, seeds_own
        self._own = OwnGenerators(dataset if seeds_own else None, name)
        self._generators = [*GENERATORS, *self._own.each]
        self._idle: dict[int, float] | None = None  # by generator, its first draw after the canary seed

    def look_again(self) -> None:
        super().look_again()
        self._own.search()
        self._generators = [*GENERATORS, *self._own.each]

    def __getitem__(self, batch: Batch) -> Batch:
        if not (batch.fetch_twice and batch.micro_batches):
            return super().__getitem__(batch)
        last = copy.copy(batch.micro_batches[-1])
        batch = super().__getitem__(batch)
        batch.warning = self._fault_in_repeating(last, batch.micro_batches[-1].data, batch.data_epoch) or batch.warning
        return batch

    def _fault_in_repeating(self, micro: MicroBatch, fetched: Any, data_epoch: int) -> str | None:
        """Fetch the latest micro-batch again. That opens no file and fills no cache that the first time did not."""
        datasets = wrapped(self._dataset)
        what = f"{self._name} ({type(datasets[-1]).__name__})"
        if not self._seeds_own and any(OwnGenerators(each, "").each for each in (self._dataset, self.collate)):
            return (  # and reading again would move them
                f"{what} keeps a generator of its own, so its draws follow the workers, processes and resumes. "
                "This run began before Lockstep seeded those, and keeps its draws. A new run would repeat exactly."
            )
        attributes = [vars(each) for each in datasets if hasattr(each, "__dict__")]
        counters = [{key: value for key, value in each.items() if type(value) is int} for each in attributes]
        first = digest_of([sketch_of(fetched)])
        second = digest_of([sketch_of(self._fetch(micro, data_epoch))])
        for each, values in zip(attributes, counters, strict=True):
            each.update(values)
        if first == second:
            return None
        return (
            f"{what} gave other values when the same samples were read and collated again under the same seed, so "
            "the run will not repeat exactly. It has state, or a generator that Lockstep cannot reach. Draw from "
            "the global generators of torch, NumPy or random, or from one that is made in __init__."
        )

    def _samples(self, micro: MicroBatch, data_epoch: int) -> list[Any]:
        indices = _indices(micro)
        key = derive(self._seed, Purpose.SAMPLE, data_epoch)
        if self._idle is None:
            return self._read_and_watch(indices, key, micro.position)
        for number in self._idle:
            self._generators[number].seed(_CANARY)
        samples = self._read(indices, key, micro.position)
        still_idle = {number: draw for number, draw in self._idle.items() if self._generators[number].draw() == draw}
        if len(still_idle) < len(self._idle):
            self._idle = still_idle
            return self._samples(micro, data_epoch)
        return samples

    def _read(self, indices: Sequence[int], key: int, first: int) -> list[Any]:
        dataset = self._dataset
        seeders = [each.seed for number, each in enumerate(self._generators) if number not in (self._idle or ())]
        if not seeders:
            return [dataset[index] for index in indices]
        samples = []
        for position, index in enumerate(indices, first):
            seed = mix(key, position)
            for seeder in seeders:
                seeder(seed)
            samples.append(dataset[index])
        return samples

    def _read_and_watch(self, indices: Sequence[int], key: int, first: int) -> list[Any]:
        idle, samples = dict(enumerate(self._generators)), []
        for position, index in enumerate(indices, first):
            samples += self._read([index], key, position)
            seed = mix(key, position)
            idle = {number: each for number, each in idle.items() if each.draw() == _first_draw(each, seed)}
        self._idle = {number: _first_draw(each, _CANARY) for number, each in idle.items()}
        return samples


class BatchedFetcher(IndexFetcher):
    """Reads a micro-batch with one call of the dataset's `__getitems__`, as a DataLoader does.

    Random samples are read one by one where that works, so that their draws do not follow the micro-batch size.
    """

    _has_drawn = False  # it only decides which way is tried first

    def _fetch(self, micro: MicroBatch, data_epoch: int) -> Any:
        key = derive(self._seed, Purpose.SAMPLE, data_epoch)
        tried = self._has_drawn
        if tried and (fetched := self._one_by_one(micro, data_epoch, key)):
            return fetched[0]
        samples, drew = self._under(mix(key, micro.position), self._dataset.__getitems__, _indices(micro))
        are_apart = isinstance(samples, list) and len(samples) == len(micro.data)  # and not collated already
        if drew and are_apart and not tried and (fetched := self._one_by_one(micro, data_epoch, key)):
            self._has_drawn = True
            return fetched[0]
        return self._collated(samples, micro, data_epoch)

    def _one_by_one(self, micro: MicroBatch, data_epoch: int, key: int) -> tuple[Any] | None:
        """None if no sample is random, or if the dataset cannot be read so, as when it pads each batch."""
        with suppress(Exception):  # a real fault comes up again in `__getitems__`
            samples, indices = [], _indices(micro)
            for position, index in enumerate(indices, micro.position):
                sample, drew = self._under(mix(key, position), self._dataset.__getitem__, index)
                samples.append(sample)
                if drew:
                    samples += self._read(indices[len(samples) :], key, position + 1)
                    return (self._collated(samples, micro, data_epoch),)
        return None

    def _under(self, seed: int, read: Callable[[Any], Any], index: Any) -> tuple[Any, bool]:
        """What `read` gives under this seed, and whether it drew a random number."""
        for each in self._generators:
            each.seed(seed)
        return read(index), any(each.draw() != _first_draw(each, seed) for each in self._generators)


def _indices(micro: MicroBatch) -> list[Any]:
    return micro.data.tolist() if isinstance(micro.data, np.ndarray) else list(micro.data)


def uncollated(item: Any) -> Any:
    """For a DataLoader that is to hand on what it gets."""
    return item


def _first_draw(generator: HostGenerator, seed: int) -> float:
    generator.seed(seed)
    return generator.draw()


class GatherFetcher(Fetcher):
    """One gather for each tensor, in place of a Python call for each sample."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(0, None)
        self._dataset = dataset
        self.look_again()

    def look_again(self) -> None:
        base, rows = self._dataset, None
        while type(base) is Subset:
            own = torch.as_tensor(base.indices, dtype=torch.int64) % max(1, len(base.dataset))  # type: ignore[arg-type]
            base, rows = base.dataset, own if rows is None else own[rows]
        self._tensors, self._rows = base.tensors, rows

    def _fetch(self, micro: MicroBatch, data_epoch: int) -> Any:
        rows = torch.from_numpy(np.asarray(micro.data))
        if self._rows is not None:
            rows = self._rows[rows]
        return [tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device)) for tensor in self._tensors]


def fetcher_for(dataset: Any, seed: int, collate: Collate, name: str = "data", as_at_first: bool = False) -> Fetcher:
    """The quickest fetcher that gives this map-style dataset's micro-batches.

    With `as_at_first`, it uses neither `__getitems__` nor seeds for the dataset's own generators.
    """
    base = dataset
    while type(base) is Subset:
        base = base.dataset
    is_batched = callable(getattr(base, "__getitems__", None)) and not as_at_first
    if (
        collate is default_collate
        and getattr(type(base), "__getitem__", None) is TensorDataset.__getitem__
        and not is_batched
    ):
        return GatherFetcher(dataset)
    return (BatchedFetcher if is_batched else IndexFetcher)(seed, collate, dataset, name, not as_at_first)
