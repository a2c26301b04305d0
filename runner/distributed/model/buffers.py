"""A task's buffers: undoing what a forward call that does not count did to them, and keeping them equal everywhere."""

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

Layout = list[tuple[str, torch.Size, torch.dtype]]  # each buffer's name, shape and type


class _Slot(NamedTuple):
    """Where a buffer is registered, and the tensor that was there, with the shape and type that it had."""

    name: str  # in the whole module
    registry: dict[str, Any]  # its owner's dict of buffers
    key: str  # in that dict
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
        """Return a copy of the buffers' bytes."""
        return torch.cat([slot.as_bytes() for slot in self.slots])

    def read(self) -> Tensor:
        """Return the buffers' bytes. For a single buffer, that may be its own memory."""
        if len(self.slots) == 1:
            return self.slots[0].as_bytes()
        return self.copy()

    def split(self, flat: Tensor) -> Sequence[Tensor]:
        """Cut the group's bytes into those of each buffer."""
        return flat.split([slot.nbytes for slot in self.slots])  # type: ignore[no-any-return]

    def write(self, flat: Tensor) -> None:
        """Give the buffers these bytes, and the sizes that they had."""
        # One kernel copies all of a type.
        targets: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        values: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for slot, piece in zip(self.slots, self.split(flat), strict=True):
            value = piece.view(slot.dtype).view(slot.shape)
            slot.registry[slot.key] = slot.tensor
            if slot.tensor.shape == slot.shape and slot.tensor.dtype == slot.dtype:
                targets[slot.dtype].append(slot.tensor.data)
                values[slot.dtype].append(value)
            else:
                slot.tensor.data = value.clone()
        for dtype in targets:
            foreach_copy_(targets[dtype], values[dtype])


def _grouped(slots: list[_Slot]) -> list[_Group]:
    """Return the buffers in their order, in groups that are at most `_GROUP_BYTES` large or have one buffer."""
    groups: list[_Group] = []
    room = 0
    for slot in slots:
        if not groups or slot.nbytes > room:
            groups.append(_Group([]))
            room = _GROUP_BYTES
        groups[-1].slots.append(slot)
        room -= slot.nbytes
    return groups


def _layout(slots: list[_Slot]) -> Layout:
    return [(slot.name, slot.shape, slot.dtype) for slot in slots]


class BufferSnapshot:
    """A copy of some buffers at one moment."""

    def __init__(self, slots: list[_Slot]) -> None:
        self.layout = _layout(slots)
        self._copies = [(group, group.copy()) for group in _grouped(slots)]

    def restore(self) -> None:
        """Give the buffers these values, and the sizes that they had."""
        for group, flat in self._copies:
            group.write(flat)

    def tensors(self) -> dict[str, Tensor]:
        """Return the values by the buffers' names."""
        values = {}
        for group, flat in self._copies:
            for slot, piece in zip(group.slots, group.split(flat), strict=True):
                values[slot.name] = piece.view(slot.dtype).view(slot.shape)
        return values

    def restore_if(self, condition: Tensor, slots: list[_Slot]) -> None:
        """Restore the buffers, which are now in `slots`, if a scalar on the device is true.

        The host waits for that scalar only if a buffer has appeared or changed its size.
        """
        if _layout(slots) != self.layout:
            if condition.item():
                self.restore()
            return
        for group, (_, earlier) in zip(_grouped(slots), self._copies, strict=True):
            current = group.read()
            group.write(torch.where(condition, earlier, current, out=current))


