"""Putting together what a LightningModule has logged on all processes, at the end of a step or an epoch."""

from typing import Any

import torch

from runner.distributed.world import World
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.logs import UNLOGGED, Reduced, add_reduced
from runner.trainer.metrics.means import Means, pooled, read_terms
from runner.trainer.metrics.whole_set import scalars


def as_plain(totals: dict[str, Reduced]) -> dict[str, tuple[str, Any]]:
    """Return totals as numbers, for another process or a checkpoint."""
    return {name: (how, value.tolist()) for name, (how, value) in totals.items()}


def merged(parts: list[dict[str, tuple[str, Any]]]) -> dict[str, Reduced]:
    """Return the totals of what `as_plain` has given."""
    totals: dict[str, Reduced] = {}
    for part in parts:
        for name, (how, value) in part.items():
            add_reduced(totals, name, how, torch.tensor(value, dtype=torch.float64))
    return totals


class Totals:
    """Its methods are collective, and leave their results in the host's logs."""

    def __init__(self, host: Host, world: World) -> None:
        self._module = host.module
        self._logs = host.logs
        self._world = world
        self._computed: dict[str, list[Any]] = {}  # by split: the torchmetrics that are yet to be reset

    def of_step(self) -> None:
        """Log the latest training step's values whose `reduce_fx` is no mean."""
        self._log(self._logs.of_step)

    def read_step_means(self) -> None:
        """Show the latest training step's means, as Lightning shows each name's last value."""
        logs = self._logs
        (terms,) = pooled([read_terms(logs.step_means)], self._world)
        means = Means()
        means.add(terms)
        logs.as_in_lightning.update(means.values())

    def watched(self, name: str) -> float | None:
        """Return Lightning's value of a name that training steps log, or None if that is the run's own."""
        logs = self._logs
        if not any(self._world.gather(name in logs.epoch_names)):
            self.read_step_means()
            return logs.as_in_lightning.get(name)
        total = merged(self._world.gather(as_plain(logs.of_epoch.get("train", {})))).get(UNLOGGED + name)
        return total.result() if total else None

    def of_epoch(self, split: str) -> None:
        """Log what a split's steps have added up, and the results of their torchmetrics."""
        logs = self._logs
        if split == "train":
            logs.epoch_names = set.union(*self._world.gather(logs.epoch_names))
            for name in logs.epoch_names:
                logs.as_in_lightning.pop(name, None)
        self._log(logs.of_epoch.pop(split, {}))
        self._compute_metrics(split)

    def end_epoch(self, split: str) -> None:
        """Log the torchmetrics that the epoch's last hooks have logged, and reset all that were, as Lightning does."""
        self._compute_metrics(split)
        for metric in self._computed.pop(split):
            metric.reset()

    def _log(self, own: dict[str, Reduced]) -> None:
        for name, total in merged(self._world.gather(as_plain(own))).items():
            if name.startswith(UNLOGGED):
                self._logs.as_in_lightning[name.removeprefix(UNLOGGED)] = total.result()
            else:
                self._logs.logged[name] = total.result()

    def _compute_metrics(self, split: str) -> None:
        noted: dict[str, tuple[str, bool]] = {}  # by name: the metric's path in the module, and whether to log it
        for noted_by_rank in self._world.gather(self._logs.torchmetrics.pop(split, {})):
            noted.update(noted_by_rank)
        computed = self._computed.setdefault(split, [])
        for name, (path, is_logged) in noted.items():
            metric = self._module.get_submodule(path)
            computed.append(metric)
            if is_logged:
                self._logs.logged.update(scalars(f"{split}/{name}", metric.compute()))
