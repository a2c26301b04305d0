"""Setting a LightningModule and its DataModule up, and taking their loaders where the config has none."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from runner.config.schema import Config
from runner.distributed.world import World
from runner.runtime.errors import InputError
from runner.runtime.seeds import seed_everything
from runner.setup.lightning.users_trainer import callbacks_of, former_layout, monitor_settings, settings_of
from runner.setup.splits import Goal, Splits
from runner.tasks import Lightning
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.names import STEPS, WORDS, is_lightning_class, overrides
from runner.tasks.lightning.situation import Situation


def builds_late(task: nn.Module) -> bool:
    """Return whether the task is a LightningModule that may make its layers in a hook."""
    if not isinstance(task, Lightning):
        return False
    return overrides(task.model, "setup") or overrides(task.model, "configure_model")


def reports_on(host: Host, split: str) -> bool:
    """Return whether the module or a callback of the user's has a hook at the end of that split."""
    owners = [host.module, *(each for each in host.wanted_callbacks if not is_lightning_class(type(each)))]
    return any(overrides(owner, f"on_{WORDS[split]}_{end}") for owner in owners for end in ("epoch_end", "end"))


def set_up_module(task: Lightning, config: Config, world: World, purpose: Goal) -> None:
    """Call the hooks with which the module and its DataModule prepare their data and make their layers.

    The host's situation then has the config with the settings of the user's Trainer in it.
    """
    host = task.host
    if purpose == "train":
        config = config.replacing(settings_of(host.users_trainer, config))
    host.attach(Situation(config, world.device, former_layout(host.users_trainer, config)))
    if world.is_main:
        host.prepare_data()
    if purpose != "predict" or builds_late(task):
        seed_everything(config.seed)
        host.set_up("fit")
    if purpose == "train":
        host.wanted_callbacks = callbacks_of(host)
        host.situation.config = config.replacing(monitor_settings(host.wanted_callbacks, config))


def with_module_data(task: Lightning, splits: Splits, collate: Any, purpose: Goal) -> Splits:
    """Return the run's splits, with the module's loaders in place of those that the run lacks."""
    host = task.host
    situation = host.situation
    module_name = type(task.model).__name__

    def module_sets(split: str) -> dict[str, Any]:
        if not _has_loader(host, split):
            return {}
        seed_everything(situation.config.seed)
        if split in ("train", "val"):  # `set_up_module` has set the DataModule up for these
            return sets_of(host, split, collate, host.datamodule)
        if purpose == "train":
            return _test_sets(host, collate)
        return sets_of(host, split, collate, host.set_up(split))

    if purpose == "predict":
        samples = splits.test or module_sets("predict") or module_sets("test")
        return Splits(splits.train, splits.val, samples)

    train = splits.train
    if purpose == "train":
        train = module_sets("train").get("") if train is None else _with_global_batch(train, host, collate=None)
        if train is None:
            raise InputError(f"data.train is not set, and {module_name} has no train_dataloader. Give one.")
    held_out = {}
    for split, sets in (("val", splits.val), ("test", splits.test)):
        if sets and not overrides(task.model, STEPS[split]):
            raise InputError(f"data.{split} is set, and {module_name} has no {STEPS[split]}. Remove one of them.")
        is_off = purpose == "train" and getattr(host.users_trainer, f"limit_{split}_batches", 1) == 0
        held_out[split] = {} if is_off else sets or module_sets(split)
        _show(situation, split, held_out[split])
    return Splits(train, held_out["val"], held_out["test"])


def _test_sets(host: Host, collate: Any) -> dict[str, Any]:
    """Return the sets for the test after training. Lightning's `fit` never asks for them, so there may be none."""
    try:
        return sets_of(host, "test", collate, host.set_up("test", apart=True))
    except NotImplementedError:
        return {}
    except Exception as error:
        error.add_note("This is for the test after training. To do without, add test_dataloader to ignore_hooks.")
        raise


