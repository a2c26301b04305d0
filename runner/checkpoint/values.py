"""Python values as JSON plus tensors, and back, without pickle.

A value that JSON has no form for becomes `{"$": kind, "value": ...}`. The kinds are part of the checkpoint format.
"""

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

_SEQUENCES: dict[str, type[Any]] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type[Any]] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}  # subclasses first


def pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Return JSON for `value`. Its tensors are added to `tensors`, under names that start with `name`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor):
        return _pack_tensor(value, name, tensors)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"$": "array", "value": _pack_tensor(torch.from_numpy(value.copy()), name, tensors)}
    if isinstance(value, bytes):
        return {"$": "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return _pack_mapping(value, name, tensors)
    if isinstance(value, list):
        return [pack(item, name, tensors) for item in value]
    if isinstance(value, deque):
        return {"$": "deque", "value": pack([list(value), value.maxlen], name, tensors)}
    for kind, sequence_type in _SEQUENCES.items():
        if isinstance(value, sequence_type):
            return {"$": kind, "value": pack(list(value), name, tensors)}
    raise InputError(
        f"{name} holds a {type(value).__name__}, which a checkpoint cannot store without pickle. "
        "Return numbers, text, bytes, tensors, arrays and containers of them from state_dict."
    )


def _pack_tensor(tensor: Tensor, name: str, tensors: dict[str, Tensor]) -> dict[str, str]:
    key = f"{name}#{len(tensors)}"
    tensors[key] = tensor
    packed = {"$": "tensor", "value": key}
    if not tensor.is_cpu:
        packed["device"] = tensor.device.type
    return packed


def _pack_mapping(mapping: Mapping[Any, Any], name: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Pack a plain dict with text for keys as a JSON object, and any other mapping as a list of pairs."""
    kind = "dict"
    for candidate, mapping_type in _MAPPINGS.items():
        if isinstance(mapping, mapping_type):
            kind = candidate
            break
    if kind == "dict" and "$" not in mapping and all(isinstance(key, str) for key in mapping):
        return {key: pack(item, f"{name}/{key}", tensors) for key, item in mapping.items()}
    pairs = [[key, item] for key, item in mapping.items()]
    return {"$": kind, "value": pack(pairs, name, tensors)}


def unpack(packed: Any, read_tensor: Callable[[str], Tensor], device: torch.device) -> Any:
    """Return the value that `pack` made this JSON of. A tensor that was on a GPU goes on `device`."""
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
    if kind == "float":
        return float(value)
    if kind == "array":
        return value.numpy()
    if kind == "bytes":
        return base64.b64decode(value)
    if kind == "deque":
        items, maxlen = value
        return deque(items, maxlen)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(value))
    return _SEQUENCES[kind](value)
