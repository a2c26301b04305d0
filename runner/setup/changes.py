"""Whether a launch may go on from a checkpoint, given what has changed since that was saved.

A run's definition is a flat dict of config keys, with everything that decides what is learned. Each checkpoint stores
it, together with the provenance, and a resume compares both with its own.
"""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch.optim import Optimizer

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.store import pin
from runner.config import compare
from runner.config.load import run_dir_of
from runner.config.schema import Config, Effect, keys_marked
from runner.config.values import joined_steps
from runner.data.mixture import Mixture
from runner.distributed.numerics import threads_of
from runner.optim.optimizers import Optimizers, settings_of
from runner.optim.schedules import Schedule, as_schedules
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder
from runner.setup.objects import GivenObjects
from runner.setup.provenance import differing

_LENGTH_KEYS = keys_marked(Effect.LENGTH)
_LEARNED_IF_EXACT = ("data.micro_batch_size", "train.threads")  # compared between two launches that are both exact
_START_KEYS = ("init_from", "init_skip")  # of the `train` section


def define(
    config: Config,
    given: GivenObjects,
    optimizers: Optimizers,
    length: int | None,
    batch_size: int | None,
) -> dict[str, Any]:
    """Return this launch's definition: its config, and facts about the data and the objects that were handed in."""
    facts: dict[str, Any] = {"data.train.length": length, "data.batch_size": batch_size}
    if given.task is not None:
        facts["task.class"] = type(given.task).__name__
    if given.train is not None:
        facts["data.train.class"] = type(given.train).__name__
    if isinstance(given.train, Mixture):
        for name, weight in given.train.weights.items():
            facts[f"data.train.weights.{name}"] = weight
    if given.optimizer is not None:
        for name, optimizer in optimizers.by_name.items():
            facts.update(_optimizer_facts(optimizer, f"optimizer.{name}"))
    for index, schedule in enumerate(as_schedules(given.scheduler)):
        facts.update(_schedule_facts(schedule, f"schedule.{index}"))

    definition = compare.definition(config, facts)
    if config.train.exact:
        definition["data.micro_batch_size"] = config.data.micro_batch_size
        definition["train.threads"] = threads_of(config.train)
    return definition


def _optimizer_facts(optimizer: Optimizer, prefix: str) -> dict[str, str]:
    """Return an optimizer's class and the settings of its groups, as keys under `prefix`."""
    facts = {f"{prefix}.class": type(optimizer).__name__}
    for index, group in enumerate(optimizer.param_groups):
        # A scheduler may already have moved the rate and the momentum, and then notes where they began.
        has_scheduler = "initial_lr" in group
        for key, value in settings_of(group).items():
            if has_scheduler and key in ("lr", "betas", "momentum"):
                continue
            facts[f"{prefix}.{index}.{key}"] = repr(value)
    return facts


def _schedule_facts(schedule: Schedule, prefix: str) -> dict[str, str]:
    """Return a scheduler's class, its arguments and when it is stepped, as keys under `prefix`."""
    scheduler_class = type(schedule.scheduler)
    state = schedule.scheduler.state_dict()
    settings = {key: state[key] for key in inspect.signature(scheduler_class).parameters if key in state}
    settings.update(vars(schedule))
    settings["scheduler"] = scheduler_class.__name__
    settings.pop("last_epoch", None)  # an argument, but also the scheduler's count of its steps

    facts = {}
    for key, value in settings.items():
        if isinstance(value, str | int | float | dict):
            facts[f"{prefix}.{key}"] = repr(value)
    return facts


class Changes(NamedTuple):
    """How a launch differs from the checkpoint that it goes on from, in ways that are accepted."""

    keys: list[str]  # the changed keys that decide what is learned, or how long the run is
    allowed: list[str]  # those of them that only train.allow_changes lets pass
    has_other_validation: bool
    stale_result: list[str]  # a sentence for each reason why a finished run's result is not this launch's


NO_CHANGES = Changes(keys=[], allowed=[], has_other_validation=False, stale_result=[])


