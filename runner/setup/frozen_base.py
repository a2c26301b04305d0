"""Frozen weights that checkpoints leave out, such as a LoRA model's base, must be the same when they are built again.

A checkpoint records a few values of each. It records values and not a digest, since an initialisation such as PiSSA's
computes the base, and its round-off differs between machines.
"""

import math

import torch
from torch import Tensor, nn

from runner.checkpoint.format import Checkpoint
from runner.runtime.errors import InputError
from runner.runtime.torch_internals import plain_name
from runner.tasks.task import members_of

_VALUES_PER_PARAMETER = 8
_TOLERANCE = 1e-4  # as a share of the largest of those values


def base_samples(task: nn.Module) -> dict[str, list[float]]:
    """Return some values of each of a task's frozen parameters, if checkpoints leave those out."""
    if members_of(task).save_frozen:
        return {}
    samples = {}
    for name, weight in task.named_parameters():
        if not weight.requires_grad and _is_whole(weight):
            samples[plain_name(name)] = _sample(weight)
    return samples


def check_same_base(task: nn.Module, checkpoint: Checkpoint) -> None:
    """Raise unless the weights that a checkpoint lacks are, in this task, those that it was trained with."""
    recorded = checkpoint["about"]["base"]
    for wrapped_name, weight in task.named_parameters():
        name = plain_name(wrapped_name)
        is_left_out = name in recorded and f"model/{name}" not in checkpoint
        if not is_left_out or not _is_whole(weight):
            continue
        if not _is_close(_sample(weight), recorded[name]):
            raise InputError(
                f"{checkpoint.folder} leaves out the task's frozen weights, and {name} is no longer the one that it "
                "was trained with. Put the earlier base model back, or name a copy of it in the task. To train on "
                "another base, give a new run_dir."
            )


def _is_whole(weight: Tensor) -> bool:
    """Return whether a parameter has its values here. One that an earlier launch has sharded does not."""
    return weight.numel() > 0 and not weight.is_meta and not hasattr(weight, "device_mesh")


def _sample(weight: Tensor) -> list[float]:
    """Return a few values from all over a parameter, to seven digits. A value that is not finite counts as 0."""
    values = weight.detach()
    if weight.ndim == 0:
        values = values.unsqueeze(0)
    else:
        numbers = torch.arange(_VALUES_PER_PARAMETER)
        midpoints = (2 * numbers + 1) * weight.numel() // (2 * _VALUES_PER_PARAMETER)  # of equal stretches
        places = (midpoints + numbers) % weight.numel()  # so that they are not of one column
        values = values[torch.unravel_index(places, weight.shape)]
    return [float(f"{value:.7g}") if math.isfinite(value) else 0.0 for value in values.float().tolist()]


def _is_close(values: list[float], recorded: list[float]) -> bool:
    """Return whether a parameter's sample is the recorded one, but for round-off."""
    if len(values) != len(recorded):
        return False
    allowed = _TOLERANCE * max(abs(value) for value in recorded)
    return all(abs(value - expected) <= allowed for value, expected in zip(values, recorded, strict=True))
