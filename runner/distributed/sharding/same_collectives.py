"""Under zero3, stops processes that use different parameters, before they add up the wrong gradients or hang."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.data.nested import map_leaves, tensors_in
from runner.distributed.sharding.itinerary import Itinerary
from runner.distributed.world import World
from runner.runtime.errors import InputError


class SameCollectives:
    """Puts DeepSpeed's collectives on an itinerary, and raises if the processes need different ones.

    It tells the collectives apart by their sizes and their parameters. A stand-in only sends zeros.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._itinerary = Itinerary(world, self._stand_in, self._refuse)
        # By the itinerary's key: the collective, and its arguments with a `_Blank` for each tensor.
        self._calls: dict[Hashable, tuple[Callable[..., Any], Any]] = {}
        self._next_names: list[str] = []  # of the parameters that the next collective is for
        self._awaited_names: tuple[str, ...] = ()  # those of the collective that this process waits for
        self._is_watching = False

    def begin(self, kind: str) -> None:
        """Begin a pass, which is likely to go as the last of its `kind` did."""
        planned = {key for plan in self._itinerary.plans.values() for key in plan}
        self._calls = {key: call for key, call in self._calls.items() if key in planned}
        self._itinerary.begin(kind)
        self._is_watching = True

    def end(self, flag: bool = False) -> bool:
        """End the pass, and return whether any process gave `flag`. Collective."""
        self._is_watching = False
        self._next_names = []
        self._awaited_names = ()
        return self._itinerary.end(flag)

    def note(self, name: str) -> None:
        """Note a parameter that the next collective gathers or sums the gradient of, or a module that it follows."""
        if self._is_watching:
            self._next_names.append(name)

    def call(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make a collective, when it is its turn."""
        if not self._is_watching:
            return collective(*args, **kwargs)
        self._awaited_names = tuple(self._next_names)
        self._next_names = []
        arguments = (args, kwargs)
        sizes = tuple(tensor.numel() for tensor in tensors_in(arguments))
        key = (collective.__name__, self._awaited_names, sizes)
        self._calls[key] = (collective, map_leaves(_Blank.of, arguments))

        self._is_watching = False  # one collective may be made of others
        self._itinerary.wait_for(key)
        result = collective(*args, **kwargs)
        self._is_watching = True
        return result

    def _stand_in(self, key: Hashable) -> None:
        collective, arguments = self._calls[key]
        args, kwargs = map_leaves(_Blank.zeros, arguments, leaf_type=_Blank)
        work = collective(*args, **kwargs)
        if hasattr(work, "wait"):
            work.wait()

    def _refuse(self) -> None:
        """Raise on all processes, and name a parameter or module that only some of them used. Collective."""
        names_by_rank = [set(names) for names in self._world.gather(self._awaited_names)]
        differing = set.union(*names_by_rank) - set.intersection(*names_by_rank)
        example = f", such as {min(differing)}" if differing else ""
        raise InputError(
            "train.strategy=zero3 needs all processes to use the same parameters and modules in the same order, and "
            f"they did not{example}. Use train.strategy=fsdp, which shards as much, or zero2."
        )


class _Blank(NamedTuple):
    """A tensor without its values, which holds none of its memory."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "_Blank":
        return cls(tensor.shape, tensor.dtype, tensor.device)

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)
