"""Which tokens of a conversation are the assistant's, under a chat template that need not say so.

A turn's place is where the text changes when that turn is replaced by a marker. The end of a turn is the special
tokens that follow an ordinary answer, whether or not the conversation goes on.
"""

import bisect
import datetime
import inspect
import os.path
import re
from contextlib import suppress
from typing import Any, NamedTuple

import jinja2

from runner.datasets.text import without_surrogates
from runner.hf.conversations import Conversation
from runner.hf.messages import DROP_ADVICE, REASONING_FIELDS, Message, tools_called
from runner.runtime.errors import InputError

_MARKER = "\ue000marker\ue001"
_TODAY = datetime.datetime(2025, 1, 1)  # for templates that print the date, which would change the data at a resume
_PROBE_TURNS = (
    ("user", "Kiwi one?"),
    ("assistant", "Mango two."),
    ("user", "Papaya three?"),
    ("assistant", "Quince four."),
)
_PROMPT_VARIABLES = ("tools", "documents")
_ADVICE = "Give the dataset another template."


def _fixed_date_macro() -> str:
    """Return a `strftime_now` that formats `_TODAY`. It is Jinja, since transformers hands on no function of ours."""
    filters = ""
    for flag in ("", "-"):
        for letter in "aAbBdeFHIjmMpSTyYzZ":
            code = f"%{flag}{letter}"
            filters += f" | replace({code!r}, {_TODAY.strftime(code)!r})"
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


_FIXED_DATE_MACRO = _fixed_date_macro()


class _Answer(NamedTuple):
    """Where an answer is among a conversation's tokens."""

    start: int
    stop: int
    end_index: int | None  # of the next token that is not blank, if that is a special token


