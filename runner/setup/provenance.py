"""What a result depends on besides the config: the user's code and data, the libraries and the device.

Every checkpoint records it. `changes.py` refuses a resume on other data or with another task. For the rest there is a
warning, since people fix bugs and go on.
"""

import hashlib
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from runner.runtime import console
from runner.runtime.own_files import sampled_digest
from runner.runtime.run_folder import RunFolder
from runner.runtime.versions import device_name, library_versions
from runner.setup.content import digests_by_part, fingerprint
from runner.setup.handed_in import (
    as_handed_in,
    collate_arguments,
    dataset_arguments,
    datasets_in,
    is_users_file,
    task_arguments,
    task_code,
)
from runner.setup.objects import GivenObjects, UserObjects

_MOST_NAMED = 8


def provenance_of(objects: UserObjects, device: torch.device) -> dict[str, Any]:
    """What this process runs with. It calls none of the user's code, and reads no sample."""
    code = {}
    versions = library_versions()
    for name, module in list(sys.modules.items()):
        members = vars(module) if isinstance(module, ModuleType) else {}
        file = members.get("__file__")
        if not isinstance(file, str):
            continue
        if "-packages" in file:
            if "." not in name and name[0] != "_" and isinstance(members.get("__version__"), str):
                versions.setdefault(name, str(members["__version__"]))
        elif is_users_file(file):
            with suppress(OSError):
                code[name] = hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]
    sets = {"data.train": objects.train, "data.val": objects.val, "data.test": objects.test}
    hardware: dict[str, Any] = {"the device": device_name(device)}
    if device.type != "cuda":
        hardware["the thread count"] = torch.get_num_threads()
    return {
        "code": code,
        "methods": task_code(objects.task),
        "data": {key: fingerprint(data) for key, data in sets.items() if key == "data.train" or data},
        "versions": versions,
        "hardware": hardware,
    }


def launch_provenance(
    objects: UserObjects, given: GivenObjects, init_from: str | None, device: torch.device, stack: ExitStack
) -> dict[str, Any]:
    """The same for a launch that trains, with what it was handed and what it starts from. `stack` ends with it."""
    provenance = provenance_of(objects, device)
    arguments = provenance["arguments"] = {}
    if given.task is not None:
        arguments["task"] = stack.enter_context(as_handed_in(given.task, task_arguments))
    content = provenance["content"] = {}
    for split in ("train", "val", "test"):
        key = f"data.{split}"
        if (data := getattr(given, split)) is not None:
            arguments[key] = {
                prefix + name: value
                for prefix, dataset in datasets_in(data)
                for name, value in stack.enter_context(as_handed_in(dataset, dataset_arguments)).items()
            }
            content[key] = stack.enter_context(as_handed_in(data, digests_by_part))
        elif split == "train" or getattr(objects, split):
            built = getattr(objects, split)
            content[key] = digests_by_part(built if split == "train" else built.get("", built))
    arguments["data.collate"] = stack.enter_context(as_handed_in(given.collate, collate_arguments))
    if init_from:
        provenance["init_from"] = _weights_digest(Path(init_from))
    return provenance


def _weights_digest(source: Path) -> dict[str, str]:
    """Return a digest of the weights that `train.init_from` names, under the kind of place that they are in."""
    kind = "files"
    if steps := RunFolder(source).checkpoint_steps():
        kind = "checkpoint"
        source = RunFolder(source).checkpoint(steps[-1])
    if source.is_dir():
        files = sorted(path for pattern in ("*.safetensors", "*.bin") for path in source.glob(pattern))
    else:
        files = [source]
    with suppress(OSError):
        if files:
            return {kind: hashlib.sha256(" ".join(map(sampled_digest, files)).encode()).hexdigest()[:16]}
    return {}


def differing(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the names that two records both have, with different values."""
    return [name for name, value in now.items() if earlier.get(name, value) != value]


def warn_of_changes(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Warn of other code, libraries and hardware than in the checkpoint's provenance."""
    if modules := differing(earlier["code"], now["code"]):
        console.warn(f"The code has changed since the checkpoint, in {_listed(modules)}.")
    moves = [
        f"{name} from {earlier[kind][name]} to {now[kind][name]}"
        for kind in ("versions", "hardware")
        for name in differing(earlier[kind], now[kind])
    ]
    if moves:
        console.warn(f"Changed since the checkpoint, so round-off may differ from an unbroken run's: {_listed(moves)}.")


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")