def accept_changes(
    checkpoint: Checkpoint,
    definition: dict[str, Any],
    provenance: dict[str, Any],
    config: Config,
    can_stretch: bool,
) -> Changes:
    """Compare a launch with its checkpoint, and raise unless each change to what is learned is allowed.

    Args:
        checkpoint: The checkpoint that the launch goes on from.
        definition: The launch's definition. If it lacks the `train.init_from` that the run began with, that is added.
        provenance: The launch's provenance. Its digests of `train.init_from` and of unchanged data are replaced by
            those of the run's first launch.
        config: The launch's config.
        can_stretch: Whether the steps so far would have had the same rates in a run of the new length.
    """
    about = checkpoint["about"]
    step = checkpoint["state/progress"]["step"]
    run = _run_of(checkpoint, config)

    # Find the keys of the definition that have changed, each with a sentence that says how.
    stored = _stored_definition(about)
    _carry_over_start(stored, definition)
    new = _comparable(definition, stored, step)
    old = compare.normalised(_comparable(stored, definition, step), new, config)
    changed = {}
    for key in old | new:
        if old.get(key) != new.get(key):
            changed[key] = f"{run} was started with {key}={old.get(key, 'null')}, and now it is {new.get(key, 'null')}."

    # Add the changes that no key shows: other data, and objects that were handed in with other arguments.
    earlier = about["provenance"]
    changed_inputs = _changed_content(earlier, provenance, run) | _changed_arguments(earlier, provenance, run)
    is_data_explained = _explains_other_data(changed, config)
    for key in ("task", "data.train", "data.collate"):
        if key == "data.train" and is_data_explained:
            continue
        if key in changed_inputs:
            changed[key] = changed_inputs[key]

    # Refuse those that are not allowed, and report the others.
    need_allowing = [key for key in changed if not (can_stretch and key in _LENGTH_KEYS)]
    refused = {key: changed[key] for key in need_allowing if not _is_allowed(key, config)}
    if refused:
        raise InputError(_refusal(refused, config, checkpoint))
    for key in changed:
        if key in old or key in new:
            console.say(f"{key} changes from {old.get(key)} to {new.get(key)}.")
        else:
            console.say(f"{key} changes.")

    # Some things may change under a run that goes on, but not under one that has finished.
    stale: dict[str, str] = {key: changed_inputs[key] for key in ("data.val", "data.test") if key in changed_inputs}
    stale.update(_changed_code_or_start(earlier, provenance, run))
    if "init_from" in earlier:  # only the first launch read those weights
        provenance["init_from"] = earlier["init_from"]

    return Changes(
        keys=list(changed),
        allowed=need_allowing,
        has_other_validation="data.val" in changed_inputs,
        stale_result=[sentence for key, sentence in stale.items() if not _is_allowed(key, config)],
    )


def _is_allowed(key: str, config: Config) -> bool:
    """Return whether `train.allow_changes` lets a key change."""
    return compare.under(key, config.train.allow_changes)


def _run_of(checkpoint: Checkpoint, config: Config) -> Path:
    """Return the run that a checkpoint is of, which for a new branch is its parent."""
    folder = RunFolder(checkpoint.folder.parents[1])
    if folder.is_run():
        return folder.path
    return run_dir_of(config)


