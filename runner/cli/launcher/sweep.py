"""A sweep is one config for each combination of values, each with a run folder of its own."""

import itertools
import math
import re
from collections.abc import Sequence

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
    configs = []
    for choice in itertools.product(*axes):
        config = load_config(source, [*overrides, *choice], check)
        label = ",".join(re.sub(r"[^\w.=+-]", "_", each) for each in choice)
        group = config.log.wandb.arguments.get("group", config.name)
        own = {"name": f"{config.name}-{label}", "run_dir": str(run_dir_of(config) / label), "log.wandb.group": group}
        if mirror := config.checkpoint.mirror:
            own["checkpoint.mirror"] = f"{mirror.rstrip('/')}/{label}"
        configs.append(config.replacing(own))
    if len({config.run_dir for config in configs}) < len(configs):
        raise InputError("--sweep: two combinations would share a run folder. Give each value once.")
    return configs
