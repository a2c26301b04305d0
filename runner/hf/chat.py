"""Conversations as datasets, in which only the assistant's tokens have labels."""

import functools
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from runner.config.values import as_list
from runner.datasets.cache import Item, Prepared, Recipe
from runner.datasets.digests import code_digest, tokenizer_digest
from runner.datasets.files import Paths, list_files
from runner.datasets.formats import has_records_suffix, place, read_records
from runner.datasets.lines import read_text
from runner.datasets.tables import is_table
from runner.datasets.text import Split, check_split
from runner.hf.conversations import Reader
from runner.hf.encoding import RECORD, Document, Encoder
from runner.hf.packing import pack as pack_rows
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.hub import pretrained
from runner.tasks.task import IGNORED

# Conversations are packed a window at a time, which leaves one row partly filled. A window has this many times
# a row's length in characters.
_WINDOW_ROWS = 1000
_PACKED_LENGTH = 2048  # where no max_length is set
_WORD = "<u4"  # the type of the numbers in a cached row
_MODULES = ("chat", "conversations", "encoding", "messages", "packing", "templates")
_CODE = [Path(__file__).with_name(f"{name}.py") for name in _MODULES]

Kind = Literal["conversations", "prompts", "pairs"]


class Conversations(Dataset[Any]):
    """The base of the datasets here: the records of some files, tokenised once and kept in the cache."""

    def __init__(
        self,
        kind: Kind,
        path: Paths,
        tokenizer: str,
        max_length: int | None,
        pack: bool,
        template: str | Literal[False] | None,
        reader: Reader,
        split: Split,
        holdout: float,
        pattern: str | None,
    ) -> None:
        check_split(type(self).__name__, split, holdout)
        if max_length is not None and max_length < 2:
            raise InputError(f"{type(self).__name__} needs a max_length of 2 or more.")

        # A resume compares a dataset's parts by the names of these attributes.
        self._files = list_files(path, pattern or has_records_suffix)
        self.tokenizer = tokenizer
        self.template = _template_text(template) if template else template
        self.pack = pack
        self._has_labels = kind != "prompts"

        loaded_tokenizer = pretrained("AutoTokenizer", tokenizer)
        encoder = Encoder(loaded_tokenizer, self.template, reader, max_length, needs_template=kind == "conversations")
        room = (max_length or min(_PACKED_LENGTH, loaded_tokenizer.model_max_length)) if pack else None
        needed = reader.fields[:1] if kind == "prompts" else reader.fields
        read = functools.partial(_read_split, fields=needed, split=split, holdout=holdout)
        work = functools.partial(_make_rows, kind, self._files, encoder, room)
        rules = [
            tokenizer_digest(loaded_tokenizer),
            loaded_tokenizer.model_max_length,
            loaded_tokenizer.chat_template if self.template is None else self.template,
            code_digest(*_CODE),
        ]
        key = ("chat", kind, rules, max_length, pack, reader, split, holdout)
        window = _WINDOW_ROWS * max(room, 512) if room else Recipe.batch_bytes
        self._prepared = Prepared(self._files, Recipe(key, read, work, window))
        self._report(kind, f"{path}" if split == "all" else f"{path} ({split})", max_length, room)

    @property
    def files(self) -> list[Path]:
        """The files that the samples come from."""
        return self._files

    @property
    def uses_template(self) -> bool:
        """Whether any record was put under a chat template."""
        return self._prepared.counts["plain"] < self._prepared.counts["records"]

    def __len__(self) -> int:
        return len(self._prepared)

    def source_of(self, index: int) -> str:
        """Return the file, and the line or record, of each conversation in the sample at `index`."""
        documents, _, _ = _read_row(self._prepared[index])
        return "; ".join(dict.fromkeys(place(self._files[file], number) for file, number, _ in documents))

    def _report(self, kind: Kind, name: str, max_length: int | None, room: int | None) -> None:
        """Print what was made of the records, or raise if none of them has anything to learn from."""
        counts = self._prepared.counts
        text = f"{name}: {counts['records']:,} {kind}"
        if kind == "prompts":
            cut = f" {counts['cut']:,} were cut to their last {max_length} tokens." if max_length else ""
            console.say(f"{text}.{cut}")
            return
        if counts["records"] and not len(self):
            cause = (
                f"within its first {max_length} tokens. Raise max_length" if max_length else "to train on. Give some"
            )
            raise InputError(f"None of the {counts['records']:,} {kind} in {name} has an assistant's word {cause}.")
        text += f", with labels on {counts['labels']:,} of {counts['tokens']:,} tokens."
        if max_length:
            text += f" {counts['cut']:,} were cut at {max_length} tokens."
        if counts["unlabelled"]:
            text += f" {counts['unlabelled']:,} were left out for having no label."
        if room and len(self):
            text += f" They fill {counts['tokens'] / len(self) / room:.1%} of {len(self):,} packed samples."
        console.say(text)


