"""LoRA through `peft`: adding adapters, going back to how they started, and exporting them so that nothing changes."""

import copy
import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from runner.config.targets import check_arguments
from runner.runtime.errors import InputError
from runner.runtime.hub import library

_PROBE_LENGTH = 8
_TRAINED = "default"  # peft's name for the adapter that it is given first
_AT_START = "at_start"
# The initialisations after which the adapters add nothing. Any other that has a name takes them out of the base.
_ADDING_NOTHING = (True, "gaussian", "eva", "orthogonal", "mica", "nora")


def has_adapters(model: Any) -> bool:
    """Return whether peft has wrapped the model."""
    return hasattr(model, "merge_and_unload")


def without_wrapper(model: Any) -> Any:
    """Return the model of transformers inside peft's wrapper, if there is one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def with_lora(model: Any, settings: Mapping[str, Any]) -> Any:
    """Return the model with adapters as `settings` describe them. If it has some, they must be those."""
    peft = library("peft")
    for _, message in check_arguments(peft.LoraConfig, settings, ("task", "lora")):
        raise InputError(f"task.lora: {message}")
    wanted = peft.LoraConfig(**settings)
    if not has_adapters(model):
        return peft.get_peft_model(model, wanted)
    for key in settings.keys() - {"task_type", "init_lora_weights"}:
        saved = getattr(model.active_peft_config, key, None)
        if saved != getattr(wanted, key):
            raise InputError(
                f"task.model is an adapter with {key}={saved}, and task.lora has another. Remove task.lora to train "
                "that adapter on, or name its merged export to begin a new one."
            )
    return model


# A saved adapter as the model


def base_of_saved(name: str) -> str | None:
    """Return the name of the model that the adapter of this name is for, or None if it is no adapter."""
    try:
        path = library("transformers").utils.find_adapter_config_file(name)
    except (OSError, ValueError):  # loading it as a model will say what is wrong
        return None
    if path is None:
        return None
    base = json.loads(Path(path).read_bytes()).get("base_model_name_or_path")
    if not base:
        raise InputError(f"{path} does not say which model it adapts. Set base_model_name_or_path there.")
    return str(base)


def loaded(base: Any, name: str) -> Any:
    """Return the base with the saved adapter of this name, which can be trained."""
    model = library("peft").PeftModel.from_pretrained(base, name, is_trainable=True, torch_device="cpu")
    if Path(name, "generation_config.json").is_file():
        base.generation_config = type(base.generation_config).from_pretrained(name)
    return model


def tokenizer_of(name: str) -> str:
    """Return where the tokenizer of a model is. An adapter's folder may leave it to the base."""
    if Path(name, "tokenizer_config.json").is_file():
        return name
    return base_of_saved(name) or name


# The model as it started


def can_go_back(model: Any) -> bool:
    """Return whether `as_at_start` can show the model as it started: all that is trained must be part of LoRA."""
    config = getattr(model, "active_peft_config", None)
    return getattr(config, "peft_type", None) == "LORA" and getattr(config, "bias", None) == "none"


def keep_start(model: Any, is_new: bool) -> None:
    """Keep a frozen copy of the adapters for `as_at_start`, unless they are new ones that add nothing."""
    config = model.active_peft_config
    if is_new and config.init_lora_weights in _ADDING_NOTHING:
        return
    config = copy.deepcopy(config)
    config.init_lora_weights = True
    with _trainable_kept(model):
        model.add_adapter(_AT_START, config)
    for name, parameter in model.named_parameters():
        if _AT_START in name.split("."):
            parts = [_TRAINED if part == _AT_START else part for part in name.split(".")]
            parameter.data = model.get_parameter(".".join(parts)).detach().clone()
            parameter.requires_grad = False


@contextmanager
def as_at_start(model: Any) -> Iterator[None]:
    """Have the model compute, within a `with` block, what it did before any training."""
    layers = model.base_model
    has_copy = _AT_START in model.peft_config
    with _trainable_kept(model):
        try:
            if has_copy:
                layers.set_adapter(_AT_START)
            else:
                layers.disable_adapter_layers()
            yield
        finally:
            if has_copy:
                layers.set_adapter(_TRAINED)
            else:
                layers.enable_adapter_layers()


@contextmanager
def _trainable_kept(model: nn.Module) -> Iterator[None]:
    """Undo the freezing and unfreezing that peft does whenever it switches adapters."""
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    finally:
        for parameter, flag in flags:
            parameter.requires_grad = flag


# The export


def taken_from_base(model: Any) -> dict[str, Tensor]:
    """Return new adapters' matrices if their initialisation, such as PiSSA, has subtracted them from the base."""
    initialisation = model.active_peft_config.init_lora_weights
    if initialisation is False or initialisation in _ADDING_NOTHING:
        return {}
    weights = library("peft").get_peft_model_state_dict(model, save_embedding_layers=False)
    return {name: weight.clone() for name, weight in weights.items() if ".lora_A." in name or ".lora_B." in name}


def save(model: Any, folder: Path, taken: Mapping[str, Tensor]) -> None:
    """Write the adapters, so that they give the trained model on the base as it is published.

    What was `taken` from that base is subtracted by a second half of each adapter.
    """
    config = copy.deepcopy(model.active_peft_config)
    if taken and config.init_lora_weights == "loftq":
        raise InputError("LoftQ has rounded the base, which no adapter can do. Export without --adapter.")
    model.save_pretrained(folder, selected_adapters=[_TRAINED])
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if not taken:
        return

    file = folder / "adapter_model.safetensors"
    weights = load_file(file)
    for name, first in taken.items():
        first = first.to(weights[name])
        weights[name] = (
            torch.cat([weights[name], first]) if ".lora_A." in name else torch.cat([weights[name], -first], 1)
        )
    save_file(weights, file, metadata={"format": "pt"})
    same_scale = math.sqrt(2) if config.use_rslora else 2
    config.r *= 2
    config.lora_alpha *= same_scale
    config.rank_pattern = {name: 2 * rank for name, rank in config.rank_pattern.items()}
    config.alpha_pattern = {name: same_scale * alpha for name, alpha in config.alpha_pattern.items()}
    config.init_lora_weights = True
    config.inference_mode = True
    config.save_pretrained(folder)


def merged(model: Any, scratch: Path) -> Any:
    """Return the base of a peft `model`, with the adapters merged into its weights.

    Tied embeddings are untied if the adapters make them differ. The result is then saved within the folder `scratch`,
    and loaded again to check it.
    """
    if _AT_START in model.peft_config:
        model.delete_adapter(_AT_START)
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
