"""The loaders of a run, whose batches are all split by the same rule."""

import math
from dataclasses import replace
from typing import Any

import torch

from runner.config.schema import DataSection
from runner.data.batch import BatchSplitter
from runner.data.loader import Loader
from runner.data.sources import SourceBuilder, batch_size_of
from runner.distributed.world import World
from runner.runtime import console
from runner.setup.content import fingerprint
from runner.setup.objects import UserObjects
from runner.tasks.task import members_of

_UNSPLIT = 2**31


def micro_batch_size(settings: DataSection, train: Any, world: World, earlier: int | None) -> int | None:
    """The config's, else that of the `earlier` launches, else a process's share of a batch of the `train` data."""
    batch_size = batch_size_of(train, settings)
    return settings.micro_batch_size or earlier or (batch_size and math.ceil(batch_size / world.size))


class Loaders:
    """Makes a loader for each of the user's sets of data."""

    def __init__(self, settings: DataSection, seed: int, objects: UserObjects, world: World) -> None:
        self._settings, self._seed, self._objects, self._world = settings, seed, objects, world
        self.batch_size = batch_size_of(objects.train, settings)
        self.splitter = BatchSplitter(settings.micro_batch_size or _UNSPLIT, world.rank, world.size)

    def training(self) -> Loader:
        """The loader of the training set. Collective."""
        return self._build(self._objects.train, "data.train")

    def held_out(self, split: str) -> dict[str, Loader]:
        """The loaders of `val` or `test`, by the sets' names. Collective."""
        sets = self._objects.val if split == "val" else self._objects.test
        return {name: self._build(data, f"data.{split}.{name}".rstrip(".")) for name, data in sets.items()}

    def for_prediction(self) -> Loader:
        """The loader of the one set that was built for that. Collective."""
        return self._build(self._objects.test[""], "data.predict")

    def alone(self, data: Any) -> Loader:
        """A loader of `data` as a test set, which this process reads whole and with no workers."""
        splitter = BatchSplitter(self.splitter.micro_batch_size)
        builder = SourceBuilder("data.test", self._settings, self._seed, splitter)
        source = replace(builder.build(data, self.batch_size, self._objects.collate), workers=0)
        return Loader(source, members_of(self._objects.task).weight, torch.device("cpu"))

    def _build(self, data: Any, name: str) -> Loader:
        builder = SourceBuilder(name, self._settings, self._seed, self.splitter)
        has_own = name == "data.train" and self._objects.loader_has_collate
        source = builder.build(data, self.batch_size, None if has_own else self._objects.collate)
        if source.dataset is not None and self._world.size > 1:
            self._warn_if_unequal(source.dataset, name)
        return Loader(
            source, None if name == "data.predict" else members_of(self._objects.task).weight, self._world.device
        )

    def _warn_if_unequal(self, dataset: Any, name: str) -> None:
        """The processes read different samples of a map-style dataset, so they can only compare what it holds."""
        if len(set(self._world.gather(fingerprint(dataset)))) > 1:
            console.warn(
                f"{name} seems to hold other data on each process. If it is split by rank, remove that: Lockstep "
                "splits each batch itself, so samples are being lost. If it is made or split at random, seed that."
            )
