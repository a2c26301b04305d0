"""Finds side effects of forward calls that would make the result depend on the process count or on resumes."""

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
_SET_UP_ADVICE = "If a layer sets itself up from its first batch, call the model once when you build the task."


class ForwardEffects(Callback, Observer):
    """Reports forward calls that count up a plain attribute, change a weight, or change a buffer.

    It watches a launch's first two updates, and later ones ever more seldom. Watching an update means noting the task's
    numbers and the weights' norms before it, and comparing them when the gradients are ready.

    Args:
        every: The steps between log lines, at which the device is read anyway.
    """

    def __init__(self, engine: Engine, world: World, every: int) -> None:
        self._engine = engine
        self._world = world
        self._every = every
        self._watches_buffers = world.size > 1 or world.exact
        self._steps_done = 0  # in this launch
        self._numbers_before: dict[str, float] | None = None  # None unless they are being watched
        self._norms_before: _Norms | None = None  # likewise
        self._increments: list[dict[str, float]] = []  # of the task's numbers, in each watched update
        self._weights_to_broadcast: list[str] = []  # those that the launch's first forward calls changed
        self._warned_of_buffers = False
        self._warned_of_lost_changes = False

    def before_run(self, run: Run) -> None:
        self._watch_next_update(run)
        self._engine.observers.append(self)

    def after_step(self, run: Run) -> None:
        self._steps_done += 1
        self._norms_before = None  # a step that is passed over has not used them
        if self._watches_buffers and self._is_due(run, steps_ahead=0):
            self._check_buffers()
        if self._steps_done == 1 or self._is_due(run, steps_ahead=1):  # a constraint on the weights may only bind later
            self._watch_next_update(run)

    def after_run(self, run: Run) -> None:
        if self._watches_buffers:
            self._check_buffers()

    def gradients_ready(self, loss_scale: Tensor | None) -> None:
        task = self._engine.model.task
        self._check_counters(task)
        self._check_weights(task)
        self._check_lost_changes()
        for name in self._weights_to_broadcast:
            weight = task.get_parameter(name).detach()
            weight.copy_(self._world.from_rank_zero(weight))

    # When to look

    def _is_due(self, run: Run, steps_ahead: int) -> bool:
        """Return whether the step `steps_ahead` from the last one is this launch's 1st, 2nd, 4th, 8th... logged one."""
        is_logged = (run.step + steps_ahead) % self._every == 0
        intervals = (self._steps_done + steps_ahead) // self._every  # 0 if the launch began between two log lines
        return is_logged and intervals.bit_count() <= 1

    def _watch_next_update(self, run: Run) -> None:
        def note_once(run: Run) -> None:
            handler.remove()
            self._note_state(run.task)

        # Added this late, it follows the user's handlers, whose changes are the same on any layout.
        handler = run.on("before_step", note_once, is_builtin=True)

    def _note_state(self, task: nn.Module) -> None:
        """Note what `gradients_ready` is to compare with."""
        is_early = self._steps_done < 2
        if is_early:
            self._numbers_before = _plain_numbers(task)

        sharding = self._engine.sharding
        if sharding.shards_weights:
            sharding.lost_changes = None if self._warned_of_lost_changes else set()
            return
        watches_weights = self._world.exact or (self._world.size > 1 and is_early)
        if watches_weights and not members_of(task).update:
            self._norms_before = _weight_norms(task)

    # The checks

    def _check_counters(self, task: nn.Module) -> None:
        """Warn of a number on the task that grew by the same amount in both of the launch's first updates."""
        before = self._numbers_before
        if before is None:
            return
        self._numbers_before = None
        after = _plain_numbers(task)
        self._increments.append({name: after[name] - before[name] for name in after if name in before})
        if len(self._increments) < 2:
            return

        first, second = self._increments[:2]
        counters = [name for name, increment in second.items() if increment != 0 and increment == first.get(name)]
        if counters:
            console.warn(
                f"Forward calls count up the task's {counters[0]}, which no checkpoint holds. "
                "If the loss depends on it, the result follows the resumes and the process count. "
                "Set it from run.step in before_step instead."
            )

    def _check_weights(self, task: nn.Module) -> None:
        """Report weights that this update's forward calls changed on any process. Collective."""
        before = self._norms_before
        if before is None:
            return
        self._norms_before = None
        new_norms = {key: norm for key, norm in _weight_norms(task).items() if key in before and norm != before[key]}
        new_norms_by_rank = self._world.gather(new_norms)
        changed = sorted({name for norms in new_norms_by_rank for name, _ in norms})
        if not changed:
            return
        if self._world.exact:
            raise _changed_weight_error(changed[0])

        if self._steps_done == 0:
            self._weights_to_broadcast = changed
            if any(norms != new_norms_by_rank[0] for norms in new_norms_by_rank):
                console.warn(
                    f"A forward call changed the parameter {changed[0]}. Rank zero's value is kept, but this step's "
                    f"gradient follows the process count. {_SET_UP_ADVICE}"
                )
            return

        frozen = [name for name in changed if not task.get_parameter(name).requires_grad]
        if frozen:
            console.warn(
                f"Forward calls change the frozen parameter {frozen[0]}, as they do a momentum teacher's. That happens "
                "once for each of a process's micro-batches, so it follows the process count. Change it in after_step."
            )

    def _check_lost_changes(self) -> None:
        """Report sharded weights of which any process changed only a gathered copy. Collective."""
        sharding = self._engine.sharding
        lost_here = sharding.lost_changes
        if lost_here is None:
            return
        sharding.lost_changes = None
        names = sorted(set.union(*self._world.gather(lost_here)))
        if not names:
            return
        if self._world.exact:
            raise _changed_weight_error(names[0])
        self._warned_of_lost_changes = True
        console.warn(
            f"A forward call or a handler changed only a gathered copy of the parameter {names[0]}. So the change is "
            f"lost, and this is not the model that one process trains. {_SET_UP_ADVICE} "
            "Else use train.strategy=zero2 or ddp."
        )

    def _check_buffers(self) -> None:
        """Warn once of buffers that forward calls change."""
        names = self._engine.model.buffers.following_process_count()
        if not names or self._warned_of_buffers:
            return
        self._warned_of_buffers = True
        listed = names[0]
        if len(names) > 1:
            listed += f" and {len(names) - 1} more"
        if self._world.exact:
            outcome = (
                "Under train.exact, only what a batch's first micro-batch does to it is kept. To count them all, "
                "change it in after_step."
            )
        else:
            outcome = (
                "Rank zero's value is kept, which has seen only that process's micro-batches. So the result "
                "follows the process count. To avoid that, change it in after_step, or keep the process count."
            )
        console.warn(f"Forward calls change the buffer {listed}. {outcome}")


