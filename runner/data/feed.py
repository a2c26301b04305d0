"""The batches that the loop and the evaluation get: fetched and weighed."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import torch

from runner.data import workers
from runner.data.batch import Batch
from runner.data.sources import Source
from runner.errors import InputError


class Feed:
    def __init__(self, source: Source, weigh: Callable[[Any], Any] | None, device: torch.device) -> None:
        self.source, self._weigh = source, weigh
        self.pins = device.type == "cuda"
        # Each evaluation starts a stream from the same state, also when the last one stopped short of its end.
        self._start = source.order.start()

    def one_pass(self) -> Generator[Batch, None, None]:
        with closing(workers.read(self.source, self._start, once=True, pins=self.pins)) as batches:
            yield from map(self.prepare, batches)

    def prepare(self, batch: Batch) -> Batch:
        if self._weigh:
            for micro in batch.micro_batches:
                micro.weight = _as_weight(self._weigh(micro.data))
            # A mean over no labels has NaN gradients, even at weight zero.
            batch.micro_batches = [micro for micro in batch.micro_batches if micro.weight]
        return batch


def _as_weight(value: Any) -> float:
    try:
        weight = float(value)
    except (TypeError, ValueError, RuntimeError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise InputError(
            f"The task's weight() returned {value!r}. Return one number, 0 or more, such as a token count."
        )
    return weight
