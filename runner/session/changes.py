"""What defines a run besides its config, and whether this launch may continue the last one."""

import inspect
from typing import Any

from runner import console
from runner.config import compare
from runner.config.load import run_dir_of
from runner.config.schema import Config
from runner.errors import InputError
from runner.optim.optimizers import IMPLEMENTATION_KEYS, Optimizers
from runner.optim.schedules import Schedules, as_schedules
from runner.session.objects import Given


def define(
    config: Config, given: Given, optimizers: Optimizers, length: int | None, batch: int | None
) -> dict[str, Any]:
    """Facts about the objects stand under the keys that would allow them to change."""
    facts: dict[str, Any] = {"data.train.length": length, "data.batch_size": batch}
    for key, value in (("task", given.task), ("data.train", given.train)):
        if value is not None:
            facts[f"{key}.class"] = type(value).__name__
    for name, optimizer in optimizers.by_name.items() if given.optimizer is not None else ():
        facts[f"optimizer.{name}.class"] = type(optimizer).__name__
        for index, group in enumerate(optimizer.param_groups):
            # A scheduler may already have moved the rate and the momentum, and then notes where they began.
            left_out = (*IMPLEMENTATION_KEYS, *(("lr", "betas", "momentum") if "initial_lr" in group else ()))
            facts |= {f"optimizer.{name}.{index}.{key}": repr(group[key]) for key in group if key not in left_out}
    for index, schedule in enumerate(as_schedules(given.scheduler)):
        kind, state = type(schedule.scheduler), schedule.scheduler.state_dict()
        arguments = {key: state[key] for key in inspect.signature(kind).parameters if key in state}
        settings = arguments | vars(schedule) | {"scheduler": kind.__name__, "last_epoch": None}
        plain = {key: value for key, value in settings.items() if isinstance(value, str | int | float | dict)}
        facts |= {f"schedule.{index}.{key}": repr(value) for key, value in plain.items()}
    return compare.definition(config, facts)


def accept_changes(
    saved: dict[str, Any],
    definition: dict[str, Any],
    config: Config,
    schedules: Schedules,
    step: int,
    total: int | None,
) -> list[str]:
    """The keys that differ from those in the checkpoint's `about`. Raises unless each is allowed."""
    can_stretch = schedules.can_stretch(step, saved["total_steps"], total)
    changes = compare.accepted_changes(saved["definition"], definition, config, can_stretch, run_dir_of(config))
    if total is not None and total < step:
        raise InputError(
            f"{config.run_dir} is at step {step}, and the config now ends it at step {max(0, total)}. "
            "Set train.steps or train.epochs back, or give a new run_dir."
        )
    for key in changes:
        console.say(f"{key} changes from {saved['definition'].get(key)} to {definition.get(key)}.")
    return changes
