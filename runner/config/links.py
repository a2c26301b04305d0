"""References from one key of a config to another, such as `${vars.fold}`. They are called links here."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from runner.config.document import MAX_BYTES, MAX_DEPTH, MAX_VALUES, Document, KeyPath, dotted, parse_key, value_at
from runner.config.literals import Reference
from runner.config.references import NESTED, Unavailable, escaped, map_scalars, scalars
from runner.runtime.errors import InputError, suggest
from runner.runtime.redaction import SECRET, redact

# Either an escaped `\${`, or a `${...}` with a key in it.
_PLACEHOLDER = re.compile(r"\\\$\{|\$\{(?P<key>\w[\w-]*(\.[\w-]+|\[\d+\])*)\}")


class _Unfilled(Exception):
    """A link cannot be filled in. The message is the rest of a sentence about the key that has it."""


class _Linker:
    """Works out the values of links.

    Args:
        data: A config as nested dicts and lists.
        defaults: The values of the keys that it leaves out. Its top-level keys tell a link from a variable.
    """

    def __init__(self, data: Any, defaults: Mapping[str, Any]) -> None:
        self._data = data
        self._defaults = defaults
        self._under_way: list[KeyPath] = []
        self._size = 0
        self._redacted: dict[KeyPath, Any] | None = None

    def targets(self, text: Any) -> list[KeyPath]:
        """Return the keys that a value links to."""
        if not isinstance(text, Reference) or NESTED.search(text):  # which is refused with Hydra's other forms
            return []
        return [path for match in _PLACEHOLDER.finditer(text) if (path := self._target(match))]

    def _target(self, match: re.Match[str]) -> KeyPath | None:
        path = parse_key(match["key"]) if match["key"] else ()
        return path if len(path) > 1 or (path and path[0] in self._defaults) else None

    def filled(self, text: Any) -> Any:
        """Return a value with its links filled in. What it has from the environment is still a reference."""
        self._count(1)
        targets = self.targets(text)
        if not targets:
            return text
        if _PLACEHOLDER.fullmatch(text):
            return self._value_of(targets[0])
        return Reference(_PLACEHOLDER.sub(self._as_text, text))

    def _as_text(self, match: re.Match[str]) -> str:
        path = self._target(match)
        if path is None:
            return match[0]
        value = self._value_of(path)
        if value is None or isinstance(value, dict | list):
            raise _Unfilled(f"has {match[0]} within a text, and that is no number, text or flag. Link to one that is")
        text = (
            value if isinstance(value, Reference) else escaped(value) if isinstance(value, str) else json.dumps(value)
        )
        self._count(len(text) * MAX_VALUES // MAX_BYTES)
        return text

    def _value_of(self, path: KeyPath) -> Any:
        if path in self._under_way or len(self._under_way) > MAX_DEPTH:
            cycle = " -> ".join(map(dotted, [*self._under_way, path]))
            raise _Unfilled(f"has links that go in a cycle: {cycle}. Give one of these a value")
        self._under_way.append(path)
        try:
            value = self._written_at(path)
            if self._is_secret(path, value):
                raise _Unfilled(f"links to {dotted(path)}, a secret that would then be recorded. Use ${{NAME}} in both")
            return map_scalars(lambda _, item: self.filled(item), value)
        finally:
            self._under_way.pop()

    def _is_secret(self, path: KeyPath, value: Any) -> bool:
        """Return whether a value is a typed secret, or holds one, by its key and the keys around that."""
        if self._redacted is None:
            self._redacted = dict(scalars(redact(self._data)))
        return any(
            self._redacted.get((*path, *inner)) == SECRET and not isinstance(item, Reference)
            for inner, item in scalars(value)
        )

    def _written_at(self, path: KeyPath) -> Any:
        value = self._data
        for depth, part in enumerate(path):
            if self.targets(value):  # the way leads through another link
                value = self._value_of(path[:depth])
            if not isinstance(value, dict | list):
                return self._default_of(path)
            try:
                value = value_at(value, (part,))
            except (LookupError, TypeError):
                return self._default_of(path)
        return value

    def _default_of(self, path: KeyPath) -> Any:
        try:
            value = value_at(self._defaults, path)
        except (LookupError, TypeError):
            value = None
        if value is None:
            keys = [dotted(key) for key, _ in scalars(self._data)]
            raise _Unfilled(f"links to {dotted(path)}, which is not set. {suggest(dotted(path), keys).rstrip('.')}")
        return value

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > 2 * MAX_VALUES:
            raise InputError(
                f"config: with its links filled in, it may have {MAX_VALUES:,} values and {MAX_BYTES // 1024} KiB. "
                "Look for links that repeat one another."
            )


def fill_links(document: Document, defaults: Mapping[str, Any]) -> dict[KeyPath, Reference]:
    """Replace a document's links by their values, in place, and return those links by their keys."""
    linker = _Linker(document.data, defaults)
    links = {}

    def fill(path: KeyPath, value: Any) -> Any:
        if not linker.targets(value):
            return value
        try:
            filled = linker.filled(value)
        except _Unfilled as problem:
            ending = "" if str(problem).endswith("?") else "."
            document.problems.append(f"{document.place(path)}: {dotted(path)} {problem}{ending}")
            return Unavailable()
        links[path] = value
        return filled

    used = [target for _, value in scalars(document.data) for target in linker.targets(value)]
    document.data = map_scalars(fill, document.data)
    document.problems += _exposed_secrets(document, links)
    document.problems += _unused_variables(document, used)
    return links


def _exposed_secrets(document: Document, links: Mapping[KeyPath, Reference]) -> Iterator[str]:
    """Yield a problem for each secret that has been typed under a key which would not hide it."""
    redacted = redact(document.data) if links else {}
    for path in links:
        if value_at(redacted, path) == SECRET and not isinstance(value_at(document.data, path), Reference):
            yield (
                f"{document.place(path)}: {dotted(path)} is a secret, and links to a key that would be recorded. "
                "Write ${NAME} there, and keep the secret in that variable."
            )


def _unused_variables(document: Document, used: list[KeyPath]) -> Iterator[str]:
    """Yield a problem for each of `vars` that only the command line has, and that nothing links to."""
    for path in document.new_variables:
        if not any(target[:2] == path or target == ("vars",) for target in used):
            known = [dotted(("vars", key)) for key in document.data["vars"] if ("vars", key) != path]
            advice = suggest(dotted(path), known) if known else "Add it to the config's vars."
            yield f"command line: {dotted(path)} is not in the config, and nothing links to it. {advice}"


def with_links(written: dict[str, Any], links: Mapping[KeyPath, Reference]) -> dict[str, Any]:
    """Return a config as it is written down, with each link that still gives its key's value in the place of that."""
    linker = _Linker(written, written)
    result: dict[str, Any] = map_scalars(lambda _, value: value, written)
    for path, link in links.items():
        try:
            if linker.filled(link) == value_at(written, path):
                value_at(result, path[:-1])[path[-1]] = link
        except (_Unfilled, LookupError, TypeError):
            continue
    return result


def links_to(link: Reference, keys: tuple[str, ...]) -> bool:
    """Return whether a link leads straight to one of these top-level keys."""
    return any(target[0] in keys for target in _Linker({}, dict.fromkeys(keys)).targets(link))
