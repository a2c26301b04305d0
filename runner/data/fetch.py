"""From a batch's indices or samples to what the task is called with."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from runner.data.batch import Batch, MicroBatch
from runner.runtime.seeds import GENERATORS, HostGenerator, Purpose, derive, mix, seed_host

Collate = Callable[[list[Any]], Any]
_CANARY = 0x5DEECE66D_2545F49


class Fetcher(Dataset[Batch]):
    """Collates samples that are already there. Indexed by a batch, so that a DataLoader's workers can run it."""

    def __init__(self, seed: int, collate: Collate | None) -> None:
        self._seed, self._collate = seed, collate

    def __getitem__(self, batch: Batch) -> Batch:
        for micro in batch.micro_batches:
            micro.data = self._fetch(micro, batch.data_epoch)
        return batch

    def _fetch(self, micro: MicroBatch, data_epoch: int) -> Any:
        if self._collate is None:
            return micro.data
        samples = self._samples(micro, data_epoch)
        if self._collate is not default_collate:
            seed_host(derive(self._seed, Purpose.COLLATE, data_epoch, micro.position))
        return self._collate(samples)

    def _samples(self, micro: MicroBatch, data_epoch: int) -> list[Any]:
        return micro.data  # type: ignore[no-any-return]


class IndexFetcher(Fetcher):
    """Reads each sample as if all generators had been seeded for it.

    Seeding them takes longer than reading a sample from memory, so only those that the dataset draws from are
    seeded. The first micro-batch shows which they are. If another one moves later, its micro-batch is read again.
    """

    def __init__(self, seed: int, collate: Collate, dataset: Any) -> None:
        super().__init__(seed, collate)
        self._dataset = dataset
        self._idle: dict[int, float] | None = None  # by generator, its first draw after the canary seed

    def _samples(self, micro: MicroBatch, data_epoch: int) -> list[Any]:
        indices = micro.data.tolist() if isinstance(micro.data, np.ndarray) else micro.data
        key = derive(self._seed, Purpose.SAMPLE, data_epoch)
        if self._idle is None:
            return self._read_and_watch(indices, key, micro.position)
        for number in self._idle:
            GENERATORS[number].seed(_CANARY)
        samples = self._read(indices, key, micro.position)
        still_idle = {number: draw for number, draw in self._idle.items() if GENERATORS[number].draw() == draw}
        if len(still_idle) < len(self._idle):
            self._idle = still_idle
            return self._samples(micro, data_epoch)
        return samples

    def _read(self, indices: Sequence[int], key: int, first: int) -> list[Any]:
        dataset = self._dataset
        seeders = [each.seed for number, each in enumerate(GENERATORS) if number not in (self._idle or ())]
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
        idle, samples = dict(enumerate(GENERATORS)), []
        for position, index in enumerate(indices, first):
            samples += self._read([index], key, position)
            seed = mix(key, position)
            idle = {number: each for number, each in idle.items() if each.draw() == _first_draw(each, seed)}
        self._idle = {number: _first_draw(each, _CANARY) for number, each in idle.items()}
        return samples


def uncollated(item: Any) -> Any:
    """For a DataLoader that is to hand on what it gets."""
    return item


def _first_draw(generator: HostGenerator, seed: int) -> float:
    generator.seed(seed)
    return generator.draw()


class GatherFetcher(Fetcher):
    """One gather for each tensor, in place of a Python call for each sample."""

    def __init__(self, tensors: Sequence[torch.Tensor], rows: torch.Tensor | None) -> None:
        self._tensors, self._rows = tensors, rows

    def _fetch(self, micro: MicroBatch, data_epoch: int) -> Any:
        rows = torch.from_numpy(np.asarray(micro.data))
        if self._rows is not None:
            rows = self._rows[rows]
        return [tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device)) for tensor in self._tensors]


def fetcher_for(dataset: Any, seed: int, collate: Collate) -> Fetcher:
    """The quickest fetcher that gives this map-style dataset's micro-batches."""
    base, rows = dataset, None
    while type(base) is Subset:
        own = torch.as_tensor(base.indices, dtype=torch.int64) % max(1, len(base.dataset))  # type: ignore[arg-type]
        base, rows = base.dataset, own if rows is None else own[rows]
    if collate is default_collate and type(base).__getitem__ is TensorDataset.__getitem__:
        return GatherFetcher(base.tensors, rows)
    return IndexFetcher(seed, collate, dataset)
