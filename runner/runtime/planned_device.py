"""The kind of device that a computation is tuned for.

That is the tensors' own device, except under `lockstep plan`, which traces a GPU's step with CPU tensors.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

_planned_kinds: list[str] = []


def device_kind(tensor: Tensor) -> str:
    """Return the type of the tensor's device, or of the device that it stands in for."""
    if _planned_kinds:
        return _planned_kinds[-1]
    return tensor.device.type


@contextmanager
def planning_for(kind: str) -> Iterator[None]:
    """Make `device_kind` return `kind` for every tensor, within a `with` block."""
    _planned_kinds.append(kind)
    try:
        yield
    finally:
        _planned_kinds.pop()
