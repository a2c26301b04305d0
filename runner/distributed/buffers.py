"""A task's buffers are rank zero's, and a forward call that does not count leaves them as they were."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.distributed.world import World
from runner.runtime.torch_internals import foreach_copy_


class Buffers:
    """The dense buffers in a module's `state_dict`, as one run of bytes. The others are taken to be constant."""

    def __init__(self, module: nn.Module) -> None:
        saved = module.state_dict(keep_vars=True)
        slots = [
            name.rpartition(".")
            for name, each in module.named_buffers()
            if name in saved and each.layout == torch.strided
        ]
        self._slots = [(module.get_submodule(owner), name) for owner, _, name in slots]
        # Widest first, so that each starts at a multiple of its own width.
        self._slots.sort(key=lambda slot: -getattr(*slot).element_size())

    def snapshot(self) -> Tensor | None:
        if not self._slots:
            return None
        return torch.cat([getattr(*slot).detach().reshape(-1).view(torch.uint8) for slot in self._slots])

    def synchronise(self, before: Tensor | None, skipped: Tensor, world: World) -> None:
        """End an update: undo what it did to the buffers if it was skipped, and hand rank zero's buffers to all."""
        now = self.snapshot()
        if before is not None and now is not None:
            kept = torch.where(skipped.bool(), before, now)
            if world.size > 1:
                dist.broadcast(kept, 0)
            self._write(kept)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        before = self.snapshot()
        try:
            yield
        finally:
            if before is not None:
                self._write(before)

    def _write(self, flat: Tensor) -> None:
        # Through .data, since a graph that is still to be run backward may hold a buffer.
        buffers = [getattr(*slot).data for slot in self._slots]
        by_type = defaultdict(list)  # one kernel copies all of a type
        for buffer, piece in zip(buffers, flat.split([buffer.nbytes for buffer in buffers]), strict=True):
            by_type[buffer.dtype].append((buffer, piece.view(buffer.dtype).view(buffer.shape)))
        for pairs in by_type.values():
            foreach_copy_([buffer for buffer, _ in pairs], [piece for _, piece in pairs])
