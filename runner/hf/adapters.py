"""Merging LoRA into a model's weights, so that the export computes what was trained."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.runtime.errors import InputError

_PROBE_LENGTH = 8


def merged(model: Any, scratch: Path) -> Any:
    """Return the base of a peft `model`, with the adapters merged into its weights.

    Tied embeddings are untied if the adapters make them differ. The result is then saved within the folder `scratch`,
    and loaded again to check it.
    """
    if not _adapts_tied_embeddings(model):
        return model.merge_and_unload()

    expected_logits = _probe_logits(model)
    output_layer = _base_layer(model.get_output_embeddings())
    output_layer.weight = nn.Parameter(output_layer.weight.detach().clone())
    model = model.merge_and_unload()
    if torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
        return model

    model.config.tie_word_embeddings = False
    with tempfile.TemporaryDirectory(dir=scratch) as folder:  # some models change their arithmetic with that flag
        model.save_pretrained(folder)
        reloaded_logits = _probe_logits(type(model).from_pretrained(folder, dtype=model.dtype))
    tolerance = torch.finfo(model.dtype).eps ** 0.5
    if (reloaded_logits - expected_logits).norm() > tolerance * expected_logits.norm():
        raise InputError(
            f"A {model.config.model_type} model cannot be loaded with its embeddings untied, which merging these "
            "adapters needs. Export them with --adapter."
        )
    return model


def _adapts_tied_embeddings(model: Any) -> bool:
    """Return whether the input and the output embeddings share their weight, and peft has wrapped either."""
    input_layer = model.get_input_embeddings()
    output_layer = model.get_output_embeddings()
    if input_layer is None or output_layer is None:
        return False
    input_base = _base_layer(input_layer)
    output_base = _base_layer(output_layer)
    if input_base.weight is not output_base.weight:
        return False
    return input_layer is not input_base or output_layer is not output_base


def _base_layer(layer: Any) -> Any:
    """Return the layer inside peft's wrappers."""
    children = dict(layer.named_children())
    for name in ("original_module", "base_layer"):
        if name in children:
            return _base_layer(children[name])
    return layer


@torch.no_grad()
def _probe_logits(model: Any) -> Tensor:
    """Return the model's logits, in eval mode, for a short fixed row of tokens."""
    tokens = torch.arange(_PROBE_LENGTH)[None] % model.config.get_text_config().vocab_size
    inputs = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    return model.eval()(**inputs).logits.float()  # type: ignore[no-any-return]
