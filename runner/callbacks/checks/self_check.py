"""Checks what only a running task can show, such as that its whole state can be saved."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from runner.checkpoint.format import check_storable
from runner.runtime.attributes import content_of
from runner.runtime.errors import InputError
from runner.runtime.events import Callback
from runner.trainer.run import Run
from runner.trainer.state import TrainState

_STEPS_TO_LOOK_AT_FROZEN = (0, 2, 20, 200)  # of a launch


class SelfCheck(Callback):
    """It changes no result."""

    def __init__(self, state: TrainState) -> None:
        self._state = state
        self._world = state.world
        self._steps_done = 0  # in this launch
        self._frozen_contents: dict[str, Any] = {}  # of the parts that are in eval mode without having asked for it

    def before_step(self, run: Run) -> None:
        if self._steps_done < 2:  # the optimizers have no state before the first
            self._check_state(run)
        if self._steps_done in _STEPS_TO_LOOK_AT_FROZEN and self._state.modes.assumed:
            self._check_frozen_parts(run.task)
        self._steps_done += 1

    def on_log(self, run: Run) -> None:
        if "train/loss" in run.line:  # the device has just been read
            self._state.engine.check_denominators()

    def _check_frozen_parts(self, task: nn.Module) -> None:
        """Raise if the weights change in a part whose BatchNorm is in eval mode because it is frozen. Collective."""
        moving = []
        for name in self._state.modes.assumed:
            part = task.get_submodule(name)
            if part.training or any(parameter.requires_grad for parameter in part.parameters()):
                continue
            content = content_of(self._state.engine.sharding.local(next(part.parameters())))
            if self._frozen_contents.setdefault(name, content) != content:
                moving.append(name)
        names = sorted(name for of_rank in self._world.gather(moving) for name in of_rank)
        if names:
            raise InputError(
                f"The task's {names[0]} is frozen, and so in eval mode, but its weights change as a momentum teacher's "
                f"do. Say how its BatchNorm is to work: call {names[0]}.train() in before_run, as a plain loop has it, "
                f"or {names[0]}.eval() when you build the task."
            )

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