def _stored_definition(about: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's definition, with the keys that name the weights that the run began with."""
    train = about["config"]["train"]
    stored = {f"train.{key}": train[key] for key in _START_KEYS if train.get(key)}
    stored.update(about["definition"])
    return stored


def _carry_over_start(stored: dict[str, Any], definition: dict[str, Any]) -> None:
    """Copy the keys that name the run's first weights into a definition that has none. A resume may leave them out."""
    if "train.init_from" in definition:
        return
    for name in _START_KEYS:
        key = f"train.{name}"
        if key in stored:
            definition[key] = stored[key]


def _comparable(definition: dict[str, Any], other: dict[str, Any], step: int) -> dict[str, Any]:
    """Return the part of a definition that must match the `other` at a resume from `step`."""
    kept = {key: value for key, value in definition.items() if key in other or key not in _LEARNED_IF_EXACT}
    skipped_so_far = map(str, joined_steps(kept.get("train.skip_steps", []), step))
    kept["train.skip_steps"] = f"[{', '.join(skipped_so_far)}]"
    return kept


def _explains_other_data(changed_keys: Iterable[str], config: Config) -> bool:
    """Return whether the training data follows from one of these keys, so that other content is no further change."""
    causes = ["data.train", "seed"]
    if config.data.train is None:  # a Lightning task may bring the data
        causes.append("task")
    return any(compare.under(key, causes) for key in changed_keys)


def _changed_content(earlier: dict[str, Any], now: dict[str, Any], run: Path) -> dict[str, str]:
    """Return a sentence for each split with other content, and give the others their earlier digests in `now`."""
    if earlier["content"] is None:  # the checkpoint has only one digest, which may also differ for the same data
        for key in differing(earlier["data"], now["data"]):
            console.warn(f"The content of {key} may have changed since the checkpoint.")
        return {}

    changed = {}
    for key, digests in now["content"].items():
        if key not in earlier["content"]:
            changed[key] = f"{run} was started without {key}."
            continue
        parts = differing(earlier["content"][key], digests)
        if parts:
            where = f", going by its {parts[0].lstrip('.')}" if parts[0] else ""
            changed[key] = f"The content of {key} is not that which {run} was started with{where}."
        else:  # keep the digests from before the data had filled any cache
            now["content"][key] = earlier["content"][key]
    return changed


def _changed_arguments(earlier: dict[str, Any], now: dict[str, Any], run: Path) -> dict[str, str]:
    """Return a sentence for each object that was handed in with other arguments than before."""
    changed = {}
    for key, arguments in now["arguments"].items():
        earlier_arguments = earlier["arguments"].get(key, {})
        names = differing(earlier_arguments, arguments)
        if names:
            name = names[0]
            changed[key] = (
                f"The {key} that was handed in has {name}={arguments[name]}, "
                f"and {run} was started with {earlier_arguments[name]}."
            )
    return changed


def _changed_code_or_start(earlier: dict[str, Any], now: dict[str, Any], run: Path) -> dict[str, str]:
    """Return a sentence if the task's code has changed, and one if the weights in `train.init_from` have."""
    changed = {}
    if earlier["versions"].get("python") == now["versions"]["python"]:  # the digests are of bytecode
        methods = differing(earlier["methods"], now["methods"])
        if methods:
            changed["task"] = f"The task's {methods[-1]} has other code than {run} was trained with."
    if differing(earlier.get("init_from", {}), now.get("init_from", {})):
        changed["train.init_from"] = f"train.init_from holds other weights than those which {run} began with."
    return changed


def _refusal(refused: dict[str, str], config: Config, checkpoint: Checkpoint) -> str:
    """Return the error message for the refused keys: the sentence about each, and then the ways out."""
    lines = list(refused.values())
    if any(key in _LENGTH_KEYS for key in refused):
        run = _run_of(checkpoint, config)
        is_this_run = run.resolve() == run_dir_of(config).resolve()
        weights = run if is_this_run else checkpoint.folder
        lines.append(
            "The schedule depends on the run's length, so the steps already taken would have had other learning "
            f"rates. To train on from these weights, start a new run with train.init_from={weights}."
        )
    if "train.skip_steps" in refused:
        lines.append("Those are the steps already taken. To skip one of them, first go back with `lockstep rewind`.")
    names = ",".join([*config.train.allow_changes, *refused])
    lines.append(f"Set it back, give a new name or run_dir, or accept the change with 'train.allow_changes=[{names}]'.")
    return "\n".join(lines)


def check_length(config: Config, changes: Changes, step: int, total: int | None, is_mixture: bool) -> None:
    """Refuse a run that now ends before its checkpoint, and warn if its data has another length."""
    if total is not None and total < step:
        raise InputError(
            f"{config.run_dir} is at step {step}, and the config now ends it at step {max(0, total)}. "
            "Set train.steps or train.epochs back, or give a new run_dir."
        )
    if "data.train.length" in changes.keys and config.data.shuffle and not is_mixture:
        console.warn(
            "The training data has another length, so the rest of this data epoch is shuffled anew. "
            "Some samples will come twice in it, and some not at all."
        )


def keep_earlier_best(checkpoint: Checkpoint, folder: RunFolder, keep_best: int) -> None:
    """Pin the checkpoints that were the best until the validation changed.

    Scores on other validation data, or of another metric, must not prune them.
    """
    ranking = checkpoint["state/validation"]["ranking"][:keep_best]
    kept = [step for _, step, _ in ranking if folder.checkpoint(step).exists()]
    if not kept:
        return
    for step in kept:
        pin(folder.checkpoint(step), "This was among the best before the validation changed.")
    console.warn(
        "The validation data or the monitored metric has changed, so the best and the patience start afresh. "
        f"The best until now is kept: {folder.checkpoint(kept[0])}."
    )
