"""A sweep is one config for each combination of values, each with a run folder of its own."""

import itertools
import json
import math
import re
from collections.abc import Sequence

from runner.config.document import Problems
from runner.config.links import links_to
from runner.config.load import Check, load_config, run_dir_of
from runner.config.schema import Config
from runner.runtime.errors import InputError
from runner.runtime.redaction import redact_override

MAX_COMBINATIONS = 10_000
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[{]*[\]}])")


def expand(source: str, overrides: Sequence[str], sweeps: Sequence[str], check: Check | None = None) -> list[Config]:
    """Return one config for each combination of the `sweeps`, which are texts such as `seed=1,2`."""
    if not sweeps:
        return [load_config(source, overrides, check)]

    axes = [_parse_sweep(sweep) for sweep in sweeps]
    count = math.prod(len(axis) for axis in axes)
    if count > MAX_COMBINATIONS:
        raise InputError(
            f"--sweep: these are {count:,} combinations, and a sweep may have {MAX_COMBINATIONS:,}. "
            "Give fewer values, or make several sweeps."
        )

    configs = [_load_member(source, overrides, combination, check) for combination in itertools.product(*axes)]
    if len({config.run_dir for config in configs}) < len(configs):
        raise InputError("--sweep: two combinations would share a run folder. Give each value once.")
    return configs


def _parse_sweep(sweep: str) -> list[str]:
    """Return the overrides that a sweep stands for: `seed=1` and `seed=2` for `seed=1,2`."""
    key, _, values = sweep.partition("=")
    if redact_override(key, values) != values:
        raise InputError(
            f"--sweep {key}: a secret would be in the names of the run folders. "
            f"Keep the values in the environment, and sweep over '{key}=${{FIRST}},${{SECOND}}'."
        )
    if not values or key in ("run_dir", "name") or key.startswith("slurm."):
        raise InputError(f"--sweep {sweep}: write key=value,value for a key other than name, run_dir and slurm's.")
    return [f"{key}={value.strip()}" for value in _COMMA_OUTSIDE_BRACKETS.split(values)]


def _load_member(source: str, overrides: Sequence[str], combination: Sequence[str], check: Check | None) -> Config:
    """Return the config of one combination. It is checked in its own run folder, and not in the sweep's."""
    label = ",".join(re.sub(r"[^\w.=+-]", "_", override) for override in combination)

    def check_member(config: Config) -> Problems:
        if check is None:
            return iter(())
        return check(_as_member(config, label))

    config = load_config(source, [*overrides, *combination], check_member)
    member = _as_member(config, label)
    if not any(links_to(link, ("name", "run_dir")) for link in config.origin.links.values()):
        return member
    # Such a link must give the member's own. JSON's quotes keep a value text.
    own = [f"{key}={json.dumps(getattr(member, key))}" for key in ("name", "run_dir")]
    linked = load_config(source, [*overrides, *combination, *own])
    return linked.replacing(
        {"log.wandb": member.plain()["log"]["wandb"], "checkpoint.mirror": member.checkpoint.mirror}
    )


def _as_member(config: Config, label: str) -> Config:
    """Return `config` with a name, a run folder and a mirror of its own, and in the sweep's W&B group."""
    changes = {
        "name": f"{config.name}-{label}",
        "run_dir": str(run_dir_of(config) / label),
        "log.wandb.group": config.log.wandb.arguments.get("group", config.name),
    }
    if config.checkpoint.mirror:
        changes["checkpoint.mirror"] = f"{config.checkpoint.mirror.rstrip('/')}/{label}"
    return config.replacing(changes)
