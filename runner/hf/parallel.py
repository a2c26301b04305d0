"""Splitting a `transformers` model by its own plans, with torch's tensor parallelism and Lockstep's experts."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from runner.hf.attention import masks_spared
from runner.hf.packing import Infer
from runner.parallel import Mesh, joined, split_experts, split_vocabulary, sum_gradients
from runner.runtime.errors import InputError

# torch's style for each of the plans' names of one, and which of LoRA's two matrices is split as the layer is.
_LINEAR_STYLES: dict[str, tuple[Callable[[], ParallelStyle], str]] = {
    "colwise": (ColwiseParallel, "lora_B"),
    "colwise_gather_output": (partial(ColwiseParallel, output_layouts=Replicate()), "lora_B"),
    "rowwise": (RowwiseParallel, "lora_A"),
    "rowwise_split_input": (partial(RowwiseParallel, input_layouts=Replicate()), "lora_A"),
}
_LEFT_WHOLE = ("replicate", "embedding_rowwise", "embedding_colwise")
# The usual names of such layers, and of the split one whose output they get.
_AFTER_SPLIT_LAYER = {
    **dict.fromkeys(("q_norm", "q_layernorm"), "q_proj"),
    **dict.fromkeys(("k_norm", "k_layernorm"), "k_proj"),
    "act_fn": "up_proj",
}
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_PROBE_TOKENS = 4  # on each process
_ROUND_OFF = 0.25  # as a share of what the earlier tokens do to the logits


def split_tensors(model: Any, mesh: Mesh) -> None:
    """Split the model's layers over `mesh["tensor"]`, as its `tp_plan` says."""
    config = model.config.get_text_config()
    head = model.get_output_embeddings()
    plan = _modules_in(model.tp_plan or {}, model)
    plan = {name: style for name, style in plan.items() if model.get_submodule(name) is not head}
    if not plan:
        raise _refusal("tensor", model, "transformers has no plan for it")
    mesh.check_divides("tensor", config.num_attention_heads, "attention heads")
    mesh.check_divides(
        "tensor", getattr(config, "num_key_value_heads", None) or config.num_attention_heads, "key heads"
    )

    tensor = mesh["tensor"]
    for name, style in (_left_out_of(plan, model) | plan).items():
        module = model.get_submodule(name)
        if style in _LINEAR_STYLES:
            _split_linear(module, name, style, tensor)
        elif style == "replicated_with_grad_allreduce":
            sum_gradients(module, tensor)
        elif style == "mla_kv_a_proj":
            module.register_forward_hook(partial(_sum_rotary_gradient, config.qk_rope_head_dim, tensor))
        elif style not in _LEFT_WHOLE:
            raise _refusal("tensor", model, f"its plan splits {name} in a way that Lockstep lacks ({style})")

    embedding = model.get_input_embeddings()
    if type(head) is nn.Linear and isinstance(embedding, nn.Embedding):  # neither has an adapter
        split_vocabulary(embedding, head, tensor)


def _left_out_of(plan: dict[str, str], model: Any) -> dict[str, str]:
    """Return the styles of layers that see only this process's heads or features, which some plans do not name."""
    styles = {}
    for name, module in model.named_modules():
        parent, _, key = name.rpartition(".")
        if key in _AFTER_SPLIT_LAYER and plan.get(f"{parent}.{_AFTER_SPLIT_LAYER[key]}") == "colwise":
            if name not in plan and (list(module.children()) or any(each.ndim > 1 for each in module.parameters())):
                raise _refusal("tensor", model, f"{name} has weights for each head")
            styles[name] = "replicated_with_grad_allreduce"
    return styles


def _split_linear(layer: Any, name: str, style: str, mesh: DeviceMesh) -> None:
    """Split a linear layer. Of an adapter, one matrix is split alike, and the other stays whole on the far side."""
    make_style, split_matrix = _LINEAR_STYLES[style]
    parts = [layer]
    if hasattr(layer, "base_layer") and not getattr(layer, "lora_variant", None):
        parts = [layer.base_layer, *getattr(layer, split_matrix, {"": layer}).values()]
    for part in parts:
        if not isinstance(part, nn.Linear):
            raise InputError(
                f"train.parallel.tensor cannot split {name}, which is neither an nn.Linear nor one with plain LoRA. "
                "Use train.strategy=fsdp in its place."
            )
        parallelize_module(part, mesh, make_style())


