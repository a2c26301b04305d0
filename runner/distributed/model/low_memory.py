"""Building a model that no single process could hold, with the weights that it would have in one."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

_SMALL_BYTES = 64 * 1024


@contextmanager
def weights_outside_memory(budget_bytes: int, keep_values: bool, folder: Path | None = None) -> Iterator[None]:
    """Move parameters beyond a budget to a mapped temporary file, whose pages the kernel can drop.

    The model's own code initialises them, so they and the random numbers that follow are the usual ones.
    Only rank zero needs `keep_values`. Elsewhere all parameters share the same pages, and get their values
    from rank zero, one by one, as they are sharded.
    """
    seen: set[int] = set()
    end = 0

    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal budget_bytes, end
        if nn.parameter.is_lazy(parameter) or parameter.device.type != "cpu" or parameter.data_ptr() in seen:
            return
        budget_bytes -= parameter.nbytes
        if budget_bytes >= 0 or parameter.nbytes < _SMALL_BYTES:
            return
        start = end if keep_values else 0
        pages = -(-parameter.nbytes // mmap.ALLOCATIONGRANULARITY)
        end = max(end, start + pages * mmap.ALLOCATIONGRANULARITY)
        file.truncate(end)
        mapped = mmap.mmap(file.fileno(), parameter.nbytes, offset=start)
        values = torch.frombuffer(mapped, dtype=parameter.dtype).view(parameter.shape)
        parameter.data = values.copy_(parameter.data) if keep_values else values
        seen.add(parameter.data_ptr())

    with tempfile.TemporaryFile(prefix="lockstep-weights-", dir=folder) as file:
        handle = register_module_parameter_registration_hook(move)
        try:
            yield
        finally:
            handle.remove()
