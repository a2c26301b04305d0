"""Training on the device: the promise under each strategy."""

import importlib.util
import os

import pytest
import threadpoolctl
import torch
from torch import nn

import runner
from tests.support import toys
from tests.support.exact import assert_same_bits, mixed, through
from tests.support.gpus import STRATEGIES, needs_real_kernels, over_nccl, skip_unless_possible
from tests.support.language_models import causal_lm, token_rows
from tests.support.runs import assert_close, assert_same_run, curve, json_lines, weights

EXACT = "train.deterministic=true"


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("processes", [1, 2])
def test_plain_torch_and_exact_resumes(fit_on, device, strategy, processes):
    skip_unless_possible(strategy, processes)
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


@pytest.mark.parametrize(("strategy", "offload"), [("zero2", "optimizer"), ("zero3", "all"), ("zero3", "optimizer")])
def test_offloaded_training_is_plain_torchs(fit_on, device, strategy, offload):
    skip_unless_possible(strategy, 2)
    result = fit_on(2, toys.language(), device, EXACT, f"train.strategy={strategy}", f"train.offload={offload}")
    assert_close(weights(result.run_dir), toys.plain_language()[0].state_dict())


@pytest.mark.parametrize("strategy", ["fsdp", "zero2", "zero3"])
def test_weights_that_are_swapped_for_an_average_or_the_best_are_gathered_after_that(fit_on, device, strategy):
    skip_unless_possible(strategy, 2)
    config = toys.language()
    config["data"]["test"] = config["data"]["val"]
    sharded, whole = (
        fit_on(2, config, device, "train.ema_decay=0.7", f"train.strategy={name}", f"name={name}").metrics
        for name in (strategy, "ddp")
    )
    assert [sharded["val/loss"], sharded["test/loss"]] == pytest.approx(
        [whole["val/loss"], whole["test/loss"]], rel=1e-5
    )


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


class Burgers(runner.Task):
    """A loss with first and second derivatives in it."""

    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(5, 16), nn.SiLU(), nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 1))

    def forward(self, batch):
        def slope(y):
            return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

        x = batch[0].clone().requires_grad_()
        u = self.model(x)
        du = slope(u)
        residual = du[:, 0] + u[:, 0] * du[:, 1] - 0.01 * slope(du[:, 1])[:, 1]
        return residual.square().mean() + (u[:, 0] - batch[1]).square().mean()


def test_a_derivative_in_the_loss_has_one_fingerprint(fit_on, device):
    config = toys.bare(data={"batch_size": 16, "micro_batch_size": 4}, train={"steps": 4, "exact": True})
    objects = {"task": Burgers(), "train": toys.points(64)}
    one, two = (fit_on(count, config, device, f"name=on{count}", **objects).fingerprint for count in (1, 2))
    assert one == two


def test_an_exact_run_fixes_the_hosts_threads_and_flash_attns_order(device, monkeypatch):
    def settings():
        pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        return torch.get_num_threads(), pools, os.getenv("OMP_NUM_THREADS"), os.getenv("FLASH_ATTENTION_DETERMINISTIC")

    seen = []
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with threadpoolctl.threadpool_limits(2):
        before = settings()
        watch = runner.on("before_step", lambda run: seen.append(settings()), once=1)
        runner.fit(toys.noisy(), overrides=[device, "train.exact=true", "train.steps=2"], callbacks=[watch])
        assert seen == [(1, {1}, "1", "1")]
        assert settings() == before and 2 in before[1]


def test_fit_leaves_the_callers_cuda_generator_alone(device):
    torch.rand(1, device="cuda")
    before = torch.cuda.get_rng_state()
    runner.fit(toys.noisy(), overrides=[device])
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize(
    "mode",
    [
        "true",
        pytest.param("reduce-overhead", marks=needs_real_kernels("CUDA graphs")),
        pytest.param("max-autotune", marks=needs_real_kernels("Triton kernels to choose among")),
    ],
)
def test_compiled_training_with_accumulation_follows_eager_training(device, mode):
    overrides = [device, "data.drop_last=true", "data.micro_batch_size=4"]
    eager = runner.fit(toys.noisy(name="eager"), overrides=overrides)
    compiled = runner.fit(toys.noisy(), overrides=[*overrides, f"train.compile={mode}"])
    assert curve(compiled.run_dir) == pytest.approx(curve(eager.run_dir), rel=1e-3)