def _sum_rotary_gradient(width: int, mesh: DeviceMesh, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """Add up the gradient of the rotary key in latent attention, which all heads share."""
    latent, rotary = output.split([output.shape[-1] - width, width], -1)
    shared = DTensor.from_local(rotary, mesh, [Replicate()], run_check=False)
    return torch.cat([latent, shared.to_local(grad_placements=[Partial()])], -1)


def split_mixtures(model: Any, mesh: Mesh) -> None:
    """Split the model's experts over `mesh["expert"]`."""
    plan = _modules_in(getattr(model, "ep_plan", None) or {}, model)
    names = [name for name, style in plan.items() if style == "ep_dispatch_experts"]
    if not names:
        raise _refusal("expert", model, "it has no experts that transformers knows how to split")
    for name in names:
        experts = model.get_submodule(name)
        if hasattr(experts, "base_layer"):
            raise _refusal("expert", model, f"{name} has an adapter. Name only other layers in task.lora")
        split_experts(experts, mesh)


def check_context(model: Any, mesh: Mesh) -> None:
    """Raise unless attention is all that the model does across tokens, and is of a kind that can be split."""
    config = model.config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if other_layers or any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules()):
        raise _refusal("context", model, "it has layers besides attention that look at other tokens")
    if not model.is_backend_compatible() or not getattr(config, "is_causal", True):
        raise _refusal("context", model, "it has an attention of its own")
    if getattr(config, "_attn_implementation", None) != "sdpa":
        raise _refusal("context", model, "that needs task.attn_implementation=sdpa")
    if getattr(model.loss_function, "__name__", "") != "ForCausalLMLoss":
        raise _refusal("context", model, "it has a loss of its own")
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        raise _refusal("context", model, "its rotary embedding follows the length of the sequence")
    if getattr(config, "attn_temperature_tuning", False):
        raise _refusal("context", model, "its attention's temperature follows a token's place in its piece")
    heads = config.num_attention_heads // mesh["tensor"].size()
    mesh.check_divides("context", heads, "attention heads on each process")


def check_pieces(model: Any, context: DeviceMesh, infer: Infer) -> None:
    """Raise unless the model gives the same logits for short rows in pieces as for the whole. Collective."""
    row = torch.arange(_PROBE_TOKENS * context.size()) % (model.config.get_text_config().vocab_size - 1)
    tokens = torch.stack([row + 1, row])  # the second is padded at its start, since some models count by the mask

    def logits(mesh: DeviceMesh | None, rows: Tensor) -> Tensor:
        rows = rows.to(model.device)
        with masks_spared(model, {"input_ids": rows, "attention_mask": (rows > 0).long()}, mesh) as inputs:
            return model(**inputs, use_cache=False).logits.float()  # type: ignore[no-any-return]

    whole = infer(partial(logits, None), tokens)
    in_pieces = joined(infer(partial(logits, context), tokens), context)
    last_alone = infer(partial(logits, None), tokens[:, -_PROBE_TOKENS:])
    effect_of_earlier_tokens = (whole[:, -_PROBE_TOKENS:] - last_alone).norm()
    if (whole - in_pieces)[:, -_PROBE_TOKENS:].norm() > _ROUND_OFF * effect_of_earlier_tokens:
        raise _refusal("context", model, "it gives other logits for a row in pieces than for the whole")


def _modules_in(plan: dict[str, str], model: nn.Module) -> dict[str, str]:
    """Return a plan's styles by the names of the model's modules. A `*` in the plan stands for one part of a name."""
    styles = {}
    for name, _ in model.named_modules():
        for pattern, style in plan.items():
            if name.count(".") == pattern.count(".") and fnmatchcase(name, pattern):
                styles[name] = style
    return styles


def _refusal(kind: str, model: Any, reason: str) -> InputError:
    return InputError(
        f"train.parallel.{kind} cannot be used with this {model.config.model_type} model: {reason}. "
        "Set it to 1, and shard the weights with train.strategy=fsdp."
    )
