"""A digest of all that an object holds and does, to tell whether work that was begun with it can go on."""

import enum
import hashlib
import io
import math
import os
import re
import secrets
import stat
from collections import deque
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
_ELEMENTS = 2**22  # of an array, copied at a time
_VALUES = (*PLAIN, bytes, bytearray, range, slice, complex, enum.Enum, re.Pattern, np.generic, torch.dtype)
_OF_ANY_MODULE = frozenset(vars(nn.Module())) - {"_modules"}  # weights, hooks and the mode


def state_digest(root: Any, stand_in: Callable[[Any], Any]) -> str:
    """Digest an object's values, arrays and code at any depth, and the sizes and times of the files that it names.

    It calls none of the object's code, and leaves out a module's weights.

    Args:
        root: Such as a dataset, a collate function or a task.
        stand_in: Returns what to digest in place of an object: itself, or what tells more about it.
    """
    seen: dict[int, tuple[Any, bytes]] = {}  # it holds the objects, so that no other gets the same id

    def describe(value: Any, depth: int) -> bytes:
        if isinstance(value, str | os.PathLike):
            return repr((os.fspath(value), _stamp(value))).encode()
        if isinstance(value, _VALUES):
            return repr(value).encode() + b","
        if id(value) not in seen:
            seen[id(value)] = value, b"..."  # for a cycle
            digested = stand_in(value)
            digest = hashlib.sha256(type(digested).__name__.encode())
            if depth < _DEEPEST:
                for part in _parts(digested):
                    digest.update(describe(part, depth + 1))
            seen[id(value)] = value, digest.digest()
        return seen[id(value)][1]

    return hashlib.sha256(describe(root, 0)).hexdigest()[:32]


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | deque):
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
    elif isinstance(value, io.IOBase):
        yield getattr(value, "name", None)
    elif isinstance(value, Iterator) and not members(value):  # what it will give cannot be seen, so it equals nothing
        yield secrets.token_bytes(16)
    elif isinstance(value, ModuleType):
        yield value.__name__
    else:
        if callable(value):
            yield getattr(value, "__qualname__", None)
        yield members(value)


def _array_parts(array: Any) -> Iterator[Any]:
    if isinstance(array, torch.Tensor):
        is_dense = array.layout == torch.strided and not (array.is_meta or array.is_nested or array.is_quantized)
        if type(array) is not torch.Tensor or not is_dense:
            return
    yield from (str(array.dtype), tuple(array.shape))
    if isinstance(array, np.memmap) and array.filename:
        yield array.filename
        array = array.flat[:_ELEMENTS]  # which tells one part of the file from another
    if not array.ndim:
        array = array.reshape(1)
    rows = max(1, _ELEMENTS // max(1, math.prod(array.shape[1:])))
    for start in range(0, len(array), rows):
        part = array[start : start + rows]
        if isinstance(part, torch.Tensor):
            part = torch.empty(part.numel(), dtype=part.dtype).copy_(part.detach().flatten()).view(torch.uint8).numpy()
        yield part.tolist() if part.dtype.hasobject else hashlib.sha256(part.tobytes()).digest()


def _stamp(name: str | os.PathLike[str]) -> tuple[int, ...]:
    """The size and the times of the file with this name, if there is one."""
    if len(os.fspath(name)) < _LONGEST_PATH:
        with suppress(OSError, ValueError):
            status = os.stat(name)  # noqa: PTH116
            if stat.S_ISREG(status.st_mode):
                return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()
