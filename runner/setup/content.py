"""Digests of what a dataset holds, by which a resume knows other data of the same length."""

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
from runner.runtime.redaction import is_secret_name
from runner.setup.handed_in import is_of_layout, is_users_module

_SAMPLED = 16  # items of a list, or files that it names
_MORE_SAMPLED = 4096
_ELEMENTS = 2**16  # of an array
_MOST_OBJECTS = 2000
_MOST_PARTS = 200
_DEEPEST = 12
# Objects of these packages are no data, and what they hold differs from launch to launch.
_NOT_DATA = (
    *("argparse", "concurrent", "logging", "multiprocessing", "omegaconf", "threading", "tqdm", "wandb"),
    *("runner.config", "runner.tasks", "runner.trainer", "runner.setup", "runner.callbacks", "runner.runtime.events"),
)


def digests_by_part(data: Any) -> dict[str, str]:
    """Return a digest for each array, list, file and setting that a dataset holds, by its path from the dataset.

    Two launches compare only the parts that both have. A cache that was empty at first, or a file that was not written
    yet, is then no change.
    """
    return dict(itertools.islice(_digests(data, "", {}, has_settings=True), _MOST_PARTS))


def _digests(value: Any, path: str, seen: dict[int, Any], has_settings: bool) -> Iterator[tuple[str, str]]:
    """Yield the parts of one value. Only the user's own objects have settings: a library's texts may be random."""
    if isinstance(value, str | os.PathLike):
        if os.path.isfile(value):  # noqa: PTH113  # which, unlike a Path's, takes any text
            yield f"{path} (a file)", fingerprint(value)
        elif has_settings:
            yield path, fingerprint(value)
    elif isinstance(value, int | float):
        if has_settings:
            yield path, repr(value)
    elif id(value) not in seen and path.count(".") < _DEEPEST and _may_hold_data(value):
        seen[id(value)] = value
        members = _members(value)
        if members is None:
            if not isinstance(value, list | tuple | dict) or value:
                yield path, fingerprint([value, _more_items(value)])
            return
        if not isinstance(value, list | tuple | dict):
            has_settings = is_users_module(type(value).__module__) or type(value).__module__.startswith("runner.")
        for name, member in members.items():
            if not is_of_layout(name) and not is_secret_name(name):
                yield from _digests(member, f"{path}.{name}", seen, has_settings)


def _members(value: Any) -> dict[str, Any] | None:
    """Return what an object or a short container holds, by name, or None for what is digested as a whole."""
    if isinstance(value, dict):
        return value if 0 < len(value) <= _SAMPLED and all(isinstance(key, str) for key in value) else None
    if isinstance(value, list | tuple):
        has_objects = 0 < len(value) <= _SAMPLED and any(hasattr(item, "__dict__") for item in value)
        return {str(number): item for number, item in enumerate(value)} if has_objects else None
    if isinstance(value, DataLoader | Mixture | torch.nn.Module) or _is_hub_stream(value):
        return {str(number): part for number, part in enumerate(_parts(value))}
    is_table = type(value).__module__.startswith(("pandas", "datasets.arrow_dataset"))
    if is_table or isinstance(value, torch.Tensor | np.ndarray | np.generic | range | bytes):
        return None
    # A plain number is as likely a counter as anything about the content.
    attributes = getattr(value, "__dict__", {})
    return {str(name): item for name, item in attributes.items() if not isinstance(item, int | float | None)}


def _more_items(value: Any) -> str:
    """Return a digest of far more of a list than `fingerprint` takes, less the files that it names."""
    if not isinstance(value, list | tuple):
        return ""

    def plain(item: Any, depth: int) -> Any:
        if isinstance(item, list | tuple | dict) and depth:
            parts = item.values() if isinstance(item, dict) else item
            return [plain(part, depth - 1) for part in itertools.islice(parts, _SAMPLED)]
        if isinstance(item, torch.Tensor | np.ndarray) and math.prod(item.shape) == 1:
            return fingerprint(item)
        return item if isinstance(item, int | float) or (isinstance(item, str) and "/" not in item) else None

    items = [plain(value[index], 2) for index in _spread(len(value), _MORE_SAMPLED)]
    return hashlib.sha256(ascii(items).encode()).hexdigest()


def _is_hub_stream(value: Any) -> bool:
    return type(value).__module__ == "datasets.iterable_dataset"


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
    if _is_hub_stream(value):  # each wraps another, and the last has the files or the tables
        inner = [item for name, item in vars(value).items() if name.endswith(("ex_iterable", "ex_iterables"))]
        arguments = getattr(value, "kwargs", {})
        return [*inner, arguments.get("base_files"), arguments.get("shards")]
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
