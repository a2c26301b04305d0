"""Makes a trace on CPU tensors keep what a GPU would. A CPU build of torch has no backward pass for fake CUDA ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from runner.data.nested import map_leaves
from runner.distributed.cuda_operators import at_least_fp32
from runner.runtime.planned_device import planning_for
from runner.runtime.torch_internals import kernels_replaced, operator_named

# The operators that CUDA's autocast runs in fp32, and the CPU's does not.
FP32_ON_CUDA = (
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2"),
    *("pow.Scalar", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "reciprocal", "rsqrt", "softplus"),
    *("layer_norm", "native_layer_norm", "group_norm", "rms_norm", "cosine_similarity", "norm.ScalarOpt_dim"),
    *("softmax.int", "log_softmax.int", "logsumexp", "linalg_vector_norm"),
    *("sum", "sum.dim_IntList", "cumsum", "cumprod"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d"),
    *("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
)
# The CPU's autocast runs these in fp32, and CUDA's leaves them alone.
FP32_ON_CPU = (
    *("cross_entropy_loss", "avg_pool3d", "max_pool3d", "_adaptive_avg_pool3d", "adaptive_max_pool3d"),
    *("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d", "replication_pad3d"),
)


@contextmanager
def as_on_gpu() -> Iterator[None]:
    """Make the CPU follow the rules of CUDA's autocast, and its kernels keep for backward what CUDA's do."""
    rules: dict[str, Any] = {}
    for name in FP32_ON_CUDA:
        rules[name] = partial(_in_fp32, operator_named(name))
    for name in FP32_ON_CPU:
        rules[name] = torch.library.fallthrough_kernel
    with kernels_replaced("AutocastCPU", rules), planning_for("cuda"), _FusedKernels():
        yield


def _in_fp32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        return operator(*map_leaves(at_least_fp32, args), **kwargs)


class _FusedKernels(TorchFunctionMode):
    """Changes the two kernels whose dropout keeps far more for backward on a CPU.

    On a GPU, dropout's mask is of bytes, and attention has none.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            if len(args) > 4:  # the fifth is dropout_p
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs["dropout_p"] = 0.0
        elif func is functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            output, _mask = torch.native_dropout(args[0], kwargs["p"], True)
            return output
        return func(*args, **kwargs)
