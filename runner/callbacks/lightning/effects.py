"""Keeping a LightningModule's lists and torchmetrics as the steps of a single process would have left them."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.data.nested import map_leaves, moved
from runner.distributed.world import World
from runner.runtime.attributes import is_storable
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import version_of
from runner.tasks.lightning.lightning_internals import add_state, forget_result
from runner.tasks.task import is_torchmetric
from runner.trainer.metrics.whole_set import synced_over

_MOST_SETS = 64  # a list of more lists than this is hardly one for each loader
_Position = tuple[int, int]  # of a micro-batch: the count of batches before its own, and its index in that batch


class _ListPath(NamedTuple):
    """Where a module keeps a list."""

    attribute: str
    container: type | None  # `list` or `dict` if the attribute holds several lists, and None if it is the list itself
    key: Any  # within that container


class _Change(NamedTuple):
    """Items that a step has appended to a list, or the arguments with which it has updated a torchmetric."""

    position: _Position
    path: Any  # a `_ListPath`, or the metric's path in the module
    value: Any


class Effects:
    """Gives every process the side effects of all processes' steps.

    Items that steps append to the module's lists reach all processes, in the batches' order. Torchmetrics are summed
    over the processes when they are computed, but in an exact run every process gets every update instead. A step that
    does not count, such as one on a dummy micro-batch, leaves nothing behind.
    """

    def __init__(self, module: nn.Module, world: World) -> None:
        self._module = module
        self._world = world
        self._metrics: dict[str, Any] = {path: part for path, part in module.named_modules() if is_torchmetric(part)}
        # A MetricCollection has no state of its own, and its members are listed too.
        self._single_metrics = [metric for metric in self._metrics.values() if not isinstance(metric, nn.ModuleDict)]
        self._replays_updates = world.exact and world.size > 1 and bool(self._metrics)

        self._batch_count = 0
        self._appends: dict[str, list[_Change]] = {}  # by split
        self._updates: list[_Change] = []

        gathers_states = world.size > 1 and not self._replays_updates
        self._undo = ExitStack()
        self._undo.enter_context(synced_over(self._single_metrics, world, gathers_states))

    def close(self) -> None:
        """Give the torchmetrics their own way of syncing back."""
        self._undo.close()

    @contextmanager
    def of_step(self, split: str, index: int | None, read_at_end: set[str] | None) -> Iterator[None]:
        """Watch one of the module's steps, and set aside what it does to lists and torchmetrics where that is needed.

        Args:
            split: The split that the step is of.
            index: The micro-batch's index in its batch, or None if the step does not count.
            read_at_end: The names in the hooks that may read what this split's steps collect, if there are such hooks.
        """
        with ExitStack() as stack:
            if index is None:
                stack.enter_context(self._take_appends(split, position=None))
                stack.enter_context(self._restore_metric_states())
            else:
                position = (self._batch_count, index)
                if read_at_end is not None:
                    if self._world.size > 1:
                        stack.enter_context(self._take_appends(split, position))
                    stack.enter_context(self._refuse_running_sums(split, read_at_end))
                if self._replays_updates:
                    stack.enter_context(self._restore_metric_states())
                    stack.enter_context(self._record_updates(position))
            yield

    def end_batch(self) -> None:
        """Count a batch and, in an exact run, apply all processes' updates of torchmetrics in order. Collective."""
        self._batch_count += 1
        if not self._replays_updates:
            return
        updates = self._gather_in_order(self._updates)
        self._updates = []
        for update in updates:
            arguments, options = update.value
            self._metrics[update.path].update(*arguments, **options)

    def collect_lists(self, split: str) -> None:
        """Extend the module's lists by the items that all processes' steps of that split appended. Collective."""
        for append in self._gather_in_order(self._appends.pop(split, [])):
            _list_at(self._module, append.path).extend(append.value)

    def metric_states(self) -> list[dict[str, Any]]:
        """Return, by their paths, what the torchmetrics have been given so far in each process's steps. Collective."""
        states = {}
        for path, metric in self._metrics.items():
            if (
                not isinstance(metric, nn.ModuleDict)
                and metric.update_called
                and is_storable(dict(metric.metric_state))
            ):
                states[path] = moved(map_leaves(Tensor.detach, _copy_state(metric)), "cpu")
        by_rank = self._world.gather(states)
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
    def _take_appends(self, split: str, position: _Position | None) -> Iterator[None]:
        """Take out what a step appends to the module's lists. Given a `position`, keep it for `collect_lists`."""
        lists = _lists_of(self._module)
        lengths_before = {path: len(items) for path, items in lists.items()}
        yield
        for path, items in _lists_of(self._module).items():
            if path.container is dict:  # the step may have added a key
                lists[path] = items
        for path, items in lists.items():
            length_before = lengths_before.get(path, 0)
            appended = items[length_before:]
            del items[length_before:]
            if appended and position is not None:
                self._appends.setdefault(split, []).append(_Change(position, path, _pack(appended)))

    @contextmanager
    def _refuse_running_sums(self, split: str, read_at_end: set[str]) -> Iterator[None]:
        """Raise if a step changes a number or a tensor that a last hook reads, and that would not have all batches."""
        before = self._value_stamps(split)
        yield
        for name, stamp in self._value_stamps(split).items():
            if name in read_at_end and name in before and before[name] != stamp:
                raise InputError(
                    f"Steps change the module's {name}, and the epoch's last hook would not see all batches in it. "
                    "Use a torchmetric, or append to a list."
                )

    def _value_stamps(self, split: str) -> dict[str, Any]:
        """Return, for each of those numbers and tensors, a value that changes when it does."""
        watched: dict[str, Any] = {}
        if self._world.size > 1:
            watched.update(vars(self._module))
        if split != "train":  # what a validation does to a buffer is undone on any number of processes
            watched.update(self._module.named_buffers(recurse=False))

        stamps = {name: value for name, value in watched.items() if type(value) in (int, float)}
        for name, value in watched.items():
            if isinstance(value, Tensor):
                stamps[name] = (id(value), version_of(value))
        return stamps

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
    def _record_updates(self, position: _Position) -> Iterator[None]:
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


def _copy_state(metric: Any) -> dict[str, Any]:
    state = {}
    for name, value in metric.metric_state.items():
        state[name] = value.clone() if isinstance(value, Tensor) else copy.copy(value)
    return state


def _lists_of(module: nn.Module) -> dict[_ListPath, list[Any]]:
    """Return the lists that are attributes of the module, and those directly within its dicts and lists."""
    found: dict[_ListPath, list[Any]] = {}
    for attribute, value in vars(module).items():
        if type(value) is list:
            found[_ListPath(attribute, None, None)] = value
            if 0 < len(value) <= _MOST_SETS and type(value[0]) is list:
                for index, item in enumerate(value):
                    if type(item) is list:
                        found[_ListPath(attribute, list, index)] = item
        elif type(value) in (dict, defaultdict):
            for key, item in value.items():
                if type(item) is list:
                    found[_ListPath(attribute, dict, key)] = item
    return found


def _list_at(module: nn.Module, path: _ListPath) -> Any:
    """Return the module's list at `path`. A dict gets a key that only another process's step has added."""
    value = getattr(module, path.attribute)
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
