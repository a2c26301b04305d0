"""Reading the lines of a text file, which may be compressed."""

import codecs
import io
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from runner.runtime.errors import InputError

MOST_BYTES = 2**28  # of one record
PIECE_BYTES = 2**20  # of a line of plain text, read at a time
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}


def is_compressed(path: Path) -> bool:
    """Return whether a file is named as compressed files are."""
    return path.suffix.lower() in _CODECS


def suffix_of(path: Path) -> str:
    """Return the suffix that tells a file's format, such as `.jsonl` for `a.JSONL.gz`."""
    if is_compressed(path):
        path = path.with_suffix("")
    return path.suffix.lower()


def check_size(size: int, place: str, kind: str = "record") -> None:
    """Raise if a record or a line of this many bytes is too large."""
    if size > MOST_BYTES:
        raise InputError(f"{place}: this {kind} has more than {MOST_BYTES >> 20} MiB. Split it.")


def head(path: Path, size: int) -> bytes:
    """Return up to `size` bytes from the start of a file's text, without leading spaces."""
    with path.open("rb") as file, closing(_read_pieces(file, size, by_line=False)) as pieces:
        piece, _ = next(pieces, (b"", 0))
        return piece.lstrip()


def read_text(file: BinaryIO) -> Iterator[str]:
    """Yield a file's text with every line ending as LF. It comes line by line, and a long line in pieces."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")(), translate=True)
    number = 1
    try:
        for piece, _ in _read_pieces(file, PIECE_BYTES, by_line=True):
            text = decoder.decode(piece)
            if "\0" in text:
                raise _has_nul(file, number)
            yield text
            number += text.count("\n")
        rest = decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        raise _not_utf8(file, number) from None
    if rest:
        yield rest


def read_lines(file: BinaryIO) -> Iterator[tuple[int, int, str]]:
    """Yield each whole line's number, the bytes that it takes in the file, and its text."""
    for number, (line, size) in enumerate(_read_pieces(file, MOST_BYTES + 1, by_line=True), 1):
        if size > MOST_BYTES:  # so that the place is not formatted for every line
            check_size(size, f"{file.name}:{number}", "line")
        try:
            text = line.decode()
        except UnicodeDecodeError:
            raise _not_utf8(file, number) from None
        if "\0" in text:
            raise _has_nul(file, number)
        yield number, size, text


def _read_pieces(file: BinaryIO, most_bytes: int, by_line: bool) -> Generator[tuple[bytes, int], None, None]:
    """Yield a file's bytes in pieces, decompressed and without a byte-order mark. All text is read through this.

    Each piece comes with the number of bytes that were read for it. That counts the mark, so the sum is an offset.

    Args:
        file: It is open in binary mode.
        most_bytes: The size of a piece.
        by_line: Whether a piece also ends at the end of a line.
    """
    with _decompressed(file) as stream:
        read = stream.readline if by_line else stream.read
        first = read(most_bytes)
        if first:
            yield first.removeprefix(codecs.BOM_UTF8), len(first)
        while piece := read(most_bytes):
            yield piece, len(piece)


@contextmanager
def _decompressed(file: BinaryIO) -> Iterator[BinaryIO]:
    codec = _CODECS.get(Path(file.name).suffix.lower())
    if not codec:
        yield file
        return
    import pyarrow

    try:
        yield io.BufferedReader(pyarrow.CompressedInputStream(file, codec))
    except OSError as error:
        raise InputError(f"{file.name} cannot be read as {codec}: {error}. Fetch it again, or rename it.") from None


def _not_utf8(file: BinaryIO, line: int) -> InputError:
    return InputError(f"{file.name}:{line}: this is not UTF-8. Save the file as UTF-8, or leave it out.")


def _has_nul(file: BinaryIO, line: int) -> InputError:
    return InputError(
        f"{file.name}:{line}: this is not UTF-8 text, since it has NUL bytes, as UTF-16 and binary files do. "
        "Save the file as UTF-8 without them, or leave it out."
    )
