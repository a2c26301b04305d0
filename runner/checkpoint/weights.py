"""A task's weights under their plain names: out of a backend, into one, and as `model.safetensors`."""

import json
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from runner.backends.base import Backend
from runner.checkpoint import format, store
from runner.checkpoint.shards import Shards, write_shards
from runner.errors import InputError
from runner.folder.files import RunFolder, sync
from runner.optim.optimizers import plain_name

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 2 * 2**30


def _entries(task: nn.Module) -> list[tuple[list[str], Any]]:
    """Each thing in the task's state, with all the keys that it has there: tied weights have several."""
    by_identity: dict[Any, tuple[list[str], Any]] = {}
    for key, value in task.state_dict(keep_vars=True).items():
        by_identity.setdefault(id(value) if isinstance(value, Tensor) else key, ([], value))[0].append(key)
    return list(by_identity.values())


def tied_keys(task: nn.Module) -> dict[str, str]:
    """For each further key of a tied weight, the key that it is saved under."""
    return {plain_name(key): plain_name(keys[0]) for keys, _ in _entries(task) for key in keys[1:]}


def _left_out(task: nn.Module, value: Any) -> bool:
    if isinstance(value, Tensor) and value.layout != torch.strided:  # a graph's adjacency, which the task builds
        return True
    return isinstance(value, nn.Parameter) and not value.requires_grad and not getattr(task, "save_frozen", True)


def read_weights(backend: Backend, every_key: bool = False, only_trainable: bool = False) -> Iterator[tuple[str, Any]]:
    """Whole tensors, one at a time. Collective."""
    backend.weights_changed()
    for keys, value in _entries(backend.task):
        is_parameter = isinstance(value, nn.Parameter)
        if not _left_out(backend.task, value) and (not only_trainable or (is_parameter and value.requires_grad)):
            whole = backend.read(value) if is_parameter else value
            for key in keys if every_key else keys[:1]:
                yield plain_name(key), whole


def write_weights(backend: Backend, saved: Mapping[str, Any], source: Path) -> None:
    backend.weights_changed()
    load_weights(backend.task, saved, source, backend.shape, backend.write)


def load_weights(
    task: nn.Module,
    saved: Mapping[str, Any],
    source: Path,
    shape: Callable[[nn.Parameter], Any] = lambda parameter: parameter.shape,
    write: Callable[[nn.Parameter, Tensor], object] = lambda parameter, whole: parameter.detach().copy_(whole),
) -> None:
    entries = _entries(task)
    advice = "Use the task that these weights were trained with."
    if extra := sorted(set(saved) - {plain_name(key) for keys, _ in entries for key in keys}):
        raise InputError(f"{source} has {extra[0]}, which the task has not. {advice}")
    others = {}
    for keys, value in entries:
        name = next((plain_name(key) for key in keys if plain_name(key) in saved), None)
        if name is None:
            if isinstance(value, Tensor) and not _left_out(task, value):
                raise InputError(f"{source} has no {plain_name(keys[0])}, which the task has. {advice}")
        elif isinstance(value, nn.Parameter):
            if (whole := saved[name]).shape != shape(value):
                raise InputError(f"{name} is {list(whole.shape)} in {source}, and {list(shape(value))} here. {advice}")
            write(value, whole)
        else:
            others[keys[0]] = saved[name]
    if others:
        task.load_state_dict(others, strict=False)


def weights_in(checkpoint: format.Checkpoint) -> Mapping[str, Any]:
    """The weights to use: the moving average where there is one."""
    return format.Within(checkpoint, "ema/", "model/")


def open_weights(path: Path) -> Mapping[str, Any]:
    """The weights of a checkpoint, of a run's newest checkpoint, or of a safetensors file or folder."""
    if (path / format.MANIFEST).exists():
        return weights_in(format.Checkpoint(store.verified(path)))
    if RunFolder(path).checkpoint_steps():
        return weights_in(format.Checkpoint(store.choose(RunFolder(path), "last")))
    try:
        files = [path] if path.is_file() else sorted(path.glob("model*.safetensors"))
        if files:
            return Shards(files)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a safetensors file: {error}. Give one, or a run folder.") from None
    raise InputError(f"There are no weights at {path}. Give a run folder, a checkpoint or a safetensors file.")


def save_weights(entries: Iterable[tuple[str, Any]], folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
    """Write one file, or shards with an index as Hugging Face's loaders read them. `entries` is always drained."""
    tensors = ((name, value) for name, value in entries if isinstance(value, Tensor))
    partial = folder / ".partial-weights"
    try:
        partial.mkdir(parents=True, exist_ok=True)
        shards = write_shards(tensors, lambda number: partial / str(number), shard_bytes)
        count = len(shards)
        names = (
            [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
            if count > 1
            else [WEIGHTS]
        )
        stale = {*folder.glob("model-*-of-*.safetensors"), folder / WEIGHTS, folder / INDEX}
        if count > 1:
            weight_map = {key: name for name, keys in zip(names, shards.values(), strict=True) for key in keys}
            size = sum(path.stat().st_size for path in shards)
            (partial / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}))
            shards[partial / INDEX], names = [], [*names, INDEX]
        for path, name in zip(shards, names, strict=True):
            stale.discard(path.replace(folder / name))
        for path in stale:
            path.unlink(missing_ok=True)
        sync(folder)
    finally:
        deque(tensors, maxlen=0)
        shutil.rmtree(partial, ignore_errors=True)
