"""Digests of what a dataset holds, by which a resume knows other data of the same length.

Checkpoints store these digests. A change to what goes into one makes a stored run refuse its own data.
"""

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
from runner.runtime.attributes import attributes_of
from runner.runtime.own_files import sampled_digest
from runner.runtime.redaction import is_secret_name
from runner.setup.handed_in import is_of_layout, is_users_module

_SAMPLED = 16  # items of a list, or files that it names
_MORE_SAMPLED = 4096  # items of a list, where no file is read for them
_MOST_ELEMENTS = 2**16  # of an array
_LONGEST_TEXT = 4096
_MOST_PIECES = 2000  # that go into one digest
_DEEPEST_PIECE = 8
_MOST_PARTS = 200  # of one dataset that get a digest each
_DEEPEST_PART = 12
# Objects of these packages are no data, and what they hold differs from launch to launch.
_NOT_DATA = (
    "argparse",
    "concurrent",
    "logging",
    "multiprocessing",
    "omegaconf",
    "threading",
    "tqdm",
    "wandb",
    "runner.callbacks",
    "runner.config",
    "runner.runtime.events",
    "runner.setup",
    "runner.tasks",
    "runner.tools",
    "runner.trainer",  # a dataset may keep the `Run` that a handler was called with
)

# The objects that a walk has been to, by id. They are held, so that no later object gets the same id.
_Seen = dict[int, Any]


# A digest for each part of a dataset


def digests_by_part(data: Any) -> dict[str, str]:
    """Return a digest for each array, list, file and setting that a dataset holds, by its path from the dataset.

    Two launches compare only the parts that both have. A cache that was empty at first, or a file that was not written
    yet, is then no change.
    """
    digests = _part_digests(data, path="", seen={}, has_settings=True)
    return dict(itertools.islice(digests, _MOST_PARTS))


def _part_digests(value: Any, path: str, seen: _Seen, has_settings: bool) -> Iterator[tuple[str, str]]:
    """Yield the path and the digest of each part of a value.

    With `has_settings`, its texts and numbers count too. Those in a library's objects do not, since they may be random.
    """
    if isinstance(value, str | os.PathLike):
        if os.path.isfile(value):  # noqa: PTH113  # which, unlike a Path's, takes any text
            yield f"{path} (a file)", content_digest(value)
        elif has_settings:
            yield path, content_digest(value)
        return
    if isinstance(value, int | float):
        if has_settings:
            yield path, repr(value)
        return
    if id(value) in seen or path.count(".") >= _DEEPEST_PART or not _may_hold_data(value):
        return
    seen[id(value)] = value

    is_container = isinstance(value, list | tuple | dict)
    members = _named_members(value)
    if members is None:
        is_empty = is_container and not value
        if not is_empty:
            yield path, content_digest([value, _digest_of_more_items(value)])
        return

    if not is_container:
        module = type(value).__module__
        has_settings = is_users_module(module) or module.startswith("runner.")
    for name, member in members.items():
        if not is_of_layout(name) and not is_secret_name(name):
            yield from _part_digests(member, f"{path}.{name}", seen, has_settings)


def _named_members(value: Any) -> dict[str, Any] | None:
    """Return what an object or a short container holds, by name, or None for what is digested as a whole."""
    if isinstance(value, dict):
        if 0 < len(value) <= _SAMPLED and all(isinstance(key, str) for key in value):
            return value
        return None
    if isinstance(value, list | tuple):
        if 0 < len(value) <= _SAMPLED and any(hasattr(item, "__dict__") for item in value):
            return {str(number): item for number, item in enumerate(value)}
        return None
    if isinstance(value, DataLoader | Mixture | torch.nn.Module) or _is_hub_stream(value):
        return {str(number): item for number, item in enumerate(_sampled_members(value))}

    is_table = type(value).__module__.startswith(("pandas", "datasets.arrow_dataset"))
    if is_table or isinstance(value, torch.Tensor | np.ndarray | np.generic | range | bytes):
        return None
    attributes = attributes_of(value)
    return {str(name): item for name, item in attributes.items() if _is_content(item)}


def _digest_of_more_items(value: Any) -> str:
    """Return a digest of far more of a list's items than `content_digest` takes, but of no file that they name."""
    if not isinstance(value, list | tuple):
        return ""
    items = [_plain_values(value[index], depth=2) for index in _spread(len(value), _MORE_SAMPLED)]
    return hashlib.sha256(ascii(items).encode()).hexdigest()


def _plain_values(item: Any, depth: int) -> Any:
    """Return an item's numbers and texts, in lists nested up to `depth`. Paths and all other objects become None."""
    if isinstance(item, list | tuple | dict) and depth:
        members = item.values() if isinstance(item, dict) else item
        return [_plain_values(member, depth - 1) for member in itertools.islice(members, _SAMPLED)]
    if isinstance(item, torch.Tensor | np.ndarray) and math.prod(item.shape) == 1:
        return content_digest(item)
    if isinstance(item, int | float):
        return item
    if isinstance(item, str) and "/" not in item:
        return item
    return None


# One digest for all of a value


def content_digest(data: Any) -> str:
    """Return a digest of excerpts of the arrays, lists and files that a dataset holds, wherever those files are.

    It asks the dataset for no sample, since that would move its generators and counters, and use up a stream.
    """
    digest = hashlib.sha256()
    for piece in itertools.islice(_pieces(data, seen={}, depth=0), _MOST_PIECES):
        digest.update(piece)
    return digest.hexdigest()[:16]


