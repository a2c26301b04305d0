"""Reading text, JSON Lines, JSON arrays, tables and Parquet, a piece at a time."""

import codecs
import csv
import io
import itertools
import json
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import ijson

from runner.runtime.errors import InputError, suggest

MOST_BYTES = 2**28  # of one record
PIECE_BYTES = 2**20  # of a line of plain text, read at a time
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_TABLES, _PARQUET, _LINES = (".csv", ".tsv"), (".parquet", ".pq"), (".jsonl", ".ndjson")
_PARQUET_ROWS = 128  # at a time


class Record(NamedTuple):
    """One record of a file."""

    number: int  # its line or, in an array or in Parquet, its place. From 1
    value: Any
    span: tuple[int, int] | None = None  # its offset and bytes, if it is a line of JSON that can be read again there


def suffix_of(path: Path) -> str:
    """The one that tells the format, also under that of a compression."""
    return (path.with_suffix("") if path.suffix.lower() in _CODECS else path).suffix.lower()


def has_records_suffix(path: Path) -> bool:
    """Whether a file is named as files of records are."""
    return suffix_of(path) in (".json", *_LINES, *_TABLES, *_PARQUET)


def has_only_records(path: Path) -> bool:
    """Whether its name rules out that a file is meant as plain text."""
    return suffix_of(path) in (*_LINES, *_PARQUET)


def place(path: Path, number: int) -> str:
    """Where a record is, for a message."""
    is_numbered = suffix_of(path) in _PARQUET or (suffix_of(path) not in _TABLES and _is_array(path))
    return f"{path}, record {number}" if is_numbered else f"{path}:{number}"


def opens_as_json(path: Path) -> bool:
    """Whether a file begins as an object or an array does."""
    return _head(path, 4096)[:1] in (b"{", b"[")


def read_records(file: BinaryIO, fields: Sequence[str] = ()) -> Generator[Record, None, None]:
    """The records of an open file, each of which must have these fields."""
    path = Path(file.name)
    if (suffix := suffix_of(path)) in (*_PARQUET, *_TABLES):
        read = _parquet if suffix in _PARQUET else _table
    else:
        read = _array if _is_array(path) else _json_lines
    for record in read(file, path):
        own = record.value if isinstance(record.value, dict) else {}
        for field in fields:
            if own.get(field) is None:
                mend = "Give it a value, or remove the record." if field in own else suggest(field, own)
                raise InputError(f"{place(path, record.number)}: there is no field {field}. {mend}")
        yield record


def read_text(file: BinaryIO) -> Iterator[str]:
    """Each line. A long one comes in pieces."""
    path, number, decoder = Path(file.name), 1, codecs.getincrementaldecoder("utf-8-sig")()
    with _decompressed(file) as stream:
        try:
            while piece := stream.readline(PIECE_BYTES):
                yield decoder.decode(piece)
                number += piece.endswith(b"\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            raise _not_utf8(path, number) from None


def _not_utf8(path: Path, line: int) -> InputError:
    return InputError(f"{path}:{line}: this is not UTF-8. Save the file as UTF-8, or leave it out.")


@contextmanager
def _decompressed(file: BinaryIO) -> Iterator[BinaryIO]:
    if not (codec := _CODECS.get(Path(file.name).suffix.lower())):
        yield file
        return
    import pyarrow

    try:
        yield io.BufferedReader(pyarrow.CompressedInputStream(file, codec))
    except OSError as error:
        raise InputError(f"{file.name} cannot be read as {codec}: {error}. Fetch it again, or rename it.") from None


def _head(path: Path, size: int) -> bytes:
    with path.open("rb") as file, _decompressed(file) as stream:
        return stream.read(size).removeprefix(codecs.BOM_UTF8).lstrip()


def _is_array(path: Path) -> bool:
    """JSON Lines may begin with a bracket too, where each record is a list."""
    if not (head := _head(path, PIECE_BYTES)).startswith(b"["):
        return False
    first, _, rest = head.partition(b"\n")
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return suffix_of(path) not in _LINES or first.strip() == b"["
    return not rest.strip() and suffix_of(path) not in _LINES


def _lines(file: BinaryIO, path: Path) -> Iterator[tuple[int, int, str]]:
    """Each line's number, its bytes and its text."""
    with _decompressed(file) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MOST_BYTES + 1), b""), 1):
            if len(line) > MOST_BYTES:
                raise InputError(f"{path}:{number}: this line has more than {MOST_BYTES >> 20} MiB. Split it.")
            try:
                yield number, len(line), line.decode("utf-8-sig" if number == 1 else "utf-8")
            except UnicodeDecodeError:
                raise _not_utf8(path, number) from None


