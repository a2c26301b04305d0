"""Tensors that several ranks hold, write and read in parts.

Every part is a range of the flattened tensor, and two numbers say which rank has which. So the index of a checkpoint
does not grow with the ranks, and each of them works it out alone.
"""

import functools
import heapq
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.checkpoint import manifest

_MOST_HEADERS = 2048  # that a reader remembers: one tensor may lie in as many files as there were ranks


class Cut(NamedTuple):
    """Element `i` of a flattened tensor is with rank `(offset + i) // width`."""

    width: int
    offset: int = 0

    def part(self, rank: int, elements: int) -> slice:
        """What this rank has of a tensor with so many elements. It may be empty."""
        start = rank * self.width - self.offset
        return slice(min(max(start, 0), elements), min(max(start + self.width, 0), elements))

    def ranks(self, start: int, stop: int) -> range:
        """Those that have some of these elements."""
        if start >= stop:
            return range(0)
        return range((self.offset + start) // self.width, (self.offset + stop - 1) // self.width + 1)


class Shard(NamedTuple):
    """This rank's part of a tensor. Each group of `group_size` ranks in a row has all of the tensor between them."""

    local: Tensor  # it may be padded at its end
    shape: torch.Size
    cut: Cut  # by the ranks' places in their group
    group_size: int

    @classmethod
    def whole(cls, tensor: Tensor) -> "Shard":
        """A tensor of which every rank has an equal copy."""
        return cls(tensor, tensor.shape, Cut(tensor.numel()), 1)

    @property
    def whole_bytes(self) -> int:
        return self.shape.numel() * self.local.itemsize

    @property
    def most_bytes(self) -> int:
        """Of any one rank's part."""
        return min(self.shape.numel(), self.cut.width) * self.local.itemsize


class Placement(NamedTuple):
    """Where a tensor lies in a checkpoint: its line in the index."""

    dtype: str
    shape: list[int]
    width: int
    offset: int
    file: int  # the number of the file that has a rank's part, among that rank's files

    @property
    def cut(self) -> Cut:
        return Cut(self.width, self.offset)


def place(shards: Mapping[str, Shard], ranks: int, file_bytes: int) -> dict[str, Placement]:
    """Decide who writes what, and into which file. Where several groups have a tensor, the least busy writes it."""
    loads: dict[int, list[tuple[int, int]]] = {}  # for each size of group, a heap of its groups' bytes and first ranks
    offsets = {}
    for name, shard in sorted(shards.items(), key=lambda item: -item[1].most_bytes):
        if shard.group_size not in loads:
            loads[shard.group_size] = [(0, first) for first in range(0, ranks, shard.group_size)]
        load, first = loads[shard.group_size][0]
        heapq.heapreplace(loads[shard.group_size], (load + shard.most_bytes, first))
        offsets[name] = shard.cut.offset + first * shard.cut.width
    filled, index = Counter[int](), {}
    for name, shard in shards.items():
        first, dtype = offsets[name] // max(shard.cut.width, 1), str(shard.local.dtype).removeprefix("torch.")
        index[name] = Placement(
            dtype, list(shard.shape), shard.cut.width, offsets[name], filled[first] // file_bytes + 1
        )
        filled[first] += shard.most_bytes
    return index


def own_parts(shards: Mapping[str, Shard], index: Mapping[str, Placement], rank: int) -> Iterator[tuple[str, Tensor]]:
    """What this rank is to write, each as a flat tensor."""
    for name, shard in shards.items():
        part = index[name].cut.part(rank, shard.shape.numel())
        if part.stop > part.start:
            yield name, shard.local.detach().reshape(-1)[: part.stop - part.start]


class StoredTensor(Tensor):
    """A tensor of a checkpoint that has not been read. It has a shape and a type, and `fill` gives its values."""

    read_into: Callable[[Tensor, int], None]


def fill(target: Tensor, saved: Tensor, start: int = 0) -> Tensor:
    """Give `target` the elements of the flattened `saved` from `start` on, as far as there are any. Returns it."""
    count = max(0, min(target.numel(), saved.numel() - start))
    if not target.is_contiguous():
        return target.copy_(fill(torch.zeros(target.shape, dtype=saved.dtype), saved, start))
    flat = target.view(-1)[:count]
    if not isinstance(saved, StoredTensor):
        flat.copy_(saved.reshape(-1)[start : start + count])
    elif flat.is_cpu and flat.dtype == saved.dtype:
        saved.read_into(flat, start)
    else:
        flat.copy_(fill(torch.empty(count, dtype=saved.dtype), saved, start))
    return target


def read_whole(value: Any) -> Any:
    """All of a `StoredTensor`, on the CPU. Any other value is returned as it is."""
    return fill(torch.empty(value.shape, dtype=value.dtype), value) if isinstance(value, StoredTensor) else value


class ShardFiles:
    """Reads ranges of a checkpoint's sharded tensors, and no other bytes but the files' headers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.index = {
            name: Placement(**each) for name, each in json.loads((folder / manifest.INDEX).read_bytes()).items()
        }
        self._starts = functools.lru_cache(_MOST_HEADERS)(_starts_in)

    def stored(self, name: str) -> StoredTensor:
        placement = self.index[name]
        tensor = torch.empty(placement.shape, dtype=getattr(torch, placement.dtype), device="meta")
        stored = tensor.as_subclass(StoredTensor)
        stored.read_into = functools.partial(self._read_into, name)
        return stored

    def _read_into(self, name: str, flat: Tensor, start: int) -> None:
        placement, stop = self.index[name], start + len(flat)
        for rank in placement.cut.ranks(start, stop):
            held = placement.cut.part(rank, math.prod(placement.shape))
            first, last = max(start, held.start), min(stop, held.stop)
            path = self._folder / manifest.shard_file(rank, placement.file)
            room = flat[first - start : last - start].view(torch.uint8).numpy()
            with path.open("rb") as file:
                file.seek(self._starts(path)[name] + (first - held.start) * flat.itemsize)
                if file.readinto(room.data) != len(room):
                    raise manifest.Damaged(f"{path.name} is cut short")


def index_text(index: Mapping[str, Placement]) -> str:
    """The index as its file has it, with a line for each tensor."""
    lines: Iterable[str] = (f"{json.dumps(name)}: {json.dumps(each._asdict())}" for name, each in index.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _starts_in(path: Path) -> dict[str, int]:
    """The byte at which each tensor of a safetensors file starts. Its own reader cannot fill a tensor that exists."""
    with path.open("rb", buffering=0) as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(os.pread(file.fileno(), length, 8))
    return {name: 8 + length + each["data_offsets"][0] for name, each in header.items() if name != "__metadata__"}
