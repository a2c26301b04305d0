"""Finding a dataset's files, and reading bytes of them."""

import functools
import glob
import os
import re
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

from runner.runtime.errors import InputError, RunError

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
# What Windows, macOS, Office and their zip tools leave in a folder, besides hidden files. WSL shows a colon as U+F03A.
_SIDE_FILE = re.compile(
    r"desktop\.ini|(eh)?thumbs(_vista)?\.db|\$recycle\.bin|system volume information|__macosx|icon\r|~\$.*"
    r"|.*[:\uf03a](zone\.identifier|encryptable|com\.(apple|dropbox)\..*)(:\$data)?",
    re.IGNORECASE,
)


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

    A name may be a glob. Hidden files and an operating system's side files are left out unless they are named.
    """
    files: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        name = os.fspath(given)
        found = _matches(name)
        if not found:
            raise InputError(f"There is no file or folder {Path(name).absolute()}. Correct the dataset's path.")
        inside = (each for path in found for each in (_within(path, pattern) if path.is_dir() else [path]))
        files += dict.fromkeys(each.absolute() for each in inside if each.is_file())
    if not files:
        wanted = f"matches {pattern}" if isinstance(pattern, str) else "has a suffix that this dataset looks for"
        raise InputError(f"No file in {paths} {wanted}. Correct the dataset's path or pattern.")
    return files


def _matches(name: str) -> list[Path]:
    if Path(name).exists():
        return [Path(name)]
    named = set(Path(name).parts)
    found = map(Path, glob.glob(name, recursive=True))  # noqa: PTH207
    return sorted(path for path in found if not any(map(_SIDE_FILE.fullmatch, set(path.parts) - named)))


def _within(folder: Path, pattern: str | Callable[[Path], bool]) -> list[Path]:
    found = folder.glob(pattern) if isinstance(pattern, str) else filter(pattern, folder.rglob("*"))
    return sorted(path for path in found if not any(map(_is_left_out, path.relative_to(folder).parts)))


def _is_left_out(name: str) -> bool:
    return name.startswith(".") or bool(_SIDE_FILE.fullmatch(name))
