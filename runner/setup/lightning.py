"""The loaders, optimizers and schedulers that a LightningModule has for what the config leaves out."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

from runner.config.schema import Config, DataSection
from runner.optim.schedules import Schedule
from runner.runtime import console
from runner.runtime.errors import InputError, suggest
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.names import STEPS, overrides

_SCHEDULER_KEYS = ("scheduler", "interval", "frequency", "monitor", "reduce_on_plateau", "strict", "name")


def has_loader(host: Host, split: str) -> bool:
    """Whether the module or its DataModule has data for that split, and the module a step."""
    has_step = split == "predict" or overrides(host.module, STEPS[split])
    return has_step and any(overrides(each, f"{split}_dataloader") for each in (host.datamodule, host.module))


def sets_of(host: Host, datamodule: Any, split: str, settings: DataSection, collate: Any) -> dict[str, Any]:
    """That split's data by name. A single set's is empty, and several have their numbers."""
    owner = datamodule if overrides(datamodule, f"{split}_dataloader") else host.module
    found = host.loaders[split] = getattr(owner, f"{split}_dataloader")()
    listed = list(found.values()) if isinstance(found, Mapping) else found if isinstance(found, list | tuple) else []
    loaders = listed if any(isinstance(each, DataLoader) for each in listed) else [found] if found is not None else []
    if type(found).__name__ == "CombinedLoader" or (split == "train" and loaders is listed):
        raise InputError(
            f"{split}_dataloader combines several loaders. Return one, over a dataset that pairs their samples or a "
            "runner.datasets.Mixture."
        )
    names = map(str, range(len(loaders))) if len(loaders) > 1 else [""]
    return {
        name: _as_configured(each, settings.batch_size, collate) for name, each in zip(names, loaders, strict=False)
    }


def _as_configured(loader: Any, batch_size: int | None, collate: Any) -> Any:
    if not (isinstance(loader, DataLoader) and loader.batch_size and (batch_size or collate)):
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
    """What to train with, as `fit` takes it. The `optimizer` and `scheduler` that were handed in come first."""
    default, name = Config(), type(host.module).__name__
    if optimizer is not None or config.optimizers or config.optimizer != default.optimizer:
        if overrides(host.module, "configure_optimizers"):
            console.say(f"The run has an optimizer of its own, so {name}.configure_optimizers is not called.")
        return optimizer, scheduler
    optimizers, schedulers = _parts_of(
        host.call("configure_optimizers") if overrides(host.module, "configure_optimizers") else None
    )
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise InputError(
            f"{name}.configure_optimizers gives no optimizer. Return one, or set the config's optimizer.lr."
        )
    if scheduler is None and config.schedule == default.schedule:
        scheduler = [_schedule(host, each) for each in schedulers]
    elif schedulers:
        console.say(f"The run has a schedule of its own, so that of {name} is not used.")
        for group in (group for each in optimizers for group in each.param_groups):
            group["lr"] = group.pop("max_lr", group.pop("initial_lr", group["lr"]))  # a scheduler has set its first
    return optimizers[0] if len(optimizers) == 1 else optimizers, scheduler


def _parts_of(returned: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    """Every form that `configure_optimizers` may return, as optimizers and scheduler configs."""
    items = list(returned) if isinstance(returned, list | tuple) else [] if returned is None else [returned]
    if len(items) == 2 and isinstance(items[0], Sequence):
        optimizers, schedulers = items[0], items[1] if isinstance(items[1], Sequence) else [items[1]]
        return list(optimizers), [each if isinstance(each, dict) else {"scheduler": each} for each in schedulers]
    entries = [each if isinstance(each, Mapping) else {"optimizer": each} for each in items]
    schedulers = [
        {"monitor": entry.get("monitor")} | (own if isinstance(own, dict) else {"scheduler": own})
        for entry in entries
        if (own := entry.get("lr_scheduler")) is not None
    ]
    for key in {key for entry in entries for key in entry} - {"optimizer", "lr_scheduler", "monitor"}:
        console.warn(f"configure_optimizers gives the key {key}, which has no effect, as in Lightning.")
    return [entry.get("optimizer") for entry in entries], schedulers


def _schedule(host: Host, given: dict[str, Any]) -> Schedule:
    for key in given.keys() - _SCHEDULER_KEYS:
        console.warn(f"A scheduler's config has the key {key}, which has no effect. {suggest(key, _SCHEDULER_KEYS)}")
    scheduler, interval, frequency = given.get("scheduler"), given.get("interval", "epoch"), given.get("frequency", 1)
    watches = given.get("reduce_on_plateau") or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
    if watches and not given.get("monitor"):
        raise InputError('A plateau scheduler needs a metric. Add "monitor" to its config in configure_optimizers.')
    host.scheduler_configs.append(SimpleNamespace(**given | {"interval": interval, "frequency": frequency}))
    stepped = _SteppedByModule(host, scheduler) if overrides(host.module, "lr_scheduler_step") else scheduler
    return Schedule(stepped, interval, frequency, given["monitor"] if watches else None)


class _SteppedByModule:
    def __init__(self, host: Host, scheduler: Any) -> None:
        self._host, self._scheduler = host, scheduler
        self.state_dict, self.load_state_dict = scheduler.state_dict, scheduler.load_state_dict

    def step(self, metric: float | None = None) -> None:
        self._host.call("lr_scheduler_step", self._scheduler, metric)
