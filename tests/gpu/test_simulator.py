"""The simulated GPU can fail: each of these plants a fault in Lockstep, or in a few lines of torch."""

import pytest
import torch
import torch.distributed as dist

import runner
from runner.data import transfer
from runner.distributed import engine as strategy
from runner.distributed.world import World
from runner.runtime import seeds
from tests.support import simulated_gpu, toys
from tests.support.gpus import on_the_simulator
from tests.support.runs import assert_close, weights

pytestmark = on_the_simulator


def test_a_missing_stream_wait_is_a_race(device, monkeypatch):
    def without_wait(self, data):
        compute = torch.cuda.current_stream()
        return transfer.map_leaves(lambda leaf: self._copied_leaf(compute, leaf), data)

    monkeypatch.setattr(transfer.CudaTransfer, "to_device", without_wait)
    with pytest.raises(RuntimeError, match=rf"{simulated_gpu.RACE}: \w+ on stream 0 does not wait for copy_"):
        runner.fit(toys.noisy(), overrides=[device, "log.peak_tflops=0"])


def test_a_cpu_tensor_in_a_collective_is_refused(on, device):
    def fit():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(World, "sum", lambda world, values: dist.all_reduce(torch.tensor(values)))
            with pytest.raises(RuntimeError) as caught:
                runner.fit(toys.noisy(), overrides=[device])
        return str(caught.value)

    assert on(2, fit) == ["No backend type associated with device type cpu"] * 2


def test_an_unseeded_device_generator_gives_other_dropout_masks(on, device):
    def fit(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(strategy, "seed_host_and_device", lambda seed, device: seeds.seed_host(seed))
            runner.fit(toys.noisy(batchnorm=False), overrides=[device, f"name={name}"])

    on(1, lambda: fit("one"))
    on(2, lambda: fit("two"))
    with pytest.raises(AssertionError, match="not close"):
        assert_close(weights("runs/two"), weights("runs/one"))


def test_memory_that_is_freed_while_another_stream_needs_it_is_a_race():
    def free_after_use(record):
        side, x = torch.cuda.Stream(), torch.ones(3, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
        if record:
            x.record_stream(side)
        del x
        torch.empty(3, device="cuda")

    free_after_use(record=True)
    with pytest.raises(RuntimeError, match="may reuse memory that is still needed by sum"):
        free_after_use(record=False)


def test_a_collectives_result_needs_its_wait(on):
    def read(wait):
        if not dist.is_initialized():
            runner.fit(toys.noisy(), overrides=["train.device=cuda", "train.steps=1"])
        x = torch.ones(2, device="cuda")
        work = dist.all_reduce(x, async_op=True)
        if wait:
            work.wait()
        try:
            return x.tolist()
        except RuntimeError as error:
            return simulated_gpu.RACE in str(error)

    assert on(2, lambda: [read(wait=True), read(wait=False)]) == [[[2, 2], True]] * 2


def test_a_pinned_copy_arrives_only_when_the_host_waits():
    target = torch.zeros(2, pin_memory=True)
    target.copy_(torch.ones(2, device="cuda"), non_blocking=True)
    assert target.isnan().all()
    torch.cuda.synchronize()
    assert target.tolist() == [1, 1]


def test_a_run_over_the_cap_raises_torchs_own_error(device):
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_allocated() + 2**20) / total)
    try:
        runner.fit(toys.noisy(), overrides=[device, "name=small"])
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            runner.fit(toys.language(), overrides=[device, "task.width=512"])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
