"""Flags that handlers switch during a run, and that a resume must switch again."""

from collections.abc import Callable, Mapping


class Switches:
    """Keeps those flags, such as `requires_grad`, that differ from what they were after `before_run`.

    Every launch repeats `before_run`, so what that sets needs no saving, and a user can still change it.

    Args:
        read: Returns the flags as they are now, by name.
        write: Sets the flags that it is given.
    """

    def __init__(self, read: Callable[[], dict[str, bool]], write: Callable[[Mapping[str, bool]], None]) -> None:
        self._read = read
        self._write = write
        self._at_start: dict[str, bool] | None = None
        self._loaded: dict[str, bool] = {}

    def reapply(self) -> None:
        """Note the flags that `before_run` has left, and then switch those that were loaded."""
        self._at_start = self._read()
        self._write(self._loaded)

    def state_dict(self) -> dict[str, bool]:
        if self._at_start is None:
            return dict(self._loaded)
        return {
            name: flag
            for name, flag in self._read().items()
            if flag != self._at_start.get(name) or name in self._loaded
        }

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        self._loaded = dict(state)
        if self._at_start is not None:
            self._write(self._at_start | self._loaded)
