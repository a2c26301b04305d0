"""The cache of prepared datasets: entries that are made from files once, on all cores, and then read by index.

The same files and recipe always give the same bytes at the same places. So a preparation can go on after a kill, and
two that a file system's lock fails to keep apart do each other no harm.
"""

import bisect
import fcntl
import itertools
import json
import multiprocessing
import os
import signal
import struct
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from runner.datasets.digests import code_digest, content_digest, digest_of
from runner.datasets.files import read_at
from runner.runtime import console
from runner.runtime.errors import RunError
from runner.runtime.privacy import keep_as_private
from runner.runtime.process import usable_cores
from runner.runtime.run_folder import read_object, sync, write_atomically
from runner.runtime.stopping import signal_when_parent_dies

# An entry's line in the index: where its bytes lie in the data, and where in the dataset's files it came from.
_ENTRY = np.dtype([("start", "<u8"), ("size", "<u8"), ("file", "<u4"), ("number", "<u8")])
_ENTRY_LAYOUT = "<QQIQ"  # the same for `struct`, which reads a single one faster
_NOTE_SECONDS = 5.0  # between two notes of the progress, which is what a kill can lose
_ITEM_BYTES = 64  # that holding an item takes, beside its size


class Item(NamedTuple):
    """Something that is read from a file, or the bytes that are made of it."""

    file: int  # its position among the dataset's files
    number: int  # its line or record
    value: Any


Work = Callable[[list[Item], Counter[str]], Iterable[Item]]


@dataclass(frozen=True)
class Recipe:
    """How a dataset is made from its files.

    Attributes:
        key: All that the result depends on, besides the files and this package's code.
        read: Yields the number, the rough size and the value of each item of an open file.
        work: Turns a list of items into items of bytes, and may count what it meets. Default: they are bytes already.
        batch_bytes: The size of the items in one call of `work`.
        is_light: Whether the work costs less than sending it to another process.
        check: Is called before any work, to refuse bad files early.
    """

    key: object
    read: Callable[[BinaryIO], Iterator[tuple[int, int, Any]]]
    work: Work | None = None
    batch_bytes: int = 2**19
    is_light: bool = False
    check: Callable[[], None] | None = None


class Prepared:
    """The entries that a recipe makes of `files`. They are made again when the recipe, a file or the code changes."""

    def __init__(self, files: Sequence[Path], recipe: Recipe) -> None:
        try:
            folder = _folder_for(files, recipe)
            progress = _Preparation(files, recipe, folder).finish()
        except OSError as error:
            if error.filename and Path(error.filename) in files:
                raise
            raise RunError(f"The dataset cannot be prepared: {error}. LOCKSTEP_CACHE names another cache.") from None
        # These are part of a dataset's fingerprint, so another text, list or file here would stop runs from resuming.
        self.data = folder / "data"
        self._index = folder / "index"
        self.counts = Counter(progress.counts)
        self._length = progress.entries
        self.version = self.data.stat().st_ctime_ns  # for `read_at`

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Item:
        start, size, file, number = self._entry(index)
        return Item(file, number, read_at(self.data, self.version, start, size))

    def around(self, position: int) -> tuple[int, int, int]:
        """Return the start, the file and the number of the entry in which this byte of `data` lies."""
        index = bisect.bisect(range(len(self)), position, key=self._start) - 1
        start, _, file, number = self._entry(index)
        return start, file, number

    def _start(self, index: int) -> int:
        return self._entry(index)[0]

    def _entry(self, index: int) -> tuple[int, ...]:
        index = range(self._length)[index]  # as a list does, it counts back from the end, and raises past it
        line = read_at(self._index, self.version, index * _ENTRY.itemsize, _ENTRY.itemsize)
        return struct.unpack(_ENTRY_LAYOUT, line)


