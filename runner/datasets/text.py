"""Text for a language model."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from runner.datasets import formats
from runner.datasets.cache import Item, Prepared, Recipe, Work
from runner.datasets.digests import tokenizer_digest
from runner.datasets.files import Paths, list_files
from runner.datasets.lines import PIECE_BYTES, head, read_text
from runner.datasets.tables import columns_of, is_table
from runner.datasets.tokens import TokenFile
from runner.runtime.errors import InputError, suggest
from runner.runtime.hub import pretrained

Split = Literal["train", "val", "all"]
_CHUNK = 2**18  # characters: lines of plain text are tokenised together, up to this many
_FEWEST_FILES_TO_SPLIT = 10  # with fewer, the end of the text is held out in place of whole files
_ALL_AS_TEXT = "To train on all files as they stand, set field to null."


class Text(TokenFile):
    """Plain text, or a field of records, tokenised once and cut into windows, as `TokenFile` gives them.

    Args:
        path: A file, a folder, a glob, or a list of them. Text formats may be compressed.
        length: The tokens in a window.
        split: `train`, `val` or `all`.
        tokenizer: A name on the Hugging Face Hub, or a folder. Default: the tokens are bytes.
        holdout: The share of `val`: of whole files where there are ten or more, else of the text's end.
        pattern: Which files of a folder to read.
        field: Where the text is in files of records: those whose suffix is that of JSON, JSON Lines, CSV, TSV or
            Parquet. All other files are plain text. With None, every file is.
    """

    def __init__(
        self,
        path: Paths,
        length: int,
        split: Split = "all",
        tokenizer: str | None = None,
        holdout: float = 0.05,
        pattern: str = "**/*",
        field: str | None = "text",
    ) -> None:
        check_split("Text", split, holdout)
        files, start, end = _take_split(list_files(path, pattern), split, holdout)
        self._files = files
        self.tokenizer = tokenizer
        self._field = field

        work: Work = _as_bytes
        key = ["text", field]
        if tokenizer:
            loaded = pretrained("AutoTokenizer", tokenizer)
            marks = DocumentMarks.of(loaded)
            work = functools.partial(_tokenised, loaded, marks)
            key += [tokenizer_digest(loaded), repr(marks)]
        recipe = Recipe(
            key=key,
            read=functools.partial(_read_pieces, field=field),
            work=work,
            batch_bytes=_CHUNK,
            is_light=not tokenizer,
            check=functools.partial(_check_files, files, field),
        )
        self._prepared = Prepared(files, recipe)
        super().__init__(self._prepared.data, length, "uint32" if tokenizer else "uint8", start, end)

    @property
    def files(self) -> list[Path]:
        """The files that the samples come from."""
        return self._files

    def source_of(self, index: int) -> str:
        """Return the file, and the line or record, in which the window at `index` begins."""
        token_bytes = 4 if self.tokenizer else 1
        window_start = self._start_of(index)
        entry_byte, file, number = self._prepared.around(window_start * token_bytes)
        path = self._files[file]
        if _is_records(path, self._field):
            return formats.place(path, number)

        # An entry of plain text has many lines, and its number is that of the first.
        entry_start = entry_byte // token_bytes
        tokens_before = self._read(entry_start, window_start - entry_start).tolist()
        if self.tokenizer:
            lines_before = _load_tokenizer(self.tokenizer).decode(tokens_before).count("\n")
        else:
            lines_before = tokens_before.count(ord("\n"))
        return f"{path}:{number + lines_before}"


def check_split(dataset: str, split: str, holdout: float) -> None:
    """Raise unless `split` and `holdout` name a part of a dataset."""
    if split not in ("train", "val", "all") or not 0 < holdout < 1:
        raise InputError(f"{dataset} has split={split} and holdout={holdout}. Give train, val or all, and a fraction.")


def _take_split(files: list[Path], split: Split, holdout: float) -> tuple[list[Path], float, float]:
    """Return the files of a split, and the fractions of their tokens at which it starts and ends."""
    if split == "all":
        return files, 0.0, 1.0
    if len(files) < _FEWEST_FILES_TO_SPLIT:
        if split == "train":
            return files, 0.0, 1 - holdout
        return files, 1 - holdout, 1.0
    count = min(len(files) - 1, max(1, round(len(files) * holdout)))
    # The middle file of each of so many equal stretches.
    held_out = {files[(2 * stretch + 1) * len(files) // (2 * count)] for stretch in range(count)}
    if split == "train":
        return [file for file in files if file not in held_out], 0.0, 1.0
    return [file for file in files if file in held_out], 0.0, 1.0


def without_surrogates(text: str) -> str:
    """Return a text with `?` for each half of a character, which JSON can hold and a tokenizer refuses.

    Scraped text has some.
    """
    return text if text.isascii() else text.encode(errors="replace").decode()


@functools.lru_cache(maxsize=1)
def _load_tokenizer(name: str) -> Any:
    return pretrained("AutoTokenizer", name)


# Which files are records


def _is_records(path: Path, field: str | None) -> bool:
    """Return whether a file is read as records, and not as plain text. Its content has no say in that."""
    return field is not None and formats.has_records_suffix(path)


def _check_files(files: list[Path], field: str | None) -> None:
    """Raise if a file does not begin as its suffix says, before any time is spent on the files before it."""
    if field is None:
        return
    for path in files:
        if not _is_records(path, field):
            _check_is_plain_text(path)
        elif not formats.is_parquet(path):  # which could not be meant as text
            _check_has_field(path, field)


def _check_is_plain_text(path: Path) -> None:
    """Refuse records under another suffix, whose braces and escapes would be learned as text."""
    if head(path, 4096)[:1] not in (b"{", b"["):
        return
    try:
        first = _first_record(path, fields=[])
    except InputError:  # it is not JSON
        return
    if isinstance(first, dict):
        raise InputError(
            f"{path} begins with a JSON record, but its suffix is that of plain text. To read the records, give it "
            f"or a link to it the suffix .json or .jsonl. Or leave it out with the dataset's pattern. {_ALL_AS_TEXT}"
        )


def _check_has_field(path: Path, field: str) -> None:
    try:
        if is_table(path):
            columns = columns_of(path)
            if columns and field not in columns:
                raise InputError(f"{path}:1: there is no field {field}. {suggest(field, columns)}")
        else:
            _first_record(path, [field])
    except InputError as error:
        raise InputError(
            f"{error} Name the text's field in the dataset's field, or leave such files out with its pattern. "
            f"{_ALL_AS_TEXT}"
        ) from None


def _first_record(path: Path, fields: list[str]) -> Any:
    """Return the value of a file's first record, which must have these fields, or None if it has no record."""
    with path.open("rb") as file, closing(formats.read_records(file, fields)) as records:
        record = next(records, None)
    return record.value if record else None


