"""Losses that depend on how a batch is cut, where the process count cuts it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import IterableDataset

import runner
from tests.support import plain, toys
from tests.support.runs import assert_close, assert_same_run, lines, weights


def masked_mean(out, target):
    mask = (target + torch.linspace(-1, 1, 8)) > 0
    return ((out - target).square() * mask).sum() / mask.sum()


NO_MEANS = {
    "sum": lambda out, target: (out - target).square().sum() / 8,
    "sum with noise": lambda out, target: (functional.dropout(out) + torch.randn_like(out)).square().sum(),
    "masked mean": masked_mean,
    "contrastive": lambda out, _: functional.cross_entropy(out[:, :4] @ out[:, 4:].T, torch.arange(len(out))),
    "root": lambda out, target: (out - target).square().mean().sqrt(),
}
MEANS = {
    "divided by hand": lambda out, target: (out - target).square().sum() / len(out),
    "dropout": lambda out, target: (functional.dropout(out) - target).square().mean(),
    "noise": lambda out, _: (out * torch.randint(9, (len(out), 1)) - torch.randn_like(out)).square().mean(),
    "NumPy's noise": lambda out, _: (out - torch.from_numpy(np.random.normal(size=out.shape))).square().mean(),
    "mixup": lambda out, target: (0.7 * out + 0.3 * out[torch.randperm(len(out))] - target).square().mean(),
}


class Scored(nn.Linear):
    def __init__(self, loss):
        super().__init__(8, 8)
        self.loss = loss

    def forward(self, batch):
        return self.loss(super().forward(batch[0]), batch[1])


@pytest.mark.parametrize("name", NO_MEANS)
def test_a_loss_that_is_no_mean_is_refused_before_the_first_update_and_the_line_mends_it(fit_on, name):
    objects = {"task": plain.seeded(Scored, NO_MEANS[name]), "train": plain.DATA}
    with pytest.raises(
        runner.InputError, match=r"not a mean over samples.*(a sum|weight.*global_loss).*=4 for this.*or 8 to"
    ):
        fit_on(2, plain.config(), **objects)
    assert lines("runs/run") == []
    if "noise" not in name:
        fit_on(2, plain.config(), "data.micro_batch_size=8", **objects)
        assert_close(weights("runs/run"), plain.loop(objects["task"]))


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_is_let_through_and_the_trial_leaves_no_trace(fit_on, capsys, name):
    objects = {"task": plain.seeded(Scored, MEANS[name]), "train": plain.DATA}
    fit_on(2, plain.config(3), "name=tried", **objects)
    fit_on(2, plain.config(3), "name=untried", "data.micro_batch_size=4", **objects)
    assert_same_run("runs/tried", "runs/untried")
    assert "warning" not in capsys.readouterr().out


class Stream(IterableDataset):
    def __iter__(self):
        return iter(plain.DATA)


@pytest.mark.parametrize(
    ("overrides", "data"),
    [
        (["train.strategy=fsdp", "train.precision=bf16"], plain.DATA),
        (["train.strategy=zero3", "data.batch_size=2"], plain.DATA),
        (["data.workers=1"], Stream()),
    ],
)
def test_it_is_found_under_sharding_with_one_sample_each_and_in_a_stream(fit_on, overrides, data):
    with pytest.raises(runner.InputError, match="not a mean over samples"):
        fit_on(2, plain.config(), *overrides, task=Scored(NO_MEANS["sum"]), train=data)
    assert fit_on(2, plain.config(2), *overrides, task=Scored(MEANS["dropout"]), train=data).step == 2


def test_batchnorm_is_refused_only_where_the_process_count_cuts_the_batch(fit_on):
    def fit(processes, *overrides, stop=None):
        task = toys.supervised(batchnorm=True)
        return fit_on(processes, plain.config(), *overrides, task=task, train=data, callbacks=[toys.interrupt_at(stop)])

    data = toys.points(32)
    with pytest.raises(runner.InputError, match=r"The BatchNorm model.1 sees .* Set data.micro_batch_size=4"):
        fit(2)
    fit(1, stop=3)
    assert_close(weights(fit(2).run_dir), plain.loop(toys.supervised(batchnorm=True), data=data))
