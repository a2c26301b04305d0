"""Checks of a config's optimizers and schedules, which find mistakes before there is a model."""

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

# Arguments of torch's OneCycleLR that no built-in curve takes, and where their values come from.
_SET_ELSEWHERE = {
    "max_lr": "The peak is optimizer.lr.",
    "total_steps": "It spans the run's steps.",
}


def check_optimizers(config: Config) -> Problems:
    """Yield the mistakes in the config's `optimizer`, `optimizers` and `schedule`."""
    yield from _check_optimizer(config.optimizer, ("optimizer",))
    yield from _check_schedule(config.schedule, ("schedule",))
    for name, section in config.optimizers.items():
        yield from _check_optimizer(section, ("optimizers", name))
        if section.schedule:
            yield from _check_schedule(section.schedule, ("optimizers", name, "schedule"))


def check_patterns(task: torch.nn.Module, config: Config) -> Problems:
    """Yield the first mistake in the patterns by which the optimizers choose the task's parameters.

    Plain SGD stands in for each optimizer, so the task may be on the meta device.
    """
    named = {name: _as_plain_sgd(section) for name, section in config.optimizers.items()}
    try:
        Optimizers(task, _as_plain_sgd(config.optimizer), named, given=None).close()
    except InputError as error:
        key = "optimizers" if named else "optimizer"
        yield (key,), str(error)


def _as_plain_sgd(section: Any) -> Any:
    """Return an optimizer's section that has the same patterns, and names SGD."""
    values = section.model_dump(include={"params", "no_decay", "layer_rates"})
    values["name"] = "SGD"
    values["foreach"] = False
    values["groups"] = [{"params": group.params} for group in section.groups]
    return type(section).model_validate(values)


def optimizer_sections(config: Config) -> Mapping[str, OptimizerSection]:
    """Return the sections of a config's one optimizer or its several, by name."""
    if config.optimizers:
        return config.optimizers
    return {MAIN: config.optimizer}


def trial_optimizer(section: OptimizerSection) -> torch.optim.Optimizer | None:
    """Return the section's optimizer over one small matrix, or None if it has a mistake or is not torch's own.

    Other optimizers may compile code or need a GPU.
    """
    with suppress(InputError, ValueError, TypeError, IndexError, RuntimeError):  # `check_optimizers` reports those
        kind = optimizer_class(section)
        if kind in vars(torch.optim).values():
            return _build_over_small_matrix(kind, section.arguments)
    return None


def _build_over_small_matrix(kind: Any, arguments: dict[str, Any]) -> torch.optim.Optimizer:
    matrix = torch.nn.Parameter(torch.zeros(1, 1))
    optimizer: torch.optim.Optimizer = kind([matrix], **optimizer_arguments(kind, arguments))
    return optimizer


def _path_of_class(section: OptimizerSection | ScheduleSection, path: KeyPath) -> KeyPath:
    """Return the path of the key by which a section names its class."""
    if section.target:
        return (*path, "_target_")
    return (*path, "name")


def _check_optimizer(section: OptimizerSection, path: KeyPath) -> Problems:
    try:
        kind = optimizer_class(section)
    except InputError as error:
        yield _path_of_class(section, path), str(error)
        return

    problems = list(check_arguments(kind, section.arguments, path, supplied=1))
    for index, group in enumerate(section.groups):
        problems += check_arguments(kind, group.arguments, (*path, "groups", index), supplied=1, whole=False)
    yield from problems
    if problems or section.target:
        return

    for key, value in section.arguments.items():
        reason = _reason_to_refuse(kind, key, value)
        if reason:
            key_path = (*path, key)
            yield key_path, f"{dotted(key_path)} cannot be {value!r}: {reason}. Correct it."


def _reason_to_refuse(kind: Any, key: str, value: Any) -> str | None:
    """Return why one of torch's optimizers would not take this argument, or None if it would."""
    if key == "nesterov":  # valid only together with a momentum
        return None
    if key == "betas" and not (isinstance(value, list) and len(value) == 2):
        return "it takes two numbers, as in [0.9, 0.999]"
    try:
        _build_over_small_matrix(kind, {key: value})
    except (ValueError, TypeError, IndexError) as error:
        return str(error)
    return None


def _check_schedule(section: ScheduleSection, path: KeyPath) -> Problems:
    curve = curve_class(section)
    if curve is not None:
        yield from _check_curve(curve, section, path)
        return
    try:
        yield from check_arguments(scheduler_class(section), section.arguments, path, supplied=1)
    except InputError as error:
        yield _path_of_class(section, path), str(error)


def _check_curve(curve: type[Curve], section: ScheduleSection, path: KeyPath) -> Problems:
    if section.interval == "epoch" or section.frequency != 1 or section.monitor:
        advice = "Remove interval, frequency and monitor, or name a torch scheduler."
        yield path, f"{section.name} moves at every step. {advice}"
    if "warmup" in section.arguments and "pct_start" in section.arguments:
        yield path, "warmup and pct_start say the same thing. Keep one."

    try:
        curve.model_validate(section.arguments)
    except ValidationError as error:
        for mistake in error.errors():
            key = str(mistake["loc"][0])
            key_path = (*path, key)
            if mistake["type"] == "extra_forbidden":
                advice = _SET_ELSEWHERE.get(key) or suggest(key, curve.model_fields)
                yield key_path, f"the schedule {section.name} takes no {key}. {advice}"
            else:
                yield key_path, f"{dotted(key_path)} cannot be {mistake['input']!r}. {mistake['msg']}."
