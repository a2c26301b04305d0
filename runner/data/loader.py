"""Loaders, which deliver a source's batches fetched and weighed, from this process or from workers.

Samples are never fetched in a thread, since the random number generators are global.
"""

import itertools
import math
import multiprocessing
import signal
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from runner.config.schema import TrainSection
from runner.data.batch import Batch
from runner.data.epochs import HandlerChanges, epoch_setters
from runner.data.fetch import uncollated
from runner.data.samplers import Sampler
from runner.data.shards import ENDLESS_SHARDS, ShardSampler, merged
from runner.data.sources import Source
from runner.data.streams import StreamSampler
from runner.runtime import console
from runner.runtime.clock import Clock
from runner.runtime.errors import InputError
from runner.runtime.progress import Cursor, Progress
from runner.runtime.stopping import STOP_SIGNALS, signal_when_parent_dies


class Plan:
    """A sampler's batches after a cursor, not yet fetched. Each iteration goes on from the last that was delivered."""

    def __init__(self, sampler: Sampler, cursor: Cursor, once: bool) -> None:
        self.cursor = cursor
        self._start = partial(sampler.batches, cursor, once)  # not yet, since a generator cannot be sent to a worker
        self._batches: Iterator[Batch] | None = None
        # A handler may change a user's sampler between epochs, so that one must not be read ahead.
        self.pauses = sampler.yields == "index lists" and not once
        self.undelivered = deque[Batch]()
        self.fetch_twice = False  # for the next batch

    def __iter__(self) -> Iterator[Batch]:
        for batch in itertools.chain(list(self.undelivered), map(self._kept, self.fresh())):
            yield batch
            if self.pauses and batch.ends_data_epoch:
                return

    def fresh(self) -> Iterator[Batch]:
        """Those that have not been handed out."""
        self._batches = self._batches or self._start()
        for batch in self._batches:
            batch.fetch_twice, self.fetch_twice = self.fetch_twice, False
            yield batch

    def _kept(self, batch: Batch) -> Batch:
        self.undelivered.append(batch)
        return batch


class Loader:
    """Delivers this process's part of each batch of one set, fetched and weighed.

    Args:
        source: The set.
        weigh: The task's `weight`, if it has one.
        device: Where the micro-batches will go.
    """

    def __init__(self, source: Source, weigh: Callable[[Any], Any] | None, device: torch.device) -> None:
        self.sampler, self.source, self._weigh = source.sampler, source, weigh
        self._pins = device.type == "cuda"
        # Each evaluation starts a stream from the same state, also when the last one stopped short of its end.
        self._start = source.sampler.start()
        self._is_checked = source.sampler.splitter.rank > 0  # only rank zero warns

    def one_epoch(self) -> Generator[Batch, None, None]:
        """Each batch once, as validation reads them."""
        return self.read(Plan(self.sampler, self._start, once=True))

    def read(self, plan: Plan) -> Generator[Batch, None, None]:
        """The plan's batches. Workers start at the first, with the user's objects as they are then."""
        plan.fetch_twice, self._is_checked = not self._is_checked, True
        is_shared = isinstance(self.sampler, ShardSampler) and self.source.workers > 1
        with closing((_read_lanes if is_shared else _read)(self.source, plan, self._pins)) as batches:
            yield from map(self._weighed, batches)

    def _weighed(self, batch: Batch) -> Batch:
        if batch.warning:
            console.warn(batch.warning)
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
        if isinstance(self.sampler, ShardSampler) and not (train.steps or train.steps_per_epoch or train.tokens):
            raise InputError(ENDLESS_SHARDS)
        source, sampler = loader.source, loader.sampler
        stream = sampler.shards if isinstance(sampler, ShardSampler) else getattr(sampler, "stream", None)
        roots = {"data.train": stream} if source.dataset is None else {"data.train": source.dataset, "sampler": stream}
        self.changes = HandlerChanges(roots | {"data.collate": source.fetcher.collate})
        self._setters = epoch_setters(source.dataset)
        self._is_stale = False  # whether the data has changed since its reading began
        self._told: int | None = None
        self._length = sampler.length if sampler.yields == "indices" else None

    def set_epoch(self, epoch: int) -> None:
        """Tell a map-style dataset that has `set_epoch`. A stream is told by its reader."""
        if self._setters and epoch != self._told:
            for setter in self._setters:
                setter(epoch)
            self._told = epoch
            self._mark_stale()

    def watching(self) -> AbstractContextManager[None]:
        """Whatever its body changes in the training data counts from the next batch on, also with workers."""
        return self.changes.watching(self._mark_stale)

    def _mark_stale(self) -> None:
        self._is_stale = True
        if self._length is not None and (length := len(self._loader.source.dataset)) != self._length:
            console.warn(
                f"data.train had {self._length} samples, and now has {length}. Each epoch still reads the first "
                f"{self._length}. Keep its length, or choose the samples with a DataLoader's batch_sampler."
            )
            self._length = None

    def total_steps(self, progress: Progress, coming: float | None = None) -> int | None:
        """Counted on from `progress`, so that it is also exact after a change of the batch size.

        Under `train.tokens` it is what the batches so far suggest, with the weight of the `coming` one.
        """
        steps, weight = progress.step + (coming is not None), progress.weight + (coming or 0)
        by_tokens = (
            max(steps, math.ceil(steps * self._train.tokens / weight)) if self._train.tokens and weight else None
        )
        return min((each for each in (by_tokens, self.most_steps(progress)) if each is not None), default=None)

    def most_steps(self, progress: Progress) -> int | None:
        """Where `train.steps` or `train.epochs` ends the run."""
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
        steps, epochs, tokens = self._train.steps, self._train.epochs, self._train.tokens
        if tokens and progress.weight >= tokens:
            return True
        return bool((steps and progress.step >= steps) or (epochs and progress.epoch + progress.epoch_done >= epochs))

    def starting_at(self, progress: Progress) -> Generator[Batch, None, None]:
        """The batches from there on, without end. Each is to be counted in `progress` before the next is asked for."""
        source, plan = self._loader.source, Plan(self.sampler, progress.cursor, once=False)
        batches, batch = self._loader.read(plan), None
        try:
            while True:
                asked = perf_counter()
                if self._is_stale:
                    self._is_stale = False
                    source.fetcher.look_again()
                    if isinstance(self.sampler, StreamSampler):
                        self.sampler.generators.search()
                    if source.workers and batch:  # they have the old data, and have read ahead in it
                        batches.close()
                        plan = plan if source.dataset is not None else self._stream_after(batch)
                        batches = self._loader.read(plan)
                batch = next(batches)
                self._clock.beat()
                self._clock.waited_for_data += self._clock.last_beat - asked
                yield batch
        finally:
            batches.close()

    def _stream_after(self, batch: Batch) -> Plan:
        """The place in a stream was lost with the worker that read it."""
        sampler, cursor = self.sampler, batch.cursor
        is_stateful = isinstance(sampler, StreamSampler) and sampler.stateful
        is_replayed = not isinstance(sampler, StreamSampler) or sampler.replays_earlier_epochs
        if is_replayed:
            self._loader.source.workers = 0
            console.warn(
                "A handler changes data.train between epochs. A new worker would have to read that stream from the "
                "run's start each time, so it is read without one from here on. Give it a set_epoch(epoch) method."
            )
        if isinstance(sampler, StreamSampler) and not is_stateful:
            cursor = Cursor(cursor.data_epoch + 1) if batch.ends_data_epoch else cursor._replace(state=None)
        return Plan(sampler, cursor, once=False)


