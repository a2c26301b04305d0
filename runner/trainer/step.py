"""One step: the usual update of all optimizers, or the updates that a task makes itself."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from runner.config.schema import Config
from runner.config.values import step_range
from runner.data.batch import SyncedBatch
from runner.distributed.global_loss import GlobalLoss
from runner.distributed.strategy import ALL, Forward, Objective, Strategy
from runner.distributed.world import World
from runner.optim.optimizers import Optimizers
from runner.optim.stepping import GradGuard
from runner.runtime.progress import Progress
from runner.runtime.seeds import Purpose, derive, mix, seed_host_and_device
from runner.tasks.task import members_of
from runner.trainer.ema import Ema
from runner.trainer.metrics.logger import MetricsLogger


class Step:
    """What a task's own `update(step)` is given. That method runs on every process, and must do the same on each."""

    def __init__(self, train_step: "TrainStep", batch: SyncedBatch, number: int) -> None:
        self.number = number
        """The number of this step, from 1."""
        self._train_step, self._batch, self._count = train_step, batch, 0

    def minimize(self, loss: Forward, optimizer: str | int | Optimizer | None = None) -> None:
        """Make one update on this step's batch, with accumulation, mixed precision, clipping and logging.

        Args:
            loss: A function like a task's `forward`. It is called with each micro-batch.
            optimizer: The one to step, or its name or position. Default: all of them.
        """
        self._train_step.minimize(self._batch, loss, optimizer, self._count)
        self._count += 1
        self._train_step.seed_between(self._count)


class TrainStep:
    """Makes a step's updates through the strategy, each with its own seed and its optimizer's guard, and logs them."""

    def __init__(
        self,
        task: nn.Module,
        strategy: Strategy,
        optimizers: Optimizers,
        guards: dict[str, GradGuard],
        config: Config,
        world: World,
        progress: Progress,
        logger: MetricsLogger,
        ema: Ema,
    ) -> None:
        self._task, self._strategy, self._optimizers, self._guards = task, strategy, optimizers, guards
        self._device, self._progress, self._logger, self._ema = world.device, progress, logger, ema
        self._seed, self._passed_over = config.seed, [step_range(each) for each in config.train.skip_steps]
        self._own_update = members_of(task).update
        self._global_loss = (loss := members_of(task).global_loss) and GlobalLoss(task, loss, strategy, world)
        self._key = derive(self._seed, Purpose.FORWARD)
        self._gradient_hooks: list[Callable[[Tensor | None], None]] = []

    def __call__(self, batch: SyncedBatch) -> None:
        self._strategy.freezing.check_held()
        # A batch has no weight if every label is masked.
        if not batch.weight or any(self._progress.step + 1 in steps for steps in self._passed_over):
            return
        if self._own_update:
            self._strategy.keep_on_device(batch.local)
            self.seed_between(0)
            self._own_update(Step(self, batch, self._progress.step + 1))
        else:
            self.minimize(batch, self._task)
        self._ema.update()

    def register_gradient_hook(self, hook: Callable[[Tensor | None], None]) -> None:
        """Have `hook` called with the loss scale, if there is one, when an update's gradients are whole."""
        self._gradient_hooks.append(hook)

    def seed_between(self, count: int) -> None:
        """Seed what a task's own update draws after `count` calls of `minimize`, the same on every process."""
        seed_host_and_device(derive(self._seed, Purpose.UPDATE, self._progress.step, count), self._device)

    def minimize(
        self, batch: SyncedBatch, function: Forward, optimizer: str | int | Optimizer | None = None, count: int = 0
    ) -> None:
        """One update, which follows `count` others in this step."""
        name = ALL if optimizer is None else self._optimizers.name_of(optimizer)
        guard = self._guards[name]

        def on_gradients() -> None:
            for hook in self._gradient_hooks:
                hook(guard.loss_scale)

        objective = Objective(function, name, guard, mix(mix(self._key, self._progress.step), count))
        if self._global_loss:
            objective = self._global_loss.objective(batch, objective)
        self._logger.add_update(name, *self._strategy.update(batch, objective, on_gradients))

    def state_dict(self) -> dict[str, Any]:
        return {name: guard.state_dict() for name, guard in self._guards.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._guards.keys() & state.keys():
            self._guards[name].load_state_dict(state[name])
