"""An exponential moving average of the weights. Each process averages the part that it holds."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from runner.backends.base import Backend


class Ema:
    def __init__(self, backend: Backend, decay: float | None) -> None:
        self._backend, self._decay = backend, decay or 0.0
        self.enabled = decay is not None
        self._parameters = [each for each in backend.parameters.values() if each.requires_grad and self.enabled]
        self._averages = [weights.clone() for weights in self._weights()]

    def restart(self) -> None:
        """Make the average equal to the weights as they are now."""
        for average, weights in zip(self._averages, self._weights(), strict=True):
            average.copy_(weights)

    def update(self) -> None:
        if self.enabled:
            torch._foreach_lerp_(self._averages, self._weights(), 1 - self._decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within it, the task has the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        if self.enabled:
            self._backend.weights_changed()
            for average, weights in zip(self._averages, self._weights(), strict=True):
                held = weights.clone()
                weights.copy_(average)
                average.copy_(held)

    def _weights(self) -> list[Tensor]:
        return [self._backend.local(parameter) for parameter in self._parameters]
