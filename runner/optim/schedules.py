"""What moves each optimizer's learning rate: a built-in curve, or a scheduler such as torch's, which is stepped."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from runner.config.schema import NamedOptimizerSection, OptimizerSection, ScheduleSection
from runner.config.targets import build_arguments, check_arguments, locate
from runner.optim.curves import CURVES, Constant, Curve, OneCycle
from runner.optim.intervals import RunSpan, interval_of
from runner.optim.optimizers import Optimizers, class_by_name, settings_of
from runner.runtime import console
from runner.runtime.attributes import Attributes, Change, is_storable
from runner.runtime.errors import InputError
from runner.runtime.progress import Progress

Monitored = Callable[[str | None], float | None]  # returns a metric's latest value; for None, that of eval.monitor

Direction = Callable[[str | None], str | None]  # returns `min` or `max` for a metric, or None if that is not known

# What torch's schedulers add to a parameter group.
_KEYS_OF_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}
_MOMENTUM_KEYS = ("betas", "momentum")
_LEFT_OUT = object()


@dataclass
class Schedule:
    """A scheduler for `fit`, with when to step it.

    Args:
        scheduler: One of torch's, or any object with `step` and `state_dict`.
        interval: What it counts: `step` (or `batch`, the same) or `epoch`. It may be left out where that is clear.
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


def as_schedules(given: Any) -> list[Schedule]:
    """Return what was handed to `fit` as its scheduler, which may be none, one or several, as a list of schedules."""
    if given is None:
        return []
    if isinstance(given, Sequence):
        return [_as_schedule(item) for item in given]
    return [_as_schedule(given)]


def _as_schedule(given: Any) -> Schedule:
    if isinstance(given, Schedule):
        return given
    if not isinstance(given, Mapping):
        return Schedule(given)
    problems = list(check_arguments(Schedule, given, ("scheduler",)))
    if problems:
        _, message = problems[0]
        raise InputError(message)
    return Schedule(**given)


