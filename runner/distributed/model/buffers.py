"""A task's buffers: undoing what a forward call that does not count did to them, and keeping them equal everywhere."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.distributed.model.batch_norm import RunningStatistics
from runner.distributed.world import World
from runner.runtime.torch_internals import foreach_copy_, registries, unsaved_buffers

# Small buffers are joined up to this size, so that one kernel serves them all. A large one is worked on where it is.
_GROUP_BYTES = 2**22

Layout = list[tuple[str, torch.Size, torch.dtype]]


class _Slot(NamedTuple):
    """Where a buffer is registered, and the tensor that was there."""

    name: str  # in the whole module
    registry: dict[str, Any]
    key: str
    tensor: Tensor
    shape: torch.Size
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def as_bytes(self) -> Tensor:
        # Through .data, since a graph that is still to be run backward may hold the buffer.
        return self.tensor.data.contiguous().view(-1).view(torch.uint8)


class _Group(NamedTuple):
    """Some buffers that are read and written as one run of bytes."""

    slots: list[_Slot]

    def copy(self) -> Tensor:
        return torch.cat([slot.as_bytes() for slot in self.slots])

    def read(self) -> Tensor:
        """Return the buffers' bytes. For a single buffer, that may be its own memory."""
        return self.slots[0].as_bytes() if len(self.slots) == 1 else self.copy()

    def split(self, flat: Tensor) -> Sequence[Tensor]:
        return flat.split([slot.nbytes for slot in self.slots])  # type: ignore[no-any-return]

    def write(self, flat: Tensor) -> None:
        """Give the buffers these bytes, and the sizes that they had."""
        by_type = defaultdict(list)  # one kernel copies all of a type
        for slot, piece in zip(self.slots, self.split(flat), strict=True):
            value = piece.view(slot.dtype).view(slot.shape)
            slot.registry[slot.key] = slot.tensor
            if (slot.tensor.shape, slot.tensor.dtype) == (slot.shape, slot.dtype):
                by_type[slot.dtype].append((slot.tensor.data, value))
            else:
                slot.tensor.data = value.clone()
        for pairs in by_type.values():
            foreach_copy_([buffer for buffer, _ in pairs], [value for _, value in pairs])


def _grouped(slots: list[_Slot]) -> list[_Group]:
    groups: list[_Group] = []
    room = -1
    for slot in slots:
        if slot.nbytes > room:
            groups.append(_Group([]))
            room = _GROUP_BYTES
        groups[-1].slots.append(slot)
        room -= slot.nbytes
    return groups


def _layout(slots: list[_Slot]) -> Layout:
    return [(slot.name, slot.shape, slot.dtype) for slot in slots]


class Snapshot:
    """A copy of some buffers at one moment."""

    def __init__(self, slots: list[_Slot]) -> None:
        self.layout = _layout(slots)
        self._copies = [(group, group.copy()) for group in _grouped(slots)]

    def bytes_by_name(self) -> dict[str, Tensor]:
        return {
            slot.name: piece
            for group, flat in self._copies
            for slot, piece in zip(group.slots, group.split(flat), strict=True)
        }

    def restore(self) -> None:
        """Give the buffers these values, and the sizes that they had."""
        for group, flat in self._copies:
            group.write(flat)

    def restore_if(self, condition: Tensor, slots: list[_Slot]) -> None:
        """Restore the buffers, which are now in `slots`, if a scalar on the device is true."""
        if _layout(slots) != self.layout:
            if condition.item():
                self.restore()
            return
        for group, (_, earlier) in zip(_grouped(slots), self._copies, strict=True):
            now = group.read()
            group.write(torch.where(condition, earlier, now, out=now))


