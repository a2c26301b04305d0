"""The objects that a dataset holds: its attributes at any depth, and the variables that its own code names."""

import functools
import itertools
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, Subset

PLAIN = (bool, int, float, str, type(None))
_MOST_OBJECTS = 5000
_MOST_ITEMS = 16  # of a container of data


class Held(NamedTuple):
    """An object, and the way to it."""

    path: str  # such as data.train.transform.steps[0]
    value: Any
    in_callable: bool  # whether the way leads through something like a transform


def contents(root: Any, name: str) -> Iterator[Held]:
    """Each object that can be reached from `root`, once, and the nearest first. It calls none of their code."""
    queue, seen = deque([Held(name, root, False)]), {id(root): root}
    while queue:
        yield (held := queue.popleft())
        owner = held.value
        is_transform = callable(owner) and not isinstance(owner, type | FunctionType | MethodType | Dataset)
        for key, value in members(owner).items():
            if not isinstance(value, (*PLAIN, ModuleType)) and id(value) not in seen and len(seen) < _MOST_OBJECTS:
                seen[id(value)] = value
                queue.append(Held(path_of(held, key), value, held.in_callable or is_transform))


def path_of(held: Held, key: Any) -> str:
    """The path of one of its members."""
    return f"{held.path}[{key!r}]" if isinstance(held.value, list | tuple | dict) else f"{held.path}.{key}"


def members(value: Any) -> dict[Any, Any]:
    """What an object holds directly, by name or index. Of a long container of data, only some items."""
    kind = type(value)
    if issubclass(kind, list | tuple):
        is_code = value and (callable(value[0]) or isinstance(value[0], Dataset))
        stride = 1 if is_code else len(value) // _MOST_ITEMS + 1
        return {index: value[index] for index in range(0, len(value), stride)}
    if issubclass(kind, dict):
        return {key: item for key, item in itertools.islice(value.items(), 4 * _MOST_ITEMS) if isinstance(key, PLAIN)}
    if kind is FunctionType:
        return _variables(value)
    if kind is MethodType:
        return {"__self__": value.__self__, "__func__": value.__func__}
    if kind is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if issubclass(kind, type):
        own = [vars(each) for each in reversed(value.__mro__) if _is_users(each.__module__)]
        return {key: item for each in own for key, item in each.items() if key[:2] != "__" or key in _READERS}
    if library_of(value) in _OPAQUE:
        return {}
    found = dict(getattr(value, "__dict__", ()))
    if _is_users(kind.__module__):
        for slot in getattr(kind, "__slots__", ()):
            with suppress(AttributeError):
                found[slot] = getattr(value, slot)
        found["__class__"] = kind
    return found


_READERS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")
_OPAQUE = sys.stdlib_module_names - {"types", "argparse", "__main__"}  # a logger leads to all other loggers


def _variables(function: FunctionType) -> dict[str, Any]:
    code, found = function.__code__, {}
    if _is_users(function.__module__):
        found = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return found


@functools.cache
def _is_users(module: str | None) -> bool:
    root = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return root == "__main__" or not (root in sys.stdlib_module_names or root == "runner" or "-packages" in file)


def library_of(value: Any) -> str:
    """The top-level package of a function, or of an object's class."""
    return str((value if type(value) is FunctionType else type(value)).__module__).partition(".")[0]


def wrapped(data: Any) -> list[Any]:
    """`data`, and the datasets in it if it is one of torch's wrappers. Each comes once."""
    inner: Any = []
    if isinstance(data, Subset | DataLoader):
        inner = [data.dataset]
    elif isinstance(data, ConcatDataset | ChainDataset) and isinstance(data.datasets, list | tuple):
        inner = data.datasets
    return list({id(each): each for each in [data, *(deeper for part in inner for deeper in wrapped(part))]}.values())


def is_same(earlier: Any, now: Any) -> bool:
    """Whether they are one object, or equal plain values of one type."""
    return earlier is now or (type(now) in PLAIN and type(earlier) is type(now) and earlier == now)
