"""Schedulers that are stepped."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import runner
from tests.support import toys
from tests.support.optim import IN_ORDER, by_hand, matrices
from tests.support.runs import assert_close, assert_same_run, curve, history, saved_steps, weights


class Halver:
    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, 0

    def step(self):
        self.calls += 1
        self.optimizer.param_groups[0]["lr"] = 0.05 / 2**self.calls

    def state_dict(self):
        return {"calls": self.calls}


def test_ready_made_optimizers_and_schedulers(fit_on):
    def objects():
        task = matrices()
        first, second = (
            torch.optim.SGD(task.model[0].parameters(), 0.2, 0.9),
            torch.optim.Adam(task.model[2].parameters(), 0.05),
        )
        return task, [first, second], lr_scheduler.LambdaLR(first, lambda epoch: 0.5**epoch), Halver(second)

    for stop in (2, 4, 99):
        task, optimizers, by_epoch, halver = objects()
        schedules = [{"scheduler": by_epoch, "interval": "epoch"}, runner.Schedule(halver, "batch", frequency=2)]
        given = {"task": task, "optimizer": optimizers, "scheduler": schedules, "callbacks": [toys.interrupt_at(stop)]}
        result = fit_on(2, toys.bare(data=IN_ORDER, train={"epochs": 2}), train=toys.points(24), **given)
    task, optimizers, by_epoch, halver = objects()
    steps = iter(range(1, 7))
    assert_close(
        weights(result.run_dir), by_hand(task, optimizers, lambda: next(steps) % 2 or halver.step(), by_epoch.step)
    )


def test_plateau_sees_the_same_value_everywhere_and_resumes(on, fit_on):
    schedule = {"name": "ReduceLROnPlateau", "patience": 0, "threshold": 0.1, "factor": 0.5}
    config = toys.noisy(schedule=schedule, log={"every_steps": 4, "wandb": {"mode": "disabled"}})

    def final_rate():
        rates = []
        watch = runner.on("after_run", lambda run: rates.append(run.optimizers["main"].param_groups[0]["lr"]))
        runner.fit(config, overrides=["train.epochs=6", "name=unbroken"], callbacks=[watch])
        return rates[0]

    rates = on(2, final_rate)
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.02)
    theirs = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.1, factor=0.5)
    for loss in curve("runs/unbroken", "val/loss"):
        theirs.step(loss)
    assert rates == theirs.get_last_lr() * 2 and rates[0] < 0.02
    for stop in (12, 17, 99):
        fit_on(2, config, "train.epochs=6", callbacks=[toys.interrupt_at(stop)])
    assert_same_run("runs/run", "runs/unbroken")


@pytest.mark.parametrize(
    "overrides", [["eval.monitor=val/acc"], ["schedule={name: ReduceLROnPlateau, monitor: val/acc}"]]
)
def test_an_unknown_monitor_lists_the_metrics_and_loses_no_step(overrides):
    with pytest.raises(runner.InputError, match=r"No metric is called val/acc. There are: .*val/loss, val/accuracy"):
        runner.fit(toys.noisy(), overrides=overrides)
    assert saved_steps("runs/run") == [4], "the step of the first validation"
    unbroken = runner.fit(toys.noisy(name="unbroken"), overrides=[each.replace("acc", "loss") for each in overrides])
    mended = runner.fit(
        toys.noisy(), overrides=[*(each.replace("acc", "loss") for each in overrides), "train.allow_changes=schedule"]
    )
    assert history("runs/run", "start")[-1]["step"] == 4
    assert_close(weights(mended.run_dir), weights(unbroken.run_dir), tolerance=0)


def test_plateau_follows_eval_mode():
    schedule, rising = (
        {"name": "ReduceLROnPlateau", "patience": 0},
        runner.on("after_eval", lambda run: run.log({"score": run.step})),
    )
    result = runner.fit(toys.noisy(schedule=schedule, eval={"monitor": "score", "mode": "max"}), callbacks=[rising])
    assert set(curve(result.run_dir, "train/lr")) == {0.02}
