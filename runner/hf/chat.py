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

_WINDOW_ROWS = 1000  # times max_length: the characters that are packed together. Each window has one loose row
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
        self._files, loaded = list_files(path, pattern or has_records_suffix), pretrained("AutoTokenizer", tokenizer)
        self.tokenizer, self.template, self.pack = tokenizer, template and _template_text(template), pack
        self._has_labels, make = not prompts, _prompts if prompts else functools.partial(_samples, pack=pack)
        work = functools.partial(make, self._files, Template(loaded, self.template), fields, max_length)
        rules = [tokenizer_digest(loaded), self.template or loaded.chat_template, code_digest(*_CODE)]
        key = "chat", rules, max_length, pack, fields, split, holdout, prompts
        read = functools.partial(_records, fields=fields[:1] if prompts else fields, split=split, holdout=holdout)
        window = _WINDOW_ROWS * max(max_length, 512) if pack else Recipe.batch_bytes
        self._prepared = Prepared(self._files, Recipe(key, read, work, window))
        self._report(f"{path}" + f" ({split})" * (split != "all"), max_length)

    @property
    def files(self) -> list[Path]:
        """The files that the samples come from."""
        return self._files

    def __len__(self) -> int:
        return len(self._prepared)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        documents, words = _decoded(self._prepared[index])
        tokens = torch.from_numpy(words >> 1)
        sample = {"input_ids": tokens, "labels": tokens.masked_fill(torch.from_numpy(words & 1) == 0, IGNORED)}
        if self.pack:
            sample["position_ids"] = torch.cat([torch.arange(length) for _, _, length in documents])
        return sample if self._has_labels else {"input_ids": tokens}

    def source_of(self, index: int) -> str:
        """The file, and the line or record, of each conversation in the sample at `index`."""
        documents, _ = _decoded(self._prepared[index])
        return "; ".join(place(self._files[file], number) for file, number, _ in documents)

    def _report(self, name: str, max_length: int) -> None:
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
            text += f" They fill {counts['tokens'] / len(self) / max_length:.1%} of {len(self):,} packed samples."
        console.say(text)


def _template_text(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    if Path(template).is_file():
        with Path(template).open("rb") as file:
            return "".join(read_text(file))
    if Path(template).suffix in (".jinja", ".j2", ".jinja2", ".txt"):
        raise InputError(f"There is no template file {Path(template).absolute()}. Correct the path.")
    if not isinstance(text := pretrained("AutoTokenizer", template).chat_template, str):
        raise InputError(f"{template} does not have one chat template. Name another model, or a file.")
    return text


def _records(file: BinaryIO, fields: list[str], split: Split, holdout: float) -> Iterator[tuple[int, int, Any]]:
    for number, record, _ in read_records(file, fields):
        text = json.dumps(record, default=str, sort_keys=True).encode()
        if split == "all" or (zlib.crc32(text) < holdout * 2**32) == (split == "val"):
            yield number, len(text), record


def _samples(
    files: list[Path],
    template: Template,
    fields: list[str],
    max_length: int,
    items: list[Item],
    counts: Counter[str],
    pack: bool,
) -> Iterator[Item]:
    documents = []
    for file, number, record in items:
        try:
            if is_table(files[file]):
                check_fields(record, needed_fields(record, fields), has_cells=True)
            conversation = conversation_of(record, fields)
            tokens, mask = template.encode(conversation) if conversation.trained else ([], [])
        except InputError as error:
            raise InputError(f"{place(files[file], number)}: {error}") from None
        labelled = np.array(mask[:max_length], "<u4")
        labelled[:1] = 0  # nothing predicts a document's first token
        counts.update(records=1, cut=len(tokens) > max_length, unlabelled=not labelled.any())
        if labelled.any():
            counts.update(tokens=len(labelled), labels=int(labelled.sum()))
            documents.append(Item(file, number, np.array(tokens[:max_length], "<u4") * 2 + labelled))
    lengths = [len(each.value) for each in documents]
    for row in pack_rows(lengths, max_length) if pack else ([each] for each in range(len(documents))):
        yield _encoded([documents[each] for each in row])


def _prompts(
    files: list[Path], template: Template, fields: list[str], max_length: int, items: list[Item], counts: Counter[str]
) -> Iterator[Item]:
    for file, number, record in items:
        try:
            if is_table(files[file]):
                check_fields(record, needed_fields(record, fields, has_answer=False), has_cells=True)
            tokens = template.encode_prompt(prompt_of(record, fields))
        except InputError as error:
            raise InputError(f"{place(files[file], number)}: {error}") from None
        counts.update(cut=len(tokens) > max_length)
        yield _encoded([Item(file, number, np.array(tokens[-max_length:], "<u4") * 2)])


def _encoded(documents: list[Item]) -> Item:
    """A cached row: its count of documents, each one's file, number and length, and each token with a label bit."""
    head = [len(documents), *(word for file, number, words in documents for word in (file, number, len(words)))]
    row = np.concatenate([np.array(head, "<u4"), *(each.value for each in documents)])
    return documents[0]._replace(value=row.tobytes())


def _decoded(row: Item) -> tuple[list[list[int]], Any]:
    """The documents and the tokens that `_encoded` was given."""
    words = np.frombuffer(row.value, "<u4").astype(np.int64)
    return words[1 : 1 + 3 * words[0]].reshape(-1, 3).tolist(), words[1 + 3 * words[0] :]
