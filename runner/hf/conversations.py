"""From the usual shapes of a fine-tuning record to a conversation: a prompt with its answer, or with two."""

import itertools
import math
import os.path
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from runner.hf.messages import DROP_ADVICE, Message, parsed, present, read_messages, read_tools, text_in, tools_called
from runner.runtime.errors import InputError

# The usual names of a record's fields, in the order in which they are looked for.
_MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_PROMPT_FIELDS = (("prompt", "instruction", "question"), ("input", "query"), ("context",))
_ANSWER_FIELDS = ("completion", "answer", "response", "output")
_PAIR_FIELDS = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
_SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
_FURTHER_PROMPT_FIELDS = ("input", "context")  # Alpaca's and Dolly's
_UNREAD_PROMPT_FIELDS = ("image", "images", "video", "videos", "audio", "audios", "choices", "options")
_VERDICT_FIELDS = ("label", "kto_tag")
# The text of a list of messages, as a table's cell holds it.
_SPELLED_MESSAGES = re.compile(
    r"""\s*\[\s*\{.*["'](role|from)["']\s*:\s*["'](user|assistant|human|gpt)["']""", re.DOTALL
)
_FIELDS_ADVICE = "name those in the dataset's fields, as in fields: [problem, solution]."


class Conversation(NamedTuple):
    """One record, in the form that chat templates take."""

    messages: list[Message]
    trained: list[int]  # the indices of the assistant's messages that get labels
    variables: dict[str, Any]  # for the template, such as `tools`


class TextPair(NamedTuple):
    """A prompt with a better and a worse way to go on, as texts that get no template."""

    prompt: str
    chosen: str
    rejected: str


