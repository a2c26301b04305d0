"""What defines a run besides its config, and whether this launch may continue the last one."""

import inspect
from typing import Any

from torch.optim import Optimizer

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.store import pin
from runner.config import compare
from runner.config.load import run_dir_of
from runner.config.schema import Config
from runner.config.values import steps_up_to
from runner.data.mixture import Mixture
from runner.distributed.numerics import threads_of
from runner.optim.optimizers import Optimizers, settings_of
from runner.optim.schedules import Schedule, Schedules, as_schedules
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder
from runner.trainer.setup.objects import GivenObjects

_LEARNED_IF_EXACT = ("data.micro_batch_size", "train.threads")  # between two launches that are both exact


def define(
    config: Config,
    given: GivenObjects,
    optimizers: Optimizers,
    length: int | None,
    batch_size: int | None,
) -> dict[str, Any]:
    """Describe the config, the built optimizers and the data as config keys, so that a resume can compare them."""
    facts: dict[str, Any] = {"data.train.length": length, "data.batch_size": batch_size}
    for key, value in (("task", given.task), ("data.train", given.train)):
        if value is not None:
            facts[f"{key}.class"] = type(value).__name__
    if isinstance(given.train, Mixture):
        facts |= {f"data.train.weights.{name}": weight for name, weight in given.train.weights.items()}
    if given.optimizer is not None:
        for name, optimizer in optimizers.by_name.items():
            facts |= _optimizer_facts(optimizer, f"optimizer.{name}")
    for index, schedule in enumerate(as_schedules(given.scheduler)):
        facts |= _schedule_facts(schedule, f"schedule.{index}")
    definition = compare.definition(config, facts)
    if config.train.exact:
        definition["data.micro_batch_size"] = config.data.micro_batch_size
        definition["train.threads"] = threads_of(config.train)
    return definition


def _compared(definition: dict[str, Any], other: dict[str, Any], step: int) -> dict[str, Any]:
    """What of a definition must match the `other` at a resume from `step`."""
    kept = {key: value for key, value in definition.items() if key in other or key not in _LEARNED_IF_EXACT}
    return kept | {"train.skip_steps": f"[{', '.join(steps_up_to(kept.get('train.skip_steps', []), step))}]"}


def _optimizer_facts(optimizer: Optimizer, prefix: str) -> dict[str, str]:
    facts = {f"{prefix}.class": type(optimizer).__name__}
    for index, group in enumerate(optimizer.param_groups):
        # A scheduler may already have moved the rate and the momentum, and then notes where they began.
        moved = ("lr", "betas", "momentum") if "initial_lr" in group else ()
        facts |= {
            f"{prefix}.{index}.{key}": repr(value) for key, value in settings_of(group).items() if key not in moved
        }
    return facts


def _schedule_facts(schedule: Schedule, prefix: str) -> dict[str, str]:
    kind, state = type(schedule.scheduler), schedule.scheduler.state_dict()
    arguments = {key: state[key] for key in inspect.signature(kind).parameters if key in state}
    settings = arguments | vars(schedule) | {"scheduler": kind.__name__, "last_epoch": None}
    return {
        f"{prefix}.{key}": repr(value) for key, value in settings.items() if isinstance(value, str | int | float | dict)
    }


def accept_changes(
    saved: dict[str, Any],
    definition: dict[str, Any],
    config: Config,
    schedules: Schedules,
    step: int,
    total: int | None,
    is_mixture: bool,
) -> list[str]:
    """The keys that differ from those in the checkpoint's `about`. Raises unless each is allowed."""
    can_stretch = schedules.can_stretch(step, saved["total_steps"], total)
    old, new = _compared(saved["definition"], definition, step), _compared(definition, saved["definition"], step)
    changes = compare.accepted_changes(old, new, config, can_stretch, run_dir_of(config))
    if total is not None and total < step:
        raise InputError(
            f"{config.run_dir} is at step {step}, and the config now ends it at step {max(0, total)}. "
            "Set train.steps or train.epochs back, or give a new run_dir."
        )
    for key in changes:
        console.say(f"{key} changes from {old.get(key)} to {new.get(key)}.")
    if "data.train.length" in changes and config.data.shuffle and not is_mixture:
        console.warn(
            "The training data has another length, so the rest of this data epoch is shuffled anew. "
            "Some samples will come twice in it, and some not at all."
        )
    return changes


def keep_earlier_best(checkpoint: Checkpoint, folder: RunFolder, keep_best: int, starts_afresh: bool) -> None:
    """Scores on other validation data, or of another metric, must not prune the checkpoints that were the best."""
    ranking = checkpoint["state/validation"]["ranking"][:keep_best]
    if kept := [step for _, step, _ in ranking if folder.checkpoint(step).exists()]:
        for step in kept:
            pin(folder.checkpoint(step), "This was among the best before the validation changed.")
        outcome = "the best and the patience start afresh" if starts_afresh else "new scores may not compare with old"
        console.warn(
            f"The validation data or the monitored metric has changed, so {outcome}. "
            f"The best until now is kept: {folder.checkpoint(kept[0])}."
        )
