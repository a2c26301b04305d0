"""The records of a file in any format: JSON Lines, a JSON array, a table or Parquet."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from runner.datasets import json_files, lines
from runner.datasets.lines import suffix_of
from runner.datasets.tables import is_table, read_table
from runner.runtime.errors import InputError, suggest

_PARQUET_ROWS = 128  # that are read at a time


class FileRecord(NamedTuple):
    """One record of a file, and where it is."""

    number: int  # its line or, in an array or in Parquet, its position. From 1
    value: Any
    span: tuple[int, int] | None = None  # its offset and size, if it is a line of JSON that can be read again there


def has_records_suffix(path: Path) -> bool:
    """Return whether a file is named as files of records are."""
    return suffix_of(path) in (".json", *json_files.LINES_SUFFIXES) or is_table(path) or is_parquet(path)


def is_parquet(path: Path) -> bool:
    """Return whether a file is named as a Parquet file is."""
    return suffix_of(path) in (".parquet", ".pq")


def place(path: Path, number: int) -> str:
    """Return where a record is, for a message: by its line if the format has lines, and else by its position."""
    if is_parquet(path) or (not is_table(path) and json_files.is_array(path)):
        return f"{path}, record {number}"
    return f"{path}:{number}"


def read_records(
    file: BinaryIO, fields: Sequence[str] = (), may_be_one_object: bool = False
) -> Generator[FileRecord, None, None]:
    """Yield the records of an open file. Raise at one that lacks a value in any of these fields.

    An object that spans a file's lines is more often a wrapper than a record, and counts only if `may_be_one_object`.
    """
    path = Path(file.name)
    has_cells = is_table(path)
    records = _read_any_format(file, path)
    if may_be_one_object and json_files.is_indented_object(path):
        records = iter([FileRecord(1, json_files.read_object(file))])
    for record in records:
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
        is_nan = isinstance(value, float) and math.isnan(value)
        if value is None or is_nan or (has_cells and not value.strip()):
            raise InputError(f"the field {field} is empty. Give it a value, or remove the record.")


def _read_any_format(file: BinaryIO, path: Path) -> Iterator[FileRecord]:
    if is_parquet(path):
        yield from _read_parquet(file, path)
    elif is_table(path):
        for number, row in read_table(file):
            yield FileRecord(number, row)
    elif json_files.is_array(path):
        for number, value in json_files.read_array(file):
            yield FileRecord(number, value)
    else:
        can_read_again = not lines.is_compressed(path)
        for number, value, span in json_files.read_json_lines(file):
            yield FileRecord(number, value, span if can_read_again else None)


def _read_parquet(file: BinaryIO, path: Path) -> Iterator[FileRecord]:
    import pyarrow.parquet

    number = 1
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=lines.PIECE_BYTES, pre_buffer=False)
        may_be_too_deep = any(column.path.count(".") >= json_files.MOST_DEPTH for column in table.schema)
        for rows in table.iter_batches(_PARQUET_ROWS, use_threads=False):
            if rows.nbytes > lines.MOST_BYTES:
                for offset in range(len(rows)):
                    lines.check_size(rows.slice(offset, 1).nbytes, place(path, number + offset))
            for value in rows.to_pylist():
                if may_be_too_deep and json_files.is_too_deep(value):
                    raise json_files.too_deep(place(path, number))
                yield FileRecord(number, value)
                number += 1
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error} Fetch it again, or leave it out.") from None
