"""Reading the lines of a text file, which may be compressed."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from runner.runtime.errors import InputError

MOST_BYTES = 2**28  # of one record
PIECE_BYTES = 2**20  # of a line of plain text, read at a time
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}


def is_compressed(path: Path) -> bool:
    """Whether a file is named as compressed files are."""
    return path.suffix.lower() in _CODECS


def suffix_of(path: Path) -> str:
    """The suffix that tells a file's format, also under that of a compression."""
    if is_compressed(path):
        path = path.with_suffix("")
    return path.suffix.lower()


def check_size(size: int, place: str, kind: str = "record") -> None:
    """Raise if a record or a line of this many bytes is too large."""
    if size > MOST_BYTES:
        raise InputError(f"{place}: this {kind} has more than {MOST_BYTES >> 20} MiB. Split it.")


def head(path: Path, size: int) -> bytes:
    """The first bytes of a file, without a byte-order mark or leading spaces."""
    with path.open("rb") as file, _decompressed(file) as stream:
        return stream.read(size).removeprefix(codecs.BOM_UTF8).lstrip()


def read_text(file: BinaryIO) -> Iterator[str]:
    """Yield a file's text with every line ending as LF. It comes line by line, and a long line in pieces."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    number = 1
    with _decompressed(file) as stream:
        try:
            while piece := stream.readline(PIECE_BYTES):
                text = decoder.decode(piece)
                if "\0" in text:
                    raise _has_nul(file, number)
                yield text
                number += text.count("\n")
            if rest := decoder.decode(b"", final=True):
                yield rest
        except UnicodeDecodeError:
            raise _not_utf8(file, number) from None


def read_lines(file: BinaryIO) -> Iterator[tuple[int, int, str]]:
    """Yield each whole line's number, its size in bytes and its text."""
    with _decompressed(file) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MOST_BYTES + 1), b""), 1):
            if len(line) > MOST_BYTES:
                check_size(len(line), f"{file.name}:{number}", "line")
            try:
                text = line.decode("utf-8-sig" if number == 1 else "utf-8")
            except UnicodeDecodeError:
                raise _not_utf8(file, number) from None
            if "\0" in text:
                raise _has_nul(file, number)
            yield number, len(line), text


def _not_utf8(file: BinaryIO, line: int) -> InputError:
    return InputError(f"{file.name}:{line}: this is not UTF-8. Save the file as UTF-8, or leave it out.")


def _has_nul(file: BinaryIO, line: int) -> InputError:
    return InputError(
        f"{file.name}:{line}: this is not UTF-8 text, since it has NUL bytes, as UTF-16 and binary files do. "
        "Save the file as UTF-8 without them, or leave it out."
    )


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
