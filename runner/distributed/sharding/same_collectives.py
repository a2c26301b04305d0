"""Under zero3, stops processes that use different parameters, before they add up the wrong gradients or hang."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.distributed.sharding.itinerary import Itinerary
from runner.distributed.world import World
from runner.runtime.errors import InputError


class SameCollectives:
    """Tells DeepSpeed's collectives apart by their sizes and their parameters. A stand-in only sends zeros."""

    def __init__(self, world: World) -> None:
        self._world, self._itinerary = world, Itinerary(world, self._stand_in, self._refuse)
        self._calls: dict[Hashable, tuple[Callable[..., Any], Any]] = {}
        self._names: list[str] = []  # of the parameters that the next collective is for
        self._latest: tuple[str, ...] = ()  # those of the collective that this process waits for
        self._is_watching = False

    def begin(self, kind: str) -> None:
        """A pass begins, which is likely to go as the last of its `kind` did."""
        planned = {key for plan in self._itinerary.plans.values() for key in plan}
        self._calls = {key: call for key, call in self._calls.items() if key in planned}
        self._itinerary.begin(kind)
        self._is_watching = True

    def end(self, flag: bool = False) -> bool:
        """The pass ends. Returns whether any process gave `flag`. Collective."""
        self._is_watching, self._names, self._latest = False, [], ()
        return self._itinerary.end(flag)

    def note(self, name: str) -> None:
        """The next collective gathers this parameter or sums its gradient, or follows a call of this module."""
        if self._is_watching:
            self._names.append(name)

    def call(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make a collective, when it is its turn."""
        if not self._is_watching:
            return collective(*args, **kwargs)
        self._latest, self._names = tuple(self._names), []
        sizes: list[int] = []
        arguments = _replaced((args, kwargs), Tensor, lambda each: _Blank.of(each, sizes))
        key = collective.__name__, self._latest, tuple(sizes)
        self._calls[key] = collective, arguments
        self._is_watching = False  # one collective may be made of others
        self._itinerary.wait_for(key)
        result = collective(*args, **kwargs)
        self._is_watching = True
        return result

    def _stand_in(self, key: Hashable) -> None:
        collective, arguments = self._calls[key]
        args, kwargs = _replaced(arguments, _Blank, _Blank.zeros)
        if hasattr(work := collective(*args, **kwargs), "wait"):
            work.wait()

    def _refuse(self) -> None:
        sets = [set(names) for names in self._world.gather(self._latest)]
        example = "".join(f", such as {name}" for name in sorted(set.union(*sets) - set.intersection(*sets))[:1])
        raise InputError(
            "train.strategy=zero3 needs all processes to use the same parameters and modules in the same order, and "
            f"they did not{example}. Use train.strategy=fsdp, which shards as much, or zero2."
        )


class _Blank(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor, sizes: list[int]) -> "_Blank":
        sizes.append(tensor.numel())
        return cls(tensor.shape, tensor.dtype, tensor.device)

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


def _replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {key: _replaced(each, kind, replace) for key, each in value.items()}
    return [_replaced(each, kind, replace) for each in value] if isinstance(value, list | tuple) else value