def _changed_weight_error(name: str) -> InputError:
    return InputError(
        f"A forward call changed the parameter {name}, which the micro-batches on other processes cannot see. "
        f"{_SET_UP_ADVICE} Else change it in after_step, or turn train.exact off."
    )


def _weight_norms(task: nn.Module) -> _Norms:
    """Return the norms of the task's weights. This process must hold them whole."""
    weights = {}
    for name, parameter in task.named_parameters():
        has_norm = parameter.is_complex() or (parameter.is_floating_point() and parameter.itemsize > 1)
        if parameter.layout == torch.strided and has_norm:
            weights[name, parameter.dtype] = parameter.detach()
    if not weights:
        return {}
    norms = torch.stack(foreach_norm(list(weights.values())))
    return dict(zip(weights, norms.nan_to_num().tolist(), strict=True))


def _plain_numbers(task: nn.Module) -> dict[str, float]:
    """Return the int and float attributes of a task's modules, unless a module saves such state or is a metric."""
    if _saves_extra_state(task):
        return {}
    numbers = {}
    for path, module in task.named_modules():
        if _saves_extra_state(module) or is_torchmetric(module):
            continue
        for attribute, value in vars(module).items():
            is_deepspeeds = attribute.startswith("ds_")
            if type(value) in (int, float) and not is_deepspeeds:
                name = f"{path}.{attribute}" if path else attribute
                numbers[name] = value
    return numbers


def _saves_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state