class Template:
    """Renders and tokenises conversations.

    Args:
        tokenizer: A fast tokenizer.
        text: The chat template. Default: the tokenizer's own.
    """

    def __init__(self, tokenizer: Any, text: str | None) -> None:
        name = tokenizer.name_or_path
        if not text and not tokenizer.chat_template:
            raise InputError(f"{name} has no chat template. Give the dataset a template: a file, or a chat model.")
        if not tokenizer.is_fast:
            raise InputError(f"{name} has no fast tokenizer, so its tokens cannot be matched to the turns.")
        self._tokenizer = tokenizer
        self._text = text
        self._special_tokens = special_tokens(tokenizer)
        self._reserved_names = set(inspect.signature(tokenizer.apply_chat_template).parameters) - set(_PROMPT_VARIABLES)

        # These are learned from the template.
        self.ends: set[int] = set()  # the tokens that come first after an answer
        self._closing_tokens: list[int] = []  # all the tokens that end a turn, of which some templates have several
        self._has_generation_prompt = False
        self._before_answer = ""  # the text between a user's words and the answer
        try:
            self._probe()
        except InputError as error:
            raise InputError(f"The chat template for {name} cannot be used: {error}") from None

    def render(self, messages: list[Message], variables: dict[str, Any], prompt: bool = False) -> str:
        """Return the conversation's text. With `prompt`, it ends where an answer is to begin."""
        for name in self._reserved_names.intersection(variables):
            raise InputError(f"chat_template_kwargs has {name}, which is no variable of a template. Remove it.")
        try:
            template = _FIXED_DATE_MACRO + self._tokenizer.get_chat_template(self._text, variables.get("tools"))
            text = self._tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=prompt, tokenize=False, **variables
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise InputError(f"the template says: {str(error).rstrip('.')}. Correct that, or give another.") from None
        return without_surrogates(text)

    def encode(self, conversation: Conversation) -> tuple[list[int], list[bool]]:
        """Return the conversation's tokens, and whether each is to be predicted."""
        tokens, answers = self._locate_answers(conversation)
        mask = [False] * len(tokens)
        for answer in answers:
            stop = self._stop_of_turn(tokens, answer)
            mask[answer.start : stop] = [True] * (stop - answer.start)
        return tokens, mask

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        """Return the conversation's tokens up to where the next answer is to begin."""
        text = self.render(conversation.messages, conversation.variables, prompt=True)
        self._check_whole(conversation, text, prompt=True)
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def has_rendered(self, prompt: str) -> bool:
        """Return whether a text has been put under this template already."""
        if self._before_answer and self._before_answer in prompt:
            return True
        return prompt.rstrip().endswith(tuple(self._tokenizer.decode([token]) for token in self.ends))

    def _check_whole(self, conversation: Conversation, text: str, prompt: bool = False) -> None:
        """Raise if the conversation's `text` lacks a part of its prompt or its last reasoning, or doubles a turn."""
        messages, trained, variables = conversation
        for name in variables.keys() & _PROMPT_VARIABLES:
            if self.render(messages, variables | {name: None}, prompt) == text:
                raise InputError(f"the template leaves out the record's {name}. {_ADVICE} {DROP_ADVICE}")
        for message in messages:
            if message["role"] != "assistant" and _is_left_out(message["content"], text):
                raise InputError(f"the template leaves out a {message['role']} message. {_ADVICE}")
            if (
                message["role"] == "user"
                and self._before_answer
                and message["content"].rstrip().endswith(self._before_answer)
            ):
                raise InputError("a user's message is under the template already. Give the words alone.")
        last = len(messages) - 1
        if last in trained and messages[last].get(REASONING_FIELDS[0]):
            bare = {key: value for key, value in messages[last].items() if key not in REASONING_FIELDS}
            if self.render([*messages[:last], bare], variables) == text:
                raise InputError(
                    f"the template leaves out the last answer's reasoning ({' or '.join(REASONING_FIELDS)}). "
                    f"{_ADVICE} {DROP_ADVICE}"
                )

    def _stop_of_turn(self, tokens: list[int], answer: _Answer) -> int:
        """Return the index after the tokens that end an answer's turn."""
        if answer.end_index is not None and tokens[answer.end_index] in self.ends:
            after_closing = answer.end_index + len(self._closing_tokens)
            if self._closing_tokens and tokens[answer.end_index : after_closing] == self._closing_tokens:
                return after_closing
            return answer.end_index + 1
        # A tool call may have an end of its own.
        if answer.stop > answer.start and tokens[answer.stop - 1] in self._special_tokens:
            return answer.stop
        raise InputError(
            "the template puts no special token after an answer, so the model would not learn to stop. "
            "Give one that ends each answer with one of the tokenizer's, such as {{ eos_token }}."
        )

    def _probe(self) -> None:
        """Learn the end-of-turn tokens from conversations whose texts are known, and check that those can be found."""
        messages = [{"role": role, "content": content} for role, content in _PROBE_TURNS]
        one_answer = Conversation(messages[:2], trained=[1], variables={})
        two_answers = Conversation(messages, trained=[1, 3], variables={})

        self._has_generation_prompt = self.render(messages[:1], {}, prompt=True) != self.render(messages[:1], {})
        marked = self.render([{"role": "user", "content": _MARKER}], {}, prompt=True)
        self._before_answer = marked.rpartition(_MARKER)[2].strip()
        self._learn_ends(one_answer)
        with suppress(InputError):  # a template may be for one turn only. A longer record is then refused
            self._learn_ends(two_answers)
        self.encode(one_answer)

    def _learn_ends(self, conversation: Conversation) -> None:
        """Note the special token after each answer and, given two answers, all those that follow both alike."""
        tokens, answers = self._locate_answers(conversation)
        end_indices = [answer.end_index for answer in answers if answer.end_index is not None]
        self.ends.update(tokens[index] for index in end_indices)

        # Without a generation prompt, the text may always end by opening another turn.
        if len(end_indices) != 2 or not self._has_generation_prompt:
            return
        self._closing_tokens = []
        for after_first, after_second in zip(tokens[end_indices[0] :], tokens[end_indices[1] :], strict=False):
            if after_first != after_second or after_first not in self._special_tokens:
                break
            self._closing_tokens.append(after_first)

    def _locate_answers(self, conversation: Conversation) -> tuple[list[int], list[_Answer]]:
        """Return the conversation's tokens, and where each of its trained answers is among them."""
        text = self.render(conversation.messages, conversation.variables)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        tokens = encoded["input_ids"]
        offsets = encoded["offset_mapping"]  # each token's start and stop in the text

        answers = []
        for number in conversation.trained:
            if tools_called(conversation.messages[number]):
                text_start, text_stop = self._span_of_calls(conversation, number, text)
            else:
                text_start, text_stop = self._span_of_answer(conversation, number, text)

            start = bisect.bisect_right(offsets, text_start, key=lambda offset: offset[1])
            if start < len(tokens) and offsets[start][0] < text_start and tokens[start] in self._special_tokens:
                start += 1  # the role's token has swallowed the spaces after it
            stop = max(start, bisect.bisect_left(offsets, text_stop, key=lambda offset: offset[0]))

            end_index = _next_not_blank(text, offsets, stop)
            if end_index is not None and tokens[end_index] not in self._special_tokens:
                end_index = None
            answers.append(_Answer(start, stop, end_index))
        self._check_whole(conversation, text)
        return tokens, answers

    def _span_of_answer(self, conversation: Conversation, number: int, text: str) -> tuple[int, int]:
        """Return the start and the stop of the message at index `number` in `text`, the conversation's rendering."""
        messages, _, variables = conversation
        if number == len(messages) - 1:
            word = _missing_word(messages[number]["content"], text)
            if word:
                raise InputError(f"the template leaves out or rewrites the last answer's word {word!r}. {_ADVICE}")

        marked = _with_message(messages, number, {"role": "assistant", "content": _MARKER})
        parts = self.render(marked, variables).split(_MARKER)
        if len(parts) < 2:
            raise InputError(f"the template leaves out or rewrites an answer. {_ADVICE}")
        if len(parts) > 2:
            raise InputError(f"the template repeats an answer. {_ADVICE}")
        before, after = parts

        # The answer is what lies between the parts that the two renderings share.
        start = _common_prefix_length(before, text)
        suffix_length = _common_prefix_length(after[::-1], text[::-1])
        changed = before[start:] + after[: len(after) - suffix_length]
        for message in marked:
            content = message["content"].strip()
            if len(content) > 3 and content in changed:
                raise InputError(
                    f"an answer changes the template's text far from itself, so its place is unsure. {_ADVICE}"
                )

        if self._has_generation_prompt and number > 0:  # what follows the generation prompt is the model's to write
            prompt = self.render(messages[:number], variables, prompt=True)
            if text.startswith(prompt):
                start = min(start, len(prompt))
        return start, max(start, len(text) - suffix_length)

    def _span_of_calls(self, conversation: Conversation, number: int, text: str) -> tuple[int, int]:
        """Return the start and the stop in `text` of an answer that calls tools.

        A marker alone cannot find it, since a template may need the calls to render their results, in the same turn.
        """
        messages, _, variables = conversation
        prompt = self.render(messages[:number], variables, prompt=True)
        through_calls = self.render(messages[: number + 1], variables)
        if self._has_generation_prompt and through_calls.startswith(prompt) and text.startswith(through_calls):
            start = len(prompt)
            stop = len(through_calls.rstrip())
        else:
            start, stop = self._span_of_answer(conversation, number, text)
            if text.startswith(through_calls):
                stop = min(stop, len(through_calls))
            if number + 1 < len(messages):
                marked = _with_message(messages, number + 1, messages[number + 1] | {"content": _MARKER})
                next_message_start = _common_prefix_length(self.render(marked, variables), text)
                if next_message_start < stop:
                    raise InputError(f"the template does not keep a tool's result apart from its call. {_ADVICE}")
        if any(name not in text[start:stop] for name in tools_called(messages[number])):
            raise InputError(f"the template leaves out an answer's tool calls. {_ADVICE}")
        return start, stop


