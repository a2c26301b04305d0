"""A task's weights under their plain names: which of them are saved, and loading them back."""

from collections.abc import Callable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.checkpoint.renaming import SKIP_ADVICE, listed
from runner.checkpoint.shards import fill, read_whole
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import plain_name
from runner.tasks.task import members_of


class _StateItem(NamedTuple):
    """A value in the task's `state_dict`."""

    value: Any
    key: str  # the first that it has there
    names: list[str]  # all its keys as plain names. A tied weight has several, and is saved under the first

    def name_in(self, saved: Mapping[str, Any]) -> str | None:
        """Return the first of its names that `saved` has, if there is one."""
        for name in self.names:
            if name in saved:
                return name
        return None


def _items_of(task: nn.Module) -> list[_StateItem]:
    """Return the values in the task's `state_dict`, with a tied weight only once."""
    by_identity: dict[int | str, _StateItem] = {}
    for key, value in task.state_dict(keep_vars=True).items():
        identity = id(value) if isinstance(value, Tensor) else key
        if identity not in by_identity:
            by_identity[identity] = _StateItem(value, key, [])
        by_identity[identity].names.append(plain_name(key))
    return list(by_identity.values())


def _is_frozen(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and not value.requires_grad


def _is_saved(value: Any, save_frozen: bool) -> bool:
    if isinstance(value, Tensor) and value.layout != torch.strided:  # a graph's adjacency, which the task builds
        return False
    return save_frozen or not _is_frozen(value)


def tied_keys(task: nn.Module) -> dict[str, str]:
    """Return, for each further key of a tied weight, the key that the weight is saved under."""
    tied = {}
    for item in _items_of(task):
        for name in item.names[1:]:
            tied[name] = item.names[0]
    return tied


def entries(
    task: nn.Module,
    value_of: Callable[[nn.Parameter], Any],
    also: Set[str],
    every_key: bool = False,
) -> Iterator[tuple[str, Any]]:
    """Yield what is saved of a task by name, one entry at a time.

    Args:
        task: The user's module.
        value_of: Returns a parameter's entry.
        also: The frozen parameters that are saved whatever the task says.
        every_key: Whether a tied weight comes under each of its names, or only under the first.
    """
    save_frozen = members_of(task).save_frozen
    for item in _items_of(task):
        first_name = item.names[0]
        if not _is_saved(item.value, save_frozen or first_name in also):
            continue
        entry = item.value
        if isinstance(entry, nn.Parameter):
            entry = value_of(entry)
        names = item.names if every_key else [first_name]
        for name in names:
            yield name, entry


def load(
    task: nn.Module,
    saved: Mapping[str, Any],
    source: Path,
    shape: Callable[[nn.Parameter], Any] = lambda parameter: parameter.shape,
    write: Callable[[nn.Parameter, Tensor], object] = lambda parameter, saved: fill(parameter.detach(), saved),
    skipped: Set[str] | None = None,
) -> None:
    """Load `saved` into a task, or raise an error that says how they differ.

    Args:
        task: The user's module.
        saved: Whole tensors by name, which may be unread.
        source: Where they are from, for error messages.
        shape: Returns a parameter's whole shape. Give it, and `write`, if the parameters are sharded.
        write: Sets a parameter from its whole value.
        skipped: For `train.init_from`, the names that `saved` may lack.
    """
    items = _items_of(task)
    advice = "Use the task that these weights were trained with." if skipped is None else SKIP_ADVICE

    known = {name for item in items for name in item.names}
    extra = set(saved) - known
    if extra:
        raise InputError(f"{source} has {min(extra)}, which the task has not. {advice}")
    missing = _missing_names(items, saved, skipped or set(), members_of(task).save_frozen)
    if missing:
        raise InputError(f"{source} has no {listed(missing)}, which the task has. {advice}")

    others = {}  # buffers and extra state
    for item in items:
        name = item.name_in(saved)
        if name is None:
            continue
        if not isinstance(item.value, nn.Parameter):
            others[item.key] = read_whole(saved[name])
            continue
        whole = saved[name]
        expected = shape(item.value)
        if whole.shape != expected:
            raise InputError(f"{name} is {list(whole.shape)} in {source}, and {list(expected)} here. {advice}")
        write(item.value, whole)
    if others:
        task.load_state_dict(others, strict=False)


def _missing_names(
    items: list[_StateItem], saved: Mapping[str, Any], skipped: Set[str], save_frozen: bool
) -> list[str]:
    """Return the tensors that a checkpoint of the task would hold, and that are neither in `saved` nor `skipped`."""
    missing = []
    for item in items:
        is_needed = isinstance(item.value, Tensor) and _is_saved(item.value, save_frozen)
        if is_needed and not any(name in saved or name in skipped for name in item.names):
            missing.append(item.names[0])
    return missing


def unsaved_frozen(task: nn.Module, saved: Mapping[str, Any]) -> dict[str, tuple[nn.Parameter, str]]:
    """Return by name the frozen parameters that checkpoints leave out but `saved` has, each with its key there."""
    if members_of(task).save_frozen:
        return {}
    found = {}
    for item in _items_of(task):
        saved_name = item.name_in(saved)
        if saved_name and _is_frozen(item.value):
            found[item.names[0]] = (item.value, saved_name)
    return found