class Buffers:
    """The dense buffers in a module's `state_dict`. They may change their size, and new ones may appear."""

    def __init__(self, module: nn.Module) -> None:
        # For each submodule: the prefix of its names, its dict of buffers, and the keys in it that are not saved.
        self._owners: list[tuple[str, dict[str, Any], set[str]]] = []
        for name, submodule in module.named_modules():
            prefix = f"{name}." if name else ""
            _, registry, _ = registries(submodule)
            self._owners.append((prefix, registry, unsaved_buffers(submodule)))

    def by_name(self) -> dict[str, Tensor]:
        """Return the buffers themselves."""
        return {slot.name: slot.tensor for slot in self._slots()}

    def snapshot(self) -> BufferSnapshot | None:
        """Return a copy of the buffers, or None if there are none."""
        slots = self._slots()
        if not slots:
            return None
        return BufferSnapshot(slots)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo, at the end of a `with` block, what it did to the buffers. A buffer that appears in it stays."""
        before = self.snapshot()
        try:
            yield
        finally:
            if before:
                before.restore()

    def _slots(self) -> list[_Slot]:
        slots = []
        for prefix, registry, unsaved in self._owners:
            if not registry:  # most modules have no buffers, and this runs at every step
                continue
            for key, tensor in registry.items():
                if tensor is not None and key not in unsaved and tensor.layout == torch.strided:
                    slots.append(_Slot(prefix + key, registry, key, tensor, tensor.shape, tensor.dtype))
        # Widest first, so that each starts at a multiple of its own width.
        return sorted(slots, key=lambda slot: (-slot.dtype.itemsize, slot.name))


class SharedBuffers(Buffers):
    """Gives all processes the same buffers after each update.

    BatchNorm's running statistics become what one process gets from the same micro-batches in order. Any other buffer
    becomes rank zero's.
    """

    _statistics_class = RunningStatistics

    def __init__(self, task: nn.Module, world: World) -> None:
        super().__init__(task)
        self.leader = 0  # the rank whose buffers are kept
        self.before_update: BufferSnapshot | None = None  # while one is under way
        self._task = task
        self._world = world
        self._statistics = self._statistics_class(task, world)
        self._agreed_layout: Layout | None = None  # of the other buffers, as the processes last agreed on it

    def begin_update(self) -> BufferSnapshot | None:
        """Return a copy of the buffers as an update begins, for `undo_if`."""
        self._statistics.begin()
        self.before_update = self.snapshot()
        return self.before_update

    def begin_micro_batch(self, round_number: int) -> None:
        """Note that a training micro-batch is about to run."""

    def end_micro_batch(self, index: int, counts: bool) -> None:
        """Note what the micro-batch at `index` in the global batch has done, if it `counts`. A repeat does not."""
        if counts:
            self._statistics.note(index)

    def around_evaluation(self) -> AbstractContextManager[None]:
        """Return the context for one micro-batch without gradients. Here, the next one sees what it has changed."""
        return nullcontext()

    def combine(self, rounds: int) -> None:
        """Combine the processes' buffers, after an update's passes. Collective."""
        if self._world.data.size > 1 or self._world.exact:
            self._statistics.combine(rounds * self._world.data.size, self.leader)
            if self._agreed_layout is None or self._agreed_layout:  # a task with no other buffers needs no collective
                self._share_others()

    def undo_if(self, skipped: Tensor, before: BufferSnapshot | None) -> None:
        """Undo an update's changes if it was skipped."""
        if before:
            before.restore_if(skipped.bool(), self._slots())
        self.before_update = None

    def others(self) -> dict[str, Tensor]:
        """Return the buffers that are not BatchNorm's, by name."""
        return {slot.name: slot.tensor for slot in self._other_slots()}

    def look_for_new(self) -> None:
        """Have this update share the other buffers although there were none so far. All processes must call it."""
        if not self._agreed_layout:
            self._agreed_layout = None

    def _other_slots(self) -> list[_Slot]:
        return [slot for slot in self._slots() if slot.name not in self._statistics.names]

    def _share_others(self) -> None:
        """Give all processes the leader's other buffers. Collective."""
        slots = self._other_slots()
        layout = _layout(slots)
        (any_layout_is_new,) = self._world.sum([layout != self._agreed_layout])
        if any_layout_is_new:
            self._adopt_leaders(slots)
            return
        if self._world.data.size > 1:
            for group in _grouped(slots):
                flat = group.read()
                self._world.data.broadcast(flat, self.leader)
                group.write(flat)

    def _adopt_leaders(self, slots: list[_Slot]) -> None:
        """Take the leader's other buffers by way of the host, whatever their sizes are. Collective.

        This is the slow way, for the first update and for one in which a buffer appeared or changed its size.
        """
        local = {slot.name: slot.tensor.detach().cpu() for slot in slots}
        leaders = self._world.broadcast(local, self.leader * self._world.data.stride)
        for name in local.keys() - leaders.keys():
            owner, _, key = name.rpartition(".")
            setattr(self._task.get_submodule(owner), key, None)
        for name, value in leaders.items():
            set_buffer(self._task, name, value, self._world.device)
        self._agreed_layout = _layout(self._other_slots())


def set_buffer(task: nn.Module, name: str, value: Tensor, device: torch.device) -> None:
    """Give a task's buffer this value, whatever its size was, and also if there was no such buffer."""
    owner, _, key = name.rpartition(".")
    module = task.get_submodule(owner)
    _, registry, _ = registries(module)
    present = registry.get(key)
    if present is None:
        vars(module).pop(key, None)
        module.register_buffer(key, value.to(device, copy=True))
    else:
        present.data = present.new_empty(0)  # so that the device never holds both
        present.data = value.to(device, copy=True)
