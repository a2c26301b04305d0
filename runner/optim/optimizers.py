"""Optimizers, built from the config or handed in."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runner.config import schema
from runner.config.targets import Problems, build, build_arguments, check_arguments, locate
from runner.config.text import KeyPath, dotted
from runner.errors import InputError, suggest

MAIN = "main"  # the name of a run's only optimizer
Given = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]
IMPLEMENTATION_KEYS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")  # left by torch.compile


class Optimizers:
    """A run's optimizers by name. Parameters that none of them holds are frozen."""

    def __init__(self, task: nn.Module, config: schema.Config, given: Given | None) -> None:
        trainable = {plain_name(name): each for name, each in task.named_parameters() if each.requires_grad}
        if not trainable:
            raise InputError(f"The task {type(task).__name__} has no parameters to train. Register them in __init__.")
        embeddings = [each for each in task.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
        self.sparse = {id(each.weight) for each in embeddings if each.sparse and each.weight.requires_grad}
        self.by_name = self._build_all(trainable, config) if given is None else _adopt(given, task)

        names = {id(parameter): name for name, parameter in trainable.items()}
        self.parameter_names = {
            name: [names[id(parameter)] for group in optimizer.param_groups for parameter in group["params"]]
            for name, optimizer in self.by_name.items()
        }
        held = {name for own in self.parameter_names.values() for name in own}
        self.left_out = [parameter.requires_grad_(False) for name, parameter in trainable.items() if name not in held]

    def _build_all(self, trainable: dict[str, nn.Parameter], config: schema.Config) -> dict[str, Optimizer]:
        if not config.optimizers:
            return {MAIN: self._build(config.optimizer, trainable, ("optimizer",))}
        built, unclaimed = {}, dict(trainable)
        for name, section in config.optimizers.items():
            own = {key: trainable[key] for key in _matching(section.params, trainable, ("optimizers", name, "params"))}
            built[name] = self._build(section, own, ("optimizers", name))
            unclaimed = {key: parameter for key, parameter in unclaimed.items() if key not in own}
        if unclaimed:
            raise InputError(
                f"optimizers: none has {next(iter(unclaimed))} in its params. Add it to one, or freeze it."
            )
        return built

    def _build(self, section: schema.Optimizer, parameters: dict[str, nn.Parameter], path: KeyPath) -> Optimizer:
        kind = optimizer_class(section)
        arguments = build_arguments(kind, section.arguments)
        if isinstance(arguments.get("betas"), list):
            arguments["betas"] = tuple(map(float, arguments["betas"]))
        can_fuse = kind in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD) and not self.sparse
        if can_fuse and not arguments.keys() & {*IMPLEMENTATION_KEYS, "dampening"}:
            arguments["fused"] = all(parameter.is_floating_point() for parameter in parameters.values()) or None
        try:
            optimizer: Optimizer = kind(_groups(section, parameters, path), **arguments)
        except (ValueError, TypeError) as error:
            if section.target:
                raise
            raise InputError(f"{dotted(path)}: {section.name} refuses its arguments: {error}. Correct them.") from None
        return optimizer


def optimizer_class(section: schema.Optimizer) -> Callable[..., Any]:
    return (
        locate(section.target) if section.target else class_by_name(section.name, torch.optim, Optimizer, "optimizer")
    )


def class_by_name(name: str, module: Any, base: type, what: str, others: Iterable[str] = ()) -> Callable[..., Any]:
    members = inspect.getmembers(module, lambda each: inspect.isclass(each) and issubclass(each, base))
    classes = {key: kind for key, kind in members if kind is not base and not key.startswith("_")}
    for key, kind in classes.items():
        if key.lower() == name.lower():
            return kind  # type: ignore[no-any-return]
    raise InputError(f"there is no {what} {name}. {suggest(name, [*others, *classes])}")


def check_optimizer(section: schema.Optimizer, path: KeyPath) -> Problems:
    try:
        kind = optimizer_class(section)
    except InputError as error:
        yield (*path, "_target_" if section.target else "name"), str(error)
        return
    wrong = list(check_arguments(kind, section.arguments, path, supplied=1))
    for index, group in enumerate(section.groups):
        wrong += check_arguments(kind, group.arguments, (*path, "groups", index), supplied=1, whole=False)
    yield from wrong
    if not wrong and not section.target:
        for key, value in section.arguments.items():
            try:
                kind([nn.Parameter(torch.zeros(1, 1))], **build_arguments(kind, {key: _floats(key, value)}))
            except (ValueError, TypeError, IndexError) as error:
                if key != "nesterov":  # valid only together with a momentum
                    yield (*path, key), f"{dotted((*path, key))} cannot be {value!r}: {error}. Correct it."


def _floats(key: str, value: Any) -> Any:
    if key == "betas":
        first, second = value
        return [float(first), float(second)]
    return value


def _matching(patterns: list[str], names: Iterable[str], path: KeyPath) -> list[str]:
    """The names that a pattern matches: as a whole, or as some of their dotted parts."""
    matched: set[str] = set()
    for pattern in patterns:
        found = [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not found:
            raise InputError(f"{dotted(path)}: {pattern} matches no trainable parameter. {suggest(pattern, names)}")
        matched.update(found)
    return [name for name in names if name in matched]


def _groups(section: schema.Optimizer, parameters: dict[str, nn.Parameter], path: KeyPath) -> list[dict[str, Any]]:
    undecayed = set(_matching(section.no_decay, parameters, (*path, "no_decay")))
    rest = dict.fromkeys(parameters)
    members: list[tuple[list[str], dict[str, Any]]] = []
    for index, group in enumerate(section.groups):
        names = [name for name in _matching(group.params, parameters, (*path, "groups", index)) if name in rest]
        members.append((names, build(group.arguments)))
        rest = {name: None for name in rest if name not in names}
    members.insert(0, (list(rest), {}))
    groups = [
        {"params": [parameters[name] for name in names if (name in undecayed) == bool(extra)], **options, **extra}
        for names, options in members
        for extra in ({}, {"weight_decay": 0.0})
    ]
    return [group for group in groups if group["params"]]


def _adopt(given: Given, task: nn.Module) -> dict[str, Optimizer]:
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


def is_elementwise(optimizer: Optimizer) -> bool:
    """Try it: such an optimizer moves a matrix just as it moves the matrix's flat pieces."""
    accepted = inspect.signature(type(optimizer)).parameters
    options = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    options = {key: value for key, value in options.items() if key not in IMPLEMENTATION_KEYS} | {"lr": 0.1}
    start, *gradients = torch.randn(4, 24, generator=torch.Generator().manual_seed(0))

    def moved(cut: Callable[[Tensor], Sequence[Tensor]]) -> Tensor:
        parameters = [nn.Parameter(piece.clone()) for piece in cut(start)]
        trial = type(optimizer)(parameters, **options)
        for gradient in gradients:
            for parameter, piece in zip(parameters, cut(gradient), strict=True):
                parameter.grad = piece.clone()
            trial.step()
        return torch.cat([parameter.detach().flatten() for parameter in parameters])

    try:
        return torch.allclose(moved(lambda flat: [flat.view(4, 6)]), moved(lambda flat: flat.split(7)), atol=1e-6)
    except (ValueError, TypeError, RuntimeError):  # Muon takes only matrices, and LBFGS needs a closure
        return False
