"""What moves each optimizer's learning rate: a built-in curve, or a scheduler that is stepped."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from runner.config.schema import Config, OptimizerSection, ScheduleSection
from runner.config.targets import build_arguments, locate
from runner.errors import InputError
from runner.optim.curves import CURVES, Curve, OneCycle
from runner.optim.groups import settings_of
from runner.optim.optimizers import Optimizers, class_by_name
from runner.optim.schedulers import Monitored, Schedule, Stepped, as_schedules
from runner.progress import Progress


class Curved:
    """A curve, and the groups that follow it."""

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

    def description(self) -> str:
        name = next(name for name, kind in CURVES.items() if type(self.curve) is kind)
        return f"{name} up to lr {self._peaks[0]:g}"

    def restore_peaks(self) -> None:
        for group, peak in zip(self._groups, self._peaks, strict=True):
            group["lr"] = peak


class Schedules:
    def __init__(self, optimizers: Optimizers, config: Config, given: Any) -> None:
        self._optimizers, self._eval = optimizers.by_name, config.eval
        self._curved: list[Curved] = []
        self._stepped: list[Stepped] = []
        self._total = 0
        if given is not None:
            self._stepped = [Stepped(each) for each in as_schedules(given)]
            return
        for name, optimizer in self._optimizers.items():
            section = config.optimizers.get(name)
            self._add((section and section.schedule) or config.schedule, optimizer, section or config.optimizer)

    def _add(self, section: ScheduleSection, optimizer: Optimizer, settings: OptimizerSection) -> None:
        if curve := curve_class(section):
            shape = curve.model_validate(section.arguments)
            self._curved.append(Curved(shape, optimizer, _sets_momentum(settings, optimizer)))
        else:
            kind = scheduler_class(section)
            follows_eval = kind is lr_scheduler.ReduceLROnPlateau and section.monitor in (None, self._eval.monitor)
            arguments = ({"mode": self._eval.mode} if follows_eval else {}) | build_arguments(kind, section.arguments)
            scheduler = kind(optimizer, **arguments)
            self._stepped.append(Stepped(Schedule(scheduler, section.interval, section.frequency, section.monitor)))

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

    def catch_up(self, progress: Progress) -> None:
        """In place of `load_state_dict`, when the old settings must not come back."""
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
    return None if section.target else CURVES.get(section.name.lower())


def scheduler_class(section: ScheduleSection) -> Callable[..., Any]:
    if section.target:
        return locate(section.target)
    return class_by_name(section.name, lr_scheduler, lr_scheduler.LRScheduler, "schedule", CURVES)
