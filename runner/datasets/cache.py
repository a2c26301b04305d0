"""What is made from a dataset's files once, on all cores, and then read by index.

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

_ENTRY = np.dtype([("start", "<u8"), ("size", "<u8"), ("file", "<u4"), ("number", "<u8")])
_ENTRY_LAYOUT = "<QQIQ"
_NOTE_SECONDS = 5.0  # between two notes of the progress, which is what a kill can lose
_ITEM_BYTES = 64  # that holding an item takes, beside its size


class Item(NamedTuple):
    """Something that is read from a file, or the bytes that are made of it."""

    file: int
    number: int  # its line or record
    value: Any


Work = Callable[[list[Item], Counter[str]], Iterable[Item]]  # from what was read to bytes. It may count what it meets


@dataclass(frozen=True)
class Recipe:
    """How a dataset is made from its files."""

    key: object  # all that the result depends on, besides the files and this package's code
    read: Callable[[BinaryIO], Iterator[tuple[int, int, Any]]]  # gives each item's number, rough size and value
    work: Work | None = None  # default: what is read is the bytes
    batch_bytes: int = 2**19  # of the items in one call of the work
    is_light: bool = False  # whether the work costs less than sending it to another process
    check: Callable[[], str] | None = None  # called before the work. It may return a warning, which every use repeats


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
        if progress.warning:
            console.warn(progress.warning)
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
        """The start, the file and the number of the entry in which this byte of `data` lies."""
        start, _, file, number = self._entry(bisect.bisect(range(len(self)), position, key=self._start) - 1)
        return start, file, number

    def _start(self, index: int) -> int:
        return self._entry(index)[0]

    def _entry(self, index: int) -> tuple[int, ...]:
        offset = range(self._length)[index] * _ENTRY.itemsize
        return struct.unpack(_ENTRY_LAYOUT, read_at(self._index, self.version, offset, _ENTRY.itemsize))


def _folder_for(files: Sequence[Path], recipe: Recipe) -> Path:
    """Return the recipe's folder in the cache. All that the cache has of these files becomes as private as they are."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.environ.get("LOCKSTEP_CACHE") or home / "lockstep").absolute()
    prefix = digest_of([str(path) for path in files])
    for earlier in cache.glob(f"{prefix}-*"):
        with suppress(OSError):  # it is mounted read-only, or has just been purged
            keep_as_private(earlier, files)
    content = content_digest(files, cache / f"{prefix}-content.json")
    return cache / f"{prefix}-{digest_of([content, recipe.key, code_digest(Path(__file__).parent)])}"


@dataclass
class _Progress:
    file: int = 0
    items: int = 0  # that are done of that file
    entries: int = 0
    size: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    is_done: bool = False
    warning: str = ""


class _Batch(NamedTuple):
    items: list[Item]
    file: int  # the place after it, as in `_Progress`
    done: int


class _Made(NamedTuple):
    data: bytes
    entries: Any  # whose starts count from this data's
    counts: Counter[str]


