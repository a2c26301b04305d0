"""Tensors that several ranks hold, write and read in parts.

Every part is a range of the flattened tensor, or of one of its pieces, and a few numbers say which rank has which. So
the index of a checkpoint does not grow with the ranks, and each rank works it out alone.
"""

import functools
import heapq
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.checkpoint import manifest
from runner.checkpoint.pieces import Pieces

_MOST_HEADERS = 2048  # that a reader remembers: one tensor may lie in as many files as there were ranks


class Cut(NamedTuple):
    """How a flattened tensor is divided among ranks: element `i` is with rank `(offset + i) // width`."""

    width: int
    offset: int = 0

    def part(self, rank: int, elements: int) -> slice:
        """Return the range that `rank` has of a tensor with so many elements. It may be empty."""
        start = rank * self.width - self.offset
        stop = start + self.width
        return slice(min(max(start, 0), elements), min(max(stop, 0), elements))

    def ranks(self, start: int, stop: int) -> range:
        """Return the ranks that have some of the elements from `start` to `stop`."""
        if start >= stop:
            return range(0)
        first = (self.offset + start) // self.width
        last = (self.offset + stop - 1) // self.width
        return range(first, last + 1)


class Shard(NamedTuple):
    """This rank's part of a tensor. Each group of `group_size` ranks in a row has all of the tensor between them."""

    local: Tensor  # it may be padded at its end
    shape: torch.Size  # of the whole tensor
    cut: Cut  # of each piece, by the places of the ranks that have it
    group_size: int
    stride: int = 1  # between those ranks
    pieces: Pieces | None = None  # if `train.parallel` has split it
    piece_stride: int = 0  # between the first ranks of the pieces

    @classmethod
    def whole(cls, tensor: Tensor) -> "Shard":
        """Return the shard for a tensor of which every rank has an equal copy."""
        return cls(tensor, tensor.shape, Cut(tensor.numel()), 1)

    @property
    def whole_bytes(self) -> int:
        """The size of the whole tensor."""
        return self.shape.numel() * self.local.itemsize

    @property
    def most_bytes(self) -> int:
        """The largest size that any one rank's part can have."""
        return min(self.shape.numel(), self.cut.width) * self.local.itemsize


class IndexEntry(NamedTuple):
    """Where a tensor lies in a checkpoint: its line in shards.json. The fields' names are part of the format."""

    dtype: str
    shape: list[int]
    width: int
    offset: int
    file: int  # the number of the file that has a rank's part, among that rank's files
    # Under `train.parallel`, the part `k` of the piece `p` is with the rank `first + p * piece_stride + k * stride`.
    first: int = 0
    stride: int = 1
    pieces: int = 1
    run: int = 0
    piece_stride: int = 0

    @property
    def cut(self) -> Cut:
        return Cut(self.width, self.offset)

    @property
    def piece_elements(self) -> int:
        return math.prod(self.shape) // self.pieces

    def rank_of(self, piece: int, part: int) -> int:
        return self.first + piece * self.piece_stride + part * self.stride

    def length_on(self, rank: int) -> int:
        """Return how many elements this rank has."""
        for piece in range(self.pieces):
            part, left_over = divmod(rank - self.rank_of(piece, 0), self.stride)
            if part >= 0 and not left_over:
                held = self.cut.part(part, self.piece_elements)
                return int(held.stop - held.start)
        return 0


_LEFT_OUT = {"first": 0, "stride": 1, "pieces": 1, "run": 0, "piece_stride": 0}  # of a line, at these values


# Writing


def make_index(shards: Mapping[str, Shard], ranks: int, file_bytes: int) -> dict[str, IndexEntry]:
    """Decide which ranks write each tensor, and into which of their files."""
    writers = _choose_writers(shards, ranks)
    filled: Counter[int] = Counter()  # the bytes so far, by the first rank that has a part
    index = {}
    for name, shard in shards.items():
        width = shard.cut.width
        is_plain = shard.stride == 1 and shard.pieces is None
        offset = shard.cut.offset + (writers[name] * width if is_plain else 0)
        first_rank = offset // max(width, 1) if is_plain else writers[name]
        entry = IndexEntry(
            dtype=str(shard.local.dtype).removeprefix("torch."),
            shape=list(shard.shape),
            width=width,
            offset=offset,
            file=filled[first_rank] // file_bytes + 1,
        )
        if not is_plain:
            entry = entry._replace(first=first_rank, stride=shard.stride)
        if shard.pieces:
            entry = entry._replace(pieces=shard.pieces.number, run=shard.pieces.run, piece_stride=shard.piece_stride)
        index[name] = entry
        filled[first_rank] += shard.most_bytes
    return index


