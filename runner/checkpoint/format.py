"""One checkpoint on disk: a flat mapping from names to tensors and values."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from runner.checkpoint import manifest
from runner.checkpoint.manifest import INDEX, VALUES, Files
from runner.checkpoint.shards import Shard, ShardFiles, index_text, own_parts, place, read_whole
from runner.checkpoint.tensor_files import LazyEntries, TensorFiles, write_file, write_tensors
from runner.checkpoint.values import pack, unpack
from runner.runtime.errors import InputError
from runner.runtime.run_folder import sync

_CPU = torch.device("cpu")


class Contents:
    """What one rank writes of a checkpoint: its parts of the shards, and on rank zero all else too.

    Args:
        entries: By name. All ranks must give the same shards.
        rank: This one's.
        ranks: How many there are.
        file_bytes: The size at which a new file is begun.
        share_copies: Whether the tensors that every rank has are shared out. Else rank zero writes them.
    """

    def __init__(
        self, entries: Iterable[tuple[str, Any]], rank: int, ranks: int, file_bytes: int, share_copies: bool
    ) -> None:
        self._rank, self._file_bytes = rank, file_bytes
        self._values: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}  # they may be replaced by copies
        shards: dict[str, Shard] = {}
        for name, value in entries:
            if isinstance(value, Shard) and (value.group_size > 1 or share_copies):
                shards[name] = value
            elif rank == 0 and isinstance(value, Shard):
                self.tensors[name] = value.local.reshape(-1)[: value.shape.numel()].view(value.shape)
            elif rank == 0 and isinstance(value, Tensor) and not _is_users_value(name):
                self.tensors[name] = value
            elif rank == 0:
                self._values[name] = pack(value, name, self.tensors)
        self._index = place(shards, ranks, file_bytes)
        self.tensors.update(own_parts(shards, self._index, rank))

    def write(self, folder: Path) -> Files:
        """Write and sync this rank's files, and return what the manifest is to say of them."""
        files: dict[Path, dict[str, Tensor]] = {}
        for name in self.tensors.keys() & self._index.keys():
            path = folder / manifest.shard_file(self._rank, self._index[name].file)
            files.setdefault(path, {})[name] = self.tensors[name]
        for path, tensors in files.items():
            write_file(tensors, path)
        written = [*files, *(self._write_rest(folder) if self._rank == 0 else ())]
        if written:
            sync(folder)
        return manifest.describe(sorted(written))

    def _write_rest(self, folder: Path) -> Iterator[Path]:
        whole = ((name, tensor) for name, tensor in self.tensors.items() if name not in self._index)
        yield from write_tensors(whole, lambda number: folder / f"tensors-{number:05}.safetensors", self._file_bytes)
        texts = {VALUES: json.dumps(self._values, allow_nan=False)}
        for name, text in (texts | ({INDEX: index_text(self._index)} if self._index else {})).items():
            (folder / name).write_text(text)
            sync(folder / name)
            yield folder / name


class Checkpoint(LazyEntries):
    """The entries of the checkpoint in `folder`. A tensor is read only when it is asked for.

    `unread` has the same entries, with a `StoredTensor` for each that is in shards, so that a part can be read.

    Weights and optimizer state are read to the CPU, since the strategy knows their places. Any other tensor that was
    on a GPU is read to `device`.
    """

    def __init__(self, folder: Path, device: torch.device = _CPU) -> None:
        self._device = device
        self.open(folder)

    def open(self, folder: Path) -> None:
        """Read from `folder` from here on, to which the checkpoint has been moved."""
        self.folder = folder
        files = manifest.listed_files(folder)
        self._tensors = TensorFiles(folder / name for name in files if name.startswith("tensors-"))
        self._shards = ShardFiles(folder) if INDEX in files else None
        self._values = json.loads((folder / VALUES).read_text())
        whole = (name for name in self._tensors if "#" not in name)  # the others are parts of a value
        self.unread = LazyEntries([*(self._shards.index if self._shards else ()), *whole, *self._values], self._entry)
        super().__init__(self.unread, lambda name: read_whole(self._entry(name)))

    def release(self) -> None:
        """Let go of the file that was read last, so that it can be pruned."""
        self._tensors.release()

    def _entry(self, name: str) -> Any:
        if self._shards and name in self._shards.index:
            return self._shards.stored(name)
        if name not in self._values:
            return self._tensors[name]
        value = unpack(self._values[name], self._tensors.__getitem__, self._device)
        self.release()
        return value


def _is_users_value(name: str) -> bool:
    """Whether an entry may be any value, and is packed with its device even where it is a bare tensor."""
    return name.startswith("state/") or name.endswith("_extra_state")


def check_storable(entries: Iterable[tuple[str, Any]]) -> None:
    """Raise unless a checkpoint could hold these entries. No tensor's values are read."""
    tried, tensors = set(), list[tuple[str, Tensor]]()
    for name, value in entries:
        pack(value, name, inner := dict[str, Tensor]())
        tensors += inner.items()
    for name, tensor in tensors:
        if (kind := (tensor.dtype, tensor.layout)) not in tried:
            tried.add(kind)
            try:
                safetensors.torch.save({"": torch.empty(1, dtype=tensor.dtype, layout=tensor.layout)})
            except (KeyError, ValueError, RuntimeError, SafetensorError):
                what = tensor.dtype if tensor.layout == torch.strided else tensor.layout
                raise InputError(
                    f"{name.partition('#')[0]} is a tensor of {what}, which a checkpoint cannot store. Keep it as a "
                    "dense tensor of another type, such as through torch.view_as_real, or out of the state_dict."
                ) from None
