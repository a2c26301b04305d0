"""Taking a LightningModule's optimizers and schedulers, where the config has none."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from runner.checkpoint.format import Checkpoint
from runner.config.schema import Config, OptimizerSection
from runner.optim.optimizers import optimizer_arguments
from runner.optim.schedules import Schedule
from runner.runtime import console
from runner.runtime.errors import InputError, suggest
from runner.runtime.torch_internals import inner_schedulers, scale_last_rates
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.names import is_from_lightning, names_used, overrides, package_of

SchedulerConfig = dict[str, Any]  # as Lightning takes it, with the scheduler under "scheduler"
_SCHEDULER_KEYS = ("scheduler", "interval", "frequency", "monitor", "reduce_on_plateau", "strict", "name")
_OPTIMIZER_KEYS = ("optimizer", "lr_scheduler", "monitor")
_RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr")  # of a parameter group


def optimizers_of(
    host: Host, config: Config, optimizer: Any, scheduler: Any, checkpoint: Checkpoint | None
) -> tuple[Any, Any]:
    """Return the optimizer and the scheduler to train with, in the forms that `fit` takes.

    The module's `configure_optimizers` gives those that were neither handed in nor named in the config.
    """
    module_name = type(host.module).__name__
    has_hook = overrides(host.module, "configure_optimizers")
    has_only_values = has_hook and _has_only_values(config, checkpoint)
    if optimizer is not None or config.optimizers or (config.optimizer != Config().optimizer and not has_only_values):
        if has_hook:
            console.say(f"The run has an optimizer of its own, so {module_name}.configure_optimizers is not called.")
        return optimizer, scheduler

    with host.showing_former_layout():
        returned = host.call("configure_optimizers") if has_hook else None
    optimizers, scheduler_configs = _read_optimizers(returned)
    if not optimizers or not all(isinstance(item, Optimizer) for item in optimizers):
        raise InputError(
            f"{module_name}.configure_optimizers gives no optimizer. Return one, or set the config's optimizer.name."
        )

    if scheduler is None and config.schedule == Config().schedule:
        _override(host, optimizers, config.optimizer, [each.get("scheduler") for each in scheduler_configs])
        scheduler = [_build_schedule(host, scheduler_config) for scheduler_config in scheduler_configs]
        if _swaps_schedulers(host):
            scheduler.append(Schedule(_AddedSchedulers(host), "epoch"))
    else:
        if scheduler_configs:
            console.say(f"The run has a schedule of its own, so that of {module_name} is not used.")
            _restore_peak_rates(optimizers)
        _override(host, optimizers, config.optimizer, [])

    if len(optimizers) == 1:
        return optimizers[0], scheduler
    return optimizers, scheduler


def _has_only_values(config: Config, checkpoint: Checkpoint | None) -> bool:
    """Return whether the config's `optimizer` names none, and has only values for the module's.

    A run that began with those as AdamW's keeps that.
    """
    if checkpoint and not any(re.fullmatch(r"optimizer\..+\.class", key) for key in checkpoint["about"]["definition"]):
        return False
    section = config.optimizer
    return config.origin.leaves_optimizer_open and not (section.no_decay or section.groups or section.layer_rates)


def _override(host: Host, optimizers: list[Optimizer], section: OptimizerSection, schedulers: list[Any]) -> None:
    """Give the module's optimizers the config's values. Groups keep their ratios, so one without decay stays so."""
    for optimizer in optimizers:
        for key, value in optimizer_arguments(type(optimizer), section.arguments).items():
            if key not in optimizer.defaults:
                raise InputError(
                    f"optimizer.{key} is no setting of the module's {type(optimizer).__name__}. "
                    f"{suggest(key, optimizer.defaults)} For another optimizer, set optimizer.name."
                )
            if key == "lr":
                own_schedulers = [each for each in schedulers if getattr(each, "optimizer", optimizer) is optimizer]
                _set_rate(host, optimizer, value, own_schedulers)
                continue
            is_cycled = key in ("momentum", "betas") and "max_momentum" in optimizer.param_groups[0] and schedulers
            if is_cycled:
                raise InputError(f"optimizer.{key} is cycled by the module's scheduler. Change it in the module.")
            has_any = any(group[key] for group in optimizer.param_groups)
            for group in optimizer.param_groups:
                if key != "weight_decay" or group[key] or not has_any:
                    group[key] = value


def _set_rate(host: Host, optimizer: Optimizer, rate: float, schedulers: list[Any]) -> None:
    """Scale an optimizer's rates and those of its schedulers, so that the first group's peak is `rate`."""
    schedulers = [inner for scheduler in schedulers for inner in inner_schedulers(scheduler)]
    for scheduler in schedulers:
        is_torchs = type(scheduler).__module__ == lr_scheduler.__name__
        if not is_torchs and not names_used(["get_lr", "step"], [scheduler]) & {"base_lrs"}:
            raise _own_rates_error(type(scheduler).__name__)
    if "param_groups" in names_used(["optimizer_step"], host.listeners("optimizer_step")):
        raise _own_rates_error("optimizer_step")

    first = optimizer.param_groups[0]
    peak = float(first.get("max_lr", first.get("initial_lr", first["lr"])))
    if not peak:
        raise _own_rates_error("configure_optimizers")
    if peak == rate:
        return
    for group in optimizer.param_groups:
        group.update({key: group[key] / peak * rate for key in _RATE_KEYS if key in group})
    for scheduler in schedulers:
        scale_last_rates(scheduler, rate / peak)
        for name in ("base_lrs", "max_lrs"):
            if hasattr(scheduler, name):
                setattr(scheduler, name, [each / peak * rate for each in getattr(scheduler, name)])


def _own_rates_error(setter: str) -> InputError:
    return InputError(
        f"optimizer.lr may have no effect, since the module's {setter} has rates of its own. Change the rate in the "
        "module's arguments, or set optimizer.name for an optimizer of the config's."
    )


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

    is_automatic = host.module.automatic_optimization  # else the module steps its schedulers itself
    is_plateau = scheduler_config.get("reduce_on_plateau") or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
    monitor = scheduler_config.get("monitor") if is_plateau and is_automatic else None
    if is_plateau and is_automatic and not monitor:
        raise InputError('A plateau scheduler needs a metric. Add "monitor" to its config in configure_optimizers.')

    known = {key: value for key, value in scheduler_config.items() if key in _SCHEDULER_KEYS}
    shown = package_of(host.module).utilities.types.LRSchedulerConfig(**known | {"reduce_on_plateau": bool(is_plateau)})
    host.trainer.lr_scheduler_configs.append(shown)
    if overrides(host.module, "lr_scheduler_step") or not is_automatic or _swaps_schedulers(host):
        scheduler = _SteppedByModule(host, scheduler)
    return Schedule(scheduler, interval, frequency, monitor)


def _swaps_schedulers(host: Host) -> bool:
    return any(is_from_lightning(callback, "StochasticWeightAveraging") for callback in host.callbacks)


class _SteppedByModule:
    """Wraps a scheduler, so that the module's `lr_scheduler_step` makes its steps while the Trainer has it."""

    def __init__(self, host: Host, scheduler: Any) -> None:
        self._host = host
        self._scheduler = scheduler
        self.shown_name = type(scheduler).__name__
        self.state_dict = scheduler.state_dict
        self.load_state_dict = scheduler.load_state_dict

    def step(self, metric: float | None = None) -> None:
        host = self._host
        is_in_use = any(each.scheduler is self._scheduler for each in host.trainer.lr_scheduler_configs)
        if is_in_use and host.module.automatic_optimization:
            host.call("lr_scheduler_step", self._scheduler, metric)


class _AddedSchedulers:
    """Steps the schedulers that a callback gives the Trainer during the run. That callback keeps their state."""

    shown_name = "later SWALR"

    def __init__(self, host: Host) -> None:
        self._host = host
        self._first = [each.scheduler for each in host.trainer.lr_scheduler_configs]

    def step(self) -> None:
        for each in self._host.trainer.lr_scheduler_configs:
            if each.scheduler not in self._first:
                self._host.call("lr_scheduler_step", each.scheduler, None)

    def state_dict(self) -> dict[str, Any]:
        return {}