class Buffers:
    """The dense buffers in a module's `state_dict`. They may change their size, and new ones may appear."""

    def __init__(self, module: nn.Module) -> None:
        self._owners = [
            (f"{name}." if name else "", registries(each)[1], unsaved_buffers(each))
            for name, each in module.named_modules()
        ]

    def snapshot(self) -> Snapshot | None:
        """None if there is no such buffer."""
        return Snapshot(slots) if (slots := self._slots()) else None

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
        self._layout: Layout | None = None  # of the other buffers, as the processes last agreed on it
        self._changes: Tensor | None = None  # for each of them, whether an update has changed it
        self._changing: set[str] = set()
        self._resized: set[str] = set()  # once is usual, at the first forward call

    def begin_update(self) -> Snapshot | None:
        """The buffers before an update, for `end_update`."""
        self._statistics.begin()
        return self.snapshot()

    def begin_micro_batch(self, round_number: int) -> None:
        """A training micro-batch is about to run."""

    def end_micro_batch(self, index: int, counts: bool) -> None:
        """Note what the micro-batch at `index` in the global batch has done, if it `counts`. A line search's do not."""
        if counts:
            self._statistics.note(index)

    def around_evaluation(self) -> AbstractContextManager[None]:
        """Return the context for one micro-batch without gradients. Here, the next one sees what it has changed."""
        return nullcontext()

    def end_update(self, before: Snapshot | None, skipped: Tensor, rounds: int) -> None:
        """Combine the processes' buffers, or undo the update's changes if it was skipped. Collective."""
        if self._world.data.size > 1 or self._world.exact:
            self._statistics.combine(rounds * self._world.data.size, self.leader)
            if self._layout != []:
                self._share_others(before)
        if before:
            before.restore_if(skipped.bool(), self._slots())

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
        slots = self._others()
        if self._world.sum([_layout(slots) != self._layout])[0]:
            self._adopt_leaders(slots)
            return
        if slots and before and set(_layout(slots)) <= set(before.layout):
            earlier = before.bytes_by_name()
            changed = torch.stack([_differ(slot.as_bytes(), earlier[slot.name]) for slot in slots])
            self._changes = changed if self._changes is None else self._changes.logical_or_(changed)
        if self._world.data.size > 1:
            for group in _grouped(slots):
                flat = group.read()
                self._world.data.broadcast(flat, self.leader)
                group.write(flat)

    def _adopt_leaders(self, slots: list[_Slot]) -> None:
        """The slow way, for the first update and for one in which a buffer appeared or changed its size."""
        self._read_changes()
        if self._layout is not None:
            resized = {name for name, *_ in set(_layout(slots)) - set(self._layout)}
            self._changing |= self._resized & resized
            self._resized |= resized
        local = {slot.name: slot.tensor.detach().cpu() for slot in slots}
        leaders = self._world.broadcast(local, self.leader)
        for name in local.keys() - leaders.keys():
            owner, _, key = name.rpartition(".")
            setattr(self._task.get_submodule(owner), key, None)
        for name, value in leaders.items():
            set_buffer(self._task, name, value, self._world.device)
        self._layout = _layout(self._others())

    def _read_changes(self) -> None:
        if self._changes is not None and self._layout:
            names = [name for name, _, _ in self._layout]
            self._changing.update(itertools.compress(names, self._changes.tolist()))
        self._changes = None


def _differ(one: Tensor, other: Tensor) -> Tensor:
    """Compare two runs of bytes piece by piece, since the comparison of a piece takes as much room as the piece."""
    pieces = zip(one.split(_GROUP_BYTES), other.split(_GROUP_BYTES), strict=True)
    return torch.stack([(first != second).any() for first, second in pieces]).any()


def set_buffer(task: nn.Module, name: str, value: Tensor, device: torch.device) -> None:
    """Give a task's buffer this value, whatever its size was, and also if there was no such buffer."""
    owner, _, key = name.rpartition(".")
    module = task.get_submodule(owner)
    present = registries(module)[1].get(key)
    if present is None:
        vars(module).pop(key, None)
        module.register_buffer(key, value.to(device, copy=True))
    else:
        present.data = present.new_empty(0)  # so that the device never holds both
        present.data = value.to(device, copy=True)
