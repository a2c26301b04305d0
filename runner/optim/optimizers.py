"""Optimizers, built from the config or handed in, and their parameter groups."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.config.document import KeyPath, dotted
from runner.config.schema import LayerRatesSection, NamedOptimizerSection, OptimizerSection
from runner.config.targets import build_arguments, locate
from runner.config.values import matches
from runner.runtime.errors import InputError, suggest
from runner.runtime.torch_internals import plain_name

MAIN = "main"  # the name of a run's only optimizer
# Keys of a group that say how its update is computed, not what it is.
IMPLEMENTATION_KEYS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
GivenOptimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]


class Optimizers:
    """A run's optimizers by name. Parameters that none of them holds are frozen.

    Args:
        task: Whose parameters they update.
        single: The config's `optimizer`.
        named: The config's `optimizers`, which takes its place.
        given: What was handed to `fit`, which takes the place of both.
    """

    def __init__(
        self,
        task: nn.Module,
        single: OptimizerSection,
        named: Mapping[str, NamedOptimizerSection],
        given: GivenOptimizers | None,
    ) -> None:
        trainable = {plain_name(name): each for name, each in task.named_parameters() if each.requires_grad}
        if not trainable:
            raise InputError(f"The task {type(task).__name__} has no parameters to train. Register them in __init__.")
        self._has_sparse = bool(sparse_parameters(task))
        if given is not None:
            self.by_name = _adopt(given, task)
        else:
            self.by_name = self._build_named(named, trainable) or {MAIN: self._build(single, trainable, ("optimizer",))}
        self.sections = {name: named.get(name, single) for name in self.by_name}
        held = set(parameters_of(*self.by_name.values()))
        self._left_out = [parameter.requires_grad_(False) for parameter in trainable.values() if parameter not in held]

    def close(self) -> None:
        """Leave the task as trainable as it came."""
        for parameter in self._left_out:
            parameter.requires_grad_(True)

    def name_of(self, optimizer: str | int | Optimizer) -> str:
        for index, (name, each) in enumerate(self.by_name.items()):
            if optimizer in (name, index, each):
                return name
        raise InputError(f"There is no optimizer {optimizer}. {suggest(str(optimizer), self.by_name)}")

    def _build_named(
        self, sections: Mapping[str, NamedOptimizerSection], trainable: dict[str, nn.Parameter]
    ) -> dict[str, Optimizer]:
        built, unclaimed = {}, dict(trainable)
        for name, section in sections.items():
            own = {key: trainable[key] for key in matching(section.params, trainable, ("optimizers", name, "params"))}
            built[name] = self._build(section, own, ("optimizers", name))
            unclaimed = {key: parameter for key, parameter in unclaimed.items() if key not in own}
        if built and unclaimed:
            raise InputError(
                f"optimizers: none has {next(iter(unclaimed))} in its params. Add it to one, or freeze it."
            )
        return built

    def _build(self, section: OptimizerSection, parameters: dict[str, nn.Parameter], path: KeyPath) -> Optimizer:
        kind = optimizer_class(section)
        arguments = optimizer_arguments(kind, section.arguments)
        can_fuse = kind in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD) and not self._has_sparse
        if can_fuse and not arguments.keys() & {*IMPLEMENTATION_KEYS, "dampening"}:
            arguments["fused"] = all(parameter.is_floating_point() for parameter in parameters.values()) or None
        try:
            optimizer: Optimizer = kind(make_groups(section, parameters, path, _rate(kind, arguments)), **arguments)
        except (ValueError, TypeError) as error:
            if section.target:
                raise
            raise InputError(f"{dotted(path)}: {section.name} refuses its arguments: {error}. Correct them.") from None
        return optimizer


def sparse_parameters(task: nn.Module) -> set[nn.Parameter]:
    """The trainable parameters whose gradients are sparse."""
    embeddings = [each for each in task.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    return {each.weight for each in embeddings if each.sparse and each.weight.requires_grad}  # type: ignore[misc]


def optimizer_class(section: OptimizerSection) -> Callable[..., Any]:
    """The class, or other callable, that a section names."""
    if section.target:
        return locate(section.target)
    return class_by_name(section.name, torch.optim, Optimizer, "optimizer")


def optimizer_arguments(kind: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A section's arguments, built for this kind of optimizer."""
    built = build_arguments(kind, arguments)
    if isinstance(built.get("betas"), list):  # torch refuses a whole number among them
        built["betas"] = tuple(map(float, built["betas"]))
    return built


