"""Gives every process the whole batch's values to log before an update counts, so that they outlast any one process."""

import itertools
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from runner.distributed.observer import Observer
from runner.distributed.world import World
from runner.tasks.outputs import Term
from runner.trainer.metrics.means import Means, ReadTerm

_MOST_NAMES = 127
_HEADER = 2  # the count of processes that have terms, and the sum of the checksums of their names


class SummedTerms(NamedTuple):
    """One update's sums over all processes: after the header, each name's weighted sum and its weight."""

    names: list[str]
    sums: Tensor

    @classmethod
    def of(cls, terms: list[ReadTerm]) -> "SummedTerms":
        """Return the sums of terms that are those of all processes already."""
        means = Means()
        means.add(terms)
        names = list(means.sums)
        sums = [1, _checksum(names), *itertools.chain(*means.sums.values())]
        return cls(names, torch.tensor(sums, dtype=torch.float64))

    def read(self) -> list[ReadTerm] | None:
        """Return one term for each name, or None if the processes' tasks returned different names."""
        busy, checksums, *sums = self.sums.cpu().tolist()
        if checksums != busy * _checksum(self.names):
            return None
        by_name = zip(self.names, sums[::2], sums[1::2], strict=False)
        return [(name, total / weight, weight) for name, total, weight in by_name if weight]


class SpareTerms(Observer):
    """Adds up each update's terms in one small collective on the device. They are read only after a fault."""

    def __init__(self, world: World) -> None:
        self.latest: SummedTerms | None = None
        self._world = world
        self._names: list[str] = []  # of this process's latest terms

    def optimizers_begin(self, terms: list[Term]) -> None:
        by_name: dict[str, list[Term]] = {}
        for term in terms:
            by_name.setdefault(term[0], []).append(term)
        if by_name:
            self._names = sorted(by_name)

        on_host = [0.0] * (_HEADER + 2 * _MOST_NAMES)
        on_host[:_HEADER] = [bool(by_name), _checksum(self._names) if by_name else 0]
        on_device = []
        for number, name in enumerate(self._names[:_MOST_NAMES]):
            place = _HEADER + 2 * number
            for _, value, weight in by_name.get(name, ()):
                on_host[place + 1] += weight
                if isinstance(value, Tensor):
                    on_device.append((place, value.float(), weight))
                else:
                    on_host[place] += value * weight

        device = self._world.device
        sums = torch.tensor(on_host, dtype=torch.float64, pin_memory=device.type == "cuda")
        sums = sums.to(device, non_blocking=True)
        for place, value, weight in on_device:
            sums[place].add_(value, alpha=weight)
        self._world.replicas.all_reduce(sums)
        self.latest = SummedTerms(self._names, sums)


def _checksum(names: list[str]) -> int:
    return zlib.crc32("\n".join(names).encode())
