"""A sweep is one config for each combination of values, each with a run folder of its own."""

import itertools
import math
import re
from collections.abc import Sequence

from runner.config.document import Problems
from runner.config.load import Check, load_config, run_dir_of
from runner.config.schema import Config
from runner.runtime.errors import InputError
from runner.runtime.redaction import redact_override

MAX_COMBINATIONS = 10_000
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[{]*[\]}])")


def expand(source: str, overrides: Sequence[str], sweeps: Sequence[str], check: Check | None = None) -> list[Config]:
    """One config for each combination of the `sweeps`, which are texts such as `seed=1,2`."""
    if not sweeps:
        return [load_config(source, overrides, check)]
    axes = []
    for sweep in sweeps:
        key, _, values = sweep.partition("=")
        if redact_override(key, values) != values:
            raise InputError(
                f"--sweep {key}: a secret would be in the names of the run folders. "
                f"Keep the values in the environment, and sweep over '{key}=${{FIRST}},${{SECOND}}'."
            )
        if not values or key in ("run_dir", "name") or key.startswith("slurm."):
            raise InputError(f"--sweep {sweep}: write key=value,value for a key other than name, run_dir and slurm's.")
        axes.append([f"{key}={value.strip()}" for value in _COMMA_OUTSIDE_BRACKETS.split(values)])
    if (count := math.prod(map(len, axes))) > MAX_COMBINATIONS:
        raise InputError(
            f"--sweep: these are {count:,} combinations, and a sweep may have {MAX_COMBINATIONS:,}. "
            "Give fewer values, or make several sweeps."
        )
    configs = [_load_member(source, overrides, choice, check) for choice in itertools.product(*axes)]
    if len({config.run_dir for config in configs}) < len(configs):
        raise InputError("--sweep: two combinations would share a run folder. Give each value once.")
    return configs


def _load_member(source: str, overrides: Sequence[str], choice: Sequence[str], check: Check | None) -> Config:
    """Return the config of one combination. It is checked in its own run folder, and not in the sweep's."""
    label = ",".join(re.sub(r"[^\w.=+-]", "_", word) for word in choice)

    def as_member(config: Config) -> Config:
        changes = {
            "name": f"{config.name}-{label}",
            "run_dir": str(run_dir_of(config) / label),
            "log.wandb.group": config.log.wandb.arguments.get("group", config.name),
        }
        if mirror := config.checkpoint.mirror:
            changes["checkpoint.mirror"] = f"{mirror.rstrip('/')}/{label}"
        return config.replacing(changes)

    def check_member(config: Config) -> Problems:
        return check(as_member(config)) if check else iter(())

    return as_member(load_config(source, [*overrides, *choice], check_member))
