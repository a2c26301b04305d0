"""Whether all processes read the same data, and what it means if they do not.

Samples in another order, or other samples, make a wrong update. The same samples with other noise do not.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from runner.data.sketch import Sketch, digest_of
from runner.runtime import console
from runner.runtime.errors import InputError

_MEND = (
    "Lockstep splits each batch among the processes itself, so all must read the same data in the same order. "
    "Remove whatever splits it by rank, and give each shuffle a fixed seed; or list its parts in runner.Shards."
)


class Reading(NamedTuple):
    """What one process has read for a batch, as far as it must be the same on all of them."""

    name: str  # the set's config key
    extent: str  # the set's length, or where the stream stands, in words
    samples: Sequence[Sketch] = ()  # a few of the batch, whichever process they are for
    mend: str | None = None  # if the cause of any difference is known, what to do about it
    is_order: bool = False  # whether the samples are indices, which have no noise
    error: str | None = None  # why there is no batch


class Agreement:
    """Compares the processes' readings, and remembers for each set which of a sample's fields are noisy."""

    def __init__(self) -> None:
        self._noisy = defaultdict[str, set[str]](set)
        self._telling = defaultdict[str, set[str]](set)  # the fields that have been seen to tell samples apart

    def digest(self, reading: Reading) -> int:
        """A number that is the same on all processes, unless `judge` has something to say."""
        if len(reading.samples) > 2 or not self._telling[reading.name]:
            self._telling[reading.name] |= _differing(reading.samples)
        return zlib.crc32(reading.extent.encode(), digest_of(reading.samples, self._noisy[reading.name]))

    def evidence(self, reading: Reading) -> tuple[Reading, set[str]]:
        """This process's part of what `judge` needs."""
        return reading, self._telling[reading.name]

    def judge(self, evidence: Sequence[tuple[Reading, set[str]]]) -> None:
        """Refuse readings that differ in more than noise, and else warn. `evidence` is by rank."""
        readings = [reading for reading, _ in evidence]
        first, telling = evidence[0]
        name, mend = first.name, next((each.mend for each in readings if each.mend), None)
        for rank, other in enumerate(readings):
            if other.extent != first.extent:
                raise InputError(
                    f"{name} differs between the processes: on rank 0 it {first.extent}, and on rank {rank} it "
                    f"{other.extent}. {mend or _MEND}"
                )
        by_position = zip(*(each.samples for each in readings), strict=True)
        fields = set[str]().union(*map(_differing, by_position)) - self._noisy[name]
        in_step = telling - fields - self._noisy[name] or all(
            _are_near(first.samples, other.samples, fields) for other in readings[1:]
        )
        if mend or first.is_order or not in_step:
            raise InputError(f"{name} gives other samples on each process, where it {first.extent}. {mend or _MEND}")
        if not self._noisy[name]:
            console.warn(
                f"{name} seems to give its samples in one order on all processes, but sample{min(fields)} differs "
                "between them, so the run will not repeat exactly. Draw its noise from the global generators of "
                "torch, NumPy or random. If it splits itself by rank, remove that: samples are being lost."
            )
        self._noisy[name] |= fields


def _differing(sketches: Sequence[Sketch]) -> set[str]:
    fields = {field for sketch in sketches for field in sketch}
    return {field for field in fields if len({_bytes(sketch.get(field, b"")) for sketch in sketches}) > 1}


def _are_near(ours: Sequence[Sketch], theirs: Sequence[Sketch], fields: set[str]) -> bool:
    """Whether most of their samples are much nearer to ours at the same position than to any other of ours."""
    distances = np.array([[_distance(one, other, fields) for one in ours] for other in theirs])
    same = distances.diagonal().copy()
    np.fill_diagonal(distances, np.inf)
    return len(ours) > 1 and bool(np.mean((same == 0) | (2 * same < distances.min(axis=1))) > 0.75)


def _distance(one: Sketch, other: Sketch, fields: set[str]) -> float:
    total = 0.0
    for field in fields:
        left, right = one.get(field, b""), other.get(field, b"")
        if isinstance(left, np.ndarray) and isinstance(right, np.ndarray) and left.shape == right.shape:
            total += float(np.abs(np.nan_to_num(left.astype(float) - right)).sum())
        elif _bytes(left) != _bytes(right):
            return np.inf
    return total


def _bytes(values: Any) -> bytes:
    return memoryview(values).tobytes()
