"""Buffers on several processes, against a plain loop over the same micro-batches."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional

import runner
from tests.support import toys
from tests.support.runs import assert_close, assert_same_run, weights

CONFIG = toys.bare(
    data={"batch_size": 14, "micro_batch_size": 3, "shuffle": False},  # five micro-batches, and last of all two
    train={"epochs": 2},
    optimizer={"name": "SGD", "lr": 0.1},
    schedule={"name": "constant"},
)


class Normed(runner.Task):
    """One layer is called twice, one has no momentum, and one is frozen and written to by hand."""

    def __init__(self, sometimes=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.sometimes = nn.Linear(5, 4), nn.Linear(4, 3), sometimes
        self.twice, self.plain_mean = nn.BatchNorm1d(4, momentum=0.3), nn.BatchNorm1d(4, momentum=None)
        self.rare, self.teacher = nn.BatchNorm1d(4, affine=False), nn.BatchNorm1d(4).requires_grad_(False)

    def forward(self, batch):
        x = self.plain_mean(self.twice(self.twice(self.first(batch[0])).tanh() + 1).tanh())
        if self.sometimes and batch[1][0] == 1:
            x = self.rare(x)
        self.teacher.running_var.fill_(3.0)
        return functional.cross_entropy(self.last(x), batch[1])


def plainly(task, data):
    optimizer = torch.optim.SGD(task.parameters(), 0.1)
    for x, y in [*torch.utils.data.DataLoader(data, 14)] * 2:
        optimizer.zero_grad()
        for micro in zip(*(each.tensor_split(-(-len(x) // 3)) for each in (x, y)), strict=True):
            output = task(micro)
            ((output["loss"] if isinstance(output, dict) else output) * len(micro[0]) / len(x)).backward()
        optimizer.step()
    return task


@pytest.mark.parametrize(("strategy", "processes"), [("ddp", 2), ("ddp", 3), ("zero2", 2), ("zero3", 2), ("fsdp", 3)])
def test_batchnorm_keeps_one_processs_statistics(fit_on, capsys, strategy, processes):
    data, sometimes = toys.points(34), strategy == "ddp"
    expected = plainly(Normed(sometimes), data).eval()
    for stop in (2, 99):
        given = {
            "task": Normed(sometimes),
            "train": data,
            "val": toys.points(3),
            "callbacks": [toys.interrupt_at(stop)],
        }
        result = fit_on(processes, CONFIG, f"train.strategy={strategy}", **given)
    assert_close(weights(result.run_dir), expected.state_dict())
    assert result.last_loss == pytest.approx(expected(toys.points(3).tensors).item(), rel=1e-5)
    assert "warning" not in capsys.readouterr().out


class Centred(runner.tasks.Supervised):
    """Its centre appears with the first micro-batch. With `follows`, every later one moves it."""

    def __init__(self, follows=False, declared=False):
        super().__init__(toys.supervised().model)
        self.follows = follows
        if declared:
            self.register_buffer("centre", None)

    def predict(self, x):
        if getattr(self, "centre", None) is None:
            self.register_buffer("centre", torch.arange(5.0))
        if self.follows and self.training:
            self.centre.lerp_(x.mean(0), 0.1)
        return self.model(x - self.centre)


@pytest.mark.parametrize(("strategy", "declared"), [("ddp", False), ("fsdp", True)])
def test_a_buffer_may_appear_with_the_first_batch(fit_on, capsys, strategy, declared):
    data = toys.points(34)
    for stop in (2, 99):
        given = {"task": Centred(declared=declared), "train": data, "callbacks": [toys.interrupt_at(stop)]}
        fit_on(2, CONFIG, f"train.strategy={strategy}", **given)
    expected = plainly(Centred(), data).state_dict()
    assert_close(weights("runs/run"), expected)
    assert_close(runner.load_task("runs/run", task=Centred(declared=declared)).state_dict(), expected)
    assert "warning" not in capsys.readouterr().out


def test_another_buffer_that_forward_calls_change_is_refused(fit_on):
    with pytest.raises(runner.InputError, match="Forward calls change the task's centre"):
        fit_on(2, CONFIG, task=Centred(follows=True), train=toys.points(34))


def quantised():
    torch.manual_seed(0)
    model = nn.Sequential(quantization.QuantStub(), *toys.net(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return runner.tasks.Supervised(quantization.prepare_qat(model))


@pytest.mark.filterwarnings("ignore")
def test_quantisation_aware_training_whose_buffers_grow(fit_on):
    data = toys.points(34)
    assert_close(
        weights(runner.fit(CONFIG | {"name": "one"}, task=quantised(), train=data).run_dir),
        plainly(quantised(), data).state_dict(),
    )
    for name, stop in (("unbroken", 99), ("run", 2), ("run", 99)):
        given = {"task": quantised(), "train": data, "val": data, "callbacks": [toys.interrupt_at(stop)]}
        overrides = f"name={name}", "data.micro_batch_size=7", "train.allow_stateful_forward=true"
        fit_on(3, CONFIG, *overrides, **given)  # one process is always idle
    assert_same_run("runs/run", "runs/unbroken")
