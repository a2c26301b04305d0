"""A save as each rank makes it: a quick copy and a write in the background, or a write in the foreground.

Each rank reports to rank zero when its files are on disk. Rank zero then writes the manifest, and prunes.
"""

import mmap
import secrets
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from runner.checkpoint import manifest
from runner.checkpoint.format import Contents
from runner.checkpoint.shards import Shard
from runner.checkpoint.store import CheckpointStore, pin
from runner.config.schema import CheckpointSection
from runner.runtime import environment
from runner.runtime.process import available_memory
from runner.runtime.run_folder import RunFolder

_HUGE_PAGE = 2**21


class Ranks(Protocol):
    """The processes that save together, as `World` has them."""

    rank: int
    size: int

    def sum(self, values: list[float]) -> list[float]: ...

    def gather(self, value: Any) -> list[Any]: ...

    def collect(self, value: Any) -> list[Any]: ...


class CheckpointWriter:
    """Writes one checkpoint at a time, and then prunes the older ones.

    Args:
        settings: The config's `checkpoint`.
        folder: The run folder.
        ranks: The processes.
        in_use: Gives the steps whose checkpoints must not be pruned just now.
        on_end: Called on rank zero when a save has ended, well or not, from the thread that made it.
    """

    def __init__(
        self,
        settings: CheckpointSection,
        folder: RunFolder,
        ranks: Ranks,
        in_use: Callable[[], Iterable[int]],
        on_end: Callable[[], None],
    ) -> None:
        self._settings, self._folder, self._store = settings, folder, CheckpointStore(folder)
        self._ranks, self._in_use, self._on_end = ranks, in_use, on_end
        self._copies: dict[str, Tensor] = {}  # kept between saves: touching new memory is most of a copy's time
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start(
        self,
        step: int,
        entries: Sequence[tuple[str, Any]],
        ranked_steps: Sequence[int],
        may_overlap: bool,
        replicas_agree: bool,
    ) -> None:
        """Begin to save these entries. Unless the `replicas_agree`, rank zero's copy is the one. Collective."""
        ranks, file_bytes = self._ranks, self._settings.shard_mb * 2**20
        shards = {name: each for name, each in entries if isinstance(each, Shard)}
        digest = zlib.crc32(repr([(name, *each[1:]) for name, each in shards.items()]).encode())
        digests, tokens = zip(*ranks.gather((digest, secrets.token_hex(4))), strict=True)
        is_large = ranks.size > 1 and sum(each.whole_bytes for each in shards.values()) > file_bytes
        share_copies = is_large and replicas_agree and len(set(digests)) == 1
        contents = Contents(entries, ranks.rank, ranks.size, file_bytes, share_copies)
        arguments = step, self._store.partial(step, tokens[0]), contents, ranked_steps
        if not may_overlap or ranks.sum([not self._wants_background(contents)])[0]:
            self._write(*arguments)
            return
        contents.tensors = dict(self._copied(contents.tensors.items()))
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        ranks.sum([0])  # so that no rank's write slows another's copy, or waits for a rank that failed in it
        self._thread = threading.Thread(target=self._write, args=arguments, name="lockstep-save")
        self._thread.start()

    def wait(self) -> str | None:
        """Return what went wrong, if anything did. Rank zero answers for all ranks."""
        if self._thread:
            self._thread.join()
        error, self._thread, self._error = self._error, None, None
        if error and not isinstance(error, OSError):
            raise error
        return str(error) if error else None

    def _wants_background(self, contents: Contents) -> bool:
        if self._settings.background != "auto":
            return bool(self._settings.background)
        own = sum(each.nbytes for each in contents.tensors.values())
        return bool(self._copies) or 2 * own * (environment.local_world_size() or 1) < available_memory()

    def _copied(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        old, self._copies = self._copies, {}
        for name, tensor in tensors:
            copy = old.pop(name, None)
            if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
                copy = _room_for(tensor)
            self._copies[name] = copy.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
            yield name, copy

    def _write(self, step: int, partial: Path, contents: Contents, ranked_steps: Sequence[int]) -> None:
        """A rank reports whatever happens, so none is waited for in vain. One that dies breaks its connection."""
        report: manifest.Files | str
        try:
            self._store.make_room(partial)
            report = contents.write(partial)
        except Exception as error:
            self._error, report = error, str(error) + f" (on rank {self._ranks.rank})" * (self._ranks.size > 1)
        try:
            if reports := self._ranks.collect(report):
                self._commit(step, partial, reports, ranked_steps)
        except Exception as error:
            self._error = self._error or error
        if self._ranks.rank == 0:
            self._store.discard(partial)
            self._on_end()

    def _commit(self, step: int, partial: Path, reports: list[Any], ranked_steps: Sequence[int]) -> None:
        settings = self._settings
        if errors := [each for each in reports if isinstance(each, str)]:
            raise OSError(errors[0])
        if settings.keep_every_steps and step % settings.keep_every_steps == 0:
            pin(partial, "checkpoint.keep_every_steps keeps this checkpoint.")
        manifest.write(partial, step, {name: each for files in reports for name, each in files.items()})
        self._store.commit(step, partial)
        self._folder.record("save", step=step)
        self._store.prune(settings.keep, ranked_steps, settings.keep_best, self._in_use())


def _room_for(tensor: Tensor) -> Tensor:
    """Huge pages spare most of the first copy's page faults."""
    if tensor.is_cuda or tensor.nbytes < _HUGE_PAGE:
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    pages = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every kernel has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape)
