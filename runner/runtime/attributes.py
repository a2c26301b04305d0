"""The state that a user's objects keep in plain attributes, and so outside any `state_dict`.

A place is the path to an attribute: the name of a root object, and then attribute names. The search goes on through
the helper objects that a root holds, such as an annealer or a running mean.
"""

import copy
import functools
import itertools
import math
import random
import sys
import zlib
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from runner.runtime.redaction import is_secret_name
from runner.runtime.torch_internals import registries, unsaved_buffers, version_of

Place = tuple[str, ...]
SCALARS = (bool, int, float, str, bytes, type(None))
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

_SEQUENCES = (list, tuple, deque, set, frozenset, torch.Size)
_MAPPINGS = (dict, OrderedDict, Counter)
_MODULES_OWN = frozenset(vars(nn.Module()))  # its registries, hooks and mode
_DEEPSPEEDS_OWN = (
    "ds_",
    "applied_pre_backward",
    "pre_bwd_fn",
    "post_bwd_fn",
    "_original_parameters",
    "_external_params",
)
_NO_HELPERS = (nn.Module, Tensor, torch.optim.Optimizer, Dataset, DataLoader, type, Enum)
_MOST_HELPERS_IN_CONTAINER = 16
_MOST_COMPARED_ITEMS = 4096  # of a container
_DEEPEST_PLACE = 4
_DEEPEST_VALUE = 8
_MOST_COPIED_ELEMENTS = 2**20  # of a tensor that a snapshot can put back after a change in place
_MOST_TRANSIENT_ELEMENTS = 2**12  # a larger tensor that is part of a graph is an activation, and no state


class Change(NamedTuple):
    """An attribute's new value. The fields and their order are part of the checkpoint format."""

    place: Place
    value: Any
    how: str  # "assigned", "in place", "buffer" for one that is not persistent, or "generator" for such a one's state


class Slot(NamedTuple):
    """Where an attribute is kept."""

    owner: Any
    holder: dict[str, Any]  # the owner's `__dict__`, or a module's dict of buffers
    key: str


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's own `__dict__`, or else an empty dict. Unlike `getattr`, it calls none of its code."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


@functools.cache
def is_users_code(module_name: str | None) -> bool:
    """Return whether a module is the user's own, and not part of Python, Lockstep or an installed library."""
    name = module_name or ""
    package = name.partition(".")[0]
    if package == "__main__":
        return True
    if package in sys.stdlib_module_names or package == "runner":
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return "-packages" not in file  # site-packages or dist-packages


def is_storable(value: Any, depth: int = 0) -> bool:
    """Return whether a value would come back from a checkpoint as what it is."""
    kind = type(value)
    if kind in SCALARS or issubclass(kind, np.number | np.bool_):
        return not issubclass(kind, np.complexfloating)
    if kind is Tensor:
        is_dense = value.layout == torch.strided and not (value.is_nested or value.is_meta or value.is_quantized)
        is_activation = value.requires_grad and value.numel() > _MOST_TRANSIENT_ELEMENTS
        return is_dense and not is_activation and value.dtype != torch.complex128
    if kind is np.ndarray:
        return bool(value.dtype.kind in "biuf")
    if depth >= _DEEPEST_VALUE:
        return False
    if kind in _SEQUENCES:
        return all(is_storable(item, depth + 1) for item in value)
    if kind in _MAPPINGS or (kind is defaultdict and depth == 0):
        return all(is_storable(item, depth + 1) for item in value.items())
    return False