class _Preparation:
    def __init__(self, files: Sequence[Path], recipe: Recipe, folder: Path) -> None:
        self._files, self._recipe, self._folder = files, recipe, folder
        self._note, self._outputs = folder / "progress.json", (folder / "data", folder / "index")
        self._starts = [0, *itertools.accumulate(path.stat().st_size for path in files)]
        self._position = 0  # in the bytes of all files

    def finish(self) -> _Progress:
        if (progress := self._progress()).is_done:
            return progress
        self._folder.mkdir(parents=True, exist_ok=True)
        keep_as_private(self._folder, self._files)
        for path in self._outputs:
            path.open("ab").close()
        with self._outputs[0].open("r+b") as data, self._outputs[1].open("r+b") as index:
            with suppress(OSError):
                fcntl.lockf(index, fcntl.LOCK_EX)
            if not (progress := self._progress()).is_done:
                self._go_on(progress, data, index)
        return progress

    def _progress(self) -> _Progress:
        """What was noted, unless a purge has taken some of it since."""
        progress = _Progress(**read_object(self._note))
        sizes = progress.size, progress.entries * _ENTRY.itemsize
        is_there = (
            path.exists() and path.stat().st_size >= size for path, size in zip(self._outputs, sizes, strict=True)
        )
        return progress if all(is_there) else _Progress()

    def _go_on(self, progress: _Progress, data: BinaryIO, index: BinaryIO) -> None:
        def note() -> None:
            data.flush()
            index.flush()
            for path in self._outputs:
                sync(path)
            write_atomically(self._note, json.dumps(vars(progress)))

        if self._recipe.check:
            progress.warning = self._recipe.check()
        data.seek(progress.size)
        index.seek(progress.entries * _ENTRY.itemsize)
        name = self._files[0].name + f" and {len(self._files) - 1} more" * (len(self._files) > 1)
        results, noted = self._results(self._batches(progress.file, progress.items)), monotonic()
        with closing(results), console.progress(f"Preparing {name}", self._starts[-1]) as show:
            for batch, made in results:
                made.entries["start"] += progress.size
                progress.size += data.write(made.data)
                progress.entries += index.write(made.entries.tobytes()) // _ENTRY.itemsize
                progress.file, progress.items = batch.file, batch.done
                progress.counts = Counter(progress.counts) + made.counts
                show(self._position)
                if monotonic() >= noted + _NOTE_SECONDS:
                    note()
                    noted = monotonic()
        data.truncate()
        progress.is_done = True
        note()

    def _batches(self, first: int, done: int) -> Iterator[_Batch]:
        items, size = [], 0
        for number in range(first, len(self._files)):
            with self._files[number].open("rb") as file:
                passed = done if number == first else 0
                rest = itertools.islice(self._recipe.read(file), passed, None)
                for count, (line, length, value) in enumerate(rest, passed + 1):
                    items.append(Item(number, line, value))
                    if (size := size + length + _ITEM_BYTES) >= self._recipe.batch_bytes:
                        self._position = max(self._position, self._starts[number] + file.tell())
                        yield _Batch(items, number, count)
                        items, size = [], 0
        yield _Batch(items, len(self._files), 0)

    def _results(self, batches: Iterator[_Batch]) -> Generator[tuple[_Batch, _Made], None, None]:
        """Processes, since templates and packing are Python code. They are forked, so the work is not pickled."""
        work = self._recipe.work
        is_shared_out = work and not self._recipe.is_light and not multiprocessing.current_process().daemon
        first = list(itertools.islice(batches, usable_cores() if is_shared_out else 0))
        if len(first) <= 1:
            yield from ((batch, _make(batch.items, work)) for batch in itertools.chain(first, batches))
            return
        waiting = deque[tuple[_Batch, Future[_Made]]]()
        pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _become_worker, (work,))
        try:
            for batch in itertools.chain(first, batches):
                waiting.append((batch, pool.submit(_make_in_worker, batch.items)))
                if len(waiting) > 2 * len(first):
                    yield waiting[0][0], waiting.popleft()[1].result()
            yield from ((batch, future.result()) for batch, future in waiting)
        except BrokenProcessPool:
            raise RunError(
                "A process that prepares the dataset was killed, probably for its memory. Run it again with more, "
                "or on fewer cores, and it goes on from where it was."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)


def _make(items: list[Item], work: Work | None) -> _Made:
    counts = Counter[str]()
    made = list(work(items, counts)) if work and items else items
    entries = np.array([(0, len(each.value), each.file, each.number) for each in made], _ENTRY)
    entries["start"] = np.cumsum(entries["size"]) - entries["size"]
    return _Made(b"".join(each.value for each in made), entries, counts)


_workers_own: list[Work | None] = []


def _become_worker(work: Work | None) -> None:
    signal_when_parent_dies(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _workers_own.append(work)


def _make_in_worker(items: list[Item]) -> _Made:
    return _make(items, _workers_own[0])
