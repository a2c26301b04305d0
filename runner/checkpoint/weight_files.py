"""Weights alone on disk: finding them in what a user names, and writing `model.safetensors`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from runner.checkpoint import manifest, store
from runner.checkpoint.format import Checkpoint
from runner.checkpoint.shards import read_whole
from runner.checkpoint.tensor_files import LazyEntries, TensorFiles, within, write_tensors
from runner.checkpoint.torch_files import is_torch_file, read_torch_file, weights_within
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 2 * 2**30
# Of a folder's weights. The first pattern that matches any file is used.
_PATTERNS = ("model*.safetensors", "*_model*.safetensors", "*_model.bin", "*_model-*.bin")


def weights_in(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Return a checkpoint's weights for use, still unread: the moving average where there is one."""
    return within(checkpoint.unread, "ema/", "model/")


def under_every_key(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Return what `weights_in` does, with each tied weight under all of its names and not only the first."""
    weights = weights_in(checkpoint)
    tied = {name: first for name, first in checkpoint["about"]["tied"].items() if first in weights}
    return LazyEntries([*weights, *tied], lambda name: weights[tied.get(name, name)])


def checkpoint_at(path: Path, verify: manifest.Verify = manifest.verify) -> Path | None:
    """Return `path` if that is a checkpoint, its newest checkpoint if it is a run folder, and else None."""
    if (path / manifest.MANIFEST).exists():
        return store.verified(path, verify)
    folder = RunFolder(path)
    if folder.checkpoint_steps():
        return store.choose(folder, "last", verify)
    return None


def open_weight_files(path: Path) -> Mapping[str, Any]:
    """Return the weights in a safetensors or torch file, or in a folder of them."""
    files = _find_weight_files(path)
    if is_torch_file(files[0]):
        weights = {}
        for file in files:
            weights.update(weights_within(read_torch_file(file), file))
        return weights
    try:
        return TensorFiles(files)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a safetensors file or one of torch's: {error}. Fetch it again.") from None


def _find_weight_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    for pattern in _PATTERNS:
        files = sorted(path.glob(pattern))
        if files:
            return files
    raise InputError(
        f"There are no weights at {path}. Give a run folder, a checkpoint, a Hugging Face folder, or a "
        "safetensors, .pt, .bin or .ckpt file."
    )


def save_weights(entries: Iterable[tuple[str, Any]], folder: Path, shard_bytes: int = _SHARD_BYTES) -> None:
    """Write weights into an empty folder: one file, or several with an index as Hugging Face's loaders read them."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = ((name, read_whole(value)) for name, value in entries if isinstance(value, Tensor))
    # The files' names hold their count, which is known only at the end.
    written = write_tensors(tensors, lambda number: folder / str(number), shard_bytes)
    if len(written) == 1:
        next(iter(written)).rename(folder / _WEIGHTS)
        return
    weight_map = {}
    total_size = 0
    for number, (path, names) in enumerate(written.items(), 1):
        file = path.rename(folder / f"model-{number:05}-of-{len(written):05}.safetensors")
        total_size += file.stat().st_size
        for name in names:
            weight_map[name] = file.name
    (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}))
