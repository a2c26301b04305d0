"""Weights alone on disk: finding them in what a user names, and writing `model.safetensors`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from runner.checkpoint import format, manifest, store
from runner.checkpoint.tensor_files import TensorFiles, within, write_tensors
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 2 * 2**30


def weights_in(checkpoint: format.Checkpoint) -> Mapping[str, Any]:
    """The weights to use: the moving average where there is one."""
    return within(checkpoint, "ema/", "model/")


def open_weights(path: Path) -> Mapping[str, Any]:
    """The weights of a checkpoint, of a run's newest checkpoint, or of a safetensors file or folder."""
    if (path / manifest.MANIFEST).exists():
        return weights_in(format.Checkpoint(store.verified(path)))
    if RunFolder(path).checkpoint_steps():
        return weights_in(format.Checkpoint(store.choose(RunFolder(path), "last")))
    try:
        files = [path] if path.is_file() else sorted(path.glob("model*.safetensors"))
        if files:
            return TensorFiles(files)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a safetensors file: {error}. Give one, or a run folder.") from None
    raise InputError(f"There are no weights at {path}. Give a run folder, a checkpoint or a safetensors file.")


def save_weights(entries: Iterable[tuple[str, Any]], folder: Path, shard_bytes: int = _SHARD_BYTES) -> None:
    """Write one file into an empty folder, or shards with an index as Hugging Face's loaders read them."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = ((name, value) for name, value in entries if isinstance(value, Tensor))
    shards = write_tensors(tensors, lambda number: folder / str(number), shard_bytes)
    if len(shards) == 1:
        next(iter(shards)).rename(folder / _WEIGHTS)
        return
    names = {path: f"model-{number:05}-of-{len(shards):05}.safetensors" for number, path in enumerate(shards, 1)}
    weight_map = {key: names[path] for path, keys in shards.items() for key in keys}
    size = sum(path.rename(folder / name).stat().st_size for path, name in names.items())
    (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}))
