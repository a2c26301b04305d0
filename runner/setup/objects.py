"""The user's own objects: handed in, or built from the config."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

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
from runner.runtime.errors import InputError
from runner.runtime.seeds import seed_everything
from runner.setup.lightning import has_loader, sets_of
from runner.tasks import Lightning
from runner.tasks.lightning.names import STEPS, overrides

Purpose = Literal["train", "evaluate", "predict"]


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
        """Whether the run could start over in this process. Training changes a task, and uses a stream up."""
        return self.task is None and self.train is None

    def taken_out_of(self, config: Config) -> Config:
        """The config without the entries that these objects stand in for."""
        keys = {"task": self.task} | {f"data.{key}": getattr(self, key) for key in ("train", "val", "test", "collate")}
        replaced: dict[str, Any] = {key: None for key, value in keys.items() if value is not None}
        replaced |= {"optimizer": {}, "optimizers": {}} if self.optimizer is not None else {}
        replaced |= {"schedule": {}} if self.scheduler is not None else {}
        return config.replacing(replaced)


@dataclass(frozen=True)
class UserObjects:
    """The task and the data, whether they were handed in or built."""

    task: nn.Module
    train: Any
    val: dict[str, Any]  # by name; a single set's is ""
    test: dict[str, Any]
    collate: Any
    loader_has_collate: bool = False  # whether the training data was made with it


def build_objects(config: Config, given: GivenObjects, world: World, purpose: Purpose = "train") -> UserObjects:
    """Build whatever was not handed in, each from the run's seed. To predict, the test set is the data. Collective."""

    def data(key: str) -> Any:
        seed_everything(config.seed)
        own = getattr(given, key, None)
        return build(getattr(config.data, key)) if own is None else own

    def sets(key: str) -> dict[str, Any]:
        built = data(key)
        if "_target_" in (getattr(config.data, key) or ()):  # one set, even if that is a mapping
            return {"": built}
        if isinstance(built, Mapping):
            return {str(name): each for name, each in built.items()}
        return {} if built is None else {"": built}

    with _rank_zero_first(world):
        train = data("train") if purpose == "train" else None
        val = {} if purpose == "predict" else sets("val")
        test = sets("predict" if purpose == "predict" and config.data.predict and given.test is None else "test")
        collate = given.collate or build(collate_node(config.data.collate))
        task = build_task(config, world) if given.task is None else given.task
        objects = UserObjects(task, train, val, test, collate)
        objects = _with_modules_data(task, objects, config, world, purpose) if isinstance(task, Lightning) else objects
        every = [objects.train, *objects.val.values(), *objects.test.values()]
        collate = objects.collate or default_collate_for(every)
    if not isinstance(task, nn.Module):
        raise InputError(f"The task is a {type(task).__name__}. It must be a runner.Task or another nn.Module.")
    pair(task, every, collate, world.size > 1 and traits_of(config.train.strategy).shards_weights)
    if purpose != "predict":
        _check_records(every, collate, world)
        return replace(objects, collate=collate)
    if len(objects.test) != 1:
        found = f"data.test has {len(objects.test)} sets" if objects.test else "there is no data.test"
        raise InputError(f"data.predict is not set, and {found}. Give the samples, as in data.predict._target_=...")
    collate = collate.without_labels() if isinstance(collate, Collator) else collate
    if not isinstance(every[-1], DataLoader):  # whose own collator would ask for labels
        _check_records(every[-1:], collate, world)
    return replace(objects, test={"": next(iter(objects.test.values()))}, collate=collate)


def _check_records(sets: list[Any], collate: Any, world: World) -> None:
    """Refuse a record that the collator cannot take. Collective."""

    def check() -> None:
        for data in sets:
            check_records(data, collate)

    if any(isinstance(part, Records) for data in sets for part in wrapped(data)):
        world.on_main(check)


def _with_modules_data(
    task: Lightning, own: UserObjects, config: Config, world: World, purpose: Purpose
) -> UserObjects:
    """Set a LightningModule up, and take its loaders where the run has no data of its `own`."""
    host = task.host
    host.attach(config, world.device)
    if world.is_main:
        host.prepare_data()
    if purpose != "predict" or builds_late(task):
        seed_everything(config.seed)
        host.set_up("fit")

    def sets(split: str) -> dict[str, Any]:
        if not has_loader(host, split):
            return {}
        seed_everything(config.seed)
        datamodule = host.datamodule if split in ("train", "val") else host.set_up(split, apart=purpose == "train")
        return sets_of(host, datamodule, split, config.data, own.collate)

    if purpose == "predict":
        return replace(own, test=own.test or sets("predict") or sets("test"))
    train = own.train if own.train is not None or purpose != "train" else sets("train").get("")
    if train is None and purpose == "train":
        raise InputError(f"data.train is not set, and {type(task.model).__name__} has no train_dataloader. Give one.")
    for split in ("val", "test"):
        if getattr(own, split) and not overrides(task.model, step := STEPS[split]):
            raise InputError(f"data.{split} is set, and {type(task.model).__name__} has no {step}. Remove one of them.")
    val, test = own.val or sets("val"), own.test or sets("test")
    return UserObjects(task, train, val, test, own.collate, loader_has_collate=train is not own.train)


def builds_late(task: nn.Module) -> bool:
    """Whether it is a LightningModule that may make its layers in a hook."""
    return isinstance(task, Lightning) and any(overrides(task.model, each) for each in ("setup", "configure_model"))


def build_task(config: Config, world: World | None = None, spill_to: Path | None = None) -> nn.Module:
    """The config's task. For a `world` that shards it, large weights are built in a file in `spill_to` or $TMPDIR."""
    if config.task is None:
        raise InputError(
            f"The task of {config.run_dir} was handed to runner.fit. Use runner.load_task(..., task=task)."
        )
    budget = config.train.init_memory_mb
    sparing: AbstractContextManager[None] = nullcontext()
    if world and budget is not None and traits_of(config.train.strategy).shards_weights:
        sparing = weights_outside_memory(budget * 2**20, keep_values=world.is_main, folder=spill_to)
    seed_everything(config.seed)
    try:
        with sparing:
            return build(config.task)  # type: ignore[no-any-return]
    except OSError as error:
        if not isinstance(sparing, nullcontext):
            error.add_note(
                f"Large weights are built in a file under {spill_to or '$TMPDIR'}. See train.init_memory_mb."
            )
        raise


def named_nodes(node: dict[str, Any] | None) -> dict[str, Any]:
    """The entries of `data.val` or `data.test` by name. A single one's is empty."""
    return {"": node} if node and "_target_" in node else node or {}


def collate_node(node: dict[str, Any] | str | None) -> dict[str, Any] | None:
    """A collate function is passed on, not called. A class or a factory is called to give one."""
    if node is None:
        return None
    node = {"_target_": node} if isinstance(node, str) else node
    function = locate(node.get("_target_"))
    if inspect.isfunction(function):
        first = next(iter(inspect.signature(function).parameters.values()), None)
        if first and first.default is first.empty and first.name not in node:
            return node | {"_partial_": True}
    return node


@contextmanager
def _rank_zero_first(world: World) -> Iterator[None]:
    """So that a download or a preparation happens once, and the other processes find its cache."""
    if not world.is_main:
        world.barrier()
    yield
    if world.is_main:
        world.barrier()
