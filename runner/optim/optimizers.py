"""Optimizers, built from the config or handed in, and their parameter groups."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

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
    """A run's optimizers by name. Parameters that none of them holds are frozen until `close`.

    Args:
        task: The task whose parameters they update.
        single: The config's `optimizer`.
        named: The config's `optimizers`, which takes the place of `single`.
        given: What was handed to `fit`, which takes the place of both.
    """

    def __init__(
        self,
        task: nn.Module,
        single: OptimizerSection,
        named: Mapping[str, NamedOptimizerSection],
        given: GivenOptimizers | None,
    ) -> None:
        trainable = {}
        for name, parameter in task.named_parameters():
            if parameter.requires_grad:
                trainable[plain_name(name)] = parameter
        if not trainable:
            raise InputError(f"The task {type(task).__name__} has no parameters to train. Register them in __init__.")
        self._has_sparse_gradients = bool(sparse_parameters(task))

        if given is not None:
            self.by_name = _name_given(given)
            _refuse_foreign_parameters(self.by_name, task)
        elif named:
            self.by_name = self._build_named(named, trainable)
        else:
            self.by_name = {MAIN: self._build(single, trainable, ("optimizer",))}
        self.sections = {name: named.get(name, single) for name in self.by_name}
        self._group_counts = {name: len(optimizer.param_groups) for name, optimizer in self.by_name.items()}

        held = set(parameters_of(*self.by_name.values()))
        self._frozen = [parameter for parameter in trainable.values() if parameter not in held]
        for parameter in self._frozen:
            parameter.requires_grad_(False)

    def close(self) -> None:
        """Leave the task as trainable as it came."""
        for parameter in self._frozen:
            parameter.requires_grad_(True)

    def check_groups(self) -> None:
        """Raise if a parameter group has been added since the start. Nothing would train or save it."""
        for name, optimizer in self.by_name.items():
            if len(optimizer.param_groups) > self._group_counts[name]:
                raise InputError(
                    f"A parameter group was added to the optimizer {name} during the run. Give it all groups from the "
                    "start, and keep the later parameters frozen until then, as train.freeze does."
                )

    def name_of(self, optimizer: str | int | Optimizer) -> str:
        """Return the name of an optimizer that is given by its name, by its index or as itself."""
        for index, (name, candidate) in enumerate(self.by_name.items()):
            if optimizer in (name, index, candidate):
                return name
        raise InputError(f"There is no optimizer {optimizer}. {suggest(str(optimizer), self.by_name)}")

    def _build_named(
        self, sections: Mapping[str, NamedOptimizerSection], trainable: dict[str, nn.Parameter]
    ) -> dict[str, Optimizer]:
        optimizers = {}
        claimed: set[str] = set()
        for name, section in sections.items():
            path = ("optimizers", name)
            parameter_names = matching(section.params, trainable, (*path, "params"))
            parameters = {parameter_name: trainable[parameter_name] for parameter_name in parameter_names}
            optimizers[name] = self._build(section, parameters, path)
            claimed.update(parameter_names)

        for parameter_name in trainable:
            if parameter_name not in claimed:
                raise InputError(f"optimizers: none has {parameter_name} in its params. Add it to one, or freeze it.")
        return optimizers

    def _build(self, section: OptimizerSection, parameters: dict[str, nn.Parameter], path: KeyPath) -> Optimizer:
        kind = optimizer_class(section)
        arguments = optimizer_arguments(kind, section.arguments)
        if self._may_choose_fused(kind, arguments):
            are_floats = all(parameter.is_floating_point() for parameter in parameters.values())
            arguments["fused"] = True if are_floats else None  # None leaves the choice to torch

        try:
            groups = make_groups(section, parameters, path, _learning_rate(kind, arguments))
            optimizer: Optimizer = kind(groups, **arguments)
        except (ValueError, TypeError) as error:
            if section.target:
                raise
            raise InputError(f"{dotted(path)}: {section.name} refuses its arguments: {error}. Correct them.") from None
        return optimizer

    def _may_choose_fused(self, kind: Callable[..., Any], arguments: Mapping[str, Any]) -> bool:
        """Return whether this optimizer has a fused kernel that suits the task, and the config leaves that open."""
        if kind not in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD) or self._has_sparse_gradients:
            return False
        return not any(key in arguments for key in (*IMPLEMENTATION_KEYS, "dampening"))


def _name_given(given: GivenOptimizers) -> dict[str, Optimizer]:
    """Return the optimizers that were handed to `fit`, by name. Those in a list are named by their index."""
    if isinstance(given, Optimizer):
        return {MAIN: given}
    if isinstance(given, Mapping):
        return dict(given)
    return {str(index): optimizer for index, optimizer in enumerate(given)}


def _refuse_foreign_parameters(optimizers: Mapping[str, Optimizer], task: nn.Module) -> None:
    task_ids = {id(parameter) for parameter in task.parameters()}
    for name, optimizer in optimizers.items():
        if any(id(parameter) not in task_ids for parameter in parameters_of(optimizer)):
            raise InputError(f"The optimizer {name} holds a parameter that is not the task's. Add it to the task.")


def sparse_parameters(task: nn.Module) -> set[nn.Parameter]:
    """Return the trainable parameters whose gradients are sparse."""
    parameters: set[Any] = set()
    for module in task.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
            parameters.add(module.weight)
    return parameters


def parameters_of(*optimizers: Optimizer) -> list[nn.Parameter]:
    """Return the parameters in all groups of these optimizers."""
    parameters = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            parameters.extend(group["params"])
    return parameters


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """Return those of a parameter group's settings that decide its update."""
    return {key: value for key, value in group.items() if key not in IMPLEMENTATION_KEYS}


