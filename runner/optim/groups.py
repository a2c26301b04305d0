"""Parameter groups: which parameters go in which, and reading them back."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.optim import Optimizer

from runner.config.document import KeyPath, dotted
from runner.config.schema import OptimizerSection
from runner.config.targets import build
from runner.errors import InputError, suggest

# Keys of a group that say how its update is computed, not what it is.
IMPLEMENTATION_KEYS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


def parameters_of(*optimizers: Optimizer) -> list[nn.Parameter]:
    return [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in IMPLEMENTATION_KEYS}


def matching(patterns: list[str], names: Iterable[str], path: KeyPath) -> list[str]:
    """The names that a pattern matches: as a whole, or as some of their dotted parts."""
    matched: set[str] = set()
    for pattern in patterns:
        found = [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not found:
            raise InputError(f"{dotted(path)}: {pattern} matches no trainable parameter. {suggest(pattern, names)}")
        matched.update(found)
    return [name for name in names if name in matched]


def make_groups(section: OptimizerSection, parameters: dict[str, nn.Parameter], path: KeyPath) -> list[dict[str, Any]]:
    undecayed = set(matching(section.no_decay, parameters, (*path, "no_decay")))
    rest = dict.fromkeys(parameters)
    members: list[tuple[list[str], dict[str, Any]]] = []
    for index, group in enumerate(section.groups):
        names = [name for name in matching(group.params, parameters, (*path, "groups", index)) if name in rest]
        members.append((names, build(group.arguments)))
        rest = {name: None for name in rest if name not in names}
    members.insert(0, (list(rest), {}))
    groups = [
        {"params": [parameters[name] for name in names if (name in undecayed) == bool(extra)], **options, **extra}
        for names, options in members
        for extra in ({}, {"weight_decay": 0.0})
    ]
    return [group for group in groups if group["params"]]
