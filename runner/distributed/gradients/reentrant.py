"""Reentrant activation checkpoints. Each runs a backward pass of its own, so a gradient may arrive in several parts."""

from typing import Any

from torch.utils.checkpoint import CheckpointFunction

_open_counters: list["ReentrantCheckpoints"] = []  # a handler may start a second engine within a run


class ReentrantCheckpoints:
    """Counts the reentrant checkpoints in each forward pass, until it is closed.

    torch has no hook for them, and a walk of each graph would slow every other task down. So while any counter is
    open, `CheckpointFunction.apply` is replaced.
    """

    def __init__(self) -> None:
        self.count = 0  # in this pass
        self._harmless_counts = {0}  # of the passes in which every gradient arrived whole
        self._has_repeated = False
        if not _open_counters:
            _count_calls()
        _open_counters.append(self)

    def close(self) -> None:
        _open_counters.remove(self)
        if not _open_counters:
            del CheckpointFunction.apply  # it inherits its own

    def begin_pass(self) -> None:
        self.count = 0

    def may_repeat_gradients(self) -> bool:
        """Return whether the backward pass of this forward pass may bring a parameter's gradient more than once."""
        return self._has_repeated or self.count not in self._harmless_counts

    def end_pass(self, has_repeated: bool) -> None:
        """Note whether a gradient arrived twice in the backward pass."""
        self._has_repeated |= has_repeated
        self._harmless_counts.add(self.count)


def _count_calls() -> None:
    apply: Any = CheckpointFunction.apply

    def counted(*args: Any) -> Any:
        for counter in _open_counters:
            counter.count += 1
        return apply(*args)

    CheckpointFunction.apply = staticmethod(counted)  # type: ignore[method-assign]
