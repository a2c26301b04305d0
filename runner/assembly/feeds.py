"""The feeds of a run, all cut by the same rule."""

import math
from typing import Any

import torch

from runner.assembly.objects import Objects
from runner.backends.world import World
from runner.config.schema import Config
from runner.data.batch import Dealer
from runner.data.feed import Feed
from runner.data.sources import SourceMaker, batch_size_of

_UNCUT = 2**31


def with_micro_batch_size(config: Config, objects: Objects, world: World, earlier: int | None) -> Config:
    """By default it is a process's share at the first start, and stays that."""
    batch_size = batch_size_of(objects.train, config)
    default = earlier or (batch_size and math.ceil(batch_size / world.size))
    return config.replacing({"data.micro_batch_size": config.data.micro_batch_size or default})


class Feeds:
    def __init__(self, config: Config, objects: Objects, world: World) -> None:
        self._config, self._objects, self._world = config, objects, world
        weigh = getattr(objects.task, "weight", None)  # on a plain layer, this is a parameter
        self._weigh = weigh if callable(weigh) and not isinstance(weigh, torch.nn.Module) else None
        self.batch_size = batch_size_of(objects.train, config)
        self.dealer = Dealer(config.data.micro_batch_size or _UNCUT, world.rank, world.size)

    def training(self) -> Feed:
        return self._make(self._objects.train, "data.train")

    def held_out(self, split: str) -> dict[str, Feed]:
        sets = self._objects.val if split == "val" else self._objects.test
        return {name: self._make(data, f"data.{split}.{name}".rstrip(".")) for name, data in sets.items()}

    def _make(self, data: Any, name: str) -> Feed:
        source = SourceMaker(name, self._config, self.dealer).make(data, self.batch_size, self._objects.collate)
        return Feed(source, self._weigh, self._world.device)
