"""From the ways in which trainers and APIs spell a message to the one that chat templates take."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from runner.datasets.json_files import MOST_DEPTH, is_too_deep
from runner.runtime.errors import InputError

Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them
DROP_ADVICE = "To pass a field over, list it in the dataset's drop."

_ROLE_ALIASES = {
    **dict.fromkeys(("gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "tool_response", "function_response"), "tool"),
    "human": "user",
}
_CALLING_ROLES = ("function_call", "tool_call")  # the assistant's, with the calls as its content
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_TRAINING_FLAGS = ("weight", "train", "training", "loss", "loss_weight", "loss_mask")
_PARTIAL_TRAINING = ("train_detail", "training_detail", "training_details")
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(value: Any, field: str, drop: Collection[str]) -> list[Message]:
    """Return the messages in a record's `field`, each with a known `role` and text as its `content`.

    One that is not to be trained on has a `weight` of 0. The fields in `drop` are left out.
    """
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise InputError(f"{field} is not a list of messages. Give each as an object with a role and a content.")
    messages: list[Message] = []
    for given in value:
        for message in _read_message(present(given, drop), field):
            if _spelled_role(given) in _CALLING_ROLES and messages and "tool_calls" in messages[-1]:
                messages[-1]["tool_calls"] += message["tool_calls"]  # calls that are made side by side
            else:
                messages.append(message)
    return messages


def present(values: Mapping[str, Any], drop: Collection[str]) -> dict[str, Any]:
    """Return the fields that have a value, less those in `drop`. Parquet gives every field to every record."""
    return {key: value for key, value in values.items() if value is not None and key not in drop}


def tools_called(message: Message) -> list[str]:
    """Return the names of the tools that a message calls."""
    names = []
    for call in message.get("tool_calls") or []:
        function = call.get("function") or call
        names.append(function["name"])
    return names


def _spelled_role(message: Message) -> str:
    return str(message.get("from") or message.get("role")).strip().lower()


def _read_message(message: Message, field: str) -> list[Message]:
    """Return a message, after any results of tools that it holds. ShareGPT has `from` and `value`."""
    role = _spelled_role(message)
    message.pop("from", None)
    content = message.pop("value", message.get("content"))
    if content is None:
        content = message.pop("parts", None)
    calls = _listed(message.pop("tool_calls", []), "tool_calls") + _listed(message.pop("function_call", []), field)
    if role in _CALLING_ROLES:
        calls += [_as_function(call) for call in _listed(content, f"a tool call in {field}")]
        role = "assistant"
        content = ""
    message["role"] = _ROLE_ALIASES.get(role, role)
    if message["role"] not in _KNOWN_ROLES:
        raise InputError(f"a message in {field} has the role {role}. Give one of {', '.join(_KNOWN_ROLES)}.")
    _read_training_flags(message, field)

    results: list[Message] = []
    if isinstance(content, list):
        content = "".join(_read_part(part, message, calls, results, field) for part in content)
    if calls:
        message["tool_calls"] = [_read_tool_call(call, field) for call in calls]
        content = content or ""
    reasoning = next((message[name] for name in REASONING_FIELDS if message.get(name)), None)
    if reasoning:
        message |= dict.fromkeys(REASONING_FIELDS, text_in(reasoning, f"the reasoning of a message in {field}"))
    message["content"] = text_in(content, f"the content of a message in {field}")
    return results if results and not message["content"] else [*results, message]


def _read_training_flags(message: Message, field: str) -> None:
    """Turn whatever says that a message is not to be trained on into its `weight`."""
    for name in _PARTIAL_TRAINING:
        if message.get(name):
            raise InputError(f"a message in {field} has {name}, but only a whole answer can be trained. {DROP_ADVICE}")
    for name in _TRAINING_FLAGS:
        if name not in message:
            continue
        flag = message[name]
        if isinstance(flag, str) or flag not in (0, 1):
            raise InputError(f"a message in {field} has the {name} {flag!r}. Give 0 or 1, without quotes.")
        if flag and name != "weight" and message["role"] != "assistant":
            raise InputError(
                f"a {message['role']} message in {field} has {name} set, but only the assistant's are trained on. "
                f"{DROP_ADVICE}"
            )
        if not flag:
            message["weight"] = 0


def _read_part(part: Any, message: Message, calls: list[Any], results: list[Message], field: str) -> str:
    """Return the text in a part of a message's content. Any other kind goes to the `message`, `calls` or `results`."""
    if not isinstance(part, dict):
        return text_in(part, f"a part of a message in {field}")
    part = present(part, ())
    for name in _TRAINING_FLAGS:
        if not part.get(name, True):
            raise InputError(f"a part of a message in {field} has {name} off. Set that on the whole message.")
    kind = part.get("type", "text")
    value = next((part[name] for name in ("text", "value", "content", kind) if name in part), None)
    if kind in _TEXT_PARTS:
        return text_in(value, f"the text of a part of a message in {field}")
    if kind in REASONING_FIELDS:
        message[kind] = message.get(kind, "") + text_in(value, f"the reasoning of a message in {field}")
    elif kind in _CALLING_ROLES:
        calls += [_as_function(call) for call in _listed(value, f"a tool call in {field}")]
    elif kind == "tool_use":
        calls.append({"id": part.get("id"), **_as_function({"name": part.get("name"), "arguments": part.get("input")})})
    elif kind == "tool_result":
        result = {"role": "tool", "content": value, "tool_call_id": part.get("tool_use_id")}
        results += _read_message(present(result, ()), field)
    else:
        raise InputError(f"a message in {field} has a part of the type {kind}, and only text can be read. Remove it.")
    return ""


