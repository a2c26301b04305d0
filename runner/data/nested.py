"""Batches as users make them: tensors within containers and objects of any kind.

A container is a list, a tuple or a mapping. `_items_of` takes one apart and `_rebuilt` puts it together again, for
every walk in this file. A batch object is a dataclass, or anything with a `.to()` method, such as a graph.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from runner.runtime.attributes import attributes_of
from runner.runtime.errors import InputError

_CONTAINERS = (list, tuple, Mapping)


def _items_of(container: Any) -> Iterable[Any]:
    """Return the items of a list or a tuple, or the values of a mapping."""
    items: Iterable[Any] = container
    if isinstance(container, Mapping):
        items = container.values()
    return items


def _rebuilt(container: Any, items: list[Any]) -> Any:
    """Return a container of the same type and with the same keys, which holds `items`."""
    kind = type(container)
    if isinstance(container, Mapping):
        by_key = dict(zip(container.keys(), items, strict=True))
        try:
            return kind(by_key)
        except TypeError:  # its constructor takes something else, as a defaultdict's does
            return by_key
    if hasattr(container, "_fields"):  # a named tuple
        return kind(*items)
    return kind(items)


def _moves_itself(data: Any) -> bool:
    return callable(getattr(data, "to", None))


def attributes_of_batch_object(data: Any) -> Mapping[str, Any]:
    """Return the attributes of a dataclass or of an object with `.to()`. Any other object counts as having none."""
    if _moves_itself(data) or dataclasses.is_dataclass(data):
        return attributes_of(data)
    return {}


def is_dense(array: Any) -> bool:
    """Return whether a tensor or a NumPy array is an ordinary one, which is neither sparse nor nested."""
    if isinstance(array, Tensor):
        return array.layout == torch.strided and not array.is_nested
    return True


def map_leaves(function: Callable[[Any], Any], data: Any, leaf_type: type = Tensor) -> Any:
    """Return a copy of nested containers and dataclasses, with `function` applied to each leaf.

    A leaf is an instance of `leaf_type`, or any object with `.to()`. All other values stay as they are.
    """
    if isinstance(data, leaf_type) or _moves_itself(data):
        return function(data)
    if isinstance(data, _CONTAINERS):
        items = [map_leaves(function, item, leaf_type) for item in _items_of(data)]
        return _rebuilt(data, items)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        values = {}
        for field in dataclasses.fields(data):
            if field.init:
                values[field.name] = map_leaves(function, getattr(data, field.name), leaf_type)
        return dataclasses.replace(data, **values)
    return data


def tensors_in(data: Any) -> Iterator[Tensor]:
    """Yield each tensor in nested containers and batch objects, in order."""
    if isinstance(data, Tensor):
        yield data
        return
    container = data if isinstance(data, _CONTAINERS) else attributes_of_batch_object(data)
    for item in _items_of(container):
        yield from tensors_in(item)


def moved(data: Any, device: torch.device | str) -> Any:
    """Return a micro-batch on another device."""
    return map_leaves(lambda leaf: leaf.to(device), data)


def copied(data: Any) -> Any:
    """Return a copy of a micro-batch for an extra forward call, since a `forward` may change what it is given."""
    return map_leaves(_copied_leaf, data)


def _copied_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone()  # deepcopy would copy all of the storage that a tensor is a view of
    return copy.deepcopy(leaf)


def count_samples(data: Any) -> int:
    """Return the number of samples in a ready-made batch: as many as it says, else the length of its first tensor."""
    count = _stated_count(data, is_whole_batch=True)
    if count is not None:
        return count
    for tensor in tensors_in(data):
        if tensor.ndim > 0:
            return len(tensor)
    if hasattr(data, "__len__"):
        return len(data)
    raise InputError(f"A ready-made batch is a {type(data).__name__} with no tensor in it. Give it a __len__.")


def _stated_count(data: Any, is_whole_batch: bool) -> int | None:
    """Return the number of samples that a batch, or the first part of it that does so, says it has."""
    if isinstance(data, Tensor | str | int | float):
        return None
    if isinstance(data, PackedSequence):
        return int(data.batch_sizes[0])

    for name in ("num_graphs", "batch_size"):
        count = getattr(data, name, None)
        if isinstance(count, torch.Size) and count:  # a TensorDict's
            count = count[0]
        if isinstance(count, Integral) and int(count) > 0:
            return int(count)

    if isinstance(data, _CONTAINERS):
        for item in _items_of(data):
            count = _stated_count(item, is_whole_batch=False)
            if count is not None:
                return count
        return None

    # The length of a part, such as one image's boxes, may be anything.
    if is_whole_batch and hasattr(data, "__len__") and not _length_counts_fields(data):
        return len(data)
    return None


def _length_counts_fields(data: Any) -> bool:
    """Return whether an object with a length is like a dict or a tuple of its attributes, and so counts no samples."""
    if hasattr(data, "keys"):
        return True
    fields = list(attributes_of(data).values())
    is_iterable = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    if not is_iterable or not 0 < len(data) <= len(fields):
        return False
    first_item = next(iter(data))
    return any(first_item is field for field in fields)
