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
Pattern = str | Callable[[Path], bool]  # a glob within a folder, or a test of a path
# What Windows, macOS, Office and their zip tools leave in a folder, besides hidden files. WSL shows a colon as U+F03A.
_SIDE_FILE = re.compile(
    r"desktop\.ini|(eh)?thumbs(_vista)?\.db|\$recycle\.bin|system volume information|__macosx|icon\r|~\$.*"
    r"|.*[:\uf03a](zone\.identifier|encryptable|com\.(apple|dropbox)\..*)(:\$data)?",
    re.IGNORECASE,
)


def read_at(path: Path, version: int, offset: int, size: int) -> bytes:
    """Return `size` bytes of a file from `offset` on.

    The file stays open between calls, so give another `version` for a new file of the same name.
    """
    data = os.pread(_opened(path, version).fileno(), size, offset)
    if len(data) < size:
        raise RunError(f"{path} has become shorter while it was being read. Put the whole file back.")
    return data


class _Descriptor:
    """An open file that is closed once nothing refers to it."""

    def __init__(self, path: Path) -> None:
        self._number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._number)

    def fileno(self) -> int:
        return self._number


@functools.lru_cache(maxsize=128)  # a corpus of thousands of files must not use up the process's descriptors
def _opened(path: Path, version: int) -> _Descriptor:
    return _Descriptor(path)


def list_files(paths: Paths, pattern: Pattern) -> list[Path]:
    """Return the named files, and those in the named folders that match `pattern`, in the same order anywhere.

    A name may be a glob. Hidden files and an operating system's side files are left out unless they are named.
    """
    names = [paths] if isinstance(paths, str | os.PathLike) else paths
    files: list[Path] = []
    for name in names:
        files += _files_named(os.fspath(name), pattern)
    if not files:
        wanted = f"matches {pattern}" if isinstance(pattern, str) else "has a suffix that this dataset looks for"
        raise InputError(f"No file in {paths} {wanted}. Correct the dataset's path or pattern.")
    return files


def _files_named(name: str, pattern: Pattern) -> list[Path]:
    """Return the files that one name stands for, each once: a glob may match both a folder and the files in it."""
    matches = _expand(name)
    if not matches:
        raise InputError(f"There is no file or folder {Path(name).absolute()}. Correct the dataset's path.")
    paths = []
    for path in matches:
        if path.is_dir():
            paths += _search_folder(path, pattern)
        else:
            paths.append(path)
    return list(dict.fromkeys(path.absolute() for path in paths if path.is_file()))


def _expand(name: str) -> list[Path]:
    """Return the path of this name if there is one, and else what the name matches as a glob."""
    if Path(name).exists():
        return [Path(name)]
    named_parts = set(Path(name).parts)
    matches = []
    for match in glob.glob(name, recursive=True):  # noqa: PTH207
        path = Path(match)
        if not any(_SIDE_FILE.fullmatch(part) for part in path.parts if part not in named_parts):
            matches.append(path)
    return sorted(matches)


def _search_folder(folder: Path, pattern: Pattern) -> list[Path]:
    if isinstance(pattern, str):
        matches = list(folder.glob(pattern))
    else:
        matches = [path for path in folder.rglob("*") if pattern(path)]
    kept = []
    for path in matches:
        if not any(_is_left_out(part) for part in path.relative_to(folder).parts):
            kept.append(path)
    return sorted(kept)


def _is_left_out(name: str) -> bool:
    return name.startswith(".") or bool(_SIDE_FILE.fullmatch(name))
