"""A digest of what a dataset holds, by which a resume knows other data of the same length."""

import hashlib
import itertools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from runner.data.mixture import Mixture
from runner.runtime.own_files import sampled_digest

_SAMPLED = 16  # items of a list, or files that it names
_ELEMENTS = 2**16  # of an array
_MOST_OBJECTS = 2000
# Objects of these packages are no data, and what they hold differs from launch to launch.
_NOT_DATA = (
    *("argparse", "concurrent", "logging", "multiprocessing", "omegaconf", "threading", "tqdm", "wandb"),
    *("runner.config", "runner.tasks", "runner.trainer"),
)


def fingerprint(data: Any) -> str:
    """A digest of samples of the arrays, lists and files that a dataset holds, wherever those files are.

    Reading samples instead would move the dataset's generators and counters, and use up a stream.
    """
    digest = hashlib.sha256()
    for piece in itertools.islice(_pieces(data, {}, 0), _MOST_OBJECTS):
        digest.update(piece)
    return digest.hexdigest()[:16]


def _pieces(value: Any, seen: dict[int, Any], depth: int) -> Iterator[bytes]:
    if isinstance(value, str | os.PathLike):
        yield _text_or_file(os.fspath(value))
    elif isinstance(value, int | float | bytes | range | np.generic):
        yield repr(value)[:4096].encode()
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield from _array_pieces(value, seen, depth)
    elif depth < 8 and id(value) not in seen and _may_hold_data(value):
        seen[id(value)] = value  # held, so that no later object gets its id
        yield type(value).__name__.encode()
        for item in _parts(value):
            yield from _pieces(item, seen, depth + 1)


def _may_hold_data(value: Any) -> bool:
    if isinstance(value, type | ModuleType | FunctionType):
        return False
    return not any(f"{type(value).__module__}.".startswith(f"{package}.") for package in _NOT_DATA)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, DataLoader):  # the kind of its sampler may follow the process count
        return [value.dataset, getattr(value.sampler, "indices", None), getattr(value.sampler, "weights", None)]
    if isinstance(value, torch.nn.Module):  # a transform, or a model whose weights training changes
        return list(value.children())
    if type(value).__module__ == "datasets.arrow_dataset":  # its own fingerprint may be a random one
        return [len(value), value.with_format("arrow")[_spread(len(value), _SAMPLED)].to_pylist()]
    if isinstance(value, Mixture):  # its weights are compared as part of the config
        return [value.sources]
    if isinstance(value, list | tuple):
        return [len(value), *(value[index] for index in _spread(len(value), _SAMPLED))]
    if isinstance(value, dict):  # its order may be a set's
        keys = sorted(key for key in value if isinstance(key, str | int)) if len(set(map(type, value))) == 1 else []
        return [len(value), *(value[keys[index]] for index in _spread(len(keys), _SAMPLED))]
    if type(value).__module__.startswith("pandas") and hasattr(value, "iloc"):
        return [len(value), value.iloc[_spread(len(value), _SAMPLED)].to_csv().encode()]
    members = sorted(getattr(value, "__dict__", {}).items(), key=lambda member: str(member[0]))
    # A plain number is as likely a counter or a worker count as anything about the content.
    return [item for _, item in members if not isinstance(item, int | float | None)]


def _array_pieces(array: Any, seen: dict[int, Any], depth: int) -> Iterator[bytes]:
    if isinstance(array, torch.Tensor):
        if type(array) not in (torch.Tensor, torch.nn.Parameter) or array.layout != torch.strided or array.is_nested:
            return
        if array.is_meta or array.is_quantized:
            return
    yield repr(tuple(array.shape)).encode()
    # Whole rows where they are small, since each element of a mapped file would be a read of its own.
    while array.ndim > 1 and len(array) and math.prod(array.shape[1:]) > _ELEMENTS // _SAMPLED:
        array = array[len(array) // 2]
    if array.ndim and math.prod(array.shape) > _ELEMENTS:
        rows = _ELEMENTS // _SAMPLED // max(1, math.prod(array.shape[1:]))
        array = array[[start + row for start in _spread(len(array) - rows + 1, _SAMPLED) for row in range(rows)]]
    if isinstance(array, torch.Tensor):
        yield (
            torch.empty(array.shape, dtype=array.dtype)
            .copy_(array.detach())
            .view(-1)
            .view(torch.uint8)
            .numpy()
            .tobytes()
        )
    elif array.dtype.hasobject or array.dtype.kind in "US":
        yield from _pieces(array.ravel().tolist(), seen, depth + 1)
    else:
        yield array.tobytes()


def _spread(length: int, count: int) -> list[int]:
    """Up to `count` positions, evenly from the first to the last."""
    return list(range(length)) if length <= count else [n * (length - 1) // (count - 1) for n in range(count)]


def _text_or_file(text: str | bytes) -> bytes:
    text = os.fsdecode(text)
    with suppress(OSError, ValueError):
        if Path(text).is_file():
            return sampled_digest(Path(text)).encode()
    return b"" if text.startswith("/") else text[:4096].encode(errors="replace")  # a folder may move