class Reader(NamedTuple):
    """Reads records, each of which is a dict or a list of messages.

    Attributes:
        fields: The field with the messages or the prompt, and then those with its answers. If there are none, the
            usual names are looked for.
        drop: The fields of records and of messages that are passed over.
    """

    fields: Sequence[str] = ()
    drop: Collection[str] = ()

    def conversation(self, record: Any) -> Conversation:
        """Return the conversation in a record."""
        record = self._as_dict(record)
        if not self.fields and _pair_fields(record):
            raise InputError(
                f"this record has {' and '.join(_pair_fields(record))}. Read it with runner.hf.Pairs. {DROP_ADVICE}"
            )
        fields = self.needed_fields(record)
        for name in _VERDICT_FIELDS:
            if name not in fields and str(record.get(name)).strip().lower() == "false":
                raise InputError(f"this record's {name} is false, and its answer would be learned. Remove the record.")
        if len(fields) == 2:
            answer = self._turn(record[fields[1]], "assistant", fields[1])
            return self._joined(record, self._prompt(record, fields[0]), answer)

        messages = read_messages(record[fields[0]], fields[0], self.drop)
        for name in _ANSWER_FIELDS:
            if messages and not _is_answer(messages[-1]) and _has_value(record, name):
                raise InputError(
                    f"this record's {name} is no part of its {fields[0]}. To learn it, give the dataset "
                    f"fields: [{fields[0]}, {name}]. {DROP_ADVICE}"
                )
        return self._joined(record, [], messages)

    def prompt(self, record: Any) -> Conversation:
        """Return a record's conversation up to the answer that is to come, whether or not it has that answer."""
        record = self._as_dict(record)
        (field,) = self.needed_fields(record, has_answer=False)
        messages = self._prompt(record, field)
        if messages and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        messages = _with_system(record, messages)
        self._check_nothing_is_left(record, messages)
        return Conversation(messages, [], _variables(record))

    def pair(self, record: Any) -> tuple[Conversation, Conversation]:
        """Return a record's conversation with its chosen answer, and that with its rejected one."""
        record = self._as_dict(record)
        *prompt_field, chosen_field, rejected_field = self.pair_fields(record)
        chosen = self._turn(record[chosen_field], "assistant", chosen_field)
        rejected = self._turn(record[rejected_field], "assistant", rejected_field)
        prompt = self._prompt(record, prompt_field[0]) if prompt_field else []
        if prompt and chosen and _is_answer(chosen[0]):
            if prompt[-len(chosen) :] == chosen:
                prompt = prompt[: -len(chosen)]
            if prompt and _is_answer(prompt[-1]):
                raise InputError(f"this record's {prompt_field[0]} ends with an answer. Remove that message.")
        else:  # each side is a conversation. A prompt that is a text only repeats a part of them
            shared = len(os.path.commonprefix([_spelled(chosen[:-1]), _spelled(rejected[:-1])]))  # noqa: RUF071
            is_listed = prompt and isinstance(record[prompt_field[0]], list)
            earlier = itertools.takewhile(lambda message: message not in chosen[:shared], prompt) if is_listed else ()
            prompt = [*earlier, *chosen[:shared]]
            chosen = chosen[shared:]
            rejected = rejected[shared:]
        if not prompt:
            raise _no_prompt(chosen_field, rejected_field)
        return self._joined(record, prompt, chosen), self._joined(record, prompt, rejected, may_be_empty=True)

    def text_pair(self, record: Any) -> TextPair | None:
        """Return a record's pair as plain texts, or None if it has messages or more than those texts."""
        record = self._as_dict(record)
        *prompt_field, chosen_field, rejected_field = fields = self.pair_fields(record)
        if record.get("history") or _variables(record) or any(isinstance(record[name], list | dict) for name in fields):
            return None
        if any(_has_value(record, name) and str(record[name]) not in str(record[fields[0]]) for name in _SYSTEM_FIELDS):
            return None
        chosen = text_in(record[chosen_field], chosen_field)
        rejected = text_in(record[rejected_field], rejected_field)
        if not chosen.strip():
            raise InputError(f"{chosen_field} is empty. Give an answer, or remove the record.")
        if prompt_field:
            return TextPair(self._prompt_text(record, prompt_field[0]), chosen, rejected)
        prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071
        if re.fullmatch(r"\s*\w*", prompt, re.ASCII):  # two answers may share their first word by chance
            raise _no_prompt(chosen_field, rejected_field)
        return TextPair(prompt, chosen[len(prompt) :], rejected[len(prompt) :])

    def needed_fields(self, record: dict[str, Any], has_answer: bool = True) -> Sequence[str]:
        """Return the fields that a record's conversation is made of or, without `has_answer`, its prompt."""
        if self.fields:
            return self.fields if has_answer else self.fields[:1]
        record = present(record, self.drop)
        prompt_field = _prompt_field(record)
        if prompt_field and (prompt_field in _MESSAGE_FIELDS or not has_answer):
            return [prompt_field]
        answer_field = _one_of(_ANSWER_FIELDS, record, "answer")
        if not prompt_field or not answer_field:
            raise InputError(
                f"this record has neither messages nor a prompt and its answer, but {', '.join(record) or 'no fields'}."
                f" Correct it, or {_FIELDS_ADVICE}"
            )
        return [prompt_field, answer_field]

    def pair_fields(self, record: dict[str, Any]) -> Sequence[str]:
        """Return the field with a record's prompt, if it has one, and then those with its two answers."""
        if len(self.fields) == 3:
            return self.fields
        record = present(record, self.drop)
        sides = self.fields or _pair_fields(record)
        if not sides:
            raise InputError(
                f"this record lacks chosen or rejected, and has {', '.join(record) or 'no fields'}. Correct it, or "
                "name those in the dataset's fields, as in fields: [problem, good, bad]."
            )
        others = {name: value for name, value in record.items() if name not in sides}
        for name in _MESSAGE_FIELDS:  # beside whole conversations, that is a copy of one of them
            if others.get(name) in [record.get(side) for side in sides]:
                others.pop(name, None)
        prompt_field = _prompt_field(others)
        return [prompt_field, *sides] if prompt_field else sides

    def _as_dict(self, record: Any) -> dict[str, Any]:
        if isinstance(record, list):
            return {"messages": record}
        if not isinstance(record, dict):
            return {}
        kept = present(record, self.drop)
        for name in _UNREAD_PROMPT_FIELDS:
            if name not in self.fields and _has_value(kept, name):
                raise _left_out(name)
        for name in (*self.fields, *_MESSAGE_FIELDS, "prompt", "completion", *_pair_fields(kept)):
            if isinstance(kept.get(name), str) and _SPELLED_MESSAGES.match(kept[name]):
                kept[name] = parsed(kept[name], name)
        return kept

    def _check_nothing_is_left(self, record: dict[str, Any], messages: list[Message]) -> None:
        """Raise if the record has a further part of the prompt, which its messages lack."""
        for name in _FURTHER_PROMPT_FIELDS:
            if isinstance(record.get(name), str) and name not in self.fields:
                text = record[name].strip()
                if text and not any(text in message["content"] for message in messages):
                    raise _left_out(name)

    def _joined(
        self, record: dict[str, Any], prompt: list[Message], rest: list[Message], may_be_empty: bool = False
    ) -> Conversation:
        """Return the conversation in which the assistant's messages after the `prompt` are trained on."""
        messages = _with_system(record, prompt + rest)
        self._check_nothing_is_left(record, messages)
        answers = [index for index in range(len(messages) - len(rest), len(messages)) if _is_answer(messages[index])]
        if not answers:
            raise InputError("this record has no answer by the assistant. Give one, or remove the record.")
        trained = [index for index in answers if messages[index].get("weight", 1)]
        for index in trained:
            if not (may_be_empty or messages[index]["content"].strip() or tools_called(messages[index])):
                raise InputError("an answer in this record is empty. Give it text, or remove the record.")
        return Conversation(messages, trained, _variables(record))

    def _prompt(self, record: dict[str, Any], field: str) -> list[Message]:
        """Return the messages before a record's answer: the earlier turns in its `history`, and then its prompt."""
        history = record.get("history") or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError("history is not a list of pairs of a prompt and its answer. Correct it, or remove it.")
        messages = []
        for earlier_prompt, earlier_answer in history:
            messages += self._turn(earlier_prompt, "user", field)
            messages += self._turn(earlier_answer, "assistant", field)
        if isinstance(record[field], list) or field in _MESSAGE_FIELDS:
            return messages + read_messages(record[field], field, self.drop)
        return messages + self._turn(self._prompt_text(record, field), "user", field)

    def _prompt_text(self, record: dict[str, Any], field: str) -> str:
        """Return a prompt, followed by what other fields add to it."""
        prompt = text_in(record[field], field)
        parts = [prompt]
        for name in _FURTHER_PROMPT_FIELDS:
            if name != field and name not in self.fields and _has_value(record, name):
                further = text_in(record[name], name)
                if field == "instruction" or further not in prompt:
                    parts.append(further)
        return "\n\n".join(part for part in parts if part.strip())

    def _turn(self, value: Any, role: str, field: str) -> list[Message]:
        """Return the messages in a prompt or an answer: a list of them, one, or the text of one by `role`."""
        if isinstance(value, dict) and value.keys() & {"role", "from"}:
            value = [value]
        if isinstance(value, list):
            return read_messages(value, field, self.drop)
        return [{"role": role, "content": text_in(value, field)}]


