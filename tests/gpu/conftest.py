"""These tests run on GPUs: real ones, or with `make test-device` two simulated ones."""

import pytest
import torch

import runner
from tests.support.pool import Pools


@pytest.fixture(scope="package", autouse=True)
def device(closed_world):
    """The override that chooses it. A single GPU is shared by all processes, over gloo."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device. `make test-device` runs it on a simulated one")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCKSTEP_SHARE_GPU", str(int(torch.cuda.device_count() == 1)))
        patch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read once, perhaps before a deterministic run sets it
        yield "train.device=cuda"


@pytest.fixture(scope="package")
def pools(device):
    """Processes of their own, since a process group is gloo's or NCCL's for good."""
    pools = Pools()
    yield pools
    pools.close()


@pytest.fixture
def waits_forbidden():
    """Handlers that make any wait for the GPU an error, from the end of step 2 to the end of step 9."""
    yield [
        runner.on("after_step", lambda run, mode=mode: torch.cuda.set_sync_debug_mode(mode), once=step)
        for step, mode in [(2, "error"), (9, "default")]
    ]
    torch.cuda.set_sync_debug_mode("default")
