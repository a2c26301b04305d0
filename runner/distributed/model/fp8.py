"""`train.precision: fp8`: the large matrix products of linear layers in float8, through torchao."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from runner.runtime.errors import InputError, require
from runner.runtime.torch_internals import has_hooks

_MULTIPLE = 16  # of a layer's sizes, which the kernels need
_LEAST_CAPABILITY = (8, 9)


def why_no_fp8(device: torch.device) -> str | None:
    """Return why this device cannot train in fp8, or None. A CPU emulates it, and an absent GPU may have it."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return None
    if torch.cuda.get_device_capability(device) >= _LEAST_CAPABILITY:
        return None
    return (
        f"train.precision=fp8 needs a GPU with float8 kernels, such as an H100 or an L40S, and this is a "
        f"{torch.cuda.get_device_name(device)}. Use bf16."
    )


@contextmanager
def linear_layers_in_fp8(task: nn.Module, device: torch.device) -> Iterator[None]:
    """Replace the task's suitable linear layers for the time of a `with` block. They keep their parameters."""
    float8 = require("torchao.float8", "train.precision=fp8", "'.[fp8]' in Lockstep's folder")
    chosen = _suitable_layers(task)
    if not chosen:
        raise InputError(
            f"train.precision=fp8 would change nothing: besides its output layer, the task has no nn.Linear whose "
            f"sizes are multiples of {_MULTIPLE}. Use bf16."
        )
    # With a scale for each row, a sample's result does not depend on the others in its micro-batch.
    settings = float8.Float8LinearConfig.from_recipe_name("rowwise")
    settings = replace(settings, pad_inner_dim=True, emulate=device.type != "cuda")
    float8.convert_to_float8_training(task, module_filter_fn=lambda _, name: name in chosen, config=settings)
    replacements = {name: task.get_submodule(name) for name in chosen}
    for name, replacement in replacements.items():
        replacement.train(chosen[name].training)
    try:
        yield
    finally:
        for name, replacement in replacements.items():
            if replacement.weight is chosen[name].weight:
                task.set_submodule(name, chosen[name])  # else it has been split or sharded, which stays


def _suitable_layers(task: nn.Module) -> dict[str, nn.Linear]:
    """Return the layers to convert, by name. Output layers need their precision, and hooks would be left behind."""
    layers = {name: module for name, module in task.named_modules() if type(module) is nn.Linear}
    outputs: set[nn.Module] = set(list(layers.values())[-1:])
    for module in task.modules():  # a task may have several of transformers' models
        head = getattr(module, "get_output_embeddings", lambda: None)()
        outputs.update(head.modules() if head else ())
    return {
        name: layer
        for name, layer in layers.items()
        if layer not in outputs and not has_hooks(layer) and not any(size % _MULTIPLE for size in layer.weight.shape)
    }
