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
    """Write the mean of the weights that `train.init_from` would take from each source.

    A tensor of whole numbers, such as a counter, is taken from the last source.
    """
    if len(sources) < 2:
        raise InputError("An average needs two or more checkpoints, such as runs/gpt/checkpoints/step-*.")
    if output.is_file() or RunFolder(output).is_run() or (output / MANIFEST).exists():
        raise InputError(f"The average cannot go to {output}. Give a folder of its own.")
    paths = [checkpoint_at(source) or source for source in sources]
    models = [_open_weights(path) for path in paths]
    expected = _shapes_of(models[0])
    for path, weights in zip(paths[1:], models[1:], strict=True):
        _check_same_shapes(paths[0], expected, path, _shapes_of(weights))
    console.say(f"Averaging {', '.join(map(str, paths))}.")

    # The same command may write its output again, and no other may.
    owner = " ".join(str(source.resolve()) for source in sources)
    with own_files.publishing(output, owner) as staging:
        means = ((name, _mean(name, models)) for name in expected)
        save_weights(means, staging)


def _open_weights(path: Path) -> Mapping[str, Any]:
    if (path / MANIFEST).exists():
        return under_every_key(Checkpoint(path))
    return open_weight_files(path)


def _shapes_of(weights: Mapping[str, Any]) -> dict[str, list[int]]:
    return {name: list(value.shape) for name, value in weights.items() if isinstance(value, Tensor)}


def _check_same_shapes(first: Path, expected: dict[str, list[int]], other: Path, shapes: dict[str, list[int]]) -> None:
    for name in expected | shapes:
        in_first = expected.get(name, "missing")
        in_other = shapes.get(name, "missing")
        if in_first != in_other:
            raise InputError(
                f"{name} is {in_first} in {first}, and {in_other} in {other}. Give checkpoints of one model."
            )


def _mean(name: str, models: Sequence[Mapping[str, Any]]) -> Tensor:
    """Return the mean of one weight, summed in double precision."""
    last: Tensor = read_whole(models[-1][name])
    if not (last.is_floating_point() or last.is_complex()):
        return last.clone()
    total = last.to(torch.complex128 if last.is_complex() else torch.float64, copy=True)
    for weights in models[:-1]:
        total += read_whole(weights[name]).to(total.dtype)
    return total.div_(len(models)).to(last.dtype)
