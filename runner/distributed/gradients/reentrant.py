"""Reentrant activation checkpoints. Each runs a backward pass of its own, so a gradient may arrive in several parts."""

from typing import Any

from torch.utils.checkpoint import CheckpointFunction


class ReentrantCheckpoints:
    """Counts them in each forward pass, until it is closed. A walk of the graph would slow every other task down."""

    def __init__(self) -> None:
        self.count = 0  # in this pass
        self._harmless = {0}  # the counts of passes in which every gradient arrived whole
        self._has_repeated = False
        apply: Any = CheckpointFunction.apply

        def counted(*args: Any) -> Any:
            self.count += 1
            return apply(*args)

        CheckpointFunction.apply = staticmethod(counted)  # type: ignore[method-assign]

    def close(self) -> None:
        del CheckpointFunction.apply  # it inherits its own

    def begin_pass(self) -> None:
        self.count = 0

    def may_repeat_gradients(self) -> bool:
        """Whether the backward pass of this forward pass may bring a parameter's gradient more than once."""
        return self._has_repeated or self.count not in self._harmless

    def end_pass(self, repeated: bool) -> None:
        """Learn from the backward pass."""
        self._has_repeated |= repeated
        self._harmless.add(self.count)
