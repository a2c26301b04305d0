"""What moves each optimizer's learning rate: a built-in curve, or a scheduler such as torch's, which is stepped."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from runner.config.schema import EvalSection, NamedOptimizerSection, OptimizerSection, ScheduleSection
from runner.config.targets import build_arguments, check_arguments, locate
from runner.optim.curves import CURVES, Curve, OneCycle
from runner.optim.optimizers import Optimizers, class_by_name, settings_of
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.progress import Progress

_SCHEDULERS_KEYS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}
Monitored = Callable[[str | None], float | None]  # a metric's latest value; by default that of eval.monitor


@dataclass
class Schedule:
    """A scheduler for `fit`, with when to step it.

    Args:
        scheduler: One of torch's, or any object with `step` and `state_dict`.
        interval: What it counts: `step` (or `batch`, the same) or `epoch`. Default: epochs with a monitor, else steps.
        frequency: It is stepped once in this many intervals.
        monitor: The metric that its `step` is called with.
    """

    scheduler: Any
    interval: str | None = None
    frequency: int = 1
    monitor: str | None = None

    def __post_init__(self) -> None:
        if not (hasattr(self.scheduler, "step") and hasattr(self.scheduler, "state_dict")):
            raise InputError(f"The scheduler {type(self.scheduler).__name__} needs the methods step and state_dict.")
        if self.interval not in (None, "step", "batch", "epoch") or self.frequency < 1:
            raise InputError(
                f"A schedule has interval={self.interval!r} and frequency={self.frequency!r}. "
                "Give step, batch or epoch, and a count from 1 up."
            )


class SteppedSchedule:
    """A scheduler with state of its own, which is stepped as its `Schedule` says."""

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
        steps = progress.step if progress.settled else progress.step - 1
        epochs = progress.epoch + 1 if progress.epoch_done and progress.settled else progress.epoch
        with warnings.catch_warnings(action="ignore"):  # of a step before the optimizer's
            for _ in range(0 if self.watches else (epochs if self._by_epoch else steps) // self._frequency):
                self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        # Functions among a scheduler's attributes are code, which the config builds again.
        return {key: value for key, value in self.scheduler.state_dict().items() if not callable(value)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load = getattr(self.scheduler, "load_state_dict", None) or vars(self.scheduler).update
        load(state)


def as_schedules(given: Any) -> list[Schedule]:
    """What was handed to `fit` as its scheduler."""
    return [] if given is None else [*map(_as_schedule, given if isinstance(given, Sequence) else [given])]


def _as_schedule(given: Any) -> Schedule:
    if isinstance(given, Mapping):
        if wrong := list(check_arguments(Schedule, given, ("scheduler",))):
            raise InputError(wrong[0][1])
        return Schedule(**given)
    return given if isinstance(given, Schedule) else Schedule(given)


class CurveSchedule:
    """A built-in curve, which sets the rates of one optimizer's groups from the step."""

    def __init__(self, curve: Curve, optimizer: Optimizer, momentum_is_set: bool) -> None:
        self.curve, self._groups = curve, list(optimizer.param_groups)
        self._peaks = [float(group["lr"]) for group in self._groups]
        self._rates: list[float] = []  # as they were last set
        self._has_warned = False
        self._momentum_key = next((key for key in ("betas", "momentum") if key in optimizer.defaults), "")
        wanted = curve.cycle_momentum if isinstance(curve, OneCycle) else False
        if wanted and not self._momentum_key:
            raise InputError(
                f"schedule.cycle_momentum is set, but {type(optimizer).__name__} has no momentum. Remove it."
            )
        asked = curve.model_fields_set & {"base_momentum", "max_momentum"}
        self._cycles = wanted or (wanted is None and self._momentum_key and (bool(asked) or not momentum_is_set))

    def set(self, step: int, total: float) -> None:
        momentum = self.curve.momentum(step, total) if self._cycles and isinstance(self.curve, OneCycle) else None
        if self._rates and self._rates != [group["lr"] for group in self._groups] and not self._has_warned:
            self._has_warned = True
            console.warn(
                f"A learning rate was set by hand in step {step}, but the schedule sets it again after every step. "
                "To have yours last, use one that leaves it alone: schedule={name: ConstantLR, factor: 1}."
            )
        self._rates = [self.curve.rate(peak, step, total) for peak in self._peaks]
        for group, rate in zip(self._groups, self._rates, strict=True):
            group["lr"] = rate
            if momentum is not None:
                group[self._momentum_key] = (momentum, *group["betas"][1:]) if "betas" in group else momentum

    def description(self) -> str:
        name = next(name for name, kind in CURVES.items() if type(self.curve) is kind)
        return f"{name} up to lr {self._peaks[0]:g}"

    def restore_peaks(self) -> None:
        for group, peak in zip(self._groups, self._peaks, strict=True):
            group["lr"] = peak


