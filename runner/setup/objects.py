"""The user's task, data and collate function, which are either handed to `fit` or built from the config."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from runner.config.schema import Config
from runner.config.strategies import traits_of
from runner.config.targets import build, locate
from runner.data.contents import wrapped
from runner.datasets import Records
from runner.distributed.model.low_memory import weights_outside_memory
from runner.distributed.world import World
from runner.hf import Collator
from runner.hf.pairing import check_records, default_collate_for, pair
from runner.hf.pretrained import Pretrained
from runner.runtime.errors import InputError
from runner.runtime.seeds import seed_everything
from runner.setup.lightning.data import set_up_module, with_module_data
from runner.setup.splits import Goal, Splits
from runner.tasks import Lightning


@dataclass(frozen=True)
class GivenObjects:
    """The objects that were handed to `fit`."""

    task: nn.Module | None = None
    train: Any = None
    val: Any = None
    test: Any = None
    collate: Any = None
    optimizer: Any = None
    scheduler: Any = None
    callbacks: Sequence[Any] = ()

    def can_be_built_again(self) -> bool:
        """Return whether the run could start over in this process. Training changes a task, and uses a stream up."""
        return self.task is None and self.train is None

    def taken_out_of(self, config: Config) -> Config:
        """Return the config without the entries that these objects stand in for."""
        cleared: dict[str, Any] = {}
        if self.task is not None:
            cleared["task"] = None
        for key in ("train", "val", "test", "collate"):
            if getattr(self, key) is not None:
                cleared[f"data.{key}"] = None
        if self.optimizer is not None:
            cleared["optimizer"] = {}
            cleared["optimizers"] = {}
        if self.scheduler is not None:
            cleared["schedule"] = {}
        return config.replacing(cleared)


@dataclass(frozen=True)
class UserObjects:
    """The task and the data, whether they were handed in or built."""

    config: Config  # with the settings that a Lightning task's Trainer brings
    task: nn.Module
    train: Any
    val: dict[str, Any]  # by name; a single set has the empty name
    test: dict[str, Any]
    collate: Any
    loader_has_collate: bool = False  # whether the training data is a loader that was made with `collate`


def build_objects(config: Config, given: GivenObjects, world: World, purpose: Goal = "train") -> UserObjects:
    """Return the task and the data, after building whatever was not handed in. Collective.

    The task and each split are built from the run's seed. To predict, the samples are returned as the one test set.
    """
    with _rank_zero_first(world):
        run_splits = _build_splits(config, given, purpose)
        collate = given.collate or build(collate_node(config.data.collate))
        task = given.task
        if task is None:
            task = build_task(config, world)

        splits = run_splits
        if isinstance(task, Lightning):
            set_up_module(task, config, world, purpose)
            splits = with_module_data(task, run_splits, collate, purpose)
            config = task.host.situation.config
        sets = splits.all_sets()
        collate = collate or default_collate_for(sets, task)

    # The task, the data and the collate function must fit each other.
    if not isinstance(task, nn.Module):
        raise InputError(f"The task is a {type(task).__name__}. It must be a runner.Task or another nn.Module.")
    if isinstance(task, Pretrained) and config.train.init_from:
        task.check_init_from(config.train.init_skip)
    is_sharded = world.size > 1 and (traits_of(config.train.strategy).shards_weights or world.expert.size > 1)
    pair(task, sets, collate, is_sharded)
    if purpose == "predict":
        return _for_prediction(config, task, splits.test, collate, world)
    _check_records(sets, collate, world)

    is_modules_loader = run_splits.train is None
    return UserObjects(
        config, task, splits.train, splits.val, splits.test, collate, loader_has_collate=is_modules_loader
    )


@contextmanager
def _rank_zero_first(world: World) -> Iterator[None]:
    """Run the block on rank zero first, so that a download happens once and the others find its cache. Collective."""
    if not world.is_main:
        world.barrier()
    yield
    if world.is_main:
        world.barrier()


# The data


def _build_splits(config: Config, given: GivenObjects, purpose: Goal) -> Splits:
    """Return the splits that this purpose needs, as far as they were handed in or the config names them."""
    if purpose == "predict":
        if config.data.predict and given.test is None:
            samples = _build_sets(config.data.predict, None, config.seed)
        else:
            samples = _build_sets(config.data.test, given.test, config.seed)
        return Splits(train=None, val={}, test=samples)

    train = None
    if purpose == "train":
        train = _build_data(config.data.train, given.train, config.seed)
    val = _build_sets(config.data.val, given.val, config.seed)
    test = _build_sets(config.data.test, given.test, config.seed)
    return Splits(train, val, test)


def _build_data(node: dict[str, Any] | None, handed_in: Any, seed: int) -> Any:
    """Seed the generators, and return the data that was handed in, or else that which the config's node builds."""
    seed_everything(seed)
    if handed_in is not None:
        return handed_in
    return build(node)


