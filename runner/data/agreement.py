"""The check that all processes read the same data, and what it means if they do not.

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

ALLOW_DIFFERENCES = "To go on all the same, set data.allow_differences=true."
_GENERAL_ADVICE = (
    "Lockstep splits each batch among the processes itself, so all must read the same data in the same order. "
    "Remove whatever splits it by rank, and give each shuffle a fixed seed; or list its parts in runner.Shards."
)


class Reading(NamedTuple):
    """What one process has read for a batch, as far as it must be the same on all of them."""

    name: str  # the set's config key
    extent: str  # the set's length, or where the stream stands, in words
    samples: Sequence[Sketch] = ()  # a few of the batch, whichever process they are for
    advice: str | None = None  # what to do about a difference, if its cause is known beforehand
    has_no_noise: bool = False  # whether any difference is one of the samples themselves, as between indices
    is_probe: bool = False  # whether the samples are those of a map-style dataset, read only to be compared
    error: str | None = None  # why there is no batch

    @property
    def kind(self) -> str:
        """Readings of one kind have samples with the same fields."""
        return f"{self.name}, probed" if self.is_probe else self.name


class Evidence(NamedTuple):
    """What one process contributes to `Agreement.judge`."""

    reading: Reading
    identifying_fields: set[str]


class Agreement:
    """Compares the processes' readings, and remembers for each set which of a sample's fields are noisy.

    The processes compare a `digest` for every batch. Only if those differ do they gather their `evidence` and `judge`.
    """

    def __init__(self) -> None:
        # Both are by a reading's kind. A noisy field differs between the processes for one and the same sample. An
        # identifying field has been seen to tell samples apart on this process.
        self._noisy_fields: defaultdict[str, set[str]] = defaultdict(set)
        self._identifying_fields: defaultdict[str, set[str]] = defaultdict(set)

    def digest(self, reading: Reading) -> int:
        """Return a number that is the same on all processes, unless `judge` has something to say."""
        if len(reading.samples) > 2 or not self._identifying_fields[reading.kind]:
            self._identifying_fields[reading.kind] |= _differing_fields(reading.samples)
        samples_digest = digest_of(reading.samples, without=self._noisy_fields[reading.kind])
        return zlib.crc32(reading.extent.encode(), samples_digest)

    def evidence(self, reading: Reading) -> Evidence:
        """Return this process's part of what `judge` needs."""
        return Evidence(reading, self._identifying_fields[reading.kind])

    def judge(self, evidence: Sequence[Evidence]) -> None:
        """Refuse readings that differ in more than noise, and warn once of noise. `evidence` is by rank."""
        readings = [reading for reading, _ in evidence]
        first, identifying_fields = evidence[0]
        name = first.name
        known_advice = next((reading.advice for reading in readings if reading.advice), None)
        advice = known_advice or _GENERAL_ADVICE

        for rank, reading in enumerate(readings):
            if reading.extent != first.extent:
                raise InputError(
                    f"{name} differs between the processes: on rank 0 it {first.extent}, and on rank {rank} it "
                    f"{reading.extent}. {advice}"
                )

        noisy_fields = self._noisy_fields[first.kind]
        differing = _fields_differing_between_processes(readings) - noisy_fields
        if identifying_fields - differing - noisy_fields:  # a field that tells samples apart is the same everywhere
            are_same_samples = True
        else:
            are_same_samples = all(_are_near(first.samples, other.samples, differing) for other in readings[1:])
        if first.is_probe and (first.has_no_noise or not are_same_samples):
            raise InputError(
                f"{name} holds other samples on each process. If it is split by rank, remove that: Lockstep splits "
                f"each batch itself. If it is made or split at random, seed that. {ALLOW_DIFFERENCES}"
            )
        if known_advice or first.has_no_noise or not are_same_samples:
            raise InputError(f"{name} gives other samples on each process, where it {first.extent}. {advice}")

        if not noisy_fields:
            console.warn(
                f"{name} seems to give its samples in one order on all processes, but sample{min(differing)} differs "
                "between them, so the run will not repeat exactly. Draw its noise from the global generators of "
                "torch, NumPy or random."
            )
        noisy_fields.update(differing)


def _fields_differing_between_processes(readings: Sequence[Reading]) -> set[str]:
    """Return the fields in which the processes' samples at some position are not all equal."""
    fields: set[str] = set()
    samples_by_rank = [reading.samples for reading in readings]
    for samples_at_position in zip(*samples_by_rank, strict=True):
        fields |= _differing_fields(samples_at_position)
    return fields


def _differing_fields(sketches: Sequence[Sketch]) -> set[str]:
    """Return the fields in which these sketches are not all equal."""
    all_fields = {field for sketch in sketches for field in sketch}
    differing = set()
    for field in all_fields:
        values = {_as_bytes(sketch.get(field, b"")) for sketch in sketches}
        if len(values) > 1:
            differing.add(field)
    return differing


def _are_near(ours: Sequence[Sketch], theirs: Sequence[Sketch], fields: set[str]) -> bool:
    """Return whether most of their samples are much nearer to ours at the same position than to any other of ours."""
    if len(ours) < 2:
        return False
    rows = []
    for their_sample in theirs:
        rows.append([_distance(our_sample, their_sample, fields) for our_sample in ours])
    distances = np.array(rows)

    to_same_position = distances.diagonal().copy()
    np.fill_diagonal(distances, np.inf)
    to_nearest_other = distances.min(axis=1)
    is_near = (to_same_position == 0) | (2 * to_same_position < to_nearest_other)
    return bool(np.mean(is_near) > 0.75)


def _distance(first: Sketch, second: Sketch, fields: set[str]) -> float:
    """Return the sum of absolute differences in these fields. It is infinite if they differ in a text or a shape."""
    total = 0.0
    for field in fields:
        left = first.get(field, b"")
        right = second.get(field, b"")
        if isinstance(left, np.ndarray) and isinstance(right, np.ndarray) and left.shape == right.shape:
            differences = np.nan_to_num(left.astype(float) - right)
            total += float(np.abs(differences).sum())
        elif _as_bytes(left) != _as_bytes(right):
            return np.inf
    return total


def _as_bytes(values: Any) -> bytes:
    return memoryview(values).tobytes()
