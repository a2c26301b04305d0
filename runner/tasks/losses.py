"""Cross-entropy over a large vocabulary, without ever holding the whole logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils.checkpoint import checkpoint

from runner.runtime.planned_device import device_kind
from runner.tasks.task import IGNORED

# How many logits are computed at a time. A GPU needs the larger chunk for its matrix products to run at full speed.
_CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**26}
_COMPILED_CHUNK_FACTOR = 4  # compiled code keeps no fp32 copies of a chunk
_FP16_HEADROOM = 64  # a sum over a chunk's rows must not overflow, since no loss scale could bring it back

Group = dist.ProcessGroup | None


class SplitOutputLayer(nn.Linear):
    """An output layer whose words are shared out among processes. Its parameters are `DTensor`s, split by rows."""

    def forward(self, hidden: Tensor) -> Tensor:
        return logits_of(hidden, self)


def logits_of(hidden: Tensor, head: nn.Linear) -> Tensor:
    """Return `head(hidden)` for all words, without calling the module."""
    weight: Any = head.weight
    if not isinstance(head, SplitOutputLayer):
        return functional.linear(hidden, weight, head.bias)
    shared = type(weight).from_local(hidden, weight.device_mesh, run_check=False)
    logits: Any = functional.linear(shared, weight, head.bias)
    return logits.full_tensor()  # type: ignore[no-any-return]


def linear_cross_entropy(hidden: Tensor, head: nn.Linear, labels: Tensor, denominator: Tensor | None = None) -> Tensor:
    """Return the mean cross-entropy of `head(hidden)`, over the labels that are not -100.

    `hidden` has one vector for each label. Logits that fit in one chunk are computed the usual way. With a
    `denominator`, the sum is divided by that, and not by the count of labels, which may then be zero.
    """
    if denominator is None and not torch.compiler.is_compiling() and has_torch_function((hidden,)):
        return handle_torch_function(linear_cross_entropy, (hidden,), hidden, head, labels)  # to count its labels
    hidden = hidden.flatten(0, -2)
    labels = labels.flatten()
    weight: Any = head.weight
    bias: Any = head.bias
    group = None  # of the processes that share the vocabulary
    if isinstance(head, SplitOutputLayer):
        group = weight.device_mesh.get_group()
        weight = weight.to_local()
        bias = None if bias is None else bias.to_local()

    chunk_elements = _CHUNK_ELEMENTS[device_kind(hidden)]
    if torch.compiler.is_compiling():
        chunk_elements *= _COMPILED_CHUNK_FACTOR
    chunk_count = _divide_rounding_up(len(hidden) * len(weight), chunk_elements)
    if chunk_count <= 1 and group is None:
        logits = functional.linear(hidden, weight, bias).float()
        if denominator is None:
            return functional.cross_entropy(logits, labels)
        return functional.cross_entropy(logits, labels, reduction="sum") / denominator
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
        # torch's own, from 2.13 on, rounds the loss itself to its inputs' type, and cannot be compiled.
        suits_torch = dtype == torch.float32 and group is None and denominator is None and torch.is_grad_enabled()
        if suits_torch and hasattr(nn, "LinearCrossEntropyOptions") and not torch.compiler.is_compiling():
            options = nn.LinearCrossEntropyOptions(batch_chunk_size=chunk_rows, allow_retain_graph=True)
            return functional.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, options=options)
        if denominator is None:
            denominator = (labels != IGNORED).sum()
        if not torch.is_grad_enabled():
            return _summed_loss(hidden, weight, bias, labels, chunk_rows, group) / denominator
        return _ChunkedCrossEntropy.apply(hidden, weight, bias, labels, denominator, chunk_rows, group)  # type: ignore[no-any-return, no-untyped-call]


def in_chunks(function: Callable[..., Tensor], tensors: Sequence[Tensor], words: int) -> Tensor:
    """Return `function(*tensors)`, which makes `words` logits of each row, a chunk of rows at a time.

    The backward pass computes a chunk's logits again, unless there is only one.
    """
    chunk_rows = max(1, _CHUNK_ELEMENTS[device_kind(tensors[-1])] // words)
    if len(tensors[0]) <= chunk_rows:
        return function(*tensors)
    results = []
    for chunks in zip(*(tensor.split(chunk_rows) for tensor in tensors), strict=True):
        results.append(checkpoint(function, *chunks, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(results)


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _log_probabilities(hidden: Tensor, weight: Tensor, bias: Tensor | None, group: Group) -> Tensor:
    """Return the log-probabilities of this process's words."""
    logits = functional.linear(hidden, weight, bias).float()
    if group is None:
        return logits.log_softmax(-1)
    own = logits.logsumexp(-1)
    by_process = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(by_process, own, group)
    return logits.sub_(torch.stack(by_process).logsumexp(0)[:, None])


