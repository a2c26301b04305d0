"""Named things on disk, each read only when it is asked for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


class Entries(Mapping[str, Any]):
    def __init__(self, names: Iterable[str], read: Callable[[str], Any]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> Any:
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def within(whole: Mapping[str, Any], *prefixes: str) -> Entries:
    """The entries whose names start with one of some prefixes, without it. An earlier prefix wins."""
    full = {
        name.removeprefix(prefix): name for prefix in reversed(prefixes) for name in whole if name.startswith(prefix)
    }
    return Entries(full, lambda name: whole[full[name]])
