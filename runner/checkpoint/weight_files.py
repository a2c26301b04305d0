"""Weights alone on disk: finding them in what a user names, and writing `model.safetensors`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from runner.checkpoint import format, manifest, store
from runner.checkpoint.shards import read_whole
from runner.checkpoint.tensor_files import LazyEntries, TensorFiles, within, write_tensors
from runner.checkpoint.torch_files import is_torch_file, read_torch_file, weights_within
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 2 * 2**30
_PATTERNS = (
    "model*.safetensors",
    "*_model*.safetensors",
    "*_model.bin",
    "*_model-*.bin",
)  # the first that a folder has


def weights_in(checkpoint: format.Checkpoint) -> Mapping[str, Any]:
    """The weights to use, still unread: the moving average where there is one."""
    return within(checkpoint.unread, "ema/", "model/")


def under_every_key(checkpoint: format.Checkpoint) -> Mapping[str, Any]:
    """The same, with a tied weight under each of its keys."""
    weights = weights_in(checkpoint)
    tied = {name: first for name, first in checkpoint["about"]["tied"].items() if first in weights}
    return LazyEntries([*weights, *tied], lambda name: weights[tied.get(name, name)])


def checkpoint_at(path: Path, verify: manifest.Verify = manifest.verify) -> Path | None:
    """`path` if that is a checkpoint, and its newest if it is a run folder."""
    if (path / manifest.MANIFEST).exists():
        return store.verified(path, verify)
    return store.choose(RunFolder(path), "last", verify) if RunFolder(path).checkpoint_steps() else None


def open_weight_files(path: Path) -> Mapping[str, Any]:
    """The weights in a safetensors or torch file, or in a folder of them."""
    listed = (sorted(path.glob(pattern)) for pattern in _PATTERNS)
    if not (files := [path] if path.is_file() else next(filter(None, listed), [])):
        raise InputError(
            f"There are no weights at {path}. Give a run folder, a checkpoint, a Hugging Face folder, or a "
            "safetensors, .pt, .bin or .ckpt file."
        )
    if is_torch_file(files[0]):
        return {name: each for file in files for name, each in weights_within(read_torch_file(file), file).items()}
    try:
        return TensorFiles(files)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a safetensors file or one of torch's: {error}. Fetch it again.") from None


def save_weights(entries: Iterable[tuple[str, Any]], folder: Path, shard_bytes: int = _SHARD_BYTES) -> None:
    """Write one file into an empty folder, or shards with an index as Hugging Face's loaders read them."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = ((name, read_whole(value)) for name, value in entries if isinstance(value, Tensor))
    shards = write_tensors(tensors, lambda number: folder / str(number), shard_bytes)
    if len(shards) == 1:
        next(iter(shards)).rename(folder / _WEIGHTS)
        return
    names = {path: f"model-{number:05}-of-{len(shards):05}.safetensors" for number, path in enumerate(shards, 1)}
    weight_map = {key: names[path] for path, keys in shards.items() for key in keys}
    size = sum(path.rename(folder / name).stat().st_size for path, name in names.items())
    (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}))
