"""The records of a file in any format: JSON Lines, a JSON array, a table or Parquet."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from runner.datasets import json_files, lines
from runner.datasets.lines import suffix_of
from runner.datasets.tables import is_table, read_table
from runner.runtime.errors import InputError, suggest

_PARQUET = (".parquet", ".pq")
_PARQUET_ROWS = 128  # at a time


class Record(NamedTuple):
    """One record of a file."""

    number: int  # its line or, in an array or in Parquet, its place. From 1
    value: Any
    span: tuple[int, int] | None = None  # its offset and bytes, if it is a line of JSON that can be read again there


def has_records_suffix(path: Path) -> bool:
    """Whether a file is named as files of records are."""
    return suffix_of(path) == ".json" or is_table(path) or has_only_records(path)


def has_only_records(path: Path) -> bool:
    """Whether its name rules out that a file is meant as plain text."""
    return suffix_of(path) in (*json_files.LINES_SUFFIXES, *_PARQUET)


def place(path: Path, number: int) -> str:
    """Where a record is, for a message."""
    if suffix_of(path) in _PARQUET or (not is_table(path) and json_files.is_array(path)):
        return f"{path}, record {number}"
    return f"{path}:{number}"


def opens_as_json(path: Path) -> bool:
    """Whether a file begins as an object or an array does."""
    return lines.head(path, 4096)[:1] in (b"{", b"[")


def read_records(file: BinaryIO, fields: Sequence[str] = ()) -> Generator[Record, None, None]:
    """The records of an open file, each of which must have a value in these fields."""
    path = Path(file.name)
    has_cells = is_table(path)
    for record in _records(file, path):
        try:
            check_fields(record.value, fields, has_cells)
        except InputError as error:
            raise InputError(f"{place(path, record.number)}: {error}") from None
        yield record


def check_fields(record: Any, fields: Iterable[str], has_cells: bool) -> None:
    """Raise unless a record has a value in each field. A table's blank cell has none, nor has pandas' NaN."""
    if not isinstance(record, dict):
        record = {}
    for field in fields:
        if field not in record:
            raise InputError(f"there is no field {field}. {suggest(field, record)}")
        value = record[field]
        if value is None or (isinstance(value, float) and math.isnan(value)) or (has_cells and not value.strip()):
            raise InputError(f"the field {field} is empty. Give it a value, or remove the record.")


def _records(file: BinaryIO, path: Path) -> Iterator[Record]:
    if suffix_of(path) in _PARQUET:
        return _parquet(file, path)
    if is_table(path):
        return (Record(number, row) for number, row in read_table(file))
    if json_files.is_array(path):
        return (Record(number, value) for number, value in json_files.read_array(file))
    if lines.is_compressed(path):
        return (Record(number, value) for number, value, _ in json_files.read_json_lines(file))
    return (Record(*line) for line in json_files.read_json_lines(file))


def _parquet(file: BinaryIO, path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    number = 1
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=lines.PIECE_BYTES, pre_buffer=False)
        may_be_deep = any(column.path.count(".") >= json_files.MOST_DEPTH for column in table.schema)
        for batch in table.iter_batches(_PARQUET_ROWS, use_threads=False):
            if batch.nbytes > lines.MOST_BYTES:
                for row in range(len(batch)):
                    lines.check_size(batch.slice(row, 1).nbytes, place(path, number + row))
            for value in batch.to_pylist():
                if may_be_deep and json_files.is_too_deep(value):
                    raise json_files.too_deep(place(path, number))
                yield Record(number, value)
                number += 1
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error} Fetch it again, or leave it out.") from None
