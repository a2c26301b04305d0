"""What a task only gets in its first forward call: lazy parameters, and buffers that appear or change their size."""

from collections.abc import Callable
from contextlib import closing

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.tensor_files import within
from runner.data.loader import Loader
from runner.data.nested import copied, moved
from runner.distributed.model import state_dict
from runner.runtime.errors import InputError
from runner.runtime.seeds import seed_everything
from runner.runtime.torch_internals import plain_name


def initialise_lazy(task: nn.Module, loader: Callable[[], Loader], seed: int) -> None:
    """Call a task that has lazy layers on the run's first micro-batch, which `loader` reads as one process would."""
    if not _lazy_names(task):
        return
    with closing(loader().one_epoch()) as batches:
        data = next(micro.data for batch in batches for micro in batch.micro_batches)
    seed_everything(seed)
    modes = {module: module.training for module in task.modules()}
    for training in (False, True):  # a branch may be only for training
        if _lazy_names(task):
            device = next(each.device for each in task.parameters())
            with torch.no_grad():
                task.train(training)(moved(copied(data), device))
    for module, training in modes.items():
        module.training = training
    if lazy := _lazy_names(task):
        raise InputError(
            f"The task's {lazy[0]} is lazy, and the first micro-batch does not reach it. Give that layer its sizes, "
            "or call it once when the task is built."
        )


def _lazy_names(task: nn.Module) -> list[str]:
    return [name for name, each in (*task.named_parameters(), *task.named_buffers()) if is_lazy(each)]


class LateBuffers:
    """Tells which of a task's buffers are not as building it made them, so that a checkpoint can name those."""

    def __init__(self, task: nn.Module) -> None:
        self._task, self._built = task, self._shapes(task)

    def names(self) -> list[str]:
        return [name for name, shape in self._shapes(self._task).items() if self._built.get(name) != shape]

    @staticmethod
    def _shapes(task: nn.Module) -> dict[str, torch.Size]:
        return {plain_name(name): each.shape for name, each in task.named_buffers()}


def shape_like(task: nn.Module, checkpoint: Checkpoint, device: torch.device) -> None:
    """Make a task fit a checkpoint without calling it. A buffer that is new goes on `device`."""
    saved = within(checkpoint.unread, "model/")
    state_dict.materialise(task, saved, checkpoint["about"]["late_buffers"], device)