def _json_lines(file: BinaryIO, path: Path) -> Iterator[Record]:
    offset, is_plain = 0, path.suffix.lower() not in _CODECS
    for number, size, line in _lines(file, path):
        if line and not line.isspace():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                if line.strip() == "{":
                    raise InputError(
                        f"{path}:{number}: this object spans several lines. Give one record a line, or an array."
                    ) from None
                cause = "its lines end in a carriage return alone" if "\r" in line.strip() else error
                raise InputError(f"{path}:{number}: this is not JSON ({cause}). Correct or remove the line.") from None
            yield Record(number, value, (offset, size) if is_plain else None)
        offset += size


def _array(file: BinaryIO, path: Path) -> Iterator[Record]:
    number = 0
    with _decompressed(file) as stream:
        if stream.peek(3).startswith(codecs.BOM_UTF8):  # type: ignore[attr-defined]
            stream.read(3)
        try:
            for number, value in enumerate(ijson.items(stream, "item", use_float=True), 1):
                yield Record(number, value)
        except (ijson.JSONError, UnicodeDecodeError) as error:
            cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            raise InputError(
                f"{path}, record {number + 1}: this is not an array of JSON in UTF-8 ({cause.splitlines()[0]}). "
                "Correct the file there."
            ) from None


def _table(file: BinaryIO, path: Path) -> Iterator[Record]:
    lines = (each for _, _, line in _lines(file, path) for each in io.StringIO(line, newline=""))
    passed, first = next(((count, line) for count, line in enumerate(lines) if line.strip(",;\t\r\n ")), (0, ""))
    if first.lower().startswith("sep=") and len(first.rstrip("\r\n")) == 5:  # as Excel writes and reads it
        delimiter, passed, first = first[4], passed + 1, next(lines, "")
    else:  # a spreadsheet's "comma" follows its country
        choices = "\t" if suffix_of(path) == ".tsv" else ",;\t"
        delimiter = max(choices, key=lambda each: len(next(csv.reader([first], delimiter=each), ())))
    csv.field_size_limit(max(MOST_BYTES, csv.field_size_limit()))
    rows, number = csv.reader(itertools.chain([first], lines), delimiter=delimiter, strict=True), passed + 1
    try:
        names = [name.strip() for name in next(rows, [])]
        if twice := [name for name, count in Counter(names).items() if name and count > 1]:
            raise InputError(f"{path}:{number}: two columns are called {twice[0]}. Rename one.")
        width = max((count for count, name in enumerate(names, 1) if name), default=0)
        number = passed + rows.line_num + 1
        for row in rows:
            if any(cell.strip() for cell in row):
                if len(row) < width or any(row[width:]):
                    raise InputError(
                        f"{path}:{number}: this row has {len(row)} cells, and the header has {width}. "
                        f"Remove any title above the header, and put quotes around a cell that holds {delimiter!r}."
                    )
                yield Record(number, {name: cell for name, cell in zip(names, row, strict=False) if name})
            number = passed + rows.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{number}: a quote in this row is not closed as it must be ({error}). "
            "Put quotes around the whole cell, and double those within it."
        ) from None


def _parquet(file: BinaryIO, path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=PIECE_BYTES, pre_buffer=False)
        batches = table.iter_batches(_PARQUET_ROWS, use_threads=False)
        yield from itertools.starmap(Record, enumerate((row for batch in batches for row in batch.to_pylist()), 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error} Fetch it again, or leave it out.") from None
