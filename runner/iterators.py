"""Reading an iterator for its effects alone."""

from collections import deque
from collections.abc import Iterable


def drain(items: Iterable[object]) -> None:
    deque(items, maxlen=0)
