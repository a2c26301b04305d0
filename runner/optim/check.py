"""What is wrong with a config's optimizers and schedules, found out before there is a model."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from pydantic import ValidationError

from runner.config.document import KeyPath, Problems, dotted
from runner.config.schema import Config, OptimizerSection, ScheduleSection
from runner.config.targets import check_arguments
from runner.optim.curves import Curve
from runner.optim.optimizers import MAIN, Optimizers, optimizer_arguments, optimizer_class
from runner.optim.schedules import curve_class, scheduler_class
from runner.runtime.errors import InputError, suggest

_SET_ELSEWHERE = {"max_lr": "The peak is optimizer.lr.", "total_steps": "It spans the run's steps."}


def check_optimizers(config: Config) -> Problems:
    """The mistakes in the config's `optimizer`, `optimizers` and `schedule`."""
    yield from _check_optimizer(config.optimizer, ("optimizer",))
    yield from _check_schedule(config.schedule, ("schedule",))
    for name, section in config.optimizers.items():
        yield from _check_optimizer(section, ("optimizers", name))
        if section.schedule:
            yield from _check_schedule(section.schedule, ("optimizers", name, "schedule"))


def check_patterns(task: torch.nn.Module, config: Config) -> Problems:
    """The first mistake in the optimizers' patterns. Plain SGD stands in, so the task may be on the meta device."""

    def plain(section: Any) -> Any:
        patterns = section.model_dump(include={"params", "no_decay", "layer_rates"})
        groups = [{"params": group.params} for group in section.groups]
        return type(section).model_validate(patterns | {"name": "SGD", "foreach": False, "groups": groups})

    named = {name: plain(section) for name, section in config.optimizers.items()}
    try:
        Optimizers(task, plain(config.optimizer), named, None).close()
    except InputError as error:
        yield ("optimizers" if named else "optimizer",), str(error)


def optimizer_sections(config: Config) -> Mapping[str, OptimizerSection]:
    """A config's one optimizer or its several, by name."""
    return config.optimizers if config.optimizers else {MAIN: config.optimizer}


def trial_optimizer(section: OptimizerSection) -> torch.optim.Optimizer | None:
    """The section's optimizer over one small matrix, if it is torch's own. Others may compile code or need a GPU."""
    with suppress(InputError, ValueError, TypeError, IndexError, RuntimeError):  # `check_optimizers` reports those
        kind = optimizer_class(section)
        if kind in vars(torch.optim).values():
            return _trial(kind, section.arguments)
    return None


def _trial(kind: Any, arguments: dict[str, Any]) -> torch.optim.Optimizer:
    return kind([torch.nn.Parameter(torch.zeros(1, 1))], **optimizer_arguments(kind, arguments))  # type: ignore[no-any-return]


def _check_optimizer(section: OptimizerSection, path: KeyPath) -> Problems:
    try:
        kind = optimizer_class(section)
    except InputError as error:
        yield (*path, "_target_" if section.target else "name"), str(error)
        return
    wrong = list(check_arguments(kind, section.arguments, path, supplied=1))
    for index, group in enumerate(section.groups):
        wrong += check_arguments(kind, group.arguments, (*path, "groups", index), supplied=1, whole=False)
    yield from wrong
    if not wrong and not section.target:
        for key, value in section.arguments.items():
            if reason := _refusal(kind, key, value):
                yield (*path, key), f"{dotted((*path, key))} cannot be {value!r}: {reason}. Correct it."


def _refusal(kind: Any, key: str, value: Any) -> str | None:
    """Why one of torch's optimizers would not take this argument."""
    if key == "nesterov":  # valid only together with a momentum
        return None
    if key == "betas" and not (isinstance(value, list) and len(value) == 2):
        return "it takes two numbers, as in [0.9, 0.999]"
    try:
        _trial(kind, {key: value})
    except (ValueError, TypeError, IndexError) as error:
        return str(error)
    return None


def _check_schedule(section: ScheduleSection, path: KeyPath) -> Problems:
    if curve := curve_class(section):
        yield from _check_curve(curve, section, path)
        return
    try:
        yield from check_arguments(scheduler_class(section), section.arguments, path, supplied=1)
    except InputError as error:
        yield (*path, "_target_" if section.target else "name"), str(error)


def _check_curve(curve: type[Curve], section: ScheduleSection, path: KeyPath) -> Problems:
    if section.interval == "epoch" or section.frequency != 1 or section.monitor:
        way_out = "Remove interval, frequency and monitor, or name a torch scheduler."
        yield path, f"{section.name} moves at every step. {way_out}"
    if section.arguments.keys() >= {"warmup", "pct_start"}:
        yield path, "warmup and pct_start say the same thing. Keep one."
    try:
        curve.model_validate(section.arguments)
    except ValidationError as error:
        for item in error.errors():
            key = str(item["loc"][0])
            if item["type"] == "extra_forbidden":
                way_out = _SET_ELSEWHERE.get(key) or suggest(key, curve.model_fields)
                yield (*path, key), f"the schedule {section.name} takes no {key}. {way_out}"
            else:
                yield (*path, key), f"{dotted((*path, key))} cannot be {item['input']!r}. {item['msg']}."
