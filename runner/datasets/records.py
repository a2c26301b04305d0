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
_SPAN, _IN_PLACE = struct.Struct("<cQQ"), b"@"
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
        self._prepared = Prepared(self._files, Recipe(("records", fields), lambda file: _entries(file, fields)))

    @property
    def files(self) -> list[Path]:
        """The files that the samples come from."""
        return self._files

    def __len__(self) -> int:
        return len(self._prepared)

    def __getitem__(self, index: int) -> Any:
        file, _, entry = self._prepared[index]
        if not entry.startswith(_IN_PLACE):
            return json.loads(entry, object_hook=_from_json)
        _, offset, size = _SPAN.unpack(entry)
        return json.loads(read_at(self._files[file], self._prepared.version, offset, size))

    def source_of(self, index: int) -> str:
        """The file, and the line or record, of the sample at `index`."""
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
            Prepared(self._files, Recipe(("check", key), lambda file: _check_file(file, check)))
            return
        has_cells = [is_table(path) for path in self._files]
        for index in indices:
            try:
                check(self[index], has_cells[self._prepared[index].file])
            except InputError as error:
                raise InputError(f"{self.source_of(index)}: {error}") from None


class JsonLines(Records):
    """`Records` that takes only the `.jsonl` files of a folder.

    Args:
        path: A file, a folder, a glob, or a list of them.
        fields: The fields that every line must have.
        pattern: Which files of a folder to read.
    """

    def __init__(self, path: Paths, fields: Sequence[str] = (), pattern: str = "**/*.jsonl") -> None:
        super().__init__(path, fields, pattern)


def _entries(file: BinaryIO, fields: Sequence[str]) -> Iterator[tuple[int, int, bytes]]:
    for number, value, span in read_records(file, fields):
        entry = _SPAN.pack(_IN_PLACE, *span) if span else json.dumps(value, default=_to_json).encode()
        yield number, len(entry), entry


def _check_file(file: BinaryIO, check: Check) -> Iterator[tuple[int, int, bytes]]:
    """Check a file's records, and make no entries of them."""
    path = Path(file.name)
    has_cells = is_table(path)
    for number, value, span in read_records(file):
        if not (span or has_cells):  # as the cache gives it, with dates and decimals as text
            value = json.loads(json.dumps(value, default=_to_json), object_hook=_from_json)
        try:
            check(value, has_cells)
        except InputError as error:
            raise InputError(f"{place(path, number)}: {error}") from None
    return iter(())


def _to_json(value: Any) -> Any:
    """Dates and decimals become their usual text."""
    return {_BYTES: base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)


def _from_json(value: dict[str, Any]) -> Any:
    return base64.b64decode(value[_BYTES]) if _BYTES in value else value
