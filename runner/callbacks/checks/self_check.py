"""What only a running task can show: whether its whole state can be saved, and whether its loss is a mean."""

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

_SAMPLES = 2
_REPEATS = (1, 2, 4)  # a contrastive loss grows with their logarithm, so two points could not tell it from a sum


class SelfCheck(Callback, Observer):
    """Checks the first two steps of a launch. It changes no result."""

    def __init__(self, state: TrainState, batch: CurrentBatch) -> None:
        self._state = state
        self._world = state.world
        self._batch = batch
        self._steps = 0  # of this launch
        self._loss_is_surely_mean: bool | None = None  # going by the graph of this process's first loss

    def before_run(self, run: Run) -> None:
        self._state.engine.observers.append(self)

    def forward_done(self, loss: Tensor) -> None:
        if self._loss_is_surely_mean is None:
            self._loss_is_surely_mean = is_surely_mean(loss)

    def before_step(self, run: Run) -> None:
        if self._steps < 2:  # the optimizers have no state before the first
            self._check_state(run)
        if self._steps == 1 and not (members_of(run.task).update or members_of(run.task).global_loss):
            self._check_loss(run.task)
        self._steps += 1

    def _check_state(self, run: Run) -> None:
        entries = [(f"The task's {key}", value) for key, value in run.task.state_dict(keep_vars=True).items()]
        entries = [(name, value) for name, value in entries if getattr(value, "layout", torch.strided) == torch.strided]
        for name, optimizer in run.optimizers.items():
            pieces = (
                piece for key, state in optimizer.state.items() if isinstance(key, Tensor) for piece in state.items()
            )
            entries += [(f"The state {key} of the optimizer {name}", value) for key, value in pieces]
        for name, part in self._state.parts.items():
            with suppress(Exception):  # it may have no state yet
                entries.append((name, part.state_dict()))
        self._world.on_main(lambda: check_storable(entries))

    def _check_loss(self, task: nn.Module) -> None:
        batch, losses = self._batch.synced, list[float]()
        if False not in self._world.gather(self._loss_is_surely_mean) or not batch.weight:
            return

        def measure(data: Any) -> None:
            with suppress(Exception), attributes_restored(task):  # not every task takes a batch that was cut
                for repeats in _REPEATS:
                    losses.append(float(read_output(task(_repeated(data, count_samples(data), repeats)))["loss"]))

        self._state.engine.dry_run(batch, measure)
        grows = [math.isclose(loss, n * losses[0], rel_tol=0.1) for n, loss in zip(_REPEATS, losses, strict=False)]
        if sum(grows) == len(_REPEATS) and losses[0]:
            console.warn(
                f"The task's loss is a sum over its samples, and not a mean: it is {losses[0]:.4g} for some, and "
                f"{losses[1]:.4g} for those twice over. So the updates grow with the micro-batch size, "
                "which by default follows the process count. Return the mean, as with reduction='mean'."
            )


def _repeated(data: Any, samples: int, repeats: int) -> Any:
    """A micro-batch of the first samples of `data`, several times over."""
    if isinstance(data, Tensor):
        return torch.cat([data[:_SAMPLES]] * repeats) if data.ndim and len(data) == samples else data.clone()
    if isinstance(data, Mapping):
        return {key: _repeated(item, samples, repeats) for key, item in data.items()}
    if isinstance(data, list | tuple):
        if len(data) == samples and not any(isinstance(item, Tensor) for item in data):
            return data[:_SAMPLES] * repeats
        items = [_repeated(item, samples, repeats) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else items
    return data
