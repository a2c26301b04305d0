"""One step: the usual update of all optimizers, or the updates that a task makes itself."""

from typing import Any

from torch.optim import Optimizer

from runner.config.schema import Config
from runner.config.values import step_range
from runner.data.batch import SyncedBatch
from runner.distributed.global_loss import GlobalLoss
from runner.distributed.objective import ALL, Forward, Objective, Stepper
from runner.optim.stepping import GradGuard
from runner.runtime.seeds import Purpose, derive, mix, seed_host_and_device
from runner.tasks.task import members_of
from runner.trainer.metrics.logger import MetricsLogger
from runner.trainer.state import TrainState


class TrainStep:
    """Has the engine make a step's updates, each with its own seed and its optimizer's guard, and logs them."""

    def __init__(self, state: TrainState, config: Config, logger: MetricsLogger, stepper: Stepper | None) -> None:
        self._state = state
        self._logger = logger
        self._seed = config.seed
        self._forward_seed = derive(config.seed, Purpose.FORWARD)
        self.skip_steps = [step_range(steps) for steps in config.train.skip_steps]
        self._stepper = stepper
        train = config.train.model_copy(update={"clip_grad_norm": None}) if stepper else config.train
        self._guards = {
            name: GradGuard(train, config.guard, state.world.device) for name in (ALL, *state.optimizers.by_name)
        }
        members = members_of(state.task)
        self._custom_update = members.update
        self._global_loss = None
        if members.global_loss:
            self._global_loss = GlobalLoss(state.task, members.global_loss, state.engine, state.world)

    def run(self, batch: SyncedBatch) -> None:
        """Train on one batch. Collective."""
        state = self._state
        number = state.progress.step + 1
        state.optimizers.check_groups()
        state.engine.model.freezing.check_unfrozen_have_optimizer()
        if not batch.weight:  # every label is masked
            return
        if any(number in steps for steps in self.skip_steps):
            return
        if self._custom_update:
            state.engine.keep_on_device(batch.local)
            self.seed_between_updates(0)
            self._custom_update(Step(self, batch, number))
        else:
            self.minimize(batch, state.task)
        state.ema.update()

    def minimize(
        self,
        batch: SyncedBatch,
        function: Forward,
        optimizer: str | int | Optimizer | None = None,
        updates_done: int = 0,
    ) -> None:
        """Make one update on the loss that `function` gives, after `updates_done` others in this step. Collective."""
        state = self._state
        name = ALL if optimizer is None else state.optimizers.name_of(optimizer)
        seed = mix(mix(self._forward_seed, state.progress.step), updates_done)
        objective = Objective(function, name, self._guards[name], seed, stepper=self._stepper)
        if self._global_loss:
            objective = self._global_loss.objective(batch, objective)
        terms, decision = state.engine.update(batch, objective)
        if self._global_loss:
            self._global_loss.finish(decision.skipped)
        self._logger.add_update(name, terms, decision)

    def seed_between_updates(self, updates_done: int) -> None:
        """Seed what a task's own `update` draws outside `minimize`, alike on every process."""
        seed = derive(self._seed, Purpose.UPDATE, self._state.progress.step, updates_done)
        seed_host_and_device(seed, self._state.world.device)

    def state_dict(self) -> dict[str, Any]:
        return {name: guard.state_dict() for name, guard in self._guards.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._guards.keys() & state.keys():
            self._guards[name].load_state_dict(state[name])


class Step:
    """What a task's own `update(step)` is given. That method runs on every process, and must do the same on each."""

    def __init__(self, train_step: TrainStep, batch: SyncedBatch, number: int) -> None:
        self.number = number
        """The number of this step, from 1."""
        self._train_step = train_step
        self._batch = batch
        self._updates_done = 0

    def minimize(self, loss: Forward, optimizer: str | int | Optimizer | None = None) -> None:
        """Make one update on this step's batch, with accumulation, mixed precision, clipping and logging.

        Args:
            loss: A function like a task's `forward`. It is called with each micro-batch.
            optimizer: The one to step, or its name or position. Default: all of them.
        """
        self._train_step.minimize(self._batch, loss, optimizer, self._updates_done)
        self._updates_done += 1
        self._train_step.seed_between_updates(self._updates_done)
