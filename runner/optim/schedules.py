"""What moves each optimizer's learning rate: a built-in curve, or a scheduler that is stepped."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from torch.optim import Optimizer, lr_scheduler

from runner.config import schema
from runner.config.targets import Problems, build_arguments, check_arguments, locate
from runner.config.text import KeyPath, dotted
from runner.errors import InputError, suggest
from runner.optim.curves import CURVES, Curve, OneCycle
from runner.optim.optimizers import IMPLEMENTATION_KEYS, Optimizers, class_by_name
from runner.progress import Progress

Monitored = Callable[[str | None], float | None]  # a metric's latest value; by default that of eval.monitor


@dataclass
class Schedule:
    """A ready-made scheduler, which is any object with `step` and `state_dict`, and when to step it."""

    scheduler: Any
    interval: str | None = None  # step, batch (the same) or epoch. Default: epoch with a monitor, else step
    frequency: int = 1
    monitor: str | None = None  # the metric that `step` is called with

    def __post_init__(self) -> None:
        if not (hasattr(self.scheduler, "step") and hasattr(self.scheduler, "state_dict")):
            raise InputError(f"The scheduler {type(self.scheduler).__name__} needs the methods step and state_dict.")
        if self.interval not in (None, "step", "batch", "epoch") or self.frequency < 1:
            raise InputError(
                f"A schedule has interval={self.interval!r} and frequency={self.frequency!r}. "
                "Give step, batch or epoch, and a count from 1 up."
            )


class _Stepped:
    def __init__(self, schedule: Schedule) -> None:
        self.scheduler, self._frequency, self._monitor = schedule.scheduler, schedule.frequency, schedule.monitor
        self.watches = bool(self._monitor) or isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
        self._by_epoch = schedule.interval == "epoch" or (schedule.interval is None and self.watches)

    def advance(self, progress: Progress, monitored: Monitored) -> None:
        count = progress.epoch + 1 if self._by_epoch else progress.step
        if count % self._frequency or (self._by_epoch and not progress.epoch_done):
            return
        if not self.watches:
            self.scheduler.step()
        elif (value := monitored(self._monitor)) is not None:
            self.scheduler.step(value)

    def catch_up(self, progress: Progress) -> None:
        """Bring a new scheduler to where it would be, had it been there from the start."""
        steps, epochs = (
            progress.step - (not progress.settled),
            progress.epoch + (progress.epoch_done and progress.settled),
        )
        with warnings.catch_warnings(action="ignore"):  # of a step before the optimizer's
            for _ in range(0 if self.watches else (epochs if self._by_epoch else steps) // self._frequency):
                self.scheduler.step()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load = getattr(self.scheduler, "load_state_dict", None) or vars(self.scheduler).update
        load(state)


class _Curved:
    def __init__(self, curve: Curve, optimizer: Optimizer, momentum_is_set: bool) -> None:
        self.curve, self._groups = curve, list(optimizer.param_groups)
        self._peaks = [float(group["lr"]) for group in self._groups]
        self._momentum_key = next((key for key in ("betas", "momentum") if key in optimizer.defaults), "")
        wanted = curve.cycle_momentum if isinstance(curve, OneCycle) else False
        if wanted and not self._momentum_key:
            raise InputError(
                f"schedule.cycle_momentum is set, but {type(optimizer).__name__} has no momentum. Remove it."
            )
        asked = curve.model_fields_set & {"base_momentum", "max_momentum"}
        self._cycles = wanted or (wanted is None and self._momentum_key and (bool(asked) or not momentum_is_set))

    def set(self, step: int, total: int) -> None:
        momentum = self.curve.momentum(step, total) if self._cycles and isinstance(self.curve, OneCycle) else None
        for group, peak in zip(self._groups, self._peaks, strict=True):
            group["lr"] = self.curve.rate(peak, step, total)
            if momentum is not None:
                group[self._momentum_key] = (momentum, *group["betas"][1:]) if "betas" in group else momentum

    def restore_peaks(self) -> None:
        for group, peak in zip(self._groups, self._peaks, strict=True):
            group["lr"] = peak


class Schedules:
    def __init__(self, optimizers: Optimizers, config: schema.Config, given: Any) -> None:
        self._optimizers, self._eval = optimizers.by_name, config.eval
        self._curved: list[_Curved] = []
        self._stepped: list[_Stepped] = []
        self._total = 0
        if given is not None:
            self._stepped = [_Stepped(each) for each in as_schedules(given)]
            return
        for name, optimizer in self._optimizers.items():
            section = config.optimizers.get(name)
            self._add((section and section.schedule) or config.schedule, optimizer, section or config.optimizer)

    def _add(self, section: schema.Schedule, optimizer: Optimizer, settings: schema.Optimizer) -> None:
        if curve := _curve_class(section):
            stated = [settings.arguments, *(group.arguments for group in settings.groups)]
            defaults = inspect.signature(type(optimizer)).parameters
            momentum_is_set = any(
                any(key in each for each in stated)
                or (key in defaults and defaults[key].default != optimizer.defaults[key])
                for key in ("betas", "momentum")
            )
            self._curved.append(_Curved(curve.model_validate(section.arguments), optimizer, momentum_is_set))
        else:
            kind = _scheduler_class(section)
            follows_eval = kind is lr_scheduler.ReduceLROnPlateau and section.monitor in (None, self._eval.monitor)
            arguments = ({"mode": self._eval.mode} if follows_eval else {}) | build_arguments(kind, section.arguments)
            scheduler = kind(optimizer, **arguments)
            self._stepped.append(_Stepped(Schedule(scheduler, section.interval, section.frequency, section.monitor)))

    def start(self, progress: Progress, total: int | None) -> None:
        if total is None and any(each.curve.needs_total() for each in self._curved):
            raise InputError(
                "The schedule needs the run's length, and the training data has none. "
                "Set train.steps or train.steps_per_epoch, or use schedule.name=constant."
            )
        self._total = total or 0
        for curved in self._curved:
            curved.set(progress.step, self._total)

    def advance(self, progress: Progress, monitored: Monitored) -> None:
        for curved in self._curved:
            curved.set(progress.step, self._total)
        for stepped in self._stepped:
            stepped.advance(progress, monitored)

    def close(self) -> None:
        """Leave a handed-in optimizer fit for another run."""
        for curved in self._curved:
            curved.restore_peaks()

    def can_stretch(self, step: int, old_total: int | None, new_total: int | None) -> bool:
        """Whether the first `step` updates have the same rates under both lengths."""
        totals = (old_total or 0, new_total or 0)
        return old_total == new_total or all(
            step <= each.curve.unaffected_steps(total) for each in self._curved for total in totals
        )

    def state_dict(self) -> dict[str, Any]:
        groups = {
            name: [{key: group[key] for key in group if key not in IMPLEMENTATION_KEYS} for group in each.param_groups]
            for name, each in self._optimizers.items()
        }
        # Functions among a scheduler's attributes are code, which the config builds again.
        states = [each.scheduler.state_dict() for each in self._stepped]
        return {"groups": groups, "schedulers": [{k: v for k, v in each.items() if not callable(v)} for each in states]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimizer in self._optimizers.items():
            for group, saved in zip(optimizer.param_groups, state["groups"][name], strict=True):
                group.update(saved)
        for stepped, saved in zip(self._stepped, state["schedulers"], strict=True):
            stepped.load_state_dict(saved)

    def catch_up(self, progress: Progress) -> None:
        """In place of `load_state_dict`, when the old settings must not come back."""
        for stepped in self._stepped:
            stepped.catch_up(progress)


def as_schedules(given: Any) -> list[Schedule]:
    """What was handed to `fit` as its scheduler."""
    return [] if given is None else [*map(_as_schedule, given if isinstance(given, Sequence) else [given])]


def _as_schedule(given: Any) -> Schedule:
    if isinstance(given, Mapping):
        if wrong := list(check_arguments(Schedule, given, ("scheduler",))):
            raise InputError(wrong[0][1])
        return Schedule(**given)
    return given if isinstance(given, Schedule) else Schedule(given)


def _curve_class(section: schema.Schedule) -> type[Curve] | None:
    return None if section.target else CURVES.get(section.name.lower())


def _scheduler_class(section: schema.Schedule) -> Callable[..., Any]:
    if section.target:
        return locate(section.target)
    return class_by_name(section.name, lr_scheduler, lr_scheduler.LRScheduler, "schedule", CURVES)


def check_schedule(section: schema.Schedule, path: KeyPath) -> Problems:
    curve = _curve_class(section)
    if curve is None:
        try:
            yield from check_arguments(_scheduler_class(section), section.arguments, path, supplied=1)
        except InputError as error:
            yield (*path, "_target_" if section.target else "name"), str(error)
        return
    if section.interval == "epoch" or section.frequency != 1 or section.monitor:
        yield (
            path,
            f"{section.name} moves at every step. Remove interval, frequency and monitor, or name a torch scheduler.",
        )
    if section.arguments.keys() >= {"warmup", "pct_start"}:
        yield path, "warmup and pct_start say the same thing. Keep one."
    try:
        curve.model_validate(section.arguments)
    except ValidationError as error:
        advice = {"max_lr": "The peak is optimizer.lr.", "total_steps": "It spans the run's steps."}
        for item in error.errors():
            key = str(item["loc"][0])
            if item["type"] == "extra_forbidden":
                hint = advice.get(key) or suggest(key, curve.model_fields)
                yield (*path, key), f"the schedule {section.name} takes no {key}. {hint}"
            else:
                yield (*path, key), f"{dotted((*path, key))} cannot be {item['input']!r}. {item['msg']}."