# From files to tokens


class DocumentMarks(NamedTuple):
    """The tokens with which a tokenizer's model expects a document to begin and to end."""

    start: list[int]
    end: list[int]

    @classmethod
    def of(cls, tokenizer: Any) -> "DocumentMarks":
        """Return those that the tokenizer puts around a text. Most leave the end token to their users."""
        probe = tokenizer("a", return_special_tokens_mask=True)
        tokens = probe["input_ids"]
        in_text = [index for index, is_added in enumerate(probe["special_tokens_mask"]) if not is_added]
        start = tokens[: in_text[0]] if in_text else []
        end = tokens[in_text[-1] + 1 :] if in_text else []
        if not end and tokenizer.eos_token_id is not None:
            end = [tokenizer.eos_token_id]
        return cls(start, end)

    def begun(self, tokens: list[int]) -> list[int]:
        """Return the tokens after the start, unless the text had that already."""
        return tokens if tokens[: len(self.start)] == self.start else self.start + tokens

    def ended(self, tokens: list[int]) -> list[int]:
        """Return the tokens before the end, unless the text had that already."""
        return tokens if tokens[len(tokens) - len(self.end) :] == self.end else tokens + self.end

    def whole(self, tokens: list[int]) -> list[int]:
        """Return a text's tokens as a document."""
        return self.begun(self.ended(tokens))


