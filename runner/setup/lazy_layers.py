"""Lazy layers, which get their sizes and their first weights from a forward call."""

from collections.abc import Callable
from contextlib import closing

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from runner.data.loader import Loader
from runner.data.nested import copied, moved
from runner.runtime.errors import InputError
from runner.runtime.seeds import seed_everything


def initialise_lazy(task: nn.Module, build_loader: Callable[[], Loader], seed: int) -> None:
    """Give a task's lazy layers their weights, by calling the task on the run's first micro-batch.

    Args:
        task: It is left as it is if it has no lazy layers.
        build_loader: Returns a loader that reads the training data as a single process would.
        seed: The run's seed, from which the weights are drawn.
    """
    if not _lazy_names(task):
        return
    with closing(build_loader().one_epoch()) as batches:
        data = next(micro_batch.data for batch in batches for micro_batch in batch.micro_batches)

    seed_everything(seed)
    modes = {module: module.training for module in task.modules()}
    for training in (False, True):  # a branch may be only for training
        if not _lazy_names(task):
            break
        device = next(task.parameters()).device
        with torch.no_grad():
            task.train(training)
            task(moved(copied(data), device))
    for module, training in modes.items():
        module.training = training

    still_lazy = _lazy_names(task)
    if still_lazy:
        raise InputError(
            f"The task's {still_lazy[0]} is lazy, and the first micro-batch does not reach it. "
            "Give that layer its sizes, or call it once when the task is built."
        )


def _lazy_names(task: nn.Module) -> list[str]:
    """Return the names of the task's parameters and buffers that have no size yet."""
    tensors = [*task.named_parameters(), *task.named_buffers()]
    return [name for name, tensor in tensors if is_lazy(tensor)]
