"""Several datasets read in fixed shares, each in its own shuffled order."""

import functools
import heapq
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, IterableDataset

from runner.data.batch import ceil_div
from runner.data.contents import wrapped
from runner.data.samplers import IndexSampler, permute
from runner.runtime import console
from runner.runtime.errors import InputError, suggest
from runner.runtime.progress import Cursor
from runner.runtime.seeds import Purpose, derive

_LONGEST_PERIOD = 10**6  # samples, after which the order of the sources repeats


class Mixture(ConcatDataset[Any]):
    """Training data that takes each source's share of the samples, over any stretch of a run.

    A source gives all its samples before it repeats one. An epoch has as many samples as the sources together.

    Args:
        sources: Map-style datasets, by name.
        weights: Their shares of the samples, by the same names and in any unit. Default: their lengths.
    """

    def __init__(self, sources: Mapping[str, Any], weights: Mapping[str, float] | None = None) -> None:
        if not isinstance(sources, Mapping) or not sources or not isinstance(weights, Mapping | None):
            raise InputError("Mixture needs sources and weights by name, as in weights: {web: 7, code: 3}.")
        self.sources = {str(name): sources[name] for name in sorted(sources, key=str)}
        for name, source in self.sources.items():
            _check_source(name, source)

        if weights is None:
            weights = {name: len(source) for name, source in self.sources.items()}
        self.weights = {str(name): weight for name, weight in weights.items()}
        _check_weights(self.weights, self.sources)
        super().__init__(self.sources.values())


def holds_mixture(data: Any) -> bool:
    """Return whether `data` is a `Mixture`, or one of torch's wrappers with a `Mixture` in it."""
    return any(isinstance(dataset, Mixture) for dataset in wrapped(data))


def _check_source(name: str, source: Any) -> None:
    if isinstance(source, IterableDataset | str | Mapping) or not hasattr(source, "__getitem__"):
        raise InputError(
            f"Mixture: the source {name} is a {type(source).__name__}. Give a map-style dataset, such as "
            "runner.datasets.Text, or mix streams with runner.Shards."
        )
    if holds_mixture(source):
        raise InputError(f"Mixture: the source {name} is a mixture itself. List its sources beside the others.")
    if len(source) == 0:
        raise InputError(f"Mixture: the source {name} is empty. Check its paths, or remove it.")


def _check_weights(weights: Mapping[str, Any], sources: Mapping[str, Any]) -> None:
    for name, weight in weights.items():
        if name not in sources:
            raise InputError(f"Mixture: {name} has a weight, and is no source. {suggest(name, sources)}")
        is_number = isinstance(weight, int | float) and not isinstance(weight, bool)
        if not is_number or not 0 <= weight < math.inf:
            raise InputError(f"Mixture: the weight of {name} is {weight!r}. Give a number, 0 or more.")
    for name in sources:
        if name not in weights:
            raise InputError(f"Mixture: the source {name} has no weight. Give it one, which may be 0.")
    if not any(weights.values()):
        raise InputError("Mixture: all weights are 0. Give some source a share.")


def _whole_shares(weights: list[float]) -> tuple[int, ...]:
    """Return the least whole numbers in the ratios of these weights or, if those are too large, millionths."""
    exact_weights = [Fraction(str(weight)) for weight in weights]
    total = sum(exact_weights)
    fractions = [weight / total for weight in exact_weights]
    denominators = [fraction.denominator for fraction in fractions]
    period = min(math.lcm(*denominators), _LONGEST_PERIOD)

    shares = []
    for fraction in fractions:
        share = round(fraction * period)
        if fraction > 0:
            share = max(share, 1)
        shares.append(share)
    return tuple(shares)


class _Period(NamedTuple):
    """The order in which the sources give samples, until it repeats. Each has as many places in it as its share."""

    source_at: NDArray[np.int64]  # for each place, the source that has it
    given_before: NDArray[np.int64]  # for each place, how many earlier places that source has
    places_of: list[NDArray[np.int64]]  # for each source, its places


@functools.lru_cache(maxsize=2)
def _period_of(shares: tuple[int, ...]) -> _Period:
    """Return the order of the sources for these shares.

    Among the sources that are not ahead of their share, the one whose next sample is due soonest goes first. So none is
    ever a whole sample off its share.
    """
    length = sum(shares)
    given = [0] * len(shares)
    # Two heaps of (place, source): by the place from which a source is no longer ahead, and by its deadline.
    waiting = [(0, source) for source, share in enumerate(shares) if share > 0]
    ready: list[tuple[int, int]] = []

    sources = []
    given_before = []
    for place in range(length):
        while waiting and waiting[0][0] <= place:
            _, source = heapq.heappop(waiting)
            deadline = ceil_div((given[source] + 1) * length, shares[source])
            heapq.heappush(ready, (deadline, source))

        _, source = heapq.heappop(ready)
        sources.append(source)
        given_before.append(given[source])
        given[source] += 1
        ready_from = given[source] * length // shares[source]
        heapq.heappush(waiting, (ready_from, source))

    source_at = np.array(sources)
    places_of = [np.flatnonzero(source_at == source) for source in range(len(shares))]
    return _Period(source_at, np.array(given_before), places_of)


