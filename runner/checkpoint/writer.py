"""Rank zero's side of a save: a quick copy and a background write, or a stream in the foreground."""

import mmap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from runner.backends.base import Backend
from runner.checkpoint.format import Contents
from runner.checkpoint.store import Store
from runner.folder.files import RunFolder
from runner.iterators import drain
from runner.memory import available_memory

_HUGE_PAGE = 2**21


class Writer:
    def __init__(self, backend: Backend, folder: RunFolder, on_end: Callable[[], None]) -> None:
        self._config, self._folder, self._store, self._on_end = backend.config.checkpoint, folder, Store(folder), on_end
        state_bytes = backend.parameter_count * 4 * (3 + bool(backend.config.train.ema_decay))
        self._state_bytes, self._sharded = state_bytes, backend.shards_weights
        self._copies: dict[str, Tensor] = {}  # kept between saves: touching new memory is most of a copy's time
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self, step: int, contents: Contents, ranked_steps: Sequence[int], may_run_on: bool) -> None:
        """Read `contents` to its end, whatever happens: the other processes are taking part in that."""
        if may_run_on and self._in_background():
            contents.tensors = list(self._copied(contents.tensors))
            if torch.cuda.is_initialized():
                torch.cuda.current_stream().synchronize()
            self._thread = threading.Thread(
                target=self._write, args=(step, contents, ranked_steps), name="lockstep-save"
            )
            self._thread.start()
        else:
            self._write(step, contents, ranked_steps)
            drain(contents.tensors)

    def wait(self) -> str | None:
        """Return what went wrong, if anything did."""
        if self._thread:
            self._thread.join()
        error, self._thread, self._error = self._error, None, None
        if error and not isinstance(error, OSError):
            raise error
        return str(error) if error else None

    def _in_background(self) -> bool:
        if self._config.background != "auto":
            return bool(self._config.background)
        return not self._sharded and (bool(self._copies) or 2 * self._state_bytes < available_memory())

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
            self._store.write(step, contents, self._config.shard_mb * 2**20)
            self._folder.record("save", step=step)
            self._store.prune(self._config.keep, ranked_steps, self._config.keep_best)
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
