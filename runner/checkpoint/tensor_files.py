"""Named tensors in a series of safetensors files, written one file at a time and read only when asked for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from runner.runtime.run_folder import sync


class LazyEntries(Mapping[str, Any]):
    """A mapping with these `names`, whose values are `read` when they are asked for."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Any]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> Any:
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def within(whole: Mapping[str, Any], *prefixes: str) -> LazyEntries:
    """The entries whose names start with one of some prefixes, without it. An earlier prefix wins."""
    full = {
        name.removeprefix(prefix): name for prefix in reversed(prefixes) for name in whole if name.startswith(prefix)
    }
    return LazyEntries(full, lambda name: whole[full[name]])


def write_tensors(
    tensors: Iterable[tuple[str, Tensor]], path_of: Callable[[int], Path], shard_bytes: int
) -> dict[Path, list[str]]:
    """Write and sync the files, and return the names in each. At most one file's tensors are held at a time."""
    written: dict[Path, list[str]] = {}
    shard: dict[str, Tensor] = {}
    storages: set[int] = set()
    size = 0

    def flush() -> None:
        path = path_of(len(written) + 1)
        try:
            save_file(shard, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read
        sync(path)
        written[path] = list(shard)
        shard.clear()
        storages.clear()

    for name, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            flush()
            size = 0
        tensor = tensor.detach().cpu().contiguous()
        if tensor.untyped_storage().data_ptr() in storages:  # safetensors refuses tensors that share memory
            tensor = tensor.clone()
        storages.add(tensor.untyped_storage().data_ptr())
        shard[name] = tensor
        size += tensor.nbytes
    flush()
    return written


def read_tensors(paths: Iterable[Path]) -> LazyEntries:
    """A file is mapped only while a tensor from it is in use, so reading all of them takes the memory of one."""
    homes: dict[str, Path] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            homes.update(dict.fromkeys(file.keys(), path))

    def read(name: str) -> Any:
        with safe_open(homes[name], "pt") as file:
            return file.get_tensor(name)

    return LazyEntries(homes, read)
