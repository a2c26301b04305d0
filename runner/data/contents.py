"""Searches a user's dataset for the objects that it holds, such as transforms and random number generators.

The search follows attributes at any depth, and the variables that the dataset's functions name.

A path such as `data.train.transform.steps[0]` seeds the generator that it leads to, and checkpoints store such paths.
So which objects are found, in which order and by which path, is part of the checkpoint format.
"""

import functools
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, Subset

from runner.runtime.attributes import attributes_of, is_users_code

PLAIN = (bool, int, float, str, type(None))

_MOST_OBJECTS = 5000
_MOST_LIST_ITEMS = 16
_MOST_DICT_ITEMS = 64
_NOT_FOLLOWED = (*PLAIN, ModuleType)
# Of a class's special methods, only these run when samples are read.
_READING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")
# Objects of these packages are not looked into. A logger, for one, leads to all other loggers.
_OPAQUE_PACKAGES = sys.stdlib_module_names - {"types", "argparse", "__main__"}


class Held(NamedTuple):
    """An object that `contents` has found, and the way to it."""

    path: str  # such as data.train.transform.steps[0]
    value: Any
    in_transform: bool  # whether the way leads through a callable object, such as a transform


def contents(root: Any, name: str) -> Iterator[Held]:
    """Yield `root` and each object that can be reached from it, once, and the nearest first.

    None of their code is called. Plain values and Python modules are left out. Every path starts with `name`.
    """
    queue = deque([Held(name, root, in_transform=False)])
    seen = {id(root): root}  # it holds the objects, so that no other gets the same id
    while queue:
        held = queue.popleft()
        yield held

        in_transform = held.in_transform or _is_transform(held.value)
        for key, member in members(held.value).items():
            if issubclass(type(member), _NOT_FOLLOWED) or id(member) in seen or len(seen) >= _MOST_OBJECTS:
                continue
            seen[id(member)] = member
            queue.append(Held(path_of(held, key), member, in_transform))


def _is_transform(value: Any) -> bool:
    return callable(value) and not issubclass(type(value), type | FunctionType | MethodType | Dataset)


def path_of(owner: Held, key: Any) -> str:
    """Return the path of the member that `owner` has under this name, key or index."""
    if issubclass(type(owner.value), list | tuple | dict):
        return f"{owner.path}[{key!r}]"
    return f"{owner.path}.{key}"


def members(value: Any) -> dict[Any, Any]:
    """Return what an object holds directly, by name, key or index. Of a long container of data, only some items."""
    kind = type(value)
    if issubclass(kind, list | tuple):
        return _list_members(value)
    if issubclass(kind, dict):
        first_items = itertools.islice(value.items(), _MOST_DICT_ITEMS)
        return {key: item for key, item in first_items if isinstance(key, PLAIN)}
    if kind is FunctionType:
        return _function_members(value)
    if kind is MethodType:
        return {"__self__": value.__self__, "__func__": value.__func__}
    if kind is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if issubclass(kind, type):
        return _class_members(value)
    return _instance_members(value)


def _list_members(items: list[Any] | tuple[Any, ...]) -> dict[int, Any]:
    """Return all of a list of transforms or datasets, and evenly spaced items of any other list."""
    if items and (callable(items[0]) or issubclass(type(items[0]), Dataset)):
        stride = 1
    else:
        stride = len(items) // _MOST_LIST_ITEMS + 1
    return {index: items[index] for index in range(0, len(items), stride)}


def _function_members(function: FunctionType) -> dict[str, Any]:
    """Return the variables in a function's closure and, if it is the user's, the global ones that it names."""
    code = function.__code__
    variables = {}
    if is_users_code(function.__module__):
        for name in code.co_names:
            if name in function.__globals__:
                variables[name] = function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            variables[name] = cell.cell_contents
    return variables


def _class_members(kind: type) -> dict[str, Any]:
    """Return the methods and attributes that the user's code has given a class or its bases."""
    attributes = {}
    for base in reversed(kind.__mro__):
        if not is_users_code(base.__module__):
            continue
        for name, attribute in vars(base).items():
            if not name.startswith("__") or name in _READING_METHODS:
                attributes[name] = attribute
    return attributes


def _instance_members(value: Any) -> dict[str, Any]:
    """Return an object's attributes and, if its class is the user's, also its slots and that class."""
    if library_of(value) in _OPAQUE_PACKAGES:
        return {}
    kind = type(value)
    attributes = dict(attributes_of(value))
    if is_users_code(kind.__module__):
        for slot in _slots_of(kind):
            with suppress(AttributeError):  # not yet assigned
                attributes[slot] = object.__getattribute__(value, slot)
        attributes["__class__"] = kind
    return attributes


def _slots_of(kind: type) -> Iterable[str]:
    slots: Iterable[str] = getattr(kind, "__slots__", ())
    return [slots] if isinstance(slots, str) else slots


def library_of(value: Any) -> str:
    """Return the top-level package of a function, or of an object's class."""
    definition = value if type(value) is FunctionType else type(value)
    return str(definition.__module__).partition(".")[0]


def wrapped(data: Any) -> list[Any]:
    """Return `data`, followed by the datasets in it at any depth if it is one of torch's wrappers. Each comes once."""
    parts: Any = []
    if isinstance(data, Subset | DataLoader):
        parts = [data.dataset]
    elif isinstance(data, ConcatDataset | ChainDataset) and isinstance(data.datasets, list | tuple):
        parts = data.datasets

    by_id = {id(data): data}
    for part in parts:
        for dataset in wrapped(part):
            by_id[id(dataset)] = dataset
    return list(by_id.values())


def is_same(earlier: Any, now: Any) -> bool:
    """Return whether two values are one object, or equal plain values of one type."""
    if earlier is now:
        return True
    return type(now) in PLAIN and type(earlier) is type(now) and earlier == now
