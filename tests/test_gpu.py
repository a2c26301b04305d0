"""What only a GPU can show."""

import pytest
import torch

import runner
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, curve, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
CUDA = "train.device=cuda", "train.deterministic=true"


@pytest.fixture(autouse=True)
def fresh_processes(pools):
    """A process group is gloo's or NCCL's for good."""
    pools.close()
    yield
    pools.close()


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3", "fsdp"])
@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=two_gpus)])
def test_plain_torch_and_exact_resumes(fit_on, strategy, processes):
    if strategy.startswith("zero"):
        pytest.importorskip("deepspeed")
    layout = *CUDA, f"train.strategy={strategy}"
    assert_close(weights(fit_on(processes, toys.language(), *layout).run_dir), toys.plain_language()[0].state_dict())
    for precision in ("fp32", "bf16", "fp16"):
        overrides = *layout, f"train.precision={precision}", "data.workers=1"
        unbroken = fit_on(processes, toys.noisy(), *overrides, f"name=unbroken-{precision}")
        for stop in (3, 99):
            resumed = fit_on(
                processes, toys.noisy(), *overrides, f"name={precision}", callbacks=[toys.interrupt_at(stop)]
            )
        assert_same_run(resumed.run_dir, unbroken.run_dir)


@two_gpus
def test_dropout_masks_do_not_depend_on_the_gpu(fit_on):
    one, two = (fit_on(count, toys.noisy(batchnorm=False), *CUDA, f"name=on{count}").run_dir for count in (1, 2))
    assert_close(weights(two), weights(one))


@two_gpus
def test_sync_batchnorm_sees_the_whole_batch(fit_on):
    overrides = *CUDA, "task.model.dropout=0", "data.drop_last=true", "data.micro_batch_size=null"
    together = fit_on(2, toys.noisy(), *overrides, "train.sync_batchnorm=true", "name=together")
    assert_close(weights(together.run_dir), weights(fit_on(1, toys.noisy(), *overrides).run_dir))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_nothing_waits_for_the_gpu_between_log_lines(precision):
    modes = [
        runner.on("after_step", lambda run, mode=mode: torch.cuda.set_sync_debug_mode(mode), once=step)
        for step, mode in [(2, "error"), (9, "default")]
    ]
    config = toys.bare(data={"batch_size": 16, "micro_batch_size": 4}, log={"every_steps": 10})
    overrides = ["train.device=cuda", "train.steps=10", "train.clip_grad_norm=1", f"train.precision={precision}"]
    try:
        result = runner.fit(
            config, overrides=overrides, task=toys.supervised(batchnorm=True), train=toys.points(400), callbacks=modes
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.step == 10


def test_fit_leaves_the_callers_cuda_generator_alone():
    torch.rand(1, device="cuda")
    before = torch.cuda.get_rng_state()
    runner.fit(toys.noisy(), overrides=CUDA)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("mode", ["true", "reduce-overhead"])
def test_compiled_training_follows_eager_training(mode):
    overrides = ["train.device=cuda", "data.drop_last=true", "data.micro_batch_size=16"]
    eager = runner.fit(toys.noisy(name="eager"), overrides=overrides)
    compiled = runner.fit(toys.noisy(), overrides=[*overrides, f"train.compile={mode}"])
    assert curve(compiled.run_dir) == pytest.approx(curve(eager.run_dir), rel=1e-3)
