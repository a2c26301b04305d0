"""The private names of Lightning and torchmetrics that Lockstep uses."""

from collections.abc import Callable
from typing import Any

import torch


class LogsInto:
    """Has a Trainer hand what modules log to its attribute `logs`."""

    logs: Any

    @property
    def _results(self) -> Any:
        return self.logs


class _AnyName(dict[int, str]):
    """In place of the names of a module's torchmetrics, which `log` would note in the middle of a step."""

    def get(self, key: int, default: Any = None) -> str:
        return "metric"


def attach(module: Any, device: torch.device) -> None:
    """Let a LightningModule log in any hook. Its `device` follows only `to`, which would move weights to be sharded."""
    module._device = device
    module._current_fx_name = "training_step"
    module._metric_attributes = _AnyName()


def detach(module: Any) -> None:
    """Undo what `attach` did for logging."""
    module._current_fx_name = None
    module._metric_attributes = None


def set_progress(
    loop: Any, epoch: int, optimizer_steps: int, steps: int, batches: int, batch_number: int, batches_per_epoch: float
) -> None:
    """Set the counters of a Trainer's `fit_loop`, which modules read and Lightning's checkpoint files hold."""

    def set_all(tracker: Any, count: int) -> None:
        vars(tracker).update(dict.fromkeys(vars(tracker), count))

    epoch_loop = loop.epoch_loop
    loop.max_batches = batches_per_epoch
    set_all(loop.epoch_progress.current, epoch)
    set_all(loop.epoch_progress.total, epoch)
    set_all(epoch_loop.batch_progress.current, batch_number + 1)
    set_all(epoch_loop.batch_progress.total, batches)
    epoch_loop.batch_progress.is_last_batch = batch_number + 1 >= batches_per_epoch
    epoch_loop._batches_that_stepped = steps
    set_all(epoch_loop.automatic_optimization.optim_progress.optimizer.step.total, optimizer_steps)
    set_all(epoch_loop.manual_optimization.optim_step_progress.total, optimizer_steps)


def wrapped_optimizers(strategy: Any) -> list[Any]:
    """Return the optimizers as Lightning wraps them, so that their steps go through the strategy."""
    return list(strategy._lightning_optimizers)


def call_after_steps(wrapped_optimizer: Any, function: Callable[[], None]) -> None:
    """Have a wrapped optimizer call `function` after each step. A module may unset that, to leave a step uncounted."""
    wrapped_optimizer._on_after_step = function


def is_empty_closure(closure: Callable[[], Any]) -> bool:
    """Return whether a closure is the one that Lightning gives a step which had none."""
    return getattr(closure, "__name__", "") == "do_nothing_closure"


def validates_by_time(trainer: Any) -> bool:
    """Return whether a Trainer's `val_check_interval` is a length of time."""
    return getattr(trainer, "_val_check_time_interval", None) is not None


def syncs_batch_norm(trainer: Any) -> bool:
    """Return a Trainer's `sync_batchnorm`."""
    return trainer._accelerator_connector._layer_sync is not None


def detects_anomalies(trainer: Any) -> bool:
    """Return a Trainer's `detect_anomaly`."""
    return bool(trainer._detect_anomaly)


def batch_value(metric: Any) -> Any:
    """Return what the latest call of a torchmetric returned, or None if it was only updated."""
    return metric._forward_cache


def forget_result(metric: Any) -> None:
    """Drop a torchmetric's cached result, which is stale once its state has been set from outside."""
    metric._computed = None


def add_state(metric: Any, state: dict[str, Any]) -> None:
    """Add to a torchmetric the state of another of its kind, as if it had been given that one's updates."""
    if metric.update_called:
        metric._reduce_states(state)
    else:
        for name, value in state.items():
            setattr(metric, name, value)
    metric._update_count += 1