class Schedules:
    """All of a run's schedules.

    Args:
        optimizers: Whose rates they move.
        default: The config's `schedule`, for each optimizer that has none of its own.
        evaluation: The config's `eval`, whose mode a plateau schedule takes.
        given: What was handed to `fit` as its scheduler, which takes the place of the config's.
    """

    def __init__(self, optimizers: Optimizers, default: ScheduleSection, evaluation: EvalSection, given: Any) -> None:
        self._optimizers, self._eval = optimizers.by_name, evaluation
        self._curved: list[CurveSchedule] = []
        self._stepped: list[SteppedSchedule] = []
        self._total = 0.0
        if given is not None:
            self._stepped = [SteppedSchedule(each) for each in as_schedules(given)]
            return
        for name, optimizer in self._optimizers.items():
            section = optimizers.sections[name]
            own = section.schedule if isinstance(section, NamedOptimizerSection) else None
            self._add(own or default, optimizer, section)

    def _add(self, section: ScheduleSection, optimizer: Optimizer, settings: OptimizerSection) -> None:
        if curve := curve_class(section):
            shape = curve.model_validate(section.arguments)
            self._curved.append(CurveSchedule(shape, optimizer, _sets_momentum(settings, optimizer)))
        else:
            kind = scheduler_class(section)
            follows_eval = kind is lr_scheduler.ReduceLROnPlateau and section.monitor in (None, self._eval.monitor)
            arguments = ({"mode": self._eval.mode} if follows_eval else {}) | build_arguments(kind, section.arguments)
            scheduler = kind(optimizer, **arguments)
            self._stepped.append(
                SteppedSchedule(Schedule(scheduler, section.interval, section.frequency, section.monitor))
            )

    def start(self, progress: Progress, total: float | None) -> None:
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

    def descriptions(self) -> list[str]:
        return [each.description() for each in self._curved] + [type(each.scheduler).__name__ for each in self._stepped]

    def can_stretch(self, step: int, old_total: int | None, new_total: int | None) -> bool:
        """Whether the first `step` updates have the same rates under both lengths."""
        totals = (old_total or 0, new_total or 0)
        return old_total == new_total or all(
            step <= each.curve.unaffected_steps(total) for each in self._curved for total in totals
        )

    def state_dict(self) -> dict[str, Any]:
        groups = {name: [*map(settings_of, each.param_groups)] for name, each in self._optimizers.items()}
        return {"groups": groups, "schedulers": [each.state_dict() for each in self._stepped]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimizer in self._optimizers.items():
            for group, saved in zip(optimizer.param_groups, state["groups"][name], strict=True):
                group.update(saved)
        for stepped, saved in zip(self._stepped, state["schedulers"], strict=True):
            stepped.load_state_dict(saved)

    def catch_up(self, progress: Progress, state: dict[str, Any]) -> None:
        """In place of `load_state_dict`, when the old settings must not come back."""
        for name, optimizer in self._optimizers.items():
            # Some optimizers keep counts and estimates in their groups, beside the settings.
            parameters = inspect.signature(type(optimizer)).parameters
            if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):  # then any key may be a setting
                continue
            settings = {*parameters, *_SCHEDULERS_KEYS} | (optimizer.param_groups[0].keys() - optimizer.defaults.keys())
            for group, saved in zip(optimizer.param_groups, state["groups"].get(name, ()), strict=False):
                if saved.keys() - _SCHEDULERS_KEYS == settings_of(group).keys() - _SCHEDULERS_KEYS:
                    group.update(
                        {key: saved[key] for key in saved.keys() - settings if type(saved[key]) in (int, float)}
                    )
        for stepped in self._stepped:
            stepped.catch_up(progress)


def _sets_momentum(settings: OptimizerSection, optimizer: Optimizer) -> bool:
    """Whether the user chose a momentum: in the config, or on an optimizer that was handed in."""
    stated = {key for each in (settings.arguments, *(group.arguments for group in settings.groups)) for key in each}
    defaults = inspect.signature(type(optimizer)).parameters
    return any(
        key in stated or (key in defaults and defaults[key].default != optimizer.defaults[key])
        for key in ("betas", "momentum")
    )


def curve_class(section: ScheduleSection) -> type[Curve] | None:
    """The built-in curve that a section names, if it names one."""
    return None if section.target else CURVES.get(section.name.lower())


def scheduler_class(section: ScheduleSection) -> Callable[..., Any]:
    """The scheduler class, or other callable, that a section names."""
    if section.target:
        return locate(section.target)
    return class_by_name(section.name, lr_scheduler, lr_scheduler.LRScheduler, "schedule", CURVES)