class SteppedSchedule:
    """A scheduler with state of its own, which is stepped as its `Schedule` says."""

    def __init__(self, schedule: Schedule) -> None:
        self.scheduler = schedule.scheduler
        self._frequency = schedule.frequency
        self._monitor = schedule.monitor
        self._takes_metric = bool(self._monitor) or isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
        self.interval = schedule.interval  # `Schedules.settle_intervals` fills it in, if it is None
        if self.interval is None and self._takes_metric:
            self.interval = "epoch"

        self._first_state = dict(self.scheduler.state_dict())
        self._attributes = Attributes(lambda: {"": self.scheduler})
        self._first_stamps = self._attributes.stamps()

    @property
    def _counts_epochs(self) -> bool:
        return self.interval == "epoch"

    def description(self) -> str:
        """Return the scheduler's name and what it watches, for the console."""
        name = getattr(self.scheduler, "shown_name", type(self.scheduler).__name__)  # a wrapper has one
        return f"{name} on {self._monitor or 'eval.monitor'}" if self._takes_metric else name

    def check_direction(self, direction: Direction) -> None:
        """Raise if a plateau scheduler would take the gains of `eval.monitor` for losses."""
        if not isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau) or self._monitor:
            return
        if self.scheduler.mode != direction(None):
            raise InputError(
                f"ReduceLROnPlateau has mode={self.scheduler.mode}, and would watch eval.monitor, whose best is its "
                f'{direction(None)}. Give it that mode, or use runner.Schedule(scheduler, monitor="val/loss").'
            )

    def advance(self, progress: Progress, monitored: Monitored) -> None:
        """Step the scheduler if it is due, after the step that `progress` has just counted."""
        if self._counts_epochs and not progress.epoch_done:
            return
        intervals = progress.epoch + 1 if self._counts_epochs else progress.step
        if intervals % self._frequency != 0:
            return

        if not self._takes_metric:
            self.scheduler.step()
            return
        value = monitored(self._monitor)
        if value is not None:
            self.scheduler.step(value)

    def catch_up(self, progress: Progress) -> None:
        """Bring a new scheduler to where it would be, had it been there from the start."""
        if self._takes_metric:  # the metric's earlier values are not kept
            return
        # Until a step is settled, its call of `advance` is still to come.
        if self._counts_epochs:
            intervals = progress.epoch + 1 if progress.epoch_done and progress.settled else progress.epoch
        else:
            intervals = progress.step if progress.settled else progress.step - 1
        with warnings.catch_warnings(action="ignore"):  # torch warns of a step before the optimizer's
            for _ in range(intervals // self._frequency):
                self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = _storable_part(dict(self.scheduler.state_dict()), self._first_state)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load = getattr(self.scheduler, "load_state_dict", None)
        if load is not None:
            load({**self.scheduler.state_dict(), **state})
        else:
            vars(self.scheduler).update(state)

    def held_objects_state(self) -> list[Change]:
        """Return what has changed in the objects that the scheduler holds, such as a second scheduler."""
        return [change for change in self._attributes.changes_since(self._first_stamps) if len(change.place) > 2]

    def load_held_objects_state(self, changes: list[Any]) -> None:
        self._attributes.apply(Change(*change) for change in changes)


def _storable_part(value: Any, first: Any) -> Any:
    """Return a scheduler's state without its functions and the objects that it was built with. A launch builds those.

    `first` is the same value as the scheduler had it at the start. Any other object stays, for the save to refuse.
    """
    if is_storable(value):
        return value
    if callable(value) or value is first:
        return _LEFT_OUT
    if isinstance(value, dict) and isinstance(first, dict):
        parts = {key: _storable_part(item, first.get(key)) for key, item in value.items()}
        return {key: part for key, part in parts.items() if part is not _LEFT_OUT}
    if isinstance(value, list) and isinstance(first, list) and len(value) == len(first):
        items = [_storable_part(item, first_item) for item, first_item in zip(value, first, strict=True)]
        return _LEFT_OUT if any(item is _LEFT_OUT for item in items) else items
    return value


class CurveSchedule:
    """A built-in curve, which sets the rates of one optimizer's groups from the step.

    Once anything else has changed a group's rate or momentum, the curve leaves that setting alone.

    Args:
        curve: The curve. Its peak is the rate that each group has to begin with.
        optimizer: The optimizer whose rates it sets.
        user_set_momentum: Whether the user chose a momentum, which a one-cycle curve then leaves alone by default.
    """

    def __init__(self, curve: Curve, optimizer: Optimizer, user_set_momentum: bool) -> None:
        self.curve = curve
        self._groups = list(optimizer.param_groups)
        self._peaks = [group["lr"] for group in self._groups]
        # Both are by a group's index and a setting's key.
        self._last_set: dict[tuple[int, str], Any] = {}
        self._set_by_hand: set[tuple[int, str]] = set()
        self._sets_nothing = type(curve) is Constant and not curve.warmup
        self._momentum_key = next((key for key in _MOMENTUM_KEYS if key in optimizer.defaults), None)
        self._cycles_momentum = self._should_cycle_momentum(optimizer, user_set_momentum)

    def _should_cycle_momentum(self, optimizer: Optimizer, user_set_momentum: bool) -> bool:
        curve = self.curve
        if not isinstance(curve, OneCycle):
            return False
        if self._momentum_key is None:
            if curve.cycle_momentum:
                raise InputError(
                    f"schedule.cycle_momentum is set, but {type(optimizer).__name__} has no momentum. Remove it."
                )
            return False
        if curve.cycle_momentum is not None:
            return curve.cycle_momentum
        user_set_range = "base_momentum" in curve.model_fields_set or "max_momentum" in curve.model_fields_set
        return user_set_range or not user_set_momentum

    def set(self, step: int, total: float) -> None:
        """Set the rates, and a cycled momentum, for the update that follows `step` finished ones."""
        if self._sets_nothing:
            return
        for index, peak in enumerate(self._peaks):
            self._set(index, "lr", self.curve.rate(float(peak), step, total))

        if self._cycles_momentum:
            assert isinstance(self.curve, OneCycle) and self._momentum_key is not None
            momentum = self.curve.momentum(step, total)
            for index, group in enumerate(self._groups):
                value = (momentum, *group["betas"][1:]) if "betas" in group else momentum
                self._set(index, self._momentum_key, value)

    def _set(self, index: int, key: str, value: Any) -> None:
        if not self._is_set_by_hand((index, key)):
            self._groups[index][key] = value
            self._last_set[index, key] = value

    def _is_set_by_hand(self, setting: tuple[int, str]) -> bool:
        if setting in self._set_by_hand:
            return True
        index, key = setting
        if setting not in self._last_set or self._groups[index][key] == self._last_set[setting]:
            return False
        if key not in {key for _, key in self._set_by_hand}:
            console.say(f"A handler has set the optimizer's {key}, so the schedule leaves that alone from here on.")
        self._set_by_hand.add(setting)
        return True

    def settings_set_by_hand(self) -> list[tuple[int, str]]:
        """Return the settings that the curve leaves alone, each as a group's index and a key."""
        return sorted(filter(self._is_set_by_hand, self._set_by_hand | self._last_set.keys()))

    def leave_alone(self, settings: list[tuple[int, str]]) -> None:
        """Go on from a checkpoint, in which these were set by hand."""
        self._set_by_hand = {*settings}
        self._last_set = {}

    def description(self) -> str:
        """Return the curve's name and its first group's peak, for the console."""
        name = next(name for name, kind in CURVES.items() if type(self.curve) is kind)
        if self._peaks[0] is None:  # the optimizer chooses its own
            return name
        return f"{name} up to lr {float(self._peaks[0]):g}"

    def restore_peaks(self) -> None:
        """Give each group the rate that it had to begin with."""
        for group, peak in zip(self._groups, self._peaks, strict=True):
            group["lr"] = peak


class Schedules:
    """All of a run's schedules.

    Args:
        optimizers: The optimizers whose rates they move.
        default: The config's `schedule`, for each optimizer that has none of its own.
        direction: Gives a plateau schedule its mode. For None, it gives that of `eval.monitor`.
        given: What was handed to `fit` as its scheduler, which takes the place of the config's.
    """

    def __init__(self, optimizers: Optimizers, default: ScheduleSection, direction: Direction, given: Any) -> None:
        self._optimizers = optimizers.by_name
        self._direction = direction
        self._curve_schedules: list[CurveSchedule] = []
        self._stepped_schedules: list[SteppedSchedule] = []
        self._total = 0.0
        self._last_step = 0.0

        if given is not None:
            self._stepped_schedules = [SteppedSchedule(schedule) for schedule in as_schedules(given)]
            for schedule in self._stepped_schedules:
                schedule.check_direction(direction)
            return
        for name, optimizer in self._optimizers.items():
            optimizer_section = optimizers.sections[name]
            section = default
            if isinstance(optimizer_section, NamedOptimizerSection) and optimizer_section.schedule:
                section = optimizer_section.schedule
            self._add(section, optimizer, optimizer_section)

    def _add(self, section: ScheduleSection, optimizer: Optimizer, optimizer_section: OptimizerSection) -> None:
        curve_kind = curve_class(section)
        if curve_kind is not None:
            curve = curve_kind.model_validate(section.arguments)
            user_set_momentum = _user_set_momentum(optimizer_section, optimizer)
            self._curve_schedules.append(CurveSchedule(curve, optimizer, user_set_momentum))
            return

        kind = scheduler_class(section)
        arguments = build_arguments(kind, section.arguments)
        if kind is lr_scheduler.ReduceLROnPlateau and "mode" not in arguments:
            arguments["mode"] = self._direction(section.monitor)
            if arguments["mode"] is None:
                raise InputError(
                    f"It is not known which way {section.monitor} is better. Set schedule.mode=min or max."
                )
        schedule = Schedule(kind(optimizer, **arguments), section.interval, section.frequency, section.monitor)
        self._stepped_schedules.append(SteppedSchedule(schedule))

    def settle_intervals(self, span: RunSpan, saved: dict[str, Any] | None) -> None:
        """Decide what each scheduler with no interval counts. A run keeps what it had in its `saved` state."""
        for name, schedule in self._stepped_by_name().items():
            if schedule.interval is None and saved:
                schedule.interval = "step" if saved["intervals"] is None else saved["intervals"].get(name)
            if schedule.interval is None:
                schedule.interval = interval_of(schedule.scheduler, span)

    def _stepped_by_name(self) -> dict[str, SteppedSchedule]:
        numbered = enumerate(self._stepped_schedules)
        return {f"{index}.{type(schedule.scheduler).__name__}": schedule for index, schedule in numbered}

    def start(self, progress: Progress, total: float | None, last_step: int | None = None) -> None:
        """Tell the curves the run's length in steps, and set their rates for the next update.

        Where `total` is stretched to a budget of tokens, what counts back from the end needs the true `last_step`.
        """
        if total is None and self.needs_total():
            raise InputError(
                "The schedule needs the run's length, and the training data has none. "
                "Set train.steps or train.steps_per_epoch, or use schedule.name=constant."
            )
        self._total = total or 0
        self._last_step = last_step or self._total
        self._set_curves(progress.step)

    def needs_total(self) -> bool:
        """Return whether a curve depends on the run's length."""
        return any(schedule.curve.needs_total() for schedule in self._curve_schedules)

    def _set_curves(self, step: int) -> None:
        for schedule in self._curve_schedules:
            schedule.set(step, self._last_step if schedule.curve.counts_from_end() else self._total)

    def advance(self, progress: Progress, monitored: Monitored) -> None:
        """Move the rates on, after the step that `progress` has just counted."""
        self._set_curves(progress.step)
        for stepped_schedule in self._stepped_schedules:
            stepped_schedule.advance(progress, monitored)

    def close(self) -> None:
        """Leave a handed-in optimizer fit for another run."""
        for schedule in self._curve_schedules:
            schedule.restore_peaks()

    def descriptions(self) -> list[str]:
        """Return a few words on each schedule, for the console."""
        curves = [schedule.description() for schedule in self._curve_schedules]
        schedulers = [schedule.description() for schedule in self._stepped_schedules]
        return curves + schedulers

    def schedulers(self) -> list[Any]:
        """Return the schedulers that are stepped."""
        return [schedule.scheduler for schedule in self._stepped_schedules]

    def can_stretch(self, step: int, old_total: int | None, new_total: int | None) -> bool:
        """Return whether the first `step` updates have the same rates under both lengths of the run."""
        if old_total == new_total:
            return True
        for schedule in self._curve_schedules:
            for total in (old_total, new_total):
                if step > schedule.curve.unaffected_steps(total or 0):
                    return False
        return True

    def state_dict(self) -> dict[str, Any]:
        groups = {}
        for name, optimizer in self._optimizers.items():
            groups[name] = [settings_of(group) for group in optimizer.param_groups]
        return {
            "groups": groups,
            "schedulers": [schedule.state_dict() for schedule in self._stepped_schedules],
            "held_objects": [schedule.held_objects_state() for schedule in self._stepped_schedules],
            "intervals": {name: schedule.interval for name, schedule in self._stepped_by_name().items()},
            "set_by_hand": [schedule.settings_set_by_hand() for schedule in self._curve_schedules],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimizer in self._optimizers.items():
            for group, saved in zip(optimizer.param_groups, state["groups"][name], strict=True):
                group.update(saved)
        for schedule, saved in zip(self._stepped_schedules, state["schedulers"], strict=True):
            schedule.load_state_dict(saved)
        for schedule, changes in zip(self._stepped_schedules, state["held_objects"], strict=False):
            schedule.load_held_objects_state(changes)
        for index, curve_schedule in enumerate(self._curve_schedules):
            curve_schedule.leave_alone(state["set_by_hand"][index] if state["set_by_hand"] else [])

    def catch_up(self, progress: Progress, state: dict[str, Any]) -> None:
        """Go on from a saved state under changed settings, which `load_state_dict` would undo."""
        for name, optimizer in self._optimizers.items():
            _load_group_counters(optimizer, state["groups"].get(name, ()))
        for schedule in self._stepped_schedules:
            schedule.catch_up(progress)


def _load_group_counters(optimizer: Optimizer, saved_groups: Sequence[dict[str, Any]]) -> None:
    """Load the counts and estimates that some optimizers keep in their groups, and none of the settings beside them."""
    arguments = inspect.signature(type(optimizer)).parameters
    if any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values()):  # then any key may be a setting
        return
    added_keys = optimizer.param_groups[0].keys() - optimizer.defaults.keys()
    setting_keys = {*arguments, *_KEYS_OF_SCHEDULERS, *added_keys}

    for group, saved in zip(optimizer.param_groups, saved_groups, strict=False):
        saved_keys = saved.keys() - _KEYS_OF_SCHEDULERS
        current_keys = settings_of(group).keys() - _KEYS_OF_SCHEDULERS
        if saved_keys != current_keys:  # it was another kind of optimizer
            continue
        for key, value in saved.items():
            if key not in setting_keys and type(value) in (int, float):
                group[key] = value


def _user_set_momentum(section: OptimizerSection, optimizer: Optimizer) -> bool:
    """Return whether the user chose a momentum: in the config, or on an optimizer that was handed in."""
    keys_in_config = set(section.arguments)
    for group in section.groups:
        keys_in_config.update(group.arguments)

    arguments = inspect.signature(type(optimizer)).parameters
    for key in _MOMENTUM_KEYS:
        if key in keys_in_config:
            return True
        if key in arguments and arguments[key].default != optimizer.defaults[key]:
            return True
    return False


def curve_class(section: ScheduleSection) -> type[Curve] | None:
    """Return the built-in curve that a section names, or None if it names something else."""
    if section.target:
        return None
    return CURVES.get(section.name.lower())


def scheduler_class(section: ScheduleSection) -> Callable[..., Any]:
    """Return the scheduler class, or other callable, that a section names."""
    if section.target:
        return locate(section.target)
    return class_by_name(section.name, lr_scheduler, lr_scheduler.LRScheduler, "schedule", other_names=CURVES)
