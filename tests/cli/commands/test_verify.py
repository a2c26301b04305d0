"""`lockstep verify`, on sound tasks and on ones that break the promise."""

import os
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


@pytest.mark.slow
def test_verify_passes_a_sound_task():
    output = lockstep("verify", written(toys.noisy()))
    assert output.splitlines() == [
        "straight through: 6 steps",
        "stopped at step 3 and resumed: agrees",
        "on 2 processes with a loader worker: agrees",
    ]
    assert not Path("runs").exists()


class Unseeded(toys.Augmented):
    def __getitem__(self, index):
        return self.x[index] + np.random.default_rng().random(), self.y[index]


class CountingReads(toys.Augmented):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return self.x[index] + self.reads / 100, self.y[index]


class ByWorker(toys.Augmented):
    def __getitem__(self, index):
        return self.x[index] + bool(torch.utils.data.get_worker_info()), self.y[index]


class ByRank(toys.Augmented):
    def __getitem__(self, index):
        return self.x[index] + int(os.environ["RANK"]), self.y[index]


class Tracking(runner.tasks.Supervised):
    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("centre", torch.zeros(5))

    def predict(self, x):
        if self.training:
            self.centre.lerp_(x.mean(0), 0.1)
        return self.model(x)


class ScoringByHand(runner.tasks.Supervised):
    def before_eval(self, run):
        self.seen = 0

    def predict(self, x):
        self.seen = 0 if self.training else self.seen + len(x)
        return self.model(x)

    def after_eval(self, run):
        run.log({"val/seen": self.seen})


class ByEpoch(runner.tasks.Supervised):
    scaled = torch.abs

    def before_epoch(self, run):
        self.scaled = lambda x, scale=run.epoch + 1: x * scale  # a number would come back at a resume

    def predict(self, x):
        return self.scaled(self.model(x))


class Summing(toys.Language):
    def forward(self, batch):
        return self.head(self.embedding(batch["tokens"])).square().mean((1, 2)).sum()

    def weight(self, batch):
        return len(batch["tokens"])


class Counting(runner.tasks.Supervised):
    calls = 0

    def predict(self, x):
        self.calls += 1
        return self.model(x) * self.calls


class Drifting(runner.tasks.Supervised):
    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("noise", torch.tensor(np.random.default_rng().random(3)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.train.Unseeded", "resumed: DIFFERS at step 1, first in the batch\n.*not seeded"),
        ("data.train.CountingReads", "resumed: DIFFERS at step 4, first in the batch\n.*data has state"),
        ("data.train.ByWorker", "worker: DIFFERS at step 1, first in the batch\n.*loader's worker"),
        ("data.train.ByRank", "worker: DIFFERS at step 1, first in the batch\n.*depends on the rank"),
        ("task.Counting", "(?s)resumed: agrees\n.*REFUSED\n.*change the task's calls"),
        ("task.ByEpoch", "resumed: DIFFERS at step 4, first in train/loss.*\n.*state that no checkpoint holds"),
        ("task.Drifting", "resumed: DIFFERS.*first in the tensor noise.*\n.*not seeded"),
        ("task.Tracking", "worker: REFUSED\n.*change the task's centre"),
        ("task.ScoringByHand", "worker: DIFFERS at step 2, first in val/seen.*\n.*gathered by hand"),
    ],
)
def test_verify_finds_the_first_difference_and_its_cause(override, expected, in_started_processes, capsys):
    key, _, name = override.rpartition(".")
    arguments = "model: {_target_: tests.support.toys.net}" if key == "task" else "count: 55"
    config = load_config(toys.noisy(), [f"{key}={{_target_: {__name__}.{name}, {arguments}}}"])
    assert not verify(config, steps=6, processes=2)
    assert re.search(expected, capsys.readouterr().out)


def test_verify_names_a_summed_loss(in_started_processes, capsys):
    config = load_config(toys.language(), ["data.micro_batch_size=null", f"task._target_={__name__}.Summing"])
    assert not verify(config, steps=2, processes=2)
    assert "Likely cause: The loss is a sum" in capsys.readouterr().out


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


class NudgedByRank(toys.Language):
    def forward(self, batch):
        return super().forward(batch)["loss"] * (1 + 1e-6 * int(os.environ.get("RANK", "0")))


@pytest.mark.parametrize(
    ("task", "exact", "agrees"),
    [
        ("tests.support.toys.Language", True, True),
        ("HERE.NudgedByRank", True, False),
        ("HERE.NudgedByRank", False, True),
    ],
)
def test_verify_asks_an_exact_run_for_equal_bits(task, exact, agrees, in_started_processes, capsys):
    config = load_config(toys.language(), [f"train.exact={exact}", f"task._target_={task.replace('HERE', __name__)}"])
    assert verify(config, steps=2, processes=2) == agrees
    assert ("bit for bit" in capsys.readouterr().out) == exact
