"""Text for a language model."""

import bisect
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np

from runner.datasets.files import Paths, cached, json_records, list_files, text_lines
from runner.datasets.tokens import TokenFile, write_tokens
from runner.hf.hub import pretrained
from runner.runtime.errors import InputError

_CHUNK = 2**18  # characters, or bytes, tokenised at a time
_START = np.dtype([("token", "<u8"), ("file", "<u4"), ("line", "<u8")])  # where a piece of text begins


class Text(TokenFile):
    """Text and JSON Lines files, tokenised once and cut into windows, as `TokenFile` gives them.

    Args:
        path: A file, a folder, or a list of them.
        length: The tokens in a window.
        split: `train`, `val` or `all`.
        tokenizer: A name on the Hugging Face Hub, or a folder. Default: the tokens are bytes.
        holdout: The share of `val`: of whole files where there are ten or more, else of the text's end.
        pattern: Which files of a folder to read.
        field: Where the text is in the lines of a `.jsonl` file.
    """

    def __init__(
        self,
        path: Paths,
        length: int,
        split: Literal["train", "val", "all"] = "all",
        tokenizer: str | None = None,
        holdout: float = 0.05,
        pattern: str = "**/*",
        field: str = "text",
    ) -> None:
        if split not in ("train", "val", "all") or not 0 < holdout < 1:
            raise InputError(f"Text has split={split} and holdout={holdout}. Give train, val or all, and a fraction.")
        files, span = list_files(path, pattern), (0.0, 1.0)
        if split != "all" and len(files) >= 10:
            count = min(len(files) - 1, max(1, round(len(files) * holdout)))
            held_out = {files[(2 * index + 1) * len(files) // (2 * count)] for index in range(count)}
            files = [file for file in files if (file in held_out) == (split == "val")]
        elif split != "all":
            span = (0.0, 1 - holdout) if split == "train" else (1 - holdout, 1.0)
        dtype = "uint32" if tokenizer else "uint8"
        tokenizer_files = list_files(tokenizer, "*.json") if tokenizer and Path(tokenizer).is_dir() else []
        self._files, self._tokenizer = files, tokenizer

        def make(target: Path) -> None:
            with (starts := target.with_name(f"{target.name}.starts")).open("wb") as file:
                write_tokens(_tokens(files, tokenizer, field, file), target, dtype)
            starts.replace(target.with_suffix(".starts"))

        super().__init__(cached([*files, *tokenizer_files], ("text", 2, tokenizer, field), make), length, dtype, *span)

    def source_of(self, index: int) -> str:
        """The file and line in which a window begins."""
        position, starts = self._start_of(index), np.memmap(self._path.with_suffix(".starts"), _START, "r")
        first, number, line = starts[bisect.bisect(starts["token"], position) - 1].tolist()
        if self._files[number].suffix != ".jsonl":
            before = self._read(first, position - first).tolist()
            text = _tokenizer(self._tokenizer).decode(before).encode() if self._tokenizer else bytes(before)
            line += text.count(b"\n")
        return f"{self._files[number]}:{line}"


def _tokens(files: list[Path], tokenizer: str | None, field: str, starts: IO[bytes]) -> Iterator[Sequence[int]]:
    encode, end = _encoder(tokenizer)
    position = 0
    for number, file in enumerate(files):
        for document in _documents(file, field):
            for line, text in document:
                starts.write(np.array((position, number, line), _START).tobytes())
                yield (tokens := encode(text))
                position += len(tokens)
            yield end
            position += len(end)


@functools.lru_cache(maxsize=1)
def _tokenizer(name: str) -> Any:
    return pretrained("AutoTokenizer", name)


def _encoder(name: str | None) -> tuple[Callable[[str], Sequence[int]], Sequence[int]]:
    """What makes tokens of a text, and the tokens that end a document."""
    if not name:
        return lambda text: text.encode(errors="replace"), b"\n"
    tokenizer = pretrained("AutoTokenizer", name)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return lambda text: tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], end


def _documents(file: Path, field: str) -> Iterator[Iterable[tuple[int, str]]]:
    """Each in pieces, with the lines in which those begin."""
    if file.suffix == ".jsonl":
        yield from ([(line, str(record[field]))] for line, _, record in json_records(file, [field]))
    else:
        yield _chunks(file)


def _chunks(path: Path) -> Iterator[tuple[int, str]]:
    lines, size, first = [], 0, 1
    for number, _, line in text_lines(path):
        lines.append(line)
        size += len(line)
        if size >= _CHUNK:
            yield first, "".join(lines)
            lines, size, first = [], 0, number + 1
    yield first, "".join(lines)
