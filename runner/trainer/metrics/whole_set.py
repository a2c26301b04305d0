"""Metrics such as F1, which are not a mean over samples and so need the whole set."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from runner.data.nested import copied, moved
from runner.distributed.world import World
from runner.runtime.errors import InputError, suggest
from runner.tasks.task import members_of


class WholeSetMetrics:
    """The torchmetrics in `task.metrics`. The task returns a tuple of `update`'s arguments under the metric's name."""

    def __init__(self, task: nn.Module, world: World) -> None:
        self._world = world
        self._metrics = members_of(task).metrics
        self._updated: set[str] = set()
        # A sum of the processes' states would round by their count. So each process is given every update, in order.
        self._shares_updates = world.exact and world.size > 1 and bool(self._metrics)
        self._waiting: list[tuple[int, str, Any]] = []

    def reset(self) -> None:
        self._updated.clear()
        for metric in self._metrics.values():
            metric.reset()

    def update(self, index: int, outputs: dict[str, Any]) -> None:
        """Take the outputs of the micro-batch at `index` in its batch."""
        for name, arguments in outputs.items():
            if isinstance(arguments, tuple):
                if name not in self._metrics:
                    raise InputError(
                        f"The task returned a tuple under {name}, but task.metrics has no torchmetrics metric of "
                        f"that name. {suggest(name, self._metrics)}"
                    )
                self._updated.add(name)
                if self._shares_updates:
                    self._waiting.append((index, name, moved(copied(arguments), "cpu")))
                else:
                    self._metrics[name].update(*arguments)

    def end_batch(self) -> None:
        """Collective."""
        if self._shares_updates:
            gathered, self._waiting = self._world.gather(self._waiting), []
            for _, name, arguments in sorted(itertools.chain(*gathered), key=lambda each: each[0]):
                self._metrics[name].update(*moved(arguments, self._world.device))

    def compute(self) -> dict[str, float]:
        updated = set[str]().union(*self._world.gather(self._updated)) if self._metrics else ()
        values: dict[str, float] = {}
        gathers_states = self._world.size > 1 and not self._shares_updates
        for name, metric in self._metrics.items():
            if name in updated:
                members: list[Any] = list(metric.children()) if isinstance(metric, nn.ModuleDict) else [metric]
                with synced_over(members, self._world, gathers_states):
                    values |= scalars(name, metric.compute())
        return values


@contextmanager
def synced_over(metrics: list[Any], world: World, gathers_states: bool) -> Iterator[None]:
    """Within it, these torchmetrics are computed from all processes' states, or from their own alone."""

    def gather(state: Tensor, group: Any = None) -> list[Tensor]:
        # A process that saw no sample has an empty state of another shape and type, which is left out.
        return [each.to(state.device) for each in world.gather(state.cpu()) if each.numel()] or [state]

    before = [(each.dist_sync_fn, each.distributed_available_fn) for each in metrics]
    for each in metrics:
        each.dist_sync_fn, each.distributed_available_fn = gather, lambda: gathers_states
    try:
        yield
    finally:
        for each, functions in zip(metrics, before, strict=True):
            each.dist_sync_fn, each.distributed_available_fn = functions


def scalars(name: str, value: Any) -> dict[str, float]:
    """A metric's result as numbers by name."""
    if isinstance(value, Mapping):
        return {key: number for part, item in value.items() for key, number in scalars(f"{name}/{part}", item).items()}
    numbers = torch.as_tensor(value).flatten().tolist()
    return {name: numbers[0]} if len(numbers) == 1 else {f"{name}/{index}": each for index, each in enumerate(numbers)}
