"""A task's buffers: undoing what a forward call that does not count did to them, and keeping them equal everywhere."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runner.distributed.batch_norm import RunningStatistics
from runner.distributed.world import World
from runner.runtime.torch_internals import foreach_copy_, registries, unsaved_buffers


class _Slot(NamedTuple):
    """Where a buffer is registered, and the tensor that was there."""

    name: str  # in the whole module
    registry: dict[str, Any]
    key: str
    tensor: Tensor
    shape: torch.Size
    dtype: torch.dtype


class Snapshot(NamedTuple):
    """Some buffers' values at one moment, as one run of bytes."""

    slots: list[_Slot]
    flat: Tensor

    @classmethod
    def of(cls, slots: list[_Slot]) -> "Snapshot":
        return cls(slots, torch.cat([slot.tensor.detach().contiguous().view(-1).view(torch.uint8) for slot in slots]))

    def layout(self) -> list[tuple[str, torch.Size, torch.dtype]]:
        return [(slot.name, slot.shape, slot.dtype) for slot in self.slots]

    def values(self) -> list[Tensor]:
        pieces = self.flat.split([slot.shape.numel() * slot.dtype.itemsize for slot in self.slots])
        return [piece.view(slot.dtype).view(slot.shape) for slot, piece in zip(self.slots, pieces, strict=True)]

    def restore(self) -> None:
        """Give the buffers these values, and the sizes that they had."""
        by_type = defaultdict(list)  # one kernel copies all of a type
        for slot, value in zip(self.slots, self.values(), strict=True):
            slot.registry[slot.key] = slot.tensor
            # Through .data, since a graph that is still to be run backward may hold a buffer.
            if (slot.tensor.shape, slot.tensor.dtype) == (slot.shape, slot.dtype):
                by_type[slot.dtype].append((slot.tensor.data, value))
            else:
                slot.tensor.data = value.clone()
        for pairs in by_type.values():
            foreach_copy_([buffer for buffer, _ in pairs], [value for _, value in pairs])


class Buffers:
    """The dense buffers in a module's `state_dict`. They may change their size, and new ones may appear."""

    def __init__(self, module: nn.Module) -> None:
        self._owners = [
            (f"{name}." if name else "", registries(each)[1], unsaved_buffers(each))
            for name, each in module.named_modules()
        ]

    def snapshot(self) -> Snapshot | None:
        """None if there is no such buffer."""
        return Snapshot.of(slots) if (slots := self._slots()) else None

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """What is done to the buffers within it is undone at its end. One that appears there stays."""
        before = self.snapshot()
        try:
            yield
        finally:
            if before:
                before.restore()

    def _slots(self) -> list[_Slot]:
        slots = [
            _Slot(prefix + key, registry, key, tensor, tensor.shape, tensor.dtype)
            for prefix, registry, unsaved in self._owners
            if registry
            for key, tensor in registry.items()
            if tensor is not None and key not in unsaved and tensor.layout == torch.strided
        ]
        # Widest first, so that each starts at a multiple of its own width.
        return sorted(slots, key=lambda slot: (-slot.dtype.itemsize, slot.name))


class SharedBuffers(Buffers):
    """Gives all processes the same buffers after each update.

    BatchNorm's running statistics become what one process gets from the same micro-batches in order. Any other buffer
    becomes rank zero's, which follows the process count if forward calls keep changing it.
    """

    _statistics_class = RunningStatistics

    def __init__(self, task: nn.Module, world: World) -> None:
        super().__init__(task)
        self._task, self._world = task, world
        self.leader = 0  # the rank whose buffers are kept
        self._statistics = self._statistics_class(task, world)
        self._layout: list[Any] | None = None  # of the other buffers, as the processes last agreed on it
        self._changes: Tensor | None = None  # for each of their bytes, whether an update has changed it
        self._changing: set[str] = set()
        self._resized: set[str] = set()  # once is usual, at the first forward call

    def begin_update(self) -> Snapshot | None:
        """The buffers before an update, for `end_update`."""
        self._statistics.begin()
        return self.snapshot()

    def end_micro_batch(self, index: int) -> None:
        """Note what the micro-batch at `index` in the global batch has done."""
        self._statistics.note(index)

    def end_update(self, before: Snapshot | None, skipped: Tensor, rounds: int) -> None:
        """Combine the processes' buffers, or undo the update's changes if it was skipped. Collective."""
        if self._world.size > 1 or self._world.exact:
            self._statistics.combine(rounds * self._world.size, self.leader)
            if self._layout != []:
                self._share_others(before)
        if before and (now := self.snapshot()):
            if now.layout() == before.layout():
                Snapshot(now.slots, torch.where(skipped.bool(), before.flat, now.flat)).restore()
            elif skipped.item():
                before.restore()

    def following_process_count(self) -> list[str]:
        """The buffers, other than BatchNorm's, that a process has changed since the first update. Collective."""
        self._read_changes()
        gathered = self._world.gather((self._changing, bool(self._others())))
        if not self._layout and any(has_others for _, has_others in gathered):
            self._layout = None  # some have appeared
        return sorted({name for names, _ in gathered for name in names})

    def _others(self) -> list[_Slot]:
        return [slot for slot in self._slots() if slot.name not in self._statistics.names]

    def _share_others(self, before: Snapshot | None) -> None:
        now = Snapshot.of(slots) if (slots := self._others()) else None
        layout = now.layout() if now else []
        if self._world.sum([layout != self._layout])[0]:
            self._adopt_leaders(now)
        elif now:
            earlier = dict(zip(before.layout(), before.values(), strict=True)) if before else {}
            if all(each in earlier for each in layout):
                changed = now.flat != torch.cat([earlier[each].view(-1).view(torch.uint8) for each in layout])
                self._changes = changed if self._changes is None else self._changes.logical_or_(changed)
            if self._world.size > 1:
                dist.broadcast(now.flat, self.leader)
                now.restore()

    def _adopt_leaders(self, now: Snapshot | None) -> None:
        """The slow way, for the first update and for one in which a buffer appeared or changed its size."""
        self._read_changes()
        if self._layout is not None:
            resized = {name for name, *_ in set(now.layout() if now else ()) - set(self._layout)}
            self._changing |= self._resized & resized
            self._resized |= resized
        own = {slot.name: slot.tensor for slot in (now.slots if now else ())}
        theirs = self._world.broadcast({name: each.detach().cpu() for name, each in own.items()}, self.leader)
        for name in own.keys() - theirs.keys():
            owner, _, key = name.rpartition(".")
            setattr(self._task.get_submodule(owner), key, None)
        for name, value in theirs.items():
            set_buffer(self._task, name, value.to(self._world.device))
        self._layout = Snapshot.of(slots).layout() if (slots := self._others()) else []

    def _read_changes(self) -> None:
        if self._changes is not None and self._layout:
            sizes = [shape.numel() * dtype.itemsize for _, shape, dtype in self._layout]
            pieces = zip(self._layout, self._changes.cpu().split(sizes), strict=True)
            self._changing |= {name for (name, _, _), counts in pieces if counts.any()}
        self._changes = None


def set_buffer(task: nn.Module, name: str, value: Tensor) -> None:
    """Give a task's buffer this value, whatever its size was, and also if there was no such buffer."""
    owner, _, key = name.rpartition(".")
    module = task.get_submodule(owner)
    if isinstance(present := getattr(module, key, None), Tensor) and key in registries(module)[1]:
        present.data = value.clone()
    else:
        vars(module).pop(key, None)
        module.register_buffer(key, value.clone())
