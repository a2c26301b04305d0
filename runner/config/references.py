"""Values that a config does not hold itself: those from the environment, and secrets that were left out of it."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from runner.config.document import Document, KeyPath, Reference, Word, dotted, unquoted
from runner.runtime.errors import InputError
from runner.runtime.redaction import SECRET, is_secret_name

_PART = re.compile(r"\\\$\{|\$\{(?P<body>[\w.\[\]/@ -]+(:[^}]*)?)\}")
_VARIABLE = re.compile(r"(?P<name>\w+)|oc\.env: *(?P<hydra_name>\w+) *(,(?P<default>[^$]*))?")
_TO_BE_GIVEN = re.compile(r"\\*\?\?\?")
_AS_TEXT = "put the text in single quotes, or \\ before it"


class Unavailable(str):
    """Stands for a value that this process cannot have. Its text says why, and building it raises that."""

    __slots__ = ()


class _NotSetError(Exception):
    """A reference names a variable that is not set."""


class _NotSupportedError(Exception):
    """A reference names something else than a variable."""


def map_scalars(function: Callable[[KeyPath, Any], Any], value: Any, path: KeyPath = ()) -> Any:
    """Return a copy of nested dicts and lists, with what `function` gives for each scalar and its path."""
    if isinstance(value, dict):
        return {key: map_scalars(function, item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_scalars(function, item, (*path, index)) for index, item in enumerate(value)]
    return function(path, value)


def scalars(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each scalar in nested dicts and lists, with its path."""
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from scalars(item, (*path, key))


def escaped(text: str) -> str:
    """Return what is read as this very text, also where there are no quotes to tell that it is no reference."""
    if _TO_BE_GIVEN.fullmatch(text):
        return Reference(f"\\{text}")
    if "${" in text:
        return Reference(text.replace("${", "\\${"))
    return text


def expand(reference: str, hide_secrets: bool = False) -> str:
    """Return a reference with its variables' values. With `hide_secrets`, less those that have a secret's name."""

    def look_up(match: re.Match[str]) -> str:
        if match["body"] is None:
            return "${"
        variable = _VARIABLE.fullmatch(match["body"])
        if not variable:
            raise _NotSupportedError(match[0].partition(",")[0])
        name = variable["name"] or variable["hydra_name"]
        if hide_secrets and is_secret_name(name):
            return SECRET
        if name in os.environ:
            return os.environ[name]
        if variable["default"] is None:
            raise _NotSetError(name)
        default = variable["default"].strip()
        return "None" if default == "null" else default.strip("\"'")

    if _TO_BE_GIVEN.fullmatch(reference):
        return reference[1:]
    return _PART.sub(look_up, reference)


def resolve(document: Document, secrets: Mapping[str, Any]) -> dict[KeyPath, Reference]:
    """Put the values of a document's references in their places, and return the references less mere escapes.

    Args:
        document: A value that cannot be had becomes `Unavailable` in it.
        secrets: Those that were left out of it, by dotted key.
    """
    references = {}

    def value_of(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, str) or path[:1] == ("slurm",):
            return value
        where = f"{document.place(path)}: {dotted(path)}"
        if SECRET in value:
            if dotted(path) not in secrets:
                references[path] = Reference(value)
                return Unavailable(
                    f"{where} has a secret, which was not recorded. Give it again on the command line, as in "
                    f"{dotted(path)}=..., or write ${{NAME}} in place of {SECRET} to read it from that variable."
                )
            value = secrets[dotted(path)]
            value = Reference(value) if isinstance(value, str) else value
        if not isinstance(value, Reference):
            return value
        if value == "???":
            document.problems.append(f"{where} is ???, which asks for a value. Give one, or {_AS_TEXT}.")
            return Unavailable()
        try:
            text = expand(value)
        except _NotSetError as error:
            references[path] = value
            return Unavailable(f"{where} uses ${error}, which is not set. Set it, or {_AS_TEXT}.")
        except _NotSupportedError as error:
            document.problems.append(
                f"{where} has {error}, and only ${{NAME}} and ${{oc.env:NAME}}, of the environment, are filled in. "
                f"Write the value itself, or {_AS_TEXT}."
            )
            return Unavailable()
        if escaped(text) == value:
            return str(text)
        references[path] = value
        return Word(text) if isinstance(unquoted(text), Word | bool) else text

    document.data = map_scalars(value_of, document.data)
    return references


def resolve_now(document: Document) -> dict[KeyPath, Reference]:
    """Do as `resolve` for a document that is needed whole, and raise all that is wrong with it."""
    references = resolve(document, {})
    document.problems += [value for _, value in scalars(document.data) if isinstance(value, Unavailable) and value]
    if document.problems:
        raise InputError(document.report())
    return references
