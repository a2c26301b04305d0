"""Files of records as a map-style dataset."""

import base64
import json
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from torch.utils.data import Dataset

from runner.config.values import as_list
from runner.datasets.cache import Prepared, Recipe
from runner.datasets.files import Paths, list_files, read_at
from runner.datasets.formats import has_records_suffix, place, read_records
from runner.datasets.tables import is_table
from runner.runtime.errors import InputError

# A line of JSON is read again where it is, so the cache has only its span. Other records are kept there, as JSON.
_IN_PLACE = b"@"  # begins an entry that is a span, as no JSON does
_SPAN = struct.Struct("<cQQ")  # that mark, the offset and the size
_BYTES = "\0bytes"  # the key of an object that stands for Parquet's binary values
Check = Callable[[Any, bool], None]


class Records(Dataset[Any]):
    """One sample for each record of JSON Lines, JSON array, CSV, TSV or Parquet files. All are checked before training.

    Args:
        path: A file, a folder, a glob, or a list of them. Text formats may be compressed.
        fields: The fields in which every record must have a value.
        pattern: Which files of a folder to read. Default: those with one of these formats' suffixes.
    """

    def __init__(self, path: Paths, fields: Sequence[str] = (), pattern: str | None = None) -> None:
        fields = as_list(fields)
        self._files = list_files(path, pattern or has_records_suffix)
        recipe = Recipe(key=("records", fields), read=lambda file: _read_entries(file, fields))
        self._prepared = Prepared(self._files, recipe)

    @property
    def files(self) -> list[Path]:
        """The files that the samples come from."""
        return self._files

    def __len__(self) -> int:
        return len(self._prepared)

    def __getitem__(self, index: int) -> Any:
        file, _, entry = self._prepared[index]
        if not entry.startswith(_IN_PLACE):
            return _decode(entry)
        _, offset, size = _SPAN.unpack(entry)
        return json.loads(read_at(self._files[file], self._prepared.version, offset, size))

    def source_of(self, index: int) -> str:
        """Return the file, and the line or record, of the sample at `index`."""
        file, number, _ = self._prepared[index]
        return place(self._files[file], number)

    def check(self, check: Check, key: object, indices: Sequence[int] | None = None) -> None:
        """Run a check on the records, and add the place to its error. The cache remembers files that have passed.

        Args:
            check: Gets a record, and whether that is a table's row. It raises `InputError` for a bad one.
            key: All that the check depends on.
            indices: The records to check. Default: all.
        """
        if indices is None:
            Prepared(self._files, Recipe(key=("check", key), read=lambda file: _check_file(file, check)))
            return
        has_cells = [is_table(path) for path in self._files]
        for index in indices:
            try:
                check(self[index], has_cells[self._prepared[index].file])
            except InputError as error:
                raise InputError(f"{self.source_of(index)}: {error}") from None


def _read_entries(file: BinaryIO, fields: Sequence[str]) -> Iterator[tuple[int, int, bytes]]:
    """Yield each record's number, and the size and the bytes of its entry in the cache."""
    for number, value, span in read_records(file, fields):
        entry = _SPAN.pack(_IN_PLACE, *span) if span else _encode(value)
        yield number, len(entry), entry


def _check_file(file: BinaryIO, check: Check) -> Iterator[tuple[int, int, bytes]]:
    """Check a file's records, and make no entries of them."""
    path = Path(file.name)
    has_cells = is_table(path)
    for number, value, span in read_records(file):
        if not (span or has_cells):  # as the cache gives it, with dates and decimals as text
            value = _decode(_encode(value))
        try:
            check(value, has_cells)
        except InputError as error:
            raise InputError(f"{place(path, number)}: {error}") from None
    return iter(())


def _encode(record: Any) -> bytes:
    return json.dumps(record, default=_to_json).encode()


def _decode(entry: bytes) -> Any:
    return json.loads(entry, object_hook=_from_json)


def _to_json(value: Any) -> Any:
    """Return JSON for a value of Parquet's that has no such form. Dates and decimals become their usual text."""
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    return str(value)


def _from_json(value: dict[str, Any]) -> Any:
    if _BYTES in value:
        return base64.b64decode(value[_BYTES])
    return value
