"""Whether a run may continue under another config."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.config.flat import flatten
from runner.config.schema import Config
from runner.errors import InputError

_LEARNED = (
    *("seed", "task", "optimizer", "optimizers", "schedule", "guard.spike_factor", "guard.spike_window"),
    *("data.train", "data.collate", "data.batch_size", "data.batches_per_step"),
    *("data.shuffle", "data.drop_last", "data.limit_train"),
    *("train.steps_per_epoch", "train.clip_grad_norm", "train.precision", "train.ema_decay", "train.sync_batchnorm"),
)
_LENGTH = ("train.steps", "train.epochs")


def under(key: str, parents: Iterable[str]) -> bool:
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def definition(config: Config, facts: dict[str, Any]) -> dict[str, Any]:
    """All that decides what is learned: those keys of the config, and facts about the objects it was built into."""
    flat = flatten(config.plain()) | facts
    return {key: value for key, value in flat.items() if under(key, _LEARNED + _LENGTH) and value not in (None, {}, [])}


def accepted_changes(
    old: dict[str, Any], new: dict[str, Any], config: Config, schedule_can_stretch: bool, run_dir: Path
) -> list[str]:
    """The keys that differ between two definitions. Raises unless each is allowed."""
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    allowed = [*config.train.allow_changes, *(_LENGTH if schedule_can_stretch else ())]
    refused = [key for key in changed if not under(key, allowed)]
    if not refused:
        return changed
    lines = [
        f"{run_dir} was started with {key}={old.get(key, 'null')}, and now it is {new.get(key, 'null')}."
        for key in refused
    ]
    if any(key in _LENGTH for key in refused):
        lines.append(
            "The schedule depends on the run's length, so the steps already taken would have had other learning "
            f"rates. To train on from these weights, start a new run with train.init_from={run_dir}."
        )
    names = ",".join([*config.train.allow_changes, *refused])
    lines.append(f"Set it back, give a new run_dir, or accept the change with 'train.allow_changes=[{names}]'.")
    raise InputError("\n".join(lines))