def _has_loader(host: Host, split: str) -> bool:
    """Return whether the module or its DataModule has data for that split, and the module has a step for it."""
    if split != "predict" and not overrides(host.module, STEPS[split]):  # Lightning has a default predict_step
        return False
    hook = f"{split}_dataloader"
    return hook not in host.ignored_hooks and (overrides(host.datamodule, hook) or overrides(host.module, hook))


def sets_of(host: Host, split: str, collate: Any, datamodule: Any) -> dict[str, Any]:
    """Call that split's loader hook, and return its sets by their numbers. A single set has the empty name."""
    situation = host.situation
    hook = f"{split}_dataloader"
    owner = datamodule if overrides(datamodule, hook) else host.module
    epoch_reads = situation.epoch_reads
    returned = getattr(owner, hook)()
    situation.made_loaders[split] = situation.epoch_reads > epoch_reads
    if returned is None:
        return {}

    inner_loaders = _loaders_within(returned)
    if type(returned).__name__ == "CombinedLoader" or (split == "train" and inner_loaders):
        raise InputError(
            f"{hook} combines several loaders. Return one, over a dataset that pairs their samples or a "
            "runner.datasets.Mixture."
        )
    if split == "train":
        loader = _with_settings(returned, situation.config.data.batch_size, collate)
        return {"": _with_global_batch(loader, host, collate)}
    loaders = [_with_settings(each, situation.config.data.batch_size, collate) for each in inner_loaders or [returned]]
    sets = {"": loaders[0]} if len(loaders) == 1 else {str(number): loader for number, loader in enumerate(loaders)}
    _show(situation, split, sets)
    return sets


def _show(situation: Situation, split: str, sets: dict[str, Any]) -> None:
    if sets:
        situation.loaders[split] = sets[""] if "" in sets else list(sets.values())


def _loaders_within(returned: Any) -> list[Any]:
    """Return the items of a dict, list or tuple of loaders, and none of anything else, such as a list of batches."""
    if isinstance(returned, Mapping):
        items = list(returned.values())
    elif isinstance(returned, list | tuple):
        items = list(returned)
    else:
        return []
    if any(isinstance(item, DataLoader) for item in items):
        return items
    return []


def _with_global_batch(loader: Any, host: Host, collate: Any) -> Any:
    """Return training data whose step has as many of the loader's batches as under the user's Trainer.

    Each of those is a micro-batch, unless the config has a size or the module steps within each call.
    """
    situation = host.situation
    former = situation.former
    config = situation.config
    situation.loaders["train"] = loader
    if former.batches == 1:
        return loader
    if isinstance(loader, DataLoader) and loader.batch_size:
        if not config.data.micro_batch_size and host.module.automatic_optimization:
            situation.config = config.replacing({"data.micro_batch_size": loader.batch_size})
        situation.loaders["train"] = _with_settings(loader, loader.batch_size * former.processes, collate)
        return _with_settings(loader, loader.batch_size * former.batches, collate)
    situation.config = config.replacing({"data.batches_per_step": former.batches})
    if isinstance(loader, DataLoader) and loader.batch_sampler is not None:
        return _ReadyMadeBatches(loader)
    return loader


class _ReadyMadeBatches:
    """A DataLoader with a batch sampler, read as it is, so that several of its batches can make one step."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)


def _with_settings(loader: Any, batch_size: int | None, collate: Any) -> Any:
    """Return the loader with the run's batch size and collate function, where the run has those."""
    if not isinstance(loader, DataLoader) or not loader.batch_size:
        return loader
    if not batch_size and not collate:
        return loader
    return DataLoader(
        loader.dataset,
        batch_size or loader.batch_size,
        sampler=None if isinstance(loader.dataset, IterableDataset) else loader.sampler,
        num_workers=loader.num_workers,
        collate_fn=collate or loader.collate_fn,
        drop_last=loader.drop_last,
        worker_init_fn=loader.worker_init_fn,
    )