class Attributes:
    """Reads and writes the plain attributes of some objects. A module's buffers that are not persistent count too.

    Args:
        roots: Returns the objects by name. Modules that they hold are not looked into, unless they are roots too.
    """

    def __init__(self, roots: Callable[[], Mapping[str, Any]]) -> None:
        self._roots = roots

    def values(self) -> dict[Place, Any]:
        """Return each attribute's value."""
        return {place: slot.holder[slot.key] for place, slot in self.slots().items()}

    def assign(self, values: Mapping[Place, Any]) -> None:
        """Put these values in the places of attributes that are there."""
        for place, slot in self.slots().items():
            if place in values:
                slot.holder[slot.key] = values[place]

    def stamps(self) -> dict[Place, "Stamp"]:
        """Return what `changes_since` compares with."""
        return {place: Stamp(value, content_of(value)) for place, value in self.values().items()}

    def changed_since(self, stamps: Mapping[Place, "Stamp"]) -> list[Place]:
        """Return the places that hold other content, or that are new."""
        now = self.stamps()
        return [place for place, stamp in now.items() if place not in stamps or stamps[place].content != stamp.content]

    def changes_since(
        self,
        stamps: Mapping[Place, "Stamp"],
        also: Iterable[Place] = (),
        read: Callable[[Slot], tuple[Any, Any]] | None = None,
    ) -> list[Change]:
        """Return the changes that a checkpoint can hold, with the values at the places in `also` among them.

        For the changes up to an earlier moment, `read` gives the object that a slot held then and a copy of it.
        """
        always = set(also)
        changes = []
        set_up_owners = set()
        for place, slot in self.slots().items():
            try:
                held, value = read(slot) if read else (slot.holder[slot.key], slot.holder[slot.key])
            except KeyError:  # it has appeared since
                continue
            before = stamps.get(place)
            if before and place not in always and before.content == content_of(value):
                continue
            if issubclass(type(value), GENERATORS):
                changes.append(Change(place, _generator_state(value), "generator"))
            elif not is_storable(value):
                if (before is None or before.value is None) and not _is_result(value):
                    set_up_owners.add(place[:-1])
            elif not is_secret_name(slot.key) or not isinstance(value, str | bytes):
                changes.append(Change(place, value, _how_changed(slot, held, before)))

        # An object that has given itself something which cannot be stored must not be told that it has done so.
        return [change for change in changes if not (change.place[:-1] in set_up_owners and type(change.value) is bool)]

    def apply(self, changes: Iterable[Change]) -> None:
        """Make these changes, as far as the objects that they are about are there."""
        owners = self.owners()
        for place, value, how in changes:
            if place[:-1] not in owners:
                continue
            owner = owners[place[:-1]]
            key = place[-1]
            present = attributes_of(owner).get(key)
            if how == "generator":
                if isinstance(present, GENERATORS):
                    _set_generator_state(present, value)
            elif how == "buffer":
                owner.register_buffer(key, value, persistent=False)
            elif how != "in place" or not overwrite(present, value):
                attributes_of(owner)[key] = _as_kind_of(present, value)

    def snapshot(self) -> "Snapshot":
        """Return a copy of the attributes as they are now."""
        return Snapshot(self.slots)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo, at the end of a `with` block, what it did to the attributes."""
        before = self.snapshot()
        try:
            yield
        finally:
            before.restore()

    def holders(self) -> list[dict[str, Any]]:
        """Return the `__dict__` of each root and helper."""
        return [attributes_of(owner) for owner in self.owners().values()]

    def owners(self) -> dict[Place, Any]:
        """Return the roots and the helper objects within them, each once."""
        owners: dict[Place, Any] = {(name,): root for name, root in self._roots().items()}
        seen = {id(owner) for owner in owners.values()}
        pending = deque(owners.items())
        while pending:
            place, owner = pending.popleft()
            if len(place) == _DEEPEST_PLACE:
                continue
            for key, value in _held_objects(owner):
                if id(value) not in seen and _is_helper(value, owner):
                    seen.add(id(value))
                    owners[*place, key] = value
                    pending.append(((*place, key), value))
        return owners

    def slots(self) -> dict[Place, Slot]:
        """Return where each attribute is kept."""
        slots = {}
        for place, owner in self.owners().items():
            attributes = attributes_of(owner)
            for key, _ in _plain_items(owner):
                slots[*place, key] = Slot(owner, attributes, key)
            if isinstance(owner, nn.Module):
                _, buffers, _ = registries(owner)
                for key in sorted(unsaved_buffers(owner)):
                    slots[*place, key] = Slot(owner, buffers, key)
        return slots


class Stamp(NamedTuple):
    """An attribute's value, and what its content was."""

    value: Any
    content: Any


class Snapshot:
    """The attributes at one moment. It holds containers' items, and copies of all but the large tensors."""

    def __init__(self, find_slots: Callable[[], dict[Place, Slot]]) -> None:
        self._find_slots = find_slots
        self._kept = {}
        for place, slot in find_slots().items():
            value = slot.holder[slot.key]
            self._kept[place] = (slot, value, _shallow_copy(value))

    def restore(self) -> None:
        """Give each attribute its value back. Those that have appeared since are removed."""
        for place, slot in self._find_slots().items():
            value = slot.holder[slot.key]
            if place not in self._kept and is_storable(value) and slot.holder is attributes_of(slot.owner):
                del slot.holder[slot.key]
        for slot, value, content in self._kept.values():
            slot.holder[slot.key] = value
            if content is not None and not issubclass(type(value), GENERATORS):
                overwrite(value, content)
        self.restore_generators()

    def restore_generators(self) -> None:
        """Give only the random number generators their states back."""
        for _, value, content in self._kept.values():
            if content is not None and issubclass(type(value), GENERATORS):
                _set_generator_state(value, content)


def _plain_items(owner: Any) -> list[tuple[str, Any]]:
    attributes = attributes_of(owner)
    if not isinstance(owner, nn.Module):
        return [(key, value) for key, value in attributes.items() if isinstance(key, str)]
    parameters, _, _ = registries(owner)
    items = []
    for key in attributes.keys() - _MODULES_OWN:
        # Pruning and the older weight and spectral norms compute such a weight anew in each call.
        is_derived = f"{key}_orig" in parameters or f"{key}_v" in parameters
        if not is_derived and not key.startswith(_DEEPSPEEDS_OWN):
            items.append((key, attributes[key]))
    return sorted(items, key=lambda item: item[0])


