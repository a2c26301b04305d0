"""Loaders, which deliver a source's batches fetched and weighed, from this process or from workers.

Samples are never fetched in a thread, since the random number generators are global.
"""

import gc
import itertools
import math
import multiprocessing
import signal
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from runner.data.batch import Batch
from runner.data.extra_reads import ExtraReads
from runner.data.fetch import uncollated
from runner.data.samplers import Sampler
from runner.data.shards import ShardSampler, merge_worker_batches
from runner.data.sources import Source
from runner.runtime import console, torch_internals
from runner.runtime.errors import InputError
from runner.runtime.progress import Cursor
from runner.runtime.stopping import STOP_SIGNALS, signal_when_parent_dies


class Plan:
    """The batches that a sampler has after a cursor, not yet fetched.

    Workers ask for batches ahead of their use. A plan remembers those that have not been delivered yet, so each
    iteration over it goes on from the last batch that was, and new workers can take over from old ones.

    Args:
        sampler: Says which samples each batch holds.
        cursor: Where to start.
        once: Whether to stop at the end of the data epoch. Else the batches never end.
    """

    def __init__(self, sampler: Sampler, cursor: Cursor, once: bool) -> None:
        self.cursor = cursor
        self.undelivered: deque[Batch] = deque()
        self.extra_reads: ExtraReads | None = None
        # A handler may change a user's sampler between epochs, so that one must not be read ahead.
        self.pauses_between_epochs = sampler.yields == "index lists" and not once
        self._sampler = sampler
        self._once = once
        self._batches: Iterator[Batch] | None = None  # made at first use, since a generator cannot be sent to a worker

    def __iter__(self) -> Iterator[Batch]:
        """Yield the undelivered batches and then new ones, as the sampler of a DataLoader."""
        for batch in itertools.chain(list(self.undelivered), self._new_batches_remembered()):
            yield batch
            if self.pauses_between_epochs and batch.ends_data_epoch:
                return

    def new_batches(self) -> Iterator[Batch]:
        """Yield the batches that have not been handed out yet."""
        if self._batches is None:
            self._batches = self._sampler.batches(self.cursor, self._once)
        for batch in self._batches:
            if self.extra_reads:
                self.extra_reads.mark(batch)
            yield batch

    def _new_batches_remembered(self) -> Iterator[Batch]:
        for batch in self.new_batches():
            self.undelivered.append(batch)
            yield batch


class Loader:
    """Delivers this process's part of each batch of one set of data, fetched and weighed.

    Args:
        source: The set.
        weight_of: The task's `weight`, if it has one.
        device: Where the micro-batches will go.
    """

    def __init__(self, source: Source, weight_of: Callable[[Any], Any] | None, device: torch.device) -> None:
        self.source = source
        self.sampler = source.sampler
        self._weight_of = weight_of
        self._pin_memory = device.type == "cuda"
        # Each evaluation starts a stream from the same state, also when the last one stopped short of its end.
        self._start = source.sampler.start()
        self.extra_reads = ExtraReads(source.sampler.splitter)

    def one_epoch(self) -> Generator[Batch, None, None]:
        """Yield each batch of the set once, as validation reads them."""
        return self.read(Plan(self.sampler, self._start, once=True))

    def read(self, plan: Plan) -> Generator[Batch, None, None]:
        """Yield a plan's batches. Workers start at the first of them, with the user's objects as they are then."""
        plan.extra_reads = self.extra_reads

        if self.source.workers == 0:
            batches = _fetch_here(self.source, plan)
        elif isinstance(self.sampler, ShardSampler) and self.source.workers > 1:
            batches = _fetch_lanes_in_workers(self.source, plan, self._pin_memory)
        else:
            batches = _fetch_in_workers(self.source, plan, self._pin_memory)

        with closing(batches):
            for batch in batches:
                if batch.warning:
                    console.warn(batch.warning)
                self.weigh(batch)
                yield batch

    def weigh(self, batch: Batch) -> None:
        """Set each micro-batch's weight to what the task's `weight` says of it, and drop those of weight zero.

        `read` does this for every batch. Call it again when a batch's data has changed. A micro-batch that was dropped
        does not come back. If the task has no `weight`, each micro-batch keeps the weight that its sampler gave it.
        """
        if self._weight_of is None:
            return
        for micro in (*batch.micro_batches, *batch.trial):
            micro.weight = _checked_weight(self._weight_of(micro.data))
        # A mean over no labels has NaN gradients, even at weight zero.
        batch.micro_batches = [micro for micro in batch.micro_batches if micro.weight > 0]


