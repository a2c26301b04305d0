"""Weights alone on disk: finding them in what a user names, and writing `model.safetensors`."""

import json
import shutil
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from runner.checkpoint import format, store
from runner.checkpoint.tensor_files import read_tensors, within, write_tensors
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder, sync

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 2 * 2**30


def weights_in(checkpoint: format.Checkpoint) -> Mapping[str, Any]:
    """The weights to use: the moving average where there is one."""
    return within(checkpoint, "ema/", "model/")


def open_weights(path: Path) -> Mapping[str, Any]:
    """The weights of a checkpoint, of a run's newest checkpoint, or of a safetensors file or folder."""
    if (path / format.MANIFEST).exists():
        return weights_in(format.Checkpoint(store.verified(path)))
    if RunFolder(path).checkpoint_steps():
        return weights_in(format.Checkpoint(store.choose(RunFolder(path), "last")))
    try:
        files = [path] if path.is_file() else sorted(path.glob("model*.safetensors"))
        if files:
            return read_tensors(files)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a safetensors file: {error}. Give one, or a run folder.") from None
    raise InputError(f"There are no weights at {path}. Give a run folder, a checkpoint or a safetensors file.")


def save_weights(entries: Iterable[tuple[str, Any]], folder: Path, shard_bytes: int = _SHARD_BYTES) -> None:
    """Write one file, or shards with an index as Hugging Face's loaders read them. `entries` is always read whole."""
    tensors = ((name, value) for name, value in entries if isinstance(value, Tensor))
    partial = folder / ".partial-weights"
    try:
        partial.mkdir(parents=True, exist_ok=True)
        names = _final_names(write_tensors(tensors, lambda number: partial / str(number), shard_bytes), partial)
        earlier = {*folder.glob("model-*-of-*.safetensors"), folder / _WEIGHTS, folder / _INDEX}
        for stale in earlier - {path.replace(folder / name) for path, name in names.items()}:
            stale.unlink(missing_ok=True)
        sync(folder)
    finally:
        deque(tensors, maxlen=0)
        shutil.rmtree(partial, ignore_errors=True)


def _final_names(shards: dict[Path, list[str]], partial: Path) -> dict[Path, str]:
    """What each file is to be called. Several get an index, which is written here."""
    if len(shards) == 1:
        return dict.fromkeys(shards, _WEIGHTS)
    names = {path: f"model-{number:05}-of-{len(shards):05}.safetensors" for number, path in enumerate(shards, 1)}
    weight_map = {key: names[path] for path, keys in shards.items() for key in keys}
    size = sum(path.stat().st_size for path in shards)
    (partial / _INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}))
    return names | {partial / _INDEX: _INDEX}