@dataclass(kw_only=True)
class MixtureSampler(IndexSampler):
    """The sampler of a `Mixture`. A resume may change the weights, and each source then goes on where it was.

    For that, the state of its cursor is a dict of:
        given: How many samples each source has given, by name.
        phase: How many samples have been read since the current weights took effect.
        sources: The share and the length of each source, by name.
    """

    mixture: Mixture

    def __post_init__(self) -> None:
        self._names = list(self.mixture.sources)
        self._shares = _whole_shares([self.mixture.weights[name] for name in self._names])
        self._lengths = np.diff([0, *self.mixture.cumulative_sizes]).tolist()
        self._share_by_name = dict(zip(self._names, self._shares, strict=True))
        self._share_and_length_by_name = {}
        for name, share, length in zip(self._names, self._shares, self._lengths, strict=True):
            self._share_and_length_by_name[name] = [share, length]

    def steps_left(self, offset: int = 0, size: int | None = None) -> int:
        """Return the number of batches in a data epoch after `offset` samples."""
        return ceil_div(max(0, self._end - offset), size or self.batch_size)

    def items_in(self, steps: int, size: int) -> int:
        return steps * size

    def describe(self, cursor: Cursor, samples: int) -> str:
        """Return a table of the sources, with how often each will have been read after this many more samples."""
        given = self._advanced(cursor, samples).state["given"]
        rows = []
        for name, (share, length) in self._share_and_length_by_name.items():
            fraction = share / sum(self._shares)
            passes = given[name] / length
            rows.append([name, f"{fraction:.2%}", f"of {length:,} samples", f"read {passes:.3g} times"])
        return console.table(rows)

    def resized(self, cursor: Cursor) -> list[str]:
        """Return the names of the sources that had another length at the cursor."""
        earlier = _state_of(cursor).get("sources", {})
        names = []
        for name, length in zip(self._names, self._lengths, strict=True):
            if name in earlier:
                _, earlier_length = earlier[name]
                if earlier_length != length:
                    names.append(name)
        return names

    def _batch_size_at(self, offset: int) -> int:
        """Return the full batch size. No batch is short, since no source ends with the epoch."""
        return self.batch_size

    def _indices_at(self, distances: NDArray[np.int64], cursor: Cursor) -> NDArray[np.int64]:
        phase, given_earlier = self._phase_at(cursor)
        period = _period_of(self._shares)
        whole_periods, places = np.divmod(phase + distances, len(period.source_at))
        sources = period.source_at[places]

        indices = np.empty_like(distances)
        for source in np.unique(sources).tolist():
            is_from_source = sources == source
            in_whole_periods = whole_periods[is_from_source] * self._shares[source]
            in_last_period = period.given_before[places[is_from_source]]
            given = given_earlier[source] + in_whole_periods + in_last_period
            first_index = self.mixture.cumulative_sizes[source] - self._lengths[source]
            indices[is_from_source] = first_index + self._indices_in_source(source, given)
        return indices

    def _indices_in_source(self, source: int, given: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the index in a source of the sample that follows each of these counts of samples that it has given."""
        length = self._lengths[source]
        indices: NDArray[np.int64]
        passes, indices = np.divmod(given, length)
        if self.shuffle:
            salt = zlib.crc32(self._names[source].encode())
            for number in np.unique(passes).tolist():
                key = derive(self.seed, Purpose.SHUFFLE, salt, number)
                is_in_pass = passes == number
                indices[is_in_pass] = permute(indices[is_in_pass], length, key)
        return indices

    def _advanced(self, cursor: Cursor, samples: int) -> Cursor:
        phase, given_earlier = self._phase_at(cursor)
        phase += samples
        given = dict(_state_of(cursor).get("given", {}))  # a source that was removed keeps its count
        for name, earlier, since in zip(self._names, given_earlier, self._given_in(phase), strict=True):
            given[name] = earlier + since
        state = {"given": given, "phase": phase, "sources": self._share_and_length_by_name}
        return Cursor(cursor.data_epoch, cursor.offset + samples, state)

    def _phase_at(self, cursor: Cursor) -> tuple[int, list[int]]:
        """Return the samples read since these weights took effect, and how many each source had given until then."""
        state = _state_of(cursor)
        earlier_shares = {name: share for name, (share, _) in state.get("sources", {}).items()}
        phase = state["phase"] if earlier_shares == self._share_by_name else 0

        given = state.get("given", {})
        given_earlier = []
        for name, since in zip(self._names, self._given_in(phase), strict=True):
            given_earlier.append(given.get(name, 0) - since)
        return phase, given_earlier

    def _given_in(self, samples: int) -> list[int]:
        """Return how many of the first `samples` under these weights come from each source."""
        whole_periods, rest = divmod(samples, sum(self._shares))
        counts = []
        for share, places in zip(self._shares, _period_of(self._shares).places_of, strict=True):
            counts.append(whole_periods * share + int(places.searchsorted(rest)))
        return counts


def _state_of(cursor: Cursor) -> dict[str, Any]:
    """Return a cursor's state if it is a mixture's, and else an empty one."""
    if isinstance(cursor.state, dict) and "given" in cursor.state:
        return cursor.state
    return {}