def _build_sets(node: dict[str, Any] | None, handed_in: Any, seed: int) -> dict[str, Any]:
    """Return a split's sets by name. A single set has the empty name."""
    data = _build_data(node, handed_in, seed)
    if node and "_target_" in node:  # one set, even if that is a mapping
        return {"": data}
    if isinstance(data, Mapping):
        return {str(name): dataset for name, dataset in data.items()}
    if data is None:
        return {}
    return {"": data}


def _for_prediction(config: Config, task: nn.Module, sets: dict[str, Any], collate: Any, world: World) -> UserObjects:
    """Return the task with the one set to predict on, and a collate function that needs no labels. Collective."""
    if len(sets) != 1:
        found = f"data.test has {len(sets)} sets" if sets else "there is no data.test"
        raise InputError(f"data.predict is not set, and {found}. Give the samples, as in data.predict._target_=...")
    (samples,) = sets.values()
    if isinstance(collate, Collator):
        collate = collate.without_labels()
    if not isinstance(samples, DataLoader):  # whose own collator would ask for labels
        _check_records([samples], collate, world)
    return UserObjects(config, task, train=None, val={}, test={"": samples}, collate=collate)


def _check_records(sets: list[Any], collate: Any, world: World) -> None:
    """Refuse a record that the collator cannot take. Collective."""

    def check() -> None:
        for data in sets:
            check_records(data, collate)

    has_records = any(isinstance(part, Records) for data in sets for part in wrapped(data))
    if has_records:
        world.on_main(check)


def named_nodes(node: dict[str, Any] | None) -> dict[str, Any]:
    """Return the config's entries under `data.val` or `data.test` by name. A single entry has the empty name."""
    if not node:
        return {}
    if "_target_" in node:
        return {"": node}
    return node


def collate_node(node: dict[str, Any] | str | None) -> dict[str, Any] | None:
    """Return `data.collate` as a node that builds the collate function.

    A class or a factory is called to give that function. A function that still lacks its first argument is the collate
    function itself, and so is not called.
    """
    if node is None:
        return None
    if isinstance(node, str):
        node = {"_target_": node}
    target = locate(node.get("_target_"))
    if inspect.isfunction(target):
        first = next(iter(inspect.signature(target).parameters.values()), None)
        if first and first.default is first.empty and first.name not in node:
            return node | {"_partial_": True}
    return node


# The task


def build_task(config: Config, world: World | None = None, spill_to: Path | None = None) -> nn.Module:
    """Build the config's task from the run's seed.

    Given a `world`, and a strategy that shards the weights, large weights are built in a file in `spill_to` or $TMPDIR.
    """
    if config.task is None:
        raise InputError(
            f"The task of {config.run_dir} was handed to runner.fit. Use runner.load_task(..., task=task)."
        )
    budget_mb = config.train.init_memory_mb
    seed_everything(config.seed)
    if world is None or budget_mb is None or not traits_of(config.train.strategy).shards_weights:
        return build(config.task)  # type: ignore[no-any-return]

    # The pieces of a split parameter come from these processes, and all else from rank zero.
    keeps_values = world.rank < world.tensor.size * world.expert.size
    try:
        with weights_outside_memory(budget_mb * 2**20, keep_values=keeps_values, folder=spill_to):
            return build(config.task)  # type: ignore[no-any-return]
    except OSError as error:
        error.add_note(f"Large weights are built in a file under {spill_to or '$TMPDIR'}. See train.init_memory_mb.")
        raise
