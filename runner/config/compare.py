"""A config as dotted keys, and whether a run may continue under another one."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.config.schema import Config, Effect, keys_marked
from runner.runtime.errors import InputError


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one dict with dotted keys. Lists stay whole."""
    if not isinstance(value, dict) or not value:
        return {prefix: value}
    flat: dict[str, Any] = {}
    for key, item in value.items():
        flat.update(flatten(item, f"{prefix}.{key}" if prefix else str(key)))
    return flat


def shareable(config: Config) -> dict[str, Any]:
    """The flattened config for a tracker, less the places where people keep secrets."""
    secret = re.compile(r"^slurm\.setup$|(\.|_)(token|password|secret|api_key)$")
    return {key: value for key, value in flatten(config.plain()).items() if not secret.search(key)}


def shown(value: Any) -> str:
    """A value as a user would write it."""
    return value if isinstance(value, str) else json.dumps(value)


_LEARNED, _LENGTH = keys_marked(Effect.LEARNED), keys_marked(Effect.LENGTH)


def under(key: str, parents: Iterable[str]) -> bool:
    """Whether a dotted key is one of `parents`, or lies within one."""
    return any(key == parent or key.startswith(f"{parent}.") for parent in parents)


def definition(config: Config, facts: dict[str, Any]) -> dict[str, Any]:
    """What a resume compares: the keys that change what is learned or the length, with `facts` as more such keys."""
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
    if "train.skip_steps" in refused:
        lines.append("Those are the steps already taken. To skip one of them, first go back with `lockstep rewind`.")
    names = ",".join([*config.train.allow_changes, *refused])
    lines.append(f"Set it back, give a new run_dir, or accept the change with 'train.allow_changes=[{names}]'.")
    raise InputError("\n".join(lines))
