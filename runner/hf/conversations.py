"""From the usual shapes of a fine-tuning record to one list of messages."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from runner.datasets.json_files import MOST_DEPTH, is_too_deep
from runner.runtime.errors import InputError

Message = dict[str, Any]
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# The usual names of a record's fields, in the order in which they are looked for.
_MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_PROMPT_FIELDS = ("prompt", "instruction", "question", "input")
_ANSWER_FIELDS = ("completion", "answer", "response", "output")


class Conversation(NamedTuple):
    """One record, in the form that chat templates take."""

    messages: list[Message]
    trained: list[int]  # the indices of the assistant's messages that get labels
    tools: Any


def conversation_of(record: Any, fields: Sequence[str]) -> Conversation:
    """Return the conversation in a record.

    Args:
        record: A dict, or a list of messages.
        fields: The field with the messages, or those with the prompt and the answer. If it is empty, the usual names
            are looked for.
    """
    if isinstance(record, list):
        record = {"messages": record}
    elif isinstance(record, dict):
        record = _without_nulls(record)
    else:
        record = {}

    fields = fields or _usual_fields(record)
    if len(fields) == 1:
        prompt = []
        rest = _read_messages(record[fields[0]], fields[0])
    else:
        prompt = _read_prompt(record, fields[0])
        rest = _read_turn(record[fields[1]], "assistant", fields[1])

    has_system_message = any(message["role"] == "system" for message in prompt + rest)
    if record.get("system") and not has_system_message:
        prompt.insert(0, {"role": "system", "content": _text(record["system"], "system")})

    trained = []
    for index, message in enumerate(rest, start=len(prompt)):
        if message["role"] == "assistant" and message.get("weight", 1):
            trained.append(index)
    return Conversation(prompt + rest, trained, record.get("tools") or None)


def prompt_of(record: Any, fields: Sequence[str]) -> Conversation:
    """Return a record's conversation up to the answer that is to come, whether or not the record has that answer."""
    if isinstance(record, dict):
        answer_field = fields[1] if len(fields) == 2 else _ANSWER_FIELDS[0]
        record = record | {answer_field: ""}
    messages, _, tools = conversation_of(record, fields)
    if messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return Conversation(messages, [], tools)


def needed_fields(row: dict[str, str], fields: Sequence[str], has_answer: bool = True) -> Sequence[str]:
    """Return the fields of a table's row that its conversation is made of or, without `has_answer`, its prompt."""
    if has_answer:
        return fields or _usual_fields(row)
    fields = fields or _usual_fields(row | {_ANSWER_FIELDS[0]: ""})
    return fields[:1]


def tools_called(message: Message) -> list[str]:
    """Return the names of the tools that a message calls."""
    names = []
    for call in message.get("tool_calls") or []:
        function = call.get("function") or call
        names.append(function["name"])
    return names


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _usual_fields(record: dict[str, Any]) -> list[str]:
    """Return the record's field with the messages, or those with the prompt and the answer, by their usual names."""
    for name in _MESSAGE_FIELDS:
        if name in record:
            return [name]
    prompt_fields = [name for name in _PROMPT_FIELDS if name in record]
    answer_fields = [name for name in _ANSWER_FIELDS if name in record]
    if not prompt_fields or not answer_fields:
        raise InputError(
            f"this record has neither messages nor a prompt and its answer, but {', '.join(record) or 'no fields'}. "
            "Correct it, or name those in the dataset's fields, as in fields: [problem, solution]."
        )
    return [prompt_fields[0], answer_fields[0]]


def _read_prompt(record: dict[str, Any], field: str) -> list[Message]:
    """Return the messages before a record's answer: the earlier turns in its `history`, and then its prompt."""
    prompt = record[field]
    if field == "instruction":  # Alpaca's is followed by its `input`, and Dolly's by its `context`
        parts = [_text(record.get(name, ""), name) for name in (field, "input", "context")]
        prompt = "\n\n".join(part for part in parts if part.strip())

    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError("history is not a list of pairs of a prompt and its answer. Correct it, or remove it.")
    messages = []
    for earlier_prompt, earlier_answer in history:
        messages += _read_turn(earlier_prompt, "user", field)
        messages += _read_turn(earlier_answer, "assistant", field)
    return messages + _read_turn(prompt, "user", field)


def _read_turn(value: Any, role: str, field: str) -> list[Message]:
    """Return the messages in a prompt or an answer, which is either a list of them or the text of one by `role`."""
    if isinstance(value, list):
        return _read_messages(value, field)
    return [{"role": role, "content": _text(value, field)}]


def _read_messages(value: Any, field: str) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise InputError(f"{field} is not a list of messages. Give each as an object with a role and a content.")
    return [_read_message(message, field) for message in value]


def _read_message(message: Message, field: str) -> Message:
    """Return a copy of a message with a known `role` and text as its `content`. ShareGPT has `from` and `value`."""
    message = _without_nulls(message)
    role = str(message.pop("from", message.get("role"))).strip().lower()
    role = _ROLE_ALIASES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise InputError(f"a message in {field} has the role {role}. Give one of {', '.join(_KNOWN_ROLES)}.")

    weight = message.get("weight", 1)
    if not isinstance(weight, int | float) or not math.isfinite(weight):
        raise InputError(f"a message in {field} has the weight {weight!r}. Give 0 or 1, without quotes.")

    content = message.pop("value", message.get("content"))
    if content is None and "tool_calls" in message:
        content = ""
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_text(part.get("text"), field) for part in content)

    calls = message.get("tool_calls")
    if calls:
        if not isinstance(calls, list):
            calls = [calls]
        message["tool_calls"] = [_read_tool_call(call, field) for call in calls]

    message["role"] = role
    message["content"] = _text(content, f"the content of a message in {field}")
    return message


def _read_tool_call(call: Any, field: str) -> dict[str, Any]:
    """Return a tool call with its arguments as an object.

    OpenAI's format has them as JSON text. Templates expect an object, and would quote the text again.
    """
    match call:
        case {"function": dict() as function}:
            return {**call, "function": _read_tool_call(function, field)}
        case {"name": str(), "arguments": str() as arguments}:
            return {**call, "arguments": _parse_arguments(arguments, field)}
        case {"name": str()}:
            return dict(call)
    raise InputError(f"a tool call in {field} has no name. Give each as an object with a name and arguments.")


def _parse_arguments(text: str, field: str) -> Any:
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"a tool call's arguments in {field} are not JSON ({error}). Correct them.") from None
    if is_too_deep(arguments):
        raise InputError(f"a tool call's arguments in {field} are nested more than {MOST_DEPTH} deep. Flatten them.")
    return arguments


def _text(value: Any, name: str) -> str:
    """Return a text or a number as text. `name` says what it is, for the error."""
    is_nan = isinstance(value, float) and math.isnan(value)  # as pandas writes an empty cell
    if value is None or is_nan:
        raise InputError(f"{name} is missing. Give text.")
    if not isinstance(value, str | int | float):
        raise InputError(f"{name} is a {type(value).__name__}. Give text.")
    return str(value)
