"""What a dataset is told between epochs, by `set_epoch` or by handlers, and how a resume tells it again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch

from runner.data.contents import PLAIN, Held, contents, is_same, members, path_of, wrapped
from runner.data.sketch import digest_of, thinned
from runner.runtime import console

_MISSING = object()


def epoch_setters(data: Any) -> list[Callable[[int], object]]:
    """The `set_epoch` of `data` or, if it is a wrapper without one, those of the datasets in it."""
    if callable(own := getattr(data, "set_epoch", None)):
        return [own]
    return [method for each in wrapped(data) if callable(method := getattr(each, "set_epoch", None))]


class HandlerChanges:
    """Notices what handlers change in the training data. Checkpoints keep the numbers and strings among that.

    Args:
        roots: The dataset or stream, its sampler and its collate function, by the names to call them.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots = roots
        self._held = self._search()
        self._values: dict[str, dict[Any, Any]] = {}  # by the owner's path, and the attribute or key
        self._lost: list[str] = []  # the paths of the other changes

    @contextmanager
    def watching(self, on_change: Callable[[], None]) -> Iterator[None]:
        before = [_look_at(held.value) for held in self._held]
        yield
        changed = False
        for held, (earlier, mark) in zip(self._held, before, strict=True):
            now, new_mark = _look_at(held.value)
            keys = [key for key, value in now.items() if not is_same(earlier.get(key, _MISSING), value)]
            for key in keys:
                self._note(held, key, now[key])
            if new_mark != mark:
                self._lose(held.path)
            changed = changed or bool(keys) or new_mark != mark
        if changed:
            self._held = self._search()
            on_change()

    def state_dict(self) -> dict[str, Any]:
        values = [(path, key, value) for path, own in self._values.items() for key, value in own.items()]
        return {"values": values, "lost": list(self._lost)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        owners = {held.path: held for held in self._held}
        for path in state["lost"]:
            self._lose(path)
        for path, key, value in state["values"]:
            if path not in owners:
                self._lose(path)
                continue
            owner = owners[path].value
            if isinstance(owner, dict):
                owner[key] = value
            else:
                setattr(owner, key, value)
            self._note(owners[path], key, value)

    def _search(self) -> list[Held]:
        return [held for name, root in self._roots.items() for held in contents(root, name)]

    def _note(self, held: Held, key: Any, value: Any) -> None:
        if type(value) in PLAIN and not isinstance(held.value, list | tuple | FunctionType):
            self._values.setdefault(held.path, {})[key] = value
        else:
            self._values.get(held.path, {}).pop(key, None)
            self._lose(held.path if isinstance(held.value, list) else path_of(held, key))

    def _lose(self, path: str) -> None:
        if not self._lost:
            self._lost.append(path)
            console.warn(
                f"A handler has changed {path} between epochs, and a resume does not bring that back. "
                "Make the change in a set_epoch(epoch) method of the dataset, which a resume calls too."
            )


def _look_at(value: Any) -> tuple[dict[Any, Any], int | None]:
    """Its members, and a number that changes with what they leave out."""
    if isinstance(value, np.ndarray) or (type(value) is torch.Tensor and value.is_cpu):
        is_dense = isinstance(value, np.ndarray) or (value.layout == torch.strided and not value.is_nested)
        return {}, digest_of([{"": thinned(value)}]) if is_dense and not isinstance(value, np.memmap) else None
    return members(value), len(value) if isinstance(value, list | set) else None
