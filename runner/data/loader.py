"""Loaders, which deliver a source's batches fetched and weighed, from this process or from workers.

Samples are never fetched in a thread, since the random number generators are global.
"""

import math
import multiprocessing
import signal
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from runner.config.schema import TrainSection
from runner.data.batch import Batch
from runner.data.fetch import uncollated
from runner.data.sources import Source
from runner.data.streams import ENDLESS_SHARDS, ShardSampler
from runner.runtime.clock import Clock
from runner.runtime.errors import InputError
from runner.runtime.progress import Cursor, Progress
from runner.runtime.stopping import STOP_SIGNALS, signal_when_parent_dies


class Loader:
    """Delivers this process's part of each batch of one set, fetched and weighed.

    Args:
        source: The set.
        weigh: The task's `weight`, if it has one.
        device: Where the micro-batches will go.
    """

    def __init__(self, source: Source, weigh: Callable[[Any], Any] | None, device: torch.device) -> None:
        self.sampler, self._source, self._weigh = source.sampler, source, weigh
        self._pins = device.type == "cuda"
        # Each evaluation starts a stream from the same state, also when the last one stopped short of its end.
        self._start = source.sampler.start()

    def one_epoch(self) -> Generator[Batch, None, None]:
        """Each batch once, as validation reads them."""
        return self._batches(self._start, once=True)

    def from_cursor(self, cursor: Cursor) -> Generator[Batch, None, None]:
        """The batches after `cursor`, without end, as training reads them."""
        return self._batches(cursor, once=False)

    def _batches(self, cursor: Cursor, once: bool) -> Generator[Batch, None, None]:
        with closing(_read(self._source, cursor, once, self._pins)) as batches:
            yield from map(self._weighed, batches)

    def _weighed(self, batch: Batch) -> Batch:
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


class TrainLoader:
    """The training set's batches from where a run stands to its end, and where its epochs end."""

    def __init__(self, loader: Loader, train: TrainSection, clock: Clock) -> None:
        self._loader, self._train, self._clock = loader, train, clock
        self.sampler = loader.sampler
        self.steps_per_epoch = train.steps_per_epoch or self.sampler.steps_left()
        if isinstance(self.sampler, ShardSampler) and not (train.steps or train.steps_per_epoch):
            raise InputError(ENDLESS_SHARDS)

    def total_steps(self, progress: Progress) -> int | None:
        """Counted on from `progress`, so that it is also exact after a change of the batch size."""
        train = self._train
        if train.epochs is None or self.steps_per_epoch is None:
            return train.steps
        epochs_begun = progress.epoch + 1 if progress.step else 0
        by_epochs = progress.step + self._left_in_epoch(progress) + (train.epochs - epochs_begun) * self.steps_per_epoch
        return min(by_epochs, train.steps or by_epochs)

    def _left_in_epoch(self, progress: Progress) -> int:
        if not progress.step or progress.epoch_done:
            return 0
        if fixed := self._train.steps_per_epoch:
            return max(1, fixed - progress.step_in_epoch)
        return self.sampler.steps_left(progress.cursor.offset) or 0

    def ends_epoch(self, batch: Batch, progress: Progress) -> bool:
        fixed = self._train.steps_per_epoch
        return progress.step_in_epoch + 1 >= fixed if fixed else batch.ends_data_epoch

    def exhausted(self, progress: Progress) -> bool:
        steps, epochs = self._train.steps, self._train.epochs
        return bool((steps and progress.step >= steps) or (epochs and progress.epoch + progress.epoch_done >= epochs))

    def starting_at(self, progress: Progress) -> Generator[Batch, None, None]:
        with closing(self._loader.from_cursor(progress.cursor)) as batches:
            while not self.exhausted(progress) and not progress.stopped_early:
                asked = perf_counter()
                batch = next(batches)
                self._clock.beat()
                self._clock.waited_for_data += self._clock.last_beat - asked
                yield batch


def _read(source: Source, cursor: Cursor, once: bool, pins: bool) -> Generator[Batch, None, None]:
    """With `pins`, what the workers deliver is put in page-locked memory ahead of its use."""
    if not source.workers:
        yield from _FetchedBatches(source, cursor, once).batches()
        return
    options: dict[str, Any] = {"batch_size": None, "collate_fn": uncollated, "num_workers": source.workers}
    options |= {"worker_init_fn": partial(_init_worker, source.init_worker), "pin_memory": pins}
    before = set(multiprocessing.active_children())
    # Workers inherit the blocked signals, so a stop request that reaches them cannot kill them before the save.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings(action="ignore"):  # of more workers than cores
            if source.sampler.yields in ("indices", "index lists"):  # then several workers can share the fetching
                batches = iter(DataLoader(source.fetcher, sampler=source.sampler.batches(cursor, once), **options))
            else:
                batches = iter(DataLoader(_FetchedBatches(source, cursor, once), **options))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    workers = set(multiprocessing.active_children()) - before
    try:
        for batch in batches:
            if isinstance(batch, InputError):
                raise batch
            yield batch
    finally:
        del batches  # asks the workers to end
        for worker in workers:
            worker.kill()


class _FetchedBatches(IterableDataset[Batch | InputError]):
    def __init__(self, source: Source, cursor: Cursor, once: bool) -> None:
        self._source, self._cursor, self._once = source, cursor, once

    def batches(self) -> Iterator[Batch]:
        return map(self._source.fetcher.__getitem__, self._source.sampler.batches(self._cursor, self._once))

    def __iter__(self) -> Iterator[Batch | InputError]:
        try:
            yield from self.batches()
        except InputError as error:  # torch would put a traceback in its message
            yield error


def _init_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    signal_when_parent_dies(signal.SIGKILL)
    if users_own:
        users_own(number)
