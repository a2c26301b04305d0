"""Conversations as a dataset, in which only the assistant's tokens have labels."""

import functools
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from runner.config.values import as_list
from runner.datasets.cache import Item, Prepared, Recipe
from runner.datasets.digests import code_digest, tokenizer_digest
from runner.datasets.files import Paths, list_files
from runner.datasets.formats import check_fields, has_records_suffix, place, read_records
from runner.datasets.lines import read_text
from runner.datasets.tables import is_table
from runner.datasets.text import Split, check_split
from runner.hf.conversations import conversation_of, needed_fields, prompt_of
from runner.hf.packing import pack as pack_rows
from runner.hf.templates import Template
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.hub import pretrained
from runner.tasks.task import IGNORED

# Conversations are packed a window at a time, which leaves one row partly filled. A window has this many times
# max_length characters.
_WINDOW_ROWS = 1000
_WORD = "<u4"  # the type of the numbers in a cached row
_CODE = [Path(__file__).with_name(name) for name in ("chat.py", "conversations.py", "packing.py", "templates.py")]


class Chat(Dataset[dict[str, Tensor]]):
    """Conversations under a chat template, as `input_ids` and `labels`. It needs no `data.collate`.

    A record has `messages`, or is in the shape of ShareGPT or Alpaca, or has a prompt and its answer.

    Args:
        path: A file that `runner.datasets.Records` reads, a folder, a glob, or a list of them.
        tokenizer: A name on the Hub, or a folder.
        max_length: A longer conversation is cut to this many tokens.
        pack: Whether a sample is several conversations, with `position_ids` that keep them apart.
        template: A Jinja template, its file, or a model to take it from. Default: the tokenizer's.
        fields: The field with the messages, or those with the prompt and the answer, if they have unusual names.
        split: `train`, `val` or `all`.
        holdout: The share of `val`. A record's content decides, so its copies are on the same side.
        pattern: Which files of a folder to read.
        prompts: For predictions. Each record is then a prompt without labels, less any answer at its end.
    """

    def __init__(
        self,
        path: Paths,
        tokenizer: str,
        max_length: int = 2048,
        pack: bool = False,
        template: str | None = None,
        fields: str | Sequence[str] = (),
        split: Split = "all",
        holdout: float = 0.05,
        pattern: str | None = None,
        prompts: bool = False,
    ) -> None:
        check_split("Chat", split, holdout)
        fields = as_list(fields)
        if max_length < 2 or len(fields) > 2:
            raise InputError("Chat needs a max_length of 2 or more, and at most two fields: a prompt and its answer.")
        if prompts and pack:
            raise InputError("Chat cannot pack prompts, since each needs a row of its own. Remove pack.")

        # A resume compares a dataset's parts by the names of these attributes.
        self._files = list_files(path, pattern or has_records_suffix)
        loaded_tokenizer = pretrained("AutoTokenizer", tokenizer)
        self.tokenizer = tokenizer
        self.template = _template_text(template) if template else template
        self.pack = pack
        self._has_labels = not prompts

        chat_template = Template(loaded_tokenizer, self.template)
        if prompts:
            read = functools.partial(_read_split, fields=fields[:1], split=split, holdout=holdout)
            work = functools.partial(_encode_prompts, self._files, chat_template, fields, max_length)
        else:
            read = functools.partial(_read_split, fields=fields, split=split, holdout=holdout)
            work = functools.partial(_encode_conversations, self._files, chat_template, fields, max_length, pack=pack)
        window = Recipe.batch_bytes
        if pack:
            window = _WINDOW_ROWS * max(max_length, 512)
        rules = [
            tokenizer_digest(loaded_tokenizer),
            self.template or loaded_tokenizer.chat_template,
            code_digest(*_CODE),
        ]
        key = ("chat", rules, max_length, pack, fields, split, holdout, prompts)
        self._prepared = Prepared(self._files, Recipe(key, read, work, window))

        name = f"{path}" if split == "all" else f"{path} ({split})"
        self._report(name, max_length)

    @property
    def files(self) -> list[Path]:
        """The files that the samples come from."""
        return self._files

    def __len__(self) -> int:
        return len(self._prepared)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        documents, words = _read_row(self._prepared[index])
        tokens = torch.from_numpy(words >> 1)
        if not self._has_labels:
            return {"input_ids": tokens}
        is_unlabelled = torch.from_numpy(words & 1) == 0
        sample = {"input_ids": tokens, "labels": tokens.masked_fill(is_unlabelled, IGNORED)}
        if self.pack:
            sample["position_ids"] = torch.cat([torch.arange(length) for _, _, length in documents])
        return sample

    def source_of(self, index: int) -> str:
        """Return the file, and the line or record, of each conversation in the sample at `index`."""
        documents, _ = _read_row(self._prepared[index])
        return "; ".join(place(self._files[file], number) for file, number, _ in documents)

    def _report(self, name: str, max_length: int) -> None:
        """Print what was made of the records, or raise if none of them has anything to learn from."""
        counts = self._prepared.counts
        if not self._has_labels:
            console.say(f"{name}: {len(self):,} prompts. {counts['cut']:,} were cut to their last {max_length} tokens.")
            return
        if counts["records"] and not len(self):
            raise InputError(
                f"None of the {counts['records']:,} conversations in {name} has an assistant's word within its "
                f"first {max_length} tokens. Raise max_length, or check their roles. For predictions, set prompts."
            )
        text = (
            f"{name}: {counts['records']:,} conversations, with labels on {counts['labels']:,} of {counts['tokens']:,} "
            f"tokens. {counts['cut']:,} were cut at {max_length} tokens, and {counts['unlabelled']:,} left out for "
            "having no label."
        )
        if self.pack and len(self):
            fill = counts["tokens"] / len(self) / max_length
            text += f" They fill {fill:.1%} of {len(self):,} packed samples."
        console.say(text)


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


