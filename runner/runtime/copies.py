"""Copies of small state that are cheap enough to take in every step. What is too large to copy is watched instead."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.runtime.attributes import GENERATORS, SCALARS, Attributes, Slot
from runner.runtime.torch_internals import version_of

_SCALARS = frozenset(SCALARS)
_CONTAINERS = (dict, list, tuple, deque, set)
_MOST_ITEMS = 2**12  # of a container that is copied
_MOST_ELEMENTS = 2**16  # of a tensor or an array that is copied
_DEEPEST = 8
_SAMPLED_ELEMENTS = 8
_MOST_COPIES_BETWEEN_SEARCHES = 256

Deferred = Callable[[], Any]  # returns a state as it was when this function was made


class Copier:
    """Copies values as they are at one moment, and can tell later whether those that it left uncopied have changed.

    Args:
        earlier: The copier before it. A large container is read once, and from then on may only grow.
    """

    def __init__(self, earlier: "Copier | None" = None) -> None:
        self._checks: list[Callable[[], bool]] = []
        self._read_earlier = earlier.read if earlier else {}
        self.read: dict[int, tuple[Any, int, int]] = {}  # by its id: a large container, its length and its digest

    def is_intact(self) -> bool:
        """Return whether the large values still look as they did."""
        return all(check() for check in self._checks)

    def state_of(self, part: Any) -> Deferred:
        """Return a function that gives `part.state_dict()` as it is now.

        A part for which that would be slow, or would wait for the device, has a method `defer_state(copier)`.
        """
        if hasattr(type(part), "defer_state"):
            deferred: Deferred = part.defer_state(self)
            return deferred
        state = self.copy(part.state_dict())
        return lambda: state

    def copy(self, value: Any, depth: int = 0) -> Any:
        """Return a copy of nested containers, tensors, arrays and random number generators. Other objects stay."""
        if type(value) in _SCALARS:
            return value
        if isinstance(value, Tensor):
            return self._copy_tensor(value)
        if isinstance(value, _CONTAINERS) and depth < _DEEPEST:
            return self._copy_container(value, depth + 1)
        if isinstance(value, np.ndarray):
            return self._copy_array(value)
        if isinstance(value, GENERATORS):
            return copy.deepcopy(value)
        return value

    def _copy_container(self, container: Any, depth: int) -> Any:
        if len(container) > _MOST_ITEMS:
            self._watch(container)
            return container
        if isinstance(container, dict):
            result = copy.copy(container)
            for key, item in container.items():
                if type(item) not in _SCALARS:
                    result[key] = self.copy(item, depth)
            return result
        items = [self.copy(item, depth) for item in container]
        if isinstance(container, deque):
            return deque(items, container.maxlen)
        if hasattr(container, "_fields"):
            return type(container)(*items)
        return type(container)(items) if type(container) in _CONTAINERS else container

    def _watch(self, container: Any) -> None:
        length = len(container)
        read = self._read_earlier.get(id(container)) or (container, length, _digest(container, length))
        self.read[id(container)] = _, count, digest = read
        self._checks.append(lambda: len(container) == length and _digest(container, count) == digest)

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
            return tensor
        if tensor.numel() <= _MOST_ELEMENTS:
            return tensor.detach().clone()
        version = version_of(tensor)
        sample = sample_of(tensor).clone()
        self._checks.append(lambda: version_of(tensor) == version and has_same_values(sample_of(tensor), sample))
        return tensor

    def _copy_array(self, array: Any) -> Any:
        if array.size <= _MOST_ELEMENTS:
            return array.copy()
        stride = array.size // _MOST_ITEMS
        sample = array.flat[::stride].tobytes()
        self._checks.append(lambda: array.flat[::stride].tobytes() == sample)
        return array


def _digest(container: Any, count: int) -> int:
    """Return a hash of which its first items are, and not of what is in them."""
    items = itertools.islice(container.values() if isinstance(container, dict) else container, count)
    return hash(tuple(item if type(item) in _SCALARS else id(item) for item in items))


def sample_of(tensor: Tensor) -> Tensor:
    """Return a view of a few elements. It shows a change that reaches all of the tensor, even one through `.data`."""
    tensor = tensor.detach()
    while not tensor.is_contiguous():
        tensor = tensor[0]
    middle = tensor.numel() // 2
    return tensor.view(-1)[middle : middle + _SAMPLED_ELEMENTS]


def has_same_values(one: Tensor, other: Tensor) -> bool:
    """Return whether two small tensors are equal, with NaN equal to NaN. It runs no kernel on their device."""
    return one.shape == other.shape and torch.allclose(one.cpu(), other.cpu().to(one.dtype), 0, 0, equal_nan=True)


class AttributeCopies:
    """Copies a task's plain attributes without searching its modules each time. It searches ever more seldom."""

    def __init__(self, attributes: Attributes) -> None:
        self._attributes = attributes
        self._count = 0
        self._holders: list[dict[str, Any]] = []
        self._mutable: list[Slot] = []  # whose values may be changed in place

    def take(self, copier: Copier) -> Callable[[Slot], tuple[Any, Any]]:
        """Return a function that gives the object that a slot holds now, and a copy of it. It raises for a new one."""
        self._count += 1
        if self._count.bit_count() == 1 or self._count % _MOST_COPIES_BETWEEN_SEARCHES == 0:
            self._search()
        holders = self._holders
        holder_copies = list(map(dict.copy, holders))
        contents = {(id(slot.holder), slot.key): copier.copy(slot.holder.get(slot.key)) for slot in self._mutable}
        by_identity: dict[int, dict[str, Any]] = {}

        def read(slot: Slot) -> tuple[Any, Any]:
            if not by_identity:
                by_identity.update(zip(map(id, holders), holder_copies, strict=True))
            value = by_identity.get(id(slot.holder), slot.holder)[slot.key]
            return value, contents.get((id(slot.holder), slot.key), value)

        return read

    def _search(self) -> None:
        slots = self._attributes.slots().values()
        holders = [*self._attributes.holders(), *(slot.holder for slot in slots)]
        self._holders = list({id(holder): holder for holder in holders}.values())
        self._mutable = [slot for slot in slots if _may_change_in_place([slot.holder[slot.key]])]


def _may_change_in_place(values: Iterable[Any]) -> bool:
    for value in values:
        if isinstance(value, tuple):
            if _may_change_in_place(value):
                return True
        elif isinstance(value, (Tensor, np.ndarray, *_CONTAINERS, *GENERATORS)):
            return True
    return False
