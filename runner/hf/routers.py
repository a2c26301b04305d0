"""The loss that keeps the experts of a mixture equally busy."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def router_coefficient(model: Any) -> float | None:
    """Return the factor of the router's loss, or None unless the model is set to have that loss in the usual form."""
    config = getattr(model, "config", None)
    if not getattr(config, "output_router_logits", False) or getattr(config, "model_type", "") == "doge":
        return None
    return getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", None))


def router_loss(model: Any, logits: Sequence[Tensor], batch: Mapping[str, Tensor], weights: Tensor) -> Tensor:
    """Return the mean of transformers' load-balancing loss over the documents in `batch`.

    transformers takes it over all tokens that it is given together, so that it would follow the packing and the
    micro-batch size.

    Args:
        model: The mixture.
        logits: Those of each layer's router, for each token.
        batch: The micro-batch, with any mask and positions.
        weights: A document counts by the sum of its tokens' weights.
    """
    rows, length = weights.shape
    probabilities = torch.zeros(rows * length, model.num_experts, device=weights.device)
    choices = torch.zeros_like(probabilities)
    for layer_logits in logits:
        of_layer = layer_logits.flatten(0, -2).float().softmax(-1)
        probabilities = probabilities + of_layer
        choices = choices + torch.zeros_like(choices).scatter(1, of_layer.topk(model.num_experts_per_tok).indices, 1.0)

    # A document goes by the place of its first token, so the host need not know how many there are.
    places = torch.arange(rows * length, device=weights.device).view(rows, length)
    is_first = places % length == 0
    is_token = torch.ones_like(is_first)
    mask = batch.get("attention_mask")
    if mask is not None and mask.ndim == 2:
        is_token = mask != 0
    if "position_ids" in batch:
        is_first = is_first | (batch["position_ids"] == 0)
    documents = (places * is_first).cummax(1).values.flatten()
    counted = is_token.flatten()[:, None].float()

    def by_document(values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add(0, documents, values)

    sizes = by_document(counted).clamp(min=1) * len(logits)
    losses = (by_document(choices * counted) / sizes * by_document(probabilities * counted) / sizes).sum(1)
    mean: Tensor = (losses * by_document(weights.flatten().float())).sum() / weights.sum()
    return mean * int(model.num_experts)