def _read_lanes(source: Source, plan: Plan, pins: bool) -> Generator[Batch, None, None]:
    """Each worker has a DataLoader to itself. Among others in one, a stream might split itself by their number."""
    assert isinstance(source.sampler, ShardSampler)
    with ExitStack() as stack:
        plans = (Plan(part, plan.cursor, once=False) for part in source.sampler.parts(source.workers))
        readers = [stack.enter_context(closing(_read(replace(source, workers=1), each, pins))) for each in plans]
        yield from map(merged, zip(*readers, strict=True))


def _read(source: Source, plan: Plan, pins: bool) -> Generator[Batch, None, None]:
    """With `pins`, what the workers deliver is put in page-locked memory ahead of its use."""
    if not source.workers:
        yield from map(source.fetcher.__getitem__, plan.fresh())
        return
    options: dict[str, Any] = {"batch_size": None, "collate_fn": uncollated, "num_workers": source.workers}
    options |= {"worker_init_fn": partial(_init_worker, source.init_worker), "pin_memory": pins}
    loader: DataLoader[Any]
    before = set(multiprocessing.active_children())
    # Workers inherit the blocked signals, so a stop request that reaches them cannot kill them before the save.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings(action="ignore"):  # of more workers than cores
            if source.dataset is not None:  # then several workers can share the fetching
                loader = DataLoader(source.fetcher, sampler=plan, persistent_workers=plan.pauses, **options)
            else:
                loader = DataLoader(_FetchedBatches(source, plan), **options)
            batches = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    workers = set(multiprocessing.active_children()) - before
    try:
        while True:
            for batch in batches:
                if isinstance(batch, InputError):
                    raise batch
                if plan.undelivered:
                    plan.undelivered.popleft()
                yield batch
            if not plan.pauses:
                return
            with warnings.catch_warnings(action="ignore"):
                batches = iter(loader)
    finally:
        del batches, loader  # asks the workers to end
        for worker in workers:
            worker.kill()


class _FetchedBatches(IterableDataset[Batch | InputError]):
    def __init__(self, source: Source, plan: Plan) -> None:
        self._source, self._plan = source, plan

    def __iter__(self) -> Iterator[Batch | InputError]:
        try:
            yield from map(self._source.fetcher.__getitem__, self._plan.fresh())
        except InputError as error:  # torch would put a traceback in its message
            yield error


def _init_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    signal_when_parent_dies(signal.SIGKILL)
    if users_own:
        users_own(number)
