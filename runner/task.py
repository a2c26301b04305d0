"""The base class of what is trained, and the conventions that any module is read by."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

IGNORED = -100  # the label that torch's losses leave out


class Task(nn.Module):
    """A model and its loss. A plain `nn.Module` with the same methods works too.

    `forward(batch)` returns a scalar loss, a tuple that starts with it, or a dict with it under "loss" and other
    scalars to log. Each is a mean over this micro-batch. `self.training` tells training from validation.

    Optional:
      `weight(batch)`: what that mean is over, such as a token count; by default the samples. It runs on the CPU.
      `update(step)`: replaces the whole update, with calls of `step.minimize`.
      `metrics`: torchmetrics by name. `forward` returns a tuple of a metric's arguments under that name.
      Methods named after events, as on a `Callback`.
    """

    save_frozen = True  # whether checkpoints hold frozen parameters, or leave them to be built again


def own_update(task: nn.Module) -> Callable[[Any], object] | None:
    """The task's `update` method, unless it is only the one that a `ModuleDict` has for adding modules."""
    method = getattr(task, "update", None)
    return method if inspect.ismethod(method) and method.__func__ is not nn.ModuleDict.update else None


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "")  # left by torch.compile
