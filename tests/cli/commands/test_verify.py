"""`lockstep verify`, on sound tasks and on ones that break the promise."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from runner.cli.commands import trial
from runner.cli.commands.verify import verify
from runner.config.load import load_config
from runner.runtime.errors import Exit
from tests.support import toys
from tests.support.commands import lockstep
from tests.support.runs import written


@pytest.fixture
def in_started_processes(fit_on, monkeypatch):
    def launch(config, layout, output):
        fit_on(layout.processes, config)
        return Exit.DONE, ""

    monkeypatch.setattr(trial, "launch_config", launch)


def test_verify_passes_a_sound_task():
    output = lockstep("verify", written(toys.noisy()))
    assert output.splitlines() == [
        "straight through: 6 steps",
        "stopped at step 3 and resumed: agrees",
        "on 2 processes with a loader worker: agrees",
        "  But for model.1.running_mean: buffers are rank zero's, so they and validation follow the process count.",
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
def test_verify_finds_the_first_difference(override, expected, in_started_processes, capsys):
    assert not verify(load_config(toys.noisy(), [override.replace("HERE", __name__)]), steps=6, processes=2)
    assert re.search(f"resumed: DIFFERS.*{expected}", capsys.readouterr().out)


class Unweighted(toys.Language):
    def forward(self, batch):
        return super().forward(batch)["loss"]

    def weight(self, batch):
        return len(batch["labels"])


@pytest.mark.parametrize(
    ("override", "agrees"),
    [("task.dropout=0", True), ("task.dropout=0.2", False), ("task._target_=HERE.Unweighted", False)],
)
def test_verify_tells_whether_the_default_micro_batch_size_matters(override, agrees, in_started_processes, capsys):
    config = load_config(toys.language(), ["data.micro_batch_size=null", override.replace("HERE", __name__)])
    assert verify(config, steps=2, processes=2) == agrees
    output = capsys.readouterr().out
    assert f"another process count: {'agrees' if agrees else 'DIFFERS at step 1'}" in output
    assert agrees or "Set data.micro_batch_size" in output
