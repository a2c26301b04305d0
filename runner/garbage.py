"""Keeping Python's collector from walking, again and again, the many objects that torch's imports make."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Nothing that exists at its end is ever walked, at exit either. So it is only for a process of Lockstep's own."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
