"""Parameters that are tied by way of their `data`: each has its own gradient, and both update the same memory."""

import itertools

import torch
from torch import nn

from runner.distributed.world import World


def aliased_parameters(task: nn.Module) -> list[dict[str, nn.Parameter]]:
    """Return, for each piece of memory that several parameters overlap in and that is trained, those by name."""
    by_storage: dict[int, dict[str, nn.Parameter]] = {}
    for name, parameter in task.named_parameters():
        is_dense = type(parameter) is nn.Parameter and parameter.layout == torch.strided
        if is_dense and not parameter.is_meta and parameter.numel():
            by_storage.setdefault(parameter.untyped_storage().data_ptr(), {})[name] = parameter
    return [
        group
        for group in by_storage.values()
        if _overlap(list(group.values())) and any(parameter.requires_grad for parameter in group.values())
    ]


def _overlap(parameters: list[nn.Parameter]) -> bool:
    by_address = sorted(parameters, key=lambda parameter: parameter.data_ptr())
    for first, second in itertools.pairwise(by_address):
        if second.data_ptr() == first.data_ptr():
            return True
        if first.is_contiguous() and second.data_ptr() < first.data_ptr() + first.nbytes:
            return True
    return False


def take_from_rank_zero(group: dict[str, nn.Parameter], world: World) -> None:
    """Give a group of aliased parameters rank zero's values, and keep them tied. Collective."""
    first = next(iter(group.values()))
    memory = world.from_rank_zero(first.new_empty(0).set_(first.untyped_storage()))
    for parameter in group.values():
        parameter.data = memory.as_strided(parameter.shape, parameter.stride(), parameter.storage_offset())
