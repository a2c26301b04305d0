"""Checks what only a running task can show: that its whole state can be saved, and its micro-batches be weighed."""

from contextlib import suppress

import torch
from torch import Tensor

from runner.checkpoint.format import check_storable
from runner.runtime.events import Callback
from runner.trainer.run import Run
from runner.trainer.state import TrainState


class SelfCheck(Callback):
    """It changes no result."""

    def __init__(self, state: TrainState) -> None:
        self._state = state
        self._world = state.world
        self._steps_done = 0  # in this launch

    def before_step(self, run: Run) -> None:
        if self._steps_done < 2:  # the optimizers have no state before the first
            self._check_state(run)
        self._steps_done += 1

    def on_log(self, run: Run) -> None:
        if "train/loss" in run.line:  # the device has just been read
            self._state.engine.check_denominators()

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
