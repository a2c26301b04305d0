"""Frozen parts of a task."""

import copy

import pytest
import torch
from torch.nn import functional

import runner
from runner.trainer.evaluator import TrainEvalModes
from tests.support import toys
from tests.support.runs import assert_close


class Distil(runner.Task):
    def __init__(self):
        super().__init__()
        self.teacher, self.student = toys.net(0.5, batchnorm=True).requires_grad_(False), toys.net(0.5)

    def forward(self, batch):
        assert not self.teacher.training and self.student.training == self.training
        return functional.mse_loss(self.student(batch[0]), self.teacher(batch[0]))


def test_a_frozen_teacher_stays_in_eval_mode_and_out_of_the_optimizer():
    task = Distil()
    before, optimizer = copy.deepcopy(task.teacher.state_dict()), torch.optim.AdamW(task.parameters())
    config = toys.bare(data={"batch_size": 8}, train={"epochs": 2})
    runner.fit(config, task=task, train=toys.points(16), val=toys.points(4), optimizer=optimizer)
    assert_close(task.teacher.state_dict(), before, 0)
    assert len(optimizer.param_groups[0]["params"]) == 4
    thaw = runner.on("after_step", lambda run: run.task.teacher.requires_grad_(True))
    with pytest.raises(runner.InputError, match=r"teacher.0.weight was unfrozen"):
        runner.fit(config | {"name": "thawed"}, task=task, train=toys.points(16), callbacks=[thaw])


def test_a_part_that_no_optimizer_holds_counts_as_frozen():
    task = Distil().requires_grad_(True)
    optimizer = torch.optim.SGD(task.student.parameters())
    runner.fit(
        toys.bare(data={"batch_size": 8}, train={"steps": 2}), task=task, train=toys.points(16), optimizer=optimizer
    )
    assert task.teacher[1].num_batches_tracked == 0 and task.teacher[0].weight.requires_grad


def test_a_frozen_batchnorm_stays_in_eval_mode_when_it_is_replaced():
    task = toys.supervised(batchnorm=True)
    task.model[1].requires_grad_(False).eval()
    modes = TrainEvalModes(task)
    torch.nn.SyncBatchNorm.convert_sync_batchnorm(task)
    modes.train()
    assert task.model[0].training and not task.model[1].training
