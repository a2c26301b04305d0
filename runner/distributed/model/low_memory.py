"""Building a model that no single process could hold, with the weights that it would have in one."""

import math
import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

_SMALL_BYTES = 64 * 1024  # a parameter below this stays in memory


@contextmanager
def weights_outside_memory(budget_bytes: int, keep_values: bool, folder: Path | None = None) -> Iterator[None]:
    """Move new parameters beyond a budget to a mapped temporary file, whose pages the kernel can drop.

    The model's own code initialises them, so they and the random numbers that follow are the usual ones.

    Args:
        budget_bytes: How much of the parameters that are made in the `with` block stays in memory.
        keep_values: Only rank zero needs it. Without it all moved parameters share the same pages, and get their
            values from rank zero, one by one, as they are sharded.
        folder: Where the file is made. Default: the system's temporary folder.
    """
    with tempfile.TemporaryFile(prefix="lockstep-weights-", dir=folder) as file:
        weights_file = _WeightsFile(file, budget_bytes, keep_values)
        handle = register_module_parameter_registration_hook(weights_file.take_if_over_budget)
        try:
            yield
        finally:
            handle.remove()


class _WeightsFile:
    """A file that takes the parameters for which the budget has no room."""

    def __init__(self, file: IO[bytes], budget_bytes: int, keep_values: bool) -> None:
        self._file = file
        self._bytes_left = budget_bytes
        self._keep_values = keep_values
        self._size = 0
        self._moved: set[int] = set()  # the parameters' addresses. A tied weight is registered twice

    def take_if_over_budget(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        """Count a parameter that is being registered against the budget, and move it if it does not fit."""
        if nn.parameter.is_lazy(parameter) or parameter.device.type != "cpu" or parameter.data_ptr() in self._moved:
            return
        self._bytes_left -= parameter.nbytes
        if self._bytes_left >= 0 or parameter.nbytes < _SMALL_BYTES:
            return
        mapped = self._mapped_like(parameter)
        if self._keep_values:
            mapped.copy_(parameter.data)
        parameter.data = mapped
        self._moved.add(parameter.data_ptr())

    def _mapped_like(self, parameter: nn.Parameter) -> Tensor:
        """Return a tensor of the parameter's shape and type, whose memory is a part of the file."""
        start = self._size if self._keep_values else 0
        pages = math.ceil(parameter.nbytes / mmap.ALLOCATIONGRANULARITY)
        self._size = max(self._size, start + pages * mmap.ALLOCATIONGRANULARITY)
        self._file.truncate(self._size)
        memory = mmap.mmap(self._file.fileno(), parameter.nbytes, offset=start)
        return torch.frombuffer(memory, dtype=parameter.dtype).view(parameter.shape)
