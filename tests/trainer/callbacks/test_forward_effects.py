"""Forward calls that count, or that change weights."""

import pytest
import torch
from torch import nn

import runner
from tests.support import toys
from tests.support.runs import assert_same_run


class ActNorm(nn.Module):
    """It sets itself up from its first batch."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(5))
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(-x.mean(0))
            self.ready.fill_(True)
        return x + self.shift


@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_replicas_stay_equal_when_a_forward_call_sets_a_parameter(on, capsys, strategy):
    def fit(name, stop=99):
        torch.manual_seed(0)
        task = runner.tasks.Supervised(nn.Sequential(ActNorm(), nn.Linear(5, 3)))
        overrides = [f"train.strategy={strategy}"]
        runner.fit(toys.noisy(name=name), overrides=overrides, task=task, callbacks=[toys.interrupt_at(stop)])
        return task.model[0].shift.tolist()

    first, second = on(2, lambda: fit("unbroken"))
    assert first == second
    assert capsys.readouterr().out.count("changed the parameter model.0.shift. Rank zero's value is kept") == 1
    on(2, lambda: (fit("run", stop=2), fit("run")))
    assert_same_run("runs/run", "runs/unbroken")


class Annealed(runner.tasks.Supervised):
    def __init__(self):
        super().__init__(toys.net())
        self.calls, self.step, self.last = 0, 0, 0.0

    def before_step(self, run):
        self.step = run.step

    def predict(self, x):
        self.last = x.sum().item()
        self.calls += type(self) is not Steady
        return self.model(x)


class Steady(Annealed):
    pass


@pytest.mark.parametrize(("task", "warnings"), [(Annealed, 1), (Steady, 0)])
def test_a_counter_that_no_checkpoint_holds_is_pointed_out(capsys, task, warnings):
    runner.fit(toys.noisy(), task=task(), debug=True)
    printed = capsys.readouterr().err
    assert printed.count("warning") == printed.count("count up the task's calls") == warnings