def _read_split(file: BinaryIO, fields: list[str], split: Split, holdout: float) -> Iterator[tuple[int, int, Any]]:
    """Yield the number, the size and the value of each record of a file that belongs to the split."""
    for number, record, _ in read_records(file, fields):
        text = json.dumps(record, default=str, sort_keys=True).encode()
        if split != "all":
            is_held_out = zlib.crc32(text) < holdout * 2**32
            if is_held_out != (split == "val"):
                continue
        yield number, len(text), record


def _encode_conversations(
    files: list[Path],
    template: Template,
    fields: list[str],
    max_length: int,
    items: list[Item],
    counts: Counter[str],
    pack: bool,
) -> Iterator[Item]:
    """Yield the cached rows for some records, and add to the `counts`. A record with no label is left out."""
    documents = []
    for file, number, record in items:
        tokens: list[int] = []
        mask: list[bool] = []
        try:
            if is_table(files[file]):
                check_fields(record, needed_fields(record, fields), has_cells=True)
            conversation = conversation_of(record, fields)
            if conversation.trained:
                tokens, mask = template.encode(conversation)
        except InputError as error:
            raise InputError(f"{place(files[file], number)}: {error}") from None

        label_bits = np.array(mask[:max_length], _WORD)
        label_bits[:1] = 0  # nothing predicts a document's first token
        counts.update(records=1, cut=len(tokens) > max_length, unlabelled=not label_bits.any())
        if label_bits.any():
            counts.update(tokens=len(label_bits), labels=int(label_bits.sum()))
            words = np.array(tokens[:max_length], _WORD) * 2 + label_bits
            documents.append(Item(file, number, words))

    if pack:
        lengths = [len(document.value) for document in documents]
        for row in pack_rows(lengths, max_length):
            yield _make_row([documents[index] for index in row])
    else:
        for document in documents:
            yield _make_row([document])


def _encode_prompts(
    files: list[Path], template: Template, fields: list[str], max_length: int, items: list[Item], counts: Counter[str]
) -> Iterator[Item]:
    """Yield a cached row with each record's prompt, and add to the `counts`. A long prompt loses its start."""
    for file, number, record in items:
        try:
            if is_table(files[file]):
                check_fields(record, needed_fields(record, fields, has_answer=False), has_cells=True)
            tokens = template.encode_prompt(prompt_of(record, fields))
        except InputError as error:
            raise InputError(f"{place(files[file], number)}: {error}") from None
        counts.update(cut=len(tokens) > max_length)
        words = np.array(tokens[-max_length:], _WORD) * 2
        yield _make_row([Item(file, number, words)])


def _make_row(documents: list[Item]) -> Item:
    """Return the cached row for the documents of one sample.

    A row has the count of its documents, then each one's file, number and length, and then a word for each token. That
    word is twice the token, plus 1 if the token has a label.
    """
    header = [len(documents)]
    for file, number, words in documents:
        header += [file, number, len(words)]
    row = np.concatenate([np.array(header, _WORD), *(document.value for document in documents)])
    return documents[0]._replace(value=row.tobytes())


def _read_row(row: Item) -> tuple[list[list[int]], Any]:
    """Return the file, the number and the length of each document in a cached row, and the words of all its tokens."""
    words = np.frombuffer(row.value, _WORD).astype(np.int64)
    header_end = 1 + 3 * words[0]
    documents = words[1:header_end].reshape(-1, 3).tolist()
    return documents, words[header_end:]
