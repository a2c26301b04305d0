"""Keeping a LightningModule's lists, sums and torchmetrics as the steps of a single process would have left them."""

import copy
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.callbacks.lightning.readers import Readers
from runner.callbacks.lightning.sums import Call, Position, Sums
from runner.data.nested import map_leaves, moved
from runner.distributed.world import World
from runner.runtime.attributes import Place, Slot, content_of, is_storable
from runner.runtime.errors import InputError
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.lightning_internals import add_state, forget_result
from runner.tasks.task import is_torchmetric
from runner.trainer.metrics.whole_set import synced_over

_CONTAINERS = (list, dict, set, deque)
_MOST_SETS = 64  # a list of more lists than this is hardly one for each loader


class _ListPath(NamedTuple):
    """Where a list is kept."""

    place: Place
    container: type | None  # `list` or `dict` if the attribute holds several lists, and None if it is the list itself
    key: Any  # within that container


class _Change(NamedTuple):
    """Items that a step has appended to a list, or the arguments with which it has updated a torchmetric."""

    position: Position
    path: Any  # a `_ListPath`, or the metric's path in the module
    value: Any


class Effects:
    """Gives every process the side effects of all processes' steps.

    What steps append to lists or add to numbers for a later hook reaches all processes, in the batches' order.
    Torchmetrics are summed over the processes when they are computed, but in an exact run every process gets every
    update instead. A step that does not count, such as one on a dummy micro-batch, leaves nothing behind.

    Args:
        host: Has the module and the callbacks.
        world: The processes.
        try_step: As for `Sums`.
    """

    def __init__(self, host: Host, world: World, try_step: Callable[[Call], Any]) -> None:
        module = host.module
        self._world = world
        self._readers = Readers(host)
        self._sums = Sums(world, try_step)
        self._metrics: dict[str, Any] = {path: part for path, part in module.named_modules() if is_torchmetric(part)}
        # A MetricCollection has no state of its own, and its members are listed too.
        self._single_metrics = [metric for metric in self._metrics.values() if not isinstance(metric, nn.ModuleDict)]
        self._replays_updates = world.exact and world.size > 1 and bool(self._metrics)

        self._batch_counts: dict[str, int] = defaultdict(int)  # by split, in this launch
        self._appends: dict[str, list[_Change]] = {}  # by split
        self._updates: list[_Change] = []

        gathers_states = world.size > 1 and not self._replays_updates
        self._undo = ExitStack()
        self._undo.enter_context(synced_over(self._single_metrics, world, gathers_states))

    def close(self) -> None:
        """Give the torchmetrics their own way of syncing back."""
        self._undo.close()

    def begin(self, split: str) -> None:
        """Look at what the hooks have made for the steps of a split, which are about to come."""
        self._readers.search(split)

    @contextmanager
    def of_step(self, call: Call, index: int | None) -> Iterator[None]:
        """Watch one of the module's steps, and set aside what it does where that is needed.

        Args:
            call: The step.
            index: The micro-batch's index in its batch, or None if the step does not count.
        """
        split = call.split
        position = None if index is None else (self._batch_counts[split], index)
        with ExitStack() as stack:
            is_sampled = (self._batch_counts[split] + 1).bit_count() == 1 or call.batch_number == 0
            if position is not None and self._world.size > 1 and is_sampled:
                stack.enter_context(self._refuse_other_changes(split))
            if position is None or self._readers.has_any(split):
                stack.enter_context(self._sums.of_step(self._summed(split, position is None), call, position))
                if position is None or self._world.size > 1:
                    stack.enter_context(self._take_appends(split, position))
            if position is None or self._replays_updates:
                stack.enter_context(self._restore_metric_states())
            if position is not None and self._replays_updates:
                stack.enter_context(self._record_updates(position))
            yield

    def _summed(self, split: str, is_uncounted: bool = False) -> dict[Place, Slot]:
        """Return the attributes for `Sums`. On one process, only what an evaluation does to buffers would be lost."""
        slots = self._readers.named(split)
        if self._world.size > 1 or is_uncounted:
            return slots
        return {
            place: slot for place, slot in slots.items() if split != "train" and slot.holder is not vars(slot.owner)
        }

    def end_batch(self, split: str, is_cut: bool = False) -> None:
        """Count a batch and, in an exact run, apply all processes' updates of torchmetrics in order. Collective."""
        self._batch_counts[split] += 1
        count = self._batch_counts[split]
        if self._readers.has_any(split):
            if count.bit_count() == 1:
                self._sums.judge(self._summed(split), is_first_batch=count == 1)
            self._sums.fold(split)
        if is_cut and self._readers.divides_by_batches and self._sums.adds("train"):
            raise InputError(
                "training_step adds to a sum for each micro-batch, and a later hook reads the number of whole batches. "
                "Count the calls beside that sum, or log the value with on_epoch=True."
            )
        if split == "train" and self._world.size > 1 and self._readers.reads_after_each_batch:
            self.collect(split)
        if not self._replays_updates:
            return
        updates = self._gather_in_order(self._updates)
        self._updates = []
        for update in updates:
            arguments, options = update.value
            self._metrics[update.path].update(*arguments, **options)

    def collect(self, split: str) -> None:
        """Carry out what all processes' steps of that split have done to lists and numbers. Collective."""
        if not self._readers.has_any(split):
            return
        self._sums.collect(split, self._summed(split))
        slots = self._readers.with_lists(split)
        for append in self._gather_in_order(self._appends.pop(split, [])):
            _list_at(slots, append.path).extend(append.value)

    @property
    def is_spread(self) -> bool:
        """Whether other processes may hold a part of what training steps have done, which a save must gather."""
        has_states = not self._replays_updates and any(metric.update_called for metric in self._single_metrics)
        has_changes = bool(self._appends.get("train") or self._updates) or self._sums.has_terms("train")
        return self._world.size > 1 and (has_states or has_changes)

    def own_metric_states(self) -> dict[str, Any]:
        """Return, by their paths, what the torchmetrics have been given so far in this process's steps."""
        return {
            path: map_leaves(Tensor.detach, _copy_state(metric))
            for path, metric in self._metrics.items()
            if not isinstance(metric, nn.ModuleDict) and metric.update_called and is_storable(dict(metric.metric_state))
        }

    def metric_states(self) -> list[dict[str, Any]]:
        """Return each process's `own_metric_states`. Collective."""
        by_rank = self._world.gather(moved(self.own_metric_states(), "cpu"))
        return by_rank[:1] if self._replays_updates else by_rank

    def load_metric_states(self, by_rank: list[dict[str, Any]]) -> None:
        """Deal out what `metric_states` gave on any number of processes."""
        own = by_rank if self._replays_updates else by_rank[self._world.rank :: self._world.size]
        for metric in self._single_metrics:
            metric.reset()
        for states in own:
            for path, state in states.items():
                add_state(self._metrics[path], moved(state, self._world.device))

    def _gather_in_order(self, changes: list[_Change]) -> list[_Change]:
        """Return all processes' changes in the order of their micro-batches, with the tensors unpacked. Collective."""
        gathered = itertools.chain.from_iterable(self._world.gather(changes))
        in_order = sorted(gathered, key=lambda change: change.position)
        return [change._replace(value=moved(change.value, self._world.device)) for change in in_order]

    @contextmanager
    def _take_appends(self, split: str, position: Position | None) -> Iterator[None]:
        """Take out what a step appends to lists. Given a `position`, keep it for `collect`."""
        lists = _lists_in(self._readers.with_lists(split))
        lengths_before = {path: len(items) for path, items in lists.items()}
        yield
        for path, items in _lists_in(self._readers.with_lists(split)).items():
            if path.container is dict:  # the step may have added a key
                lists[path] = items
        for path, items in lists.items():
            length_before = lengths_before.get(path, 0)
            appended = items[length_before:]
            del items[length_before:]
            if appended and position is not None:
                self._appends.setdefault(split, []).append(_Change(position, path, _pack(appended)))

    @contextmanager
    def _refuse_other_changes(self, split: str) -> Iterator[None]:
        """Raise if a step changes a container that a hook reads, in a way that has not been taken out."""

        def contents() -> dict[Place, Any]:
            values = {place: slot.holder[slot.key] for place, slot in self._readers.named(split).items()}
            containers = {place: value for place, value in values.items() if isinstance(value, _CONTAINERS)}
            return {place: _content(value) for place, value in containers.items()}

        before = contents()
        yield
        for place, content in contents().items():
            if content != before.get(place, content):
                raise InputError(
                    f"Steps change {'.'.join(part for part in place if part)}, which a later hook reads, in a way that "
                    "cannot be put together from several processes. Append to a list that a hook has made, add to a "
                    "number, or use a torchmetric."
                )

    @contextmanager
    def _restore_metric_states(self) -> Iterator[None]:
        """Undo what a step does to the states of the torchmetrics."""
        states = [_copy_state(metric) for metric in self._single_metrics]
        try:
            yield
        finally:
            for metric, state in zip(self._single_metrics, states, strict=True):
                forget_result(metric)
                for name, value in state.items():
                    setattr(metric, name, value)

    @contextmanager
    def _record_updates(self, position: Position) -> Iterator[None]:
        """Record the arguments of each update of a torchmetric that a step makes, for `end_batch`."""
        depth = 0  # only the outermost call counts: a collection calls its members, and `forward` calls `update`

        def recording(path: str, method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any, **options: Any) -> Any:
                nonlocal depth
                if depth == 0:
                    self._updates.append(_Change(position, path, _pack((arguments, options))))
                depth += 1
                try:
                    return method(*arguments, **options)
                finally:
                    depth -= 1

            return call

        with ExitStack() as stack:
            for path, metric in self._metrics.items():
                attributes = vars(metric)
                for name in ("update", "forward"):
                    if name in attributes:
                        stack.callback(attributes.update, {name: attributes[name]})
                    else:
                        stack.callback(attributes.pop, name)
                    attributes[name] = recording(path, getattr(metric, name))
            yield


