"""Setting a LightningModule up, and taking its loaders, optimizers and schedulers where the config has none."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

from runner.config.schema import Config, DataSection
from runner.distributed.world import World
from runner.optim.schedules import Schedule
from runner.runtime import console
from runner.runtime.errors import InputError, suggest
from runner.runtime.seeds import seed_everything
from runner.setup.splits import Goal, Splits
from runner.tasks import Lightning
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.names import STEPS, overrides

SchedulerConfig = dict[str, Any]  # as Lightning takes it, with the scheduler under "scheduler"
_SCHEDULER_KEYS = ("scheduler", "interval", "frequency", "monitor", "reduce_on_plateau", "strict", "name")
_OPTIMIZER_KEYS = ("optimizer", "lr_scheduler", "monitor")


def builds_late(task: nn.Module) -> bool:
    """Return whether the task is a LightningModule that may make its layers in a hook."""
    if not isinstance(task, Lightning):
        return False
    return overrides(task.model, "setup") or overrides(task.model, "configure_model")


def set_up_module(task: Lightning, config: Config, world: World, purpose: Goal) -> None:
    """Call the hooks with which the module and its DataModule prepare their data and make their layers."""
    host = task.host
    host.attach(config, world.device)
    if world.is_main:
        host.prepare_data()
    if purpose != "predict" or builds_late(task):
        seed_everything(config.seed)
        host.set_up("fit")


def with_module_data(task: Lightning, splits: Splits, collate: Any, config: Config, purpose: Goal) -> Splits:
    """Return the run's splits, with the module's loaders in place of those that the run lacks."""
    host = task.host
    module_name = type(task.model).__name__

    def module_sets(split: str) -> dict[str, Any]:
        if not _has_loader(host, split):
            return {}
        seed_everything(config.seed)
        if split in ("train", "val"):
            datamodule = host.datamodule  # `set_up_module` has set it up for these
        else:
            datamodule = host.set_up(split, apart=purpose == "train")
        return _sets_of(host, datamodule, split, config.data, collate)

    if purpose == "predict":
        samples = splits.test or module_sets("predict") or module_sets("test")
        return Splits(splits.train, splits.val, samples)

    train = splits.train
    if purpose == "train" and train is None:
        train = module_sets("train").get("")
        if train is None:
            raise InputError(f"data.train is not set, and {module_name} has no train_dataloader. Give one.")
    for split, sets in (("val", splits.val), ("test", splits.test)):
        if sets and not overrides(task.model, STEPS[split]):
            raise InputError(f"data.{split} is set, and {module_name} has no {STEPS[split]}. Remove one of them.")
    val = splits.val or module_sets("val")
    test = splits.test or module_sets("test")
    return Splits(train, val, test)


def _has_loader(host: Host, split: str) -> bool:
    """Return whether the module or its DataModule has data for that split, and the module has a step for it."""
    if split != "predict" and not overrides(host.module, STEPS[split]):  # Lightning has a default predict_step
        return False
    hook = f"{split}_dataloader"
    return overrides(host.datamodule, hook) or overrides(host.module, hook)


def _sets_of(host: Host, datamodule: Any, split: str, settings: DataSection, collate: Any) -> dict[str, Any]:
    """Return that split's sets by name. A single set has the empty name, and several are named by their numbers."""
    hook = f"{split}_dataloader"
    owner = datamodule if overrides(datamodule, hook) else host.module
    returned = getattr(owner, hook)()
    host.loaders[split] = returned
    if returned is None:
        return {}

    inner_loaders = _loaders_within(returned)
    if type(returned).__name__ == "CombinedLoader" or (split == "train" and inner_loaders):
        raise InputError(
            f"{hook} combines several loaders. Return one, over a dataset that pairs their samples or a "
            "runner.datasets.Mixture."
        )
    loaders = [_with_settings(loader, settings.batch_size, collate) for loader in inner_loaders or [returned]]
    if len(loaders) == 1:
        return {"": loaders[0]}
    return {str(number): loader for number, loader in enumerate(loaders)}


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


