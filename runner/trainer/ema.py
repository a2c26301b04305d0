"""Weights for validation and export that are not the ones being trained. Each process keeps the part that it holds."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from runner.distributed.observer import Observer
from runner.distributed.sharding.base import Sharding
from runner.optim.elementwise import has_modes
from runner.runtime.torch_internals import foreach_copy_, foreach_lerp_


class Ema(Observer):
    """The moving average of the trainable weights. With no `decay`, its methods do nothing."""

    def __init__(self, sharding: Sharding, decay: float | None) -> None:
        self._sharding = sharding
        self._decay = decay or 0.0
        self.enabled = decay is not None
        self.averages = [weight.clone() for weight in self._weights()]

    def update(self) -> None:
        """Move the average towards the weights, after a step."""
        if self.enabled:
            foreach_lerp_(self.averages, self._weights(), 1 - self._decay)

    def restart(self) -> None:
        """Make the average equal to the weights as they are now."""
        for average, weight in zip(self.averages, self._weights(), strict=True):
            average.copy_(weight)

    def parameters_added(self) -> None:
        # While they were frozen, they were their own average.
        self.averages += [weight.clone() for weight in self._weights()[len(self.averages) :]]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the task the averaged weights for the time of a `with` block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for average, weight in zip(self.averages, self._weights(to_write=True), strict=True):
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)

    def _weights(self, to_write: bool = False) -> list[Tensor]:
        return self._sharding.local_weights(to_write) if self.enabled else []


class OptimizerModes:
    """For optimizers with `train()` and `eval()`, such as the schedule-free ones, which put other weights in the task.

    They are put in training mode at once, before any state is loaded into them.
    """

    def __init__(self, sharding: Sharding, optimizers: Iterable[Any]) -> None:
        self._sharding = sharding
        self._optimizers = [optimizer for optimizer in optimizers if has_modes(optimizer)]
        self.enabled = bool(self._optimizers)
        for optimizer in self._optimizers:
            optimizer.train()

    def eval(self) -> list[Any]:
        """Put them in eval mode, and return those that were not in it. A handler of the user's may have done it."""
        switched = []
        for optimizer in self._optimizers:
            self._sharding.drop_gathered()
            before = _flags(optimizer)
            optimizer.eval()
            if not before or _flags(optimizer) != before:
                switched.append(optimizer)
        return switched

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the task the weights to evaluate for the time of a `with` block."""
        if not self.enabled:
            yield
            return
        trained = [weight.clone() for weight in self._sharding.local_weights()]  # going there and back would round
        switched = self.eval()
        try:
            yield
        finally:
            if switched:
                weights = self._sharding.local_weights(to_write=True)
                for optimizer in switched:
                    optimizer.train()
                foreach_copy_(weights, trained)


def _flags(optimizer: Any) -> list[bool]:
    """Return an optimizer's flags, among which is the one for its mode, whatever that is called."""
    holders = (vars(optimizer), *optimizer.param_groups)
    return [value for holder in holders for value in holder.values() if isinstance(value, bool)]