def _held_objects(owner: Any) -> Iterator[tuple[str, Any]]:
    """Yield an object's attributes that may be helpers, and the items of its short lists and dicts."""
    for key, value in _plain_items(owner):
        kind = type(value)
        if kind in (list, tuple, dict):
            if len(value) <= _MOST_HELPERS_IN_CONTAINER:
                for index, item in value.items() if kind is dict else enumerate(value):
                    yield f"{key}[{index}]", item
        elif kind not in SCALARS:
            yield key, value


def _is_helper(value: Any, owner: Any) -> bool:
    """Return whether a value's attributes count as its owner's: it has state, or is of the same code."""
    kind = type(value)
    if issubclass(kind, _NO_HELPERS) or not kind.__dictoffset__:
        return False
    package = _package_of(kind)
    if issubclass(kind, SimpleNamespace | Namespace) or (hasattr(kind, "state_dict") and package != "runner"):
        return True
    return is_users_code(kind.__module__) or (
        package == _package_of(type(owner)) and package not in ("torch", "runner")
    )


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_result(value: Any) -> bool:
    """Return whether a value that cannot be stored looks like something that each forward call makes anew."""
    return isinstance(value, Tensor | torch.distributions.Distribution | list | tuple | dict)


def _how_changed(slot: Slot, value: Any, before: Stamp | None) -> str:
    if slot.holder is not attributes_of(slot.owner):
        return "buffer"
    if before and before.value is value and type(value) not in SCALARS:
        return "in place"
    return "assigned"


def content_of(value: Any, depth: int = 0) -> Any:
    """Return something that is equal for equal content. An object that cannot be stored stands for itself."""
    kind = type(value)
    if kind in SCALARS or issubclass(kind, np.generic):
        return kind, repr(value)
    if kind in (Tensor, np.ndarray) and is_storable(value):
        return _array_content(value)
    if issubclass(type(value), GENERATORS):
        return content_of(_generator_state(value))
    if depth < _DEEPEST_VALUE and kind in (*_SEQUENCES, *_MAPPINGS, defaultdict):
        items = value.items() if isinstance(value, dict) else value
        some = itertools.islice(items, 0, None, len(value) // _MOST_COMPARED_ITEMS + 1)
        return len(value), [content_of(item, depth + 1) for item in some]
    return id(value)


def _array_content(array: Any) -> tuple[Any, ...]:
    """Return an array's shape and checksum. Of a large one, the checksum covers evenly spaced elements."""
    stride = math.prod(array.shape) // _MOST_COPIED_ELEMENTS + 1
    if isinstance(array, np.ndarray):
        return array.shape, zlib.crc32(array.reshape(-1)[::stride].tobytes())
    some = array.detach().reshape(-1)[::stride]
    on_host = torch.empty(len(some), dtype=some.dtype).copy_(some)
    writes = version_of(array) if stride > 1 else 0
    return array.shape, array.dtype, writes, zlib.crc32(on_host.view(torch.uint8).numpy().data)


def _shallow_copy(value: Any) -> Any:
    """Return what `overwrite` needs to undo a change in place, or None if there can be none or it is too large."""
    kind = type(value)
    if kind in (list, deque, set, defaultdict, *_MAPPINGS):
        return copy.copy(value)
    if kind is Tensor and not value.requires_grad and is_storable(value) and value.numel() <= _MOST_COPIED_ELEMENTS:
        return value.clone()
    if kind is np.ndarray and value.size <= _MOST_COPIED_ELEMENTS:
        return value.copy()
    if issubclass(type(value), GENERATORS):
        return _generator_state(value)
    return None


def overwrite(target: Any, content: Any) -> bool:
    """Give a container or an array this content in place, for all who hold it. Return whether that worked."""
    if isinstance(target, list | deque) and isinstance(content, list | deque):
        target.clear()
        target.extend(content)
        return True
    if isinstance(target, dict | set) and isinstance(content, dict | set):
        target.clear()
        target.update(content)
        return True
    if isinstance(target, Tensor | np.ndarray) and type(content) is type(target) and target.shape == content.shape:
        with suppress(RuntimeError, ValueError):  # it is read-only, or a view that repeats its elements
            if isinstance(target, Tensor):
                target.data.copy_(torch.as_tensor(content))
            else:
                target[...] = content
            return True
    return False


def _as_kind_of(present: Any, value: Any) -> Any:
    """Return a stored dict as a `defaultdict`, if it takes the place of one. A checkpoint holds no functions."""
    if isinstance(present, defaultdict) and isinstance(value, dict):
        return defaultdict(present.default_factory, value)
    return value


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif not isinstance(generator, torch.Generator) or len(state) == len(generator.get_state()):  # not another device's
        generator.set_state(state)
