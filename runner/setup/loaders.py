"""The loaders of a run, whose batches are all split by the same rule."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from runner.checkpoint.format import Checkpoint
from runner.config.problems import NO_LENGTH
from runner.config.schema import Config, DataSection
from runner.data.batch import BatchSplitter
from runner.data.libraries import may_look_at_rank
from runner.data.loader import Loader
from runner.data.shards import Shards
from runner.data.sources import SourceBuilder, batch_size_of
from runner.data.train_loader import TrainLoader
from runner.distributed.world import World
from runner.runtime.clock import Clock
from runner.runtime.errors import InputError
from runner.setup.content import content_digest
from runner.setup.lightning.data import reports_on
from runner.setup.objects import GivenObjects, UserObjects, build_objects
from runner.tasks import Lightning
from runner.tasks.task import members_of

_UNSPLIT = 2**31


def micro_batch_size(settings: DataSection, train: Any, world: World, earlier: int | None) -> int | None:
    """Return the config's size, else that of the `earlier` launches, else a process's share of a batch of `train`."""
    batch_size = batch_size_of(train, settings)
    if settings.fixed_micro_batch_size or earlier or not batch_size:
        return settings.fixed_micro_batch_size or earlier
    if settings.batch_schedule:  # so that the first batches leave no process idle
        batch_size = settings.batch_schedule[0].batch_size
    if isinstance(train, Shards):  # a lane's part of a batch stays on one process
        return math.ceil(batch_size / max(1, train.lanes or len(train.streams)))
    return math.ceil(batch_size / world.data.size)


class Loaders:
    """Makes a loader for each of the user's sets of data. `size_is_default` is said of the micro-batch size."""

    def __init__(
        self, settings: DataSection, seed: int, objects: UserObjects, world: World, size_is_default: bool = False
    ) -> None:
        self._size_is_default = size_is_default
        self._settings = settings
        self._seed = seed
        self._objects = objects
        self._world = world
        self.batch_size = batch_size_of(objects.train, settings)
        self.splitter = BatchSplitter(settings.fixed_micro_batch_size or _UNSPLIT, world.data.rank, world.data.size)

    def training(self) -> Loader:
        """Return the loader of the training set. Collective."""
        return self.of_sets("train", {"": self._objects.train})[""]

    def held_out(self, split: str) -> dict[str, Loader]:
        """Return the loaders of `val` or `test`, by the sets' names. Collective."""
        return self.of_sets(split, self._objects.val if split == "val" else self._objects.test)

    def of_sets(self, split: str, sets: dict[str, Any]) -> dict[str, Loader]:
        """Return the loaders of these sets, as those of a split. Collective."""
        collate = None if split == "train" and self._objects.loader_has_collate else self._objects.collate
        return {name: self._build(data, f"data.{split}.{name}".rstrip("."), collate) for name, data in sets.items()}

    def for_prediction(self) -> Loader:
        """Return the loader of the one set that was built for a prediction, which has no labels. Collective."""
        return self._build(self._objects.test[""], "data.predict", self._objects.collate, is_weighed=False)

    def alone(self, data: Any) -> Loader:
        """Return a loader of `data` as a test set, which this process reads whole and with no workers."""
        builder = SourceBuilder("data.test", self._settings, self._seed, BatchSplitter(self.splitter.micro_batch_size))
        source = replace(builder.build(data, self.batch_size, self._objects.collate), workers=0)
        return Loader(source, members_of(self._objects.task).weight, torch.device("cpu"))

    def _keeps_whole(self, split: str) -> bool:
        """Return whether a split's batches stay whole. A LightningModule's hooks may count them, or average them."""
        task = self._objects.task
        if not isinstance(task, Lightning) or split not in ("val", "test") or self._objects.config.data.batch_size:
            return False
        loaders_size = (self.batch_size or 0) // task.host.situation.former.batches
        is_cut_by_user = not self._size_is_default and self.splitter.micro_batch_size < loaders_size
        return not is_cut_by_user and reports_on(task.host, split)

    def _build(self, data: Any, name: str, collate: Any, is_weighed: bool = True) -> Loader:
        builder = SourceBuilder(name, self._settings, self._seed, self.splitter)
        source = builder.build(data, self.batch_size, collate, self._keeps_whole(name.split(".")[1]))
        weigh = members_of(self._objects.task).weight if is_weighed else None
        loader = Loader(source, weigh, self._world.device)
        if source.dataset is not None and self._world.size > 1 and not self._settings.allow_differences:
            by_rank = self._world.gather((content_digest(source.dataset), may_look_at_rank(source.dataset)))
            seems_unequal = len({digest for digest, _ in by_rank}) > 1
            loader.extra_reads.seems_unequal = seems_unequal
            loader.extra_reads.compares = seems_unequal or any(may_look for _, may_look in by_rank)
        return loader


@dataclass(frozen=True)
class RunData:
    """The user's objects, and a loader for each of their sets of data."""

    objects: UserObjects
    loaders: Loaders
    train: TrainLoader
    val: dict[str, Loader]
    test: dict[str, Loader]
    micro_batch_size: int | None
    micro_batch_size_is_default: bool


def build_data(
    config: Config,
    given: GivenObjects,
    world: World,
    checkpoint: Checkpoint | None,
    clock: Clock,
    found_size: int | None = None,
) -> RunData:
    """Build the task and the data of a launch that goes on from `checkpoint`, if there is one. Collective."""
    objects = build_objects(config, given, world)
    config = objects.config
    if not (config.train.epochs or config.train.steps or config.train.tokens):
        raise InputError(f"train: {NO_LENGTH}")
    earlier_size = checkpoint["about"].get("micro_batch_size") if checkpoint else found_size
    size = micro_batch_size(config.data, objects.train, world, earlier_size)
    is_default = size != config.data.micro_batch_size and not isinstance(objects.train, Shards)
    if checkpoint:
        is_default = is_default and checkpoint["about"]["size_is_default"]
    was_default = checkpoint["about"]["size_is_default"] and size == earlier_size if checkpoint else is_default
    loaders = Loaders(
        config.data.model_copy(update={"micro_batch_size": size}), config.seed, objects, world, was_default
    )
    training = loaders.training()
    if is_default:
        first_step = checkpoint["state/progress"]["step"] if checkpoint else 0
        training.extra_reads.is_trial_due = partial(_is_trial_due, first_step, config.log.every_steps)
    return RunData(
        objects=objects,
        loaders=loaders,
        train=TrainLoader(training, config.train, clock, config.data.allow_differences, config.data.batch_schedule),
        val=loaders.held_out("val"),
        test=loaders.held_out("test"),
        micro_batch_size=size,
        micro_batch_size_is_default=is_default,
    )


def _is_trial_due(first_step: int, log_every: int, number: int) -> bool:
    """Return whether a launch's batch of this number is its 1st, 4th, 16th... with a log line, which waits anyway."""
    lines = (first_step + number) // log_every - first_step // log_every
    return (first_step + number) % log_every == 0 and lines.bit_count() == 1 and lines.bit_length() % 2 == 1
