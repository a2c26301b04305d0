"""Training on the device: the promise under each strategy, and what must not make the host wait."""

import importlib.util

import pytest
import torch

import runner
from tests.support import toys
from tests.support.exact import assert_same_bits, mixed, through
from tests.support.language_models import causal_lm, token_rows
from tests.support.runs import assert_close, assert_same_run, curve, json_lines, weights

on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU shows it")
over_nccl = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
EXACT = "train.deterministic=true"


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3", "fsdp"])
@pytest.mark.parametrize("processes", [1, 2])
def test_plain_torch_and_exact_resumes(fit_on, device, strategy, processes):
    if strategy.startswith("zero"):
        pytest.importorskip("deepspeed", reason="needs DeepSpeed")
        if torch.cuda.device_count() == 1 < processes:
            pytest.skip("DeepSpeed gives each process a GPU of its own")
    layout = device, EXACT, f"train.strategy={strategy}"
    assert_close(weights(fit_on(processes, toys.language(), *layout).run_dir), toys.plain_language()[0].state_dict())
    for precision in ("fp32", "bf16", "fp16"):
        overrides = *layout, f"train.precision={precision}", "data.workers=1"
        unbroken = fit_on(processes, toys.noisy(), *overrides, f"name=unbroken-{precision}")
        for stop in (3, 99):
            resumed = fit_on(
                processes, toys.noisy(), *overrides, f"name={precision}", callbacks=[toys.interrupt_at(stop)]
            )
        assert_same_run(resumed.run_dir, unbroken.run_dir)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_an_exact_run_ends_on_the_same_bits_on_any_layouts(on, device, precision):
    config = mixed(precision=precision, device=device.partition("=")[2])
    tour = [(2, "fsdp"), (2, "ddp"), (1, "fsdp"), (2, "fsdp")]
    if torch.cuda.device_count() != 1 and importlib.util.find_spec("deepspeed"):
        tour[2] = (2, "zero1")
    assert_same_bits(through(on, "moved", config, tour), through(on, "alone", config, [(1, "ddp")]))


@pytest.mark.parametrize("strategy", ["zero2", "fsdp"])
def test_an_lstm_whose_weights_cudnn_flattens_trains_when_sharded(fit_on, device, strategy):
    if strategy == "zero2":
        pytest.importorskip("deepspeed", reason="needs DeepSpeed")

    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(7, 7, batch_first=True)

        def forward(self, x):
            self.lstm.flatten_parameters()
            return self.lstm(x)[0]

    def fit(strategy):
        torch.manual_seed(0)
        task, config = toys.Language(), toys.language(task=None, name=strategy)
        task.blocks[1] = Recurrent()
        return weights(fit_on(1, config, device, EXACT, f"train.strategy={strategy}", task=task).run_dir)

    assert_close(fit(strategy), fit("ddp"))


def test_dropout_masks_do_not_depend_on_the_process(fit_on, device):
    config = toys.noisy(batchnorm=False)
    one, two = (fit_on(count, config, device, EXACT, f"name=on{count}").run_dir for count in (1, 2))
    assert_close(weights(two), weights(one))


@over_nccl
def test_sync_batchnorm_sees_the_whole_batch(fit_on, device):
    overrides = device, EXACT, "task.model.dropout=0", "data.drop_last=true", "data.micro_batch_size=null"
    together = fit_on(2, toys.noisy(), *overrides, "train.sync_batchnorm=true", "name=together")
    assert_close(weights(together.run_dir), weights(fit_on(1, toys.noisy(), *overrides).run_dir))


@pytest.mark.parametrize("lora", [None, {"r": 2, "target_modules": ["q_proj"]}])
def test_a_llama_under_fsdp_in_bf16_follows_ddp_and_has_its_flops_counted(fit_on, device, lora):
    pytest.importorskip("peft" if lora else "transformers", reason="needs the hf extra")
    config = toys.bare(data={"batch_size": 4}, train={"steps": 4, "precision": "bf16"}, log={"peak_tflops": 1})

    def fit(strategy):
        given = {"task": causal_lm(words=5000, lora=lora), "train": token_rows(16), "val": token_rows(3)}
        return fit_on(2, config, device, f"train.strategy={strategy}", f"name={strategy}", **given).run_dir

    assert curve(fit("fsdp")) == pytest.approx(curve(fit("ddp")), rel=2**-8)
    assert json_lines("runs/fsdp/metrics.jsonl")[0]["perf/mfu"] > 0


@on_a_gpu
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_nothing_waits_for_the_gpu_between_log_lines(device, waits_forbidden, precision, exact):
    config = toys.bare(data={"batch_size": 16, "micro_batch_size": 4}, log={"every_steps": 10})
    overrides = [device, "train.steps=10", "train.clip_grad_norm=1", f"train.precision={precision}"]
    overrides.append(f"train.exact={exact}")
    given = {"task": toys.supervised(batchnorm=True), "train": toys.points(400), "callbacks": waits_forbidden}
    assert runner.fit(config, overrides=overrides, **given).step == 10


@on_a_gpu
def test_fit_leaves_the_callers_cuda_generator_alone(device):
    torch.rand(1, device="cuda")
    before = torch.cuda.get_rng_state()
    runner.fit(toys.noisy(), overrides=[device])
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("mode", ["true", "reduce-overhead", pytest.param("max-autotune", marks=on_a_gpu)])
def test_compiled_training_with_accumulation_follows_eager_training(device, mode):
    overrides = [device, "data.drop_last=true", "data.micro_batch_size=4"]
    eager = runner.fit(toys.noisy(name="eager"), overrides=overrides)
    compiled = runner.fit(toys.noisy(), overrides=[*overrides, f"train.compile={mode}"])
    assert curve(compiled.run_dir) == pytest.approx(curve(eager.run_dir), rel=1e-3)
