"""What a result depends on besides the config: the user's code and data, the libraries and the device.

Every checkpoint records it, and a resume warns of what differs. It does not refuse, since people fix bugs and go on.
"""

import hashlib
import itertools
import math
import os
import platform
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from runner.data.mixture import Mixture
from runner.runtime import bundled, console
from runner.runtime.own_files import sampled_digest
from runner.trainer.setup.objects import UserObjects

_SAMPLED = 16  # items of a list, or files that it names
_ELEMENTS = 2**16  # of an array
_MOST_OBJECTS = 2000
_MOST_NAMED = 8


def provenance_of(objects: UserObjects, device: torch.device) -> dict[str, Any]:
    """What this process runs with. It calls none of the user's code, and reads no sample."""
    code, versions = {}, library_versions()
    installed = str(bundled.PACKAGE), sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")
    for name, module in list(sys.modules.items()):
        members = vars(module) if isinstance(module, ModuleType) else {}
        file = members.get("__file__")
        if not isinstance(file, str):
            continue
        if "-packages" in file:
            if "." not in name and name[0] != "_" and isinstance(members.get("__version__"), str):
                versions.setdefault(name, str(members["__version__"]))
        elif os.path.isabs(file) and not file.startswith(tuple(each + os.sep for each in installed)):  # noqa: PTH117
            with suppress(OSError):
                code[name] = hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]
    sets = {"data.train": objects.train, "data.val": objects.val, "data.test": objects.test}
    on_gpu = device.type == "cuda"
    return {
        "code": code,
        "data": {key: fingerprint(data) for key, data in sets.items() if key == "data.train" or data},
        "versions": versions,
        "hardware": {
            "the device": device_name(device),
            **({} if on_gpu else {"the thread count": torch.get_num_threads()}),
        },
    }


def device_name(device: torch.device) -> str:
    """Its kind, as far as that decides which kernels run."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"a CPU ({torch.backends.cpu.get_cpu_capability()})"


def library_versions() -> dict[str, str]:
    """Those of Python, Lockstep and the libraries that it computes with."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}  # with its CUDA version
    for name in ("lockstep", "accelerate", "deepspeed", "numpy", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def warn_of_changes(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Warn of each difference from the checkpoint's provenance, and return the keys of the data that differs."""

    def changed(kind: str) -> list[str]:
        return [name for name, value in now.get(kind, {}).items() if earlier.get(kind, {}).get(name, value) != value]

    if modules := changed("code"):
        console.warn(f"The code has changed since the checkpoint, in {_listed(modules)}.")
    for key in changed("data"):
        console.warn(
            f"The content of {key} has changed since the checkpoint. For a run on other data, give a new name."
        )
    moves = [
        f"{name} from {earlier[kind][name]} to {now[kind][name]}"
        for kind in ("versions", "hardware")
        for name in changed(kind)
    ]
    if moves:
        console.warn(f"Changed since the checkpoint, so round-off may differ from an unbroken run's: {_listed(moves)}.")
    return changed("data")


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")


def fingerprint(data: Any) -> str:
    """A digest of samples of the arrays, lists and files that a dataset holds, wherever those files are.

    Reading samples instead would move the dataset's generators and counters, and use up a stream.
    """
    digest = hashlib.sha256()
    for piece in itertools.islice(_pieces(data, set(), 0), _MOST_OBJECTS):
        digest.update(piece)
    return digest.hexdigest()[:16]


def _pieces(value: Any, seen: set[int], depth: int) -> Iterator[bytes]:
    if isinstance(value, str | os.PathLike):
        yield _text_or_file(os.fspath(value))
    elif isinstance(value, int | float | bytes | range | np.generic):
        yield repr(value)[:4096].encode()
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield from _array_pieces(value, seen, depth)
    elif depth < 8 and id(value) not in seen and not isinstance(value, type | ModuleType | FunctionType):
        seen.add(id(value))
        yield type(value).__name__.encode()
        for item in _parts(value):
            yield from _pieces(item, seen, depth + 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mixture):  # its weights are compared as part of the config
        return [value.sources]
    if isinstance(value, list | tuple):
        return [len(value), *(value[index] for index in _spread(len(value), _SAMPLED))]
    if isinstance(value, dict):  # its order may be a set's
        keys = sorted(key for key in value if isinstance(key, str | int)) if len(set(map(type, value))) == 1 else []
        return [len(value), *(value[keys[index]] for index in _spread(len(keys), _SAMPLED))]
    if type(value).__module__.startswith("pandas") and hasattr(value, "iloc"):
        return [len(value), value.iloc[_spread(len(value), _SAMPLED)].to_csv().encode()]
    members = sorted(getattr(value, "__dict__", {}).items(), key=lambda member: str(member[0]))
    # A plain number is as likely a counter or a worker count as anything about the content.
    return [item for _, item in members if not isinstance(item, int | float | None)]


def _array_pieces(array: Any, seen: set[int], depth: int) -> Iterator[bytes]:
    if isinstance(array, torch.Tensor):
        if type(array) not in (torch.Tensor, torch.nn.Parameter) or array.layout != torch.strided or array.is_nested:
            return
        if array.is_meta or array.is_quantized:
            return
    yield repr(tuple(array.shape)).encode()
    # Whole rows where they are small, since each element of a mapped file would be a read of its own.
    while array.ndim > 1 and len(array) and math.prod(array.shape[1:]) > _ELEMENTS // _SAMPLED:
        array = array[len(array) // 2]
    if array.ndim and math.prod(array.shape) > _ELEMENTS:
        rows = _ELEMENTS // _SAMPLED // max(1, math.prod(array.shape[1:]))
        array = array[[start + row for start in _spread(len(array) - rows + 1, _SAMPLED) for row in range(rows)]]
    if isinstance(array, torch.Tensor):
        yield (
            torch.empty(array.shape, dtype=array.dtype)
            .copy_(array.detach())
            .view(-1)
            .view(torch.uint8)
            .numpy()
            .tobytes()
        )
    elif array.dtype.hasobject or array.dtype.kind in "US":
        yield from _pieces(array.ravel().tolist(), seen, depth + 1)
    else:
        yield array.tobytes()


def _spread(length: int, count: int) -> list[int]:
    """Up to `count` positions, evenly from the first to the last."""
    return list(range(length)) if length <= count else [n * (length - 1) // (count - 1) for n in range(count)]


def _text_or_file(text: str | bytes) -> bytes:
    text = os.fsdecode(text)
    with suppress(OSError, ValueError):
        if Path(text).is_file():
            return sampled_digest(Path(text)).encode()
    return b"" if text.startswith("/") else text[:4096].encode(errors="replace")  # a folder may move
