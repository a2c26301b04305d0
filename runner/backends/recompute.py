"""Activation checkpointing that holds under every strategy, and leaves the parameters' names alone."""

import functools
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from runner.backends.buffers import Buffers
from runner.errors import InputError, suggest


def checkpoint_activations(task: nn.Module, class_names: list[str]) -> None:
    present = {type(module).__name__ for module in task.modules()}
    for name in class_names:
        if name not in present:
            raise InputError(f"train.activation_checkpointing: the task has no {name}. {suggest(name, present)}")
    for module in task.modules():
        if type(module).__name__ in class_names and "forward" not in vars(module):
            module.forward = _recomputed(module)


def _recomputed(module: nn.Module) -> Any:
    forward, buffers = module.forward, Buffers(module)
    # torch replays the random numbers. BatchNorm would also count the batch twice.
    options = {"context_fn": lambda: (nullcontext(), buffers.preserved())} if buffers.snapshot() is not None else {}

    @functools.wraps(forward)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)  # type: ignore[arg-type]

    return recomputed
