"""Tensors that a task only gets in a forward call: lazy parameters, and buffers that appear or change their size."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.shards import read_whole
from runner.checkpoint.tensor_files import within
from runner.distributed.model.buffers import set_buffer
from runner.runtime.torch_internals import plain_name


class LateBuffers:
    """Tells which of a task's buffers are not as building it made them, so that a checkpoint can name those."""

    def __init__(self, task: nn.Module) -> None:
        self._task = task
        self._as_built = self._shapes()

    def names(self) -> list[str]:
        return [name for name, shape in self._shapes().items() if self._as_built.get(name) != shape]

    def _shapes(self) -> dict[str, torch.Size]:
        return {plain_name(name): buffer.shape for name, buffer in self._task.named_buffers()}


def shape_like(task: nn.Module, checkpoint: Checkpoint, device: torch.device) -> None:
    """Give a task the lazy parameters and late buffers of a checkpoint, without calling it. New ones go on `device`."""
    saved = within(checkpoint.unread, "model/")
    for key, value in task.state_dict(keep_vars=True).items():
        if is_lazy(value) and plain_name(key) in saved:
            value.materialize(saved[plain_name(key)].shape)

    paths = {plain_name(f"{path}.").rstrip("."): path for path, _ in task.named_modules()}
    for name in checkpoint["about"]["late_buffers"]:
        owner, _, key = name.rpartition(".")
        if name not in saved or owner not in paths:
            continue
        present = getattr(task.get_submodule(paths[owner]), key, None)
        if present is None or (isinstance(present, Tensor) and present.shape != saved[name].shape):
            set_buffer(task, f"{paths[owner]}.{key}".lstrip("."), read_whole(saved[name]), device)
