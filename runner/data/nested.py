"""Batches as users make them: tensors within containers and objects of any kind."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from runner.runtime.errors import InputError


def map_leaves(function: Callable[[Any], Any], data: Any, leaf_type: type = Tensor) -> Any:
    """Apply `function` to each `leaf_type`, and each object with `.to()`, in nested containers."""
    if isinstance(data, leaf_type) or callable(getattr(data, "to", None)):
        return function(data)
    if isinstance(data, list | tuple):
        items = [map_leaves(function, item, leaf_type) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if isinstance(data, Mapping):
        mapped = {key: map_leaves(function, item, leaf_type) for key, item in data.items()}
        try:
            return type(data)(mapped)  # type: ignore[call-arg]
        except TypeError:
            return mapped
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        names = [field.name for field in dataclasses.fields(data) if field.init]
        fields = {name: map_leaves(function, getattr(data, name), leaf_type) for name in names}
        return dataclasses.replace(data, **fields)
    return data


def moved(data: Any, device: torch.device | str) -> Any:
    """A micro-batch on another device."""
    return map_leaves(lambda leaf: leaf.to(device), data)


def copied(data: Any) -> Any:
    """A copy, for an extra forward call on a micro-batch, since a `forward` may change what it is given."""
    # deepcopy would copy all of the storage that a tensor is a view of.
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf), data)


def tensors_in(data: Any) -> Iterator[Tensor]:
    """Each tensor in a micro-batch, in order."""
    if isinstance(data, Tensor):
        yield data
    elif isinstance(data, Mapping | list | tuple):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from tensors_in(item)
    elif callable(getattr(data, "to", None)) or dataclasses.is_dataclass(data):
        yield from tensors_in(getattr(data, "__dict__", {}))


def count_samples(data: Any) -> int:
    """The samples in a ready-made batch: as many as it says, else the length of its first tensor."""
    if (count := _stated_count(data)) is not None:
        return count
    for tensor in tensors_in(data):
        if tensor.ndim:
            return len(tensor)
    if hasattr(data, "__len__"):
        return len(data)
    raise InputError(f"A ready-made batch is a {type(data).__name__} with no tensor in it. Give it a __len__.")


def _stated_count(data: Any, is_whole: bool = True) -> int | None:
    if isinstance(data, Tensor | str | int | float):
        return None
    if isinstance(data, PackedSequence):
        return int(data.batch_sizes[0])
    for name in ("num_graphs", "batch_size"):
        count = getattr(data, name, None)
        count = count[0] if isinstance(count, torch.Size) and count else count  # a TensorDict's
        if isinstance(count, Integral) and int(count) > 0:
            return int(count)
    if isinstance(data, Mapping | list | tuple):
        counts = (_stated_count(item, False) for item in (data.values() if isinstance(data, Mapping) else data))
        return next((count for count in counts if count is not None), None)
    # The length of a part, such as one image's boxes, may be anything.
    return len(data) if is_whole and hasattr(data, "__len__") and not _counts_its_fields(data) else None


def _counts_its_fields(data: Any) -> bool:
    """Whether an object with a length is like a dict or a tuple of its attributes."""
    if hasattr(data, "keys"):
        return True
    fields = list(getattr(data, "__dict__", {}).values())
    is_iterable = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    return is_iterable and 0 < len(data) <= len(fields) and any(next(iter(data)) is field for field in fields)
