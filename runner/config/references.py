"""Fill in the values that a config does not hold itself: environment variables, and secrets that were left out."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from runner.config.document import Document, KeyPath, dotted, is_for_shell
from runner.config.literals import Reference, Word, unquoted
from runner.runtime.errors import InputError
from runner.runtime.redaction import SECRET, is_secret_name

# Either an escaped `\${`, or a `${...}` with its body.
_PLACEHOLDER = re.compile(r"\\\$\{|\$\{(?P<body>[\w.\[\]/@ -]+(:[^}]*)?)\}")
# The bodies that can be filled in: `NAME`, and Hydra's `oc.env:NAME` and `oc.env:NAME,default`.
_VARIABLE = re.compile(r"(?P<name>\w+)|oc\.env: *(?P<hydra_name>\w+) *(,(?P<default>[^$]*))?")
NESTED = re.compile(r"(?<!\\)\$\{[\w.]*(:[^}]*)?(?<!\\)\$\{")
# Hydra's `???` for a value that has to be given, with any backslashes that escape it.
_QUESTION_MARKS = re.compile(r"\\*\?\?\?")
_HOW_TO_KEEP_TEXT = "put the text in single quotes, or \\ before it"


class Unavailable(str):
    """Stands for a value that this process cannot have. Its text says why, and building it raises that message.

    The text is empty if the cause has been noted among the document's problems already.
    """

    __slots__ = ()


class _NotSetError(Exception):
    """A reference names a variable that is not set."""


class _NotSupportedError(Exception):
    """A reference names something other than a variable."""


def map_scalars(function: Callable[[KeyPath, Any], Any], value: Any, path: KeyPath = ()) -> Any:
    """Return a copy of nested dicts and lists, with `function(path, scalar)` in the place of each scalar."""
    if isinstance(value, dict):
        return {key: map_scalars(function, item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_scalars(function, item, (*path, index)) for index, item in enumerate(value)]
    return function(path, value)


def scalars(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and the value of each scalar in nested dicts and lists."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from scalars(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from scalars(item, (*path, index))
    else:
        yield path, value


def escaped(text: str) -> str:
    """Escape what looks like a reference in a text, so that it reads back unchanged even where it has no quotes."""
    if _QUESTION_MARKS.fullmatch(text):
        return Reference(f"\\{text}")
    if "${" in text:
        return Reference(text.replace("${", "\\${"))
    return text


def expand(reference: str, hide_secrets: bool = False) -> str:
    """Return a reference with its variables filled in and its escapes undone.

    Args:
        reference: A text such as `${DATA}/train`.
        hide_secrets: Fill in `SECRET` for each variable that has a secret's name.
    """
    if _QUESTION_MARKS.fullmatch(reference):
        return reference[1:]
    if NESTED.search(reference):
        raise _NotSupportedError("one ${...} within another")
    return _PLACEHOLDER.sub(lambda placeholder: _look_up(placeholder, hide_secrets), reference)


def _look_up(placeholder: re.Match[str], hide_secrets: bool) -> str:
    if placeholder["body"] is None:  # it is escaped
        return "${"
    variable = _VARIABLE.fullmatch(placeholder["body"])
    if not variable:
        raise _NotSupportedError(placeholder[0].partition(",")[0])  # what follows a comma may be a secret
    name = variable["name"] or variable["hydra_name"]
    if hide_secrets and is_secret_name(name):
        return SECRET
    if name in os.environ:
        return os.environ[name]
    if variable["default"] is None:
        raise _NotSetError(name)
    default = variable["default"].strip()
    if default == "null":
        return "None"
    return default.strip("\"'")


def resolve(document: Document, secrets: Mapping[str, Any]) -> dict[KeyPath, Reference]:
    """Replace a document's references by their values, and return those references by their keys.

    A text that only has escapes is not among those returned.

    Args:
        document: It is changed in place. A value that cannot be had becomes `Unavailable`.
        secrets: The secrets that were left out of the document, by dotted key.
    """
    references = {}

    def value_of(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, str) or is_for_shell(path):
            return value
        key = dotted(path)
        where = f"{document.place(path)}: {key}"

        if SECRET in value:
            if key not in secrets:
                references[path] = Reference(value)
                return Unavailable(
                    f"{where} has a secret, which was not recorded. Give it again on the command line, as in "
                    f"{key}=..., or write ${{NAME}} in place of {SECRET} to read it from that variable."
                )
            value = secrets[key]
            if isinstance(value, str):  # it was handed over as it would be written, with references and escapes
                value = Reference(value)
        if not isinstance(value, Reference):
            return value

        if value == "???":
            document.problems.append(f"{where} is ???, which asks for a value. Give one, or {_HOW_TO_KEEP_TEXT}.")
            return Unavailable()
        try:
            text = expand(value)
        except _NotSetError as error:
            references[path] = value
            return Unavailable(f"{where} uses ${error}, which is not set. Set it, or {_HOW_TO_KEEP_TEXT}.")
        except _NotSupportedError as error:
            document.problems.append(
                f"{where} has {error}, and only ${{a.key}}, ${{NAME}} and ${{oc.env:NAME}} are filled in. "
                f"Write the value itself, or {_HOW_TO_KEEP_TEXT}."
            )
            return Unavailable()

        has_only_escapes = escaped(text) == value
        if has_only_escapes:
            return str(text)
        references[path] = value
        if isinstance(unquoted(text), Word | bool):  # a flag or a text, as its key calls for
            return Word(text)
        return text

    document.data = map_scalars(value_of, document.data)
    return references


def resolve_now(document: Document) -> dict[KeyPath, Reference]:
    """Do what `resolve` does, for a document of which every value is needed. Raise all of its problems together."""
    references = resolve(document, {})
    for _, value in scalars(document.data):
        if isinstance(value, Unavailable) and value:
            document.problems.append(value)
    if document.problems:
        raise InputError(document.report())
    return references
