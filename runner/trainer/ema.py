"""An exponential moving average of the weights. Each process averages the part that it holds."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from runner.distributed.strategy import Strategy
from runner.runtime.torch_internals import foreach_lerp_


class Ema:
    """The moving average of the trainable weights. With no `decay`, its methods do nothing."""

    def __init__(self, strategy: Strategy, decay: float | None) -> None:
        self._strategy, self._decay = strategy, decay or 0.0
        self.enabled = decay is not None
        self._averages = [weights.clone() for weights in self._weights()]

    def restart(self) -> None:
        """Make the average equal to the weights as they are now."""
        for average, weights in zip(self._averages, self._weights(), strict=True):
            average.copy_(weights)

    def update(self) -> None:
        if self.enabled:
            foreach_lerp_(self._averages, self._weights(), 1 - self._decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within it, the task has the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for average, weights in zip(self._averages, self._weights(to_write=True), strict=True):
            held = weights.clone()
            weights.copy_(average)
            average.copy_(held)

    def _weights(self, to_write: bool = False) -> list[Tensor]:
        return self._strategy.local_weights(to_write) if self.enabled else []
