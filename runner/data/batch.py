"""One global batch as one process sees it, and the rule that cuts and deals it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from runner.errors import InputError
from runner.progress import Cursor


@dataclass(slots=True)
class MicroBatch:
    index: int  # in the global batch
    position: int  # of its first sample, in the pass
    data: Any  # at first indices or samples; after fetching, what the task is called with
    weight: float  # at first its samples; then what the task says


@dataclass(slots=True)
class Batch:
    micro_batches: list[MicroBatch]  # this process's
    samples: int  # of all processes
    rounds: int  # the most micro-batches that any process has
    pass_index: int
    cursor: Cursor  # just after it
    ends_pass: bool = False
    weight: float = 0.0  # of all processes, once they have agreed on it
    filler: Any = None  # data with labels, for a process that has none but must run a pass


@dataclass(frozen=True)
class Dealer:
    """Cuts a batch into consecutive micro-batches of near-equal size, and deals them out in turn."""

    micro_batch_size: int
    rank: int = 0
    processes: int = 1

    def count(self, samples: int) -> int:
        return -(-samples // self.micro_batch_size)

    def rounds(self, samples: int) -> int:
        return -(-self.count(samples) // self.processes)

    def own(self, samples: int) -> Iterator[tuple[int, int, int]]:
        """The index, start and end of each of this process's micro-batches."""
        count = self.count(samples)
        size, larger = divmod(samples, count)
        for index in range(self.rank, count, self.processes):
            start = index * size + min(index, larger)
            yield index, start, start + size + (index < larger)


def map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    """Apply `function` to each tensor, and each object with `.to()`, in nested containers."""
    if isinstance(data, Tensor) or callable(getattr(data, "to", None)):
        return function(data)
    if isinstance(data, list | tuple):
        items = [map_leaves(function, item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if isinstance(data, Mapping):
        mapped = {key: map_leaves(function, item) for key, item in data.items()}
        try:
            return type(data)(mapped)  # type: ignore[call-arg]
        except TypeError:
            return mapped
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        names = [field.name for field in dataclasses.fields(data) if field.init]
        return dataclasses.replace(data, **{name: map_leaves(function, getattr(data, name)) for name in names})
    return data


def tensors_in(data: Any) -> Iterator[Tensor]:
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
