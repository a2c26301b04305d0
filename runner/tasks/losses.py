"""Cross-entropy over a large vocabulary, without ever holding the whole logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.runtime.planned_device import device_kind
from runner.tasks.task import IGNORED

# Logits at a time. A GPU needs the larger piece for its matrix products to run at full speed.
_CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**26}
_COMPILED_CHUNK_FACTOR = 4  # compiled code keeps no fp32 copies of a chunk
_FP16_HEADROOM = 64  # a sum over a chunk's rows must not overflow, since no loss scale could bring it back


def linear_cross_entropy(hidden: Tensor, head: nn.Linear, labels: Tensor) -> Tensor:
    """The mean cross-entropy of `head(hidden)`, over the labels that are not -100.

    `hidden` has one vector for each label. Logits that fit in one chunk are computed the usual way.
    """
    hidden, labels, kind = hidden.flatten(0, -2), labels.flatten(), hidden.device.type
    elements = _CHUNK_ELEMENTS[device_kind(hidden)] * (_COMPILED_CHUNK_FACTOR if torch.compiler.is_compiling() else 1)
    chunks = -(-len(hidden) * head.out_features // elements)
    weight: Tensor = head.weight
    bias: Tensor | None = head.bias
    if chunks <= 1:
        return functional.cross_entropy(functional.linear(hidden, weight, bias).float(), labels)
    rows = -(-len(hidden) // chunks)
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    with torch.autocast(kind, enabled=False):
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)
        if not torch.is_grad_enabled():
            pieces = zip(hidden.split(rows), labels.split(rows), strict=True)
            total = sum(_summed_loss(functional.linear(part, weight, bias).float(), own)[0] for part, own in pieces)
            return total / (labels != IGNORED).sum()
        # torch's own, from 2.13 on, rounds the loss itself to its inputs' type, and cannot be compiled.
        if dtype == torch.float32 and hasattr(nn, "LinearCrossEntropyOptions") and not torch.compiler.is_compiling():
            options = nn.LinearCrossEntropyOptions(batch_chunk_size=rows, allow_retain_graph=True)
            return functional.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, options=options)
        return _ChunkedCrossEntropy.apply(hidden, weight, bias, labels, rows)  # type: ignore[no-any-return, no-untyped-call]


def _summed_loss(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of a chunk's losses, and its log-probabilities."""
    log_probabilities = logits.log_softmax(-1)
    return functional.nll_loss(log_probabilities, labels, reduction="sum"), log_probabilities


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Works out each chunk's gradients while its logits are at hand, so no matrix product is done twice.

    They are those of the summed loss. Divided by the label count before the loss scale is known, fp16 would flush
    them to zero.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, rows: int) -> Tensor:
        words = torch.arange(len(weight), device=weight.device)
        total = torch.zeros((), device=weight.device)
        headroom = _FP16_HEADROOM if weight.dtype == torch.float16 else 1
        of_hidden = []
        of_weight = torch.zeros_like(weight, dtype=torch.float32) if weight.requires_grad else None
        of_bias = torch.zeros_like(bias, dtype=torch.float32) if bias is not None and bias.requires_grad else None
        for part, own in zip(hidden.split(rows), labels.split(rows), strict=True):
            loss, log_probabilities = _summed_loss(functional.linear(part, weight, bias).float(), own)
            total = total + loss
            is_label, is_ignored = words == own[:, None], (own == IGNORED)[:, None]
            of_logits = log_probabilities.exp_().add_(is_label, alpha=-1).masked_fill_(is_ignored, 0).to(weight.dtype)
            del log_probabilities
            of_hidden.append(of_logits @ weight)
            if of_weight is not None:
                of_weight.add_(of_logits.T @ (part / headroom), alpha=headroom)
            if of_bias is not None:
                of_bias += of_logits.sum(0, dtype=torch.float32)
        count = (labels != IGNORED).sum()
        ctx.save_for_backward(count, torch.cat(of_hidden), of_weight, of_bias)
        ctx.dtype = weight.dtype
        return total / count

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        count, *sums = ctx.saved_tensors
        scale = gradient / count
        return *(None if each is None else (each.float() * scale).to(ctx.dtype) for each in sums), None, None
