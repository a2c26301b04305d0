"""What a dataset is told between epochs, by `set_epoch` or by handlers, and how a resume tells it again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.data.agreement import ALLOW_DIFFERENCES
from runner.data.contents import Held, contents, is_same, members, path_of, wrapped
from runner.data.nested import is_dense, tensors_in
from runner.data.sketch import digest_of, thinned
from runner.runtime import console
from runner.runtime.attributes import is_storable, overwrite
from runner.runtime.errors import InputError

_MISSING = object()
_MOST_KEPT_BYTES = 2**26
_MOST_KEPT_ITEMS = 2**21
_MOST_KEPT_TENSORS = 2**16
_ADVICE = "Make the change in a set_epoch(epoch) method of the dataset, which a resume calls too."


def epoch_setters(data: Any) -> list[Callable[[int], object]]:
    """Return the `set_epoch` method of `data` or, if it is a wrapper without one, those of the datasets in it."""
    setter = getattr(data, "set_epoch", None)
    if callable(setter):
        return [setter]

    setters = []
    for dataset in wrapped(data):
        setter = getattr(dataset, "set_epoch", None)
        if callable(setter):
            setters.append(setter)
    return setters


class _Appearance(NamedTuple):
    """How one object looks at a moment, for comparison with another moment."""

    members: dict[Any, Any]
    checksum: int | None  # changes with what the members leave out: an array's values, or a container's length


class HandlerChanges:
    """Notices what handlers change in the training data, so that a resume can make the same changes.

    Checkpoints keep the numbers, texts, arrays and lists that were assigned or changed, unless they are very large. A
    resume after any other change is refused.

    Args:
        roots: The dataset or stream, its sampler and its collate function, by the names that their paths start with.
        may_differ: Whether a resume may go on without a change that it cannot make again.
    """

    def __init__(self, roots: dict[str, Any], may_differ: bool) -> None:
        self._may_differ = may_differ
        self._roots = roots
        self._objects = self._find_objects()
        self._values: dict[str, dict[Any, Any]] = {}  # by the owner's path, and then by the attribute or key
        self._rewritten: dict[str, Any] = {}  # the lists and arrays that were changed in place, by their paths
        self._lost: list[str] = []  # the path of the first change that cannot be kept, if there was one

    @contextmanager
    def watching(self, on_change: Callable[[], None]) -> Iterator[None]:
        """Note what the body changes in the data, and call `on_change` afterwards if it changed anything."""
        appearances = [_appearance_of(held.value) for held in self._objects]
        yield
        has_changed = False
        for held, before in zip(self._objects, appearances, strict=True):
            after = _appearance_of(held.value)
            assigned = [
                key for key in after.members if not is_same(before.members.get(key, _MISSING), after.members[key])
            ]
            if after.checksum != before.checksum or (assigned and isinstance(held.value, list)):
                self._note_rewritten(held)
                has_changed = True
                continue
            for key in assigned:
                self._note_assignment(held, key, after.members[key])
                has_changed = True
        if has_changed:
            self._objects = self._find_objects()
            on_change()

    def state_dict(self) -> dict[str, Any]:
        values = []
        for path, assigned in self._values.items():
            for key, value in assigned.items():
                values.append((path, key, value))
        return {"values": values, "rewritten": self._rewritten, "lost": list(self._lost)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the saved changes again, in the user's objects. Raise if there is one that cannot be made."""
        self._lost = list(state["lost"])
        by_path = {held.path: held for held in self._objects}
        for path, key, value in state["values"]:
            if path not in by_path:
                self._lost.append(path)
                continue
            owner = by_path[path]
            if isinstance(owner.value, dict):
                owner.value[key] = value
            else:
                setattr(owner.value, key, value)
            self._note_assignment(owner, key, value)

        self._objects = self._find_objects()
        by_path = {held.path: held for held in self._objects}
        for path, content in state["rewritten"].items():
            if path in by_path and overwrite(by_path[path].value, content):
                self._rewritten[path] = by_path[path].value
            else:
                self._lost.append(path)

        if self._lost and not self._may_differ:
            raise InputError(
                f"A handler has changed {self._lost[0]} between epochs, and a resume cannot bring that back. "
                f"{_ADVICE} {ALLOW_DIFFERENCES}"
            )

    def are_covered_by(self, state: dict[str, Any]) -> bool:
        """Return whether loading an earlier `state` would set all that has been changed until now."""
        assigned = {(path, key) for path, key, _ in self.state_dict()["values"]}
        is_assigned_again = assigned <= {(path, key) for path, key, _ in state["values"]}
        return is_assigned_again and self._rewritten.keys() <= state["rewritten"].keys() and not self._lost

    def _find_objects(self) -> list[Held]:
        objects: list[Held] = []
        for name, root in self._roots.items():
            objects.extend(contents(root, name))
        return objects

    def _note_assignment(self, owner: Held, key: Any, value: Any) -> None:
        can_assign_again = not isinstance(owner.value, list | tuple | FunctionType)
        path = path_of(owner, key)
        self._rewritten.pop(path, None)
        if can_assign_again and _can_be_kept(value):
            self._values.setdefault(owner.path, {})[key] = value
        else:
            self._values.get(owner.path, {}).pop(key, None)
            self._note_lost(path)

    def _note_rewritten(self, held: Held) -> None:
        if _can_be_kept(held.value):
            self._rewritten[held.path] = held.value
        else:
            self._note_lost(held.path)

    def _note_lost(self, path: str) -> None:
        if self._lost:
            return
        self._lost.append(path)
        if not self._may_differ:
            console.warn(f"A handler has changed {path} between epochs, so a resume will be refused. {_ADVICE}")


def _can_be_kept(value: Any) -> bool:
    """Return whether a checkpoint can hold a value, and is not made much larger or slower by it."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return is_storable(value) and value.nbytes <= _MOST_KEPT_BYTES
    if isinstance(value, list | tuple | dict | set):
        if len(value) > _MOST_KEPT_ITEMS or not is_storable(value):
            return False
        tensors = list(tensors_in(value))
        return len(tensors) <= _MOST_KEPT_TENSORS and sum(tensor.nbytes for tensor in tensors) <= _MOST_KEPT_BYTES
    return is_storable(value)


def _appearance_of(value: Any) -> _Appearance:
    is_host_tensor = type(value) is torch.Tensor and value.is_cpu
    if is_host_tensor or isinstance(value, np.ndarray):
        if is_dense(value) and not isinstance(value, np.memmap):
            return _Appearance({}, checksum=digest_of([{"": thinned(value)}]))
        return _Appearance({}, checksum=None)
    if isinstance(value, list | set):
        return _Appearance(members(value), checksum=len(value))
    return _Appearance(members(value), checksum=None)
