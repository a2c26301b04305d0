"""Weighted means of values that stay on the device until somebody needs them."""

import itertools
import math
import struct
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from runner.distributed.world import World
from runner.tasks.outputs import PER, Term

ReadTerm = tuple[str, float, float]  # a name, a value that has been brought to the host, and its weight

# What a name is prefixed with while its two sums are added up over the processes.
_TOTAL = "0"
_WEIGHT = "1"
_LARGEST_FP32 = 3e38  # nearly


def read_values(values: Sequence[Tensor | float]) -> list[float]:
    """Return the values as numbers, with one transfer for each device."""
    numbers = [0.0] * len(values)
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for index, value in enumerate(values):
        if not isinstance(value, Tensor):
            numbers[index] = value
            continue
        if value.dtype is not torch.float32:
            value = value.float()
        by_device.setdefault(value.device, {})[index] = value
    for tensors in by_device.values():
        on_host = torch.stack(list(tensors.values())).tolist()
        for index, number in zip(tensors, on_host, strict=True):
            numbers[index] = number
    return numbers


def read_terms(terms: Sequence[Term]) -> list[ReadTerm]:
    """Return the terms with their values as numbers."""
    numbers = read_values([value for _, value, _ in terms])
    return [(name, number, weight) for (name, _, weight), number in zip(terms, numbers, strict=True)]


def pooled(groups: list[list[ReadTerm]], world: World) -> list[list[ReadTerm]]:
    """Return each group with all processes' terms, in an order that does not show which had which. Collective."""
    pooled_groups = []
    for terms_by_rank in zip(*world.gather(groups), strict=True):
        pooled_groups.append(sorted(itertools.chain(*terms_by_rank), key=_loss_first))
    return pooled_groups


def _loss_first(term: ReadTerm) -> tuple[bool, ReadTerm]:
    name, _, _ = term
    return name != "loss", term


class Means:
    """Weighted means by name, kept as sums so that they can be merged."""

    def __init__(self, sums: dict[str, list[float]] | None = None) -> None:
        self.sums = sums or {}  # by name: the weighted sum, and the sum of the weights

    def add(self, terms: Iterable[ReadTerm]) -> None:
        """Add these terms, in their order."""
        for name, value, weight in terms:
            sums = self.sums.setdefault(name, [0.0, 0.0])
            sums[0] += value * weight
            sums[1] += weight

    def merge(self, other: "Means") -> None:
        """Add all that `other` has been given."""
        for name, (other_total, other_weight) in other.sums.items():
            total, weight = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = [total + other_total, weight + other_weight]

    def over(self, world: World) -> "Means":
        """Return the means over all processes. Collective."""
        if world.size == 1:
            return self
        local = {}
        for name, (total, weight) in self.sums.items():
            local[_TOTAL + name] = total
            local[_WEIGHT + name] = weight
        summed = world.sum_named(local)

        sums = {}
        for key, weight in summed.items():
            if key.startswith(_WEIGHT) and weight:  # `sum_named` also returns the names of earlier calls, with zeros
                name = key.removeprefix(_WEIGHT)
                sums[name] = [summed[_TOTAL + name], weight]
        return Means(sums)

    def values(self) -> dict[str, float]:
        """Return the means by name. The sum of "x" is divided by that of "per x" if there is one, which is left out."""
        means = {}
        for name, (total, weight) in self.sums.items():
            prefix, slash, last = name.rpartition("/")
            if last.startswith(PER):
                continue
            divisor_name = f"{prefix}{slash}{PER}{last}"
            if divisor_name in self.sums:
                divisor, _ = self.sums[divisor_name]
            else:
                divisor = weight
            means[name] = _rounded_to_fp32(total / divisor) if divisor else math.nan
        return means


def _rounded_to_fp32(value: float) -> float:
    """Round a mean, so that where a save happened to split its sum does not show in its last digit."""
    if abs(value) > _LARGEST_FP32:
        return value
    (rounded,) = struct.unpack("f", struct.pack("f", value))
    return float(f"{rounded:.9g}")
