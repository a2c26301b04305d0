"""What a result depends on besides the config: the user's code and data, the libraries and the device.

Every checkpoint records it. `changes.py` refuses a resume on other data or with another task. For the rest there is a
warning, since people fix bugs and go on.
"""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from runner.runtime import console
from runner.runtime.own_files import sampled_digest
from runner.runtime.run_folder import RunFolder
from runner.runtime.versions import device_name, library_versions
from runner.setup.content import content_digest, digests_by_part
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

_MOST_NAMED = 8  # changes in one warning


def provenance_of(objects: UserObjects, device: torch.device) -> dict[str, Any]:
    """Return the code, data, libraries and hardware that this process runs with.

    It calls none of the user's code, and reads no sample.
    """
    code, versions = _code_and_versions()
    hardware: dict[str, Any] = {"the device": device_name(device)}
    if device.type != "cuda":
        hardware["the thread count"] = torch.get_num_threads()
    methods = task_code(objects.task)

    data = {"data.train": content_digest(objects.train)}
    if objects.val:
        data["data.val"] = content_digest(objects.val)
    if objects.test:
        data["data.test"] = content_digest(objects.test)
    return {"code": code, "methods": methods, "data": data, "versions": versions, "hardware": hardware}


def _code_and_versions() -> tuple[dict[str, str], dict[str, str]]:
    """Return a digest of each of the user's modules, and the version of each library, as far as they are imported."""
    code = {}
    versions = library_versions()
    for name, file, members in _imported_modules():
        if "-packages" in file:
            is_public_package = "." not in name and not name.startswith("_")
            version = members.get("__version__")
            if is_public_package and isinstance(version, str):
                versions.setdefault(name, str(version))
        elif is_users_file(file):
            with suppress(OSError):
                code[name] = _short_digest(Path(file).read_bytes())
    return code, versions


def _imported_modules() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the name, the file and the members of each imported module that has a file."""
    for name, module in list(sys.modules.items()):
        if not isinstance(module, ModuleType):
            continue
        members = vars(module)
        file = members.get("__file__")
        if isinstance(file, str):
            yield name, file, members


def launch_provenance(
    objects: UserObjects, given: GivenObjects, init_from: str | None, device: torch.device, stack: ExitStack
) -> dict[str, Any]:
    """Return the provenance of a launch that trains.

    It adds to `provenance_of` the arguments of the objects that were handed in, a digest of each part of the data, and
    a digest of the weights in `init_from`. `stack` must be closed when the launch ends.
    """
    provenance = provenance_of(objects, device)
    arguments = {}
    content = {}
    if given.task is not None:
        arguments["task"] = stack.enter_context(as_handed_in(given.task, task_arguments))

    for split in ("train", "val", "test"):
        key = f"data.{split}"
        handed_in = getattr(given, split)
        built = getattr(objects, split)
        if handed_in is not None:
            arguments[key] = _data_arguments(handed_in, stack)
            content[key] = stack.enter_context(as_handed_in(handed_in, digests_by_part))
        elif split == "train":
            content[key] = digests_by_part(built)
        elif built:
            content[key] = digests_by_part(built.get("", built))  # a single set is digested without its empty name
    arguments["data.collate"] = stack.enter_context(as_handed_in(given.collate, collate_arguments))

    provenance["arguments"] = arguments
    provenance["content"] = content
    if init_from:
        provenance["init_from"] = _weights_digest(Path(init_from))
    return provenance


def _data_arguments(data: Any, stack: ExitStack) -> dict[str, str]:
    """Return the arguments of every dataset in a split that was handed in."""
    arguments = {}
    for prefix, dataset in datasets_in(data):
        described = stack.enter_context(as_handed_in(dataset, dataset_arguments))
        for name, value in described.items():
            arguments[prefix + name] = value
    return arguments


def _weights_digest(source: Path) -> dict[str, str]:
    """Return a digest of the weights that `train.init_from` names, under the kind of place that they are in."""
    kind = "files"
    steps = RunFolder(source).checkpoint_steps()
    if steps:
        kind = "checkpoint"
        source = RunFolder(source).checkpoint(steps[-1])

    if source.is_dir():
        files = sorted([*source.glob("*.safetensors"), *source.glob("*.bin")])
    else:
        files = [source]
    if not files:
        return {}
    try:
        digests = [sampled_digest(file) for file in files]
    except OSError:
        return {}
    return {kind: _short_digest(" ".join(digests).encode())}


def _short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def differing(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the names that two records both have, with different values."""
    return [name for name, value in now.items() if name in earlier and earlier[name] != value]


def warn_of_changes(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Warn of other code, libraries and hardware than in the checkpoint's provenance."""
    modules = differing(earlier["code"], now["code"])
    if modules:
        console.warn(f"The code has changed since the checkpoint, in {_listed(modules)}.")

    changes = []
    for kind in ("versions", "hardware"):
        for name in differing(earlier[kind], now[kind]):
            changes.append(f"{name} from {earlier[kind][name]} to {now[kind][name]}")
    if changes:
        console.warn(
            f"Changed since the checkpoint, so round-off may differ from an unbroken run's: {_listed(changes)}."
        )


def _listed(names: list[str]) -> str:
    """Return the first few names as a text, with a count of the rest."""
    text = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        text += f" and {len(names) - _MOST_NAMED} more"
    return text
