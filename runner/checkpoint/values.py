"""Python values as JSON plus tensors, and back, without pickle."""

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.runtime.errors import InputError

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}


def pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`. Its tensors are added to `tensors`, under names that start with `name`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor):
        key = f"{name}#{len(tensors)}"
        tensors[key] = value
        if value.is_cpu:
            return {"$": "tensor", "value": key}
        return {"$": "tensor", "value": key, "device": value.device.type}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"$": "array", "value": pack(torch.from_numpy(value.copy()), name, tensors)}
    if isinstance(value, bytes):
        return {"$": "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        kind = next((key for key, each in _MAPPINGS.items() if isinstance(value, each)), "dict")
        if kind == "dict" and "$" not in value and all(isinstance(key, str) for key in value):
            return {key: pack(item, f"{name}/{key}", tensors) for key, item in value.items()}
        return {"$": kind, "value": pack([list(pair) for pair in value.items()], name, tensors)}
    if isinstance(value, list):
        return [pack(item, name, tensors) for item in value]
    if isinstance(value, deque):
        return {"$": "deque", "value": pack([list(value), value.maxlen], name, tensors)}
    for kind, each in _SEQUENCES.items():
        if isinstance(value, each):
            return {"$": kind, "value": pack(list(value), name, tensors)}  # type: ignore[call-overload]
    raise InputError(
        f"{name} holds a {type(value).__name__}, which a checkpoint cannot store without pickle. "
        "Return numbers, text, bytes, tensors, arrays and containers of them from state_dict."
    )


def unpack(packed: Any, read_tensor: Callable[[str], Tensor], device: torch.device) -> Any:
    """The value that `pack` made this JSON of. Tensors that were on a GPU go on `device`, and the others on the CPU."""
    if isinstance(packed, list):
        return [unpack(item, read_tensor, device) for item in packed]
    if not isinstance(packed, dict):
        return packed
    if "$" not in packed:
        return {key: unpack(item, read_tensor, device) for key, item in packed.items()}
    kind = packed["$"]
    value = unpack(packed["value"], read_tensor, device)
    if kind == "tensor":
        return read_tensor(value).to(device if "device" in packed else "cpu", copy=True)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(value))
    readers: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "array": Tensor.numpy,
        "bytes": base64.b64decode,
        "deque": lambda parts: deque(*parts),
        **_SEQUENCES,
    }
    return readers[kind](value)
