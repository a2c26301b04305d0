"""Text for a language model."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np

from runner.datasets import formats
from runner.datasets.cache import Item, Prepared, Recipe, Work
from runner.datasets.digests import tokenizer_digest
from runner.datasets.files import Paths, list_files
from runner.datasets.lines import PIECE_BYTES, read_text
from runner.datasets.tables import columns_of, is_table
from runner.datasets.tokens import TokenFile
from runner.runtime.errors import InputError, suggest
from runner.runtime.hub import pretrained

Split = Literal["train", "val", "all"]
_CHUNK = 2**18  # characters: lines of plain text are tokenised together, up to this many
_MOST_RAW_SHARE = 0.1  # of a plain corpus's bytes, in files that look like records


class Text(TokenFile):
    """Plain text, or a field of records, tokenised once and cut into windows, as `TokenFile` gives them.

    Args:
        path: A file, a folder, a glob, or a list of them. Text formats may be compressed.
        length: The tokens in a window.
        split: `train`, `val` or `all`.
        tokenizer: A name on the Hugging Face Hub, or a folder. Default: the tokens are bytes.
        holdout: The share of `val`: of whole files where there are ten or more, else of the text's end.
        pattern: Which files of a folder to read.
        field: Where the text is, in any file that `Records` reads. With None, every file is plain text.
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
        files, span = list_files(path, pattern), (0.0, 1.0)
        if split != "all" and len(files) >= 10:
            count = min(len(files) - 1, max(1, round(len(files) * holdout)))
            held_out = {files[(2 * index + 1) * len(files) // (2 * count)] for index in range(count)}
            files = [file for file in files if (file in held_out) == (split == "val")]
        elif split != "all":
            span = (0.0, 1 - holdout) if split == "train" else (1 - holdout, 1.0)
        self._files, self.tokenizer, self._field = files, tokenizer, field

        work: Work = _as_bytes
        key = ["text", field]
        if tokenizer:
            loaded = pretrained("AutoTokenizer", tokenizer)
            work = functools.partial(_tokenised, loaded)
            key.append(tokenizer_digest(loaded))
        read = functools.partial(_pieces, field=field)
        recipe = Recipe(key, read, work, _CHUNK, is_light=not tokenizer, check=lambda: _check_kinds(files, field))
        self._prepared = Prepared(files, recipe)
        super().__init__(self._prepared.data, length, "uint32" if tokenizer else "uint8", *span)

    @property
    def files(self) -> list[Path]:
        """The files that the samples come from."""
        return self._files

    def source_of(self, index: int) -> str:
        """The file, and the line or record, in which the window at `index` begins."""
        position, size = self._start_of(index), 4 if self.tokenizer else 1
        start, file, number = self._prepared.around(position * size)
        if _has_field(self._files[file], self._field):
            return formats.place(self._files[file], number)
        before = self._read(start // size, position - start // size).tolist()
        text = _tokenizer(self.tokenizer).decode(before).encode() if self.tokenizer else bytes(before)
        return f"{self._files[file]}:{number + text.count(10)}"


def check_split(dataset: str, split: str, holdout: float) -> None:
    """Raise unless these name a part of a dataset."""
    if split not in ("train", "val", "all") or not 0 < holdout < 1:
        raise InputError(f"{dataset} has split={split} and holdout={holdout}. Give train, val or all, and a fraction.")


def without_surrogates(text: str) -> str:
    """JSON can hold half of a character, which a tokenizer refuses. Scraped text has some."""
    return text if text.isascii() else text.encode(errors="replace").decode()


@functools.lru_cache(maxsize=1)
def _tokenizer(name: str) -> Any:
    return pretrained("AutoTokenizer", name)


# Which files are records


def _has_field(path: Path, field: str | None) -> bool:
    if field is None:
        return False
    return formats.has_only_records(path) or (_seems_records(path) and not _fault_as_records(path, field))


def _seems_records(path: Path) -> bool:
    """Whether a file's name, or a first record that is an object, suggests records."""
    if formats.has_records_suffix(path):
        return True
    if formats.opens_as_json(path):
        with suppress(InputError), path.open("rb") as file, closing(formats.read_records(file)) as records:
            return any(isinstance(record.value, dict) for record in itertools.islice(records, 1))
    return False


def _fault_as_records(path: Path, field: str) -> str | None:
    """Return why a file does not begin as records with this field do, or None if it does."""
    try:
        if not is_table(path):
            with path.open("rb") as file, closing(formats.read_records(file, [field])) as records:
                next(records, None)
        elif (columns := columns_of(path)) and field not in columns:
            return f"{path}:1: there is no field {field}. {suggest(field, columns)}"
    except InputError as error:
        return str(error)
    return None


def _check_kinds(files: list[Path], field: str | None) -> str:
    """Refuse to learn files that look like records as plain text. Return a warning if there are only a few.

    A corpus of code has some JSON and CSV in it. Beside real records, or in bulk, they are hardly meant as text.
    """
    if field is None:
        return ""
    plain = [path for path in files if not _has_field(path, field)]
    doubtful = list(filter(_seems_records, plain))
    if not doubtful:
        return ""
    fault = (
        f"{_fault_as_records(doubtful[0], field)} Name the text's field in the dataset's field, or leave such files "
        "out with its pattern. To train on all files as they stand, set field to null."
    )
    if len(plain) < len(files) or _size(doubtful) > _MOST_RAW_SHARE * _size(files):
        raise InputError(fault)
    return f"{len(doubtful)} of the files look like records, and are read as plain text. {fault}"


def _size(files: list[Path]) -> int:
    return sum(path.stat().st_size for path in files)


# From files to tokens


def _pieces(file: BinaryIO, field: str | None) -> Iterator[tuple[int, int, tuple[str, bool]]]:
    """The text in pieces that are tokenised apart, each with whether it ends a document."""
    if field is None or not _has_field(Path(file.name), field):
        yield from _chunks(read_text(file))
        return
    for number, record, _ in formats.read_records(file, [field]):
        if not isinstance(text := record[field], str | int | float):
            raise InputError(
                f"{formats.place(Path(file.name), number)}: {field} is a {type(text).__name__}, and not text. "
                "Name a field with text, or read conversations with runner.hf.Chat."
            )
        text, start = str(text), 0
        while len(text) - start > PIECE_BYTES:
            start += len(piece := _up_to_a_space(text[start : start + _CHUNK]))
            yield number, len(piece), (piece, False)
        yield number, len(text) - start, (text[start:], True)


def _chunks(lines: Iterator[str]) -> Iterator[tuple[int, int, tuple[str, bool]]]:
    parts, size, first = [], 0, 1
    for line in lines:
        parts.append(line)
        if (size := size + len(line)) >= _CHUNK:
            text = "".join(parts)
            is_whole = text.endswith("\n") or len(line.encode()) < PIECE_BYTES - 8
            piece = text if is_whole else _up_to_a_space(text)
            yield first, len(piece), (piece, False)
            parts, size = [text[len(piece) :]], len(text) - len(piece)
            first += piece.count("\n")
    yield first, size, ("".join(parts), True)


def _up_to_a_space(text: str) -> str:
    """Most tokenizers begin a word with its space, so a cut before one changes no token."""
    return text[:end] if (end := text.rfind(" ", len(text) // 2)) > 0 else text


def _as_bytes(items: list[Item], counts: Counter[str]) -> Iterator[Item]:
    for file, number, (text, ends_document) in items:
        yield Item(file, number, text.encode(errors="replace") + b"\n" * ends_document)


def _tokenised(tokenizer: Any, items: list[Item], counts: Counter[str]) -> Iterator[Item]:
    texts = [without_surrogates(item.value[0]) for item in items]
    if tokenizer.is_fast:  # the same tokens, without their offsets and masks
        tokenizer("", add_special_tokens=False)  # which sets its backend up
        rows = [each.ids for each in tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
    else:
        rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for (file, number, (_, ends_document)), tokens in zip(items, rows, strict=True):
        yield Item(file, number, np.array(tokens + end * ends_document, "<u4").tobytes())
