"""Changes to a task's modules that hold under every strategy and leave its parameter names alone."""

import functools
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from runner.backends.buffers import Buffers
from runner.errors import InputError, suggest


class Modes:
    """Switches between training and evaluation, and keeps frozen parts, such as a teacher, in eval mode.

    A part is frozen when none of its parameters needs a gradient, and it is either a direct child of the task or
    arrived in eval mode. So the dropout in a LoRA model's frozen blocks stays on.
    """

    def __init__(self, task: nn.Module) -> None:
        self._task = task
        children = set(task.children())
        self._frozen = [
            module
            for module in task.modules()
            if (module in children or not module.training)
            and {parameter.requires_grad for parameter in module.parameters()} == {False}
        ]

    def train(self) -> None:
        self._task.train()
        for module in self._frozen:
            module.eval()

    def eval(self) -> None:
        self._task.eval()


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
