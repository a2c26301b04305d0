"""torch's global switches that decide how a run computes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runner.config.schema import Config


@contextmanager
def numerics(config: Config) -> Iterator[None]:
    """Left alone, cuDNN would use TF32 in what the config calls fp32."""
    train, cudnn = config.train, torch.backends.cudnn
    before = torch.get_float32_matmul_precision(), cudnn.allow_tf32, cudnn.benchmark
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.set_float32_matmul_precision("high" if train.precision == "tf32" else "highest")
    cudnn.allow_tf32 = train.precision != "fp32"
    if train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        cudnn.allow_tf32, cudnn.benchmark = before[1:]
        if train.deterministic:
            torch.use_deterministic_algorithms(was_deterministic)
