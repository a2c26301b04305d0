"""Operators that CUDA refuses in mixed precision or in a deterministic run, and one that autocast does not know.

They are replaced in torch's dispatcher while a run lasts. That reaches every way of calling them, a library's too, and
costs other operators nothing.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.data.nested import map_leaves, tensors_in
from runner.runtime import console
from runner.runtime.torch_internals import grouped_mm, kernels_replaced, operator_named

aten = torch.ops.aten

# Kernels that CUDA has no deterministic form of, in some or all versions of torch.
_NONDETERMINISTIC = (
    "_adaptive_avg_pool2d_backward",
    "_adaptive_avg_pool3d_backward",
    "_ctc_loss_backward",
    "_ctc_loss_backward.Tensor",
    "adaptive_max_pool2d_backward",
    "avg_pool3d_backward",
    "bincount",
    "fractional_max_pool2d_backward",
    "fractional_max_pool3d_backward",
    "grid_sampler_2d_backward",
    "grid_sampler_3d_backward",
    "histc",
    "max_pool3d_with_indices_backward",
    "reflection_pad1d_backward",
    "reflection_pad2d_backward",
    "reflection_pad3d_backward",
    "upsample_bicubic2d_backward",
    "upsample_linear1d_backward",
    "upsample_trilinear3d_backward",
)


@contextmanager
def cuda_as_permissive_as_cpu(deterministic: bool) -> Iterator[None]:
    """Have CUDA run these operators in a `with` block.

    Those that it has no deterministic kernel of are replaced only if `deterministic` is set.
    """
    with ExitStack() as stack:
        stack.enter_context(kernels_replaced("AutocastCUDA", {"binary_cross_entropy": _binary_cross_entropy_in_fp32}))
        if deterministic:
            stack.enter_context(kernels_replaced("AutogradCUDA", {"nll_loss2d": _nll_loss_by_rows}))
            stack.enter_context(kernels_replaced("CUDA", _deterministic_kernels()))
        yield


def grouped_products_in_bf16(device: torch.device) -> AbstractContextManager[None]:
    """Have autocast round the products of a mixture's experts. In fp32, a GPU makes them one by one, and waits."""
    return kernels_replaced(f"Autocast{device.type.upper()}", {"_grouped_mm": _grouped_product_in_bf16})


def suits_grouped_bf16(matrices: Tensor) -> bool:
    """Return whether a stack of matrices can go into a grouped product in bf16, whose rows must fill 16 bytes."""
    return all(size % 8 == 0 for size in matrices.shape[-2:])


def _grouped_product_in_bf16(rows: Tensor, matrices: Tensor, *args: Any) -> Tensor:
    dtype = torch.bfloat16 if suits_grouped_bf16(matrices) else matrices.dtype
    with torch.autocast(rows.device.type, enabled=False):
        return grouped_mm(rows.to(dtype), matrices.to(dtype), *args)


def _deterministic_kernels() -> dict[str, Any]:
    """Return what replaces CUDA's kernels in a deterministic run, by the operator's name."""
    kernels: dict[str, Any] = {"nll_loss2d": _nll_loss_by_rows}
    warned: set[str] = set()
    for name in _NONDETERMINISTIC:
        cuda_kernel = torch.library.get_kernel(f"aten::{name}", "CUDA")
        kernels[name] = partial(_on_cpu_if_refused, name, cuda_kernel, warned)
    return kernels


def _binary_cross_entropy_in_fp32(probabilities: Tensor, target: Tensor, *args: Any) -> Tensor:
    """Compute this loss in fp32, as the CPU's autocast does. CUDA's raises."""
    with torch.autocast("cuda", enabled=False):
        widened = map_leaves(at_least_fp32, (probabilities, target, *args))
        loss: Tensor = aten.binary_cross_entropy(*widened)
    return loss


def at_least_fp32(tensor: Tensor) -> Tensor:
    """Widen a tensor of 16-bit floats, as autocast does, and leave any other alone."""
    if tensor.dtype in (torch.bfloat16, torch.float16):
        return tensor.float()
    return tensor


def _nll_loss_by_rows(log_probabilities: Tensor, target: Tensor, *args: Any) -> Tensor:
    """Compute the loss with each pixel or token as a row. Only then does CUDA sum it in a fixed order."""
    expected = log_probabilities.shape[:1] + log_probabilities.shape[2:]
    if target.shape != expected:
        raise RuntimeError(f"Expected target size {list(expected)}, got {list(target.shape)}")
    rows = log_probabilities.movedim(1, -1).flatten(0, -2)
    loss: Tensor = aten.nll_loss(rows, target.flatten(), *args)
    if loss.ndim > 0:  # with reduction="none"
        return loss.view(target.shape)
    return loss


def _on_cpu_if_refused(name: str, cuda_kernel: Any, warned: set[str], *args: Any, **kwargs: Any) -> Any:
    """Call an operator's CUDA kernel, or its CPU kernel if torch refuses the first as not deterministic."""
    try:
        return cuda_kernel.call_boxed(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)
    except RuntimeError as error:
        if "does not have a deterministic implementation" not in str(error):
            raise
    if name not in warned:
        warned.add(name)
        console.warn(f"CUDA has no deterministic kernel of {name}, so the CPU computes it, which is slower.")
    device = next(tensors_in(args)).device
    operator = operator_named(name)
    result = operator(*map_leaves(Tensor.cpu, args), **map_leaves(Tensor.cpu, kwargs))
    return map_leaves(lambda tensor: tensor.to(device), result)