class Chat(Conversations):
    """Conversations under a chat template, as `input_ids` and `labels`. It needs no `data.collate`.

    A record has `messages`, or is in the shape of ShareGPT or Alpaca, or has a prompt and its answer.

    Args:
        path: A file that `runner.datasets.Records` reads, a folder, a glob, or a list of them.
        tokenizer: A name on the Hub, or a folder.
        max_length: A longer conversation is cut to this many tokens. Default: none is cut.
        pack: Whether a sample is several conversations, with `position_ids` that keep them apart. They fill
            `max_length`, or else 2,048 tokens.
        template: A Jinja template, its file, or a model to take it from. Default: the tokenizer's.
        fields: The field with the messages, or those with the prompt and the answer, if they have unusual names.
        split: `train`, `val` or `all`.
        holdout: The share of `val`. A record's content decides, so its copies are on the same side.
        pattern: Which files of a folder to read.
        prompts: For predictions and GRPO. Each record is then a prompt without labels, less any answer at its end.
        drop: Fields of records or of messages to pass over.
    """

    def __init__(
        self,
        path: Paths,
        tokenizer: str,
        max_length: int | None = None,
        pack: bool = False,
        template: str | None = None,
        fields: str | Sequence[str] = (),
        split: Split = "all",
        holdout: float = 0.05,
        pattern: str | None = None,
        prompts: bool = False,
        drop: str | Sequence[str] = (),
    ) -> None:
        reader = Reader(as_list(fields), as_list(drop))
        if len(reader.fields) > 2:
            raise InputError("Chat takes at most two fields: a prompt and its answer.")
        if prompts and pack:
            raise InputError("Chat cannot pack prompts, since each needs a row of its own. Remove pack.")
        kind: Kind = "prompts" if prompts else "conversations"
        super().__init__(kind, path, tokenizer, max_length, pack, template, reader, split, holdout, pattern)

    def __getitem__(self, index: int) -> dict[str, Any]:
        documents, words, record = _read_row(self._prepared[index])
        sample: dict[str, Any] = _tokens_and_labels(words)
        if not self._has_labels:
            return {"input_ids": sample["input_ids"], RECORD: json.loads(record)}
        if self.pack:
            sample["position_ids"] = torch.cat([torch.arange(length) for _, _, length in documents])
        return sample


class Pairs(Conversations):
    """Preferences for `DPO`: a prompt with a chosen and a rejected answer. It needs no `data.collate`.

    A sample has `input_ids` and `labels` under `chosen` and under `rejected`.

    Args:
        path: A file that `runner.datasets.Records` reads, a folder, a glob, or a list of them.
        tokenizer: A name on the Hub, or a folder.
        max_length: A longer prompt with its answer is cut to this many tokens. Default: none is cut.
        template: A Jinja template, its file, or a model to take it from. Default: the tokenizer's. With False, or
            where there is none, an answer simply follows its prompt's text.
        fields: Those with the prompt, the chosen answer and the rejected one, if they have unusual names.
        split: `train`, `val` or `all`.
        holdout: The share of `val`. A record's content decides, so its copies are on the same side.
        pattern: Which files of a folder to read.
        drop: Fields of records or of messages to pass over.
    """

    def __init__(
        self,
        path: Paths,
        tokenizer: str,
        max_length: int | None = None,
        template: str | Literal[False] | None = None,
        fields: Sequence[str] = (),
        split: Split = "all",
        holdout: float = 0.05,
        pattern: str | None = None,
        drop: str | Sequence[str] = (),
    ) -> None:
        reader = Reader(as_list(fields), as_list(drop))
        if len(reader.fields) not in (0, 2, 3):
            raise InputError("Pairs takes the fields of a prompt, a chosen and a rejected answer, or the last two.")
        super().__init__("pairs", path, tokenizer, max_length, False, template, reader, split, holdout, pattern)

    def __getitem__(self, index: int) -> dict[str, dict[str, Tensor]]:
        ((_, _, length), _), words, _ = _read_row(self._prepared[index])
        return {"chosen": _tokens_and_labels(words[:length]), "rejected": _tokens_and_labels(words[length:])}


