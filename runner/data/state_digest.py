"""A digest of all that an object holds and does, to tell whether work that was begun with it can go on."""

import enum
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.data.contents import PLAIN, library_of, members

_DEEPEST = 100
_LONGEST_PATH = 4096
_VALUES = (*PLAIN, bytes, range, slice, complex, enum.Enum, re.Pattern, np.generic, torch.dtype)
_OF_ANY_MODULE = frozenset(vars(nn.Module())) - {"_modules"}  # weights, hooks and the mode


def state_digest(root: Any, stand_in: Callable[[Any], Any]) -> str:
    """Digest an object's values, arrays and code at any depth, and the sizes and times of the files that it names.

    It calls none of the object's code, and leaves out a module's weights.

    Args:
        root: Such as a dataset, a collate function or a task.
        stand_in: Returns what to digest in place of an object: itself, or what tells more about it.
    """
    digest = hashlib.sha256()
    seen: dict[int, Any] = {}  # it holds the objects, so that no other gets the same id

    def add(value: Any, depth: int) -> None:
        if isinstance(value, str | os.PathLike):
            digest.update(repr((os.fspath(value), _stamp(value))).encode())
        elif isinstance(value, _VALUES):
            digest.update(repr(value).encode() + b",")
        elif depth < _DEEPEST and id(value) not in seen:
            seen[id(value)] = value
            value = stand_in(value)
            digest.update(type(value).__name__.encode() + b"(")
            if isinstance(value, np.ndarray) and not (value.dtype.hasobject or isinstance(value, np.memmap)):
                digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            for part in _parts(value):
                add(part, depth + 1)
            digest.update(b")")

    add(root, 0)
    return digest.hexdigest()[:32]


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from (key, item)
    elif isinstance(value, set | frozenset):
        yield from sorted((item for item in value if isinstance(item, PLAIN)), key=repr)
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield from _array_parts(value)
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, FunctionType):
        yield from (value.__qualname__, value.__code__, value.__defaults__, value.__kwdefaults__, members(value))
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, nn.Module):
        yield {name: item for name, item in members(value).items() if name not in _OF_ANY_MODULE}
    elif library_of(value) == "pandas" and hasattr(value, "to_csv"):
        yield value.to_csv()
    elif isinstance(value, ModuleType):
        yield value.__name__
    else:
        if callable(value):
            yield getattr(value, "__qualname__", None)
        yield members(value)


def _array_parts(array: Any) -> Iterator[Any]:
    yield str(array.dtype)
    if isinstance(array, np.memmap):
        yield from (array.shape, array.filename, array.offset)
    elif isinstance(array, np.ndarray):
        yield array.shape
        if array.dtype.hasobject:
            yield array.tolist()
    elif type(array) is torch.Tensor and array.layout == torch.strided and not (array.is_meta or array.is_nested):
        yield tuple(array.shape)
        yield array.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _stamp(name: str | os.PathLike[str]) -> tuple[int, ...]:
    """The size and the times of the file with this name, if there is one."""
    if len(os.fspath(name)) < _LONGEST_PATH:
        with suppress(OSError, ValueError):
            status = os.stat(name)  # noqa: PTH116
            if stat.S_ISREG(status.st_mode):
                return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()
