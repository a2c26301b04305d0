"""A LightningModule's part in an update: the hooks around the optimizer's step, or manual optimization."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from runner.config.strategies import traits_of
from runner.distributed.engine import Engine
from runner.distributed.gradients.manual import ManualSum
from runner.distributed.objective import Stepper
from runner.distributed.world import World
from runner.optim.optimizers import settings_of
from runner.tasks.lightning import lightning_internals
from runner.tasks.lightning.host import Host
from runner.tasks.lightning.names import OPTIMIZER_HOOKS
from runner.tasks.lightning.situation import Link


def steps_by_hooks(host: Host) -> bool:
    """Return whether automatic optimization has to go Lightning's way, since hooks or clipping by value need that."""
    clips_by_value = host.trainer.gradient_clip_algorithm == "value" and bool(host.trainer.gradient_clip_val)
    return host.module.automatic_optimization and (clips_by_value or host.has(*OPTIMIZER_HOOKS))


class Updates(Link):
    """Does for the shown Trainer's strategy what needs the run."""

    def __init__(self, host: Host, engine: Engine, world: World) -> None:
        self._host = host
        self._engine = engine
        self._world = world
        self._manual = engine.gradients if isinstance(engine.gradients, ManualSum) else None
        self.stepper: Stepper | None = self._step_by_hooks if steps_by_hooks(host) else None
        if self._manual:
            host.situation.optimizer_steps = 0
            for optimizer in lightning_internals.wrapped_optimizers(host.trainer.strategy):
                lightning_internals.call_after_steps(optimizer, self._count_step)

    def gather(self, value: Any) -> list[Any]:
        return self._world.gather(value)

    def weights(self, module: nn.Module) -> dict[str, Any]:
        if not self._engine.sharding.shards_weights:
            return module.state_dict()
        entries = self._engine.sharding.gather_state_dict()
        whole = {name.removeprefix("model."): copy.deepcopy(value) for name, value in entries}
        tied = {id(value): name for name, value in module.state_dict(keep_vars=True).items() if name in whole}
        return {name: whole[tied.get(id(value), name)] for name, value in module.state_dict(keep_vars=True).items()}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {} if traits_of(self._host.situation.config.train.strategy).shards_optimizer else optimizer.state_dict()

    # Automatic optimization

    def _step_by_hooks(self, optimizers: Sequence[Optimizer], closure: Callable[[], Tensor]) -> None:
        """Have each optimizer stepped as Lightning does it. All of them share the first evaluation of the batch."""
        host = self._host
        situation = host.situation
        wrapped = lightning_internals.wrapped_optimizers(host.trainer.strategy)
        latest: list[Tensor] = []

        def evaluate() -> Tensor:
            for optimizer in optimizers:
                host.fire("on_before_zero_grad", optimizer)
                host.fire("optimizer_zero_grad", situation.epoch, situation.batch_number, optimizer)
            latest[:] = [closure()]
            host.fire("on_after_backward")
            return latest[0]

        for optimizer in wrapped:
            own_closure = evaluate if not latest else lambda: latest[0]
            if host.has("optimizer_step"):
                host.fire("optimizer_step", situation.epoch, situation.batch_number, optimizer, own_closure)
            else:
                optimizer.step(closure=own_closure)

    def _clip(self, optimizer: Optimizer) -> None:
        module = self._host.module
        trainer = self._host.trainer
        clip = module.clip_gradients
        if self._host.has("configure_gradient_clipping"):
            clip = module.configure_gradient_clipping
        clip(optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm)

    # Either kind

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], **options: Any) -> Any:
        manual = self._manual

        def with_hooks() -> Any:
            loss = closure()
            self._host.fire("on_before_optimizer_step", optimizer)
            if manual is None:
                self._clip(optimizer)
            return loss

        if manual is None:
            return optimizer.step(closure=with_hooks, **options)
        if self._is_tried_out:
            return closure()
        has_gradients = lightning_internals.is_empty_closure(closure) and manual.is_live
        return manual.run_step(optimizer, lambda: optimizer.step(closure=with_hooks, **options), has_gradients)

    # Manual optimization

    @property
    def _is_tried_out(self) -> bool:
        """Whether a step is under way that must change nothing."""
        return self._manual is not None and self._host.situation.is_in_step and not self._manual.is_live

    def backward(self, loss: Tensor, *arguments: Any, **options: Any) -> None:
        host = self._host
        host.backward_losses.append(loss.detach())
        if self._is_tried_out:
            return
        if self._manual is None or not self._manual.is_live:
            super().backward(loss)
            return
        host.fire("on_before_backward", loss)
        self._manual.run_backward(loss, *arguments, **options)
        host.fire("on_after_backward")

    def _count_step(self) -> None:
        situation = self._host.situation
        if not self._is_tried_out:
            situation.optimizer_steps = situation.global_step + 1

    @contextmanager
    def around_training_step(self) -> Iterator[None]:
        """Undo what a step that is only tried out does to the gradients, the rates and the schedulers."""
        if not self._is_tried_out:
            yield
            return
        trainer = self._host.trainer
        parameters = [(each, each.grad, each.requires_grad) for each in self._host.module.parameters()]
        groups = [(group, settings_of(group)) for each in trainer.optimizers for group in each.param_groups]
        schedulers = [
            (each.scheduler, copy.deepcopy(each.scheduler.state_dict())) for each in trainer.lr_scheduler_configs
        ]
        self._host.module.zero_grad()
        try:
            yield
        finally:
            for parameter, gradient, requires_grad in parameters:
                parameter.requires_grad_(requires_grad)
                parameter.grad = gradient
            for scheduler, state in schedulers:
                scheduler.load_state_dict(state)
            for group, settings in groups:
                group.update(settings)
