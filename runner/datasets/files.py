"""Finding a dataset's files, reading their lines, and caching what is made from them."""

import functools
import hashlib
import json
import os
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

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


def list_files(paths: Paths, pattern: str) -> list[Path]:
    """The named files, and those in the named folders that match `pattern`, in an order that is the same anywhere."""
    files = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise InputError(f"There is no file or folder {path.absolute()}. Correct the dataset's path.")
        inside = [each for each in sorted(path.glob(pattern)) if "/." not in f"/{each.relative_to(path)}"]
        files += [each.absolute() for each in (inside if path.is_dir() else [path]) if each.is_file()]
    if not files:
        raise InputError(f"No file in {paths} matches {pattern}. Correct the dataset's path or pattern.")
    return files


def text_lines(path: Path) -> Iterator[tuple[int, int, str]]:
    """Each line's number, its offset in bytes, and its text."""
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield number, offset, line.decode("utf-8-sig" if number == 1 else "utf-8")
            except UnicodeDecodeError:
                raise InputError(f"{path}:{number}: this is not UTF-8. Convert the file, or leave it out.") from None
            offset += len(line)


def json_records(path: Path, fields: Sequence[str] = ()) -> Iterator[tuple[int, int, Any]]:
    """Each object of a JSON Lines file, after its line's number and offset. Blank lines are passed over."""
    for number, offset, line in text_lines(path):
        if line.strip():
            try:
                record = json.loads(line)
            except ValueError as error:
                raise InputError(f"{path}:{number}: this is not JSON ({error}). Correct or remove the line.") from None
            for field in fields:
                if not isinstance(record, dict) or record.get(field) is None:
                    raise InputError(f"{path}:{number}: there is no field {field}. Add it, or name another field.")
            yield number, offset, record


def cached(files: Sequence[Path], recipe: object, make: Callable[[Path], object]) -> Path:
    """The file that `make` writes from `files`. It is made again when they or the recipe change."""
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("LOCKSTEP_CACHE") or home / "lockstep")
    path = folder / f"{hashlib.sha256(repr((stamps, recipe)).encode()).hexdigest()[:32]}.bin"
    if not path.exists():
        partial = path.with_suffix(f".{secrets.token_hex(4)}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            make(partial)
            partial.replace(path)
        except OSError as error:
            raise RunError(f"The dataset cannot be prepared: {error}. LOCKSTEP_CACHE names another cache.") from None
        finally:
            if partial.exists():
                partial.unlink()
    return path