def _choose_writers(shards: Mapping[str, Shard], ranks: int) -> dict[str, int]:
    """Return the first rank of the group that writes each tensor. From the largest down, the least busy group does."""
    heaps: dict[int, list[tuple[int, int]]] = {}  # for each size of group: every group's bytes and first rank
    writers = {}
    for name in sorted(shards, key=lambda name: -shards[name].most_bytes):
        shard = shards[name]
        if shard.group_size not in heaps:
            heaps[shard.group_size] = [(0, first_rank) for first_rank in range(0, ranks, shard.group_size)]
        heap = heaps[shard.group_size]
        load, first_rank = heap[0]
        heapq.heapreplace(heap, (load + shard.most_bytes, first_rank))
        writers[name] = first_rank
    return writers


def parts_to_write(
    shards: Mapping[str, Shard], index: Mapping[str, IndexEntry], rank: int
) -> Iterator[tuple[str, Tensor]]:
    """Yield the parts that the index gives this rank to write, each as a flat tensor without padding."""
    for name, shard in shards.items():
        length = index[name].length_on(rank)
        if length > 0:
            yield name, shard.local.detach().reshape(-1)[:length]


def index_text(index: Mapping[str, IndexEntry]) -> str:
    """Return the text of shards.json, with a line for each tensor."""
    lines = []
    for name, entry in index.items():
        fields = {key: value for key, value in entry._asdict().items() if value != _LEFT_OUT.get(key)}
        lines.append(f"{json.dumps(name)}: {json.dumps(fields)}")
    return "{\n" + ",\n".join(lines) + "\n}\n"


# Reading


class StoredTensor(Tensor):
    """A tensor of a checkpoint that has not been read. It has a shape and a type, and `fill` gives its values."""

    read_into: Callable[[Tensor, int], None]

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, read_into: Callable[[Tensor, int], None]) -> "StoredTensor":
        stored = torch.empty(shape, dtype=dtype, device="meta").as_subclass(cls)
        stored.read_into = read_into
        return stored


def fill(target: Tensor, saved: Tensor, start: int = 0) -> Tensor:
    """Copy the elements of the flattened `saved` from `start` on into `target`, as far as there are any. Return it."""
    if not target.is_contiguous():
        contiguous = torch.zeros(target.shape, dtype=saved.dtype)
        return target.copy_(fill(contiguous, saved, start))
    count = max(0, min(target.numel(), saved.numel() - start))
    flat = target.view(-1)[:count]
    if not isinstance(saved, StoredTensor):
        flat.copy_(saved.reshape(-1)[start : start + count])
    elif flat.is_cpu and flat.dtype == saved.dtype:
        saved.read_into(flat, start)
    else:
        on_cpu = torch.empty(count, dtype=saved.dtype)
        flat.copy_(fill(on_cpu, saved, start))
    return target


def read_whole(value: Any) -> Any:
    """Return all of a `StoredTensor`, on the CPU. Any other value is returned as it is."""
    if not isinstance(value, StoredTensor):
        return value
    return fill(torch.empty(value.shape, dtype=value.dtype), value)


class ShardFiles:
    """Reads ranges of a checkpoint's sharded tensors, and no other bytes but the files' headers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        entries = json.loads((folder / manifest.INDEX).read_bytes())
        self.index = {name: IndexEntry(**entry) for name, entry in entries.items()}
        self._tensor_offsets = functools.lru_cache(_MOST_HEADERS)(_read_tensor_offsets)

    def stored(self, name: str) -> StoredTensor:
        """Return the tensor of this name, unread."""
        entry = self.index[name]
        readers = [functools.partial(self._read_into, name, piece) for piece in range(entry.pieces)]
        read = readers[0]
        if entry.pieces > 1:
            read = functools.partial(Pieces(entry.pieces, entry.run).read_whole, readers)
        return StoredTensor.of(entry.shape, getattr(torch, entry.dtype), read)

    def _read_into(self, name: str, piece: int, flat: Tensor, start: int) -> None:
        """Fill `flat` with a piece's elements from `start` on, from the files of the ranks that wrote them."""
        entry = self.index[name]
        stop = start + len(flat)
        for part in entry.cut.ranks(start, stop):
            rank = entry.rank_of(piece, part)
            held = entry.cut.part(part, entry.piece_elements)
            first = max(start, held.start)
            last = min(stop, held.stop)
            destination = flat[first - start : last - start].view(torch.uint8).numpy()
            path = self._folder / manifest.shard_file(rank, entry.file)
            with path.open("rb") as file:
                file.seek(self._tensor_offsets(path)[name] + (first - held.start) * flat.itemsize)
                if file.readinto(destination.data) != len(destination):
                    raise manifest.Damaged(f"{path.name} is cut short")


def _read_tensor_offsets(path: Path) -> dict[str, int]:
    """Return the byte at which each tensor of a safetensors file starts.

    The library's own reader is of no use here, since it cannot fill a tensor that exists.
    """
    with path.open("rb", buffering=0) as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(os.pread(file.fileno(), header_bytes, 8))
    header.pop("__metadata__", None)
    data_start = 8 + header_bytes
    return {name: data_start + entry["data_offsets"][0] for name, entry in header.items()}
