"""From the usual shapes of a fine-tuning record to one list of messages."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from runner.datasets.json_files import MOST_DEPTH, is_too_deep
from runner.runtime.errors import InputError

Message = dict[str, Any]
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_LISTS = ("messages", "conversations", "conversation")
_PROMPTS, _ANSWERS = ("prompt", "instruction", "question", "input"), ("completion", "answer", "response", "output")


class Conversation(NamedTuple):
    """One record."""

    messages: list[Message]
    trained: list[int]  # the assistant's messages that count
    tools: Any


def conversation_of(record: Any, fields: Sequence[str]) -> Conversation:
    """`fields` names the messages, or the prompt and the answer. If it is empty, the usual names are looked for."""
    record = {"messages": record} if isinstance(record, list) else record
    record = {key: value for key, value in record.items() if value is not None} if isinstance(record, dict) else {}
    fields = fields or _usual_fields(record)
    if len(fields) == 1:
        prompt, rest = [], _messages(record[fields[0]], fields[0])
    else:
        prompt, rest = _prompt(record, fields[0]), _as_turn(record[fields[1]], "assistant", fields[1])
    messages = prompt + rest
    if record.get("system") and not any(each["role"] == "system" for each in messages):
        messages = [{"role": "system", "content": _text(record["system"], "system")}, *messages]
    answers = range(len(messages) - len(rest), len(messages))
    trained = [each for each in answers if messages[each]["role"] == "assistant" and messages[each].get("weight", 1)]
    return Conversation(messages, trained, record.get("tools") or None)


def prompt_of(record: Any, fields: Sequence[str]) -> Conversation:
    """The conversation up to the answer that is to come, whether or not the record has that."""
    if isinstance(record, dict):
        record = record | {fields[1] if len(fields) == 2 else _ANSWERS[0]: ""}
    messages, _, tools = conversation_of(record, fields)
    return Conversation(messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages, [], tools)


def needed_fields(row: dict[str, str], fields: Sequence[str], has_answer: bool = True) -> Sequence[str]:
    """The cells of a table's row that a conversation, or only its prompt, is made of."""
    if has_answer:
        return fields or _usual_fields(row)
    return (fields or _usual_fields(row | {_ANSWERS[0]: ""}))[:1]


def tools_called(message: Message) -> list[str]:
    """The names of the tools that a message calls."""
    return [(call.get("function") or call)["name"] for call in message.get("tool_calls") or []]


def _usual_fields(record: dict[str, Any]) -> list[str]:
    if lists := [name for name in _LISTS if name in record]:
        return lists[:1]
    pair = [next((name for name in names if name in record), "") for names in (_PROMPTS, _ANSWERS)]
    if not all(pair):
        raise InputError(
            f"this record has neither messages nor a prompt and its answer, but {', '.join(record) or 'no fields'}. "
            "Correct it, or name those in the dataset's fields, as in fields: [problem, solution]."
        )
    return pair


def _prompt(record: dict[str, Any], field: str) -> list[Message]:
    """Alpaca's instruction is followed by its `input`, Dolly's by its `context`. Either may have earlier turns."""
    prompt = record[field]
    if field == "instruction":
        parts = (_text(record.get(name, ""), name) for name in (field, "input", "context"))
        prompt = "\n\n".join(part for part in parts if part.strip())
    history = record.get("history") or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise InputError("history is not a list of pairs of a prompt and its answer. Correct it, or remove it.")
    turns = [(text, role) for pair in history for text, role in zip(pair, ("user", "assistant"), strict=True)]
    return [message for text, role in [*turns, (prompt, "user")] for message in _as_turn(text, role, field)]


def _as_turn(value: Any, role: str, field: str) -> list[Message]:
    return _messages(value, field) if isinstance(value, list) else [{"role": role, "content": _text(value, field)}]


def _messages(value: Any, field: str) -> list[Message]:
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise InputError(f"{field} is not a list of messages. Give each as an object with a role and a content.")
    return [_message({key: item for key, item in each.items() if item is not None}, field) for each in value]


def _message(message: Message, field: str) -> Message:
    role = str(message.pop("from", message.get("role"))).strip().lower()
    if (role := _ROLES.get(role, role)) not in _KNOWN_ROLES:
        raise InputError(f"a message in {field} has the role {role}. Give one of {', '.join(_KNOWN_ROLES)}.")
    weight = message.get("weight", 1)
    if not (isinstance(weight, int | float) and math.isfinite(weight)):
        raise InputError(f"a message in {field} has the weight {weight!r}. Give 0 or 1, without quotes.")
    content = message.pop("value", message.get("content", "" if "tool_calls" in message else None))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_text(part.get("text"), field) for part in content)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_tool_call(call, field) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {"role": role, "content": _text(content, f"the content of a message in {field}")}


def _tool_call(call: Any, field: str) -> dict[str, Any]:
    """OpenAI's format has the arguments as JSON text. Templates expect an object, and would quote the text again."""
    match call:
        case {"function": dict() as function}:
            return {**call, "function": _tool_call(function, field)}
        case {"name": str(), "arguments": str() as arguments}:
            return {**call, "arguments": _arguments(arguments, field)}
        case {"name": str()}:
            return dict(call)
    raise InputError(f"a tool call in {field} has no name. Give each as an object with a name and arguments.")


def _arguments(text: str, field: str) -> Any:
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"a tool call's arguments in {field} are not JSON ({error}). Correct them.") from None
    if is_too_deep(arguments):
        raise InputError(f"a tool call's arguments in {field} are nested more than {MOST_DEPTH} deep. Flatten them.")
    return arguments


def _text(value: Any, name: str) -> str:
    if isinstance(value, float) and math.isnan(value):  # as pandas writes an empty cell
        value = None
    if not isinstance(value, str | int | float):
        raise InputError(f"{name} is {'missing' if value is None else f'a {type(value).__name__}'}. Give text.")
    return str(value)
