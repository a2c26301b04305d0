"""Named tensors in a series of safetensors files, written one file at a time and read only when asked for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from runner.runtime.run_folder import sync

_MOST_MAPPED_BYTES = 2**24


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


def write_file(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write and sync one file."""
    apart, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        # safetensors refuses tensors that share memory.
        apart[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in storages else tensor
        storages.add(apart[name].untyped_storage().data_ptr())
    try:
        save_file(apart, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    with suppress(OSError):  # some mounts have no modes
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read
    sync(path)


def write_tensors(
    tensors: Iterable[tuple[str, Tensor]], path_of: Callable[[int], Path], shard_bytes: int
) -> dict[Path, list[str]]:
    """Write and sync the files, and return the names in each. At most one file's tensors are held at a time."""
    written: dict[Path, list[str]] = {}
    shard: dict[str, Tensor] = {}
    size = 0

    def flush() -> None:
        path = path_of(len(written) + 1)
        write_file(shard, path)
        written[path] = list(shard)
        shard.clear()

    for name, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            flush()
            size = 0
        shard[name] = tensor.detach().cpu()
        size += tensor.nbytes
    flush()
    return written


class TensorFiles(LazyEntries):
    """The tensors in some safetensors files. Reading all of them takes little more memory than the largest."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._homes: dict[str, Path] = {}
        for path in paths:
            with safe_open(path, "pt") as file:
                self._homes.update(dict.fromkeys(file.keys(), path))
        super().__init__(self._homes, self._tensor)
        self.release()

    def release(self) -> None:
        """Close the files that are open."""
        self._open: dict[Path, Any] = {}
        self._bytes_read = 0

    def _tensor(self, name: str) -> Any:
        # Opening a file parses its whole header, so it stays open. Its pages are resident until it is closed.
        path = self._homes[name]
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        tensor = self._open[path].get_tensor(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _MOST_MAPPED_BYTES:
            self.release()
        return tensor