def optimizer_class(section: OptimizerSection) -> Callable[..., Any]:
    """Return the optimizer class, or other callable, that a section names."""
    if section.target:
        return locate(section.target)
    return class_by_name(section.name, torch.optim, Optimizer, "optimizer")


def optimizer_arguments(kind: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a section's arguments, built for this kind of optimizer."""
    built = build_arguments(kind, arguments)
    if isinstance(built.get("betas"), list):  # torch refuses a whole number among them
        built["betas"] = tuple(float(beta) for beta in built["betas"])
    return built


def class_by_name(name: str, module: Any, base: type, what: str, other_names: Iterable[str] = ()) -> Callable[..., Any]:
    """Return the subclass of `base` in `module` that has this name, in any letter case.

    If there is none, the error says that there is no such `what`, and suggests a class or one of `other_names`.
    """
    classes: dict[str, Callable[..., Any]] = {}
    for class_name, kind in inspect.getmembers(module, inspect.isclass):
        if issubclass(kind, base) and kind is not base and not class_name.startswith("_"):
            classes[class_name] = kind

    for class_name in classes:
        if class_name.lower() == name.lower():
            return classes[class_name]
    raise InputError(f"there is no {what} {name}. {suggest(name, [*other_names, *classes])}")


def matching(patterns: list[str], names: Iterable[str], path: KeyPath, what: str = "trainable parameter") -> list[str]:
    """Return the names that any of the patterns matches, in their order. A pattern that matches none is an error."""
    matched: set[str] = set()
    for pattern in patterns:
        found = [name for name in names if matches(name, pattern)]
        if not found:
            raise InputError(f"{dotted(path)}: {pattern} matches no {what}. {suggest(pattern, names)}")
        matched.update(found)
    return [name for name in names if name in matched]


class _NamedGroup(NamedTuple):
    """A parameter group in the making: its parameters' names, and the settings in which it differs."""

    names: list[str]
    options: dict[str, Any]


def make_groups(
    section: OptimizerSection, parameters: dict[str, nn.Parameter], path: KeyPath, rate: float | None
) -> list[dict[str, Any]]:
    """Return the parameter groups that a section's `groups`, `layer_rates` and `no_decay` describe.

    Args:
        section: The optimizer's section of the config.
        parameters: The optimizer's parameters, by name.
        path: Where the section is in the config, for messages.
        rate: The optimizer's learning rate, if it is known.
    """
    names = list(parameters)
    without_decay = set(matching(section.no_decay, names, (*path, "no_decay")))
    groups = _groups_by_pattern(section, names, path)
    if section.layer_rates:
        if rate is None:
            raise InputError(f"{dotted(path)}: layer_rates needs the top layer's rate. Set lr.")
        factors = _layer_factors(section.layer_rates, names, (*path, "layer_rates"))
        groups = _split_by_layer(groups, factors, rate)
    groups = _split_by_decay(groups, without_decay)

    param_groups = []
    for group in groups:
        if group.names:
            param_groups.append({"params": [parameters[name] for name in group.names], **group.options})
    return param_groups


def _groups_by_pattern(section: OptimizerSection, names: list[str], path: KeyPath) -> list[_NamedGroup]:
    """Return a group of the parameters that no entry of `groups` matches, followed by one for each entry.

    A parameter goes to the first entry that matches it.
    """
    groups = []
    claimed: set[str] = set()
    for index, entry in enumerate(section.groups):
        matched = matching(entry.params, names, (*path, "groups", index))
        options = optimizer_arguments(optimizer_class(section), entry.arguments)
        groups.append(_NamedGroup([name for name in matched if name not in claimed], options))
        claimed.update(matched)

    unclaimed = [name for name in names if name not in claimed]
    return [_NamedGroup(unclaimed, {}), *groups]


def _split_by_layer(groups: list[_NamedGroup], factors: dict[str, float], rate: float) -> list[_NamedGroup]:
    """Split each group by the factor of its parameters' learning rates, the largest first."""
    distinct_factors = sorted(set(factors.values()), reverse=True)
    parts = []
    for group in groups:
        group_rate = group.options.get("lr", rate)
        for factor in distinct_factors:
            names = [name for name in group.names if factors[name] == factor]
            parts.append(_NamedGroup(names, group.options | {"lr": group_rate * factor}))
    return parts


def _split_by_decay(groups: list[_NamedGroup], without_decay: set[str]) -> list[_NamedGroup]:
    """Split each group in two: the parameters with weight decay, and those without."""
    parts = []
    for group in groups:
        decayed = [name for name in group.names if name not in without_decay]
        undecayed = [name for name in group.names if name in without_decay]
        parts.append(_NamedGroup(decayed, group.options))
        parts.append(_NamedGroup(undecayed, group.options | {"weight_decay": 0.0}))
    return parts


def _learning_rate(kind: Callable[..., Any], arguments: Mapping[str, Any]) -> float | None:
    """Return the `lr` among the arguments, or else the optimizer's default. Return None if that is no number."""
    lr_parameter = inspect.signature(kind).parameters.get("lr")
    default = None if lr_parameter is None else lr_parameter.default
    rate = arguments.get("lr", default)
    if isinstance(rate, int | float):
        return rate
    return None


def _layer_factors(section: LayerRatesSection, names: list[str], path: KeyPath) -> dict[str, float]:
    """Return the factor of each parameter's learning rate.

    It is `decay` for the last layer, its square for the one before, and so on. It is 1 for a parameter in no layer.
    """
    layer_of: dict[str, tuple[int, str]] = {}  # a layer is an entry of `layers`, and a prefix if that entry has several
    for entry, patterns in enumerate(section.layers):
        has_several_layers = len(patterns) == 1 and "*" in patterns[0]
        for name in matching(patterns, names, path):
            prefix = _shortest_matching_prefix(name, patterns[0]) if has_several_layers else ""
            layer_of.setdefault(name, (entry, prefix))

    layers = list(dict.fromkeys(layer_of.values()))
    depth_of = {layer: len(layers) - index for index, layer in enumerate(layers)}
    factors = dict.fromkeys(names, 1.0)
    for name, layer in layer_of.items():
        factors[name] = section.decay ** depth_of[layer]
    return factors


def _shortest_matching_prefix(name: str, pattern: str) -> str:
    """Return the shortest start of a parameter's name that matches, such as `blocks.3` for the pattern `blocks.*`."""
    parts = name.split(".")
    for count in range(1, len(parts)):
        prefix = ".".join(parts[:count])
        if matches(prefix, pattern):
            return prefix
    return name
