"""What forward calls do besides giving a loss, where that would make the result follow the layout or the resumes."""

from typing import Any

import torch
from torch import Tensor, nn

from runner.distributed.engine import Engine
from runner.distributed.observer import Observer
from runner.distributed.world import World
from runner.runtime import console
from runner.runtime.errors import InputError
from runner.runtime.events import Callback
from runner.runtime.torch_internals import foreach_norm
from runner.tasks.task import is_torchmetric, members_of
from runner.trainer.run import Run

_Norms = dict[tuple[str, torch.dtype], float]  # by name and type, since unfreezing a 16-bit weight changes its norm
_SET_UP = "If a layer sets itself up from its first batch, call the model once when you build the task."


class ForwardEffects(Callback, Observer):
    """Watches a launch's first updates for counters and changed weights, and later ones now and then.

    Args:
        every: The steps between log lines, at which the device is read anyway.
    """

    def __init__(self, engine: Engine, world: World, every: int) -> None:
        self._engine = engine
        self._world = world
        self._every = every
        self._watches_buffers = world.size > 1 or world.exact
        self._steps = 0  # of this launch
        self._numbers: dict[str, float] | None = None  # before the update that is under way
        self._increments: list[dict[str, float]] = []
        self._norms: _Norms | None = None  # of the weights, before an update that is watched
        self._changed_weights: list[str] = []
        self._warned_of_buffers = self._warned_of_lost_changes = False

    def before_run(self, run: Run) -> None:
        self._watch_next_update(run)
        self._engine.observers.append(self)

    def after_step(self, run: Run) -> None:
        self._steps += 1
        self._norms = None  # a step that is passed over has not used them
        if self._watches_buffers and self._is_due(run, 0):
            self._check_buffers()
        if self._steps == 1 or self._is_due(run, 1):  # a constraint on the weights may only bind later
            self._watch_next_update(run)

    def after_run(self, run: Run) -> None:
        if self._watches_buffers:
            self._check_buffers()

    def _is_due(self, run: Run, ahead: int) -> bool:
        """Whether to look at the step that is so far `ahead`: one with a log line, and ever more seldom."""
        lines = (self._steps + ahead) // self._every
        return (run.step + ahead) % self._every == 0 and not lines & (lines - 1)

    def _watch_next_update(self, run: Run) -> None:
        def once(run: Run) -> None:
            watcher.remove()
            self._before_update(run)

        # Added now, it follows the user's handlers, whose changes are the same on any layout.
        watcher = run.on("before_step", once, is_builtin=True)

    def _before_update(self, run: Run) -> None:
        if self._steps < 2:
            self._numbers = _numbers_of(run.task)
        if self._engine.sharding.shards_weights:
            self._engine.sharding.lost_changes = None if self._warned_of_lost_changes else set()
        elif (self._world.exact or (self._world.size > 1 and self._steps < 2)) and not members_of(run.task).update:
            self._norms = _norms_of(run.task)

    def gradients_ready(self, loss_scale: Tensor | None) -> None:
        task = self._engine.model.task
        if self._numbers is not None:
            before, self._numbers = self._numbers, None
            self._increments.append({key: now - before[key] for key, now in _numbers_of(task).items() if key in before})
            self._check_counters()
        if self._norms is not None:
            before_norms, self._norms = self._norms, None
            self._check_weights(before_norms, task)
        if self._engine.sharding.lost_changes is not None:
            lost, self._engine.sharding.lost_changes = self._engine.sharding.lost_changes, None
            self._check_lost_changes(lost)
        for name in self._changed_weights:
            weight = task.get_parameter(name).detach()
            weight.copy_(self._world.from_rank_zero(weight))

    def _check_counters(self) -> None:
        first, second = self._increments[0], self._increments[1:]
        if second and (names := [key for key, increment in second[0].items() if 0 != increment == first.get(key)]):
            console.warn(
                f"Forward calls count up the task's {names[0]}, which no checkpoint holds. If the loss depends on it, "
                "the result follows the resumes and the process count. Set it from run.step in before_step instead."
            )

    def _check_weights(self, before: _Norms, task: nn.Module) -> None:
        gathered = self._world.gather({key: now for key, now in _norms_of(task).items() if before.get(key, now) != now})
        if not (changed := sorted({name for own in gathered for name, _ in own})):
            return
        if self._world.exact:
            raise _inexact(changed[0])
        if not self._steps:
            self._changed_weights = changed
            if any(own != gathered[0] for own in gathered):
                kept = "Rank zero's value is kept, but this step's gradient follows the process count."
                console.warn(f"A forward call changed the parameter {changed[0]}. {kept} {_SET_UP}")
        elif frozen := [name for name in changed if not task.get_parameter(name).requires_grad]:
            console.warn(
                f"Forward calls change the frozen parameter {frozen[0]}, as they do a momentum teacher's. That happens "
                "once for each of a process's micro-batches, so it follows the process count. Change it in after_step."
            )

    def _check_lost_changes(self, own: set[str]) -> None:
        if not (names := sorted(set.union(*self._world.gather(own)))):
            return
        if self._world.exact:
            raise _inexact(names[0])
        self._warned_of_lost_changes = True
        console.warn(
            f"A forward call or a handler changed only a gathered copy of the parameter {names[0]}. So the change is "
            f"lost, and this is not the model that one process trains. {_SET_UP} Else use train.strategy=zero2 or ddp."
        )

    def _check_buffers(self) -> None:
        if (names := self._engine.model.buffers.following_process_count()) and not self._warned_of_buffers:
            self._warned_of_buffers = True
            outcome = (
                "Under train.exact, only what a batch's first micro-batch does to it is kept. To count them all, "
                "change it in after_step."
                if self._world.exact
                else "Rank zero's value is kept, which has seen only that process's micro-batches. So the result "
                "follows the process count. To avoid that, change it in after_step, or keep the process count."
            )
            more = f" and {len(names) - 1} more" * (len(names) > 1)
            console.warn(f"Forward calls change the buffer {names[0]}{more}. {outcome}")


def _inexact(name: str) -> InputError:
    return InputError(
        f"A forward call changed the parameter {name}, which the micro-batches on other processes cannot see. "
        f"{_SET_UP} Else change it in after_step, or turn train.exact off."
    )


def _norms_of(task: nn.Module) -> _Norms:
    """Those of the task's weights, which this process holds whole."""
    weights = {
        (name, each.dtype): each.detach()
        for name, each in task.named_parameters()
        if each.layout == torch.strided and (each.is_complex() or (each.is_floating_point() and each.itemsize > 1))
    }
    norms = torch.stack(foreach_norm(list(weights.values()))).nan_to_num().tolist() if weights else []
    return dict(zip(weights, norms, strict=True))


def _numbers_of(task: nn.Module) -> dict[str, float]:
    """The plain numbers on a task's modules, unless a module saves such state itself or is a metric."""

    def saves_them(module: Any) -> bool:
        return type(module).get_extra_state is not nn.Module.get_extra_state

    return {
        f"{path}.{key}".lstrip("."): value
        for path, module in ([] if saves_them(task) else task.named_modules())
        if not (saves_them(module) or is_torchmetric(module))
        for key, value in vars(module).items()
        if type(value) in (int, float) and not key.startswith("ds_")  # DeepSpeed's own
    }
