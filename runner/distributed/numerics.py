"""torch's global switches that decide how a run computes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from runner.config.schema import TrainSection


@contextmanager
def numerics(train: TrainSection, device: torch.device) -> Iterator[None]:
    """Set the switches as the config says, and afterwards as they were. Left alone, cuDNN would use TF32 in fp32."""
    cudnn = torch.backends.cudnn
    with ExitStack() as undo:
        _set_tf32(undo, in_matmul=train.precision == "tf32", in_cudnn=train.precision != "fp32")
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        if threads := threads_of(train, device):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if train.exact:  # fsdp's hooks rule this path out, so no strategy may take it
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        if train.deterministic or train.exact:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            cudnn.benchmark = False
            undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        if train.exact and not train.deterministic:  # filling every new tensor with NaN changes no sound result
            filling: Any = torch.utils.deterministic
            undo.callback(setattr, filling, "fill_uninitialized_memory", filling.fill_uninitialized_memory)
            filling.fill_uninitialized_memory = False
        with torch.enable_grad():
            yield


def threads_of(train: TrainSection, device: torch.device) -> int | None:
    """The CPU threads that a run asks for. A CPU's kernels split their sums by thread, so an exact run always does."""
    return train.threads or (1 if train.exact and device.type == "cpu" else None)


def _set_tf32(undo: ExitStack, in_matmul: bool, in_cudnn: bool) -> None:
    """torch has two sets of switches, and reading an older one raises while a newer one contradicts it.

    Setting the older ones sets both, so libraries may then read either.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    # A switch that is "none" reads as the one above it, so those are cleared first.
    for switch in (
        backends,
        cudnn,
        backends.cuda.matmul,
        cudnn.conv,
        cudnn.rnn,
        mkldnn.matmul,
        mkldnn.conv,
        mkldnn.rnn,
    ):
        undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        switch.fp32_precision = "none"
    cudnn_before = True  # with the newer ones cleared, it can be read only if it is off
    with suppress(RuntimeError):
        cudnn_before = cudnn.allow_tf32
    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    undo.callback(setattr, cudnn, "allow_tf32", cudnn_before)
    torch.set_float32_matmul_precision("high" if in_matmul else "highest")
    cudnn.allow_tf32 = in_cudnn
