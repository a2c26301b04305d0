"""The private names of Lightning and torchmetrics that Lockstep uses."""

from typing import Any

import torch


def set_device(module: Any, device: torch.device) -> None:
    """Set a LightningModule's `device`. It follows only `to`, which would move weights that are to be sharded."""
    module._device = device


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