def _checked_weight(value: Any) -> float:
    try:
        weight = float(value)
    except (TypeError, ValueError, RuntimeError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise InputError(
            f"The task's weight() returned {value!r}. Return one number, 0 or more, such as a token count."
        )
    return weight


def _fetch_here(source: Source, plan: Plan) -> Generator[Batch, None, None]:
    """Yield a plan's batches, fetched in the calling process."""
    for batch in plan.new_batches():
        yield source.fetcher[batch]


def _fetch_lanes_in_workers(source: Source, plan: Plan, pin_memory: bool) -> Generator[Batch, None, None]:
    """Yield the batches of `Shards`, whose lanes are shared out among the workers.

    Each worker has a DataLoader to itself. Among others in one DataLoader, a stream might split itself by their number.
    """
    assert isinstance(source.sampler, ShardSampler)
    with_one_worker = replace(source, workers=1)
    with ExitStack() as stack:
        readers = []
        for sampler in source.sampler.split_among_workers(source.workers):
            reader = _fetch_in_workers(with_one_worker, Plan(sampler, plan.cursor, once=False), pin_memory)
            readers.append(stack.enter_context(closing(reader)))
        for parts in zip(*readers, strict=True):
            yield merge_worker_batches(parts)


def _fetch_in_workers(source: Source, plan: Plan, pin_memory: bool) -> Generator[Batch, None, None]:
    """Yield a plan's batches, fetched by a DataLoader's workers. The workers end when the generator is closed.

    With `pin_memory`, what they deliver is put in page-locked memory ahead of its use.
    """
    earlier_children = set(multiprocessing.active_children())
    # Workers inherit the blocked signals, so a stop request that reaches them cannot kill them before the save.
    # torch warns of more workers than cores.
    with _stop_signals_blocked(), _garbage_kept_from_workers(), warnings.catch_warnings(action="ignore"):
        data_loader = _make_data_loader(source, plan, pin_memory)
        batches = iter(data_loader)
    workers = set(multiprocessing.active_children()) - earlier_children

    try:
        while True:
            for batch in batches:
                if isinstance(batch, InputError):
                    raise batch
                if plan.undelivered:
                    plan.undelivered.popleft()
                yield batch
            if not plan.pauses_between_epochs:
                return
            with warnings.catch_warnings(action="ignore"):
                batches = iter(data_loader)
    finally:
        torch_internals.end_workers(batches)  # else torch would raise, at any later moment, that one has been killed
        for worker in workers:
            worker.kill()


def _make_data_loader(source: Source, plan: Plan, pin_memory: bool) -> DataLoader[Any]:
    options: dict[str, Any] = {
        "batch_size": None,
        "collate_fn": uncollated,
        "num_workers": source.workers,
        "worker_init_fn": partial(_init_worker, source.init_worker),
        "pin_memory": pin_memory,
    }
    if source.dataset is None:  # a stream, which its one worker both reads and collates
        return DataLoader(_FetchedBatches(source, plan), **options)
    # This process works out the indices, so several workers can share the fetching.
    return DataLoader(source.fetcher, sampler=plan, persistent_workers=plan.pauses_between_epochs, **options)


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


@contextmanager
def _garbage_kept_from_workers() -> Iterator[None]:
    """Keep a forked worker from collecting this process's garbage. Freeing a CUDA tensor or event would crash it.

    The collector is off from before the fork, until `_init_worker` has set all that the worker inherited aside.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _FetchedBatches(IterableDataset[Batch | InputError]):
    """A plan's fetched batches, as a dataset that a DataLoader's worker iterates over."""

    def __init__(self, source: Source, plan: Plan) -> None:
        self._source = source
        self._plan = plan

    def __iter__(self) -> Iterator[Batch | InputError]:
        try:
            yield from _fetch_here(self._source, self._plan)
        except InputError as error:
            yield error  # if it were raised, torch would put a traceback in its message


def _init_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    gc.freeze()
    gc.enable()
    signal_when_parent_dies(signal.SIGKILL)
    if users_init is not None:
        users_init(worker)
