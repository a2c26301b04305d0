"""Weights for validation and export that are not the ones being trained. Each process keeps the part that it holds."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from runner.distributed.strategy import Strategy
from runner.optim.elementwise import has_modes
from runner.runtime.torch_internals import foreach_copy_, foreach_lerp_


class Ema:
    """The moving average of the trainable weights. With no `decay`, its methods do nothing."""

    def __init__(self, strategy: Strategy, decay: float | None) -> None:
        self._strategy, self._decay = strategy, decay or 0.0
        self.enabled = decay is not None
        self.averages = [weights.clone() for weights in self._weights()]

    def restart(self) -> None:
        """Make the average equal to the weights as they are now."""
        for average, weights in zip(self.averages, self._weights(), strict=True):
            average.copy_(weights)

    def extend(self) -> None:
        """Average the weights that have just been unfrozen too. Until now they were their own average."""
        self.averages += [weights.clone() for weights in self._weights()[len(self.averages) :]]

    def update(self) -> None:
        if self.enabled:
            foreach_lerp_(self.averages, self._weights(), 1 - self._decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within it, the task has the averaged weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for average, weights in zip(self.averages, self._weights(to_write=True), strict=True):
            held = weights.clone()
            weights.copy_(average)
            average.copy_(held)

    def _weights(self, to_write: bool = False) -> list[Tensor]:
        return self._strategy.local_weights(to_write) if self.enabled else []


class OptimizerModes:
    """For optimizers with `train()` and `eval()`, such as the schedule-free ones, which put other weights in the task.

    They are put in training mode at once, before any state is loaded into them.
    """

    def __init__(self, strategy: Strategy, optimizers: Iterable[Any]) -> None:
        self._strategy, self._optimizers = strategy, list(filter(has_modes, optimizers))
        self.enabled = bool(self._optimizers)
        for optimizer in self._optimizers:
            optimizer.train()

    def eval(self) -> list[Any]:
        """Put them in eval mode. Returns those that were not, since a handler of the user's may have done it."""
        switched = []
        for optimizer in self._optimizers:
            self._strategy.local_weights(to_write=True)
            before = _flags(optimizer)
            optimizer.eval()
            switched += [optimizer] if _flags(optimizer) != before or not before else []
        return switched

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within it, the task has the weights to evaluate. Going there and back rounds, so the others are kept."""
        kept = [each.clone() for each in self._strategy.local_weights()] if self.enabled else []
        switched = self.eval()
        try:
            yield
        finally:
            if switched:
                weights = self._strategy.local_weights(to_write=True)
                for optimizer in switched:
                    optimizer.train()
                foreach_copy_(weights, kept)


def _flags(optimizer: Any) -> list[bool]:
    holders = vars(optimizer), *optimizer.param_groups
    return [value for holder in holders for value in holder.values() if isinstance(value, bool)]
