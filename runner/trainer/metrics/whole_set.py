"""Metrics such as F1, which are not a mean over samples and so need the whole set."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.data.nested import copied, moved
from runner.distributed.world import World
from runner.runtime.errors import InputError, suggest
from runner.tasks.task import members_of


class _MetricCall(NamedTuple):
    """A call of a metric's `update` that all processes will make at the end of the batch."""

    micro_batch_index: int
    name: str
    arguments: Any


class WholeSetMetrics:
    """Updates and computes the torchmetrics in `task.metrics`.

    The task returns a tuple of `update`'s arguments under the metric's name.
    """

    def __init__(self, task: nn.Module, world: World) -> None:
        self._world = world
        self._metrics = members_of(task).metrics
        self._updated: set[str] = set()  # the metrics that this process has had arguments for
        # A sum of the processes' states would round by their count. So each process is given every update, in order.
        self._shares_updates = world.exact and world.size > 1 and bool(self._metrics)
        self._waiting: list[_MetricCall] = []

    def reset(self) -> None:
        """Forget all updates."""
        self._updated.clear()
        for metric in self._metrics.values():
            metric.reset()

    def update(self, index: int, outputs: dict[str, Any]) -> None:
        """Take the outputs of the micro-batch at `index` in its batch."""
        for name, arguments in outputs.items():
            if not isinstance(arguments, tuple) or not self._world.leads_team:
                continue
            if name not in self._metrics:
                raise InputError(
                    f"The task returned a tuple under {name}, but task.metrics has no torchmetrics metric of "
                    f"that name. {suggest(name, self._metrics)}"
                )
            self._updated.add(name)
            if self._shares_updates:
                self._waiting.append(_MetricCall(index, name, moved(copied(arguments), "cpu")))
            else:
                self._metrics[name].update(*arguments)

    def end_batch(self) -> None:
        """In an exact run, make all processes' updates of this batch, in the micro-batches' order. Collective."""
        if not self._shares_updates:
            return
        calls_by_rank = self._world.gather(self._waiting)
        self._waiting = []
        for call in sorted(itertools.chain(*calls_by_rank), key=lambda call: call.micro_batch_index):
            self._metrics[call.name].update(*moved(call.arguments, self._world.device))

    def compute(self) -> dict[str, float]:
        """Return the results of the metrics that any process has updated, over all processes' samples. Collective."""
        if not self._metrics:
            return {}
        updated: set[str] = set()
        for names in self._world.gather(self._updated):
            updated |= names

        values: dict[str, float] = {}
        gathers_states = self._world.size > 1 and not self._shares_updates
        for name, metric in self._metrics.items():
            if name not in updated:
                continue
            members: list[Any] = [metric]
            if isinstance(metric, nn.ModuleDict):  # a MetricCollection
                members = list(metric.children())
            with synced_over(members, self._world, gathers_states):
                values |= scalars(name, metric.compute())
        return values


@contextmanager
def synced_over(metrics: list[Any], world: World, gathers_states: bool) -> Iterator[None]:
    """Have these torchmetrics computed, in a `with` block, from all processes' states or from this one's alone."""

    def gather(state: Tensor, group: Any = None) -> list[Tensor]:
        # A process that saw no sample has an empty state of another shape and type, which is left out.
        states = [gathered.to(state.device) for gathered in world.gather(state.cpu()) if gathered.numel()]
        return states or [state]

    earlier = [(metric.dist_sync_fn, metric.distributed_available_fn) for metric in metrics]
    for metric in metrics:
        metric.dist_sync_fn = gather
        metric.distributed_available_fn = lambda: gathers_states
    try:
        yield
    finally:
        for metric, (sync_function, available_function) in zip(metrics, earlier, strict=True):
            metric.dist_sync_fn = sync_function
            metric.distributed_available_fn = available_function


def scalars(name: str, value: Any) -> dict[str, float]:
    """Return a metric's result as numbers by name. A dict's keys and a vector's indices follow `name` and a slash."""
    if isinstance(value, Mapping):
        by_name: dict[str, float] = {}
        for key, item in value.items():
            by_name |= scalars(f"{name}/{key}", item)
        return by_name
    numbers = torch.as_tensor(value).flatten().tolist()
    if len(numbers) == 1:
        return {name: numbers[0]}
    return {f"{name}/{index}": number for index, number in enumerate(numbers)}