def _content(container: Any) -> Any:
    """Return what a container holds. A list counts as itself, and an empty one in a dict as nothing."""
    if type(container) is list:
        return id(container), content_of(container)
    if isinstance(container, dict):
        return content_of({key: item for key, item in container.items() if type(item) is not list or item})
    return content_of(container)


def _copy_state(metric: Any) -> dict[str, Any]:
    state = {}
    for name, value in metric.metric_state.items():
        state[name] = value.clone() if isinstance(value, Tensor) else copy.copy(value)
    return state


def _lists_in(slots: dict[Place, Slot]) -> dict[_ListPath, list[Any]]:
    """Return the lists among these attributes, and those directly within their dicts and lists."""
    found: dict[_ListPath, list[Any]] = {}
    for place, slot in slots.items():
        value = slot.holder[slot.key]
        if type(value) is list:
            found[_ListPath(place, None, None)] = value
            if 0 < len(value) <= _MOST_SETS and type(value[0]) is list:
                for index, item in enumerate(value):
                    if type(item) is list:
                        found[_ListPath(place, list, index)] = item
        elif type(value) in (dict, defaultdict):
            for key, item in value.items():
                if type(item) is list:
                    found[_ListPath(place, dict, key)] = item
    return found


def _list_at(slots: dict[Place, Slot], path: _ListPath) -> Any:
    """Return the list at `path`. A dict gets a key that only another process's step has added."""
    slot = slots[path.place]
    value = slot.holder[slot.key]
    if path.container is dict:
        return value.setdefault(path.key, [])
    if path.container is list:
        return value[path.key]
    return value


@dataclass
class _Packed:
    """A tensor on its way to the other processes. `to` unpacks it, and leaves one that was on the CPU there."""

    value: Any
    was_on_cpu: bool

    def to(self, device: torch.device) -> Any:
        if self.was_on_cpu:
            return self.value
        return self.value.to(device)


def _pack(data: Any) -> Any:
    """Return `data` with a packed copy on the CPU in place of each tensor, and of each other object that has `to`."""

    def pack_leaf(leaf: Any) -> _Packed:
        if isinstance(leaf, Tensor):
            return _Packed(leaf.detach().to("cpu", copy=True), was_on_cpu=leaf.is_cpu)
        return _Packed(copy.copy(leaf).to("cpu"), was_on_cpu=False)

    return map_leaves(pack_leaf, data)
