"""torch's global switches that decide how a run computes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from runner.config.schema import TrainSection
from runner.distributed.cuda_operators import cuda_as_permissive_as_cpu
from runner.runtime import environment

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@contextmanager
def numerics(train: TrainSection, device: torch.device) -> Iterator[None]:
    """Set torch's switches as the config says for a `with` block, and afterwards as they were."""
    is_deterministic = train.deterministic or train.exact
    with ExitStack() as undo:
        # Left alone, cuDNN would use TF32 in fp32.
        _set_tf32(undo, in_matmul=train.precision == "tf32", in_cudnn=train.precision != "fp32")
        _restore_later(undo, torch.backends.cudnn, "benchmark")
        threads = threads_of(train)
        if threads:
            _set_threads(undo, threads)
        if is_deterministic:
            _set_deterministic(undo)
        if train.exact:
            _set_exact(undo, train)
        if device.type == "cuda":
            undo.enter_context(cuda_as_permissive_as_cpu(is_deterministic))
        with torch.enable_grad():
            yield


def threads_of(train: TrainSection) -> int | None:
    """Return the number of CPU threads that a run asks for, if it does.

    A CPU's kernels split their sums by thread, so an exact run always asks. That holds beside a GPU too, where the
    CPU still makes the first weights and the samples.
    """
    if train.threads:
        return train.threads
    if train.exact:
        return 1
    return None


def _restore_later(undo: ExitStack, owner: Any, name: str) -> None:
    """Have `undo` give an attribute back the value that it has at this moment."""
    undo.callback(setattr, owner, name, getattr(owner, name))


def _set_threads(undo: ExitStack, threads: int) -> None:
    """Set torch's threads, those of the libraries that are loaded, such as NumPy's BLAS, and those of later ones."""
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    undo.enter_context(threadpool_limits(threads))
    torch.set_num_threads(threads)
    for variable in _THREAD_VARIABLES:
        undo.enter_context(environment.setting(variable, str(threads)))


def _set_deterministic(undo: ExitStack) -> None:
    """Have every kernel give the same bits each time that it is given the same input."""
    undo.enter_context(environment.default("CUBLAS_WORKSPACE_CONFIG", ":4096:8"))
    undo.enter_context(environment.setting("FLASH_ATTENTION_DETERMINISTIC", "1"))  # transformers passes it on
    torch.backends.cudnn.benchmark = False
    undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
    torch.use_deterministic_algorithms(True)


def _set_exact(undo: ExitStack, train: TrainSection) -> None:
    """Turn off what would make a result depend on the strategy or on the number of processes."""
    # fsdp's hooks rule attention's fast path out, so no strategy may take it.
    undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    # Autograd orders its nodes by a counter that each thread has of its own. With a derivative in the loss, a GPU's
    # backward thread makes some nodes, and the order of additions would follow how many passes the process has made.
    undo.enter_context(torch.autograd.set_multithreading_enabled(False))
    if not train.deterministic:  # filling every new tensor with NaN changes no sound result
        filling: Any = torch.utils.deterministic
        _restore_later(undo, filling, "fill_uninitialized_memory")
        filling.fill_uninitialized_memory = False


def _set_tf32(undo: ExitStack, in_matmul: bool, in_cudnn: bool) -> None:
    """Allow or forbid TF32 in matrix products and in cuDNN.

    torch has two sets of switches, and reading an older one raises while a newer one contradicts it. Setting the older
    ones sets both, so libraries may then read either.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    # A switch that is "none" reads as the one above it, so those are cleared first.
    newer_switches = (
        backends,
        cudnn,
        backends.cuda.matmul,
        cudnn.conv,
        cudnn.rnn,
        mkldnn.matmul,
        mkldnn.conv,
        mkldnn.rnn,
    )
    for switch in newer_switches:
        _restore_later(undo, switch, "fp32_precision")
        switch.fp32_precision = "none"

    try:
        cudnn_before = cudnn.allow_tf32
    except RuntimeError:  # with the newer ones cleared, it can be read only if it is off
        cudnn_before = True
    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    undo.callback(setattr, cudnn, "allow_tf32", cudnn_before)
    torch.set_float32_matmul_precision("high" if in_matmul else "highest")
    cudnn.allow_tf32 = in_cudnn
