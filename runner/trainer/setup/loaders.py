"""The loaders of a run, whose batches are all split by the same rule."""

import math
from typing import Any

from runner.config.schema import DataSection
from runner.data.batch import BatchSplitter
from runner.data.loader import Loader
from runner.data.sources import SourceBuilder, batch_size_of
from runner.distributed.world import World
from runner.tasks.task import members_of
from runner.trainer.setup.objects import UserObjects

_UNSPLIT = 2**31


def micro_batch_size(settings: DataSection, train: Any, world: World, earlier: int | None) -> int | None:
    """The config's, else that of the `earlier` launches, else a process's share of a batch of the `train` data."""
    batch_size = batch_size_of(train, settings)
    return settings.micro_batch_size or earlier or (batch_size and math.ceil(batch_size / world.size))


class Loaders:
    """Makes a loader for each of the user's sets of data."""

    def __init__(self, settings: DataSection, seed: int, objects: UserObjects, world: World) -> None:
        self._settings, self._seed, self._objects, self._device = settings, seed, objects, world.device
        self.batch_size = batch_size_of(objects.train, settings)
        self.splitter = BatchSplitter(settings.micro_batch_size or _UNSPLIT, world.rank, world.size)

    def training(self) -> Loader:
        return self._build(self._objects.train, "data.train")

    def held_out(self, split: str) -> dict[str, Loader]:
        """The loaders of `val` or `test`, by the sets' names."""
        sets = self._objects.val if split == "val" else self._objects.test
        return {name: self._build(data, f"data.{split}.{name}".rstrip(".")) for name, data in sets.items()}

    def _build(self, data: Any, name: str) -> Loader:
        builder = SourceBuilder(name, self._settings, self._seed, self.splitter)
        source = builder.build(data, self.batch_size, self._objects.collate)
        return Loader(source, members_of(self._objects.task).weight, self._device)
