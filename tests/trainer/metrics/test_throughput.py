"""Speed, FLOPs and goodput."""

import time

import pytest
import torch

import runner
from tests.support import parallel, toys
from tests.support.language_models import causal_lm, token_rows
from tests.support.runs import assert_close, json_lines, summary, weights


def test_throughput_flops_and_time_are_accounted_for():
    config = toys.language(log={"every_steps": 3, "peak_tflops": 1e-6, "wandb": {"mode": "disabled"}})
    result = runner.fit(config)
    line = json_lines(result.run_dir / "metrics.jsonl")[-2]
    tokens = int((toys.Sentences(23).labels != -100).sum())
    assert line["perf/tokens_per_second"] / line["perf/samples_per_second"] == pytest.approx(tokens / 23, rel=1e-3)
    # Two FLOPs for each weight of three 7 by 7 layers and the head, at 18 positions, times three with backward.
    per_token = 3 * 2 * (3 * 49 + 77) * 18 / int((toys.Sentences(23).labels[:3] != -100).sum())
    assert line["perf/mfu"] == pytest.approx(per_token * line["perf/tokens_per_second"] / 1e6, rel=1e-3)
    assert 0 < line["perf/data_wait"] < 1 and line["perf/peak_memory_mb"] > 50
    assert_close(weights(result.run_dir), weights(runner.fit(toys.language(name="uncounted")).run_dir), 0)


class Penalised(runner.Task):
    def __init__(self):
        super().__init__()
        self.model = toys.net()

    def forward(self, batch):
        x = batch[0].requires_grad_()
        return torch.autograd.grad(self.model(x).sum(), x, create_graph=True)[0].square().mean()


@pytest.mark.parametrize(("peak", "warns"), [(1, True), (0, False)])
def test_a_forward_that_needs_gradients_trains_without_mfu(peak, warns, capsys):
    config = toys.bare(data={"batch_size": 8}, train={"steps": 2})
    result = runner.fit(config, overrides=[f"log.peak_tflops={peak}"], task=Penalised(), train=toys.points(16))
    assert result.step == 2 and "perf/mfu" not in json_lines(result.run_dir / "metrics.jsonl")[-1]
    assert ("perf/mfu is left out" in capsys.readouterr().err) == warns


class FailsWithoutGradients(toys.Language):
    def __init__(self):
        super().__init__()
        self.blocks[1].linear.register_forward_hook(lambda module, inputs, output: output.retain_grad())


@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_a_count_that_fails_inside_a_sharded_block_does_not_end_the_run(fit_on, capsys, strategy):
    config = toys.language(task={"_target_": f"{__name__}.FailsWithoutGradients"})
    result = fit_on(2, config, f"train.strategy={strategy}", "log.peak_tflops=1", "data.val=null")
    assert "perf/mfu is left out" in capsys.readouterr().out
    assert_close(weights(result.run_dir), toys.plain_language()[0].state_dict())


def test_grouped_query_attention_is_counted_under_fsdp(fit_on):
    config = toys.bare(data={"batch_size": 2}, train={"steps": 2, "strategy": "fsdp"}, log={"peak_tflops": 1e-6})
    result = fit_on(2, config, task=causal_lm(layers=2, words=64), train=token_rows(4, length=8))
    line = json_lines(result.run_dir / "metrics.jsonl")[-1]
    # For each position: two layers of q and o, k and v, the MLP and attention to 8 keys, and then the output layer.
    forward = 2 * (2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64 + 2 * 8 * 32) + 32 * 64)
    per_token = line["perf/mfu"] * 2 * 1e6 / line["perf/tokens_per_second"]
    assert per_token == pytest.approx(3 * forward * 8 / 7, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["context", "tensor", "expert"])
def test_a_split_model_takes_the_flops_that_a_whole_one_does(fit_on, kind):
    def per_token(processes, **layout):
        config = parallel.config("moe", name=f"on-{processes}", parallel=layout)
        config["data"]["train"]["length"] = 12
        result = fit_on(processes, config, "log.peak_tflops=1e-6", "data.val=null", "train.epochs=1")
        line = json_lines(result.run_dir / "metrics.jsonl")[-1]
        return line["perf/mfu"] * processes * 1e6 / line["perf/tokens_per_second"]

    # Under `tensor`, both processes compute the router.
    assert per_token(2, **{kind: 2}) == pytest.approx(per_token(1), rel=0.03 if kind == "tensor" else 1e-3)


def test_goodput_leaves_out_the_steps_that_were_lost():
    config = toys.noisy(checkpoint={"every_steps": 4})
    pause = runner.on("before_step", lambda run: time.sleep(1.1), once=5)
    with pytest.raises(ZeroDivisionError):
        runner.fit(config | {"callbacks": toys.fault(step=6, kind="tear")}, callbacks=[pause])
    done = summary(runner.fit(config).run_dir)
    assert done["seconds"]["lost"] > 1
    assert done["goodput"] == pytest.approx(done["seconds"]["steps"] / sum(done["seconds"].values()), abs=0.01)
