"""What the GPU tests need to know of the device, and how they watch the host's waits for it."""

import warnings

import pytest
import torch

import runner
from tests.support import simulated_gpu

IS_SIMULATED = simulated_gpu.COUNT > 0
STRATEGIES = ("ddp", "fsdp", "zero1", "zero2", "zero3")

on_the_simulator = pytest.mark.skipif(not IS_SIMULATED, reason="a real GPU would not show this fault for sure")
over_nccl = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def needs_real_kernels(what):
    return pytest.mark.skipif(IS_SIMULATED, reason=f"the simulated GPU has no {what}")


def skip_unless_possible(strategy, processes):
    if strategy.startswith("zero"):
        pytest.importorskip("deepspeed", reason="needs DeepSpeed")
        if torch.cuda.device_count() < processes:
            pytest.skip("DeepSpeed gives each process a GPU of its own")


def waits_in_a_step(config, overrides, **objects):
    """Train for five steps, and return where the host waited between the ends of the third and the fourth."""
    watch = [
        runner.on("after_step", lambda run: torch.cuda.set_sync_debug_mode("warn"), once=3),
        runner.on("after_step", lambda run: torch.cuda.set_sync_debug_mode("default"), once=4),
    ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runner.fit(config, overrides=[*overrides, "train.steps=5", "log.every_steps=100"], callbacks=watch, **objects)
    return [
        f"{warning.filename}:{warning.lineno}"
        for warning in caught
        if "called a synchronizing CUDA operation" in str(warning.message)
    ]
