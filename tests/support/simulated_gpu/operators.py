"""Stand-ins for what CUDA has and the CPU does not: fused attention, fused RNN cells, SyncBatchNorm and Triton."""

import warnings

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def install():
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("scaled_dot_product_attention", _attention, key)
        _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    _library.impl("_flash_attention_forward", _varlen_forward, "CUDA")
    _library.impl("_flash_attention_backward", _varlen_backward, "CUDA")
    _library.impl("_use_cudnn_ctc_loss", lambda *args: False, "CUDA")
    _library.impl("_use_miopen_ctc_loss", lambda *args: False, "CUDA")
    with warnings.catch_warnings(action="ignore"):  # the fallback has kernels for these already
        _library.impl("histc", _histogram, "CUDA")
        _library.impl("_grouped_mm", _grouped_product, "CUDA")
    _library.impl("batch_norm_stats", _batch_norm_stats, "CUDA")
    _library.impl("batch_norm_gather_stats_with_counts", _batch_norm_gather_stats, "CUDA")
    _library.impl("batch_norm_elemt", _batch_norm_apply, "CUDA")
    _library.impl("batch_norm_backward_reduce", _batch_norm_backward_reduce, "CUDA")
    _library.impl("batch_norm_backward_elemt", _batch_norm_backward_apply, "CUDA")
    torch._TorchCompileInductorWrapper.__call__ = _compile


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Like CUDA's fused kernels, the CPU's flash kernel keeps no matrix of scores. It has no dropout, though."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    fits_flash = (
        dropout_p == 0
        and all(tensor.dim() == 4 and tensor.stride(-1) == 1 and tensor.numel() for tensor in (query, key, value))
        and query.shape[0] == key.shape[0]
        and query.shape[-1] == value.shape[-1]
        and (attn_mask is None or (attn_mask.dim() in (2, 4) and not attn_mask.requires_grad))
    )
    if fits_flash:
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    math = aten._scaled_dot_product_attention_math
    return math(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _varlen_forward(query, key, value, bounds, key_bounds, longest, longest_key, dropout, is_causal, _, **options):
    """Flash attention over documents that are laid end to end, each tensor as (tokens, heads, width)."""
    assert query.dtype in (torch.bfloat16, torch.float16) and bounds.dtype == torch.int32 and not dropout
    output, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(
        *map(_as_one_row, (query, key, value)),
        attn_mask=_varlen_mask(query, bounds, is_causal),
        scale=options.get("scale"),
    )
    unused = query.new_empty(0)
    return _as_tokens(output), logsumexp[0].contiguous(), unused, unused, unused


def _varlen_backward(gradient, query, key, value, output, logsumexp, bounds, *others, **options):
    is_causal = others[4]
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *map(_as_one_row, (gradient, query, key, value, output)),
        logsumexp[None],
        0.0,
        False,
        attn_mask=_varlen_mask(query, bounds, is_causal),
        scale=options.get("scale"),
    )
    return tuple(map(_as_tokens, gradients))


def _varlen_mask(query, bounds, is_causal):
    documents = torch.bucketize(torch.arange(len(query), device=query.device), bounds, right=True)
    visible = documents[:, None] == documents
    return torch.where(visible.tril() if is_causal else visible, 0.0, -torch.inf).to(query.dtype)


def _as_one_row(tensor):
    return tensor.transpose(0, 1)[None]


def _as_tokens(tensor):
    return tensor[0].transpose(0, 1).contiguous()


def _grouped_product(rows, matrices, *others):
    """In bf16, CUDA has a kernel that does not wait for the groups' bounds. In other types it reads them, as here."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("default" if rows.dtype == torch.bfloat16 else mode)
    try:
        on_host = [value.cpu() if isinstance(value, torch.Tensor) else value for value in (rows, matrices, *others)]
        return aten._grouped_mm(*on_host).to(rows.device)
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates = input_gates + input_bias
        hidden_gates = hidden_gates + hidden_bias
    input_reset, input_update, input_new = input_gates.chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = hidden_gates.chunk(3, 1)
    candidate = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return candidate + (input_update + hidden_update).sigmoid() * (hidden - candidate), input_gates


# SyncBatchNorm's five kernels. With the channels last, a vector of one value for each channel broadcasts.


def _histogram(values, bins=100, low=0, high=0):
    """CUDA's takes integers too."""
    edges = torch.linspace(low, high, bins + 1, device=values.device)
    values = values.flatten()[:, None]
    is_below_end = torch.cat([values < edges[1:-1], values <= edges[-1:]], dim=1)
    return ((values >= edges[:-1]) & is_below_end).sum(0).to(values.dtype)


def _rows(tensor):
    return tensor.movedim(1, -1).flatten(0, -2).float()


def _batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(_rows(x), 0, correction=0)
    return mean, (variance + eps).rsqrt()


def _batch_norm_gather_stats(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _batch_norm_apply(x, weight, bias, mean, inverse_std, eps):
    y = (x.movedim(1, -1) - mean) * inverse_std
    if weight is not None:
        y = y * weight + bias
    return y.movedim(-1, 1).to(x.dtype)


def _batch_norm_backward_reduce(gradient, x, mean, inverse_std, weight, *wanted):
    total = _rows(gradient).sum(0)
    centred_total = (_rows(gradient) * (_rows(x) - mean)).sum(0)
    return total, centred_total, centred_total * inverse_std, total.clone()


def _batch_norm_backward_apply(gradient, x, mean, inverse_std, weight, total, centred_total, counts):
    centred = x.movedim(1, -1) - mean
    result = (gradient.movedim(1, -1) - (total + centred * inverse_std**2 * centred_total) / counts.sum()) * inverse_std
    if weight is not None:
        result = result * weight
    return result.movedim(-1, 1).to(x.dtype)


def _compile(wrapper, graph, inputs, compile_with_inductor=torch._TorchCompileInductorWrapper.__call__, **options):
    """Dynamo and AOTAutograd run as usual. The graphs that they make for the device then run kernel by kernel."""
    values = [*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
    if any(isinstance(value, torch.Tensor) and value.is_cuda for value in values):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
    return compile_with_inductor(wrapper, graph, inputs, **options)
