"""A digest of all that an object holds and does, to tell whether work that was begun with it can go on.

`contents.members` says what an object holds. Unlike `contents`, which takes only some items of a long container, this
walk reads every item and every element of an array.
"""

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
from numpy.typing import NDArray
from torch import nn

from runner.data.contents import PLAIN, library_of, members
from runner.data.nested import is_dense

_MOST_DEPTH = 100
_LONGEST_PATH = 4096
_CHUNK_ELEMENTS = 2**22  # of an array, copied at a time
_DESCRIBED_BY_REPR = (*PLAIN, bytes, bytearray, range, slice, complex, enum.Enum, re.Pattern, np.generic, torch.dtype)
_ATTRIBUTES_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_modules"}  # weights, hooks and the mode


def state_digest(root: Any, stand_in: Callable[[Any], Any]) -> str:
    """Digest an object's values, arrays and code at any depth, and the sizes and times of the files that it names.

    It calls none of the object's code, and leaves out a module's weights.

    Args:
        root: Such as a dataset, a collate function or a task.
        stand_in: Returns what to digest in place of an object: itself, or what tells more about it.
    """
    digests: dict[int, bytes] = {}  # by the object's id
    kept_alive = []  # so that no other object gets the same id

    def describe(value: Any, depth: int) -> bytes:
        if isinstance(value, str | os.PathLike):
            return repr((os.fspath(value), _file_stamp(value))).encode()
        if isinstance(value, _DESCRIBED_BY_REPR):
            return repr(value).encode() + b","
        if id(value) in digests:
            return digests[id(value)]

        kept_alive.append(value)
        digests[id(value)] = b"..."  # what a cycle back to this object finds
        subject = stand_in(value)
        digest = hashlib.sha256(type(subject).__name__.encode())
        if depth < _MOST_DEPTH:
            for part in _parts_of(subject):
                digest.update(describe(part, depth + 1))
        digests[id(value)] = digest.digest()
        return digests[id(value)]

    return hashlib.sha256(describe(root, depth=0)).hexdigest()[:32]


def _parts_of(value: Any) -> Iterator[Any]:
    """Yield the objects that together describe `value`."""
    if isinstance(value, list | tuple | deque):
        yield from value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield item
    elif isinstance(value, set | frozenset):
        plain_items = [item for item in value if isinstance(item, PLAIN)]
        yield from sorted(plain_items, key=repr)
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield from _parts_of_array(value)
    elif isinstance(value, CodeType):
        yield value.co_code
        yield value.co_consts
        yield value.co_names
    elif isinstance(value, FunctionType):
        yield value.__qualname__
        yield value.__code__
        yield value.__defaults__
        yield value.__kwdefaults__
        yield members(value)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, nn.Module):
        yield {name: item for name, item in members(value).items() if name not in _ATTRIBUTES_OF_EVERY_MODULE}
    elif library_of(value) == "pandas" and hasattr(value, "to_csv"):
        yield value.to_csv()
    elif isinstance(value, io.IOBase):
        yield getattr(value, "name", None)
    elif isinstance(value, Iterator) and not members(value):
        # What it will give cannot be seen, so it equals nothing.
        yield secrets.token_bytes(16)
    elif isinstance(value, ModuleType):
        yield value.__name__
    else:
        if callable(value):
            yield getattr(value, "__qualname__", None)
        yield members(value)


def _parts_of_array(array: Any) -> Iterator[Any]:
    """Yield an array's type, its shape and a digest of each chunk, but nothing for a parameter or a special tensor."""
    if isinstance(array, torch.Tensor):
        is_readable = is_dense(array) and not array.is_meta and not array.is_quantized
        if type(array) is not torch.Tensor or not is_readable:
            return

    yield str(array.dtype)
    yield tuple(array.shape)
    if isinstance(array, np.memmap) and array.filename:
        yield array.filename
        array = array.flat[:_CHUNK_ELEMENTS]  # which tells one part of the file from another
    if array.ndim == 0:
        array = array.reshape(1)

    row_elements = max(1, math.prod(array.shape[1:]))
    chunk_rows = max(1, _CHUNK_ELEMENTS // row_elements)
    for start in range(0, len(array), chunk_rows):
        chunk = array[start : start + chunk_rows]
        if isinstance(chunk, torch.Tensor):
            chunk = _bytes_of(chunk)
        if chunk.dtype.hasobject:
            yield chunk.tolist()
        else:
            yield hashlib.sha256(chunk.tobytes()).digest()


def _bytes_of(tensor: torch.Tensor) -> NDArray[np.uint8]:
    """Return a tensor's elements as bytes on the host, also those of a type that NumPy lacks."""
    contiguous = torch.empty(tensor.numel(), dtype=tensor.dtype)
    contiguous.copy_(tensor.detach().flatten())
    return contiguous.view(torch.uint8).numpy()


def _file_stamp(name: str | os.PathLike[str]) -> tuple[int, ...]:
    """Return the size and the times of the file with this name, or nothing if there is no such file."""
    if len(os.fspath(name)) < _LONGEST_PATH:
        with suppress(OSError, ValueError):
            status = os.stat(name)  # noqa: PTH116
            if stat.S_ISREG(status.st_mode):
                return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()
