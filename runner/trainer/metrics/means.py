"""Weighted means of values that stay on the device until somebody needs them."""

import itertools
import struct
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from runner.distributed.world import World
from runner.tasks.outputs import PER, Term

ReadTerm = tuple[str, float, float]


def read_values(values: Sequence[Tensor | float]) -> list[float]:
    """The values as numbers, with one transfer for each device."""
    numbers = [0.0 if isinstance(value, Tensor) else value for value in values]
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            by_device.setdefault(value.device, {})[index] = value if value.dtype is torch.float32 else value.float()
    for tensors in by_device.values():
        for index, number in zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True):
            numbers[index] = number
    return numbers


def read_terms(terms: Sequence[Term]) -> list[ReadTerm]:
    """The terms with their values as numbers."""
    numbers = read_values([value for _, value, _ in terms])
    return [(name, number, weight) for (name, _, weight), number in zip(terms, numbers, strict=True)]


def pooled(groups: list[list[ReadTerm]], world: World) -> list[list[ReadTerm]]:
    """Each group with all processes' terms, in an order that does not show which process had which. Collective."""
    return [
        sorted(itertools.chain(*group), key=lambda term: (term[0] != "loss", term))
        for group in zip(*world.gather(groups), strict=True)
    ]


class Means:
    """Weighted means by name, kept as sums so that they can be merged."""

    def __init__(self, sums: dict[str, list[float]] | None = None) -> None:
        self.sums = sums or {}  # by name: the weighted sum, and the sum of the weights

    def add(self, terms: Iterable[ReadTerm]) -> None:
        for name, value, weight in terms:
            sums = self.sums.setdefault(name, [0.0, 0.0])
            sums[0] += value * weight
            sums[1] += weight

    def merge(self, other: "Means") -> None:
        for name, (total, weight) in other.sums.items():
            own = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = [own[0] + total, own[1] + weight]

    def over(self, world: World) -> "Means":
        """The means over all processes. Collective."""
        if world.size == 1:
            return self
        totals = world.sum_named({f"{part}{name}": sums[part] for name, sums in self.sums.items() for part in (0, 1)})
        names = [key[1:] for key, weight in totals.items() if key[0] == "1" and weight]
        return Means({name: [totals[f"0{name}"], totals[f"1{name}"]] for name in names})

    def values(self) -> dict[str, float]:
        named = {name: sums for name, sums in self.sums.items() if not name.rpartition("/")[2].startswith(PER)}
        return {name: _single(total / self._divisor(name, weight)) for name, (total, weight) in named.items()}

    def _divisor(self, name: str, weight: float) -> float:
        prefix, slash, last = name.rpartition("/")
        return self.sums.get(f"{prefix}{slash}{PER}{last}", [weight])[0]


def _single(value: float) -> float:
    """Rounded to fp32, so that where a save happened to split a sum does not show in its last digit."""
    return value if abs(value) > 3e38 else float(f"{struct.unpack('f', struct.pack('f', value))[0]:.9g}")
