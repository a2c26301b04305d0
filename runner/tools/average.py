"""`lockstep average`: the mean of several checkpoints' weights, made one tensor at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.format import Checkpoint
from runner.checkpoint.manifest import MANIFEST
from runner.checkpoint.shards import read_whole
from runner.checkpoint.weight_files import checkpoint_at, open_weight_files, save_weights, under_every_key
from runner.runtime import console, own_files
from runner.runtime.errors import InputError
from runner.runtime.run_folder import RunFolder


def average(sources: Sequence[Path], output: Path) -> None:
    """Write the mean of what `train.init_from` would take from each source. A whole number is the last source's."""
    if len(sources) < 2:
        raise InputError("An average needs two or more checkpoints, such as runs/gpt/checkpoints/step-*.")
    if output.is_file() or RunFolder(output).is_run() or (output / MANIFEST).exists():
        raise InputError(f"The average cannot go to {output}. Give a folder of its own.")
    paths = [checkpoint_at(source) or source for source in sources]
    weights = [_open(path) for path in paths]
    shapes = [{name: each[name].shape for name in each if isinstance(each[name], Tensor)} for each in weights]
    for path, other in zip(paths, shapes, strict=True):
        _check_alike(paths[0], shapes[0], path, other)
    console.say(f"Averaging {', '.join(map(str, paths))}.")
    # The same command may write its output again, and no other may.
    with own_files.publishing(output, owner=" ".join(str(each.resolve()) for each in sources)) as staging:
        save_weights(((name, _mean(name, weights)) for name in shapes[0]), staging)


def _open(path: Path) -> Mapping[str, Any]:
    return under_every_key(Checkpoint(path)) if (path / MANIFEST).exists() else open_weight_files(path)


def _check_alike(first: Path, expected: dict[str, torch.Size], path: Path, shapes: dict[str, torch.Size]) -> None:
    for name in expected | shapes:
        if expected.get(name) != shapes.get(name):
            one, other = (list(each[name]) if name in each else "missing" for each in (expected, shapes))
            raise InputError(f"{name} is {one} in {first}, and {other} in {path}. Give checkpoints of one model.")


def _mean(name: str, weights: Sequence[Mapping[str, Any]]) -> Tensor:
    last: Tensor = read_whole(weights[-1][name])
    if not (last.is_floating_point() or last.is_complex()):
        return last.clone()
    total = last.to(torch.complex128 if last.is_complex() else torch.float64, copy=True)
    for each in weights[:-1]:
        total += read_whole(each[name]).to(total.dtype)
    return total.div_(len(weights)).to(last.dtype)
