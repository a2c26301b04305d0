"""Finding a dataset's files, and reading bytes of them."""

import functools
import glob
import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

from runner.runtime.errors import InputError, RunError

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def read_at(path: Path, version: int, offset: int, size: int) -> bytes:
    """Bytes of a file that stays open between calls. Give another `version` for a new file of the same name."""
    data = os.pread(_opened(path, version).fileno(), size, offset)
    if len(data) < size:
        raise RunError(f"{path} has become shorter while it was being read. Put the whole file back.")
    return data


class _Descriptor:
    def __init__(self, path: Path) -> None:
        self._number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._number)

    def fileno(self) -> int:
        return self._number


@functools.lru_cache(maxsize=128)  # a corpus of thousands of files must not use up the process's descriptors
def _opened(path: Path, version: int) -> _Descriptor:
    return _Descriptor(path)


def list_files(paths: Paths, pattern: str | Callable[[Path], bool]) -> list[Path]:
    """The named files, and those in the named folders that match `pattern`, in an order that is the same anywhere.

    A name may be a glob. Hidden files are left out unless they are named.
    """
    files: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        name = os.fspath(given)
        found = [Path(name)] if Path(name).exists() else sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207
        if not found:
            raise InputError(f"There is no file or folder {Path(name).absolute()}. Correct the dataset's path.")
        inside = (each for path in found for each in (_within(path, pattern) if path.is_dir() else [path]))
        files += dict.fromkeys(each.absolute() for each in inside if each.is_file())
    if not files:
        wanted = f"matches {pattern}" if isinstance(pattern, str) else "has a suffix that this dataset looks for"
        raise InputError(f"No file in {paths} {wanted}. Correct the dataset's path or pattern.")
    return files


def _within(folder: Path, pattern: str | Callable[[Path], bool]) -> list[Path]:
    found = folder.glob(pattern) if isinstance(pattern, str) else filter(pattern, folder.rglob("*"))
    return sorted(each for each in found if "/." not in f"/{each.relative_to(folder)}")
