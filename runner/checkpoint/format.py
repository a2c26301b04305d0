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
from runner.checkpoint.manifest import VALUES
from runner.checkpoint.tensor_files import LazyEntries, TensorFiles, write_tensors
from runner.checkpoint.values import pack, unpack
from runner.runtime.errors import InputError
from runner.runtime.run_folder import sync


class Contents:
    """What is to be saved. `values` is complete once `tensors` has been read to its end."""

    def __init__(self, entries: Iterable[tuple[str, Any]]) -> None:
        self.values: dict[str, Any] = {}
        self.tensors: Iterable[tuple[str, Tensor]] = self._split(entries)

    def _split(self, entries: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Tensor]]:
        for name, value in entries:
            if isinstance(value, Tensor):
                yield name, value
            else:
                inner: dict[str, Tensor] = {}
                self.values[name] = pack(value, name, inner)
                yield from inner.items()


def write(folder: Path, step: int, contents: Contents, shard_bytes: int) -> None:
    """Write a checkpoint's files into `folder`, the manifest last, and sync them."""
    shards = write_tensors(contents.tensors, lambda number: folder / f"tensors-{number:05}.safetensors", shard_bytes)
    (folder / VALUES).write_text(json.dumps(contents.values, allow_nan=False))
    sync(folder / VALUES)
    manifest.write(folder, step, [*shards, folder / VALUES])


class Checkpoint(LazyEntries):
    """The entries of the checkpoint in `folder`. A tensor is read only when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tensors = TensorFiles(folder / name for name in manifest.listed_files(folder) if name != VALUES)
        self._values = json.loads((folder / VALUES).read_text())
        whole = (name for name in self._tensors if "#" not in name)  # the others are parts of a value
        super().__init__([*whole, *self._values], self._entry)

    def release(self) -> None:
        """Let go of the file that was read last, so that it can be pruned."""
        self._tensors.release()

    def _entry(self, name: str) -> Any:
        if name not in self._values:
            return self._tensors[name]
        value = unpack(self._values[name], self._tensors.__getitem__)
        self.release()
        return value


def check_storable(entries: Iterable[tuple[str, Any]]) -> None:
    """Raise unless a checkpoint could hold these entries. No tensor's values are read."""
    tried = set()
    for name, tensor in Contents(entries).tensors:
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
