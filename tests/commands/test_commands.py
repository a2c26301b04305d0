"""verify, find-lr, eval, export and init."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import runner
from runner.commands import trial
from runner.commands.export import export
from runner.commands.verify import verify
from runner.config.load import load_config
from runner.errors import Exit
from tests.support import toys
from tests.support.commands import lockstep, run
from tests.support.runs import assert_close, contents, weights, written


def test_verify_passes_a_sound_task():
    output = lockstep("verify", written(toys.noisy()))
    assert output.splitlines() == [
        "straight through: 6 steps",
        "stopped at step 3 and resumed: agrees",
        "on 2 processes with a loader worker: agrees",
    ]
    assert not Path("runs").exists()


class OwnGenerator(toys.Augmented):
    def __init__(self, count, seed):
        super().__init__(count)
        self.generator = np.random.default_rng(seed)

    def __getitem__(self, index):
        return self.x[index] + self.generator.random(), self.y[index]


class Counting(runner.tasks.Supervised):
    calls = 0

    def predict(self, x):
        self.calls += 1
        return self.model(x) * self.calls


class Drifting(runner.tasks.Supervised):
    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("noise", torch.tensor(np.random.default_rng().random(3)))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.train={_target_: HERE.OwnGenerator, count: 55, seed: null}", "step 1, first in the batch\n.*not seeded"),
        (
            "data.train={_target_: HERE.OwnGenerator, count: 55, seed: 0}",
            "step 4, first in the batch\n.*data has state",
        ),
        (
            "task={_target_: HERE.Counting, model: {_target_: tests.support.toys.net}}",
            "step 4, first in train/loss.*\n.*state outside",
        ),
        ("task={_target_: HERE.Drifting, model: {_target_: tests.support.toys.net}}", "first in the tensor noise"),
    ],
)
def test_verify_finds_the_first_difference(override, expected, fit_on, monkeypatch, capsys):
    def in_started_processes(config, layout, output):
        fit_on(layout.processes, config)
        return Exit.DONE, ""

    monkeypatch.setattr(trial, "launch_config", in_started_processes)
    assert not verify(load_config(toys.noisy(), [override.replace("HERE", __name__)]), steps=6, processes=2)
    assert re.search(f"resumed: DIFFERS.*{expected}", capsys.readouterr().out)


def test_find_lr_suggests_a_rate_that_trains_well():
    config = toys.noisy(batchnorm=False)
    config["data"]["train"]["count"] = 800
    output = lockstep("find-lr", written(config), "--processes=1")
    assert not Path("runs").exists() and "<polyline" in Path("find-lr.html").read_text()
    rate = float(re.search("optimizer.lr=(.*)", output)[1])
    losses = [
        runner.fit(config, overrides=[f"optimizer.lr={rate * factor}", f"name={factor}", "train.epochs=1"]).last_loss
        for factor in (1, 0.01, 100)
    ]
    assert losses[0] < min(losses[1:])


def test_eval_gives_the_runs_own_figures_in_another_layout():
    result = runner.fit(toys.language(), overrides=["train.ema_decay=0.5", "eval.mode=max"])
    before = contents("runs")
    best = json.loads(lockstep("eval", result.run_dir, "--processes=2", "train.strategy=fsdp").splitlines()[-1])
    assert (best["step"], best["val/loss"]) == (3, pytest.approx(result.best["value"]))
    assert contents("runs") == before
    with pytest.raises(runner.InputError, match=r"There is no checkpoint at .*step-00000005"):
        runner.load_task(result.run_dir, "5")


def test_export_writes_the_inner_model():
    from_config = runner.fit(toys.noisy())
    lockstep("export", from_config.run_dir, "--checkpoint=step-00000012")
    handed_in = runner.fit(toys.language(name="handed"), task=toys.Language())
    toys.net(batchnorm=True).load_state_dict(exported := load_file("runs/run/export/model.safetensors"))
    assert_close(exported, from_config.task.model.state_dict(), 0)
    assert_close(weights(export(handed_in.run_dir, "last", Path("out"))), handed_in.task.state_dict(), 0)


def test_init_writes_a_project_whose_test_passes():
    lockstep("init", "mine")
    assert "1 passed" in run("pytest", "-q", "-p", "no:cacheprovider", cwd="mine")
    assert "already exists" in lockstep("init", "mine", code=2)