def _folder_for(files: Sequence[Path], recipe: Recipe) -> Path:
    """Return the recipe's folder in the cache. All that the cache has of these files becomes as private as they are."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.environ.get("LOCKSTEP_CACHE") or home / "lockstep").absolute()
    prefix = digest_of([str(path) for path in files])
    for earlier in cache.glob(f"{prefix}-*"):
        with suppress(OSError):  # it is mounted read-only, or has just been purged
            keep_as_private(earlier, files)
    content = content_digest(files, cache / f"{prefix}-content.json")
    code = code_digest(Path(__file__).parent)
    return cache / f"{prefix}-{digest_of([content, recipe.key, code])}"


@dataclass
class _Progress:
    """How far a preparation has come, as progress.json has it."""

    file: int = 0  # the one that is being read
    items: int = 0  # that are done of that file
    entries: int = 0  # in the index
    size: int = 0  # of the data
    counts: dict[str, int] = field(default_factory=dict)
    is_done: bool = False


class _Batch(NamedTuple):
    """The items for one call of the work, and the place in the files after them."""

    items: list[Item]
    file: int
    items_done: int  # of that file


class _Result(NamedTuple):
    """What the work has made of a batch."""

    data: bytes
    entries: Any  # an array of `_ENTRY`, whose starts count from this data's
    counts: Counter[str]


class _Preparation:
    """Fills a recipe's folder in the cache, from where an earlier preparation stopped."""

    def __init__(self, files: Sequence[Path], recipe: Recipe, folder: Path) -> None:
        self._files = files
        self._recipe = recipe
        self._folder = folder
        self._data_path = folder / "data"
        self._index_path = folder / "index"
        self._progress_path = folder / "progress.json"
        # For the progress bar, in the bytes of all files.
        self._file_starts = [0, *itertools.accumulate(path.stat().st_size for path in files)]
        self._bytes_read = 0

    def finish(self) -> _Progress:
        """Do what is left to do, and return the final progress."""
        progress = self._read_progress()
        if progress.is_done:
            return progress
        self._folder.mkdir(parents=True, exist_ok=True)
        keep_as_private(self._folder, self._files)
        for path in (self._data_path, self._index_path):
            path.open("ab").close()  # `touch` would change the status time of one that another process is reading
        with self._data_path.open("r+b") as data, self._index_path.open("r+b") as index:
            with suppress(OSError):  # a file system without locks
                fcntl.lockf(index, fcntl.LOCK_EX)
            progress = self._read_progress()  # another process may have gone on while this one waited
            if not progress.is_done:
                self._go_on(progress, data, index)
        return progress

    def _read_progress(self) -> _Progress:
        """Return the progress that was noted, or none at all if a purge has taken some of its output since."""
        progress = _Progress(**read_object(self._progress_path))
        has_data = _has_at_least(self._data_path, progress.size)
        has_index = _has_at_least(self._index_path, progress.entries * _ENTRY.itemsize)
        return progress if has_data and has_index else _Progress()

    def _note_progress(self, progress: _Progress, data: BinaryIO, index: BinaryIO) -> None:
        data.flush()
        index.flush()
        sync(self._data_path)
        sync(self._index_path)
        write_atomically(self._progress_path, json.dumps(vars(progress)))

    def _go_on(self, progress: _Progress, data: BinaryIO, index: BinaryIO) -> None:
        if self._recipe.check:
            self._recipe.check()
        data.seek(progress.size)
        index.seek(progress.entries * _ENTRY.itemsize)
        title = f"Preparing {self._files[0].name}"
        if len(self._files) > 1:
            title += f" and {len(self._files) - 1} more"

        results = _work_through(self._read_batches(progress.file, progress.items), self._recipe)
        noted_at = monotonic()
        with closing(results), console.progress(title, self._file_starts[-1]) as show:
            for batch, result in results:
                result.entries["start"] += progress.size
                data.write(result.data)
                index.write(result.entries.tobytes())
                progress.size += len(result.data)
                progress.entries += len(result.entries)
                progress.file = batch.file
                progress.items = batch.items_done
                progress.counts = Counter(progress.counts) + result.counts
                show(self._bytes_read)
                if monotonic() >= noted_at + _NOTE_SECONDS:
                    self._note_progress(progress, data, index)
                    noted_at = monotonic()
        data.truncate()
        progress.is_done = True
        self._note_progress(progress, data, index)

    def _read_batches(self, first_file: int, items_done: int) -> Iterator[_Batch]:
        """Yield the batches from a place in the files to their end. The last one may be empty."""
        items = []
        batch_bytes = 0
        for position in range(first_file, len(self._files)):
            with self._files[position].open("rb") as file:
                for number, size, value in itertools.islice(self._recipe.read(file), items_done, None):
                    items.append(Item(position, number, value))
                    items_done += 1
                    batch_bytes += size + _ITEM_BYTES
                    if batch_bytes >= self._recipe.batch_bytes:
                        self._bytes_read = max(self._bytes_read, self._file_starts[position] + file.tell())
                        yield _Batch(items, position, items_done)
                        items = []
                        batch_bytes = 0
            items_done = 0
        yield _Batch(items, len(self._files), 0)


def _has_at_least(path: Path, size: int) -> bool:
    return path.exists() and path.stat().st_size >= size


def _work_through(batches: Iterator[_Batch], recipe: Recipe) -> Generator[tuple[_Batch, _Result], None, None]:
    """Yield each batch with its result, in order. The work is shared out among the cores where that pays."""
    first_batches = []
    may_fork = not multiprocessing.current_process().daemon
    if recipe.work and not recipe.is_light and may_fork:
        first_batches = list(itertools.islice(batches, usable_cores()))
    workers = len(first_batches)  # so that there are no more of them than batches
    batches = itertools.chain(first_batches, batches)
    if workers > 1:
        yield from _work_in_processes(batches, recipe.work, workers)
        return
    for batch in batches:
        yield batch, _do_work(batch.items, recipe.work)


def _work_in_processes(batches: Iterator[_Batch], work: Work | None, workers: int) -> Iterator[tuple[_Batch, _Result]]:
    """Yield each batch with its result, in order, and read only a few batches ahead.

    The workers are processes, since templates and packing are Python code. They are forked, so `work` is not pickled.
    """
    pool = ProcessPoolExecutor(
        workers, mp_context=multiprocessing.get_context("fork"), initializer=_become_worker, initargs=(work,)
    )
    waiting: deque[tuple[_Batch, Future[_Result]]] = deque()
    try:
        for batch in batches:
            waiting.append((batch, pool.submit(_do_work_in_worker, batch.items)))
            if len(waiting) > 2 * workers:
                oldest, future = waiting.popleft()
                yield oldest, future.result()
        for batch, future in waiting:
            yield batch, future.result()
    except BrokenProcessPool:
        raise RunError(
            "A process that prepares the dataset was killed, probably for its memory. Run it again with more, "
            "or on fewer cores, and it goes on from where it was."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _do_work(items: list[Item], work: Work | None) -> _Result:
    counts: Counter[str] = Counter()
    if work and items:
        items = list(work(items, counts))
    entries = np.array([(0, len(item.value), item.file, item.number) for item in items], _ENTRY)
    entries["start"] = np.cumsum(entries["size"]) - entries["size"]
    return _Result(b"".join(item.value for item in items), entries, counts)


_worker_work: Work | None = None  # set only in a worker process


def _become_worker(work: Work | None) -> None:
    global _worker_work
    _worker_work = work
    signal_when_parent_dies(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _do_work_in_worker(items: list[Item]) -> _Result:
    return _do_work(items, _worker_work)
