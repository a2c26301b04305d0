"""A task's weights under their plain names: which of them are saved, and loading them back."""

from collections.abc import Callable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.checkpoint.renaming import SKIP_ADVICE, listed
from runner.checkpoint.shards import fill, read_whole
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import plain_name
from runner.tasks.task import members_of


def _keyed(task: nn.Module) -> list[tuple[list[str], Any]]:
    """Each thing in the task's state, with all the keys that it has there: tied weights have several."""
    by_identity: dict[Any, tuple[list[str], Any]] = {}
    for key, value in task.state_dict(keep_vars=True).items():
        by_identity.setdefault(id(value) if isinstance(value, Tensor) else key, ([], value))[0].append(key)
    return list(by_identity.values())


def tied_keys(task: nn.Module) -> dict[str, str]:
    """For each further key of a tied weight, the key that it is saved under."""
    return {plain_name(key): plain_name(keys[0]) for keys, _ in _keyed(task) for key in keys[1:]}


def _left_out(value: Any, save_frozen: bool) -> bool:
    if isinstance(value, Tensor) and value.layout != torch.strided:  # a graph's adjacency, which the task builds
        return True
    return isinstance(value, nn.Parameter) and not value.requires_grad and not save_frozen


def entries(
    task: nn.Module,
    value_of: Callable[[nn.Parameter], Any],
    also: Set[str],
    every_key: bool = False,
    only: Set[str] | None = None,
) -> Iterator[tuple[str, Any]]:
    """What is saved of a task, one entry at a time.

    `value_of` gives a parameter's entry. The frozen parameters named in `also` are saved whatever the task says.
    With `only`, nothing but those names is.
    """
    save_frozen = members_of(task).save_frozen
    for keys, value in _keyed(task):
        name = plain_name(keys[0])
        if not _left_out(value, save_frozen or name in also) and (only is None or name in only):
            entry = value_of(value) if isinstance(value, nn.Parameter) else value
            for key in keys if every_key else keys[:1]:
                yield plain_name(key), entry


def load(
    task: nn.Module,
    saved: Mapping[str, Any],
    source: Path,
    shape: Callable[[nn.Parameter], Any] = lambda parameter: parameter.shape,
    write: Callable[[nn.Parameter, Tensor], object] = lambda parameter, saved: fill(parameter.detach(), saved),
    skipped: Set[str] | None = None,
) -> None:
    """Load `saved` into a task, or say how they differ. `shape` and `write` are for parameters that are sharded.

    For `train.init_from`, `skipped` has the names that it may lack.
    """
    own, save_frozen = _keyed(task), members_of(task).save_frozen
    advice = "Use the task that these weights were trained with." if skipped is None else SKIP_ADVICE
    if extra := sorted(set(saved) - {plain_name(key) for keys, _ in own for key in keys}):
        raise InputError(f"{source} has {extra[0]}, which the task has not. {advice}")
    needed = [
        [*map(plain_name, keys)] for keys, each in own if isinstance(each, Tensor) and not _left_out(each, save_frozen)
    ]
    if missing := [names[0] for names in needed if not any(each in saved or each in (skipped or ()) for each in names)]:
        raise InputError(f"{source} has no {listed(missing)}, which the task has. {advice}")
    others = {}
    for keys, value in own:
        name = next((plain_name(key) for key in keys if plain_name(key) in saved), None)
        if name is None:
            continue
        if isinstance(value, nn.Parameter):
            if (whole := saved[name]).shape != shape(value):
                raise InputError(f"{name} is {list(whole.shape)} in {source}, and {list(shape(value))} here. {advice}")
            write(value, whole)
        else:
            others[keys[0]] = read_whole(saved[name])
    if others:
        task.load_state_dict(others, strict=False)


def unsaved_frozen(task: nn.Module, saved: Mapping[str, Any]) -> dict[str, tuple[nn.Parameter, str]]:
    """The frozen parameters that checkpoints leave out, and that `saved` has: each with its key there."""
    found = {}
    for keys, value in [] if members_of(task).save_frozen else _keyed(task):
        name = next((plain_name(key) for key in keys if plain_name(key) in saved), None)
        if name and isinstance(value, nn.Parameter) and not value.requires_grad:
            found[plain_name(keys[0])] = value, name
    return found