def _pieces(value: Any, seen: _Seen, depth: int) -> Iterator[bytes]:
    """Yield the bytes that stand for a value in its digest."""
    if isinstance(value, str | os.PathLike):
        yield _text_piece(os.fspath(value))
    elif isinstance(value, int | float | bytes | range | np.generic):
        yield repr(value)[:_LONGEST_TEXT].encode()
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield from _array_pieces(value, seen, depth)
    elif depth < _DEEPEST_PIECE and id(value) not in seen and _may_hold_data(value):
        seen[id(value)] = value
        yield type(value).__name__.encode()
        for member in _sampled_members(value):
            yield from _pieces(member, seen, depth + 1)


def _text_piece(text: str | bytes) -> bytes:
    """Return the digest of the file that a text names, or else the text itself."""
    text = os.fsdecode(text)
    with suppress(OSError, ValueError):
        if Path(text).is_file():
            return sampled_digest(Path(text)).encode()
    if text.startswith("/"):  # a folder may move
        return b""
    return text[:_LONGEST_TEXT].encode(errors="replace")


def _array_pieces(array: Any, seen: _Seen, depth: int) -> Iterator[bytes]:
    """Yield the shape of a tensor or a NumPy array, and then an excerpt of its elements."""
    if isinstance(array, torch.Tensor) and not _is_plain_tensor(array):
        return
    yield repr(tuple(array.shape)).encode()

    excerpt = _excerpt(array)
    if isinstance(excerpt, torch.Tensor):
        contiguous = torch.empty(excerpt.shape, dtype=excerpt.dtype).copy_(excerpt.detach())
        yield contiguous.view(-1).view(torch.uint8).numpy().tobytes()
    elif excerpt.dtype.hasobject or excerpt.dtype.kind in "US":  # objects or texts, which may name files
        yield from _pieces(excerpt.ravel().tolist(), seen, depth + 1)
    else:
        yield excerpt.tobytes()


def _is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is an ordinary dense one, whose elements can be read as bytes."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def _excerpt(array: Any) -> Any:
    """Return a small array as it is, and of a large one a few stretches of neighbouring rows.

    It takes whole rows where they are small, since each element of a mapped file would be a read of its own.
    """
    elements_per_stretch = _MOST_ELEMENTS // _SAMPLED
    while array.ndim > 1 and len(array) and math.prod(array.shape[1:]) > elements_per_stretch:
        array = array[len(array) // 2]  # the rows are too large, so only the middle one is looked at
    if array.ndim == 0 or math.prod(array.shape) <= _MOST_ELEMENTS:
        return array

    rows_per_stretch = elements_per_stretch // max(1, math.prod(array.shape[1:]))
    rows: list[int] = []
    for start in _spread(len(array) - rows_per_stretch + 1, _SAMPLED):
        rows.extend(range(start, start + rows_per_stretch))
    return array[rows]


# What a value holds


def _may_hold_data(value: Any) -> bool:
    """Return whether a value is worth looking into. Code is not, and nor is an object of a package in `_NOT_DATA`."""
    if isinstance(value, type | ModuleType | FunctionType):
        return False
    module = f"{type(value).__module__}."
    return not any(module.startswith(f"{package}.") for package in _NOT_DATA)


def _sampled_members(value: Any) -> list[Any]:
    """Return the members that stand for an object's content. Of a collection, that is its length and a few items."""
    module = type(value).__module__
    if isinstance(value, DataLoader):  # the kind of its sampler may follow the process count
        return [value.dataset, getattr(value.sampler, "indices", None), getattr(value.sampler, "weights", None)]
    if isinstance(value, torch.nn.Module):  # a transform, or a model whose weights training changes
        return list(value.children())
    if _is_hub_stream(value):  # each wraps another, and the last has the files or the tables
        inner = [item for name, item in vars(value).items() if name.endswith(("ex_iterable", "ex_iterables"))]
        arguments = getattr(value, "kwargs", {})
        return [*inner, arguments.get("base_files"), arguments.get("shards")]
    if module == "datasets.arrow_dataset":  # the `_fingerprint` that its library gives it may be a random one
        rows = value.with_format("arrow")[_spread(len(value), _SAMPLED)]
        return [len(value), rows.to_pylist()]
    if isinstance(value, Mixture):  # its weights are compared as part of the config
        return [value.sources]
    if isinstance(value, list | tuple):
        items = [value[index] for index in _spread(len(value), _SAMPLED)]
        return [len(value), *items]
    if isinstance(value, dict):
        keys = _sorted_keys(value)  # its own order may be a set's
        items = [value[keys[index]] for index in _spread(len(keys), _SAMPLED)]
        return [len(value), *items]
    if module.startswith("pandas") and hasattr(value, "iloc"):
        rows = value.iloc[_spread(len(value), _SAMPLED)]
        return [len(value), rows.to_csv().encode()]

    attributes = attributes_of(value)
    by_name = sorted(attributes.items(), key=lambda attribute: str(attribute[0]))
    return [item for _, item in by_name if _is_content(item)]


def _sorted_keys(mapping: dict[Any, Any]) -> list[Any]:
    """Return a dict's keys in order if they are all texts or all integers, and otherwise none."""
    key_types = {type(key) for key in mapping}
    if len(key_types) != 1:
        return []
    return sorted(key for key in mapping if isinstance(key, str | int))


def _is_content(attribute: Any) -> bool:
    """Return whether an attribute counts as content. A plain number is as likely a counter or a worker count."""
    return not isinstance(attribute, int | float | None)


def _is_hub_stream(value: Any) -> bool:
    """Return whether a value is a streamed Hugging Face dataset, or one of the iterables inside it."""
    return type(value).__module__ == "datasets.iterable_dataset"


def _spread(length: int, count: int) -> list[int]:
    """Return up to `count` positions in a sequence, spread evenly from the first to the last."""
    if length <= count:
        return list(range(length))
    return [number * (length - 1) // (count - 1) for number in range(count)]
