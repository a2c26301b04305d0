"""The bundled GPT in bf16, through each way of starting it."""

import pytest
import torch

import runner
from tests.support import simulated_gpu, toys, tuned_job
from tests.support.commands import lockstep
from tests.support.exact import assert_same_bits
from tests.support.gpus import IS_SIMULATED, STRATEGIES, skip_unless_possible
from tests.support.runs import assert_same_run, curve, history, summary

SMALL = [
    *("task.model={width: 32, layers: 2, heads: 2, dropout: 0.1}", "task.sample_bytes=4", "train.precision=bf16"),
    *("data.batch_size=8", "data.micro_batch_size=2", "data.limit_val=1", "train.steps=6", "eval.every_steps=3"),
    "log={every_steps: 2, peak_tflops: 1, wandb: {mode: disabled}}",
]


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_it_goes_through_a_stop_and_a_resume(fit_on, device, strategy, processes):
    skip_unless_possible(strategy, processes)
    exact = strategy != "zero3"  # which refuses it

    def fit(processes, name, *overrides, **objects):
        return fit_on(processes, "gpt", *SMALL, device, f"name={name}", *overrides, **objects)

    def stopped_and_resumed(name, *overrides):
        overrides = f"train.strategy={strategy}", *overrides
        assert fit(processes, name, *overrides, callbacks=[toys.interrupt_at(3)]).status == "interrupted"
        return fit(processes, name, *overrides)

    reference = fit(1, "reference", "train.exact=true")
    usual = stopped_and_resumed("usual", "train.deterministic=true")
    assert curve(usual.run_dir) == pytest.approx(curve(reference.run_dir), rel=2**-8)
    if exact:
        assert_same_bits(stopped_and_resumed("exact", "train.exact=true").run_dir, reference.run_dir)
    else:
        unbroken = fit(processes, "unbroken", f"train.strategy={strategy}", "train.deterministic=true")
        assert_same_run(usual.run_dir, unbroken.run_dir)


def stop_after_step_three():
    return toys.interrupt_at(3)


def test_the_command_moves_a_run_from_two_gpus_to_one_and_keeps_its_fingerprint(device):
    job = [*SMALL, device, "train.exact=true"]
    stop = f"callbacks=[{{_target_: {__name__}.stop_after_step_three}}]"
    output = lockstep("run", "gpt", *job, stop, "train.strategy=fsdp", "--processes=2", code=75)
    output += lockstep("run", "gpt", *job, stop, "--processes=1")
    assert torch.cuda.get_device_name() in output and simulated_gpu.RACE not in output
    assert [launch["processes"] for launch in history("runs/gpt", "start")] == [2, 1]
    assert summary("runs/gpt")["fingerprint"] == runner.fit("gpt", overrides=[*job, "name=unbroken"]).fingerprint


def test_debug_mode_takes_the_gpu():
    devices = set()
    note = runner.on("after_step", lambda run: devices.update(weight.device.type for weight in run.task.parameters()))
    assert runner.fit("gpt", overrides=SMALL, callbacks=[note], debug=True).status == "finished"
    assert devices == {"cuda"}


def test_compiled_under_accelerate_it_follows_the_eager_run(device):
    layouts = [(1, "ddp"), (2, "ddp"), (2, "fsdp")]
    tuned_job.assert_compiled_runs_follow_the_eager_one(device, layouts, full_size=not IS_SIMULATED)
