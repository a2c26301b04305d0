"""The batches that the loop and the evaluation get: weighed, and on the device."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from runner.clock import Clock
from runner.config.schema import Config
from runner.data import workers
from runner.data.batch import Batch, map_leaves, tensors_in
from runner.data.orders import StreamedOrder
from runner.data.sources import Source
from runner.errors import InputError
from runner.progress import Cursor, Progress


class Feed:
    def __init__(self, source: Source, weigh: Callable[[Any], Any] | None, device: torch.device) -> None:
        self.source, self._weigh, self._device = source, weigh, device
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        # Each evaluation starts a stream from the same state, also when the last one stopped short of its end.
        self._start = Cursor(state=source.order.state()) if isinstance(source.order, StreamedOrder) else Cursor()

    def one_pass(self) -> Generator[Batch, None, None]:
        with closing(workers.read(self.source, self._start, once=True)) as batches:
            yield from map(self.prepare, batches)

    def prepare(self, batch: Batch) -> Batch:
        if self._weigh:
            for micro in batch.micro_batches:
                micro.weight = self._weight_of(micro.data, self._weigh)
            # A mean over no labels has NaN gradients, even at weight zero.
            batch.micro_batches = [micro for micro in batch.micro_batches if micro.weight]
        if self._copies:
            self._copy_aside(batch, self._copies)
        return batch

    def _copy_aside(self, batch: Batch, copies: torch.cuda.Stream) -> None:
        """The host runs ahead of the GPU, so on a stream of their own these copies overlap the step before."""
        compute = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(copies):
            for micro in batch.micro_batches:
                micro.data = map_leaves(self._pinned_copy, micro.data)
                for tensor in tensors_in(micro.data):
                    if tensor.is_cuda and not tensor.is_sparse:
                        tensor.record_stream(compute)
        compute.wait_stream(copies)
        for micro in batch.micro_batches:  # objects hide their tensors, so they move on the compute stream
            micro.data = map_leaves(lambda leaf: leaf.to(self._device), micro.data)

    def _pinned_copy(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.is_cpu and not leaf.is_sparse:
            return leaf.contiguous().pin_memory().to(self._device, non_blocking=True)
        return leaf

    @staticmethod
    def _weight_of(data: Any, weigh: Callable[[Any], Any]) -> float:
        value = weigh(data)
        try:
            weight = float(value)
        except (TypeError, ValueError, RuntimeError):
            weight = math.nan
        if not 0 <= weight < math.inf:
            raise InputError(
                f"The task's weight() returned {value!r}. Return one number, 0 or more, such as a token count."
            )
        return weight


class TrainingFeed:
    """The run's batches, and where its epochs and the run itself end."""

    def __init__(self, feed: Feed, config: Config, clock: Clock) -> None:
        self._feed, self._train, self._clock = feed, config.train, clock
        self.order = feed.source.order
        self.steps_per_epoch = config.train.steps_per_epoch or self.order.steps_left()

    def total_steps(self, progress: Progress) -> int | None:
        """Counted on from `progress`, so that it is also exact after a change of the batch size."""
        train = self._train
        if train.epochs is None or self.steps_per_epoch is None:
            return train.steps
        begun, left = (progress.epoch + 1 if progress.step else 0), 0
        if progress.step and not progress.epoch_done:
            fixed = train.steps_per_epoch
            left = (
                max(1, fixed - progress.step_in_epoch) if fixed else self.order.steps_left(progress.cursor.offset) or 0
            )
        by_epochs = progress.step + left + (train.epochs - begun) * self.steps_per_epoch
        return min(by_epochs, train.steps or by_epochs)

    def ends_epoch(self, batch: Batch, progress: Progress) -> bool:
        fixed = self._train.steps_per_epoch
        return progress.step_in_epoch + 1 >= fixed if fixed else batch.ends_pass

    def exhausted(self, progress: Progress) -> bool:
        steps, epochs = self._train.steps, self._train.epochs
        return bool((steps and progress.step >= steps) or (epochs and progress.epoch + progress.epoch_done >= epochs))

    def starting_at(self, progress: Progress) -> Generator[Batch, None, None]:
        with closing(workers.read(self._feed.source, progress.cursor, once=False)) as batches:
            while not self.exhausted(progress) and not progress.stopped_early:
                asked = perf_counter()
                batch = self._feed.prepare(next(batches))
                self._clock.beat()
                self._clock.waited_for_data += self._clock.last_beat - asked
                yield batch