def _template_text(template: str) -> str:
    """Return the text of a chat template that is given as text, as a file, or as the name of a model."""
    if "{{" in template or "{%" in template:
        return template
    path = Path(template)
    if path.is_file():
        with path.open("rb") as file:
            return "".join(read_text(file))
    if path.suffix in (".jinja", ".j2", ".jinja2", ".txt"):
        raise InputError(f"There is no template file {path.absolute()}. Correct the path.")
    text = pretrained("AutoTokenizer", template).chat_template
    if not isinstance(text, str):
        raise InputError(f"{template} does not have one chat template. Name another model, or a file.")
    return text


def _read_split(file: BinaryIO, fields: Sequence[str], split: Split, holdout: float) -> Iterator[tuple[int, int, Any]]:
    """Yield the number, the size and the value of each record of a file that belongs to the split."""
    for number, record, _ in read_records(file, fields, may_be_one_object=True):
        text = json.dumps(record, default=str, sort_keys=True).encode()
        if split != "all":
            is_held_out = zlib.crc32(text) < holdout * 2**32
            if is_held_out != (split == "val"):
                continue
        yield number, len(text), record


# A cached row has the count of its documents, then each one's file, number and length, and then a word for each token.
# That word is twice the token, plus 1 if the token has a label. A prompt's row ends with its record, as JSON.


def _make_rows(
    kind: Kind, files: list[Path], encoder: Encoder, room: int | None, items: list[Item], counts: Counter[str]
) -> Iterator[Item]:
    """Yield the cached rows for some records, and add to the `counts`. A record with no label is left out."""
    encoders: dict[Kind, Callable[[Any, bool], list[Document]]] = {
        "conversations": encoder.conversation,
        "prompts": encoder.prompt,
        "pairs": encoder.pair,
    }
    to_pack = []
    for file, number, record in items:
        try:
            documents = encoders[kind](record, is_table(files[file]))
        except InputError as error:
            raise InputError(f"{place(files[file], number)}: {error}") from None
        counts.update(records=1, cut=any(document.is_cut for document in documents), plain=documents[0].is_plain)
        words = [Item(file, number, _words(document)) for document in documents]
        if kind == "prompts":
            yield _make_row(words, json.dumps(record, default=str).encode())
        elif not all(any(document.is_labelled) for document in documents):
            counts.update(unlabelled=1)
        else:
            for document in documents:
                counts.update(tokens=len(document.tokens), labels=sum(document.is_labelled))
            if room:
                to_pack += words
            else:
                yield _make_row(words)
    if room:
        for row in pack_rows([len(document.value) for document in to_pack], room):
            yield _make_row([to_pack[index] for index in row])


def _words(document: Document) -> Any:
    return np.array(document.tokens, _WORD) * 2 + np.array(document.is_labelled, _WORD)


def _make_row(documents: list[Item], record: bytes = b"") -> Item:
    header = [len(documents)]
    for file, number, words in documents:
        header += [file, number, len(words)]
    row = np.concatenate([np.array(header, _WORD), *(document.value for document in documents)])
    return documents[0]._replace(value=row.tobytes() + record)


def _read_row(row: Item) -> tuple[list[list[int]], Any, bytes]:
    """Return the file, the number and the length of each document in a cached row, its words, and its record."""
    size = np.dtype(_WORD).itemsize
    words = np.frombuffer(row.value, _WORD, len(row.value) // size).astype(np.int64)
    header_end = 1 + 3 * words[0]
    documents = words[1:header_end].reshape(-1, 3).tolist()
    end = header_end + sum(length for _, _, length in documents)
    return documents, words[header_end:end], row.value[end * size :]


def _tokens_and_labels(words: Any) -> dict[str, Tensor]:
    tokens = torch.from_numpy(words >> 1)
    is_unlabelled = torch.from_numpy(words & 1) == 0
    return {"input_ids": tokens, "labels": tokens.masked_fill(is_unlabelled, IGNORED)}
