"""Which kind of device a computation is tuned for. `lockstep plan` traces a GPU's step with CPU tensors."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

_planned: list[str] = []


def device_kind(tensor: Tensor) -> str:
    """Return the type of the tensor's device, or of the device that it stands in for."""
    return _planned[-1] if _planned else tensor.device.type


@contextmanager
def planning_for(kind: str) -> Iterator[None]:
    """Within it, all tensors stand in for those of this type of device."""
    _planned.append(kind)
    try:
        yield
    finally:
        _planned.pop()
