"""What a LightningModule's steps leave in its lists and torchmetrics, as one process would have left it."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from runner.data.nested import map_leaves, moved
from runner.distributed.world import World
from runner.tasks.lightning.lightning_internals import forget_result
from runner.tasks.lightning.stand_in import warn_once
from runner.tasks.task import is_torchmetric
from runner.trainer.metrics.whole_set import synced_over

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
        self._appended: dict[str, list[tuple[Place, str, Any]]] = {}  # by split
        self._updates: list[tuple[Place, str, Any]] = []
        self._undo = ExitStack()
        self._undo.enter_context(synced_over(self._leaves, world, world.size > 1 and not self._replays))

    def close(self) -> None:
        self._undo.close()

    @contextmanager
    def of_step(self, split: str, index: int | None, is_collected: bool) -> Iterator[None]:
        """Around the step of the micro-batch at `index`. Its split's lists are `is_collected` if a hook reads them."""
        if index is not None and self._world.size == 1:
            yield
            return
        before, place = dict(vars(self._module)), (self._batches, index or 0)
        lists = {name: len(each) for name, each in before.items() if type(each) is list}
        with ExitStack() as stack:
            if index is None or self._replays:
                stack.enter_context(self._states_restored())
            if index is not None and self._replays:
                stack.enter_context(self._updates_noted(place))
            yield
        for name, length in lists.items() if index is None or is_collected else ():
            items, before[name][length:] = before[name][length:], []
            if items and index is not None:
                self._appended.setdefault(split, []).append((place, name, _on_host(items)))
        for name, value in before.items() if is_collected and index is not None else ():
            if type(value) in (int, float) and vars(self._module).get(name) is not value:
                warn_once(
                    f"Steps change the module's {name}, which sees only one process's batches. Use a torchmetric."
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
                    self._updates.append((place, path, _on_host((arguments, options))))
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
        for name, items in self._in_order(self._appended.pop(split, [])):
            getattr(self._module, name).extend(items)

    def _in_order(self, entries: list[tuple[Place, str, Any]]) -> list[tuple[str, Any]]:
        every = sorted(itertools.chain(*self._world.gather(entries)), key=lambda each: each[0])
        return [(name, moved(value, self._world.device)) for _, name, value in every]


def _on_host(data: Any) -> Any:
    return map_leaves(
        lambda each: each.detach().to("cpu", copy=True) if isinstance(each, Tensor) else each.to("cpu"), data
    )
