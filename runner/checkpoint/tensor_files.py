"""Named tensors in a series of safetensors files, written one file at a time and read only when asked for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from runner.runtime.run_folder import sync

_MOST_MAPPED_BYTES = 2**24  # that are read before the open files are closed


class LazyEntries(Mapping[str, Any]):
    """A mapping with these `names`, which calls `read` for a value each time that it is asked for."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Any]) -> None:
        self._names = dict.fromkeys(names)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def within(entries: Mapping[str, Any], *prefixes: str) -> LazyEntries:
    """Return the entries whose names start with one of the prefixes, under the rest of their names.

    Where two prefixes have the same rest, the earlier prefix wins.
    """
    full_names = {}
    for prefix in reversed(prefixes):
        for name in entries:
            if name.startswith(prefix):
                full_names[name.removeprefix(prefix)] = name
    return LazyEntries(full_names, lambda name: entries[full_names[name]])


def write_file(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write and sync one safetensors file."""
    separate = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        if tensor.untyped_storage().data_ptr() in storages:  # safetensors refuses tensors that share memory
            tensor = tensor.clone()
        separate[name] = tensor
        storages.add(tensor.untyped_storage().data_ptr())
    try:
        save_file(separate, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    with suppress(OSError):  # some mounts have no modes
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read
    sync(path)


def write_tensors(
    tensors: Iterable[tuple[str, Tensor]], path_of: Callable[[int], Path], file_bytes: int
) -> dict[Path, list[str]]:
    """Write and sync a series of files, and return the names in each. At most one file's tensors are held at a time.

    Args:
        tensors: The tensors with their names.
        path_of: Gives a file's path for its number, from 1.
        file_bytes: The size that a file stays within, unless one tensor alone is larger.
    """
    written: dict[Path, list[str]] = {}
    pending: dict[str, Tensor] = {}
    pending_bytes = 0

    def write_pending() -> None:
        path = path_of(len(written) + 1)
        write_file(pending, path)
        written[path] = list(pending)
        pending.clear()

    for name, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > file_bytes:
            write_pending()
            pending_bytes = 0
        pending[name] = tensor.detach().cpu()
        pending_bytes += tensor.nbytes
    write_pending()
    return written


class TensorFiles(LazyEntries):
    """The tensors in some safetensors files. Reading all of them takes little more memory than the largest."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths: dict[str, Path] = {}  # by the names of the tensors
        for path in paths:
            with safe_open(path, "pt") as file:
                self._paths.update(dict.fromkeys(file.keys(), path))
        self._open_files: dict[Path, Any] = {}
        self._bytes_read = 0  # from the files that are open
        super().__init__(self._paths, self._read_tensor)

    def release(self) -> None:
        """Close the files that are open."""
        self._open_files = {}
        self._bytes_read = 0

    def _read_tensor(self, name: str) -> Any:
        # Opening a file parses its whole header, so it stays open. Its pages are resident until it is closed.
        path = self._paths[name]
        if path not in self._open_files:
            self._open_files[path] = safe_open(path, "pt")
        tensor = self._open_files[path].get_tensor(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _MOST_MAPPED_BYTES:
            self.release()
        return tensor
