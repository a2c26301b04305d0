"""What defines a run besides its config, and whether this launch may continue the last one."""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

from torch.optim import Optimizer

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.store import pin
from runner.config import compare
from runner.config.load import run_dir_of
from runner.config.schema import Config, Effect, keys_marked
from runner.config.values import steps_up_to
from runner.data.mixture import Mixture
from runner.distributed.numerics import threads_of
from runner.optim.optimizers import Optimizers, settings_of
from runner.optim.schedules import Schedule, as_schedules
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder
from runner.setup.objects import GivenObjects
from runner.setup.provenance import differing

_LENGTH = keys_marked(Effect.LENGTH)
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


class Changes(NamedTuple):
    """How a launch differs from the checkpoint that it goes on from, in ways that are accepted."""

    keys: list[str]  # of what is learned and of the length
    allowed: list[str]  # those of them that only train.allow_changes lets pass
    has_other_validation: bool
    stale_result: list[str]  # for each reason why a finished run's result is not this launch's, a sentence


NO_CHANGES = Changes([], [], False, [])


def accept_changes(
    checkpoint: Checkpoint,
    definition: dict[str, Any],
    provenance: dict[str, Any],
    config: Config,
    can_stretch: bool,
) -> Changes:
    """Compare a launch with its checkpoint, and raise unless each change to what is learned is allowed.

    Args:
        checkpoint: The one that the launch goes on from.
        definition: The launch's. It is given the `train.init_from` that the run began with, if it lacks one.
        provenance: The launch's. It is given the first launch's digests of `train.init_from` and of unchanged data.
        config: The launch's.
        can_stretch: Whether the steps so far would have had the same rates in a run of the new length.
    """
    about = checkpoint["about"]
    step = checkpoint["state/progress"]["step"]
    run = _run_of(checkpoint, config)
    stored = _with_start(about, definition)
    new = _compared(definition, stored, step)
    old = compare.normalised(_compared(stored, definition, step), new, config)
    found = {
        key: f"{run} was started with {key}={old.get(key, 'null')}, and now it is {new.get(key, 'null')}."
        for key in old | new
        if old.get(key) != new.get(key)
    }
    inputs = _changed_inputs(about, provenance, run)
    # The data follows its own keys and the seed, and a Lightning task may bring it.
    explaining = ("data.train", "seed", *(["task"] if config.data.train is None else []))
    is_explained = any(compare.under(key, explaining) for key in found)
    for key in ("task", "data.train", "data.collate"):
        if key in inputs and not (key == "data.train" and is_explained):
            found[key] = inputs[key]

    allowed = [key for key in found if not (can_stretch and key in _LENGTH)]
    if refused := [key for key in allowed if not compare.under(key, config.train.allow_changes)]:
        raise InputError(_refusal([found[key] for key in refused], refused, config, checkpoint))
    for key in found:
        console.say(f"{key} changes from {old.get(key)} to {new.get(key)}." if key in old | new else f"{key} changes.")
    besides: dict[str, str] = {key: inputs[key] for key in ("data.val", "data.test") if key in inputs}
    besides |= _changed_besides(about, provenance, run)
    if "init_from" in about["provenance"]:  # only the first launch read those weights
        provenance["init_from"] = about["provenance"]["init_from"]
    stale = [text for key, text in besides.items() if not compare.under(key, config.train.allow_changes)]
    return Changes(list(found), allowed, "data.val" in inputs, stale)


def _run_of(checkpoint: Checkpoint, config: Config) -> Path:
    """Return the run that a checkpoint is of, which for a new branch is its parent."""
    folder = RunFolder(checkpoint.folder.parents[1])
    return folder.path if folder.is_run() else run_dir_of(config)


def _with_start(about: dict[str, Any], definition: dict[str, Any]) -> dict[str, Any]:
    """Return the stored definition, with the weights that the run began with. A resume may leave those out."""
    train = about["config"]["train"]
    start = {f"train.{key}": train[key] for key in ("init_from", "init_skip") if train.get(key)}
    stored: dict[str, Any] = start | about["definition"]
    if "train.init_from" not in definition:
        definition |= {key: stored[key] for key in ("train.init_from", "train.init_skip") if key in stored}
    return stored


def _changed_inputs(about: dict[str, Any], now: dict[str, Any], run: Path) -> dict[str, str]:
    """Return a sentence for each set of data that has other content, and each object that was handed in otherwise."""
    earlier = about["provenance"]
    found = {}
    if earlier["content"] is not None:
        for key, parts in now["content"].items():
            if key not in earlier["content"]:
                found[key] = f"{run} was started without {key}."
            elif names := differing(earlier["content"][key], parts):
                where = f", going by its {names[0].lstrip('.')}" if names[0] else ""
                found[key] = f"The content of {key} is not that which {run} was started with{where}."
            else:  # as the data was before it had filled any cache
                now["content"][key] = earlier["content"][key]
    else:  # the checkpoint has only one digest, which may also differ for the same data
        for key in differing(earlier["data"], now["data"]):
            console.warn(f"The content of {key} may have changed since the checkpoint.")
    for key, arguments in now["arguments"].items():
        before = earlier["arguments"].get(key, {})
        if names := differing(before, arguments):
            found[key] = (
                f"The {key} that was handed in has {names[0]}={arguments[names[0]]}, "
                f"and {run} was started with {before[names[0]]}."
            )
    return found


def _changed_besides(about: dict[str, Any], now: dict[str, Any], run: Path) -> dict[str, str]:
    """Return the same for what may change under a run that goes on, but not under one that has finished."""
    earlier = about["provenance"]
    found = {}
    if earlier["versions"].get("python") == now["versions"]["python"]:
        for method in differing(earlier["methods"], now["methods"]):
            found["task"] = f"The task's {method} has other code than {run} was trained with."
    if differing(earlier.get("init_from", {}), now.get("init_from", {})):
        found["train.init_from"] = f"train.init_from holds other weights than those which {run} began with."
    return found


def _refusal(sentences: list[str], keys: list[str], config: Config, checkpoint: Checkpoint) -> str:
    lines = list(sentences)
    if any(key in _LENGTH for key in keys):
        run = _run_of(checkpoint, config)
        weights = run if run.resolve() == run_dir_of(config).resolve() else checkpoint.folder
        lines.append(
            "The schedule depends on the run's length, so the steps already taken would have had other learning "
            f"rates. To train on from these weights, start a new run with train.init_from={weights}."
        )
    if "train.skip_steps" in keys:
        lines.append("Those are the steps already taken. To skip one of them, first go back with `lockstep rewind`.")
    names = ",".join([*config.train.allow_changes, *keys])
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
    """Scores on other validation data, or of another metric, must not prune the checkpoints that were the best."""
    ranking = checkpoint["state/validation"]["ranking"][:keep_best]
    if kept := [step for _, step, _ in ranking if folder.checkpoint(step).exists()]:
        for step in kept:
            pin(folder.checkpoint(step), "This was among the best before the validation changed.")
        console.warn(
            "The validation data or the monitored metric has changed, so the best and the patience start afresh. "
            f"The best until now is kept: {folder.checkpoint(kept[0])}."
        )
