"""Merging LoRA into a model's weights, so that the export computes what was trained."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.runtime.errors import InputError


def merged(model: Any, scratch: Path) -> Any:
    """The base of a peft `model`, with the adapters in its weights. Tied embeddings that they set apart are untied."""
    layers = [_base(each) for each in (model.get_input_embeddings(), model.get_output_embeddings()) if each is not None]
    if len(layers) < 2 or layers[0].weight is not layers[1].weight or not _adapts_embeddings(model):
        return model.merge_and_unload()
    expected = _logits(model)
    layers[1].weight = nn.Parameter(layers[1].weight.detach().clone())
    model = model.merge_and_unload()
    if torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
        return model
    model.config.tie_word_embeddings = False
    with tempfile.TemporaryDirectory(dir=scratch) as folder:  # some models change their arithmetic with that flag
        model.save_pretrained(folder)
        found = _logits(type(model).from_pretrained(folder, dtype=model.dtype))
    if (found - expected).norm() > torch.finfo(model.dtype).eps ** 0.5 * expected.norm():
        raise InputError(
            f"A {model.config.model_type} model cannot be loaded with its embeddings untied, which merging these "
            "adapters needs. Export them with --adapter."
        )
    return model


def _adapts_embeddings(model: Any) -> bool:
    return any(each is not _base(each) for each in (model.get_input_embeddings(), model.get_output_embeddings()))


def _base(layer: Any) -> Any:
    """The layer inside peft's wrappers."""
    for name in ("original_module", "base_layer"):
        if name in dict(layer.named_children()):
            return _base(layer.get_submodule(name))
    return layer


@torch.no_grad()
def _logits(model: Any) -> Tensor:
    tokens = torch.arange(8)[None] % model.config.get_text_config().vocab_size
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=tokens, **more).logits.float()  # type: ignore[no-any-return]
