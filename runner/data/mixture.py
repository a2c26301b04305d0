"""Several datasets read in fixed shares, each in its own shuffled order."""

import functools
import heapq
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, IterableDataset

from runner.data.contents import wrapped
from runner.data.samplers import IndexSampler, permute
from runner.runtime import console
from runner.runtime.errors import InputError, suggest
from runner.runtime.progress import Cursor
from runner.runtime.seeds import Purpose, derive

_MOST_PERIOD = 10**6  # samples, after which the order of the sources repeats


class Mixture(ConcatDataset[Any]):
    """Training data that takes each source's share of the samples, over any stretch of a run.

    A source gives all its samples before it repeats one. An epoch has as many samples as the sources together.

    Args:
        sources: Map-style datasets, by name.
        weights: Their shares of the samples, by the same names and in any unit. Default: their lengths.
    """

    def __init__(self, sources: Mapping[str, Any], weights: Mapping[str, float] | None = None) -> None:
        if not (isinstance(sources, Mapping) and sources and isinstance(weights, Mapping | None)):
            raise InputError("Mixture needs sources and weights by name, as in weights: {web: 7, code: 3}.")
        self.sources = {str(name): sources[name] for name in sorted(sources, key=str)}
        for name, source in self.sources.items():
            _check_source(name, source)
        lengths = {name: len(source) for name, source in self.sources.items()}
        self.weights = lengths if weights is None else {str(name): each for name, each in weights.items()}
        _check_weights(self.weights, self.sources)
        super().__init__(self.sources.values())


def _check_source(name: str, source: Any) -> None:
    if isinstance(source, IterableDataset | str | Mapping) or not hasattr(source, "__getitem__"):
        raise InputError(
            f"Mixture: the source {name} is a {type(source).__name__}. Give a map-style dataset, such as "
            "runner.datasets.Text, or mix streams with runner.Shards."
        )
    if any(isinstance(each, Mixture) for each in wrapped(source)):
        raise InputError(f"Mixture: the source {name} is a mixture itself. List its sources beside the others.")
    if not len(source):
        raise InputError(f"Mixture: the source {name} is empty. Check its paths, or remove it.")


def _check_weights(weights: Mapping[str, Any], sources: Mapping[str, Any]) -> None:
    for name, weight in weights.items():
        if name not in sources:
            raise InputError(f"Mixture: {name} has a weight, and is no source. {suggest(name, sources)}")
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise InputError(f"Mixture: the weight of {name} is {weight!r}. Give a number, 0 or more.")
    if missing := [name for name in sources if name not in weights]:
        raise InputError(f"Mixture: the source {missing[0]} has no weight. Give it one, which may be 0.")
    if not any(weights.values()):
        raise InputError("Mixture: all weights are 0. Give some source a share.")


def _whole_shares(weights: list[float]) -> tuple[int, ...]:
    """The least whole numbers in those ratios, or else millionths."""
    exact = [Fraction(str(each)) for each in weights]
    shares = [each / sum(exact) for each in exact]
    period = min(math.lcm(*(each.denominator for each in shares)), _MOST_PERIOD)
    return tuple(max(round(each * period), each > 0) for each in shares)


