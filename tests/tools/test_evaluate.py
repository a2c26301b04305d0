"""`lockstep eval`."""

import json

import pytest
import torch

import runner
from runner.tools.evaluate import evaluate
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.runs import contents


def test_eval_gives_the_runs_own_figures_in_another_layout():
    result = runner.fit(toys.language(), overrides=["train.ema_decay=0.5", "eval.mode=max"])
    before = contents("runs")
    best = json.loads(lockstep("eval", result.run_dir, "--processes=2", "train.strategy=fsdp").splitlines()[-1])
    assert (best["step"], best["val/loss"]) == (3, pytest.approx(result.best["value"]))
    assert "Choose from: best, last" in lockstep("eval", result.run_dir, "--checkpoint=", code=2)
    assert contents("runs") == before
    with pytest.raises(
        runner.InputError, match=r"There is no checkpoint at .*step-00000005. Choose from: best, last, 3, 12"
    ):
        runner.load_task(result.run_dir, "5")


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "zero3 train.offload=all"])
def test_eval_builds_no_optimizer(on, capsys, strategy):
    result = runner.fit(toys.language())
    overrides = [*f"train.strategy={strategy}".split(), "optimizer.name=Muon"]  # which would refuse the biases
    on(2, lambda: evaluate(str(result.run_dir / "config.yaml"), "last", overrides))
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["val/loss"] == pytest.approx(result.metrics["val/loss"])


class Benchmark(runner.Callback):
    def __init__(self):
        self.steps = 0

    def after_step(self, run):
        self.steps += 1

    def before_eval(self, run):
        self.noise = torch.rand(()).item()

    def after_eval(self, run):
        size = run.infer(lambda _: sum(weight.square().sum() for weight in run.task.parameters()))
        run.log({"val/benchmark": size + self.noise + self.steps + run.step + run.metrics["val/loss"]})

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_eval_fires_the_events_of_a_validation_so_that_a_callback_logs_what_it_did_in_training(capsys):
    callbacks = f"callbacks=[{{_target_: {__name__}.Benchmark}}]"
    result = runner.fit(toys.language(), overrides=[callbacks, "train.ema_decay=0.5"])
    evaluate(str(result.run_dir / "config.yaml"), "last", [])
    printed = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert printed["val/benchmark"] == pytest.approx(result.metrics["val/benchmark"])
