"""Cross-entropy over a large vocabulary, without ever holding the whole logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from runner.runtime.planned_device import device_kind
from runner.tasks.task import IGNORED

# How many logits are computed at a time. A GPU needs the larger chunk for its matrix products to run at full speed.
_CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**26}
_COMPILED_CHUNK_FACTOR = 4  # compiled code keeps no fp32 copies of a chunk
_FP16_HEADROOM = 64  # a sum over a chunk's rows must not overflow, since no loss scale could bring it back


def linear_cross_entropy(hidden: Tensor, head: nn.Linear, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of `head(hidden)`, over the labels that are not -100.

    `hidden` has one vector for each label. Logits that fit in one chunk are computed the usual way.
    """
    if not torch.compiler.is_compiling() and has_torch_function((hidden,)):  # so that its labels can be counted
        return handle_torch_function(linear_cross_entropy, (hidden,), hidden, head, labels)
    hidden = hidden.flatten(0, -2)
    labels = labels.flatten()
    weight: Tensor = head.weight
    bias: Tensor | None = head.bias

    chunk_elements = _CHUNK_ELEMENTS[device_kind(hidden)]
    if torch.compiler.is_compiling():
        chunk_elements *= _COMPILED_CHUNK_FACTOR
    chunk_count = _divide_rounding_up(len(hidden) * head.out_features, chunk_elements)
    if chunk_count <= 1:
        return functional.cross_entropy(functional.linear(hidden, weight, bias).float(), labels)
    chunk_rows = _divide_rounding_up(len(hidden), chunk_count)

    device_type = hidden.device.type
    dtype = weight.dtype
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    with torch.autocast(device_type, enabled=False):
        hidden = hidden.to(dtype)
        weight = weight.to(dtype)
        if bias is not None:
            bias = bias.to(dtype)
        if not torch.is_grad_enabled():
            return _loss_without_gradients(hidden, weight, bias, labels, chunk_rows)
        # torch's own, from 2.13 on, rounds the loss itself to its inputs' type, and cannot be compiled.
        if dtype == torch.float32 and hasattr(nn, "LinearCrossEntropyOptions") and not torch.compiler.is_compiling():
            options = nn.LinearCrossEntropyOptions(batch_chunk_size=chunk_rows, allow_retain_graph=True)
            return functional.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, options=options)
        return _ChunkedCrossEntropy.apply(hidden, weight, bias, labels, chunk_rows)  # type: ignore[no-any-return, no-untyped-call]


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _log_probabilities(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(hidden, weight, bias).float().log_softmax(-1)


def _loss_without_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, chunk_rows: int
) -> Tensor:
    total: Tensor | int = 0
    for chunk, chunk_labels in zip(hidden.split(chunk_rows), labels.split(chunk_rows), strict=True):
        total = total + functional.nll_loss(_log_probabilities(chunk, weight, bias), chunk_labels, reduction="sum")
    return total / (labels != IGNORED).sum()


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Works out each chunk's gradients while its logits are at hand, so no matrix product is done twice.

    The gradients that `forward` saves are those of the summed loss. If they were divided by the label count before the
    loss scale is known, fp16 would flush them to zero.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, chunk_rows: int
    ) -> Tensor:
        vocabulary = torch.arange(len(weight), device=weight.device)
        total = torch.zeros((), device=weight.device)
        headroom = _FP16_HEADROOM if weight.dtype == torch.float16 else 1

        hidden_gradients = []
        weight_gradient = None
        bias_gradient = None
        if weight.requires_grad:
            weight_gradient = torch.zeros_like(weight, dtype=torch.float32)
        if bias is not None and bias.requires_grad:
            bias_gradient = torch.zeros_like(bias, dtype=torch.float32)

        for chunk, chunk_labels in zip(hidden.split(chunk_rows), labels.split(chunk_rows), strict=True):
            log_probabilities = _log_probabilities(chunk, weight, bias)
            total = total + functional.nll_loss(log_probabilities, chunk_labels, reduction="sum")

            # The logits' gradient is the probabilities, less 1 at the label. It is made in place, to save memory.
            is_label = vocabulary == chunk_labels[:, None]
            is_ignored = (chunk_labels == IGNORED)[:, None]
            logits_gradient = log_probabilities.exp_().add_(is_label, alpha=-1).masked_fill_(is_ignored, 0)
            logits_gradient = logits_gradient.to(weight.dtype)
            del log_probabilities

            hidden_gradients.append(logits_gradient @ weight)
            if weight_gradient is not None:
                weight_gradient.add_(logits_gradient.T @ (chunk / headroom), alpha=headroom)
            if bias_gradient is not None:
                bias_gradient += logits_gradient.sum(0, dtype=torch.float32)

        label_count = (labels != IGNORED).sum()
        ctx.save_for_backward(label_count, torch.cat(hidden_gradients), weight_gradient, bias_gradient)
        ctx.dtype = weight.dtype
        return total / label_count

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        label_count, hidden_gradient, weight_gradient, bias_gradient = ctx.saved_tensors
        scale = loss_gradient / label_count

        def scaled(gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            return (gradient.float() * scale).to(ctx.dtype)  # type: ignore[no-any-return]

        return scaled(hidden_gradient), scaled(weight_gradient), scaled(bias_gradient), None, None
