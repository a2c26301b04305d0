"""What a dataset is told between epochs, by `set_epoch` or by handlers, and how a resume tells it again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from runner.data.contents import PLAIN, Held, contents, is_same, members, path_of, wrapped
from runner.data.nested import is_dense
from runner.data.sketch import digest_of, thinned
from runner.runtime import console

_MISSING = object()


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

    Checkpoints keep the numbers and strings that were assigned. Any other change is lost, and is warned of once.

    Args:
        roots: The dataset or stream, its sampler and its collate function, by the names that their paths start with.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots = roots
        self._objects = self._find_objects()
        self._values: dict[str, dict[Any, Any]] = {}  # by the owner's path, and then by the attribute or key
        self._lost: list[str] = []  # the path of the first change that cannot be kept, if there was one

    @contextmanager
    def watching(self, on_change: Callable[[], None]) -> Iterator[None]:
        """Note what the body changes in the data, and call `on_change` afterwards if it changed anything."""
        appearances = [_appearance_of(held.value) for held in self._objects]
        yield
        has_changed = False
        for held, before in zip(self._objects, appearances, strict=True):
            after = _appearance_of(held.value)
            for key, value in after.members.items():
                if not is_same(before.members.get(key, _MISSING), value):
                    self._note_assignment(held, key, value)
                    has_changed = True
            if after.checksum != before.checksum:
                self._note_lost(held.path)
                has_changed = True
        if has_changed:
            self._objects = self._find_objects()
            on_change()

    def state_dict(self) -> dict[str, Any]:
        values = []
        for path, assigned in self._values.items():
            for key, value in assigned.items():
                values.append((path, key, value))
        return {"values": values, "lost": list(self._lost)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the saved assignments again, in the user's objects."""
        for path in state["lost"]:
            self._note_lost(path)

        by_path = {held.path: held for held in self._objects}
        for path, key, value in state["values"]:
            if path not in by_path:
                self._note_lost(path)
                continue
            owner = by_path[path]
            if isinstance(owner.value, dict):
                owner.value[key] = value
            else:
                setattr(owner.value, key, value)
            self._note_assignment(owner, key, value)

    def _find_objects(self) -> list[Held]:
        objects: list[Held] = []
        for name, root in self._roots.items():
            objects.extend(contents(root, name))
        return objects

    def _note_assignment(self, owner: Held, key: Any, value: Any) -> None:
        can_assign_again = not isinstance(owner.value, list | tuple | FunctionType)
        if type(value) in PLAIN and can_assign_again:
            self._values.setdefault(owner.path, {})[key] = value
            return

        self._values.get(owner.path, {}).pop(key, None)
        if isinstance(owner.value, list):
            self._note_lost(owner.path)
        else:
            self._note_lost(path_of(owner, key))

    def _note_lost(self, path: str) -> None:
        if self._lost:
            return
        self._lost.append(path)
        console.warn(
            f"A handler has changed {path} between epochs, and a resume does not bring that back. "
            "Make the change in a set_epoch(epoch) method of the dataset, which a resume calls too."
        )


def _appearance_of(value: Any) -> _Appearance:
    is_host_tensor = type(value) is torch.Tensor and value.is_cpu
    if is_host_tensor or isinstance(value, np.ndarray):
        if is_dense(value) and not isinstance(value, np.memmap):
            return _Appearance({}, checksum=digest_of([{"": thinned(value)}]))
        return _Appearance({}, checksum=None)
    if isinstance(value, list | set):
        return _Appearance(members(value), checksum=len(value))
    return _Appearance(members(value), checksum=None)
