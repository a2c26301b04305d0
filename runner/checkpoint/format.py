"""One checkpoint on disk: a flat mapping from names to tensors and values, with a manifest that vouches for it."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from runner.checkpoint.tensor_files import LazyEntries, read_tensors, write_tensors
from runner.checkpoint.values import pack, unpack
from runner.runtime.errors import InputError
from runner.runtime.run_folder import sync

FORMAT_VERSION = 1
MANIFEST, VALUES = "manifest.json", "values.json"
_SHARD_NAME = re.compile(r"tensors-[0-9]{5,}\.safetensors")


class Damaged(Exception):
    """The message says what is wrong with the checkpoint."""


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
    files = {path.name: _describe(path) for path in (*shards, folder / VALUES)}
    manifest = {"format_version": FORMAT_VERSION, "step": step, "files": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    for path in (folder / VALUES, folder / MANIFEST, folder):
        sync(path)


def verify(folder: Path) -> None:
    """Raise `Damaged` unless every file is as it was written."""
    for name, expected in _files(folder).items():
        try:
            if _describe(folder / name) != expected:
                raise Damaged(f"{name} does not match its size and checksum")
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None


class Checkpoint(LazyEntries):
    """The entries of the checkpoint in `folder`. A tensor is read only when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        tensors = read_tensors(folder / name for name in _files(folder) if name != VALUES)
        values = json.loads((folder / VALUES).read_text())
        super().__init__(
            [*(name for name in tensors if "#" not in name), *values],  # the others are parts of a value
            lambda name: unpack(values[name], tensors.__getitem__) if name in values else tensors[name],
        )


def _files(folder: Path) -> dict[str, Any]:
    """The manifest's files. It may name only those that the format has, so no load leaves the folder."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, files = manifest["format_version"], dict(manifest["files"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(f"{MANIFEST} is missing or unreadable") from None
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, and this Lockstep reads up to {FORMAT_VERSION}. Upgrade it."
        )
    present = {path.name for path in folder.iterdir() if _SHARD_NAME.fullmatch(path.name)} | {VALUES}
    foreign = [name for name in files if name != VALUES and not _SHARD_NAME.fullmatch(str(name))]
    if version != FORMAT_VERSION or foreign or not present <= files.keys():
        raise Damaged(f"{MANIFEST} does not list this checkpoint's files")
    return files


def _describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "bytes": file.tell()}
