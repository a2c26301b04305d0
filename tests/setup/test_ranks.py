"""The processes must have been given the same run."""

import os

import pytest
import torch
from torch import nn

import runner
from tests.support import toys
from tests.support.runs import assert_close, weights


def rank():
    return int(os.environ.get("RANK", "0"))


def with_own_rate():
    task = toys.supervised()
    return {"task": task, "optimizer": torch.optim.SGD(task.parameters(), lr=0.1 * (1 + rank()))}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: {"overrides": [f"seed={rank()}"]}, "seed is 0 on rank 0, and 1 on rank 1"),
        (lambda: {"overrides": [f"log.every_steps={1 + rank()}"]}, "log.every_steps is 1 on rank 0, and 2 on rank 1"),
        (with_own_rate, r"optimizer.main.0.lr is 0.1 on rank 0, and 0.2 on rank 1"),
        (
            lambda: {"train": toys.points(40 + rank())},
            "length is 40 on rank 0, and 41 on rank 1. Give every process all",
        ),
        (
            lambda: {"task": toys.supervised(batchnorm=rank())},
            r"model.0.bias is torch.float32 \[9\] on rank 0, and absent",
        ),
    ],
)
def test_a_difference_is_refused_by_name(on, given, message):
    with pytest.raises(runner.InputError, match=message):
        on(2, lambda: runner.fit(toys.noisy(), **given()))
    assert not os.path.exists("runs")  # noqa: PTH110


def test_what_may_differ_does(on, capsys):
    on(2, lambda: runner.fit(toys.noisy(), overrides=[f"data.workers={rank()}"]).step)
    assert "warning" not in capsys.readouterr().out


class InASetsOrder(runner.Task):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict()
        for name in "abc"[:: -1 if rank() else 1]:
            torch.manual_seed(ord(name))
            self.heads[name] = nn.Linear(5, 3)
            self.register_buffer(f"scale_{name}", torch.tensor(ord(name) / 50 - 1), persistent=name != "b")

    def forward(self, batch):
        logits = sum(self.heads[name](batch[0] * getattr(self, f"scale_{name}")).tanh() for name in "abc")
        return nn.functional.cross_entropy(logits, batch[1])


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "fsdp"])
def test_weights_are_matched_by_name(on, strategy):
    def fit(name):
        task = InASetsOrder()
        optimizer = torch.optim.SGD(task.parameters(), lr=0.1)
        overrides = [f"name={name}", f"train.strategy={strategy if name == 'two' else 'ddp'}"]
        runner.fit(toys.noisy(), overrides=overrides, task=task, optimizer=optimizer)

    fit("one")
    on(2, lambda: fit("two"))
    assert_close(weights("runs/two"), weights("runs/one"))
