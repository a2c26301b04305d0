"""Optimizers, built from the config or handed in."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runner.config.document import KeyPath, dotted
from runner.config.schema import Config, OptimizerSection
from runner.config.targets import build_arguments, locate
from runner.errors import InputError, suggest
from runner.optim.groups import IMPLEMENTATION_KEYS, make_groups, matching, parameters_of
from runner.task import plain_name

MAIN = "main"  # the name of a run's only optimizer
GivenOptimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]


class Optimizers:
    """A run's optimizers by name. Parameters that none of them holds are frozen."""

    def __init__(self, task: nn.Module, config: Config, given: GivenOptimizers | None) -> None:
        trainable = {plain_name(name): each for name, each in task.named_parameters() if each.requires_grad}
        if not trainable:
            raise InputError(f"The task {type(task).__name__} has no parameters to train. Register them in __init__.")
        embeddings = [each for each in task.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
        self.sparse = {id(each.weight) for each in embeddings if each.sparse and each.weight.requires_grad}
        self.by_name = self._build_all(trainable, config) if given is None else _adopt(given, task)

        names = {id(parameter): name for name, parameter in trainable.items()}
        self.parameter_names = {
            name: [names[id(parameter)] for parameter in parameters_of(optimizer)]
            for name, optimizer in self.by_name.items()
        }
        held = {name for own in self.parameter_names.values() for name in own}
        self._left_out = [parameter.requires_grad_(False) for name, parameter in trainable.items() if name not in held]

    def close(self) -> None:
        """Leave the task as trainable as it came."""
        for parameter in self._left_out:
            parameter.requires_grad_(True)

    def name_of(self, optimizer: str | int | Optimizer) -> str:
        for index, (name, each) in enumerate(self.by_name.items()):
            if optimizer in (name, index, each):
                return name
        raise InputError(f"There is no optimizer {optimizer}. {suggest(str(optimizer), self.by_name)}")

    def _build_all(self, trainable: dict[str, nn.Parameter], config: Config) -> dict[str, Optimizer]:
        if not config.optimizers:
            return {MAIN: self._build(config.optimizer, trainable, ("optimizer",))}
        built, unclaimed = {}, dict(trainable)
        for name, section in config.optimizers.items():
            own = {key: trainable[key] for key in matching(section.params, trainable, ("optimizers", name, "params"))}
            built[name] = self._build(section, own, ("optimizers", name))
            unclaimed = {key: parameter for key, parameter in unclaimed.items() if key not in own}
        if unclaimed:
            raise InputError(
                f"optimizers: none has {next(iter(unclaimed))} in its params. Add it to one, or freeze it."
            )
        return built

    def _build(self, section: OptimizerSection, parameters: dict[str, nn.Parameter], path: KeyPath) -> Optimizer:
        kind = optimizer_class(section)
        arguments = optimizer_arguments(kind, section.arguments)
        can_fuse = kind in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD) and not self.sparse
        if can_fuse and not arguments.keys() & {*IMPLEMENTATION_KEYS, "dampening"}:
            arguments["fused"] = all(parameter.is_floating_point() for parameter in parameters.values()) or None
        try:
            optimizer: Optimizer = kind(make_groups(section, parameters, path), **arguments)
        except (ValueError, TypeError) as error:
            if section.target:
                raise
            raise InputError(f"{dotted(path)}: {section.name} refuses its arguments: {error}. Correct them.") from None
        return optimizer


def optimizer_class(section: OptimizerSection) -> Callable[..., Any]:
    if section.target:
        return locate(section.target)
    return class_by_name(section.name, torch.optim, Optimizer, "optimizer")


def optimizer_arguments(kind: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    built = build_arguments(kind, arguments)
    if isinstance(built.get("betas"), list):  # torch refuses a whole number among them
        built["betas"] = tuple(map(float, built["betas"]))
    return built


def class_by_name(name: str, module: Any, base: type, what: str, others: Iterable[str] = ()) -> Callable[..., Any]:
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
        for group in optimizer.param_groups:
            if any(id(parameter) not in own for parameter in group["params"]):
                raise InputError(f"The optimizer {name} holds a parameter that is not the task's. Add it to the task.")
            group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
    return by_name
