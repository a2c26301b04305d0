"""One checkpoint on disk: a flat mapping from names to tensors and values."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from runner.checkpoint import manifest
from runner.checkpoint.manifest import INDEX, VALUES, Files
from runner.checkpoint.migrate import read_values
from runner.checkpoint.shards import Shard, ShardFiles, index_text, make_index, parts_to_write, read_whole
from runner.checkpoint.tensor_files import LazyEntries, TensorFiles, write_file, write_tensors
from runner.checkpoint.values import pack, unpack
from runner.runtime.errors import InputError
from runner.runtime.run_folder import sync

_CPU = torch.device("cpu")


class Contents:
    """What one rank writes of a checkpoint: its parts of the shards, and on rank zero all else too.

    Args:
        entries: The checkpoint's entries, with their names. All ranks must give the same shards.
        rank: This process's rank.
        ranks: How many ranks there are.
        file_bytes: The size at which a new file is begun.
        share_copies: Whether the ranks share the writing of tensors that all of them have. Else rank zero writes those.
    """

    def __init__(
        self, entries: Iterable[tuple[str, Any]], rank: int, ranks: int, file_bytes: int, share_copies: bool
    ) -> None:
        self._rank = rank
        self._file_bytes = file_bytes
        self._values: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}  # the writer may replace them by copies
        shards: dict[str, Shard] = {}
        for name, value in entries:
            if isinstance(value, Shard) and (value.group_size > 1 or share_copies):
                shards[name] = value
            elif rank == 0:
                self._add_whole(name, value)
        self._index = make_index(shards, ranks, file_bytes)
        self.tensors.update(parts_to_write(shards, self._index, rank))

    def _add_whole(self, name: str, value: Any) -> None:
        if isinstance(value, Shard):
            unpadded = value.local.reshape(-1)[: value.shape.numel()]
            self.tensors[name] = unpadded.view(value.shape)
        elif isinstance(value, Tensor) and not _may_be_any_value(name):
            self.tensors[name] = value
        else:
            self._values[name] = pack(value, name, self.tensors)

    def write(self, folder: Path) -> Files:
        """Write and sync this rank's files, and return what the manifest is to say of them."""
        written = self._write_shards(folder)
        if self._rank == 0:
            written += self._write_whole_entries(folder)
        if written:
            sync(folder)
        return manifest.describe(sorted(written))

    def _write_shards(self, folder: Path) -> list[Path]:
        files: dict[Path, dict[str, Tensor]] = {}
        for name, tensor in self.tensors.items():
            if name in self._index:
                path = folder / manifest.shard_file(self._rank, self._index[name].file)
                files.setdefault(path, {})[name] = tensor
        for path, tensors in files.items():
            write_file(tensors, path)
        return list(files)

    def _write_whole_entries(self, folder: Path) -> list[Path]:
        """Write the tensors that are not in shards, the other values, and the index of the shards."""

        def path_of(number: int) -> Path:
            return folder / f"tensors-{number:05}.safetensors"

        whole_tensors = ((name, tensor) for name, tensor in self.tensors.items() if name not in self._index)
        written = list(write_tensors(whole_tensors, path_of, self._file_bytes))
        texts = {VALUES: json.dumps(self._values, allow_nan=False)}
        if self._index:
            texts[INDEX] = index_text(self._index)
        for name, text in texts.items():
            path = folder / name
            path.write_text(text)
            sync(path)
            written.append(path)
        return written


def _may_be_any_value(name: str) -> bool:
    """Return whether an entry comes from the user's code. It is packed with its device even if it is a bare tensor."""
    return name.startswith("state/") or name.endswith("_extra_state")


class Checkpoint(LazyEntries):
    """The entries of the checkpoint in `folder`, in today's form. A tensor is read only when it is asked for.

    `unread` has the same entries, with a `StoredTensor` for each that is in shards, so that a part can be read.

    Weights and optimizer state are read to the CPU, since the strategy knows their places. Any other tensor that was
    on a GPU is read to `device`.
    """

    def __init__(self, folder: Path, device: torch.device = _CPU) -> None:
        self._device = device
        self.open(folder)

    def open(self, folder: Path) -> None:
        """Read from `folder` from here on. Call it when the checkpoint has been moved there."""
        self.folder = folder
        files = manifest.listed_files(folder)
        self._tensors = TensorFiles(folder / name for name in files if name.startswith("tensors-"))
        self._shards = ShardFiles(folder) if INDEX in files else None
        self._values = read_values((folder / VALUES).read_bytes())

        names = list(self._shards.index) if self._shards else []
        names += [name for name in self._tensors if "#" not in name]  # one with a # is a part of a packed value
        names += self._values
        self.unread = LazyEntries(names, self._unread_entry)
        super().__init__(names, self._whole_entry)

    def release(self) -> None:
        """Close the files that are open, so that the checkpoint can be pruned."""
        self._tensors.release()

    def _whole_entry(self, name: str) -> Any:
        return read_whole(self._unread_entry(name))

    def _unread_entry(self, name: str) -> Any:
        if self._shards and name in self._shards.index:
            return self._shards.stored(name)
        if name not in self._values:
            return self._tensors[name]
        value = unpack(self._values[name], self._tensors.__getitem__, self._device)
        self.release()
        return value


def check_storable(entries: Iterable[tuple[str, Any]]) -> None:
    """Raise unless a checkpoint could hold these entries. No tensor's values are read."""
    tensors: dict[str, Tensor] = {}
    for name, value in entries:
        pack(value, name, tensors)
    checked = set()
    for name, tensor in tensors.items():
        kind = (tensor.dtype, tensor.layout)
        if kind not in checked:
            _check_tensor_kind(name.partition("#")[0], tensor.dtype, tensor.layout)
            checked.add(kind)


def _check_tensor_kind(name: str, dtype: torch.dtype, layout: torch.layout) -> None:
    try:
        safetensors.torch.save({"": torch.empty(1, dtype=dtype, layout=layout)})
    except (KeyError, ValueError, RuntimeError, SafetensorError):
        kind = dtype if layout == torch.strided else layout
        raise InputError(
            f"{name} is a tensor of {kind}, which a checkpoint cannot store. Keep it as a "
            "dense tensor of another type, such as through torch.view_as_real, or out of the state_dict."
        ) from None
