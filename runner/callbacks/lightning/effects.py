"""What a LightningModule's steps leave in its lists and torchmetrics, as one process would have left it."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.nested import map_leaves, moved
from runner.distributed.world import World
from runner.runtime.torch_internals import version_of
from runner.tasks.lightning.lightning_internals import forget_result
from runner.tasks.lightning.stand_in import warn_once
from runner.tasks.task import is_torchmetric
from runner.trainer.metrics.whole_set import synced_over

_MOST_SETS = 64  # a list of more lists than this is hardly one for each loader
Place = tuple[int, int]  # the count of batches so far, and a micro-batch's index in its batch


class Effects:
    """A call that does not count, such as a dummy's, leaves nothing. Appended items reach all processes, in order.

    Metrics are summed over the processes when they are computed. In an exact run, every process gets every update.
    """

    def __init__(self, module: nn.Module, world: World) -> None:
        self._module, self._world = module, world
        self._metrics: dict[str, Any] = {path: each for path, each in module.named_modules() if is_torchmetric(each)}
        self._leaves = [each for each in self._metrics.values() if not isinstance(each, nn.ModuleDict)]
        self._replays = world.exact and world.size > 1 and bool(self._metrics)
        self._batches = 0
        self._appended: dict[str, list[tuple[Place, Any, Any]]] = {}  # by split
        self._updates: list[tuple[Place, Any, Any]] = []
        self._undo = ExitStack()
        self._undo.enter_context(synced_over(self._leaves, world, world.size > 1 and not self._replays))

    def close(self) -> None:
        self._undo.close()

    @contextmanager
    def of_step(self, split: str, index: int | None, is_collected: bool) -> Iterator[None]:
        """Around the step of the micro-batch at `index`. Its split's lists are `is_collected` if a hook reads them."""
        is_shared = self._world.size > 1
        with ExitStack() as stack:
            place = self._batches, index or 0
            if index is None or (is_collected and is_shared):
                stack.enter_context(self._appends_taken(split, None if index is None else place))
            if index is not None and is_collected:
                stack.enter_context(self._sums_warned_of(split))
            if index is None or self._replays:
                stack.enter_context(self._states_restored())
            if index is not None and self._replays:
                stack.enter_context(self._updates_noted(place))
            yield

    @contextmanager
    def _appends_taken(self, split: str, place: Place | None) -> Iterator[None]:
        before = _lists_of(self._module)
        lengths = {path: len(each) for path, each in before.items()}
        yield
        in_dicts = {path: each for path, each in _lists_of(self._module).items() if path[1] is dict}  # keys may be new
        for path, held in (before | in_dicts).items():
            length = lengths.get(path, 0)
            items, held[length:] = held[length:], []
            if items and place:
                self._appended.setdefault(split, []).append((place, path, _packed(items)))

    @contextmanager
    def _sums_warned_of(self, split: str) -> Iterator[None]:
        """What a validation does to a buffer is undone on any number of processes."""

        def stamps() -> dict[str, Any]:
            own = vars(self._module) if self._world.size > 1 else {}
            held = own | (dict(self._module.named_buffers(recurse=False)) if split != "train" else {})
            numbers = {name: each for name, each in held.items() if type(each) in (int, float)}
            return numbers | {
                name: (id(each), version_of(each)) for name, each in held.items() if isinstance(each, Tensor)
            }

        before = stamps()
        yield
        for name in [name for name, stamp in stamps().items() if before.get(name, stamp) != stamp][:1]:
            warn_once(
                f"Steps change the module's {name}, and the epoch's last hook will not see all batches in it. "
                "Use a torchmetric, or append to a list."
            )

    @contextmanager
    def _states_restored(self) -> Iterator[None]:
        states = [
            {
                name: each.clone() if isinstance(each, Tensor) else copy.copy(each)
                for name, each in metric.metric_state.items()
            }
            for metric in self._leaves
        ]
        try:
            yield
        finally:
            for metric, state in zip(self._leaves, states, strict=True):
                forget_result(metric)
                for name, value in state.items():
                    setattr(metric, name, value)

    @contextmanager
    def _updates_noted(self, place: Place) -> Iterator[None]:
        within: list[str] = []  # a collection calls its members, and `forward` calls `update`

        def noting(path: str, method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any, **options: Any) -> Any:
                if not within:
                    self._updates.append((place, path, _packed((arguments, options))))
                within.append(path)
                try:
                    return method(*arguments, **options)
                finally:
                    within.pop()

            return call

        with ExitStack() as stack:
            for (path, metric), name in itertools.product(self._metrics.items(), ("update", "forward")):
                own = vars(metric)
                stack.callback(own.update, {name: own[name]}) if name in own else stack.callback(own.pop, name)
                own[name] = noting(path, getattr(metric, name))
            yield

    def end_batch(self) -> None:
        """Collective."""
        self._batches += 1
        if self._replays:
            updates, self._updates = self._in_order(self._updates), []
            for path, (arguments, options) in updates:
                self._metrics[path].update(*arguments, **options)

    def collect_lists(self, split: str) -> None:
        """Collective."""
        for (name, kind, key), items in self._in_order(self._appended.pop(split, [])):
            held = getattr(self._module, name)
            (held.setdefault(key, []) if kind is dict else held[key] if kind is list else held).extend(items)

    def _in_order(self, entries: list[tuple[Place, Any, Any]]) -> list[tuple[Any, Any]]:
        every = sorted(itertools.chain(*self._world.gather(entries)), key=lambda each: each[0])
        return [(name, moved(value, self._world.device)) for _, name, value in every]


def _lists_of(module: nn.Module) -> dict[tuple[str, type | None, Any], list[Any]]:
    """Its lists, and those within its dicts and lists: each by its attribute, its container's kind and its key."""
    found: dict[tuple[str, type | None, Any], list[Any]] = {}
    for name, value in vars(module).items():
        if type(value) is list:
            found[name, None, None] = value
            if all(type(each) is list for each in value[:1]) and len(value) <= _MOST_SETS:
                found |= {(name, list, number): each for number, each in enumerate(value) if type(each) is list}
        elif type(value) in (dict, defaultdict):
            found |= {(name, dict, key): each for key, each in value.items() if type(each) is list}
    return found


@dataclass
class _Packed:
    """A tensor on its way to the other processes. One that was on the CPU stays there."""

    value: Any
    was_on_host: bool

    def to(self, device: torch.device) -> Any:
        return self.value if self.was_on_host else self.value.to(device)


def _packed(data: Any) -> Any:
    def pack(leaf: Any) -> _Packed:
        is_tensor = isinstance(leaf, Tensor)
        value = leaf.detach().to("cpu", copy=True) if is_tensor else copy.copy(leaf).to("cpu")
        return _Packed(value, is_tensor and leaf.is_cpu)

    return map_leaves(pack, data)