def special_tokens(tokenizer: Any) -> set[int]:
    """Return the tokens that may end a turn: the end of text, and added tokens that are neither unknown nor blank."""
    tokens = set(tokenizer.added_tokens_decoder)
    tokens.discard(tokenizer.unk_token_id)
    if tokenizer.eos_token_id is not None:
        tokens.add(tokenizer.eos_token_id)
    return {token for token in tokens if tokenizer.decode([token]).strip()}


def _next_not_blank(text: str, offsets: list[tuple[int, int]], first_index: int) -> int | None:
    """Return the index of the first token from `first_index` on that is more than white space."""
    for index in range(first_index, len(offsets)):
        start, stop = offsets[index]
        if text[start:stop].strip():
            return index
    return None


def _with_message(messages: list[Message], number: int, message: Message) -> list[Message]:
    """Return a copy of `messages` with `message` in place of the one at index `number`."""
    return [*messages[:number], message, *messages[number + 1 :]]


def _missing_word(answer: str, text: str) -> str | None:
    """Return the first word of `answer` that `text` lacks. Tags do not count: a template may write them its own way."""
    if answer.strip() in text:
        return None
    without_tags = re.sub(r"<[^<>\s]+>", " ", answer)
    words: list[str] = re.findall(r"\w+", without_tags)
    for word in words:
        if word not in text:
            return word
    return None


def _is_left_out(content: str, text: str) -> bool:
    """Return whether `text` has none of a message's words."""
    if content.strip() in text:
        return False
    words = re.findall(r"\w+", content)
    return bool(words) and not any(word in text for word in words)


def _common_prefix_length(part: str, text: str) -> int:
    if text.startswith(part):  # the usual case, which this finds far sooner
        return len(part)
    return len(os.path.commonprefix([part, text]))  # noqa: RUF071
