"""Batches as users make them: tensors within containers and objects of any kind."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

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
    """The samples in a ready-made batch: the length of its first tensor."""
    for tensor in tensors_in(data):
        if tensor.ndim:
            return len(tensor)
    if hasattr(data, "__len__"):
        return len(data)
    raise InputError(f"A ready-made batch is a {type(data).__name__} with no tensor in it. Give it a __len__.")
