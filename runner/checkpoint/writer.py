"""Rank zero's side of a save: a quick copy and a background write, or a stream in the foreground."""

import mmap
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from runner.checkpoint import format
from runner.checkpoint.format import Contents
from runner.checkpoint.store import CheckpointStore
from runner.config.schema import CheckpointSection
from runner.runtime.process import available_memory
from runner.runtime.run_folder import RunFolder

_HUGE_PAGE = 2**21


class CheckpointWriter:
    """Writes one checkpoint at a time, and then prunes the older ones.

    Args:
        settings: The config's `checkpoint`.
        folder: The run folder.
        copy_bytes: The size of a copy of the state, or None if by default it is never held whole.
        on_end: Called when a write has ended, well or not, from the thread that made it.
    """

    def __init__(
        self, settings: CheckpointSection, folder: RunFolder, copy_bytes: int | None, on_end: Callable[[], None]
    ) -> None:
        self._settings, self._folder, self._store = settings, folder, CheckpointStore(folder)
        self._copy_bytes, self._on_end = copy_bytes, on_end
        self._copies: dict[str, Tensor] = {}  # kept between saves: touching new memory is most of a copy's time
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self, step: int, contents: Contents, ranked_steps: Sequence[int], may_overlap: bool) -> None:
        """Read `contents` to its end, whatever happens: the other processes are taking part in that."""
        if may_overlap and self._in_background():
            contents.tensors = list(self._copied(contents.tensors))
            if torch.cuda.is_initialized():
                torch.cuda.current_stream().synchronize()
            self._thread = threading.Thread(
                target=self._write, args=(step, contents, ranked_steps), name="lockstep-save"
            )
            self._thread.start()
        else:
            self._write(step, contents, ranked_steps)
            deque(contents.tensors, maxlen=0)

    def wait(self) -> str | None:
        """Return what went wrong, if anything did."""
        if self._thread:
            self._thread.join()
        error, self._thread, self._error = self._error, None, None
        if error and not isinstance(error, OSError):
            raise error
        return str(error) if error else None

    def _in_background(self) -> bool:
        if self._settings.background != "auto":
            return bool(self._settings.background)
        return self._copy_bytes is not None and (bool(self._copies) or 2 * self._copy_bytes < available_memory())

    def _copied(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        old, self._copies = self._copies, {}
        for name, tensor in tensors:
            copy = old.pop(name, None)
            if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
                copy = _room_for(tensor)
            self._copies[name] = copy.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
            yield name, copy

    def _write(self, step: int, contents: Contents, ranked_steps: Sequence[int]) -> None:
        try:
            self._store.add(step, lambda folder: format.write(folder, step, contents, self._settings.shard_mb * 2**20))
            self._folder.record("save", step=step)
            self._store.prune(self._settings.keep, ranked_steps, self._settings.keep_best)
        except Exception as error:
            self._error = error
        self._on_end()


def _room_for(tensor: Tensor) -> Tensor:
    """Huge pages spare most of the first copy's page faults."""
    if tensor.is_cuda or tensor.nbytes < _HUGE_PAGE:
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    pages = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every kernel has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape)