@functools.lru_cache(maxsize=2)
def _turns(shares: tuple[int, ...]) -> tuple[NDArray[np.int64], NDArray[np.int64], list[NDArray[np.int64]]]:
    """For each place in a period, its source and how many places that has had before. And each source's places.

    The earliest deadline goes first, among the sources that are not ahead. So none is ever a sample off its share.
    """
    period, given = sum(shares), [0] * len(shares)
    due, sources, before = list[tuple[int, int]](), [], []
    early = [(0, source) for source, share in enumerate(shares) if share]
    for place in range(period):
        while early and early[0][0] <= place:
            source = heapq.heappop(early)[1]
            heapq.heappush(due, (-(-(given[source] + 1) * period // shares[source]), source))
        source = heapq.heappop(due)[1]
        sources.append(source)
        before.append(given[source])
        given[source] += 1
        heapq.heappush(early, (given[source] * period // shares[source], source))
    table = np.array(sources)
    return table, np.array(before), [np.flatnonzero(table == source) for source in range(len(shares))]


@dataclass(kw_only=True)
class MixtureSampler(IndexSampler):
    """For a `Mixture`. Its cursor's state has how many samples each source has given, so the weights may change."""

    mixture: Mixture

    def __post_init__(self) -> None:
        self._names = list(self.mixture.sources)
        self._shares = _whole_shares([self.mixture.weights[name] for name in self._names])
        self._lengths = np.diff([0, *self.mixture.cumulative_sizes]).tolist()
        self._settings = dict(zip(self._names, map(list, zip(self._shares, self._lengths, strict=True)), strict=True))

    def steps_left(self, offset: int = 0) -> int:
        """No batch is short, since no source ends with the epoch."""
        length = min(len(self.mixture), self.limit or len(self.mixture))
        return -(-max(0, length - offset) // self.batch_size)

    def _size_at(self, offset: int) -> int:
        return self.batch_size

    def _indices(self, ahead: NDArray[np.int64], cursor: Cursor) -> NDArray[np.int64]:
        phase, base = self._place(cursor)
        table, before, _ = _turns(self._shares)
        periods, places = np.divmod(phase + ahead, len(table))
        sources, indices = table[places], np.empty_like(ahead)
        for source in np.unique(sources).tolist():
            own, length = sources == source, self._lengths[source]
            given = base[source] + periods[own] * self._shares[source] + before[places[own]]
            passes, found = np.divmod(given, length)
            for number in np.unique(passes).tolist() if self.shuffle else ():
                key = derive(self.seed, Purpose.SHUFFLE, zlib.crc32(self._names[source].encode()), number)
                found[passes == number] = permute(found[passes == number], length, key)
            indices[own] = self.mixture.cumulative_sizes[source] - length + found
        return indices

    def _after(self, cursor: Cursor, samples: int) -> Cursor:
        phase, base = self._place(cursor)
        given = dict(zip(self._names, map(int.__add__, base, self._given_by(phase + samples)), strict=True))
        state = {"given": self._state(cursor).get("given", {}) | given, "phase": phase + samples}
        return Cursor(cursor.data_epoch, cursor.offset + samples, state | {"sources": self._settings})

    def _place(self, cursor: Cursor) -> tuple[int, list[int]]:
        """The samples since these weights took effect, and how many each source had given until then."""
        state = self._state(cursor)
        earlier = {name: share for name, (share, _) in state.get("sources", {}).items()}
        phase = state["phase"] if earlier == dict(zip(self._names, self._shares, strict=True)) else 0
        since = zip(self._names, self._given_by(phase), strict=True)
        return phase, [state.get("given", {}).get(name, 0) - count for name, count in since]

    def _given_by(self, phase: int) -> list[int]:
        periods, rest = divmod(phase, sum(self._shares))
        pairs = zip(self._shares, _turns(self._shares)[2], strict=True)
        return [periods * share + int(places.searchsorted(rest)) for share, places in pairs]

    @staticmethod
    def _state(cursor: Cursor) -> dict[str, Any]:
        return cursor.state if isinstance(cursor.state, dict) and "given" in cursor.state else {}

    def describe(self, cursor: Cursor, steps: int) -> str:
        """A table of the sources, with how often each will have been read after this many more steps."""
        given = self._after(cursor, steps * self.batch_size).state["given"]
        rows = [
            [
                name,
                f"{share / sum(self._shares):.2%}",
                f"of {length:,} samples",
                f"read {given[name] / length:.3g} times",
            ]
            for name, (share, length) in self._settings.items()
        ]
        return console.table(rows)

    def resized(self, cursor: Cursor) -> list[str]:
        """The sources that had another length at the cursor."""
        earlier = self._state(cursor).get("sources", {})
        return [name for name, (_, length) in self._settings.items() if name in earlier and earlier[name][1] != length]