def class_by_name(name: str, module: Any, base: type, what: str, others: Iterable[str] = ()) -> Callable[..., Any]:
    """The subclass of `base` in `module` with this name, in any letter case."""
    members = inspect.getmembers(module, lambda each: inspect.isclass(each) and issubclass(each, base))
    classes = {key: kind for key, kind in members if kind is not base and not key.startswith("_")}
    for key, kind in classes.items():
        if key.lower() == name.lower():
            return kind  # type: ignore[no-any-return]
    raise InputError(f"there is no {what} {name}. {suggest(name, [*others, *classes])}")


def _adopt(given: GivenOptimizers, task: nn.Module) -> dict[str, Optimizer]:
    if isinstance(given, Optimizer):
        by_name = {MAIN: given}
    else:
        by_name = dict(given) if isinstance(given, Mapping) else {str(index): each for index, each in enumerate(given)}
    own = {id(parameter) for parameter in task.parameters()}
    for name, optimizer in by_name.items():
        if any(id(parameter) not in own for parameter in parameters_of(optimizer)):
            raise InputError(f"The optimizer {name} holds a parameter that is not the task's. Add it to the task.")
    return by_name


def parameters_of(*optimizers: Optimizer) -> list[nn.Parameter]:
    """The parameters in all groups of these optimizers."""
    return [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """A parameter group's settings that decide its update."""
    return {key: value for key, value in group.items() if key not in IMPLEMENTATION_KEYS}


def matching(patterns: list[str], names: Iterable[str], path: KeyPath, what: str = "trainable parameter") -> list[str]:
    """The names that a pattern matches. One that matches none is an error."""
    matched: set[str] = set()
    for pattern in patterns:
        found = [name for name in names if matches(name, pattern)]
        if not found:
            raise InputError(f"{dotted(path)}: {pattern} matches no {what}. {suggest(pattern, names)}")
        matched.update(found)
    return [name for name in names if name in matched]


def make_groups(
    section: OptimizerSection, parameters: dict[str, nn.Parameter], path: KeyPath, rate: float | None
) -> list[dict[str, Any]]:
    """The parameter groups that a section's `groups`, `layer_rates` and `no_decay` describe. `rate` is its own."""
    undecayed = set(matching(section.no_decay, parameters, (*path, "no_decay")))
    rest = dict.fromkeys(parameters)
    members: list[tuple[list[str], dict[str, Any]]] = []
    for index, group in enumerate(section.groups):
        names = [name for name in matching(group.params, parameters, (*path, "groups", index)) if name in rest]
        members.append((names, optimizer_arguments(optimizer_class(section), group.arguments)))
        for name in names:
            del rest[name]
    members.insert(0, (list(rest), {}))
    if section.layer_rates:
        if rate is None:
            raise InputError(f"{dotted(path)}: layer_rates needs the top layer's rate. Set lr.")
        factors = _layer_factors(section.layer_rates, list(parameters), (*path, "layer_rates"))
        members = [
            ([name for name in names if factors[name] == factor], options | {"lr": options.get("lr", rate) * factor})
            for names, options in members
            for factor in sorted(set(factors.values()), reverse=True)
        ]
    groups = [
        {"params": [parameters[name] for name in names if (name in undecayed) == bool(extra)], **options, **extra}
        for names, options in members
        for extra in ({}, {"weight_decay": 0.0})
    ]
    return [group for group in groups if group["params"]]


def _rate(kind: Callable[..., Any], arguments: Mapping[str, Any]) -> float | None:
    rate = arguments.get("lr", getattr(inspect.signature(kind).parameters.get("lr"), "default", None))
    return rate if isinstance(rate, int | float) else None


def _layer_factors(section: LayerRatesSection, names: list[str], path: KeyPath) -> dict[str, float]:
    layers: dict[str, tuple[int, str]] = {}
    for number, patterns in enumerate(section.layers):
        for name in matching(patterns, names, path):
            # The shortest start of the name that matches, such as blocks.3, tells one of a pattern's layers.
            starts = itertools.accumulate(name.split("."), lambda start, part: f"{start}.{part}")
            is_several = len(patterns) == 1 and "*" in patterns[0]
            own = next(start for start in starts if matches(start, patterns[0])) if is_several else ""
            layers.setdefault(name, (number, own))
    depths = {layer: depth for depth, layer in enumerate(reversed(dict.fromkeys(layers.values())), 1)}
    return {name: section.decay ** depths[layers[name]] if name in layers else 1.0 for name in names}
