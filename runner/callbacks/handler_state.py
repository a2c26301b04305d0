"""Keeps the state of what handlers work with, such as a moving average or a scheduler that one of them steps."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader, Dataset

from runner.data.contents import members
from runner.runtime.attributes import content_of, is_storable, is_users_code
from runner.runtime.copies import Copier, Deferred
from runner.runtime.events import Handler

_DEPTH = 3  # of helpers and containers between a listener and an object


class HandlerState:
    """Saves the objects with a `state_dict` that handlers name, once that state has changed.

    A function names the variables of its closure and the global ones that it uses. A callback names its attributes,
    unless it has a `state_dict` of its own. The user's helper functions and containers are followed.

    Args:
        listeners: The user's handlers and callbacks.
        saved_elsewhere: The objects that checkpoints hold anyway, such as the task's modules.
        kept: The run's parts by name, to which `run.keep` may still add one of these objects.
        saves_all: Whether to save a state that has not changed, too. A run needs that to go back in its own process.
    """

    def __init__(
        self, listeners: Sequence[Any], saved_elsewhere: Iterable[Any], kept: Mapping[str, Any], saves_all: bool
    ) -> None:
        self._kept = kept
        self._objects: dict[str, Any] = {}
        seen = {id(value) for value in saved_elsewhere}
        counts = Counter[str]()
        for listener in listeners:
            for variable, value in _named_by(listener):
                if id(value) not in seen and _has_state(value):
                    seen.add(id(value))
                    name = f"{variable} ({type(value).__name__})"
                    counts[name] += 1
                    self._objects[f"{name} {counts[name]}"] = value
        compared = {} if saves_all else self._objects
        self._first_contents = {name: content_of(_state_of(value)) for name, value in compared.items()}

    def state_dict(self) -> dict[str, Any]:
        return self._changed(self._states())

    def defer_state(self, copier: Copier) -> Deferred:
        states = copier.copy(self._states())
        return lambda: self._changed(states)

    def _states(self) -> dict[str, Any]:
        kept = {id(part) for part in self._kept.values()}
        return {name: _state_of(value) for name, value in self._objects.items() if id(value) not in kept}

    def _changed(self, states: dict[str, Any]) -> dict[str, Any]:
        return {
            name: state
            for name, state in states.items()
            if state is not None and content_of(state) != self._first_contents.get(name)
        }

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self._objects.keys():
            self._objects[name].load_state_dict(states[name])
            self._first_contents.pop(name, None)


def _named_by(holder: Any, depth: int = 0) -> Iterator[tuple[Any, Any]]:
    """Yield what a listener names, and what the helper functions, containers and plain objects among that name."""
    if isinstance(holder, Handler):
        holder = holder.function
    if _has_state(holder):
        return
    for name, value in members(holder).items():
        if name != "__class__":
            yield name, value
            if depth < _DEPTH and _may_hold_state(value):
                yield from _named_by(value, depth + 1)


def _may_hold_state(value: Any) -> bool:
    kind = type(value)
    if kind in (list, tuple, dict, SimpleNamespace, MethodType, partial):
        return True
    if kind is FunctionType:
        return is_users_code(value.__module__)
    return is_users_code(kind.__module__) and not issubclass(kind, Dataset | DataLoader)


def _has_state(value: Any) -> bool:
    kind = type(value)
    has_methods = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    return has_methods and not issubclass(kind, Dataset | DataLoader)


def _state_of(value: Any) -> Any:
    """Return an object's state, or None if it has none yet, or one that a checkpoint cannot hold."""
    with suppress(Exception):
        state = value.state_dict()
        if is_storable(state):
            return state
    return None
