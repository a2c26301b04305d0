"""Which tokens of a conversation are the assistant's, under a chat template that need not say so.

A turn's place is where the text changes when that turn is replaced by a marker. The end of a turn is the special
tokens that follow an ordinary answer, whether or not the conversation goes on.
"""

import bisect
import datetime
import itertools
import os.path
import re
from contextlib import suppress
from typing import Any

import jinja2

from runner.datasets.text import without_surrogates
from runner.hf.conversations import Conversation, Message, tools_called
from runner.runtime.errors import InputError

_MARKER = "\ue000marker\ue001"
_TODAY = datetime.datetime(2025, 1, 1)  # for templates that print the date, which would change the data at a resume
_DATE_CODES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBdeFHIjmMpSTyYzZ"]
_FIXED_DATE = (  # in Jinja, since transformers hands a template no function of ours
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace({code!r}, {_TODAY.strftime(code)!r})" for code in _DATE_CODES)
    + " }}{% endmacro %}\n"
)
_PROBE = ["Kiwi one?", "Mango two.", "Papaya three?", "Quince four."]
_MEND = "Give the dataset another template."


class Template:
    """Renders and tokenises conversations. `text` is the template; by default the tokenizer's own."""

    def __init__(self, tokenizer: Any, text: str | None) -> None:
        self._tokenizer, self._text, name = tokenizer, text, tokenizer.name_or_path
        if not (text or tokenizer.chat_template):
            raise InputError(f"{name} has no chat template. Give the dataset a template: a file, or a chat model.")
        if not tokenizer.is_fast:
            raise InputError(f"{name} has no fast tokenizer, so its tokens cannot be matched to the turns.")
        self._special = set(tokenizer.added_tokens_decoder) - {tokenizer.unk_token_id} | {tokenizer.eos_token_id}
        self._special = {each for each in self._special if each is not None and tokenizer.decode([each]).strip()}
        self.ends: set[int] = set()
        self._closing: list[int] = []  # all the tokens that end a turn, of which some templates have several
        try:
            self._probe()
        except InputError as error:
            raise InputError(f"The chat template for {name} cannot be used: {error}") from None

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        """The conversation's text. With `prompt`, it ends where an answer is to begin."""
        options = {"tools": tools, "add_generation_prompt": prompt, "tokenize": False}
        try:
            template = _FIXED_DATE + self._tokenizer.get_chat_template(self._text, tools)
            text = self._tokenizer.apply_chat_template(messages, chat_template=template, **options)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise InputError(f"the template says: {str(error).rstrip('.')}. Correct that, or give another.") from None
        return without_surrogates(text)

    def encode(self, conversation: Conversation) -> tuple[list[int], list[bool]]:
        """The tokens, and whether each is to be predicted."""
        tokens, turns = self._turns(conversation)
        mask = [False] * len(tokens)
        for first, stop, end in turns:
            if end is not None and tokens[end] in self.ends:
                closes = self._closing and tokens[end : end + len(self._closing)] == self._closing
                stop = end + (len(self._closing) if closes else 1)
            elif not (stop > first and tokens[stop - 1] in self._special):  # a tool call may have an end of its own
                raise InputError(
                    "the template puts no special token after an answer, so the model would not learn to stop. "
                    "Give one that ends each answer with one of the tokenizer's, such as {{ eos_token }}."
                )
            mask[first:stop] = [True] * (stop - first)
        return tokens, mask

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        """The tokens up to where the next answer is to begin."""
        text = self.render(conversation.messages, conversation.tools, prompt=True)
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _probe(self) -> None:
        """Learn the end-of-turn tokens from conversations whose texts are known, and see that those are found."""
        roles = ["user", "assistant"] * 2
        messages = [{"role": role, "content": text} for role, text in zip(roles, _PROBE, strict=True)]
        self._has_prompt = self.render(messages[:1], prompt=True) != self.render(messages[:1])
        self._learn(Conversation(messages[:2], [1], None))
        with suppress(InputError):  # a template may be for one turn only. A longer record is then refused
            self._learn(Conversation(messages, [1, 3], None))
        self.encode(Conversation(messages[:2], [1], None))

    def _learn(self, conversation: Conversation) -> None:
        tokens, turns = self._turns(conversation)
        ends = [end for _, _, end in turns if end is not None]
        self.ends |= {tokens[end] for end in ends}
        if len(ends) == 2 and self._has_prompt:  # else the text may always end by opening another turn
            pairs = zip(tokens[ends[0] :], tokens[ends[1] :], strict=False)
            alike = itertools.takewhile(lambda pair: pair[0] == pair[1] and pair[0] in self._special, pairs)
            self._closing = [token for token, _ in alike]

    def _turns(self, conversation: Conversation) -> tuple[list[int], list[tuple[int, int, int | None]]]:
        """The tokens. And for each answer, its range of them, and the place of a special token that follows it."""
        text = self.render(conversation.messages, conversation.tools)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        tokens, offsets, turns = encoded["input_ids"], encoded["offset_mapping"], []
        for number in conversation.trained:
            span = self._span_of_calls if tools_called(conversation.messages[number]) else self._span
            start, stop = span(conversation, number, text)
            first = bisect.bisect_right(offsets, start, key=lambda each: each[1])
            if first < len(tokens) and offsets[first][0] < start and tokens[first] in self._special:
                first += 1  # the role's token has swallowed the spaces after it
            last = max(first, bisect.bisect_left(offsets, stop, key=lambda each: each[0]))
            after = (each for each in range(last, len(tokens)) if text[slice(*offsets[each])].strip())
            end = next(after, None)
            turns.append((first, last, end if end is not None and tokens[end] in self._special else None))
        return tokens, turns

    def _span(self, conversation: Conversation, number: int, text: str) -> tuple[int, int]:
        messages, _, tools = conversation
        if number == len(messages) - 1 and (word := _missing_word(messages[number]["content"], text)):
            raise InputError(f"the template leaves out or rewrites the last answer's word {word!r}. {_MEND}")
        marked = _replaced(messages, number, {"role": "assistant", "content": _MARKER})
        parts = self.render(marked, tools).split(_MARKER)
        if len(parts) != 2:
            raise InputError(
                f"the template {'leaves out or rewrites' if len(parts) < 2 else 'repeats'} an answer. {_MEND}"
            )
        before, after = parts
        start, kept = _shared(before, text), _shared(after[::-1], text[::-1])
        lost = before[start:] + after[: len(after) - kept]
        if any(len(other := each["content"].strip()) > 3 and other in lost for each in marked):
            raise InputError(f"an answer changes the template's text far from itself, so its place is unsure. {_MEND}")
        if self._has_prompt and number:  # what follows the generation prompt is the model's to write
            prompt = self.render(messages[:number], tools, prompt=True)
            start = min(start, len(prompt)) if text.startswith(prompt) else start
        return start, max(start, len(text) - kept)

    def _span_of_calls(self, conversation: Conversation, number: int, text: str) -> tuple[int, int]:
        """For an answer that calls tools. A template may need the calls to render their results, in the same turn."""
        messages, _, tools = conversation
        prompt, called = self.render(messages[:number], tools, prompt=True), self.render(messages[: number + 1], tools)
        if self._has_prompt and called.startswith(prompt) and text.startswith(called):
            start, stop = len(prompt), len(called.rstrip())
        else:
            start, stop = self._span(conversation, number, text)
            stop = min(stop, len(called)) if text.startswith(called) else stop
            for following in messages[number + 1 : number + 2]:
                marked = _replaced(messages, number + 1, following | {"content": _MARKER})
                if _shared(self.render(marked, tools), text) < stop:
                    raise InputError(f"the template does not keep a tool's result apart from its call. {_MEND}")
        if any(name not in text[start:stop] for name in tools_called(messages[number])):
            raise InputError(f"the template leaves out an answer's tool calls. {_MEND}")
        return start, stop


def _replaced(messages: list[Message], number: int, message: Message) -> list[Message]:
    return [*messages[:number], message, *messages[number + 1 :]]


def _missing_word(answer: str, text: str) -> str | None:
    """The first word of `answer` that `text` lacks. Tags do not count, since a template may write them its own way."""
    words = [] if answer.strip() in text else re.findall(r"\w+", re.sub(r"<[^<>\s]+>", " ", answer))
    return next((word for word in words if word not in text), None)


def _shared(part: str, text: str) -> int:
    """How many characters the two begin with alike."""
    return len(part) if text.startswith(part) else len(os.path.commonprefix([part, text]))  # noqa: RUF071
