"""Reading a source, in this process or in loader workers. Never in a thread: the generators are global."""

import multiprocessing
import signal
import warnings
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from runner.data.batch import Batch
from runner.data.fetch import uncollated
from runner.data.sources import Source
from runner.errors import InputError
from runner.progress import Cursor
from runner.signals import STOP_SIGNALS, signal_when_parent_dies


def read(source: Source, cursor: Cursor, once: bool, pins: bool) -> Generator[Batch, None, None]:
    """With `pins`, what the workers deliver is put in page-locked memory ahead of its use."""
    if not source.workers:
        yield from _Whole(source, cursor, once).batches()
        return
    options: dict[str, Any] = {"batch_size": None, "collate_fn": uncollated, "num_workers": source.workers}
    options |= {"worker_init_fn": partial(_init_worker, source.init_worker), "pin_memory": pins}
    before = set(multiprocessing.active_children())
    # Workers inherit the blocked signals, so a stop request that reaches them cannot kill them before the save.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with warnings.catch_warnings(action="ignore"):  # of more workers than cores
            if source.order.yields in ("indices", "index lists"):  # then several workers can share the fetching
                batches = iter(DataLoader(source.fetcher, sampler=source.order.batches(cursor, once), **options))
            else:
                batches = iter(DataLoader(_Whole(source, cursor, once), **options))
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


class _Whole(IterableDataset[Batch | InputError]):
    def __init__(self, source: Source, cursor: Cursor, once: bool) -> None:
        self._source, self._cursor, self._once = source, cursor, once

    def batches(self) -> Iterator[Batch]:
        return map(self._source.fetcher.__getitem__, self._source.order.batches(self._cursor, self._once))

    def __iter__(self) -> Iterator[Batch | InputError]:
        try:
            yield from self.batches()
        except InputError as error:  # torch would put a traceback in its message
            yield error


def _init_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    signal_when_parent_dies(signal.SIGKILL)
    if users_own:
        users_own(number)