class _Piece(NamedTuple):
    """A stretch of a document that is tokenised on its own."""

    text: str
    begins_document: bool
    ends_document: bool


def _read_pieces(file: BinaryIO, field: str | None) -> Iterator[tuple[int, int, _Piece]]:
    """Yield a file's text in pieces, each with its line or record and its length."""
    if field is not None and _is_records(Path(file.name), field):
        return _pieces_of_records(file, field)
    return _pieces_of_text(file)


def _pieces_of_records(file: BinaryIO, field: str) -> Iterator[tuple[int, int, _Piece]]:
    """Yield the pieces of a file in which each record is a document. Only a very long one has several."""
    for number, record, _ in formats.read_records(file, [field]):
        value = record[field]
        if not isinstance(value, str | int | float):
            raise InputError(
                f"{formats.place(Path(file.name), number)}: {field} is a {type(value).__name__}, and not text. "
                "Name a field with text, or read conversations with runner.hf.Chat."
            )
        text = str(value)
        start = 0
        while len(text) - start > PIECE_BYTES:
            piece = _up_to_a_space(text[start : start + _CHUNK])
            yield number, len(piece), _Piece(piece, begins_document=not start, ends_document=False)
            start += len(piece)
        yield number, len(text) - start, _Piece(text[start:], begins_document=not start, ends_document=True)


def _pieces_of_text(file: BinaryIO) -> Iterator[tuple[int, int, _Piece]]:
    """Yield the pieces of a file that is one document. A piece ends with a line, unless that line is very long."""
    pending = []
    pending_length = 0
    first_line = 1
    is_first = True
    for line in read_text(file):
        pending.append(line)
        pending_length += len(line)
        if pending_length < _CHUNK:
            continue
        text = "".join(pending)
        # Decoding may hold back or drop a few bytes of a full piece.
        line_goes_on = not text.endswith("\n") and len(line.encode()) >= PIECE_BYTES - 8
        piece = _up_to_a_space(text) if line_goes_on else text
        yield first_line, len(piece), _Piece(piece, begins_document=is_first, ends_document=False)
        is_first = False
        rest = text[len(piece) :]
        pending = [rest]
        pending_length = len(rest)
        first_line += piece.count("\n")
    yield first_line, pending_length, _Piece("".join(pending), begins_document=is_first, ends_document=True)


def _up_to_a_space(text: str) -> str:
    """Return a text up to the last space in its second half, or all of it if there is none.

    Most tokenizers begin a word with its space, so a cut before one changes no token.
    """
    end = text.rfind(" ", len(text) // 2)
    return text[:end] if end > 0 else text


def _as_bytes(items: list[Item], counts: Counter[str]) -> Iterator[Item]:
    """Yield each piece as UTF-8, with a newline at the end of a document."""
    for file, number, piece in items:
        data = piece.text.encode(errors="replace")
        if piece.ends_document:
            data += b"\n"
        yield Item(file, number, data)


def _tokenised(tokenizer: Any, marks: DocumentMarks, items: list[Item], counts: Counter[str]) -> Iterator[Item]:
    """Yield each piece's tokens as bytes, with the `marks` around a document."""
    texts = [without_surrogates(item.value.text) for item in items]
    if tokenizer.is_fast:  # the same tokens, without their offsets and masks
        tokenizer("", add_special_tokens=False)  # which sets its backend up
        encodings = tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        rows = [encoding.ids for encoding in encodings]
    else:
        rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    for (file, number, piece), tokens in zip(items, rows, strict=True):
        if piece.ends_document:
            tokens = marks.ended(tokens)
        if piece.begins_document:
            tokens = marks.begun(tokens)
        yield Item(file, number, np.array(tokens, "<u4").tobytes())
