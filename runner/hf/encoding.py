"""From a record to its tokens, and which of them have labels."""

import os.path
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from runner.datasets.formats import check_fields
from runner.datasets.text import DocumentMarks, without_surrogates
from runner.hf.conversations import Conversation, Reader, TextPair
from runner.hf.templates import Template
from runner.runtime.errors import InputError

RECORD = "record"  # the key under which a prompt's sample has the record that it was made of


class Document(NamedTuple):
    """The tokens of one conversation."""

    tokens: list[int]
    is_labelled: list[bool]
    is_cut: bool = False
    is_plain: bool = False  # whether it got no chat template


class Encoder:
    """Tokenises records. Each method takes one and whether it is a table's row, and returns its documents.

    Args:
        tokenizer: A fast tokenizer.
        template: The chat template. Default: the tokenizer's own, if it has one. With False there is none.
        reader: Finds the conversation in a record.
        max_length: What a longer document is cut to.
        needs_template: Whether to refuse a tokenizer without a template at once.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str | Literal[False] | None,
        reader: Reader,
        max_length: int | None,
        needs_template: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._reader = reader
        self._max_length = max_length
        self._marks = DocumentMarks.of(tokenizer)
        self.template = None
        if template is not False and (template or tokenizer.chat_template or needs_template):
            self.template = Template(tokenizer, template)

    def conversation(self, record: Any, has_cells: bool) -> list[Document]:
        """Return a record's conversation, with labels on the assistant's tokens."""
        _check_cells(record, self._reader.needed_fields, has_cells)
        return [self._fitted(self._under_template(self._reader.conversation(record)))]

    def prompt(self, record: Any, has_cells: bool) -> list[Document]:
        """Return a record's tokens up to where its answer is to begin. A prompt that is cut loses its start."""
        _check_cells(record, lambda row: self._reader.needed_fields(row, has_answer=False), has_cells)
        conversation = self._reader.prompt(record)
        text = _as_one_text(conversation)
        is_plain = text is not None and self._needs_no_template(text)
        if text is not None and is_plain:
            tokens = self._marks.begun(self._tokens_of(text))
        else:
            tokens = self._required_template().encode_prompt(conversation)
        if not tokens:
            raise InputError("this record's prompt is empty. Give it text, or remove the record.")
        check_length(len(tokens), self._tokenizer, self._max_length, "this prompt")
        kept = tokens[-self._max_length :] if self._max_length else tokens
        if len(kept) < len(tokens) and tokens[0] == self._tokenizer.bos_token_id:
            kept[0] = tokens[0]
        return [Document(kept, [False] * len(kept), len(kept) < len(tokens), is_plain)]

    def pair(self, record: Any, has_cells: bool) -> list[Document]:
        """Return a record's prompt with its chosen answer, and with its rejected one."""
        _check_cells(record, self._reader.pair_fields, has_cells)
        texts = self._reader.text_pair(record)
        # Texts without a field for their prompt are whole documents, whose turns are marked in their own way.
        if texts and (len(self._reader.pair_fields(record)) == 2 or self._needs_no_template(texts.prompt)):
            documents = self._as_plain_text(texts)
        else:
            documents = [self._under_template(conversation) for conversation in self._reader.pair(record)]
        return [self._fitted(document) for document in documents]

    def _needs_no_template(self, prompt: str) -> bool:
        """Return whether there is no template, or the prompt has been put under it already."""
        return not self.template or self.template.has_rendered(prompt)

    def _required_template(self) -> Template:
        if not self.template:
            raise InputError("its messages need a chat template. Give the dataset one: a file, or a chat model.")
        return self.template

    def _under_template(self, conversation: Conversation) -> Document:
        if not conversation.trained:
            return Document([], [])
        return Document(*self._required_template().encode(conversation))

    def _as_plain_text(self, texts: TextPair) -> list[Document]:
        """Return each answer after the prompt. A token that spans the two counts as the answer's."""
        prompt = self._marks.begun(self._tokens_of(texts.prompt))
        rows = [self._marks.whole(self._tokens_of(texts.prompt + answer)) for answer in (texts.chosen, texts.rejected)]
        shared = len(os.path.commonprefix([prompt, *rows]))  # noqa: RUF071
        return [Document(row, [index >= shared for index in range(len(row))], is_plain=True) for row in rows]

    def _tokens_of(self, text: str) -> list[int]:
        return list(self._tokenizer(without_surrogates(text), add_special_tokens=False, verbose=False)["input_ids"])

    def _fitted(self, document: Document) -> Document:
        """Return a document within `max_length`, and without a label on its first token, which nothing predicts."""
        check_length(len(document.tokens), self._tokenizer, self._max_length, "this conversation")
        tokens = document.tokens[: self._max_length]
        is_labelled = [False, *document.is_labelled[1:]][: len(tokens)]
        return Document(tokens, is_labelled, len(tokens) < len(document.tokens), document.is_plain)


def check_length(length: int, tokenizer: Any, max_length: int | None, what: str) -> None:
    """Raise if `what` has more tokens than the tokenizer's model takes, and the user has set no limit."""
    if max_length is None and length > tokenizer.model_max_length:
        raise InputError(
            f"{what} has {length:,} tokens, and the tokenizer's model takes {tokenizer.model_max_length:,}. Set "
            "max_length: to that, to cut such samples, or higher, if the model can take more."
        )


def _as_one_text(prompt: Conversation) -> str | None:
    """Return the user's message, if it is all of a prompt, or has the system prompt in it."""
    roles = [message["role"] for message in prompt.messages]
    if prompt.variables or roles not in (["user"], ["system", "user"]):
        return None
    text: str = prompt.messages[-1]["content"]
    return text if prompt.messages[0]["content"] in text else None


def _check_cells(record: Any, fields_of: Callable[[Any], Sequence[str]], has_cells: bool) -> None:
    if has_cells:
        check_fields(record, fields_of(record), has_cells=True)