def _own_labels(labels: Tensor, words: int, group: Group) -> Tensor:
    """Return the labels as numbers among this process's `words`. Those of the other processes are ignored."""
    if group is None:
        return labels
    own = labels - dist.get_rank(group) * words
    is_word = labels < words * dist.get_world_size(group)  # any other must fail, as it does on one process
    return own.masked_fill(is_word & ((own < 0) | (own >= words)), IGNORED)


def _over_processes(part: Tensor, group: Group) -> Tensor:
    if group is not None:
        dist.all_reduce(part, group=group)
    return part


def _summed_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, chunk_rows: int, group: Group
) -> Tensor:
    total = torch.zeros((), device=weight.device)
    labels = _own_labels(labels, len(weight), group)
    for chunk, chunk_labels in zip(hidden.split(chunk_rows), labels.split(chunk_rows), strict=True):
        log_probabilities = _log_probabilities(chunk, weight, bias, group)
        total = total + functional.nll_loss(log_probabilities, chunk_labels, reduction="sum")
    return _over_processes(total, group)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Works out each chunk's gradients while its logits are at hand, so no matrix product is done twice.

    The gradients that `forward` saves are those of the summed loss. If they were divided by the label count before the
    loss scale is known, fp16 would flush them to zero.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        denominator: Tensor,
        chunk_rows: int,
        group: Group,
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
            own_labels = _own_labels(chunk_labels, len(weight), group)
            log_probabilities = _log_probabilities(chunk, weight, bias, group)
            total = total + functional.nll_loss(log_probabilities, own_labels, reduction="sum")

            # The logits' gradient is the probabilities, less 1 at the label. It is made in place, to save memory.
            is_label = vocabulary == own_labels[:, None]
            is_ignored = (chunk_labels == IGNORED)[:, None]
            logits_gradient = log_probabilities.exp_().add_(is_label, alpha=-1).masked_fill_(is_ignored, 0)
            logits_gradient = logits_gradient.to(weight.dtype)
            del log_probabilities

            hidden_gradients.append(logits_gradient @ weight)
            if weight_gradient is not None:
                weight_gradient.add_(logits_gradient.T @ (chunk / headroom), alpha=headroom)
            if bias_gradient is not None:
                bias_gradient += logits_gradient.sum(0, dtype=torch.float32)

        hidden_gradient = _over_processes(torch.cat(hidden_gradients), group)
        ctx.save_for_backward(denominator, hidden_gradient, weight_gradient, bias_gradient)
        ctx.dtype = weight.dtype
        return _over_processes(total, group) / denominator

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        denominator, hidden_gradient, weight_gradient, bias_gradient = ctx.saved_tensors
        scale = loss_gradient / denominator

        def scaled(gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            return (gradient.float() * scale).to(ctx.dtype)  # type: ignore[no-any-return]

        return scaled(hidden_gradient), scaled(weight_gradient), scaled(bias_gradient), None, None, None, None
