"""Frozen weights that checkpoints leave out, such as a LoRA model's base, must be the same when they are built again.

A checkpoint records a few values of each. Values and not a digest, since an initialisation such as PiSSA's computes
the base, and its round-off differs between machines.
"""

import math

import torch
from torch import Tensor, nn

from runner.checkpoint.format import Checkpoint
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import plain_name
from runner.tasks.task import members_of

_VALUES = 8  # of each parameter
_TOLERANCE = 1e-4  # of the largest of them


def base_samples(task: nn.Module) -> dict[str, list[float]]:
    """Return some values of each of a task's frozen parameters, if checkpoints leave those out."""
    if members_of(task).save_frozen:
        return {}
    frozen = {plain_name(name): weight for name, weight in task.named_parameters() if not weight.requires_grad}
    return {name: _sample(weight) for name, weight in frozen.items() if _is_whole(weight)}


def check_same_base(task: nn.Module, checkpoint: Checkpoint) -> None:
    """Raise unless the weights that a checkpoint lacks are, in this task, those that it was trained with."""
    recorded = checkpoint["about"]["base"]
    for name, weight in task.named_parameters():
        name = plain_name(name)
        is_left_out = name in recorded and f"model/{name}" not in checkpoint
        if is_left_out and _is_whole(weight) and not _is_close(_sample(weight), recorded[name]):
            raise InputError(
                f"{checkpoint.folder} leaves out the task's frozen weights, and {name} is no longer the one that it "
                "was trained with. Put the earlier base model back, or name a copy of it in the task. To train on "
                "another base, give a new run_dir."
            )


def _is_whole(weight: Tensor) -> bool:
    """Return whether a parameter has its values here. One that an earlier launch has sharded does not."""
    return weight.numel() > 0 and not weight.is_meta and not hasattr(weight, "device_mesh")


def _sample(weight: Tensor) -> list[float]:
    places = (2 * torch.arange(_VALUES) + 1) * weight.numel() // (2 * _VALUES)
    places = (places + torch.arange(_VALUES)) % weight.numel()  # so that they are not of one column
    values = weight.detach()[torch.unravel_index(places, weight.shape)] if weight.ndim else weight.detach()[None]
    return [float(f"{value:.7g}") if math.isfinite(value) else 0.0 for value in values.float().tolist()]


def _is_close(values: list[float], expected: list[float]) -> bool:
    allowed = _TOLERANCE * max(map(abs, expected))
    return len(values) == len(expected) and all(abs(a - b) <= allowed for a, b in zip(values, expected, strict=True))
