"""Parameters that are tied by way of their `data`, which a sharding or a move to a GPU would set apart."""

import torch
from torch import nn

from runner.runtime import console


def warn_of_shared_memory(task: nn.Module) -> None:
    """Warn of the first such pair, in a task that has not been moved or sharded yet."""
    names_by_address: dict[int, str] = {}
    for name, parameter in task.named_parameters():
        is_dense = type(parameter) is nn.Parameter and parameter.layout == torch.strided
        if not is_dense or parameter.is_meta or not parameter.numel():
            continue
        first = names_by_address.setdefault(parameter.data_ptr(), name)
        if first != name and parameter.requires_grad:
            console.warn(
                f"{first} and {name} are two parameters in the same memory, which sharding or a move to a GPU sets "
                "apart. To keep them tied, use one parameter in both places, as in b.weight = a.weight."
            )
            return
