"""A config before it is validated, which knows where each of its keys came from."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

KeyPath = tuple[str | int, ...]
Problems = Iterator[tuple[KeyPath, str]]  # what is wrong, each with the key at fault


@dataclass
class Document:
    """Parsed data, and for each key where it stood and how it was spelled."""

    data: Any = None
    places: dict[KeyPath, str] = field(default_factory=dict)
    spellings: dict[KeyPath, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def place(self, path: KeyPath) -> str:
        while path and path not in self.places:
            path = path[:-1]
        return self.places.get(path, "config")

    def report(self) -> str:
        """The problems, each once, in the order of their files' lines."""

        def where(problem: str) -> tuple[str, int]:
            match = re.match(r"(.*?):(\d+): ", problem)
            return (match[1], int(match[2])) if match else ("", 0)

        return "\n".join(sorted(dict.fromkeys(self.problems), key=where))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))