def _left_out(field: str) -> InputError:
    return InputError(f"this record's {field} would be left out of its prompt. {DROP_ADVICE}")


def _no_prompt(chosen_field: str, rejected_field: str) -> InputError:
    return InputError(
        f"this record has no prompt, and {chosen_field} and {rejected_field} share none. Give one, or name its field, "
        f"as in fields: [problem, {chosen_field}, {rejected_field}]."
    )


def _is_answer(message: Message) -> bool:
    return bool(message["role"] == "assistant")


def _spelled(messages: list[Message]) -> list[str]:
    return [repr(sorted(message.items())) for message in messages]


def _has_value(record: dict[str, Any], name: str) -> bool:
    value = record.get(name)
    if isinstance(value, str):
        return bool(value.strip())
    if isinstance(value, float):
        return not math.isnan(value)  # as pandas writes an empty cell
    return value not in (None, [], {})


def _prompt_field(record: dict[str, Any]) -> str | None:
    """Return the record's field with the messages or with the prompt, by its usual name."""
    for name in _MESSAGE_FIELDS:
        if name in record:
            return name
    return next(filter(None, (_one_of(names, record, "prompt") for names in _PROMPT_FIELDS)), None)


def _one_of(names: Sequence[str], record: dict[str, Any], meaning: str) -> str | None:
    """Return the first of these fields that has a value. Raise if another has more to say."""
    found = [name for name in names if _has_value(record, name)] or [name for name in names if name in record]
    for other in found[1:]:
        if isinstance(record[found[0]], str) and str(record[other]) not in record[found[0]]:
            raise InputError(
                f"both {found[0]} and {other} may be this record's {meaning}. Choose, and {_FIELDS_ADVICE}"
            )
    return found[0] if found else None


def _pair_fields(record: dict[str, Any]) -> Sequence[str]:
    return next((names for names in _PAIR_FIELDS if all(name in record for name in names)), ())


def _with_system(record: dict[str, Any], messages: list[Message]) -> list[Message]:
    """Return the messages after the record's system prompt, unless they have their own."""
    field = next((name for name in _SYSTEM_FIELDS if _has_value(record, name)), None)
    if not field or any(message["role"] == "system" for message in messages):
        return messages
    return [{"role": "system", "content": text_in(record[field], field)}, *messages]


def _variables(record: dict[str, Any]) -> dict[str, Any]:
    """Return what a record gives to the chat template besides its messages."""
    variables = parsed(record.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise InputError("chat_template_kwargs is not an object. Give the template's variables by name.")
    variables = present(variables, ())
    tools = [tool for name in ("tools", "functions") if name in record for tool in read_tools(record[name], name)]
    if tools:
        variables["tools"] = tools
    if _has_value(record, "documents"):
        variables["documents"] = parsed(record["documents"], "documents")
    return variables
