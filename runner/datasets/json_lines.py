"""JSON Lines files as a map-style dataset."""

import json
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from runner.datasets.files import Paths, cached, json_records, list_files

_ENTRY = struct.Struct("<IQQ")  # a record's file, line and offset


class JsonLines(Dataset[Any]):
    """One sample for each line of JSON Lines files. All lines are checked before training.

    Args:
        path: A file, a folder, or a list of them.
        fields: The fields that every line must have.
        pattern: Which files of a folder to read.
    """

    def __init__(self, path: Paths, fields: Sequence[str] = (), pattern: str = "**/*.jsonl") -> None:
        self._files = list_files(path, pattern)
        self._index = cached(
            self._files, ("json lines", _ENTRY.format, list(fields)), lambda target: self._write_index(target, fields)
        )
        self._count = self._index.stat().st_size // _ENTRY.size

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        number, _, offset = self._entry(index)
        with self._files[number].open("rb") as file:
            file.seek(offset)
            return json.loads(file.readline())

    def source_of(self, index: int) -> str:
        """A sample's file and line."""
        number, line, _ = self._entry(index)
        return f"{self._files[number]}:{line}"

    def _entry(self, index: int) -> tuple[int, ...]:
        with self._index.open("rb", buffering=0) as entries:
            entries.seek(range(self._count)[index] * _ENTRY.size)
            return _ENTRY.unpack(entries.read(_ENTRY.size))

    def _write_index(self, target: Path, fields: Sequence[str]) -> None:
        with target.open("wb") as entries:
            for number, file in enumerate(self._files):
                entries.writelines(_ENTRY.pack(number, *place) for *place, _ in json_records(file, fields))