def optimizers_of(host: Host, config: Config, optimizer: Any, scheduler: Any) -> tuple[Any, Any]:
    """Return the optimizer and the scheduler to train with, in the forms that `fit` takes.

    The module's `configure_optimizers` gives those that were neither handed in nor set in the config.
    """
    default = Config()
    module_name = type(host.module).__name__
    has_hook = overrides(host.module, "configure_optimizers")
    if optimizer is not None or config.optimizers or config.optimizer != default.optimizer:
        if has_hook:
            console.say(f"The run has an optimizer of its own, so {module_name}.configure_optimizers is not called.")
        return optimizer, scheduler

    returned = host.call("configure_optimizers") if has_hook else None
    optimizers, scheduler_configs = _read_optimizers(returned)
    if not optimizers or not all(isinstance(item, Optimizer) for item in optimizers):
        raise InputError(
            f"{module_name}.configure_optimizers gives no optimizer. Return one, or set the config's optimizer.lr."
        )

    if scheduler is None and config.schedule == default.schedule:
        scheduler = [_build_schedule(host, scheduler_config) for scheduler_config in scheduler_configs]
    elif scheduler_configs:
        console.say(f"The run has a schedule of its own, so that of {module_name} is not used.")
        _restore_peak_rates(optimizers)

    if len(optimizers) == 1:
        return optimizers[0], scheduler
    return optimizers, scheduler


def _restore_peak_rates(optimizers: list[Optimizer]) -> None:
    """Give each group its full learning rate back, since building a scheduler has set that of the first step."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            initial_rate = group.pop("initial_lr", group["lr"])
            group["lr"] = group.pop("max_lr", initial_rate)


def _read_optimizers(returned: Any) -> tuple[list[Any], list[SchedulerConfig]]:
    """Return the optimizers and the scheduler configs in any of the forms that `configure_optimizers` may return."""
    if returned is None:
        return [], []
    items = list(returned) if isinstance(returned, list | tuple) else [returned]

    # The optimizers in one list, and the schedulers in another.
    if len(items) == 2 and isinstance(items[0], Sequence):
        schedulers = items[1] if isinstance(items[1], Sequence) else [items[1]]
        return list(items[0]), [_as_scheduler_config(scheduler) for scheduler in schedulers]

    # Each item is an optimizer, or a dict with an optimizer and its scheduler.
    optimizers = []
    scheduler_configs = []
    unknown_keys: set[str] = set()
    for item in items:
        entry = item if isinstance(item, Mapping) else {"optimizer": item}
        optimizers.append(entry.get("optimizer"))
        scheduler = entry.get("lr_scheduler")
        if scheduler is not None:
            scheduler_configs.append({"monitor": entry.get("monitor")} | _as_scheduler_config(scheduler))
        unknown_keys.update(key for key in entry if key not in _OPTIMIZER_KEYS)
    for key in unknown_keys:
        console.warn(f"configure_optimizers gives the key {key}, which has no effect, as in Lightning.")
    return optimizers, scheduler_configs


def _as_scheduler_config(scheduler: Any) -> SchedulerConfig:
    if isinstance(scheduler, dict):
        return scheduler
    return {"scheduler": scheduler}


def _build_schedule(host: Host, scheduler_config: SchedulerConfig) -> Schedule:
    """Return the schedule for a scheduler config, and add that config to those that the module can read."""
    for key in scheduler_config.keys() - _SCHEDULER_KEYS:
        console.warn(f"A scheduler's config has the key {key}, which has no effect. {suggest(key, _SCHEDULER_KEYS)}")
    scheduler = scheduler_config.get("scheduler")
    interval = scheduler_config.get("interval", "epoch")
    frequency = scheduler_config.get("frequency", 1)

    monitor = None
    if scheduler_config.get("reduce_on_plateau") or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        monitor = scheduler_config.get("monitor")
        if not monitor:
            raise InputError('A plateau scheduler needs a metric. Add "monitor" to its config in configure_optimizers.')

    with_defaults = scheduler_config | {"interval": interval, "frequency": frequency}
    host.scheduler_configs.append(SimpleNamespace(**with_defaults))
    if overrides(host.module, "lr_scheduler_step"):
        scheduler = _SteppedByModule(host, scheduler)
    return Schedule(scheduler, interval, frequency, monitor)


class _SteppedByModule:
    """Wraps a scheduler, so that the module's `lr_scheduler_step` makes its steps."""

    def __init__(self, host: Host, scheduler: Any) -> None:
        self._host = host
        self._scheduler = scheduler
        self.state_dict = scheduler.state_dict
        self.load_state_dict = scheduler.load_state_dict

    def step(self, metric: float | None = None) -> None:
        self._host.call("lr_scheduler_step", self._scheduler, metric)
