"""A save as each rank makes it: a quick copy and a write in the background, or a write in the foreground.

Each rank reports to rank zero when its files are on disk. Rank zero then writes the manifest, and prunes.
"""

import mmap
import secrets
import threading
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from runner.checkpoint import manifest
from runner.checkpoint.format import Contents
from runner.checkpoint.shards import Shard
from runner.checkpoint.store import CheckpointStore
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
        settings: The config's `checkpoint` section.
        folder: The run folder.
        ranks: The processes.
        in_use: Gives the steps whose checkpoints must not be pruned just now.
        on_end: Is called on rank zero when a save has ended, well or not, from the thread that made it.
    """

    def __init__(
        self,
        settings: CheckpointSection,
        folder: RunFolder,
        ranks: Ranks,
        in_use: Callable[[], Iterable[int]],
        on_end: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._store = CheckpointStore(folder)
        self._ranks = ranks
        self._in_use = in_use
        self._on_end = on_end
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
        """Begin to save a checkpoint. `wait` tells how that ended. Collective.

        Args:
            step: The checkpoint's step.
            entries: Its entries, with this rank's shards.
            ranked_steps: The steps that were evaluated, best first, for pruning.
            may_overlap: Whether the files may be written in the background, while training goes on.
            replicas_agree: Whether all ranks' copies of a tensor are equal. If not, rank zero's copy is saved.
        """
        ranks = self._ranks
        file_bytes = self._settings.shard_mb * 2**20
        shards = {name: value for name, value in entries if isinstance(value, Shard)}
        gathered = ranks.gather((_layout_digest(shards), secrets.token_hex(4)))
        layouts, tokens = zip(*gathered, strict=True)
        partial = self._store.partial(step, tokens[0])

        is_large = sum(shard.whole_bytes for shard in shards.values()) > file_bytes
        share_copies = ranks.size > 1 and is_large and replicas_agree and len(set(layouts)) == 1
        contents = Contents(entries, ranks.rank, ranks.size, file_bytes, share_copies)
        if not (may_overlap and self._all_want_background(contents)):
            self._write(step, partial, contents, ranked_steps)
            return

        contents.tensors = self._copy_to_host(contents.tensors)
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        ranks.sum([0])  # a barrier, so that no rank's write slows another's copy, or waits for a rank that failed in it
        self._thread = threading.Thread(
            target=self._write, args=(step, partial, contents, ranked_steps), name="lockstep-save"
        )
        self._thread.start()

    def wait(self) -> str | None:
        """Wait until the save has ended, and return what went wrong, if anything. Rank zero answers for all ranks."""
        if self._thread:
            self._thread.join()
            self._thread = None
        error = self._error
        self._error = None
        if error is None:
            return None
        if not isinstance(error, OSError):
            raise error
        return str(error)

    def join(self, seconds: float) -> None:
        """Wait for the save for so long at most, and leave its result to `wait`."""
        if thread := self._thread:
            thread.join(seconds)

    def _all_want_background(self, contents: Contents) -> bool:
        """Return whether every rank is to write in the background. Collective."""
        (objections,) = self._ranks.sum([not self._wants_background(contents)])
        return objections == 0

    def _wants_background(self, contents: Contents) -> bool:
        if self._settings.background != "auto":
            return bool(self._settings.background)
        if self._copies:  # their memory has been taken already
            return True
        rank_bytes = sum(tensor.nbytes for tensor in contents.tensors.values())
        machine_bytes = rank_bytes * (environment.local_world_size() or 1)
        return 2 * machine_bytes < available_memory()

    def _copy_to_host(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return copies on the CPU, in the last save's memory where that fits. Those from a GPU are only begun."""
        earlier_copies = self._copies
        self._copies = {}
        for name, tensor in tensors.items():
            copy = earlier_copies.pop(name, None)
            if copy is None or copy.shape != tensor.shape or copy.dtype != tensor.dtype:
                copy = _allocate_copy(tensor)
            self._copies[name] = copy.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
        return dict(self._copies)

    def _write(self, step: int, partial: Path, contents: Contents, ranked_steps: Sequence[int]) -> None:
        """Write this rank's files, and report them or the error to rank zero, which commits. Collective.

        A rank reports whatever happens, so none is waited for in vain. One that dies breaks its connection.
        """
        ranks = self._ranks
        report: manifest.Files | str
        try:
            self._store.make_room(partial)
            report = contents.write(partial)
        except Exception as error:
            self._error = error
            report = f"{error} (on rank {ranks.rank})" if ranks.size > 1 else str(error)
        try:
            reports = ranks.collect(report)  # only rank zero gets any
            if reports:
                self._commit(step, partial, reports, ranked_steps)
        except Exception as error:
            self._error = self._error or error
        if ranks.rank == 0:
            self._store.discard(partial)
            self._on_end()

    def _commit(self, step: int, partial: Path, reports: list[Any], ranked_steps: Sequence[int]) -> None:
        settings = self._settings
        files: manifest.Files = {}
        for report in reports:
            if isinstance(report, str):
                raise OSError(report)
            files.update(report)
        self._store.finish(step, partial, files, settings.keep_every_steps)
        self._store.prune(settings.keep, ranked_steps, settings.keep_best, self._in_use())


def _layout_digest(shards: Mapping[str, Shard]) -> int:
    """Return a digest of the shards' names, shapes and cuts. Ranks can share out the writing only if theirs agree."""
    layout = [(name, shard.shape, shard.cut, shard.group_size, shard.pieces) for name, shard in shards.items()]
    return zlib.crc32(repr(layout).encode())


def _allocate_copy(tensor: Tensor) -> Tensor:
    """Return an empty tensor on the CPU for a copy. Huge pages spare most of the first copy's page faults."""
    if tensor.is_cuda or tensor.nbytes < _HUGE_PAGE:
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    pages = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every kernel has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape)
