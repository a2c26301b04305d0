"""The few samples that are read besides a batch's own, so that a launch can check its data and its loss."""

import copy
from collections.abc import Callable
from contextlib import suppress

from runner.data.batch import Batch, BatchSplitter, MicroBatch

_PROBED_SAMPLES = 4
# Of data that seems to differ between the processes, more is compared.
_MORE_PROBED_SAMPLES = 16
_MORE_PROBED_BATCHES = 8
_MOST_TRIAL_SAMPLES = 8


class ExtraReads:
    """Marks some of the batches that one loader reads in a launch. Rank zero reads a part of the first one twice.

    Attributes:
        compares: Whether the processes are to compare some samples of a map-style dataset.
        seems_unequal: Whether what that dataset holds looks different on each of them.
        is_trial_due: If the loss is to be tried, says by a batch's number from 1 whether it is, besides the first.
    """

    def __init__(self, splitter: BatchSplitter) -> None:
        self.compares = False
        self.seems_unequal = False
        self.is_trial_due: Callable[[int], bool] | None = None
        self._splitter = splitter
        self._batches = 0  # so far
        self._probed_batches = 0
        self._has_tried = False

    def mark(self, batch: Batch) -> None:
        """Tell the fetcher, by way of the next batch, what else to read."""
        self._batches += 1
        is_main = self._splitter.rank == 0
        batch.fetch_twice = is_main and self._batches == 1
        if batch.pick is None:
            return
        if self.compares and self._probed_batches < (_MORE_PROBED_BATCHES if self.seems_unequal else 1):
            self._add_probe(batch)
        may_try = is_main and batch.samples > self._splitter.micro_batch_size
        if self.is_trial_due and may_try and (not self._has_tried or self.is_trial_due(self._batches)):
            self._has_tried = True
            with suppress(Exception):  # a stream's samples may not let themselves be copied
                self._add_trial(batch)
        batch.pick = None

    def _add_probe(self, batch: Batch) -> None:
        assert batch.pick and batch.reading
        if batch.reading.samples and self._batches == 1:  # the indices of a user's sampler are compared first
            return
        self._probed_batches += 1
        places = _spread(batch.samples, _MORE_PROBED_SAMPLES if self.seems_unequal else _PROBED_SAMPLES)
        batch.probe = [MicroBatch(0, place, batch.pick([place]), weight=1, round=0) for place in places]
        batch.reading = batch.reading._replace(is_probe=True, has_no_noise=self.seems_unequal)

    def _add_trial(self, batch: Batch) -> None:
        """Add samples from all over the batch: no more than a micro-batch has room for, but at least two."""
        assert batch.pick
        places = _spread(batch.samples, max(2, min(self._splitter.micro_batch_size, _MOST_TRIAL_SAMPLES)))
        half = len(places) // 2
        parts = ((0, places), (0, places[:half]), (half, places[half:]))
        # A sample's seed follows from its position, so it is the same in the whole and in its part.
        batch.trial = [
            MicroBatch(0, position, copy.deepcopy(batch.pick(part)), weight=len(part), round=0)
            for position, part in parts
        ]


def _spread(samples: int, count: int) -> list[int]:
    """Return up to `count` places that are spread evenly over a batch."""
    count = min(count, samples)
    return [number * samples // count for number in range(count)]