def read_tools(value: Any, field: str) -> list[Any]:
    """Return the descriptions of a record's tools. Other trainers keep them as JSON text, without OpenAI's wrapper."""
    if isinstance(value, list) and field == "tools" and not any(isinstance(tool, str) for tool in value):
        return value
    return [_as_function(parsed(tool, field)) for tool in _listed(value, field)]


def _as_function(value: Any) -> Any:
    is_bare = isinstance(value, dict) and "name" in value
    return {"type": "function", "function": value} if is_bare else value


def _listed(value: Any, name: str) -> list[Any]:
    """Return one object, a list of them, or the JSON text of either, as a new list."""
    value = parsed(value, name)
    if not value:
        return []
    return list(value) if isinstance(value, list) else [value]


def _read_tool_call(call: Any, field: str) -> dict[str, Any]:
    """Return a tool call with its arguments as an object.

    OpenAI's format has them as JSON text. Templates expect an object, and would quote the text again.
    """
    match call:
        case {"function": dict() as function}:
            return {**call, "function": _read_tool_call(function, field)}
        case {"name": str(), "arguments": str() as arguments}:
            return {**call, "arguments": parsed(arguments, f"a tool call's arguments in {field}") or {}}
        case {"name": str()}:
            return dict(call)
    raise InputError(f"a tool call in {field} has no name. Give each as an object with a name and arguments.")


def parsed(value: Any, name: str) -> Any:
    """Return the value of JSON text, None for blank text, and anything else as it is. `name` is for the error."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value.strip() or "null")
    except (ValueError, RecursionError) as error:
        raise InputError(f"the text of {name} is not JSON ({error}). Correct it.") from None
    if is_too_deep(value):
        raise InputError(f"the JSON of {name} is nested more than {MOST_DEPTH} deep. Flatten it.")
    return value


def text_in(value: Any, name: str) -> str:
    """Return a text or a number as text. `name` says what it is, for the error."""
    is_nan = isinstance(value, float) and math.isnan(value)  # as pandas writes an empty cell
    if value is None or is_nan:
        raise InputError(f"{name} is missing. Give text.")
    if not isinstance(value, str | int | float):
        raise InputError(f"{name} is a {type(value).__name__}. Give text.")
    return str(value)
