"""Checks what only a running task can show: that its whole state can be saved, and that its loss is a mean."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from runner.checkpoint.format import check_storable
from runner.data.nested import count_samples
from runner.distributed.observer import Observer
from runner.runtime import console
from runner.runtime.events import Callback
from runner.tasks.outputs import is_surely_mean, read_output
from runner.tasks.task import members_of
from runner.trainer.current_batch import CurrentBatch
from runner.trainer.run import Run
from runner.trainer.state import TrainState
from runner.trainer.task_settings import attributes_restored

_SAMPLES = 2  # that the check of the loss repeats
_REPEATS = (1, 2, 4)  # a contrastive loss grows with their logarithm, so two points could not tell it from a sum


class SelfCheck(Callback, Observer):
    """Checks the first two steps of a launch. It changes no result."""

    def __init__(self, state: TrainState, batch: CurrentBatch) -> None:
        self._state = state
        self._world = state.world
        self._batch = batch
        self._steps_done = 0  # in this launch
        self._loss_is_surely_mean: bool | None = None  # going by the graph of this process's first loss

    def before_run(self, run: Run) -> None:
        self._state.engine.observers.append(self)

    def forward_done(self, loss: Tensor) -> None:
        if self._loss_is_surely_mean is None:
            self._loss_is_surely_mean = is_surely_mean(loss)

    def before_step(self, run: Run) -> None:
        if self._steps_done < 2:  # the optimizers have no state before the first
            self._check_state(run)
        if self._steps_done == 1:
            members = members_of(run.task)
            if not members.update and not members.global_loss:
                self._check_loss(run.task)
        self._steps_done += 1

    def _check_state(self, run: Run) -> None:
        """Raise if a checkpoint could not hold the state of the task, an optimizer or any other part. Collective."""
        entries = []
        for key, value in run.task.state_dict(keep_vars=True).items():
            if getattr(value, "layout", torch.strided) == torch.strided:
                entries.append((f"The task's {key}", value))
        for name, optimizer in run.optimizers.items():
            for parameter, state in optimizer.state.items():
                if not isinstance(parameter, Tensor):
                    continue
                for key, value in state.items():
                    entries.append((f"The state {key} of the optimizer {name}", value))
        for name, part in self._state.parts.items():
            with suppress(Exception):  # it may have no state yet
                entries.append((name, part.state_dict()))
        self._world.on_main(lambda: check_storable(entries))

    def _check_loss(self, task: nn.Module) -> None:
        """Warn if the loss grows in proportion when the same samples are repeated. Collective."""
        batch = self._batch.synced
        may_be_sum = False in self._world.gather(self._loss_is_surely_mean)  # None is from a process with no loss yet
        if not may_be_sum or not batch.weight:
            return
        losses: list[float] = []

        def measure(data: Any) -> None:
            with suppress(Exception), attributes_restored(task):  # not every task takes a batch that was cut
                for repeats in _REPEATS:
                    repeated = _repeat_first_samples(data, count_samples(data), repeats)
                    losses.append(float(read_output(task(repeated))["loss"]))

        self._state.engine.dry_run(batch, measure)
        if _grows_like_a_sum(losses):
            console.warn(
                f"The task's loss is a sum over its samples, and not a mean: it is {losses[0]:.4g} for some, and "
                f"{losses[1]:.4g} for those twice over. So the updates grow with the micro-batch size, "
                "which by default follows the process count. Return the mean, as with reduction='mean'."
            )


def _grows_like_a_sum(losses: list[float]) -> bool:
    """Return whether there is a loss for each of `_REPEATS`, and each is about so many times the first."""
    if len(losses) < len(_REPEATS) or losses[0] == 0:
        return False
    for repeats, loss in zip(_REPEATS, losses, strict=False):
        if not math.isclose(loss, repeats * losses[0], rel_tol=0.1):
            return False
    return True


def _repeat_first_samples(data: Any, samples: int, repeats: int) -> Any:
    """Return a micro-batch that holds the first samples of `data`, `repeats` times over.

    `map_leaves` cannot do this, since a list may be either a container or a column with an item for each sample.
    """
    if isinstance(data, Tensor):
        if data.ndim > 0 and len(data) == samples:
            return torch.cat([data[:_SAMPLES]] * repeats)
        return data.clone()
    if isinstance(data, Mapping):
        return {key: _repeat_first_samples(item, samples, repeats) for key, item in data.items()}
    if isinstance(data, list | tuple):
        is_column = len(data) == samples and not any(isinstance(item, Tensor) for item in data)
        if is_column:
            return data[:_SAMPLES] * repeats
        items = [_repeat_first_samples(item, samples, repeats) for item in data]
        if hasattr(data, "_fields"):  # a named tuple
            return type(data)(*items)
        return items
    return data
